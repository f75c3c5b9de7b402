"""Plots. Each returns a Matplotlib figure, and draws on ``ax`` where one is given.

Whatever a file in this folder lists in its ``__all__`` is a plot.
"""

import pkgutil
from importlib import import_module

_files = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
_plots = {name: getattr(file, name) for file in _files for name in getattr(file, "__all__", ())}
globals().update(_plots)
__all__ = sorted(_plots)
