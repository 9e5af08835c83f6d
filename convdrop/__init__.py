"""Convolution and dropout that give the same bits whatever the batch size, layout, threads or instruction set."""

from convdrop import autograd, nn
from convdrop._arguments import float32, float64
from convdrop._backend.settings import get_num_threads, set_num_threads
from convdrop._creation import from_dlpack, from_numpy, ones, rand, randn, tensor, zeros
from convdrop._graph.mode import enable_grad, is_grad_enabled, no_grad
from convdrop._random import Generator, manual_seed
from convdrop._tensor import Tensor
from convdrop._version import NUMERICS_VERSION, __version__

__all__ = [
    "NUMERICS_VERSION",
    "Generator",
    "Tensor",
    "__version__",
    "autograd",
    "enable_grad",
    "float32",
    "float64",
    "from_dlpack",
    "from_numpy",
    "get_num_threads",
    "is_grad_enabled",
    "manual_seed",
    "nn",
    "no_grad",
    "ones",
    "rand",
    "randn",
    "set_num_threads",
    "tensor",
    "zeros",
]
