"""Solvers with no probability model."""
