"""Instruments for your own models: the size of each gradient, whether a result keeps its bits, and what runs."""

from convdrop.diagnostics._bits import BitsReport, check_same_bits
from convdrop.diagnostics._explain import explain
from convdrop.diagnostics._norms import GradientNorms, gradient_norms

__all__ = ["BitsReport", "GradientNorms", "check_same_bits", "explain", "gradient_norms"]
