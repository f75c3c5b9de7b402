"""Checks, studies and pictures of fitted models."""
