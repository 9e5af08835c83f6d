"""Instruments for your own models: the size of each gradient, and whether a result keeps its bits."""

from convdrop.diagnostics._bits import BitsReport, check_same_bits
from convdrop.diagnostics._norms import GradientNorms, gradient_norms

__all__ = ["BitsReport", "GradientNorms", "check_same_bits", "gradient_norms"]
