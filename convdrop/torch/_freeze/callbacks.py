"""An operation of ATen's that has no native form, as a step that calls PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convdrop._backend import Primitive, PythonStep, Step
from convdrop._freeze.memory import Layout, byte_extent, raw
from convdrop._freeze.watch import Watch
from convdrop.torch import _compat
from convdrop.torch._aten import tensors_in
from convdrop.torch._freeze.tensors import has_memory, layout_of, operand_of


class _Operand(NamedTuple):
    """Stands for a tensor among the arguments. `place` is among the step's operands."""

    place: int
    layout: Layout
    is_neg: bool
    is_conj: bool


def _tensor_at(address: int, layout: Layout) -> torch.Tensor:
    shape, strides, dtype = layout
    return torch.frombuffer(raw(address, byte_extent(layout)[1]), dtype=dtype).as_strided(shape, strides)


def _filled(value: Any, addresses: Sequence[int]) -> Any:
    if type(value) is _Operand:
        tensor = _tensor_at(addresses[value.place], value.layout)
        tensor = tensor.conj() if value.is_conj else tensor
        return _compat.negated_view(tensor) if value.is_neg else tensor
    return [_filled(each, addresses) for each in value] if type(value) is list else value


class _Callback(NamedTuple):
    operation: Any
    arguments: list[Any]
    options: dict[str, Any]
    # For each tensor that it returns, the shape, and where it must be copied to.
    results: list[tuple[torch.Size, _Operand | None]]

    def run(self, *addresses: int) -> None:
        with (
            _compat.without_function_modes(),
            _compat.without_dispatch_modes(),
            _compat.without_autocast(),
            torch.no_grad(),
        ):
            options = {name: _filled(value, addresses) for name, value in self.options.items()}
            returned = self.operation(*_filled(self.arguments, addresses), **options)
            for tensor, (shape, target) in zip(tensors_in([returned]), self.results, strict=False):
                if tensor.shape != shape:
                    raise RuntimeError(
                        f"freeze: {self.operation} gave shape {tuple(tensor.shape)}, and {tuple(shape)} at the first "
                        'call, so its shape depends on the values. Use torch.compile(model, backend="convdrop").'
                    )
                if target is not None:
                    _filled(target, addresses).copy_(tensor)


def record(
    watch: Watch,
    operation: Any,
    arguments: Sequence[Any],
    options: dict[str, Any],
    written: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
) -> None:
    """The primitive takes the new results, the tensors that are changed in place, and those that are only read."""
    updated = list({id(each): each for each in written if has_memory(each)}.values())
    new = [each for each in results if has_memory(each) and not any(each is other for other in updated)]
    tensors = [*new, *updated]

    def stand_in(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [stand_in(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        if not has_memory(value):
            # An empty view would keep the memory of its base.
            return torch.empty_like(value) if not value.numel() else value
        if not any(value is each for each in tensors):
            tensors.append(value)
        place = [value is each for each in tensors].index(True)
        return _Operand(place, layout_of(value), value.is_neg(), value.is_conj())

    targets = [(each.shape, stand_in(each) if any(each is other for other in new) else None) for each in results]
    callback = _Callback(
        operation, stand_in(arguments), {name: stand_in(each) for name, each in options.items()}, targets
    )
    count = len(tensors)

    def prepare(*operands: Any) -> Step:
        return PythonStep(callback.run, count)

    primitive = Primitive(str(operation.overloadpacket), prepare, writes=_new, updates=_updated)
    operands = tuple(map(operand_of, tensors))
    watch.record(
        primitive,
        (operands[: len(new)], operands[len(new) : len(new) + len(updated)], operands[len(new) + len(updated) :]),
    )


def _new(new: Sequence[Any], updated: Sequence[Any], read: Sequence[Any]) -> Sequence[Any]:
    return new


def _updated(new: Sequence[Any], updated: Sequence[Any], read: Sequence[Any]) -> Sequence[Any]:
    return updated
