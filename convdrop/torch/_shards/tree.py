"""`merge` of docs/numerics.md over the shards, for a rank that holds only a range of them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")


class Subtree(NamedTuple):
    """`size` is a power of two that divides `start`. The last subtree may reach beyond the last shard."""

    start: int
    size: int


class Tree(Generic[Value]):
    """Takes neighbouring subtrees from left to right, and keeps those whose siblings it has not seen."""

    def __init__(self, count: int, add: Callable[[Value, Value], Value]) -> None:
        self._count, self._add = count, add
        self.subtrees: list[Subtree] = []
        self.values: list[Value] = []

    def push(self, subtree: Subtree, value: Value) -> None:
        start, size = subtree
        while size < self._count:
            if start % (2 * size) == 0 and start + size >= self._count:
                size *= 2  # An odd last value is carried over.
            elif start % (2 * size) and self.subtrees[-1:] == [(start - size, size)]:
                start, size, value = self.subtrees.pop().start, 2 * size, self._add(self.values.pop(), value)
            else:
                break
        self.subtrees.append(Subtree(start, size))
        self.values.append(value)


def share(count: int, rank: int, ranks: int) -> range:
    """The first ranks take one more, so rank 0 always has a shard."""
    each, extra = divmod(count, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@lru_cache(8)
def subtrees_by_rank(count: int, ranks: int) -> list[list[Subtree]]:
    """What each rank is left with."""
    found = []
    for rank in range(ranks):
        tree: Tree[None] = Tree(count, lambda left, right: None)
        for index in share(count, rank, ranks):
            tree.push(Subtree(index, 1), None)
        found.append(tree.subtrees)
    return found


def turns(count: int, rank: int, ranks: int) -> list[tuple[Subtree, range]]:
    """A rank's subtrees with their shards, in the order in which it runs them.

    That is ascending, unless the finished subtrees and the levels of the running one would then come to more than
    log2(count) + 1 partial sums. The largest then go first.
    """
    found = [(each, range(each.start, min(sum(each), count))) for each in subtrees_by_rank(count, ranks)[rank]]
    held = max([at + (len(shards) - 1).bit_length() for at, (_, shards) in enumerate(found)], default=0)
    return found if 2**held <= 2 * count else sorted(found, key=lambda pair: -len(pair[1]))
