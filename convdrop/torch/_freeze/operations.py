"""Shows a trace what a model leaves to PyTorch. Routed calls reach the trace by themselves, as primitives."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convdrop._backend import HOST, Tracing
from convdrop._freeze.memory import bytes_at
from convdrop._freeze.values import values_at
from convdrop._freeze.watch import Watch
from convdrop.torch import _audit, _compat
from convdrop.torch._aten import BOOKKEEPING, UNINITIALISED, names, tensors_in
from convdrop.torch._exact import BY_MEMORY, objection, reads_memory_order
from convdrop.torch._freeze import callbacks, lowering
from convdrop.torch._freeze.escapes import Escapes
from convdrop.torch._freeze.tensors import has_memory, is_dense_on_host, layout_of, operand_of, storage_of

_READS = "reads values that depend on the input"


# They take no more from a tensor than its shape, strides and dtype.
_LIKE = UNINITIALISED | names("""
    zeros_like ones_like full_like new_zeros new_ones new_full rand_like randn_like randint_like is_same_size is_pinned
    is_set_to sym_size sym_stride sym_numel sym_storage_offset _assert_tensor_metadata _has_same_storage_numel
""")
# Memory that nothing has written to holds this, so that any write to it shows.
_POISON = 0xA5


def _is_variable(watch: Watch, tensor: torch.Tensor) -> bool:
    return has_memory(tensor) and watch.is_variable(operand_of(tensor))


class Operations(_compat.TorchDispatchMode):
    """With `may_draw`, random numbers are only refused once they are used. Many models draw one that they ignore."""

    def __init__(self, watch: Watch, strict: bool, may_draw: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch, self._strict, self._may_draw = watch, strict, may_draw

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        with _compat.without_function_modes():
            if _compat.is_composite(func):
                # In inference mode an operation such as reshape arrives whole.
                return _compat.run_in_parts(self, func, args, options)
            if func.namespace in BOOKKEEPING:
                return func(*args, **options)
            if func is _compat.aten.lift_fresh.default:
                self._note_new(args[0], [], is_dense_on_host(args[0]) and args[0].untyped_storage().resizable())
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return self._view(func, args, options)
            return self._operation(func, args, options)

    def _judged(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """Runs it, and notes whether it may change bits."""
        by_memory = reads_memory_order(func, args)
        # An operator that is written in Python may call convdrop.
        with Tracing(None):
            result = func(*args, **options)
        reason = BY_MEMORY if by_memory else objection(func, args, options, result)
        if reason is not None:
            found = _audit.Uncovered(str(func.overloadpacket), self._watch.where(), reason)
            if self._strict:
                _audit.refuse(found)
            self._watch.inexact.append(str(found))
        return result

    def _view(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not str(func).startswith("aten.resize") or not is_dense_on_host(args[0]):
            return self._judged(func, args, options)
        was_variable, before = _is_variable(self._watch, args[0]), args[0].untyped_storage().data_ptr()
        result = self._judged(func, args, options)
        if result.untyped_storage().data_ptr() != before:
            if was_variable:
                self._watch.reject(f"{func.overloadpacket} grows a tensor that depends on the input")
            self._note_new(result, [], is_sealed=False)
        return result

    def _note_new(self, tensor: torch.Tensor, known: Sequence[int], is_sealed: bool = True) -> bool:
        """For a constant. False if it has no memory of its own."""
        if not has_memory(tensor):
            return False
        storage, address, size = storage_of(tensor)
        if address in known or (not storage.resizable() and self._watch.knows(operand_of(tensor))):
            return False
        self._watch.allocated(storage, address, size)
        self._watch.note_escape(bytes_at(address, size), "")
        if is_sealed:
            self._watch.seal(storage, address, size)
        return True

    def _operation(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        watch, label = self._watch, str(func.overloadpacket)
        name = label.removeprefix("aten.")
        written = list(tensors_in(_compat.written_arguments(func, args, options)))
        tensors = [] if name in _LIKE else list(tensors_in([*args, *options.values()]))
        if name.endswith(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")):
            return func(*args, **options)
        for tensor in filter(has_memory, tensors):
            watch.use(operand_of(tensor))
        is_variable = any(_is_variable(watch, each) for each in tensors)
        lasting = [each for each in written if has_memory(each) and not watch.is_own(operand_of(each))]
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_switched_off(func, args, options):
            return self._draw(func, args, options, written, is_variable)
        if lasting:
            if is_variable or len(written) > 1 or written[0] is not args[0]:
                watch.reject(f"{label} changes the model's state")
            return self._without_effect(func, args, options)
        if not is_variable:
            return self._constant(func, args, options, written, tensors)
        if torch.Tag.data_dependent_output in func.tags:
            watch.reject(f"{label} {_READS}")
        if torch.Tag.dynamic_output_shape in func.tags and self._sizes_vary(name, args, options):
            watch.reject(f"the shape that {label} gives depends on the input's values")
        if _compat.works_in_place(func):
            # The trace takes its copy of a constant target now.
            if not lowering.record(func, args, options, written):
                callbacks.record(watch, func, args, options, written, [])
            return self._judged(func, args, options)
        return self._variable(func, args, options, written, tensors)

    def _without_effect(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """A write to a weight is tried on a copy. One that changes nothing, such as masking it again, is allowed."""
        with Tracing(None):
            copy = args[0].detach().clone()
            func(copy, *args[1:], **options)
        if len({values_at(each.data_ptr(), layout_of(each)) for each in (args[0], copy)}) > 1:
            self._watch.reject(f"{func.overloadpacket} changes the model's state")
        return args[0]

    def _sizes_vary(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> bool:
        if name == "index":
            masks = [each for each in tensors_in(args[1]) if each.dtype in (torch.bool, torch.uint8)]
            return any(_is_variable(self._watch, each) for each in masks)
        return _is_variable(self._watch, args[1]) if name == "masked_select" else options.get("output_size") is None

    def _draw(
        self, func: Any, args: Sequence[Any], options: dict[str, Any], written: Sequence[Any], is_variable: bool
    ) -> Any:
        watch = self._watch
        reason = f"{watch.function or func.overloadpacket} draws random numbers"
        if is_variable or written or not self._may_draw:
            watch.reject(reason)
        result = func(*args, **options)
        for tensor in tensors_in([result]):
            if not self._note_new(tensor, [], is_sealed=False):
                watch.reject(reason)
            watch.seal(*storage_of(tensor), f"{reason}, which are used")
        return result

    def _constant(
        self, func: Any, args: Sequence[Any], options: dict[str, Any], written: Sequence[Any], tensors: Sequence[Any]
    ) -> Any:
        watch, known = self._watch, _storages(tensors)
        result = self._judged(func, args, options)
        name, results = func.overloadpacket.__name__, list(tensors_in([result]))
        number = lowering.fill_value(func, args, options, results[0]) if len(results) == 1 else None
        if number is not None or name in UNINITIALISED:
            for tensor in filter(has_memory, results):
                self._note_filled(tensor, number, is_new=not written)
            return result
        for tensor in filter(has_memory, written):
            watch.note_escape(operand_of(tensor), "")
        for tensor in results:
            self._note_new(tensor, known)
        return result

    def _note_filled(self, tensor: torch.Tensor, number: float | None, is_new: bool) -> None:
        """A program can start from blank memory, or fill it with `number`, without a copy of it among the constants."""
        storage, address, size = storage_of(tensor)
        if is_new:
            self._watch.allocated(storage, address, size)
        if number is None:
            ctypes.memset(address, _POISON, size)
        else:
            target = operand_of(tensor)
            self._watch.record(HOST.elementwise, ("copy", target.dtype, target, (number,)))
        if is_new or tensor.nbytes == size:
            self._watch.seal(storage, address, size)

    def _variable(
        self, func: Any, args: Sequence[Any], options: dict[str, Any], written: Sequence[Any], tensors: Sequence[Any]
    ) -> Any:
        """For an operation whose results are new, or go to an `out` that it may have to grow."""
        watch, label, known = self._watch, str(func.overloadpacket), _storages(tensors)
        sized = [each for each in written if has_memory(each)]
        before = [(each.shape, each.data_ptr()) for each in sized]
        for operand in map(operand_of, sized):
            # Whatever else lies in its memory must be kept from before the write.
            watch.record(HOST.elementwise, ("copy", operand.dtype, operand, (operand,)))
        result = self._judged(func, args, options)
        if before != [(each.shape, each.data_ptr()) for each in sized]:
            watch.reject(f"{label} resizes a tensor that is not empty")
        values = list(result) if isinstance(result, list | tuple) else [result]
        if any(not (each is None or isinstance(each, torch.Tensor | list | tuple)) for each in values):
            watch.reject(f"{label} {_READS}")
        results = list(tensors_in(values))
        if not all(map(is_dense_on_host, results)):
            watch.reject(f"{label} gives a tensor that is sparse, nested, quantised, a subclass or not on the CPU")
        for tensor in filter(has_memory, [*results, *written]):
            storage, address, size = storage_of(tensor)
            if address not in known:
                known.append(address)
                watch.allocated(storage, address, size)
            elif not any(tensor is each for each in written) and address in _storages(tensors):
                watch.reject(f"{label} returns a view, which its schema does not declare")
        new = [each for each in results if not any(each is other for other in written)]
        if written or not lowering.record(func, args, options, new):
            callbacks.record(watch, func, args, options, written, results)
        return result


def _storages(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [each.untyped_storage().data_ptr() for each in tensors if has_memory(each)]


def _is_switched_off(func: Any, args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Attention and recurrent layers are marked as random, for the dropout that they may do."""
    named = _compat.named_arguments(func, args, options)
    return any(name in named and not named[name] for name in ("dropout_p", "dropout", "train", "training"))


def watched(function: Callable[[], Any], watch: Watch, strict: bool, may_draw: bool) -> Any:
    return watched_by(Operations(watch, strict, may_draw), function, watch)


def watched_by(operations: Operations, function: Callable[[], Any], watch: Watch) -> Any:
    """The function mode goes above the routing one, whose own looks at tensors it must not see."""
    escapes = Escapes(watch)
    try:
        _compat.push_function_mode(escapes)
        return _compat.under_dispatch_mode(operations, function)
    finally:
        try:
            _compat.remove_function_mode(escapes)
        except BaseException:  # Ctrl-C came in the removal itself.
            _compat.remove_function_mode(escapes)
            raise
