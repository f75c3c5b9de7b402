"""Plots. Each returns a Matplotlib figure, and draws on ``ax`` where one is given."""

__all__: list[str] = []
