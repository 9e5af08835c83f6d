"""The two Programs of a graph, and the tensors that they run on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convdrop._backend import HOST, RoutedProgram
from convdrop._core.dtypes import uint8
from convdrop._freeze.memory import Layout
from convdrop._freeze.watch import Refusal
from convdrop._program.build import build
from convdrop._program.graph import Graph, Node, Slot, View
from convdrop._program.halves import Halves
from convdrop.torch import _compat
from convdrop.torch._calls.programs import routed_program
from convdrop.torch._crossing import TORCH_DTYPES, has_values
from convdrop.torch._freeze.library import Torch
from convdrop.torch._freeze.tensors import layout_of, resolved

_CACHE_LINE = 64


class Results(NamedTuple):
    """What a graph returns. The places count its tensors alone."""

    constants: list[tuple[Any] | None]  # None for a tensor
    differentiable: tuple[int, ...]
    used: tuple[int, ...]  # those whose cotangents the backward program takes

    def among_constants(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        rest = iter(tensors)
        return tuple([next(rest) if each is None else each[0] for each in self.constants])


def _program(graph: Graph, present: Sequence[bool]) -> RoutedProgram:
    """Writes to the arena need no check and no count."""
    executable = build(graph)
    written = [at for at in executable.written if at < len(graph.inputs) - 1]
    program = routed_program(executable._replace(written=written), graph.inputs, present)
    if program is None:
        raise Refusal("a result is not a whole tensor")
    return program


def _with_backup(forward: Graph) -> tuple[Graph, dict[int, int]]:
    """It first copies the inputs that it changes into one more result. With it comes each one's offset in that."""
    changed, offsets, size = {view.slot for node in forward.nodes for view in node.writes}, {}, 0
    for at, view in enumerate(forward.inputs[:-2]):
        if view.slot in changed:
            offsets[at], size = size, size + -(-view.slot.size // _CACHE_LINE) * _CACHE_LINE
    backup = View(Slot(size + 1), 0, (size + 1,), (1,), uint8)
    sources = {offset: forward.inputs[at] for at, offset in offsets.items()}
    copies = [
        Node(HOST.elementwise, "copy", view.dtype, view._replace(slot=backup.slot, offset=offset), (view,))
        for offset, view in sources.items()
    ]
    return Graph(forward.inputs, [*copies, *forward.nodes], [*forward.outputs, backup]), offsets


class Programs:
    """`receivers` has the input that each gradient is for, and `present` says which gradients are not None."""

    def __init__(
        self,
        halves: Halves,
        inputs: Sequence[torch.Tensor],
        order: torch.Tensor,
        results: Results,
        receivers: Sequence[int],
        present: Sequence[bool],
        draws: bool,
    ) -> None:
        forward, self._backups = _with_backup(halves.forward)
        self._forward = _program(forward, [True] * len(forward.outputs))
        self._backward = _program(halves.backward, present)
        self._order, self.results, self.reads, self.draws = order, results, halves.reads, draws
        self.receivers = receivers
        self.arena_bytes = forward.inputs[-1].slot.size
        layouts = [(each.shape, each.strides, TORCH_DTYPES[each.dtype]) for each in halves.backward.inputs[:-1]]
        self._cotangents: list[Layout] = layouts[len(self.reads) :]
        self._saved = [layout_of(inputs[at]) for at in self.reads]

    def new_arena(self) -> torch.Tensor:
        memory: Any = HOST.allocate(self.arena_bytes)
        with _compat.without_dispatch_modes():
            return torch.from_numpy(np.ndarray(self.arena_bytes, np.uint8, memory))

    def forward(self, inputs: Sequence[torch.Tensor], arena: torch.Tensor) -> list[Any] | None:
        """The outputs and then the backup, or None if an input that it changes overlaps another."""
        return self._forward.run([*inputs, self._order, arena], True)

    def takes(self, saved: Sequence[torch.Tensor]) -> bool:
        """An input may have been given other data since the forward pass, which leaves its version as it was."""
        return all(map(has_values, saved)) and list(map(layout_of, saved)) == self._saved

    def backward(
        self, saved: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor], arena: torch.Tensor
    ) -> list[Any]:
        """`saved` are the inputs at `reads`. It overwrites what the forward pass left in the arena."""
        laid_out = [
            each if layout_of(each) == layout else _compat.empty_strided(*layout).copy_(each)
            for each, layout in zip(map(resolved, cotangents), self._cotangents, strict=True)
        ]
        gradients = self._backward.run([*saved, *laid_out, arena], True)
        assert gradients is not None
        return gradients

    def before_the_call(self, inputs: Sequence[torch.Tensor], backup: torch.Tensor) -> dict[int, torch.Tensor]:
        """Copies of the inputs that the forward pass changed, as it found them."""
        copy = backup.clone()
        return {at: Torch().view(copy, offset, layout_of(inputs[at])).detach() for at, offset in self._backups.items()}
