"""Measurements of speed (docs/speed.md) and of the method (docs/results.md)."""
