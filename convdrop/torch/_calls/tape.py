"""The graph of one convdrop call, apart from the values that it saved.

PyTorch keeps those values. Only then does it check them for changes, free them, and let checkpointing drop them.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from types import FunctionType
from typing import Any, NamedTuple

from convdrop import _engine
from convdrop._array import Array, Storage
from convdrop._core import layout as _layout
from convdrop._core.layout import Shape, Strides
from convdrop._graph.mode import state
from convdrop._graph.record import ZERO, _Primitive
from convdrop._graph.variable import Edge, Node, Saved, Variable
from convdrop.torch._crossing import is_borrowed

# Which variable something is: the number of an input, or the number of inputs plus that of a node.
Source = int


class _Kept(NamedTuple):
    """A saved value, as a view of one of the carriers."""

    carrier: int
    offset: int
    shape: Shape
    strides: Strides
    source: Source | None
    is_variable: bool


class _Carried(NamedTuple):
    """A saved value that is a whole carrier: an input, or an array with these strides."""

    at: int
    carrier: int
    strides: Any


class _Step(NamedTuple):
    name: str
    edges: list[tuple[Source, tuple[Any, ...]] | None]
    rule: Callable[..., Sequence[object]]
    saved: list[object]


class Tape:
    """`carriers` is every array that must be handed back to `gradients`. The tape itself holds none."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], carriers: list[Array]) -> None:
        """`carriers` starts with the arrays that PyTorch has tensors for. Others are added as they are found."""
        nodes = _history(outputs)
        sources = {id(each): at for at, each in enumerate([*inputs, *nodes])}
        # The steps that a first derivative goes through. The others only give saved values their history.
        walked = _engine.nodes_below([Edge.to(output, "") for output in outputs])
        self._walked = {sources[id(node)] - len(inputs) for node in walked}
        self.used: list[int] = []
        # Whether a saved value was computed from the inputs, so that higher derivatives lead back to them.
        self.saves_history = False
        # The inputs that a higher derivative reaches at once. It reaches the others through this call's backward.
        self.direct: set[int] = set()
        # A long tape would otherwise search all its carriers for each saved value.
        self._places: dict[int, int] = {}
        by_storage: dict[int, list[int]] = defaultdict(list)
        for at, carrier in enumerate(carriers):
            by_storage[id(carrier.storage)].append(at)

        def kept(value: object, node: Node) -> object:
            if isinstance(value, Array):
                return self._keep(value, carriers, by_storage, None, False)
            if not isinstance(value, Saved):
                return value
            source = sources.get(id(node if value.origin is None else value.origin))
            self.saves_history |= source is not None and source >= len(inputs)
            found = self._keep(value.array, carriers, by_storage, source, True)
            # The two ways add terms in different orders, so the choice must not hang on whether a reshape copied.
            origin, is_view = _rearranged_from(node if value.origin is None else value.origin, value.array.shape)
            at = sources.get(id(origin), len(inputs))
            if at >= len(inputs):
                self.direct.add(self.used[found.carrier])
            elif is_view:
                self.direct.add(at)
                self._place_of(at)
            return found

        self._steps = [
            _Step(
                node.name,
                [
                    (sources[id(edge.target)], edge[1:]) if edge and id(edge.target) in sources else None
                    for edge in node.edges
                ],
                node.rule,
                [kept(value, node) for value in node.saved],
            )
            for node in nodes
        ]
        self.outputs = [sources.get(id(output._node or output)) for output in outputs]
        self._carrier_strides = [carriers[at].strides for at in self.used]
        self._inputs = [
            (array.storage.backend, array.shape, array.strides, array.dtype)
            for array in (each._array for each in inputs)
        ]

    def is_reusable(self) -> bool:
        """Whether it serves other values too. A rule may hold on to some of this call's, such as indices."""
        return not _reaches_an_array([each for step in self._steps for each in (step.rule, *step.saved)])

    def _place_of(self, carrier: int) -> int:
        """Among those that are used, which it now is."""
        if carrier not in self._places:
            self._places[carrier] = len(self.used)
            self.used.append(carrier)
        return self._places[carrier]

    def _keep(
        self,
        array: Array,
        carriers: list[Array],
        by_storage: dict[int, list[int]],
        source: Source | None,
        is_variable: bool,
    ) -> _Kept:
        sharing = by_storage[id(array.storage)]
        at = next((at for at in sharing if _holds(carriers[at], array)), len(carriers))
        if at == len(carriers):
            array = array.copy() if sharing or min(array.strides, default=0) < 0 else array
            carriers.append(array)
            by_storage[id(array.storage)].append(at)
        offset = (array.address - carriers[at].address) // array.dtype.itemsize
        return _Kept(self._place_of(at), offset, array.shape, array.strides, source, is_variable)

    def gradients(
        self, carriers: Sequence[Array], inputs: dict[int, Any], cotangents: dict[int, Any], wanted: Sequence[int]
    ) -> list[Any]:
        """The gradients of the `wanted` inputs, given the cotangents of some outputs.

        It builds the graph afresh, on `inputs` where those are given, so that threads can share a tape.
        """
        arrays = [_with_strides(*pair) for pair in zip(carriers, self._carrier_strides, strict=True)]
        built: list[Any] = [inputs[at] if at in inputs else self._valueless(at) for at in range(len(self._inputs))]
        for at in wanted:
            built[at]._requires_grad = True

        def variable(array: Array, source: Source | None) -> Variable:
            if source is not None and source < len(self._inputs):
                leaf: Variable = built[source]
                return leaf
            return Variable._of(array, None if source is None else built[source])

        def restored(kept: _Kept) -> object:
            array = arrays[kept.carrier].view(kept.shape, kept.strides, kept.offset)
            if not kept.is_variable:
                return array
            return Saved(
                variable(array, kept.source), 0 if kept.source == len(built) - 1 >= len(self._inputs) else None
            )

        for at, step in enumerate(self._steps):
            if not state.recording and at not in self._walked:
                built.append(None)
                continue
            node = _Primitive(step.name, [edge and Edge(built[edge[0]], *edge[1]) for edge in step.edges], step.rule)
            built.append(node)
            node.saved = [restored(value) if type(value) is _Kept else value for value in step.saved]
        outputs = [variable(cotangent._array, self.outputs[at]) for at, cotangent in cotangents.items()]
        for output in outputs:
            output._requires_grad = True
        targets = [built[at] for at in wanted]
        return _engine.gradients("backward", outputs, list(cotangents.values()), targets, None, state.recording)

    def _valueless(self, at: int) -> Variable:
        """An input that no rule saved, and so none reads."""
        backend, *layout = self._inputs[at]
        return Variable._of(Array(Storage(backend, None), 0, *layout))  # type: ignore[arg-type]


class ShortTape:
    """For a call that was one operation on the inputs themselves, as most are. Its rule needs no graph around it."""

    saves_history = False

    def __init__(self, node: _Primitive, sources: dict[int, int], carriers: list[Array]) -> None:
        self._operation, self._rule = node.name, node.rule
        self.outputs: list[Source | None] = []
        self._edges = [edge and (sources[id(edge.target)], edge[1:]) for edge in node.edges]
        self._saved = list(node.saved or ())
        self.used: list[int] = []
        self.direct = self.used
        for place, value in enumerate(self._saved):
            if type(value) is Saved:
                at, strides = sources[id(value.origin)], None
            elif type(value) is Array:
                at, strides = len(carriers), value.strides
                carriers.append(value)
            else:
                continue
            if at not in self.used:
                self.used.append(at)
            self._saved[place] = _Carried(at, self.used.index(at), strides)

    def is_reusable(self) -> bool:
        return not _reaches_an_array([self._rule, *self._saved])

    def gradients(
        self, carriers: Sequence[Array], inputs: dict[int, Any], cotangents: dict[int, Any], wanted: Sequence[int]
    ) -> list[Any]:
        saved = list(self._saved)
        for place, value in enumerate(saved):
            if type(value) is _Carried:
                is_input = value.strides is None
                saved[place] = inputs[value.at] if is_input else _with_strides(carriers[value.carrier], value.strides)
        (cotangent,), found = cotangents.values(), {}
        backend = cotangent._array.storage.backend
        needs = [edge is not None and edge[0] in wanted for edge in self._edges]
        for edge, needed, gradient in zip(self._edges, needs, self._rule(cotangent, needs, *saved), strict=True):
            if edge and needed and gradient is not None:
                expected = Edge(cotangent, *edge[1])
                if gradient is ZERO:
                    gradient = Variable._of(Array.empty(backend, expected.dtype, expected.shape).fill(0))
                _engine.check_gradient(f"backward of {self._operation}: the", expected, gradient)
                found[edge[0]] = gradient
        return [found.get(at) for at in wanted]


def _reaches_an_array(pending: list[Any]) -> bool:
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Array):
            return True
        if id(value) not in seen and not isinstance(value, type):
            seen.add(id(value))
            is_function = isinstance(value, FunctionType)
            pending += [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
    return False


def tape_of(inputs: Sequence[Variable], outputs: Sequence[Variable], carriers: list[Array]) -> Tape | ShortTape:
    node = outputs[0]._node if len(outputs) == 1 else None
    if type(node) is not _Primitive:
        return Tape(inputs, outputs, carriers)
    sources = {id(each): at for at, each in enumerate(inputs)}
    targets = [id(edge.target) for edge in node.edges if edge]
    is_short = len(sources.keys() & targets) == len(targets)
    storages = {id(carrier.storage) for carrier in carriers}
    for value in node.saved or ():
        if type(value) is Saved:
            is_short = is_short and id(value.origin) in sources
        elif type(value) is Array:
            is_short = is_short and id(value.storage) not in storages and min(value.strides, default=0) >= 0
            storages.add(id(value.storage))
    return ShortTape(node, sources, carriers) if is_short else Tape(inputs, outputs, carriers)


def _history(outputs: Sequence[Variable]) -> list[Any]:
    """Oldest first. It takes in the history of saved values, which only a higher derivative goes through."""
    found: dict[int, Any] = {}
    pending: list[Any] = [output._node for output in outputs]
    while pending:
        node = pending.pop()
        if isinstance(node, _Primitive) and id(node) not in found:
            found[id(node)] = node
            pending += [edge.target for edge in node.edges if edge]
            pending += [value.origin for value in node.saved or () if type(value) is Saved]
    return sorted(found.values(), key=lambda node: node.sequence)


def _rearranged_from(origin: object, shape: Shape) -> tuple[object, bool]:
    """What a value only rearranges, and whether it would be a view of that if that were row-major."""
    merges, is_view = False, True
    while type(origin) is _Primitive and origin.name in ("reshape", "permute", "expand", "contiguous", "regroup"):
        (edge,) = origin.edges
        assert edge is not None
        if origin.name == "reshape":
            merges = merges or not {*accumulate(edge.shape, mul)} <= {1, *accumulate(shape, mul)}
        elif origin.name == "regroup" or (origin.name != "contiguous" and merges):
            is_view = False
        origin, shape = edge.target, edge.shape
    return origin, is_view


def _holds(carrier: Array, array: Array) -> bool:
    if carrier.storage is not array.storage:
        return False
    if carrier is array or is_borrowed(carrier):
        return True
    (low, high), (first, end) = carrier.byte_range(), array.byte_range()
    whole = _layout.strides_like(carrier.shape, carrier.shape, carrier.strides) == carrier.strides
    return whole and low <= first and end <= high


def _with_strides(array: Array, strides: Strides) -> Array:
    """A saved-tensor hook may give the values back in another layout."""
    if array.strides == strides:
        return array
    memory = Array.empty(array.storage.backend, array.dtype, (_layout.extent(array.shape, strides)[1],))
    return memory.view(array.shape, strides).fill(array)
