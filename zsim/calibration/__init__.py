"""Fits a cluster to the measurements of its owner."""
