"""The node cases that the onnx package generates."""

import warnings
from functools import cache

from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def arrays(values):
    return [numpy_helper.to_array(each) if isinstance(each, TensorProto) else each for each in values]
