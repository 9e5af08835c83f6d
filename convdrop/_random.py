"""The state of the Philox stream."""

from __future__ import annotations

import threading

from convdrop._arguments import integer
from convdrop._array import Array
from convdrop._backend.protocol import Backend, Draw
from convdrop._dtypes import DType
from convdrop._layout import Shape

# One lock for all generators keeps them plain enough to copy and pickle.
_LOCK = threading.Lock()


class Generator:
    """A 64-bit seed, and a call number that each random call raises by one. It serves every device."""

    __slots__ = ("_call", "_seed")

    def __init__(self, seed: int = 0) -> None:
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

    def __repr__(self) -> str:
        return f"<Generator with seed {self._seed} at call {self._call}>"


def _checked(call: str, seed: int) -> int:
    seed = integer(call, "seed", seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"{call}: seed {seed} does not fit in 64 bits. Pass one from 0 to 2**64 - 1.")
    return seed % 2**64


_DEFAULT = Generator()


def manual_seed(seed: int) -> Generator:
    """Resets the default generator to `Generator(seed)`, and returns it. It starts with seed 0."""
    return _DEFAULT.manual_seed(seed)


def resolve(call: str, generator: object) -> Generator:
    if generator is None:
        return _DEFAULT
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
