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
from convdrop._backend import Key, active_trace
from convdrop._core.layout import may_overlap
from convdrop._graph.mode import Recording
from convdrop._graph.record import record
from convdrop._graph.variable import Variable
from convdrop._program.calls import CallTrace, is_due
from convdrop.torch import _compat
from convdrop.torch._calls import programs
from convdrop.torch._calls.programs import Cached, Join, Signature, Tensors
from convdrop.torch._calls.tape import ShortTape, Tape, tape_of
from convdrop.torch._crossing import in_stream_order, is_borrowed, is_its_owner, materialized, to_array, to_tensor
from convdrop.torch._record.recorder import recorder
from convdrop.torch._settings import routed

# From convdrop tensors to a sequence of them, in which there may be None.
Function = Callable[..., Sequence[Any]]
_UNWATCHED = nullcontext()


class Gate(NamedTuple):
    """The derivative of a function of one tensor that only passes a cotangent on, or stops it."""

    # From a cotangent, and either the operand or the result.
    gradient: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    # It keeps what PyTorch's own function keeps, so that the other stays free to be written to.
    keeps_result: bool


class Ran(NamedTuple):
    """One call of `run`. If there is a `cached`, that does the same to other tensors of the same layouts."""

    tensors: Tensors
    results: Sequence[Any]
    overwrites: bool
    cached: Cached | None


def is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419  (faster)


def run(
    function: Function,
    tensors: Tensors,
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
    recorded = is_recorded(tensors)
    key = programs.key_of(signature, tensors, recorded)
    results: Sequence[Any] | None = None
    cached = programs.find(key)
    if cached and _compat.dispatch_mode_count() and not recorded:
        with _compat.without_dispatch_modes():
            results = cached.run(tensors)
    elif cached:
        results = cached.run(tensors)
    if results is None:
        operands = [materialized(tensor) for tensor in tensors]
        if recorded and gate is None:
            call = _Call(function, overwrites, key, copied)
            results = call.finished(len(tensors), Convdrop.apply(call, *operands))  # type: ignore[no-untyped-call]
        else:
            join = partial(_through_gate, gate, overwrites) if gate and recorded else None
            with _compat.without_dispatch_modes():
                results = _run_unrecorded(function, operands, overwrites, key, join)
            results = results if join is None else join(operands, results)
    if routed.ran is not None:
        routed.ran.append(Ran(tensors, results, overwrites, programs.find(key)))
    return results


def _run_unrecorded(
    function: Function, tensors: Tensors, overwrites: bool, key: Key | None, join: Join | None
) -> Tensors:
    inputs = [Variable._of(to_array(tensor, join is not None)) for tensor in tensors]
    given = [each._array for each in inputs]
    trace = CallTrace(key, given) if key and is_due(key) else None
    with in_stream_order(tensors[0]), Recording(False), trace.watching() if trace else _UNWATCHED:
        outputs = function(*inputs)
        _note_writes(tensors, inputs)
        arrays = [given[0]] if overwrites else _separate(outputs)
        results = tensors[:1] if overwrites else [None if array is None else to_tensor(array) for array in arrays]
    if key and trace:
        programs.keep(key, trace, given, arrays, join)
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
    """A recorded call, and from its forward pass on, how its results join PyTorch's graph. It holds no tensor."""

    __slots__ = (
        "constants",
        "copied",
        "function",
        "inputs",
        "is_cached",
        "key",
        "overwrites",
        "places",
        "result_count",
        "stand_ins",
        "tape",
    )

    def __init__(self, function: Function, overwrites: bool, key: Key | None, copied: Sequence[int]) -> None:
        self.function, self.overwrites, self.key, self.copied, self.is_cached = function, overwrites, key, copied, False

    def computed(self, tensors: Sequence[torch.Tensor], needs: Sequence[bool]) -> Tensors:
        """The results, and then what else the tape has saved."""
        inputs = [Variable._of(to_array(tensor, True)) for tensor in tensors]
        for variable, needed in zip(inputs, needs, strict=True):
            variable._requires_grad = needed
        key, given, operands, written = self.key, [each._array for each in inputs], list(inputs), int(self.overwrites)
        trace = CallTrace(key, given) if key and is_due(key) else None
        with in_stream_order(tensors[0]), Recording(True), trace.watching() if trace else _UNWATCHED:
            if written:
                operands[0] = record("overwritten", given[0], ("input", inputs[0], lambda c: c))
            outputs = self.function(*operands)
            arrays = _separate(outputs)
            carriers = given + [array for array in arrays if array]
            known = len(carriers)
            tape = tape_of(inputs, [output for output in outputs if output is not None], carriers)
            arrays += carriers[known:]
            played = [*tensors[:written], *[None if each is None else to_tensor(each) for each in arrays[written:]]]
        _note_writes(tensors[written:], inputs[written:])
        self._lay_out(tape, needs, outputs)
        if key and trace and tape.is_reusable():
            self.is_cached = True
            programs.keep(key, trace, given, arrays, self._joined)
        return played

    def _lay_out(self, tape: Tape | ShortTape, needs: Sequence[bool], outputs: Sequence[Variable | None]) -> None:
        # The function may hold on to a generator, or to other operands that are no tensors.
        del self.function
        self.tape, self.result_count = tape, len(outputs)
        self.places = [at for at, output in enumerate(outputs) if output is not None]
        self.constants = [at for at, output in enumerate(outputs) if output is not None and not output._requires_grad]
        # For each input that PyTorch can still reach, where among the saved tensors.
        self.inputs = {
            at: place for place, at in enumerate(tape.used) if self.overwrites <= at < len(needs) and at in tape.direct
        }
        self.stand_ins = [at for at, each in enumerate(needs) if tape.saves_history and each and at not in self.inputs]
        for count, at in enumerate(self.stand_ins):
            self.inputs[at] = len(tape.used) + count
            self.places.append(len(outputs) + count)
            tape.outputs.append(at)

    def attached(self, ctx: Any, tensors: Sequence[torch.Tensor], played: Tensors) -> tuple[torch.Tensor | None, ...]:
        ctx.call = self
        ctx.set_materialize_grads(False)
        results, carriers = played[: self.result_count], [*tensors, *[each for each in played if each is not None]]
        saved = [carriers[at] for at in self.tape.used]
        for at in self.stand_ins:
            saved.append(_stand_in(tensors[at]))
            results.append(saved[-1])
        if self.overwrites:
            ctx.mark_dirty(tensors[0])
        if self.constants:
            ctx.mark_non_differentiable(*[results[at] for at in self.constants])
        ctx.save_for_backward(*saved)
        return tuple(results)

    def finished(self, count: int, results: Sequence[Any]) -> Tensors:
        """From what `Convdrop` gave for `count` tensors."""
        node = results[0].grad_fn if self.copied else None
        for place, at in enumerate(self.tape.used if node is not None else ()):
            if at <= count and (at if at < count else -1) in self.copied:
                _compat.keep_a_copy(node, place)
        return list(results[: self.result_count])

    def _joined(self, tensors: Tensors, played: Tensors) -> Tensors:
        return self.finished(len(tensors), _apply((self, played), *tensors))


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        return _compat.empty_strided(tuple(tensor.shape), (0,) * tensor.dim(), tensor.dtype)  # type: ignore[no-any-return]
    return tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim())


class Convdrop(torch.autograd.Function):
    """After the function's results come stand-ins for the inputs that were not saved, where a saved value depends on
    them. A stand-in has one element of memory, and is the way by which a higher derivative reaches its input.
    """

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> Any:
        """`call` is a `_Call`, or that and what its program has already given."""
        if type(call) is tuple:
            return call[0].attached(ctx, tensors, call[1])
        # A dispatch mode would take the allocations for operations. Selective checkpointing would cache them.
        with _compat.without_dispatch_modes():
            return call.attached(ctx, tensors, call.computed(tensors, ctx.needs_input_grad[1:]))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Under `enable`, the routing mode is on the stack.
        return _compat.unrouted(Convdrop._backward, ctx, given)

    @staticmethod
    def _backward(ctx: Any, given: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
        call: _Call = ctx.call
        edges = ctx.next_functions
        cotangents = {at: cotangent for at, place in enumerate(call.places) if (cotangent := given[place]) is not None}
        # `needs_input_grad` would have a gradient penalty compute every weight's gradient, only to drop it.
        wanted = _compat.needed(edges)
        found: Tensors = [None] * (1 + len(edges))
        if cotangents and wanted:
            saved, outputs, signature = ctx.saved_tensors, list(cotangents), None
            if torch.is_grad_enabled():
                # The tape knows the history of the other values. PyTorch must not count it a second time.
                reached = call.inputs.values()
                saved = [
                    each if at in reached or not each.requires_grad else each.detach() for at, each in enumerate(saved)
                ]
            elif call.is_cached:
                signature = call, (wanted, outputs)
            tensors, gradients = [*saved, *cotangents.values()], partial(_gradients, call, outputs, wanted)
            if watching := _compat.dispatch_mode_count() and recorder():
                named = {f"the gradient of result {at}": each for at, each in cotangents.items()}
                results = watching.routed("gradient", (), named, partial(run, gradients, tensors, signature=signature))
            else:
                results = run(gradients, tensors, signature=signature)
            for at, result in zip(wanted, results, strict=True):
                found[1 + at] = result
        return tuple(found)


def _gradients(call: _Call, outputs: Sequence[int], wanted: Sequence[int], *values: Variable) -> list[Any]:
    """`values` are the saved ones, and then the cotangents of `outputs`."""
    carriers = [value._array for value in values[: len(call.tape.used)]]
    inputs = {at: values[place] for at, place in call.inputs.items()}
    return call.tape.gradients(carriers, inputs, dict(zip(outputs, values[-len(outputs) :], strict=True)), wanted)


class ConvdropGate(torch.autograd.Function):
    """For a function of one tensor whose gradient only selects. It is given the result."""

    @staticmethod
    def forward(ctx: Any, gate: Gate, overwrites: bool, results: Tensors, tensor: torch.Tensor) -> Any:
        (result,) = results
        ctx.gate = gate
        if overwrites:
            ctx.mark_dirty(tensor)
        # A program drops the copy, and then needs only the result.
        if not gate.keeps_result and (overwrites or active_trace()):
            with _UNWATCHED if active_trace() else _compat.without_dispatch_modes():
                ctx.save_for_backward(result.clone())
        else:
            ctx.save_for_backward(result if gate.keeps_result else tensor)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[None, None, None, torch.Tensor]:
        return None, None, None, _compat.unrouted(ctx.gate.gradient, cotangent, *ctx.saved_tensors)


_compat.never_compile_below(Convdrop.backward)
_compat.never_compile_below(ConvdropGate.backward)
_apply, _apply_gate = _compat.apply_of(Convdrop), _compat.apply_of(ConvdropGate)


def _through_gate(gate: Gate, overwrites: bool, tensors: Tensors, results: Tensors) -> Tensors:
    return [_apply_gate(gate, overwrites, results, *tensors)]
