"""Makes the program for one key, by running the model for real on copies of the inputs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convdrop._backend import HOST, StandardFloatMode, Tracing, empty_pool
from convdrop._backend.protocol import Backend
from convdrop._freeze import nested
from convdrop._freeze.library import Library
from convdrop._freeze.memory import Overlap, bytes_at, is_empty, operand_at, overlaps
from convdrop._freeze.prepared import Prepared, Returned
from convdrop._freeze.state import State, global_generators
from convdrop._freeze.tensors import flattened, replicas, values_of
from convdrop._freeze.values import are_close, perturb
from convdrop._freeze.watch import UNSEEN, Refusal, Watch
from convdrop._freeze.weights import Weights
from convdrop._program.constants import Constants
from convdrop._program.graph import slots_written
from convdrop._program.passes import optimize


class _Run(NamedTuple):
    """What a call did, without its tensors."""

    watch: Watch
    groups: Sequence[Overlap]
    structure: nested.Structure
    returned: list[Returned]
    results: list[bytes]
    written: dict[int, bytes]  # the values of the inputs that it changed, by their place

    def returns_alike(self, other: "_Run") -> bool:
        """Whether the results have the same containers, plain values and layouts."""
        return (self.structure, self.returned) == (other.structure, other.returned)


def _agrees(run: _Run, results: list[bytes], written: dict[int, bytes]) -> bool:
    """An operation that stays in PyTorch need not repeat its last bits."""
    if not run.watch.inexact:
        return (results, written) == (run.results, run.written)
    pairs = zip(run.returned, run.results, results, strict=True)
    return all(are_close(a, b, each.layout[2]) for each, a, b in pairs)


class Capture:
    """`parts` are the model's own objects, which nothing else changes. One thread may use it at a time."""

    def __init__(self, library: Library, model: Callable[..., Any], parts: Sequence[Any]) -> None:
        self.library, self.model, self._state, self.constants = library, model, State(library, parts), Constants()
        # Whether a program has matched the model on other values than it was traced with. Only the first must.
        self.is_checked = False
        tensors = [part for part in parts if isinstance(part, library.tensor)]
        # The device of a call without tensors.
        self._backend = next((each for each in map(library.backend, tensors) if each is not HOST), HOST)
        memories = list(map(library.memory, tensors))
        self.weights = Weights(self.constants, [each for each in memories if each])

    def restore(self) -> None:
        """Makes the model what it was when it was frozen, even if Ctrl-C or a fork has cut the last use short."""
        self.weights.restore()
        self._state.restore()

    def watch(self, backend: Backend = HOST) -> Watch:
        return Watch(self.constants, self.library.call, self.library.folders, self.library.way_out, backend)

    def eagerly(self, structure: nested.Structure, tensors: Sequence[Any]) -> Any:
        arguments, options = nested.rebuilt(structure, tensors)
        self.restore()
        try:
            return self.library.run(lambda: self.model(*arguments, **options), None)
        finally:
            self._state.restore()

    def prepare(
        self, structure: nested.Structure, tensors: Sequence[Any], without: frozenset[str]
    ) -> tuple[Prepared, list[Any]]:
        """The program, and the tensors that it gives for these inputs."""
        library = self.library
        self.restore()
        try:
            with StandardFloatMode():
                run = self._settled_run(structure, tensors)
                others, other_run = (tensors, run) if self.is_checked else self._other_run(structure, tensors)
        finally:
            self._state.restore()
        prepared = self._prepared(run, tensors, without)
        if not self.is_checked:
            if not other_run.returns_alike(run) or not self._repeats(prepared, others, other_run)[0]:
                run.watch.reject_whole(
                    "a second call's results are not the program's. The model has state or a random generator "
                    f"outside itself, or computes on another thread or in {UNSEEN.rstrip(',')}"
                )
            self.is_checked = True
        # A refusal must leave the caller's tensors as they were.
        trial = replicas(library, tensors) if prepared.written else tensors
        agrees, results = self._repeats(prepared, trial, run)
        if not agrees and not prepared.inexact:
            run.watch.reject_whole(
                f"the program's results are not the model's. Either {UNSEEN} changes a tensor, or a result is partly "
                "uninitialised"
            )
        return prepared, results if trial is tensors else prepared.run(tensors, list(map(library.address, tensors)))

    def _prepared(self, run: _Run, tensors: Sequence[Any], without: frozenset[str]) -> Prepared:
        empty_pool()
        graph = optimize(run.watch.graph, self.constants, without, self.weights.release_source_of)
        run.watch.forget()
        self.weights.note_reads(graph)
        # What the model's own run took goes back before the program takes its memory.
        self.weights.release()
        empty_pool()
        layouts, inexact = list(map(self.library.layout, tensors)), list(dict.fromkeys(run.watch.inexact))
        return Prepared(self.library, graph, layouts, run.groups, run.structure, run.returned, inexact)

    def _repeats(self, prepared: Prepared, tensors: Sequence[Any], run: _Run) -> tuple[bool, list[Any]]:
        """Whether the program does what the call did, and its results."""
        library = self.library
        results = prepared.run(tensors, list(map(library.address, tensors)))
        written = {at: values_of(library, tensors[at]) for at in run.written}
        return _agrees(run, [values_of(library, each) for each in results], written), results

    def _other_run(self, structure: nested.Structure, tensors: Sequence[Any]) -> tuple[list[Any], _Run]:
        """A call on other values, which shows what a trace has taken for a constant and is not one."""
        others = replicas(self.library, tensors)
        for each in others:
            perturb(self.library.address(each), self.library.layout(each), self.library.backend(each))
        try:
            run = self._checked_run(structure, others)
        except Refusal:
            raise
        except Exception:
            # The model has no result for those values.
            others = replicas(self.library, tensors)
            run = self._checked_run(structure, others)
        run.watch.forget()
        return others, run

    def _settled_run(self, structure: nested.Structure, tensors: Sequence[Any]) -> _Run:
        """A model may fill a cache, or compute a weight into an attribute. A second call must then change nothing."""
        generators = global_generators()
        first = self._checked_run(structure, tensors)
        changes, drawn = self._state.changes(), global_generators()
        if not changes and drawn == generators:
            return first
        second = self._checked_run(structure, tensors)
        second.watch.forget()
        later = self._state.changes()
        differ = not first.returns_alike(second) or not _agrees(first, second.results, second.written)
        # Another thread may be the one that draws.
        if generators != drawn != global_generators() and (differ or threading.active_count() == 1):
            first.watch.reject_whole("the model draws random numbers from Python or NumPy")
        if later != changes or differ:
            unsettled = [each for place, each in (changes | later).items() if changes.get(place) != later.get(place)]
            names = ", ".join([each.name for each in unsettled or changes.values()]) or "outside the model"
            first.watch.reject_whole(f"each call changes the model's state ({names})")
        return first

    def _checked_run(self, structure: nested.Structure, tensors: Sequence[Any]) -> _Run:
        watch = self.watch(self.library.backend(tensors[0]) if tensors else self._backend)
        try:
            run = self._run(watch, structure, tensors)
        except Exception as error:
            if watch.refusal is None or isinstance(error, Refusal):
                raise
        if watch.refusal is not None:
            raise Refusal(watch.refusal)
        if name := self._state.lasting_change():
            watch.reject_whole(f"the call changes the model's state ({name})")
        if watch.keeps_variables():
            names = ", ".join([each.name for each in self._state.changes().values()]) or "a hook, a global or a cache"
            watch.reject_whole(f"the call keeps a tensor that depends on the input, in the model's state ({names})")
        return run

    def _add_inputs(self, watch: Watch, inputs: Sequence[Any]) -> Sequence[Overlap]:
        """Tensors that share memory become one input of the graph: all their bytes."""
        addresses, layouts = list(map(self.library.address, inputs)), list(map(self.library.layout, inputs))
        groups = overlaps(addresses, layouts)
        for (first, *others), offsets, size in groups:
            whole = bytes_at(addresses[first] - offsets[0], size)
            watch.add_input(whole if others else operand_at(addresses[first], layouts[first]))
            if memory := self.library.memory(inputs[first]):
                owner, _, _ = memory
                watch.lent(owner, whole.address, size)
        return groups

    def _run(self, watch: Watch, structure: nested.Structure, tensors: Sequence[Any]) -> _Run:
        library = self.library
        inputs = replicas(library, tensors)
        addresses, layouts = list(map(library.address, inputs)), list(map(library.layout, inputs))
        groups = self._add_inputs(watch, inputs)
        arguments, options = given = nested.rebuilt(structure, inputs)
        with Tracing(watch):
            returned = library.run(lambda: self.model(*arguments, **options), watch)
            try:
                after, kept = flattened(library, given)
                result_structure, results = flattened(library, returned)
            except nested.Opaque as error:
                watch.reject_whole(f"the model returns {error}")
            results = [library.result(each, watch) for each in results]
        is_same = list(map(id, kept)) == list(map(id, inputs)) and list(map(library.layout, inputs)) == layouts
        if not is_same or after != structure or list(map(library.address, inputs)) != addresses:
            watch.reject_whole("the model changes one of its arguments, other than by writing to a tensor's elements")

        places = {id(each): at for at, each in enumerate(inputs)}
        described = [Returned(library.layout(each), places.get(id(each))) for each in results]
        for tensor, (layout, same) in zip(results, described, strict=True):
            if same is None and not is_empty(layout):
                watch.add_output(operand_at(library.address(tensor), layout))
        changed = slots_written(watch.graph.nodes)
        written = [
            at
            for group, view in zip(groups, watch.graph.inputs, strict=True)
            if view.slot in changed
            for at in group.members
        ]
        values = [values_of(library, each) for each in results]
        return _Run(
            watch, groups, result_structure, described, values, {at: values_of(library, inputs[at]) for at in written}
        )
