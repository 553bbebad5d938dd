"""This package reads a launch script without running it.

It is exact on a small part of bash. What lies outside, or depends on the machine, is unknown.
"""
