"""Runs a callable under conditions that should not matter, and compares the bits of its results."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop import _creation, _random
from convdrop._backend import settings
from convdrop._core.arguments import count, flag
from convdrop._tensor import Tensor

CALL = "check_same_bits"
Arrays = list[NDArray[Any]]
# From a rank, an order of the axes in memory, outermost first.
LAYOUTS: dict[str, Callable[[int], list[int]]] = {
    "channels-last": lambda rank: [0, *range(2, rank), 1] if rank > 1 else list(range(rank)),
    "column-major": lambda rank: list(range(rank))[::-1],
    "sliced": lambda rank: list(range(rank)),
}
# What is needed of a library, under PyTorch's names.
CONVDROP = SimpleNamespace(
    from_numpy=_creation.from_numpy,
    get_rng_state=_random.get_rng_state,
    set_rng_state=_random.set_rng_state,
    get_num_threads=settings.get_num_threads,
    set_num_threads=settings.set_num_threads,
)


class BitsReport(dict[str, int]):
    """For each condition, how many elements of the results changed. It is true if none did, and prints as a table."""

    def __bool__(self) -> bool:
        return not any(self.values())

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(
            f"{name:{width}}  {f'{changed} changed' if changed else 'same bits'}" for name, changed in self.items()
        )


def _library_of(value: object) -> Any:
    torch = sys.modules.get("torch")
    return CONVDROP if isinstance(value, Tensor) else torch if torch and isinstance(value, torch.Tensor) else None


def _arrays_in(result: Any) -> Arrays:
    if isinstance(result, Mapping | tuple | list):
        return [
            array for item in (result.values() if isinstance(result, Mapping) else result) for array in _arrays_in(item)
        ]
    values = result.numpy(force=True) if _library_of(result) else result
    return [np.array(values, order="C")] if isinstance(values, np.ndarray | np.generic | float | int) else []


def _placed(values: NDArray[Any], like: Any, layout: str | None) -> Any:
    """A fresh copy of the same kind as `like`."""
    order = LAYOUTS[layout](values.ndim) if layout else list(range(values.ndim))
    copy: Any = np.array(values.transpose(order), order="C")
    gaps = layout == "sliced" and values.ndim > 0
    copy, library = copy.repeat(2, -1) if gaps else copy, _library_of(like)
    copy = library.from_numpy(copy).to(like.device) if library else copy
    view, inverse = copy[..., 1::2] if gaps else copy, np.argsort(order).tolist()
    return view.permute(inverse).detach().requires_grad_(like.requires_grad) if library else view.transpose(inverse)


def _changed(found: Arrays, expected: Arrays) -> int:
    if [(each.shape, each.dtype) for each in found] != [(each.shape, each.dtype) for each in expected]:
        return max(1, sum(each.size for each in expected))
    return sum(
        int(np.count_nonzero((a.view(f"V{a.itemsize}") != b.view(f"V{a.itemsize}")) & ((a == a) | (b == b))))
        for a, b in zip(found, expected, strict=True)
    )


def check_same_bits(
    function: Callable[..., Any], *inputs: Any, batched: bool = True, threads: Sequence[int] = (1, 2, 3, 7)
) -> BitsReport:
    """Calls `function(*inputs)` again: as it is, in other layouts, on other thread counts, and on parts of the batch.

    Inputs are NumPy arrays, or convdrop's or PyTorch's tensors, and each call gets fresh copies. With `batched`,
    the first axis of every input and result is the batch. Each call starts from the same default generator state;
    that and the thread count are left as they were found. Put a model in eval mode: in training, dropout and
    batch norm do depend on the batch.
    """
    if not inputs or not all(_library_of(each) or isinstance(each, np.ndarray) for each in inputs):
        raise TypeError(
            f"{CALL}: the inputs are {[type(each).__name__ for each in inputs]}. "
            "Pass tensors or arrays, and bind the rest with a lambda."
        )
    counts, arrays = [count(CALL, "each of threads", each, 1) for each in threads], _arrays_in(inputs)
    used = {id(each): each for each in (CONVDROP, *map(_library_of, inputs)) if each}.values()
    libraries = [(each, each.get_rng_state(), each.get_num_threads()) for each in used]

    def reset(workers: int | None = None) -> None:
        for library, state, own_threads in libraries:
            library.set_rng_state(state)
            library.set_num_threads(workers or own_threads)

    def run(parts: Sequence[NDArray[Any]] = arrays, layout: str | None = None, workers: int | None = None) -> Arrays:
        reset(workers)
        return _arrays_in(function(*[_placed(part, like, layout) for part, like in zip(parts, inputs, strict=True)]))

    def in_batches(size: int) -> Arrays:
        results = [run([array[first : first + size] for array in arrays]) for first in range(0, len(arrays[0]), size)]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def conditions() -> Iterator[tuple[str, Arrays]]:
        yield "a second call", run()
        yield from ((layout, run(layout=layout)) for layout in LAYOUTS)
        yield from ((f"{workers} thread{'s' * (workers > 1)}", run(workers=workers)) for workers in counts)
        sizes = sorted({1, (len(arrays[0]) + 1) // 2}) if batched else []
        yield from ((f"batches of {size}", in_batches(size)) for size in sizes)

    try:
        expected = run()
        if not any(each.size for each in expected):
            raise ValueError(
                f"{CALL}: the function returned no elements. Return tensors or arrays, or a tuple or dict of them."
            )
        batches = {each.shape[:1] for each in (*arrays, *expected)}
        if flag(CALL, "batched", batched) and (len(batches) > 1 or min(batches) < (2,)):
            raise ValueError(
                f"{CALL}: the inputs' and results' first axes are {sorted(batches)}, not one batch of 2 or more. "
                "Pass a larger batch, or batched=False."
            )
        report = BitsReport({name: _changed(found, expected) for name, found in conditions()})
        reset()  # not in a `finally`, where Ctrl-C could cut it short
    except BaseException:
        reset()
        raise
    return report
