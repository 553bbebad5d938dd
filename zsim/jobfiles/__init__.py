"""Writes a first scenario from the files that a user already has."""
