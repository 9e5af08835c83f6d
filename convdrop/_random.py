"""The state of the Philox stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from convdrop import _host
from convdrop._array import Array
from convdrop._backend import HOST, backend_for
from convdrop._backend.protocol import Backend, Draw
from convdrop._core.arguments import integer
from convdrop._core.dtypes import DType, uint8
from convdrop._core.layout import Shape
from convdrop._graph.locks import fork_safe_lock
from convdrop._graph.variable import Variable

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

# One lock for all generators keeps them plain enough to copy and pickle.
_LOCK = fork_safe_lock()


class Generator:
    """A 64-bit seed, and a call number that each random call raises by one. It serves every device."""

    __slots__ = ("_call", "_seed")

    def __init__(self, seed: int = 0, *, device: Any = None) -> None:
        backend_for("Generator", device)
        self._seed, self._call = _checked("Generator", seed), 0

    def manual_seed(self, seed: int) -> Generator:
        """Restarts as `Generator(seed)` would."""
        seed = _checked("manual_seed", seed)
        with _LOCK:
            self._seed, self._call = seed, 0
        return self

    def initial_seed(self) -> int:
        """The seed, from 0 to 2**64 - 1."""
        return self._seed

    def get_state(self) -> Tensor:
        """The seed and the call number, little-endian, as 16 elements of uint8."""
        with _LOCK:
            words = np.array([self._seed, self._call], "<u8")
        return cast("Tensor", Variable._of(_host.upload("get_state", words.view(uint8), uint8, HOST)))

    def set_state(self, new_state: Tensor) -> Generator:
        """Goes on from where `get_state` was called."""
        self._plan_load("set_state", new_state)()
        return self

    def _plan_load(self, call: str, state: Any) -> Callable[[], None]:
        if not isinstance(state, Variable) or state._array.dtype is not uint8 or state._array.shape != (16,):
            raise TypeError(f"{call}: this is not a convdrop generator's state. Pass what get_state() returned.")
        words = np.frombuffer(_host.to_numpy(state._array).tobytes(), "<u8").tolist()

        def write() -> None:
            with _LOCK:
                self._seed, self._call = words

        return write

    def __repr__(self) -> str:
        return f"<Generator with seed {self._seed} at call {self._call}>"


def _checked(call: str, seed: int) -> int:
    seed = integer(call, "seed", seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"{call}: seed {seed} does not fit in 64 bits. Pass one from 0 to 2**64 - 1.")
    return seed % 2**64


default_generator = Generator()


def manual_seed(seed: int) -> Generator:
    """Resets the default generator to `Generator(seed)`, and returns it. It starts with seed 0."""
    return default_generator.manual_seed(seed)


def get_rng_state() -> Tensor:
    """The default generator's state. It serves every device."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Sets the default generator's state."""
    default_generator.set_state(new_state)


def resolve(call: str, generator: object) -> Generator:
    if generator is None:
        return default_generator
    if not isinstance(generator, Generator):
        raise TypeError(
            f"{call}: generator is {generator!r}. Pass a convdrop.Generator(seed), or None for the default."
        )
    return generator


def next_draw(generator: Generator) -> Draw:
    with _LOCK:
        draw = Draw(generator._seed, generator._call)
        generator._call = (generator._call + 1) % 2**64
    return draw


def drawn(generator: Generator, backend: Backend, dtype: DType, shape: Shape, normal: bool) -> Array:
    """The numbers of `randn` or `rand`."""
    out = Array.empty(backend, dtype, shape)
    draw = next_draw(generator)
    if out.size:
        backend.draw(out, draw, normal)
    return out
