"""What Python users and the commands call. `zsim/__init__.py` lists the names that are public."""
