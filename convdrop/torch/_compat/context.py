"""Whether a call is a plain eager one, or is being traced, exported or transformed."""

from functools import partial

import torch
from torch.autograd import forward_ad

from convdrop._backend import PlainContext
from convdrop.torch._compat.autograd import is_transforming
from convdrop.torch._compat.checks import NAMES_EXIST, assuming, torch_C
from convdrop.torch._compat.torch_dispatch import dispatch_mode_count, dispatch_modes
from convdrop.torch._compat.torch_function import function_mode_count

with assuming(NAMES_EXIST):
    from torch.fx.experimental.proxy_tensor import get_proxy_mode


plain_context = PlainContext(
    (function_mode_count, is_transforming, torch_C._is_tracing, partial(torch.is_autocast_enabled, "cpu")),
    ((vars(torch.compiler), "_is_exporting_flag", False), (vars(forward_ad), "_current_level", -1)),
    dispatch_mode_count,
    dispatch_modes,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
)


def is_exporting() -> bool:
    """Whether this thread is inside `torch.export` or `torch.onnx.export`. Their own flags are the whole process's."""
    if torch.compiler._is_exporting_flag:
        return torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None
    return not torch.compiler.is_dynamo_compiling() and torch_C._is_tracing() and torch.onnx.is_in_onnx_export()


def is_tracing() -> bool:
    """Whether ATen's operations are being recorded in a graph."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return bool(dispatch_mode_count() or function_mode_count()) and get_proxy_mode() is not None
