"""The global generators, which a shard seeds afresh and a step puts back."""

import hashlib
import random
import struct
from collections.abc import Iterable

import numpy as np
import torch

import convdrop as cd


class Generators:
    """Remembers their states as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        indices = {device.index for device in devices if device.type == "cuda"}
        self._torch = [torch.default_generator, *[torch.cuda.default_generators[index] for index in indices]]
        self._states = [each.get_state() for each in self._torch]
        self._others = cd.get_rng_state(), np.random.get_state(legacy=False), random.getstate()

    def seed(self, step_seed: int, index: int) -> None:
        """Each library gets a seed of its own, since three of them would make one stream of one seed."""
        digest = hashlib.sha256(struct.pack("<QQ", step_seed, index)).digest()
        for_torch, for_convdrop, for_numpy, for_python = struct.unpack("<4Q", digest)
        for generator in self._torch:
            generator.manual_seed(for_torch)
        cd.manual_seed(for_convdrop)
        np.random.seed(divmod(for_numpy, 2**32))
        random.seed(for_python)

    def restore(self) -> None:
        for generator, state in zip(self._torch, self._states, strict=True):
            generator.set_state(state)
        cd.set_rng_state(self._others[0])
        np.random.set_state(self._others[1])
        random.setstate(self._others[2])


def draw_step_seed(state: torch.Tensor) -> tuple[int, torch.Tensor]:
    """From a state of PyTorch's CPU generator: a seed, and the state after it."""
    generator = torch.Generator().set_state(state)
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), generator.get_state()
