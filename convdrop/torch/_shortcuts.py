"""The native calls that the commonest functions of `torch.nn.functional` end in. Going through each twice is slow.

A shortcut gives None for unusual arguments, and then PyTorch's own checks run.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from convdrop.torch._compat import native_nn

NativeCall = tuple[Any, tuple[Any, ...]] | None


def _relu(input: Any, inplace: Any = False, **newer: Any) -> NativeCall:
    return None if newer else (torch.relu_ if inplace else torch.relu, (input,))


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False, **newer: Any) -> NativeCall:
    if newer or not (type(min_val) is type(max_val) is float and min_val <= max_val):
        return None
    return native_nn.hardtanh_ if inplace else native_nn.hardtanh, (input, min_val, max_val)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
    **newer: Any,
) -> NativeCall:
    if newer or not (type(training) is bool and type(momentum) is type(eps) is float and eps > 0):
        return None
    return torch.batch_norm, (input, weight, bias, running_mean, running_var, training, momentum, eps, False)


SHORTCUTS: dict[Any, Callable[..., NativeCall]] = {F.relu: _relu, F.hardtanh: _hardtanh, F.batch_norm: _batch_norm}
