"""Pyro model/guide pairs, one file per family."""
