"""Sees ATen's operations as a dispatch mode. Routed calls, which no such mode sees, come to it by themselves."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
import xxhash

from convdrop._random import Generator
from convdrop._records import Record, Writer
from convdrop.torch import _compat
from convdrop.torch._aten import BOOKKEEPING, UNINITIALISED, names
from convdrop.torch._digest import described, digest
from convdrop.torch._record.sites import Sites

_UNRECORDED = (*BOOKKEEPING, "c10d")
# Whether these run at all depends on layouts and devices.
_KEEP_VALUES = names("clone _unsafe_view _pin_memory is_pinned record_stream unsafe_split unsafe_split_with_sizes")
# These read no value of their first operand.
_IGNORE_FIRST = names("""
    copy_ fill_ zero_ random_ uniform_ normal_ bernoulli_ exponential_ geometric_ log_normal_ cauchy_ zeros_like
    ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
# Their other results are for their backward passes, which take them under these names, and are partly uninitialised.
_HAVE_WORKSPACE = ("mkldnn_rnn_layer", "_cudnn_rnn", "cudnn_batch_norm", "_ctc_loss", "_embedding_bag", "_scaled_dot")
_UNREAD = names("""
    workspace reserve reserveSpace log_alpha offset2bag bag_size maximum_indices philox_seed philox_offset logsumexp
    device layout memory_format pin_memory non_blocking cudnn_enabled
""")
_LONGEST_TEXT = 80


def _text(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return described(value)
    if isinstance(value, torch.Generator):
        return f"state {digest(value.get_state())}"
    if isinstance(value, list | tuple):
        text = f"[{', '.join([_text(each) or 'None' for each in value])}]"
        return text if len(text) <= _LONGEST_TEXT else f"{len(value)} items {xxhash.xxh3_64_hexdigest(text.encode())}"
    return str(value) if isinstance(value, int | float | complex | str | torch.dtype | Generator) else None


def _texts(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    return {name: text for name, value in named if name not in _UNREAD and (text := _text(value)) is not None}


@cache
def _routed_names(name: str, count: int) -> list[str]:
    fitting = [each for each in _compat.signatures(name) if len(each) >= count]
    return [each.name for each in fitting[0][:count]] if fitting else [f"operand {at}" for at in range(count)]


class Recorder(_compat.TorchDispatchMode):
    """A process that is forked inherits it, and records nothing."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._writer, self._sites, self.process = writer, Sites(), os.getpid()

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _compat.without_function_modes():
            if func.namespace in _UNRECORDED or self.process != os.getpid():
                return func(*args, **kwargs or {})
            return self._operation(func, args, kwargs or {})

    def _operation(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        label = str(func.overloadpacket)
        name = label.removeprefix("aten.")
        if name == "lift_fresh":
            # A DataLoader makes an empty tensor for each batch, whenever that arrives.
            if args[0].numel():
                self._write("a tensor from NumPy or Python", {"data": _compat.unwatched(described, args[0])}, [])
            return func(*args, **options)
        if name in UNINITIALISED:
            # What a partial write leaves of new memory would differ from run to run.
            result = func(*args, **options)
            return _compat.unwatched(result.zero_) if result.layout is torch.strided else result
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _KEEP_VALUES or _is_move(name, args, options):
            if name != "detach" and torch.is_grad_enabled() and getattr(args[0], "requires_grad", False):
                self._sites.here(label)
            return func(*args, **options)
        named = _compat.named_arguments(func, args, options)
        if torch.Tag.nondeterministic_seeded in func.tags and named.get("generator") is None:
            named["generator"] = torch.default_generator
        for key in [*_compat.out_names(func), *["self"] * (name in _IGNORE_FIRST)]:
            del named[key]
        operands = _compat.unwatched(_texts, named.items())
        result = func(*args, **options)
        results = _compat.written_arguments(func, args, options) if result is None else result
        self._write(label, operands, results[:1] if name.startswith(_HAVE_WORKSPACE) else results)
        return result

    def routed(self, name: str, arguments: Sequence[Any], options: dict[str, Any], compute: Callable[[], Any]) -> Any:
        if self.process != os.getpid():
            return compute()
        named = [*zip(_routed_names(name, len(arguments)), arguments, strict=True), *options.items()]
        operands = _compat.unwatched(_texts, named)
        result = compute()
        self._write(f"convdrop.{name}", operands, result)
        return result

    def _write(self, operation: str, operands: dict[str, str], result: Any) -> None:
        values = result if isinstance(result, list | tuple) else [result]
        results = _compat.unwatched(lambda: [_text(each) or "None" for each in values])
        self._writer.write(Record(operation, operands, results, *self._sites.here(operation)))


def _is_move(name: str, args: Sequence[Any], options: dict[str, Any]) -> bool:
    return name == "_to_copy" and options.get("dtype") in (None, args[0].dtype)


def recorder() -> Recorder | None:
    return next((mode for mode in _compat.dispatch_modes()[::-1] if type(mode) is Recorder), None)
