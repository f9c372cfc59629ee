"""Sokoban, with generated levels or levels from files."""
