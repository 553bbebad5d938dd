"""Static plots. Each draws on a matplotlib Axes and returns it."""
