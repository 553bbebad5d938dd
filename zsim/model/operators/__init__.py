"""The operators that a model is a list of. Each records on a tape the kernels it runs."""
