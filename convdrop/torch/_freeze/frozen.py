"""`convdrop.torch.freeze`."""

from collections.abc import Callable
from typing import Any

import torch

from convdrop._core.arguments import flag
from convdrop._freeze.frozen import Call, Frozen
from convdrop._freeze.model_copy import ModelCopy
from convdrop._freeze.prepared import Prepared
from convdrop.torch import _compat
from convdrop.torch._freeze.library import Torch


class FrozenTorch(Frozen):
    def _copied(self, model: Callable[..., Any]) -> ModelCopy:
        self._library.check_module(model)
        with torch.inference_mode(False), _compat.without_function_modes():
            return super()._copied(model)

    def _returned(self, call: Call, prepared: Prepared, results: list[Any]) -> list[Any]:
        for at in prepared.written:
            # An input that is conjugated or negated lazily reached the program as a copy.
            if call.tensors[at] is not call.inputs[at]:
                call.inputs[at].copy_(call.tensors[at])
        return results

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return super().__call__(*arguments, **options)


def freeze(model: Callable[..., Any], *, strict: bool = False) -> Frozen:
    """A copy of a module or function, for inference, that gives the converted model's bits sooner.

    At its first call with each shape, it runs the model once and turns what happened into one program. It takes the
    model's arguments and returns its results. `model` is not changed, and later changes to it are not seen. With
    `strict`, an operation that stays in PyTorch and may change bits raises `UncoveredError`.
    """
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("freeze: model is an ExportedProgram. Pass its .module().")
    return FrozenTorch(Torch(flag("freeze", "strict", strict)), model)
