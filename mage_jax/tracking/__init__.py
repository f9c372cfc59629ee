"""Metrics, trackers and the terminal display."""
