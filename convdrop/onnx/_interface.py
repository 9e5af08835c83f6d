"""A model's inputs and outputs, and the check of what is fed to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from convdrop._tensor import Tensor
from convdrop.onnx._errors import InvalidArgument
from convdrop.onnx._types import HELD_IN, held, numpy_dtype, type_name


@dataclass
class NodeArg:
    """An input or output. A dynamic axis has its name, or None, in place of a size."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """What the file says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: ModelProto) -> ModelMetadata:
    graph, entries = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, model.model_version, entries
    )


class Port:
    """An input or output. It keeps nothing of the protobuf, any part of which would keep all of it in memory."""

    def __init__(self, info: ValueInfoProto) -> None:
        tensor = info.type.tensor_type
        self.name, self.type, self.elem_type = info.name, type_name(info), tensor.elem_type
        self.has_rank = tensor.HasField("shape")
        self.shape: list[int | str | None] = [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
            for axis in tensor.shape.dim
        ]

    def described(self) -> NodeArg:
        return NodeArg(self.name, self.type, self.shape.copy())

    def accepted(self, value: Any) -> Tensor:
        dtype, subject = numpy_dtype(self.elem_type), f"run: the input {self.name!r}"
        if isinstance(value, list):
            value = self._from_list(value, subject)
        if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
            raise InvalidArgument(f"{subject} is a {type(value).__name__}. Pass a NumPy array of {dtype}.")
        if value.dtype != dtype and value.dtype.newbyteorder() != dtype:
            raise InvalidArgument(
                f"{subject} has dtype {value.dtype}, but the model takes {self.type}. Use .astype('{dtype}')."
            )
        sizes = zip(self.shape, value.shape, strict=False)
        if self.has_rank and (value.ndim != len(self.shape) or any(type(a) is int and a != b for a, b in sizes)):
            raise InvalidArgument(
                f"{subject} has shape {value.shape}, but the model takes {self.shape}. Pass that shape, or export the "
                "model with dynamic axes."
            )
        return held(np.asarray(value), self.elem_type)

    def _from_list(self, items: list[Any], subject: str) -> Any:
        dtype = numpy_dtype(self.elem_type)
        try:
            found = np.array(items)
            is_float = HELD_IN[self.elem_type].kind == "f"
            if found.dtype.kind in "biuf" and (is_float or (found.astype(dtype) == found).all()):
                return found.astype(dtype)
        except ValueError:
            pass
        raise InvalidArgument(f"{subject} is a list that is ragged, or has other values than {dtype}. Pass an array.")
