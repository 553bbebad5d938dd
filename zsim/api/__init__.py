"""What Python users call. `zsim/__init__.py` lists the public names."""
