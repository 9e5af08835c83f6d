"""`torch.compile`: its list of backends, and the frames that it leaves alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from convdrop.torch._compat.checks import NAMES_EXIST, assuming, expect, torch_C

with assuming(NAMES_EXIST):
    HigherOrderOperator = torch._ops.HigherOrderOperator
    # PyTorch 2.8 cannot import Dynamo under a mode such as `torch.device("meta")`.
    _set_aside = [torch_C._pop_torch_function_stack() for _ in range(torch_C._len_torch_function_stack())]
    try:
        from torch._dynamo.backends import registry as _backends
        from torch._dynamo.eval_frame import skip_code
        from torch._dynamo.repro.after_dynamo import WrapBackendDebug
    finally:
        while _set_aside:
            torch_C._push_on_torch_function_stack(_set_aside.pop())


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Where Dynamo knows the name from its entry point, it registers the backend itself, and refuses a second."""
    with assuming("Dynamo lists its backends"):
        if name not in _backends._BACKENDS:
            _backends.register_backend(backend, name)


def wrap_compiled_calls(backend: Callable[..., Any], context: Callable[..., AbstractContextManager[None]]) -> None:
    """Has each call of a model that is compiled with `backend` run in `context(**settings)`.

    Dynamo asks a backend for such a context, but `torch.compile` hands it a wrapper, which has none.
    """

    def attribute(wrapper: Any, name: str) -> Any:
        known = vars(wrapper)
        if name != "backend_ctx_ctor" or known.get("compiler_fn") is not backend:
            raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")
        return partial(context, **known["kwargs"])

    with assuming("Dynamo's wrapper of a backend has the attributes of torch.compile's"):
        expect("__getattr__" in vars(WrapBackendDebug), False)
        WrapBackendDebug.__getattr__ = attribute  # type: ignore[attr-defined]
        wrapper = WrapBackendDebug(torch._TorchCompileWrapper(backend, None, None, None), None)  # type: ignore[no-untyped-call]
        expect(wrapper.backend_ctx_ctor.func, context)  # type: ignore[attr-defined]


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo still traces through it, as part of its caller."""
    skip_code(function.__code__)


def never_compile_below(function: Callable[..., Any]) -> None:
    """Nor anything that it calls, at none of the cost that `torch.compiler.disable` adds to a call."""
    with assuming("Dynamo can be told to skip a function's callees"):
        frames = torch_C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_checkpoint(target: object) -> bool:
    """Whether it is what Dynamo turns `torch.utils.checkpoint` into."""
    return isinstance(target, HigherOrderOperator) and target.name() == "tag_activation_checkpoint"  # type: ignore[no-untyped-call]
