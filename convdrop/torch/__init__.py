"""Runs a PyTorch model on convdrop's kernels, under PyTorch's own autograd, modules and optimisers."""

from convdrop.torch import _requirement  # noqa: F401
from convdrop.torch._audit import Uncovered, UncoveredError
from convdrop.torch._convert import convert
from convdrop.torch._coverage import coverage
from convdrop.torch._scope import enabled

__all__ = ["Uncovered", "UncoveredError", "convert", "coverage", "enabled"]
