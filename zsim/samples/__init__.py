"""Samples of varying length, and the micro-batches that an epoch makes of them."""
