"""The functions of PyTorch's that have a native twin, and what each needs on its way there and back."""
