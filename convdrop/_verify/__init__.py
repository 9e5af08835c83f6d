"""Compares this machine's bits with the hashes that are pinned for this numerics version."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from convdrop._tensor import Tensor
from convdrop._verify import cases

PINNED = Path(__file__).with_name("golden.json")


def sha256(result: Tensor) -> str:
    """NaNs are made alike first, since their signs and payloads are outside the contract."""
    values = result.numpy(force=True).copy()
    if result.is_floating_point():
        values[values != values] = float("nan")
    return hashlib.sha256(values.astype(values.dtype.newbyteorder("<")).tobytes()).hexdigest()


def hashes(device: str) -> Iterator[tuple[str, str]]:
    for dtype in cases.DTYPES:
        for name, result in cases.results(dtype, device):
            yield f"{dtype} {name}", sha256(result)


def differences(device: str) -> tuple[int, list[str]]:
    """How many hashes are pinned, and the names of those that this device misses."""
    pinned, found = json.loads(PINNED.read_text())["sha256"], dict(hashes(device))
    return len(pinned), [name for name in {**pinned, **found} if found.get(name) != pinned.get(name)]
