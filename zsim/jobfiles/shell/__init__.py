"""This package reads a launch script as bash would, without running anything."""
