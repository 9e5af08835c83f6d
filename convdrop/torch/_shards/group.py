"""Moves bytes between ranks. `torch.distributed`'s own reductions have no fixed order, so none is used."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as distributed


class LostRank(RuntimeError):
    pass


class Group:
    """A process group, or this process alone if there is none."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size, self.device = group, 0, 1, torch.device("cpu")
        if distributed.is_available() and distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
            if self.rank < 0:
                raise ValueError("Shards: this process is not in the group. Make the Shards on its members alone.")
            if "nccl" in distributed.get_backend(group):
                self.device = torch.device("cuda", torch.cuda.current_device())

    def _collective(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            function(*arguments, group=self._group)
        except RuntimeError as error:
            raise LostRank(
                f"Shards: rank {self.rank} of {self.size} has lost touch with another, which has died or has not "
                "come to this loop within the group's timeout. The gradients and buffers are as they were. "
                f"Restart from a checkpoint, on any number of ranks. torch.distributed said: {error}"
            ) from error

    def all_gather(self, part: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """With a row for each rank."""
        whole = part.new_empty(self.size, *part.shape) if out is None else out
        self._collective(distributed.all_gather, list(whole), part)
        return whole

    def all_to_all(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Sends each rank an equal share of the rows, and gives the `counts[rank]` rows from each in turn."""
        received = rows.new_empty(sum(counts), rows.shape[1])
        sent = [counts[self.rank]] * self.size
        self._collective(distributed.all_to_all_single, received, rows, list(counts), sent)
        return received

    def gather(self, message: Any) -> list[Any]:
        """Each rank's plain values. They travel as JSON, which keeps a float's bits and runs no code."""
        text = bytearray(json.dumps(message).encode())
        if self.size == 1:
            return [json.loads(text)]
        longest = int(self.all_gather(torch.tensor([len(text)], device=self.device)).max())
        padded = torch.frombuffer(text.ljust(longest), dtype=torch.uint8).to(self.device)
        return [json.loads(row.numpy().tobytes()) for row in self.all_gather(padded).cpu()]
