"""Shows a trace the ways to a tensor's values that are no operations of ATen's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convdrop._freeze.watch import Watch
from convdrop.torch import _compat
from convdrop.torch._aten import names, tensors_in
from convdrop.torch._freeze.tensors import has_memory, operand_of
from convdrop.torch._routing.lookup import DIFFERENTIATE

# Methods that hand a tensor's values, or its memory, to Python.
_ESCAPES = names("""
    item tolist numpy data_ptr const_data_ptr storage untyped_storage _typed_storage apply_ map_ map2_ share_memory_
    __array__ __bool__ __complex__ __contains__ __deepcopy__ __dlpack__ __float__ __format__ __index__ __int__
    __reduce_ex__ __repr__
""")
# These read a tensor in a list, or their later operands, without the dispatcher.
_READ_LISTS = names("tensor as_tensor asarray new_tensor new __getitem__ __setitem__")
_READ_LATER_OPERANDS = names("tensor_split _pad_packed_sequence")


class Escapes(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        watch, name, options = self._watch, getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args)
        watch.function = name
        try:
            if name in _ESCAPES:
                self._escape(name, args[:1])
            elif name in _READ_LISTS:
                self._escape(f"{name} of a list of tensors", self._listed(name, [*args, *options.values()]))
            elif name in _READ_LATER_OPERANDS:
                self._escape(name, [*args[1:], *options.values()])
            elif func in DIFFERENTIATE or isinstance(func, _compat.HigherOrderOperator):
                watch.reject(f"{name} {'takes gradients' if func in DIFFERENTIATE else 'runs a graph of its own'}")
            return func(*args, **options)
        finally:
            watch.function = None

    @staticmethod
    def _listed(name: str, values: Sequence[Any]) -> list[Any]:
        if name.startswith("__"):
            # A tuple of indices is no list of numbers.
            values = [*(values[1] if isinstance(values[1], tuple) else values[1:2]), *values[2:]]
        return [each for each in values if isinstance(each, list | tuple)]

    def _escape(self, how: str, values: Sequence[Any]) -> None:
        with _compat.without_function_modes():
            for tensor in filter(has_memory, tensors_in(values)):
                self._watch.use(operand_of(tensor))
                self._watch.note_escape(operand_of(tensor), how.strip("_") if how.endswith("__") else how)
