"""Finishes the sums across ranks. Each rank merges one slice of every rank's partial sums, and all gather the means."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from convdrop.torch._shards.group import Group
from convdrop.torch._shards.tree import Subtree, Tree, subtrees_by_rank

# Flat tensors by their place in the models' state. One that is missing counts as -0, which changes no sum.
Sums = dict[int, torch.Tensor]

# Fewer elements in a bucket would leave the time to latency.
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 16, 1 << 21


class Kind(NamedTuple):
    """Of a sum."""

    size: int
    dtype: torch.dtype
    device: torch.device


class _Piece(NamedTuple):
    place: int
    in_sum: slice
    in_bucket: slice


def divided(total: torch.Tensor, count: int) -> torch.Tensor:
    """In place. CUDA would multiply by the reciprocal of a Python number."""
    return total.div_(torch.full((), count, dtype=total.dtype, device=total.device))


def _buckets(sizes: Mapping[int, int], capacity: int, ranks: int) -> Iterator[list[_Piece]]:
    """A large sum has buckets of its own, which the ranks share evenly, so that it can travel from where it lies."""
    pieces, filled = [], 0
    for place, size in sizes.items():
        done = 0
        while (taken := min(size - done, capacity) // ranks * ranks) > capacity // 4:
            yield [_Piece(place, slice(done, done + taken), slice(0, taken))]
            done += taken
        while done < size:
            taken = min(size - done, capacity - filled)
            pieces.append(_Piece(place, slice(done, done + taken), slice(filled, filled + taken)))
            done, filled = done + taken, filled + taken
            if filled == capacity:
                yield pieces
                pieces, filled = [], 0
    if pieces:
        yield pieces


def means(group: Group, count: int, partials: Sequence[Sums], kinds: Mapping[int, Kind]) -> Sums:
    """`partials` are this rank's subtrees, and are overwritten. `kinds` has each sum that any rank has."""
    if group.size == 1:
        return {place: divided(total, count) for place, total in partials[0].items()}
    result = dict(partials[0]) if partials else {}
    for place in kinds.keys() - result.keys():
        size, dtype, device = kinds[place]
        result[place] = torch.empty(size, dtype=dtype, device=device)
    most_subtrees = max(map(len, subtrees_by_rank(count, group.size)))
    for dtype in (torch.float32, torch.float64):
        sizes = {place: kind.size for place, kind in kinds.items() if kind.dtype is dtype}
        # What is sent and received at a time stays within half a copy of the gradients.
        capacity = min(max(sum(sizes.values()) // (2 * most_subtrees + 4), _SMALLEST_BUCKET), _LARGEST_BUCKET)
        for pieces in _buckets(sizes, capacity, group.size):
            _exchange(group, count, partials, pieces, result)
    return result


def _in_place(group: Group, sums: Sums, pieces: Sequence[_Piece]) -> torch.Tensor | None:
    """The bucket as a view of its one sum, with a row for each rank, if it can be that."""
    (place, in_sum, in_bucket), *others = pieces
    if others or in_bucket.stop % group.size or place not in sums or sums[place].device != group.device:
        return None
    return sums[place][in_sum].view(group.size, -1)


def _staged(group: Group, sums: Sums, pieces: Sequence[_Piece], like: torch.Tensor) -> torch.Tensor:
    bucket = like.new_empty(group.size * like.shape[1])
    bucket[pieces[-1].in_bucket.stop :] = 0
    for place, in_sum, in_bucket in pieces:
        bucket[in_bucket] = sums[place][in_sum] if place in sums else -0.0
    return bucket.view(group.size, -1)


def _exchange(group: Group, count: int, partials: Sequence[Sums], pieces: Sequence[_Piece], result: Sums) -> None:
    width, by_rank = -(-pieces[-1].in_bucket.stop // group.size), subtrees_by_rank(count, group.size)
    nothing = torch.empty(0, width, dtype=result[pieces[0].place].dtype, device=group.device)
    received: dict[Subtree, torch.Tensor] = {}
    # Each rank sends its first subtree, then its second, and so on.
    for turn in range(max(map(len, by_rank))):
        rows = _in_place(group, partials[turn], pieces) if turn < len(partials) else nothing
        rows = _staged(group, partials[turn], pieces, nothing) if rows is None else rows
        arrived = group.all_to_all(rows, [int(turn < len(subtrees)) for subtrees in by_rank])
        received.update(zip([subtrees[turn] for subtrees in by_rank if turn < len(subtrees)], arrived, strict=True))
    tree: Tree[torch.Tensor] = Tree(count, torch.Tensor.add_)
    for subtree in sorted(received):
        tree.push(subtree, received[subtree])
    target = _in_place(group, result, pieces)
    bucket = group.all_gather(divided(tree.values[0], count), target).flatten()
    for place, in_sum, in_bucket in pieces if target is None else ():
        result[place][in_sum] = bucket[in_bucket]
