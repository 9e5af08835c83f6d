"""Means over the shards of small values, such as a loss, for `Shards.mean`."""

from collections.abc import Sequence
from typing import Any

import torch

from convdrop._core.arguments import is_number
from convdrop.torch._shards.exchange import divided
from convdrop.torch._shards.tree import Subtree, Tree

# A dtype's name, and the elements in nested lists.
Plain = tuple[str, Any]


class Pending(torch.Tensor):
    """Becomes a plain tensor when the loop ends."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("Shards.mean: its result has a value only once the loop has run to its end. Read it then.")

    def fill(self, values: torch.Tensor) -> None:
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        self.data = values


def plain(value: object) -> Plain:
    if is_number(value):
        return "float64", float(value)  # type: ignore[arg-type]
    if not isinstance(value, torch.Tensor) or value.is_complex():
        kind = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"Shards.mean: it got a value of type {kind}. Pass a real number, or a tensor of those.")
    is_single = value.is_floating_point() and value.dtype is not torch.float64
    return "float32" if is_single else "float64", value.detach().tolist()


def mean_of(values: Sequence[Plain]) -> torch.Tensor:
    """Of one value for each shard."""
    tensors = [torch.tensor(elements, dtype=getattr(torch, name), device="cpu") for name, elements in values]
    tree: Tree[torch.Tensor] = Tree(len(tensors), torch.add)
    for index, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"Shards.mean: shard 0 gave a value of shape {tuple(tensors[0].shape)}, and shard {index} one of "
                f"{tuple(tensor.shape)}. Reduce each to one shape first."
            )
        tree.push(Subtree(index, 1), tensor)
    return divided(tree.values[0], len(tensors))
