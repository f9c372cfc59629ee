"""Plays the games of other libraries, each of which is an optional extra."""
