"""Pipelines as data: who runs which pass when, on which blocks, and what travels between."""
