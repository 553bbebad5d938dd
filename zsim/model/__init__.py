"""A model's tensors and operators, what one micro-batch costs, and the readers of models."""
