"""Whole models as Programs: what freezing a native model and a PyTorch one have in common, and the native front end."""
