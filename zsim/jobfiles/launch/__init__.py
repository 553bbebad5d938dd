"""Writes a plan back as launch settings."""
