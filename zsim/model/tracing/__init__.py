"""Any other model: forward is run once on fake tensors, and written down as operators.

A block is an outermost layer that transformers would checkpoint, or else an outermost numbered
module. A convolution is timed as the matrix product that it amounts to. Autocast widens the
operators in PyTorch's list for CUDA, which the recordings, made on a CPU, do not check. Parameters
that the loss does not depend on count as trained, with a gap.
"""
