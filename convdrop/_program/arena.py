"""Gives each temporary an offset in one block, so that those that are never alive together share memory."""

from collections.abc import Collection, Sequence

from convdrop._program.graph import Node, Slot

_LINE = 64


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
    taken: list[list[tuple[int, int]]] = [[] for _ in range(max([last + 1 for _, last in alive.values()], default=0))]
    for slot in sorted(alive, key=lambda slot: -slot.size):
        during, size, offset = taken[alive[slot][0] : alive[slot][1] + 1], -(-slot.size // _LINE) * _LINE, 0
        for start, end in sorted({extent for extents in during for extent in extents}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[slot] = offset
        for extents in during:
            extents.append((offset, offset + size))
    return offsets, max([offset + slot.size for slot, offset in offsets.items()], default=0)
