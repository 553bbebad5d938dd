"""Any other model: forward is run once on fake tensors, and written down as operators."""
