"""The function mode that takes PyTorch's calls, and the ways in which it finds what to do with each."""
