"""This package writes a plan back as launch settings."""
