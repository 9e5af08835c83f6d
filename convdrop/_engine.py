"""The backward pass: walks a graph without recursion, and checks every gradient that a rule returns."""

from collections.abc import Sequence
from typing import Any, NoReturn

from convdrop._core import layout
from convdrop._graph.locks import GRAPH_LOCK
from convdrop._graph.mode import Recording
from convdrop._graph.record import ZERO, record
from convdrop._graph.variable import Edge, Node, V, Variable
from convdrop._ops import sparse_gradients
from convdrop._ops.arithmetic import add
from convdrop._ops.inplace import update
from convdrop._ops.sparse_gradients import Gradient, dense, described, plus
from convdrop._ops.updates import copy_rows
from convdrop._ops.views import clone

# A leaf or a node, by identity, and which of its outputs.
Place = tuple[int, int]

_REPLACED = "a leaf whose data was replaced"


def _place(edge: Edge) -> Place:
    return id(edge.target), edge.output


def nodes_below(roots: Sequence[Edge]) -> list[Node]:
    """Oldest first, which puts operands before results and fixes the order of every sum of gradients."""
    found: dict[int, Node] = {}
    pending: list[Edge | None] = list(roots)
    while pending:
        edge = pending.pop()
        if edge is not None and isinstance(edge.target, Node) and id(edge.target) not in found:
            found[id(edge.target)] = edge.target
            pending.extend(edge.target.edges)
    return sorted(found.values(), key=lambda node: node.sequence)


def _fits(edge: Edge, gradient: object) -> bool:
    if not isinstance(gradient, Variable):
        return False
    array = gradient._array
    return array.shape == edge.shape and array.dtype is edge.dtype and array.storage.backend.device == edge.device


def check_gradient(who: str, edge: Edge, gradient: object) -> None:
    if not _fits(edge, gradient):
        _refuse(f"{who} gradient for {edge.argument}", edge, gradient)


def _refuse(start: str, edge: Edge, gradient: object) -> NoReturn:
    if not isinstance(gradient, Variable):
        raise TypeError(f"{start} is a {type(gradient).__name__}. It must be a Tensor, or None for zero.")
    array = gradient._array
    if array.shape != edge.shape:
        raise RuntimeError(
            f"{start} has shape {array.shape}, but {edge.argument} has shape {edge.shape}. "
            "They must be equal: sum over broadcast axes, check keepdim, or reshape."
        )
    if array.dtype is not edge.dtype:
        raise RuntimeError(
            f"{start} has dtype {array.dtype}, but {edge.argument} is {edge.dtype}. Convert it with .to()."
        )
    device = array.storage.backend.device
    raise RuntimeError(f"{start} is on {device}, but {edge.argument} is on {edge.device}. Move it with .to().")


def _run_node(node: Node, cotangents: list[Any], wanted: list[bool]) -> Sequence[Any]:
    gradients: Sequence[Any] | None = sparse_gradients.backward(getattr(node, "rule", None), cotangents[0], wanted)
    if gradients is None:
        gradients = node.backward(list(map(dense, cotangents)), wanted)
    if len(gradients) != len(node.edges):
        raise RuntimeError(
            f"backward of {node.name}: it returned {len(gradients)} gradients for {len(node.edges)} arguments. "
            "Return one for each argument of forward, with None for those that have none."
        )
    for edge, gradient in zip(node.edges, gradients, strict=True):
        if edge is not None and gradient is not None and gradient is not ZERO and not _fits(edge, gradient):
            check_gradient(f"backward of {node.name}: the", edge, described(gradient))
    return gradients


def _seeds(call: str, outputs: Sequence[V], cotangents: Sequence[V | None]) -> list[tuple[Edge, V]]:
    if len(cotangents) != len(outputs):
        raise ValueError(
            f"{call}: there are {len(cotangents)} gradients for {len(outputs)} outputs. Pass one for each."
        )
    seeds = []
    for index, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True)):
        edge = Edge.to(output, f"output {index}")
        if not output._requires_grad:
            raise RuntimeError(
                f"{call}: output {index} does not require a gradient, so it has no graph. Set requires_grad=True on "
                "an input and compute outside no_grad(). To differentiate a gradient, take it with create_graph=True."
            )
        if cotangent is None:
            if output._array.size != 1:
                raise RuntimeError(
                    f"{call}: output {index} has shape {edge.shape}, and only a scalar has an implied gradient. "
                    "Pass a gradient of that shape, or call .sum() first."
                )
            cotangent = output._of(output._array.empty_like().fill(1))
        check_gradient(f"{call}: the given", edge, cotangent)
        seeds.append((edge, cotangent))
    return seeds


def _propagate(
    seeds: list[tuple[Edge, V]], nodes: list[Node], inputs: Sequence[V], retain_graph: bool
) -> list[V | None]:
    """The gradient that reaches each input. Only what leads to one is computed.

    A gradient that is known to be zero travels as `ZERO`, and runs no rule. An input that gets only such has a gradient
    of zeros, where one that gets none has None.
    """
    targets = [(id(each), each._index) if each._history is None else _place(Edge.to(each, "")) for each in inputs]
    kept = set(targets)
    wanted: dict[int, list[bool]] = {}
    for node in nodes:
        needs = [
            edge is not None and (id(edge.target) in wanted or (id(edge.target), edge.output) in kept)
            for edge in node.edges
        ]
        if any(needs):
            wanted[id(node)] = needs

    totals: dict[Place, Gradient] = {}
    zeros: set[Place] = set()

    def send(edge: Edge, gradient: Gradient) -> None:
        place = id(edge.target), edge.output
        if gradient is ZERO:
            zeros.add(place)
        elif place in totals:
            if isinstance(edge.target, Variable):
                # A leaf may have been given other data between its uses.
                check_gradient("backward: the", edge._replace(argument=_REPLACED), described(totals[place]))
            totals[place] = plus(totals[place], gradient)
        else:
            totals[place] = gradient

    def final(place: Place) -> Any:
        if place in totals:
            totals[place] = dense(totals[place])
        return totals.get(place)

    for edge, cotangent in seeds:
        send(edge, cotangent)
    for node in reversed(nodes):
        needed_edges = wanted.get(id(node))
        if needed_edges is None:
            continue
        cotangents, only_zeros, got_zero = [], True, False
        for index in range(node.output_count):
            place = id(node), index
            cotangents.append(final(place) if place in kept else totals.pop(place, None))
            only_zeros &= cotangents[-1] is None
            got_zero |= place in zeros
        if only_zeros and not got_zero:
            continue
        found: Sequence[Any] = [ZERO] * len(needed_edges) if only_zeros else _run_node(node, cotangents, needed_edges)
        for operand, gradient, needed in zip(node.edges, found, needed_edges, strict=True):
            if needed and operand is not None and gradient is not None:
                send(operand, gradient)
        if not retain_graph:
            node.release()
    for place, value in zip(targets, inputs, strict=True):
        if place in zeros and place not in totals:
            totals[place] = value._of(value._array.empty_like().fill(0))
    return [final(place) for place in targets]


def _check_inputs(call: str, inputs: Sequence[Variable]) -> None:
    for index, operand in enumerate(inputs):
        if not operand._requires_grad:
            raise RuntimeError(
                f"{call}: input {index} does not require a gradient. Call requires_grad_() before using it."
            )


def gradients(
    call: str,
    outputs: Sequence[V],
    cotangents: Sequence[V | None],
    inputs: Sequence[V],
    retain_graph: bool | None,
    create_graph: bool,
) -> list[V | None]:
    """The gradient of each input, or None if the outputs do not depend on it."""
    _check_inputs(call, inputs)
    seeds = _seeds(call, outputs, cotangents)
    nodes = nodes_below([edge for edge, _ in seeds])
    with Recording(create_graph):
        return _propagate(seeds, nodes, inputs, create_graph if retain_graph is None else retain_graph)


def backward(
    call: str,
    outputs: Sequence[V],
    cotangents: Sequence[V | None],
    inputs: Sequence[V] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> None:
    """Adds to the `.grad` of `inputs`, or of every leaf. None is touched if the pass fails."""
    receivers: list[Any] = list(inputs or ())
    _check_inputs(call, receivers)
    seeds = _seeds(call, outputs, cotangents)
    roots = [edge for edge, _ in seeds]
    nodes = nodes_below(roots)
    if inputs is None:
        edges = [*roots, *(edge for node in nodes for edge in node.edges if edge is not None)]
        receivers = [edge.target for edge in edges if isinstance(edge.target, Variable) and edge.target._requires_grad]
    receivers = list({id(receiver): receiver for receiver in receivers}.values())
    with Recording(create_graph):
        found = _propagate(seeds, nodes, receivers, create_graph if retain_graph is None else retain_graph)
        with GRAPH_LOCK:
            _deliver(call, receivers, found, create_graph)


def _deliver(call: str, receivers: Sequence[V], found: Sequence[V | None], create_graph: bool) -> None:
    for receiver, gradient in zip(receivers, found, strict=True):
        if gradient is not None:
            check_gradient(f"{call}: the", Edge.to(receiver, _REPLACED), gradient)
    # A gradient may be some receiver's own .grad, which is about to change.
    held = {id(receiver._grad._array.storage.root.owner) for receiver in receivers if receiver._grad is not None}
    found = [clone(each) if each is not None and id(each._array.storage.root.owner) in held else each for each in found]
    pairs = [(receiver, gradient) for receiver, gradient in zip(receivers, found, strict=True) if gradient is not None]
    first = [pair for pair in pairs if pair[0]._grad is None]
    later = [pair for pair in pairs if pair[0]._grad is not None]
    # Copies, since one gradient may have been passed on to several operands.
    copies = [(receiver._array.empty_like(), gradient._array) for receiver, gradient in first]
    copy_rows(copies)
    for (receiver, gradient), (copy, _) in zip(first, copies, strict=True):
        receiver._grad = record("clone", copy, ("input", gradient, lambda c: c)) if create_graph else receiver._of(copy)
    for receiver, gradient in later:
        _accumulate(receiver, gradient, create_graph)


def _accumulate(receiver: Any, gradient: Variable, create_graph: bool) -> None:
    held = receiver._grad
    if (
        create_graph
        or held._requires_grad
        or not held._array.storage.writable
        or layout.may_overlap(held._array.shape, held._array.strides)
    ):
        receiver._grad = add(held, gradient)
    else:
        update("backward", add, held, gradient)
