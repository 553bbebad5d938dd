"""A checked scenario made ready to run, and each pipeline stage's part of it."""
