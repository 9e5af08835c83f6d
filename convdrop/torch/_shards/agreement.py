"""Makes sure that all ranks start a step from one state, or names the difference on all of them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from convdrop.torch._digest import digest
from convdrop.torch._shards.group import Group

_SAME_MODEL = "Build the same models on every rank."
_SAME_VALUES = (
    "Seed every rank alike before the model is built, or load one checkpoint on all. If earlier steps have run, "
    "pass Shards every model that the loop calls, and route the optimiser too, with convdrop.torch.enable()."
)


def agree(group: Group, count: int, description: Sequence[tuple[str, str]]) -> torch.Tensor:
    """Gives rank 0's state of PyTorch's CPU generator, which is the one that a single process would have."""
    state = torch.get_rng_state()
    summary = hashlib.sha256("".join([text for _, text in description]).encode()).hexdigest()[:32]
    counts, summaries, generators = zip(*group.gather([count, summary, digest(state)]), strict=True)
    if (rank := _first_other(counts)) is not None:
        raise ValueError(
            f"Shards: rank 0 has a count of {counts[0]}, and rank {rank} of {counts[rank]}. Pass one count on all."
        )
    if (rank := _first_other(summaries)) is not None:
        descriptions = group.gather(description if group.rank in (0, rank) else None)
        raise ValueError(f"Shards: {_difference(descriptions[0], descriptions[rank], rank)}")
    if _first_other(generators) is not None:
        return group.all_gather(state.to(group.device))[0].to("cpu", copy=True)
    return state


def _first_other(values: Sequence[Any]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _difference(first: Sequence[Sequence[str]], other: Sequence[Sequence[str]], rank: int) -> str:
    """Where two models have other shapes, their seeded values differ from there on, so shapes come first."""
    pairs = list(zip(first, other, strict=False))
    for (name, ours), (other_name, theirs) in pairs:
        if name != other_name and len(first) != len(other):
            return f"rank 0 has {name} where rank {rank} has {other_name}. {_SAME_MODEL}"
        if (kind := ours.rpartition(" ")[0]) != (other_kind := theirs.rpartition(" ")[0]):
            return f"{name} is {kind or ours} on rank 0, and {other_kind or theirs} on rank {rank}. {_SAME_MODEL}"
    if len(first) != len(other):
        longer, (name, _) = (0, first[len(pairs)]) if len(first) > len(other) else (rank, other[len(pairs)])
        return f"of ranks 0 and {rank}, only rank {longer} has {name}. {_SAME_MODEL}"
    names = [name for (name, ours), (_, theirs) in pairs if ours != theirs]
    more = f", as do {len(names) - 1} more" if len(names) > 1 else ""
    return f"{names[0]} holds other values on rank {rank} than on rank 0{more}. {_SAME_VALUES}"
