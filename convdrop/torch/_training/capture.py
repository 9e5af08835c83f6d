"""Traces a graph's forward and backward passes, by running both for real on copies of its inputs.

PyTorch's engine orders the backward pass and convdrop's rules compute it, exactly as in a converted model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from convdrop._backend import StandardFloatMode, Tracing, empty_pool
from convdrop._core.layout import may_overlap
from convdrop._freeze.values import values_at
from convdrop._freeze.watch import Refusal
from convdrop._program import halves
from convdrop._program.constants import Constants
from convdrop._program.passes import optimize
from convdrop.torch import _compat
from convdrop.torch._crossing import DTYPES
from convdrop.torch._freeze.operations import watched_by
from convdrop.torch._freeze.tensors import has_memory, is_lazy, layout_of, operand_of
from convdrop.torch._training.edges import Edges
from convdrop.torch._training.programs import Programs, Results
from convdrop.torch._training.watch import TrainingOperations, TrainingWatch

# Runs the graph on its tensors, routed. The second argument is handed a function that calls the graph, and calls that.
Routed = Callable[[Sequence[torch.Tensor], Callable[[Callable[[], Any]], Any]], Sequence[Any]]
# The places of the outputs that get a cotangent.
Used = tuple[int, ...]


def plainly(call: Callable[[], Any]) -> Any:
    return call()


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy: torch.Tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor.detach())


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that need gradients keep their memory, which the trace lets nothing write to."""
    return [each.detach().requires_grad_() if each.requires_grad else _copy(each) for each in tensors]


def _is_simple(tensor: torch.Tensor) -> bool:
    return has_memory(tensor) and not is_lazy(tensor) and not may_overlap(*layout_of(tensor)[:2])


def _tensors_among(returned: Sequence[Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A program gives each memory of its own, so none may share that of another or of an input."""
    outputs = [each for each in returned if isinstance(each, torch.Tensor)]
    _require(all(_is_simple(each) and each.dtype in DTYPES for each in outputs), "an output is empty or unusual")
    _require(all(isinstance(each, torch.Tensor | int | float | None) for each in returned), "an output is no tensor")
    storages = {each.untyped_storage().data_ptr() for each in (*inputs, *outputs)}
    _require(len(storages) == len(inputs) + len(outputs), "outputs share memory")
    return outputs


def _cotangents(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Any values will do that leave no sum exact."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.rand(each.shape, generator=generator, dtype=each.dtype, device="cpu") - 0.5 for each in outputs]
    return [torch.empty_like(output.detach()).copy_(each) for output, each in zip(outputs, values, strict=True)]


def _laid_out_as(target: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """PyTorch takes over a gradient that has its parameter's layout."""
    _require(gradient.layout is torch.strided and gradient.dtype in DTYPES, "a gradient is sparse or narrow")
    return torch.empty_like(target).copy_(gradient)


class _Capture:
    """Each result is copied into memory of its own. The passes remove the copies that nothing needs."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        self._constants, self._inputs = Constants(), _copies(given)
        self.watch = TrainingWatch(self._constants, torch.zeros(1, dtype=torch.int64, device="cpu"))
        self._operations = TrainingOperations(self.watch)
        _require(self._add_inputs([*self._inputs, self.watch.order]), "inputs overlap")
        pairs = zip(self._inputs, self.watch.graph.inputs, strict=False)
        self.watch.read_only = {view.slot for each, view in pairs if each.requires_grad}

    def _add_inputs(self, tensors: Sequence[torch.Tensor]) -> bool:
        """False if one lies where another tensor has."""
        return False not in [self.watch.add_input(operand_of(each)) for each in tensors]

    def _in_sight(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with Tracing(self.watch):
            return _compat.under_dispatch_mode(self._operations, partial(function, *arguments))

    def _add_output(self, make: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> None:
        result = self._in_sight(make, *arguments)
        self.watch.add_output(operand_of(result))

    def programs(self, routed: Routed, used: Used | None) -> Programs:
        watch, inputs = self.watch, self._inputs
        with Tracing(watch):
            returned = routed(inputs, lambda call: watched_by(self._operations, call, watch))
        outputs = _tensors_among(returned, inputs)
        _require(all(each.is_leaf for each in inputs), "a write gives an input a history")
        differentiable = tuple([at for at, each in enumerate(outputs) if each.requires_grad])
        constants = [None if isinstance(each, torch.Tensor) else (each,) for each in returned]
        results = Results(constants, differentiable, differentiable if used is None else used)
        _require(results.used, "no output needs a gradient")
        for each in outputs:
            self._add_output(_copy, each)
        halves.pause(watch.graph)

        watch.may_draw = False
        edges, seeded = Edges(inputs, outputs), [outputs[at] for at in results.used]
        cotangents = _cotangents(seeded)
        self._add_inputs(cotangents)
        gradients = self._in_sight(edges.gradients, seeded, cotangents)
        present = [each is not None for each in gradients]
        for place, at in enumerate(edges.receivers):
            if present[place]:
                self._add_output(_laid_out_as, inputs[at].detach(), gradients[place])
        del gradients

        _require(not watch.refusal, str(watch.refusal))
        both = halves.split(optimize(watch.graph, self._constants), len(inputs) + 1, len(outputs))
        if both is None:
            raise Refusal("the backward pass writes to an input")
        return Programs(both, inputs, watch.order, results, edges.receivers, present, watch.has_drawn)


def _traced(routed: Routed, given: Sequence[torch.Tensor], used: Used | None) -> Programs:
    traced, state = _Capture(given), torch.get_rng_state()
    try:
        return traced.programs(routed, used)
    finally:
        traced.watch.forget()
        if traced.watch.has_drawn:
            torch.set_rng_state(state)


def _outcome(step: Callable[[list[torch.Tensor]], Sequence[Any]], given: Sequence[torch.Tensor], draws: bool) -> object:
    """It has other random numbers than the trace had."""
    empty_pool()
    inputs = _copies(given)
    with torch.random.fork_rng([], draws):
        if draws:
            torch.default_generator.manual_seed(0)
        tensors = [*inputs, *step(inputs), torch.get_rng_state() if draws else None]
    return [None if each is None else hash(values_at(each.data_ptr(), layout_of(each))) for each in tensors]


def _routed_step(routed: Routed, used: Used, inputs: list[torch.Tensor]) -> list[Any]:
    outputs = [each for each in routed(inputs, plainly) if isinstance(each, torch.Tensor)]
    seeded = [outputs[at] for at in used]
    return [*outputs, *Edges(inputs, outputs).gradients(seeded, _cotangents(seeded))]


def _program_step(programs: Programs, inputs: list[torch.Tensor]) -> list[Any]:
    arena = programs.new_arena()
    outputs = (programs.forward(inputs, arena) or [])[:-1]
    cotangents = _cotangents([outputs[at] for at in programs.results.used])
    return [*outputs, *programs.backward([inputs[at] for at in programs.reads], cotangents, arena)]


def capture(routed: Routed, inputs: Sequence[torch.Tensor], used: Used | None) -> Programs:
    """By default, every output that needs a gradient is `used`. It raises `Refusal`, or whatever the graph does."""
    _require(all(map(_is_simple, inputs)), "an input is empty, or its elements overlap")
    empty_pool()
    with StandardFloatMode():
        programs = _traced(routed, inputs, used)
        # A few calls take other ways under a trace, so the check is against one without.
        steps = partial(_routed_step, routed, programs.results.used), partial(_program_step, programs)
        expected, found = (_outcome(step, inputs, programs.draws) for step in steps)
    empty_pool()
    _require(found == expected, "the programs' results are not the graph's")
    return programs
