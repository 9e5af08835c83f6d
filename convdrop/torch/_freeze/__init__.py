"""Freezing of PyTorch's modules and functions, and the backend for `torch.compile`."""
