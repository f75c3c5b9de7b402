"""Checks, studies and pictures of fitted models."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["plot"])[0]
