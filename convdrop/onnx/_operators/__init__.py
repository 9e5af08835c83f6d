"""A rule for each ONNX operator. Rules translate names and arguments, and leave the arithmetic to the native library.

None runs the function body of its schema, since that may change with the onnx package, and the bits with it.
"""

from convdrop.onnx._operators import (
    activation,
    attention,
    conv,
    detection,
    elementwise,
    indexing,
    normalization,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    spectral,
)
from convdrop.onnx._operators.table import RULES, Rule

__all__ = [
    "RULES",
    "Rule",
    "activation",
    "attention",
    "conv",
    "detection",
    "elementwise",
    "indexing",
    "normalization",
    "pooling",
    "products",
    "random",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
    "spectral",
]
