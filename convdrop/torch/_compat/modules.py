"""The attributes through which a module is called, copied and holds its buffers."""

import torch

from convdrop.torch._compat.checks import checking, expect, leaf

# Methods of a module: the one that runs its hooks around `forward`, and the one that copies it for DataParallel.
CALL_WITH_HOOKS, REPLICATE = "_call_impl", "_replicate_for_data_parallel"


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


with checking("a module's call goes through its own attributes"):
    _module = torch.nn.Identity()
    _module.register_buffer("held", leaf())
    vars(_module)[CALL_WITH_HOOKS] = lambda value: "entered"
    expect((_module(0), list(buffers_of(_module))), ("entered", ["held"]))
    expect(type(getattr(_module, REPLICATE)()), torch.nn.Identity)
