"""Trials, scores and their statistics."""
