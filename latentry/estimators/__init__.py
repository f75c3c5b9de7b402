"""What users hold: each checks its input, calls an engine and labels the result."""
