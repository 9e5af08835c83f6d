"""Neural network operations."""

from convdrop.nn import functional, grad

__all__ = ["functional", "grad"]
