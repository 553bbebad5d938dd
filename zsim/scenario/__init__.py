"""The scenario file: its schema, overrides, and errors with line numbers."""
