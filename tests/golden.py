"""The cases behind golden.json. `python tests/golden.py` prints that file, from the reference alone."""

import hashlib
import json
import math

import numpy as np

import reference
from cases import DTYPES, Layer

LAYERS = {
    "dense": Layer.of(3, 20, 35, (17, 19), 3, padding=1),
    "strided": Layer.of(2, 3, 16, (45, 44), 7, stride=2, padding=3),
    "pointwise": Layer.of(2, 70, 40, (20, 20), 1),
    "depthwise": Layer.of(3, 1, 1, (25, 36), 3, padding=1, groups=24),
    "grouped and dilated": Layer.of(2, 4, 6, (900,), 5, padding=4, dilation=3, groups=3),
    "volume": Layer.of(1, 5, 9, (9, 12, 14), (2, 3, 3), stride=(1, 1, 2), padding=1),
}


def values(shape, dtype, call):
    """From the project's own stream, since NumPy's may change between its releases."""
    return reference.randn(math.prod(shape), dtype, 1, call).reshape(shape)


def hashes(library):
    """`library` has the functions of `reference`."""
    results = {}
    for dtype in DTYPES:
        for name, layer in LAYERS.items():
            shapes = layer.input_shape, layer.weight_shape, layer.output_shape, layer.output_shape[1:2]
            x, w, g, bias = (values(shape, dtype, call) for call, shape in enumerate(shapes))
            results[dtype, name, "forward"] = library.conv_forward(layer, x, w, bias)
            results[dtype, name, "input gradient"] = library.conv_input_grad(layer, g, w)
            results[dtype, name, "weight gradient"] = library.conv_weight_grad(layer, x, g)
        x = values((5, 6, 50, 61), dtype, 0)
        results[dtype, "sum", "of all"] = library.sum_axes(x, (0, 1, 2, 3))
        results[dtype, "sum", "by channel"] = library.sum_axes(x, (0, 2, 3))
        results[dtype, "dropout", "of elements"] = library.dropout(x, 0.3, 7, sample_offset=3)
        results[dtype, "dropout", "of channels"] = library.dropout(x, 0.3, 7, sample_offset=3, channels=True)
        results[dtype, "draw", "rand"] = library.rand(10_001, dtype, 7)
        results[dtype, "draw", "randn"] = library.randn(10_001, dtype, 7)
    return {
        f"{dtype.__name__} {name} {part}": hashlib.sha256(np.asarray(result).tobytes()).hexdigest()
        for (dtype, name, part), result in results.items()
    }


if __name__ == "__main__":
    print(json.dumps({"numerics_version": 1, "sha256": hashes(reference)}, indent=2))
