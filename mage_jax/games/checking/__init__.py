"""Checks that a game keeps the promises that training relies on."""
