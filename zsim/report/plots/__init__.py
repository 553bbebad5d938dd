"""Charts as images, drawn by matplotlib."""
