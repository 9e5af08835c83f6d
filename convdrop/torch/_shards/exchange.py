"""Finishes the sums across ranks. Each rank merges one slice of every rank's partial sums, and all gather the means."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from convdrop.torch._shards.group import Group
from convdrop.torch._shards.tree import Tree, subtrees_by_rank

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


def _buckets(sizes: Mapping[int, int], capacity: int) -> Iterator[list[_Piece]]:
    pieces, filled = [], 0
    for place, size in sizes.items():
        done = 0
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
        capacity = min(max(sum(sizes.values()) // (4 * most_subtrees + 6), _SMALLEST_BUCKET), _LARGEST_BUCKET)
        for pieces in _buckets(sizes, capacity):
            bucket = _mean_of_bucket(group, count, partials, pieces, dtype)
            for place, in_sum, in_bucket in pieces:
                result[place][in_sum] = bucket[in_bucket]
    return result


def _mean_of_bucket(
    group: Group, count: int, partials: Sequence[Sums], pieces: Sequence[_Piece], dtype: torch.dtype
) -> torch.Tensor:
    width, by_rank = -(-pieces[-1].in_bucket.stop // group.size), subtrees_by_rank(count, group.size)
    staged = torch.full((len(partials), group.size * width), -0.0, dtype=dtype, device=group.device)
    for row, sums in zip(staged, partials, strict=True):
        for place, in_sum, in_bucket in pieces:
            if place in sums:
                row[in_bucket] = sums[place][in_sum]
    by_receiver = staged.view(len(partials), group.size, width).transpose(0, 1).contiguous().flatten(0, 1)
    received = group.all_to_all(by_receiver, list(map(len, by_rank)))
    tree: Tree[torch.Tensor] = Tree(count, torch.Tensor.add_)
    for subtree, row in zip([each for subtrees in by_rank for each in subtrees], received, strict=True):
        tree.push(subtree, row)
    return group.all_gather(divided(tree.values[0], count)).flatten()
