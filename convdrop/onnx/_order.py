"""A topological order for the nodes of a file, which may list them in any order."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from onnx import NodeProto

from convdrop.onnx._errors import invalid


def label_of(node: NodeProto) -> str:
    """What errors call it."""
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches take from outside themselves."""
    yield from node.input
    for graph in [each.g for each in node.attribute if each.HasField("g")]:
        own = {name for each in graph.node for name in each.output} | {each.name for each in graph.initializer}
        read = {name for each in graph.node for name in _names_read(each)} | {each.name for each in graph.output}
        yield from read - own


def in_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The file's own order, as far as that has each node after its operands."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    awaited = [{makers[name] for name in _names_read(node) if name in makers} for node in nodes]
    waiters: list[list[int]] = [[] for _ in nodes]
    for at, earlier in enumerate(awaited):
        for maker in earlier:
            waiters[maker].append(at)
    ready = [at for at, earlier in enumerate(awaited) if not earlier]
    while ready:
        yield nodes[at := heappop(ready)]
        for waiter in waiters[at]:
            awaited[waiter].remove(at)
            if not awaited[waiter]:
                heappush(ready, waiter)
    if stuck := [at for at, earlier in enumerate(awaited) if earlier]:
        at, seen = stuck[0], set()
        while at not in seen:
            seen.add(at)
            at = min(awaited[at])
        raise invalid(f"the graph has a cycle: {label_of(nodes[at])} depends on its own result")
