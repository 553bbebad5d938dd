"""The few operations a rank can perform, and the writer that strings them together."""
