"""The few operations that a rank can perform, and the writer that makes a program of them."""
