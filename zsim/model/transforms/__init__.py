"""Functions from one list of operators, or one model, to another."""
