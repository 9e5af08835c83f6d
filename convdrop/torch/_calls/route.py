"""Runs one call of a PyTorch function through convdrop, or finds that it is PyTorch's to run."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from convdrop._backend import active_trace
from convdrop._core.layout import Shape, may_overlap
from convdrop._tensor import Tensor
from convdrop.torch import _compat
from convdrop.torch._calls import flops, half
from convdrop.torch._calls.autograd import Gate, is_recorded, run
from convdrop.torch._calls.binding import Arguments, Options, bound
from convdrop.torch._crossing import DTYPES, PLAIN, is_borrowed, make_resizable
from convdrop.torch._record.recorder import recorder


class Route(NamedTuple):
    """`function` takes what PyTorch's does, with convdrop's tensors and dtypes in place of PyTorch's."""

    function: Callable[..., Any]
    # Gives a result the strides that PyTorch's would have, since callers go on to view() it.
    layout: Callable[[Tensor], Tensor] | None = None
    # Turns PyTorch's arguments into `function`'s, or gives None to leave the call to PyTorch.
    prepare: Callable[..., tuple[Arguments, Options] | None] | None = None
    # Whether the result goes into the first argument, and a form of `function` that saves the copy.
    in_place: bool = False
    overwrite: Callable[..., Any] | None = None
    # Makes a `Gate` from the arguments after the first.
    gate: Callable[..., Gate] | None = None
    # Whether the result is a view of the first argument. Any other result gets memory of its own.
    is_view: bool = False
    # The tensor operands, and -1 for the result, that PyTorch does not save and so lets be written to.
    writable: tuple[int, ...] = ()
    # From PyTorch's arguments, a memory format that the result must be brought to.
    memory_format: Callable[..., torch.memory_format | None] | None = None
    # What the CPU's autocast makes of its operands, if anything.
    autocast: half.Autocast | None = None
    # Whether a first operand in half precision keeps that, beside wider weights.
    follows_first: bool = False
    # Whether it checks its operands' values, which a frozen model cannot do.
    reads_values: bool = False
    # Whether it makes floats of integers.
    takes_integers: bool = False


def call(name: str, route: Route, *arguments: Any) -> Any:
    """For a rewrite that has the native function's arguments. The result, or NotImplemented."""
    return _call(name, route, arguments, {}) if is_ours(arguments) else NotImplemented


def overwriting_call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """For a native function that writes to its operands. NotImplemented unless they can be written to as they are."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    are_writable = all(each.dtype in DTYPES and may_overwrite(each) for each in tensors) and not is_recorded(tensors)
    return _call(name, Route(function), arguments, {}, True) if is_ours(tensors) and are_writable else NotImplemented


def follow(name: str, route: Route, arguments: Arguments, options: Options) -> Any:
    """The result, or NotImplemented."""
    if "out" in options:
        out, options = options["out"], {key: value for key, value in options.items() if key != "out"}
        if out is not None:
            return _follow_into(out, name, route, arguments, options)
    if not is_ours([*arguments, *options.values()]):
        if not (route.takes_integers and _gives_floats(name, route, arguments, options)):
            return NotImplemented
        arguments = [
            each.to(torch.get_default_dtype()) if isinstance(each, torch.Tensor) else each for each in arguments
        ]
        return follow(name, route._replace(takes_integers=False), arguments, options)
    if route.reads_values and active_trace():
        return NotImplemented
    given = bound(name, arguments, options)
    prepared = given if given is None or route.prepare is None else route.prepare(*given[0], **given[1])
    if given is None or prepared is None:
        return NotImplemented
    if route.in_place:
        return _follow_in_place(name, route, *prepared)
    result = _call(name, route, *prepared)
    if _compat.dispatch_mode_count():
        flops.count(name, *given, result)
    memory_format = route.memory_format and route.memory_format(*given[0])
    return result if memory_format is None else result.contiguous(memory_format=memory_format)


def _gives_floats(name: str, route: Route, arguments: Arguments, options: Options) -> bool:
    """Whether PyTorch would convert these integers to the default dtype. A power is whole unless a float is in it."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    are_whole = all(
        is_plain(each) and not (each.is_floating_point() or each.is_complex() or each.is_quantized) for each in tensors
    )
    is_whole_power = "pow" in name and not any(type(each) is float for each in arguments)
    return (
        bool(tensors)
        and are_whole
        and not (route.in_place or is_whole_power or any(each is not None for each in options.values()))
    )


def _follow_in_place(name: str, route: Route, arguments: Arguments, options: Options) -> Any:
    target = arguments[0]
    if not target.is_floating_point():
        return NotImplemented
    if route.overwrite is not None and target.dtype in DTYPES and may_overwrite(target):
        return _call(name, route._replace(function=route.overwrite), arguments, options, overwrites=True)
    if _is_recorded([*arguments, *options.values()]):
        # A derivative may need the values that are about to be overwritten.
        before = target.clone()
        arguments = [before if each is target else each for each in arguments]
    elif _are_alike(target, [*arguments, *options.values()]) and may_overwrite(target):
        return _call(name, route._replace(function=_then_copied(name, route.function)), arguments, options, True)
    result = _call(name, route, arguments, options)
    _check_shape(name, tuple(result.shape), tuple(target.shape))
    return _copied(target, result)


def _are_alike(target: torch.Tensor, values: Arguments) -> bool:
    """Whether the result can go into `target` as it is computed."""
    dtypes = {each.dtype for each in values if isinstance(each, torch.Tensor)}
    is_wide = len(dtypes) == 1 and target.dtype in DTYPES and not torch.is_autocast_enabled("cpu")
    return is_wide and not may_overlap(tuple(target.shape), target.stride())


def _check_shape(name: str, result: Shape, target: Shape) -> None:
    if result != target:
        raise ValueError(f"{name}: the result has shape {result}, but the tensor has {target}. Do not work in place.")


@lru_cache(maxsize=1024)
def _then_copied(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A cached Program drops the copy."""

    def overwrite(target: Tensor, *arguments: Any, **options: Any) -> Tensor:
        result = function(target, *arguments, **options)
        _check_shape(name, result.shape, target.shape)
        target._array.overwritten().fill(result._array.apart_from(target._array))
        return target

    return overwrite


def _copied(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    # Selective checkpointing would skip a copy that it saw. A trace must see it.
    with nullcontext() if _compat.are_writes_watched() or active_trace() else _compat.without_dispatch_modes():
        return target.copy_(result)


def _follow_into(out: Any, name: str, route: Route, arguments: Arguments, options: Options) -> Any:
    """An `out` that must be converted or resized is left to PyTorch, as is the error for one that needs a gradient."""
    if not isinstance(out, torch.Tensor) or _is_recorded([out, *arguments, *options.values()]):
        return NotImplemented
    result = follow(name, route, arguments, options)
    if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (out.shape, out.dtype):
        make_resizable(out)
        return NotImplemented
    return _copied(out, result)


def _is_recorded(values: Arguments) -> bool:
    return is_recorded([value for value in values if isinstance(value, torch.Tensor)])


def may_overwrite(target: torch.Tensor) -> bool:
    """Otherwise `copy_` does the writing, or raises PyTorch's own error before any harm is done."""
    if target.is_neg() or (target.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if _compat.are_writes_watched():
        return False
    return not is_recorded([target]) or not (target.is_leaf or _compat.is_view(target))


def is_plain(tensor: object) -> bool:
    """A subclass counts once its own `__torch_function__` has passed the call on, if its memory holds its values."""
    return type(tensor) in PLAIN or (isinstance(tensor, torch.Tensor) and _compat.is_passed_on(tensor))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is plain, and its strides say where each element is."""
    return is_plain(tensor) and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_our_dtype(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype in DTYPES


def is_ours(values: Arguments) -> bool:
    """Whether it is arithmetic on real floats in plain tensors."""
    floats = False
    for value in values:
        if isinstance(value, torch.Tensor):
            special = value.is_complex() or value.is_quantized or value.is_nested or value.is_meta
            if special or value.layout is not torch.strided:
                return False
            if type(value) not in PLAIN and not (is_plain(value) or torch.compiler.is_exporting()):
                return False
            floats = floats or value.is_floating_point()
        elif isinstance(value, complex | torch.fx.Proxy) or (
            isinstance(value, torch.dtype) and not _is_our_dtype(value)
        ):
            return False
    return floats


def _unsupported_dtype(name: str, dtype: torch.dtype) -> TypeError:
    return TypeError(f"{name}: convdrop.torch has no arithmetic for {dtype}. Convert with .float().")


def _operand(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise NotImplementedError(f"{name}: convdrop.torch cannot run on {tensor.device}. Use the CPU or CUDA.")
    if tensor.dtype in DTYPES:
        return tensor
    if tensor.is_floating_point():
        raise _unsupported_dtype(name, tensor.dtype)
    return tensor.long()


def _check_context(name: str, device_type: str) -> None:
    """Each of these changes or records ATen's operations, and would miss convdrop's."""
    if device_type != "cpu" and torch.is_autocast_enabled(device_type):
        raise NotImplementedError(
            f"{name}: convdrop.torch follows autocast on the CPU alone. Leave it out, "
            f"or wrap the call in torch.autocast({device_type!r}, enabled=False)."
        )
    if _compat.is_transforming():
        raise NotImplementedError(
            f"{name}: convdrop.torch does not run under torch.func's transforms. Use torch.autograd.grad and a loop."
        )
    if _compat.is_tracing():
        raise NotImplementedError(
            f"{name}: a trace cannot record convdrop's kernels. Use torch.export, or a model that is not converted."
        )


def _call(name: str, route: Route, arguments: Arguments, options: Options, overwrites: bool = False) -> Any:
    if _compat.dispatch_mode_count() and (watching := recorder()):
        return watching.routed(name, arguments, options, lambda: _computed(name, route, arguments, options, overwrites))
    return _computed(name, route, arguments, options, overwrites)


def _widened(name: str, route: Route, arguments: Arguments, options: Options) -> Any:
    in_float32 = partial(_computed, name, route._replace(is_view=False), overwrites=False)
    return half.computed(in_float32, arguments, options, route.autocast, route.follows_first)


def _computed(name: str, route: Route, arguments: Arguments, options: Options, overwrites: bool) -> Any:
    values, count, keys = [*arguments, *options.values()], len(arguments), list(options)
    if route.autocast and torch.is_autocast_enabled("cpu"):
        return _widened(name, route, arguments, options)
    places, tensors = [], []
    for at, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            if value.dtype in half.NARROW:
                return _widened(name, route, arguments, options)
            places.append(at)
            tensors.append(_operand(name, value))
            values[at] = None
        elif isinstance(value, torch.dtype):
            if value in half.NARROW:
                return _widened(name, route, arguments, options)
            if value not in DTYPES:
                raise _unsupported_dtype(name, value)
            values[at] = DTYPES[value]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    _check_context(name, "cpu" if device is None else device.type)
    if device is not None:
        # PyTorch lets a 0-D tensor on the CPU stand for a number.
        tensors = [tensor.to(device) if tensor.is_cpu and not tensor.dim() else tensor for tensor in tensors]

    sources = list(range(len(tensors)))
    if len(set(map(id, tensors))) < len(tensors) and not is_recorded(tensors):
        # A trace tells its inputs apart by their memory.
        distinct = {id(each): each for each in tensors}
        sources, tensors = [list(distinct).index(id(each)) for each in tensors], list(distinct.values())

    def on_variables(*variables: Tensor) -> Sequence[Tensor]:
        filled = list(values)
        for at, source in zip(places, sources, strict=True):
            filled[at] = variables[source]
        result = route.function(*filled[:count], **dict(zip(keys, filled[count:], strict=True)))
        outputs = result if isinstance(result, tuple) else (result,)
        outputs = outputs if route.layout is None else tuple(map(route.layout, outputs))
        if overwrites or route.is_view:
            return outputs
        return [output.clone() if is_borrowed(output._array) else output for output in outputs]

    if route.is_view:
        return _compat.view_of_function(lambda: run(on_variables, tensors)[0])
    gate = route.gate(*arguments[1:], **options) if route.gate and places == [0] else None
    signature = ((route.function, route.layout), (places, sources, values, keys)) if device is None else None
    results = run(on_variables, tensors, overwrites, gate, signature, route.writable)
    return results[0] if len(results) == 1 else tuple(results)
