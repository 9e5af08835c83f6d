"""Runs ONNX models with the same bits everywhere. It stands in for `onnxruntime`, and needs no PyTorch."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError(
        'convdrop.onnx needs the onnx package. Install it with `pip install onnx`, or the "[onnx]" extra.'
    )

from convdrop._random import manual_seed as _manual_seed
from convdrop.onnx._errors import InvalidArgument, InvalidModel, UnsupportedModel
from convdrop.onnx._interface import ModelMetadata, NodeArg
from convdrop.onnx._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)
from convdrop.onnx._session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "UnsupportedModel",
    "get_available_providers",
    "get_device",
    "set_seed",
]


def set_seed(seed: int) -> None:
    """Restarts convdrop's default generator, from which a run without a seed of its own draws."""
    _manual_seed(seed)
