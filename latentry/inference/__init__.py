"""The engines. None of them knows a model by name."""
