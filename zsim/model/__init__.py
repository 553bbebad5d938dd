"""Tensors, ties, groups, layer costs, and the readers that produce them."""
