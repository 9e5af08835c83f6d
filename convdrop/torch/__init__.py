"""Runs a PyTorch model on convdrop's kernels, under PyTorch's own autograd, modules and optimisers."""

from convdrop.torch import _compat  # noqa: F401  (first, since it says what is wrong with PyTorch)
from convdrop.torch._audit import Uncovered, UncoveredError
from convdrop.torch._convert import convert
from convdrop.torch._coverage import coverage
from convdrop.torch._freeze import compiled as _compiled  # noqa: F401  (it registers the backend)
from convdrop.torch._freeze.frozen import freeze
from convdrop.torch._record.record import record
from convdrop.torch._scope import enabled
from convdrop.torch._shards.shards import Shards
from convdrop.torch._whole_program import disable, enable

__all__ = [
    "Shards",
    "Uncovered",
    "UncoveredError",
    "convert",
    "coverage",
    "disable",
    "enable",
    "enabled",
    "freeze",
    "record",
]
