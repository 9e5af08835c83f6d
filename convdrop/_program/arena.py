"""Gives each temporary an offset in one block, so that those that are never alive together share memory."""

from collections.abc import Collection, Sequence

from convdrop._program.graph import Node, Slot

_CACHE_LINE = 64


def lifetimes(nodes: Sequence[Node], given: Collection[Slot]) -> dict[Slot, tuple[int, int]]:
    """The first and last node that uses each slot that is neither given nor constant."""
    found: dict[Slot, tuple[int, int]] = {}
    for at, node in enumerate(nodes):
        for view in (*node.writes, *node.reads):
            if not view.is_constant and view.slot not in given:
                found[view.slot] = found.get(view.slot, (at, at))[0], at
    return found


def place(alive: dict[Slot, tuple[int, int]]) -> tuple[dict[Slot, int], int]:
    """The offsets, and the block's size. Largest first, each at the lowest offset that is free for its lifetime."""
    offsets: dict[Slot, int] = {}
    node_count = max([last + 1 for _, last in alive.values()], default=0)
    # For each node, the ranges of bytes that are in use while it runs.
    taken: list[list[tuple[int, int]]] = [[] for _ in range(node_count)]
    for slot in sorted(alive, key=lambda slot: -slot.size):
        first, last = alive[slot]
        during, size, offset = taken[first : last + 1], -(-slot.size // _CACHE_LINE) * _CACHE_LINE, 0
        for start, end in sorted({extent for extents in during for extent in extents}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[slot] = offset
        for extents in during:
            extents.append((offset, offset + size))
    return offsets, max([offset + slot.size for slot, offset in offsets.items()], default=0)
