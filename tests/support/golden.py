"""`python tests/support/golden.py` prints convdrop/_verify/golden.json.

The plain reference makes every hash that it can, and the scalar kernels the rest.
"""

import json
import math

import numpy as np

import convdrop as cd
import reference
from cases import DTYPES, Layer
from convdrop import _verify
from convdrop._native import runtime


def values(shape, dtype, call):
    return reference.randn(math.prod(shape), dtype, 1, call).reshape(shape)


def reference_hashes():
    results = {}
    for dtype in DTYPES:
        for name, (x, w, options) in _verify.cases.CONVOLUTIONS.items():
            layer = Layer.of(x[0], w[1], w[0] // options.get("groups", 1), x[2:], w[2:], **options)
            shapes = layer.input_shape, layer.weight_shape, layer.output_shape, layer.output_shape[1:2]
            x, w, g, bias = (values(shape, dtype, call) for call, shape in enumerate(shapes))
            for layout in _verify.cases.LAYOUTS:
                results[dtype, name, f"forward{layout}"] = reference.conv_forward(layer, x, w, bias)
                results[dtype, name, f"input gradient{layout}"] = reference.conv_input_grad(layer, g, w)
                results[dtype, name, f"weight gradient{layout}"] = reference.conv_weight_grad(layer, x, g)
        x, w = values((2, 7300, 3, 4), dtype, 0), values((2, 7300, 3, 3), dtype, 1)
        results[dtype, "long", "forward"] = reference.conv_forward(
            Layer.of(2, 7300, 2, (3, 4), 3, padding=(1, 0)), x, w
        )
        layer, g = Layer.of(1, 2, 7300, (4, 3), 3), x[:1, :, :2, :1]
        results[dtype, "long", "input gradient"] = reference.conv_input_grad(layer, g, w.swapaxes(0, 1))
        x = values((5, 6, 50, 61), dtype, 0)
        results[dtype, "sum", "of all"] = reference.sum_axes(x, (0, 1, 2, 3))
        results[dtype, "sum", "by channel"] = reference.sum_axes(x, (0, 2, 3))
        results[dtype, "dropout", "of elements"] = reference.dropout(x, 0.3, 7, sample_offset=3)
        results[dtype, "dropout", "of channels"] = reference.dropout(x, 0.3, 7, sample_offset=3, channels=True)
        results[dtype, "draw", "rand"] = reference.rand(10_001, dtype, 7)
        results[dtype, "draw", "randn"] = reference.randn(10_001, dtype, 7)
    return {
        f"{dtype.__name__} {name} {part}": _verify.sha256(cd.from_numpy(np.asarray(result)))
        for (dtype, name, part), result in results.items()
    }


if __name__ == "__main__":
    runtime.set_isa("scalar")
    hashes = dict(_verify.hashes("cpu")) | reference_hashes()
    print(json.dumps({"numerics_version": cd.NUMERICS_VERSION, "sha256": hashes}, indent=2))
