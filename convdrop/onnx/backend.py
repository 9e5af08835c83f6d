"""convdrop as an `onnx.backend`, which ONNX's own test suite can drive."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from convdrop import cuda
from convdrop.onnx._errors import InvalidArgument, UnsupportedModel
from convdrop.onnx._options import CPU, CUDA
from convdrop.onnx._session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._results = namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self._session.get_inputs()]
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise InvalidArgument(f"run: {len(arrays)} inputs are given. Pass one for each of {names}.")
            inputs = dict(zip(names, arrays, strict=True))
        return self._results(*self._session.run(None, inputs))


class _Backend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether "CPU", "CUDA" or a name such as "CUDA:1" is available."""
        kind, _, index = device.partition(":")
        return kind == "CPU" or (kind == "CUDA" and int(index or 0) < cuda.device_count())

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether convdrop has all that the model needs."""
        try:
            InferenceSession(model)
        except UnsupportedModel:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """An object whose `run` takes the inputs, in order or by name, and gives a named tuple."""
        if not cls.supports_device(device):
            raise ValueError(f"prepare: device {device!r} is not available. Pass 'CPU'.")
        kind, _, index = device.partition(":")
        return _Prepared(InferenceSession(model, None, [CPU if kind == "CPU" else (CUDA, {"device_id": index or 0})]))

    @classmethod
    def run_model(cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        """Prepares a model, and runs it once."""
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` names another."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        elem_types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feed.items()}
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_tensor_value_info(name, each, None) for name, each in elem_types.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feed, device)


is_compatible, prepare, supports_device = _Backend.is_compatible, _Backend.prepare, _Backend.supports_device
run_model, run_node = _Backend.run_model, _Backend.run_node
