"""Devices, links and what it costs to move bytes over them."""
