"""Reads labelled images in MNIST's IDX format."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdrop._demo.files import DataError, find_file, find_folder

__all__ = ["CLASSES", "SHIPPED", "SIDE", "DataError", "Split", "find_folder", "read_split"]

SIDE, CLASSES = 28, 10
SHIPPED = Path(__file__).with_name("data")


class Split(NamedTuple):
    images: NDArray[np.uint8]  # (count, SIDE, SIDE)
    labels: NDArray[np.uint8]


def read_split(folder: Path, name: str) -> Split:
    """`name` is "train" or "t10k". The files may lie in a folder below this one."""
    folder = find_folder(folder)
    images, labels = _read(folder, f"{name}-images", 3), _read(folder, f"{name}-labels", 1)
    if images.shape[1:] != (SIDE, SIDE) or not len(images):
        raise DataError(f"{name}-images in {folder} has shape {images.shape}. The demo needs images of {SIDE}x{SIDE}.")
    if len(images) != len(labels):
        raise DataError(
            f"{folder} has {len(images)} {name} images but {len(labels)} labels. Use files of one data set."
        )
    if labels.max() >= CLASSES:
        raise DataError(f"{name}-labels in {folder} goes up to {labels.max()}. The demo needs labels from 0 to 9.")
    return Split(images, labels)


def _read(folder: Path, stem: str, rank: int) -> NDArray[np.uint8]:
    path = find_file(folder, stem, rank)
    try:
        content = path.read_bytes()
        # A browser may keep the compression of the transfer, on top of the file's own.
        for _ in range(2):
            if content.startswith(b"\x1f\x8b"):
                content = gzip.decompress(content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    start = 4 + 4 * rank
    if len(content) < start:
        raise DataError(f"{path} is truncated: it has only {len(content)} bytes. Download it again.")
    if content[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is not an IDX file of bytes with {rank} axes: it starts with {content[:4]!r}.")
    shape = struct.unpack(f">{rank}I", content[4:start])
    if len(content) - start != math.prod(shape):
        fault = "truncated" if len(content) - start < math.prod(shape) else "too long"
        raise DataError(
            f"{path} is {fault}: shape {shape} needs {math.prod(shape):,} bytes, and it has {len(content) - start:,}. "
            "Download it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
