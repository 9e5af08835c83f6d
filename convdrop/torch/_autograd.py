"""Runs any function of convdrop's tensors on PyTorch's, differentiably to any order.

The function's own tape gives its gradients. Taking them is one more such function, so it runs the same way.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from convdrop._array import Array
from convdrop._backend import Key
from convdrop._core.layout import may_overlap
from convdrop._graph.mode import Recording
from convdrop._graph.record import record
from convdrop._graph.variable import Variable
from convdrop._program.calls import CallTrace, is_due
from convdrop.torch import _cached, _compat
from convdrop.torch._cached import Signature
from convdrop.torch._crossing import in_stream_order, is_borrowed, is_its_owner, materialized, to_array, to_tensor
from convdrop.torch._record.recorder import recorder
from convdrop.torch._tape import ShortTape, Tape, tape_of

# From convdrop tensors to a sequence of them, in which there may be None.
Function = Callable[..., Sequence[Any]]
_UNWATCHED = nullcontext()


class Gate(NamedTuple):
    """The derivative of a function of one tensor that only passes a cotangent on, or stops it."""

    # From a cotangent, and either the operand or the result.
    gradient: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    # It keeps what PyTorch's own function keeps, so that the other stays free to be written to.
    keeps_result: bool


def is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def run(
    function: Function,
    tensors: Sequence[torch.Tensor],
    overwrites: bool = False,
    gate: Gate | None = None,
    signature: Signature | None = None,
    copied: Sequence[int] = (),
) -> Sequence[Any]:
    """With `overwrites`, the function's one result is its first operand, changed in place.

    With a `signature`, which stands for all else that `function` depends on, the call may be cached.
    What is saved of the operands in `copied`, where -1 is the result, is a copy.
    """
    if _compat.is_in_dual_level() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):  # type: ignore[no-untyped-call]
        raise NotImplementedError(
            "convdrop.torch has no forward-mode derivatives. Call torch.autograd.functional.jvp instead."
        )
    tensors = [materialized(tensor) for tensor in tensors]
    if is_recorded(tensors):
        call = _Call(function, overwrites, signature)
        if gate is not None:
            return [ConvdropGate.apply(call, gate, *tensors)]  # type: ignore[no-untyped-call]
        results: Sequence[Any] = Convdrop.apply(call, *tensors)  # type: ignore[no-untyped-call]
        node = results[0].grad_fn if copied else None
        for place, at in enumerate(node.tape.used if node is not None else ()):
            if at <= len(tensors) and (at if at < len(tensors) else -1) in copied:
                _compat.keep_a_copy(node, place)
        return results[: call.result_count]
    with _compat.without_dispatch_modes():
        return _run_unrecorded(function, tensors, overwrites, signature)


def _run_unrecorded(
    function: Function, tensors: Sequence[torch.Tensor], overwrites: bool, signature: Signature | None
) -> Sequence[Any]:
    key = _cached.key_of(signature, tensors)
    program = _cached.program_of(key)
    if program is not None and (results := program.run(tensors, False)):
        return results
    inputs = [Variable._of(to_array(tensor, False)) for tensor in tensors]
    given = [each._array for each in inputs]
    trace = CallTrace(key, given) if key and is_due(key) else None
    with in_stream_order(tensors[0]), Recording(False), trace.watching() if trace else _UNWATCHED:
        outputs = function(*inputs)
        _note_writes(tensors, inputs)
        arrays = [given[0]] if overwrites else _separate(outputs)
        results = list(tensors[:1]) if overwrites else [None if array is None else to_tensor(array) for array in arrays]
    if key and trace:
        _cached.keep(key, trace, given, arrays)
    return results


def _note_writes(tensors: Sequence[torch.Tensor], inputs: Sequence[Variable]) -> None:
    for tensor, variable in zip(tensors, inputs, strict=True):
        if variable._array.storage.version:
            torch.autograd.graph.increment_version(tensor)


def _separate(outputs: Sequence[Variable | None]) -> list[Array | None]:
    """PyTorch takes over a gradient that looks unshared, and adds to it in place. One that is shared is copied."""
    arrays: list[Array | None] = []
    for output in outputs:
        array = None if output is None else output._array
        if array and not _is_visibly_shared(array):
            shared = is_borrowed(array) or any(other and other.storage is array.storage for other in arrays)
            array = array.copy() if shared else array
        arrays.append(array)
    return arrays


def _is_visibly_shared(array: Array) -> bool:
    return is_borrowed(array) and (is_its_owner(array) or may_overlap(array.shape, array.strides))


class _Call:
    __slots__ = ("function", "overwrites", "result_count", "signature")

    def __init__(self, function: Function, overwrites: bool, signature: Signature | None) -> None:
        self.function, self.overwrites, self.signature, self.result_count = function, overwrites, signature, 0


class Convdrop(torch.autograd.Function):
    """After the function's results come stand-ins for the inputs that were not saved, where a saved value depends on
    them. A stand-in has one element of memory, and is the way by which a higher derivative reaches its input.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # A dispatch mode would take the allocations for operations. Selective checkpointing would cache them.
        with _compat.without_dispatch_modes():
            return Convdrop._forward(ctx, call, tensors)

    @staticmethod
    def _forward(ctx: Any, call: _Call, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        key = None if call.overwrites else _cached.key_of(call.signature, tensors, ctx.needs_input_grad[1:])
        program = _cached.program_of(key)
        played = None if program is None else program.run(tensors, True)
        ctx.is_cached = bool(played)
        if program is None or played is None:
            return Convdrop._record(ctx, call, tensors, key)
        carriers, tape = [*tensors, *played], program.tape
        ctx.tape, ctx.places, call.result_count = tape, [0], 1
        ctx.inputs = {at: place for place, at in enumerate(tape.used) if at < len(tensors)}
        ctx.save_for_backward(*[carriers[at] for at in tape.used])
        return (played[0],)

    @staticmethod
    def _record(
        ctx: Any, call: _Call, tensors: Sequence[torch.Tensor], key: Key | None
    ) -> tuple[torch.Tensor | None, ...]:
        inputs = [Variable._of(to_array(tensor, True)) for tensor in tensors]
        for variable, needed in zip(inputs, ctx.needs_input_grad[1:], strict=True):
            variable._requires_grad = needed
        operands, written = list(inputs), int(call.overwrites)
        trace = CallTrace(key, [each._array for each in inputs]) if key and is_due(key) else None
        with in_stream_order(tensors[0]), Recording(True), trace.watching() if trace else _UNWATCHED:
            if written:
                operands[0] = record("overwritten", inputs[0]._array, ("input", inputs[0], lambda c: c))
            outputs = call.function(*operands)
            arrays = _separate(outputs)
            results = (
                list(tensors[:1]) if written else [None if array is None else to_tensor(array) for array in arrays]
            )
            present = [at for at, output in enumerate(outputs) if output is not None]
            carriers = [variable._array for variable in inputs] + [array for array in arrays if array]
            known = [*tensors, *[results[at] for at in present]]
            tape = tape_of(inputs, [outputs[at] for at in present], carriers)
            saved: list[Any] = [known[at] if at < len(known) else to_tensor(carriers[at]) for at in tape.used]
        _note_writes(tensors[written:], inputs[written:])
        if key and trace and type(tape) is ShortTape and outputs[0]._requires_grad and tape.is_reusable():
            _cached.keep(key, trace, carriers[: len(inputs)], carriers[len(inputs) :], tape)

        ctx.tape, ctx.places, call.result_count = tape, present, len(results)
        # For each input that PyTorch can still reach, where among the saved tensors.
        ctx.inputs = {
            at: place for place, at in enumerate(tape.used) if written <= at < len(inputs) and at in tape.direct
        }
        for at, tensor in enumerate(tensors if tape.saves_history else ()):
            if inputs[at]._requires_grad and at not in ctx.inputs:
                ctx.inputs[at] = len(saved)
                ctx.places.append(len(results))
                tape.outputs.append(at)
                saved.append(tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim()))
                results.append(saved[-1])
        if written:
            ctx.mark_dirty(tensors[0])
        ctx.mark_non_differentiable(
            *[results[at] for at in present if at < len(outputs) and not outputs[at]._requires_grad]
        )
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Under `enable`, the routing mode is on the stack.
        return _compat.unrouted(Convdrop._backward, ctx, given)

    @staticmethod
    def _backward(ctx: Any, given: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
        tape: Tape | ShortTape = ctx.tape
        places = ctx.inputs
        cotangents = {at: cotangent for at, place in enumerate(ctx.places) if (cotangent := given[place]) is not None}
        # `needs_input_grad` would have a gradient penalty compute every weight's gradient, only to drop it.
        wanted = [at for at, (node, _) in enumerate(ctx.next_functions) if _compat.is_needed(node)]
        found = {}
        if cotangents and wanted:
            # The tape knows the history of the other values. PyTorch must not count it a second time.
            saved = [
                tensor if place in places.values() or not tensor.requires_grad else tensor.detach()
                for place, tensor in enumerate(ctx.saved_tensors)
            ]
            outputs, count = list(cotangents), len(saved)

            def gradients(*values: Variable) -> list[Any]:
                carriers = [value._array for value in values[: len(tape.used)]]
                inputs = {at: values[place] for at, place in places.items()}
                seeds = dict(zip(outputs, values[count:], strict=True))
                return tape.gradients(carriers, inputs, seeds, wanted)

            signature = (tape, wanted) if ctx.is_cached and not torch.is_grad_enabled() else None
            compute = partial(run, gradients, [*saved, *cotangents.values()], signature=signature)
            watching = _compat.dispatch_mode_count() and recorder()
            named = {f"the gradient of result {at}": each for at, each in cotangents.items()} if watching else {}
            results = watching.routed("gradient", (), named, compute) if watching else compute()
            found = dict(zip(wanted, results, strict=True))
        return None, *[found.get(at) for at in range(len(ctx.next_functions))]


class ConvdropGate(torch.autograd.Function):
    """For a function of one tensor whose gradient only selects. ATen does that exactly, in a pass."""

    @staticmethod
    def forward(ctx: Any, call: _Call, gate: Gate, tensor: torch.Tensor) -> Any:
        (result,) = run(call.function, [tensor], call.overwrites, signature=call.signature)
        if call.overwrites:
            ctx.mark_dirty(tensor)
        ctx.gate = gate
        with _compat.without_dispatch_modes():
            ctx.save_for_backward(result if gate.keeps_result else result.clone() if call.overwrites else tensor)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, _compat.unrouted(lambda: ctx.gate.gradient(cotangent, ctx.saved_tensors[0].detach()))
