"""What the modes that watch ATen's operations share: the operations' names, and the tensors among their arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Namespaces whose operations compute nothing.
BOOKKEEPING = ("profiler", "prim")
# These give memory that nothing has written to.
UNINITIALISED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")


def base_name(operation: Any) -> str:
    """Such as "add", for its form in place too. Empty if the operation is not ATen's."""
    return operation.overloadpacket.__name__.removesuffix("_") if operation.namespace == "aten" else ""


def tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
