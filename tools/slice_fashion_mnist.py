"""Rewrites the demo's data from the full Fashion-MNIST: the first images of each split, unchanged.

Usage: python tools/slice_fashion_mnist.py /usr/share/datasets/fashion-mnist
"""

import gzip
import struct
import sys
from pathlib import Path

from convdrop._demo import idx

for name, count in (("train", 2500), ("t10k", 800)):
    for kind, values in zip(("images", "labels"), idx.read_split(Path(sys.argv[1]), name), strict=True):
        header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, count, *values.shape[1:])
        target = idx.SHIPPED / f"{name}-{kind}-idx{values.ndim}-ubyte.gz"
        target.write_bytes(gzip.compress(header + values[:count].tobytes(), mtime=0))
