"""The command line. Every command is arguments in, a call to `api`, and a report out.

Commands import `api` and `report` only when they are called, so that `--help` is instant.
"""
