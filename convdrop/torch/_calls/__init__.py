"""Runs one native function on PyTorch's tensors, and joins its results to PyTorch's graph."""
