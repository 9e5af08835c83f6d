"""The session."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from numpy.typing import NDArray

from convdrop._backend import StandardFloatMode, ThreadCount
from convdrop._core.arguments import count
from convdrop.onnx import _file
from convdrop.onnx._errors import InvalidArgument, invalid
from convdrop.onnx._graph import Block
from convdrop.onnx._interface import ModelMetadata, NodeArg, Port, metadata_of
from convdrop.onnx._lowering import lowered
from convdrop.onnx._operators.random import Streams
from convdrop.onnx._options import CPU, CUDA, GraphOptimizationLevel, Providers, RunOptions, SessionOptions, device_of
from convdrop.onnx._stages import staged
from convdrop.onnx._survey import survey
from convdrop.onnx._types import as_array, name_of

# From this version of the format on, a weight that is also listed as an input may be fed.
_OVERRIDABLE_FROM = 4


class InferenceSession:
    """Runs an ONNX model, from a path or bytes, with the same bits everywhere. Many threads may call `run` at once."""

    def __init__(
        self,
        path_or_bytes: _file.Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise TypeError(f"InferenceSession: sess_options is {options!r}. Pass a convdrop.onnx.SessionOptions().")
        self._options, self._device = deepcopy(options), device_of(providers, provider_options)
        self._threads = count("InferenceSession", "intra_op_num_threads", options.intra_op_num_threads)
        file = _file.read(path_or_bytes, options._entries.get(_file.FOLDER_KEY))
        survey(file.model)
        graph, self._metadata, self._streams = file.model.graph, metadata_of(file.model), Streams()
        weights, ports = {tensor.name for tensor in graph.initializer}, [Port(info) for info in graph.input]
        if len({port.name for port in ports} - {""}) < len(ports):
            raise invalid(f"each input needs a name of its own, and they have {[port.name for port in ports]}")
        self._inputs = {port.name: port for port in ports if port.name not in weights}
        can_override = file.model.ir_version >= _OVERRIDABLE_FROM
        self._overridable = {port.name: port for port in ports if port.name in weights and can_override}
        self._outputs = [Port(info) for info in graph.output]
        self._block = self._built(file, list(self._inputs))
        for port, value in zip(self._outputs, self._block.outputs, strict=True):
            port.elem_type, port.type = value.elem_type, name_of(value.elem_type)
        self._file = file if self._overridable else None
        # The weights that were last fed, and the model with those as inputs.
        self._overridden: tuple[list[str], Block] = [], self._block

    def _built(self, file: _file.File, fed: list[str]) -> Block:
        if self._overridable:
            # A frozen model gives up the pages of its plain weights, and the file is needed again.
            file = file._replace(raw={at: bytes(memoryview(data)) for at, data in file.raw.items()})
        with ThreadCount(self._threads), StandardFloatMode():
            block = lowered(file, fed, self._device)
        is_off = self._options.graph_optimization_level is GraphOptimizationLevel.ORT_DISABLE_ALL
        return block if is_off else staged(block, self._device)

    def get_inputs(self) -> list[NodeArg]:
        """Those that must be fed."""
        return [port.described() for port in self._inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        """With the shapes that the file declares."""
        return [port.described() for port in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that may be fed in place of the file's."""
        return [port.described() for port in self._overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        """The file's producer, names and metadata."""
        return deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        """The first is the one that runs the model."""
        return [CPU] if self._device == "cpu" else [CUDA, CPU]

    def get_session_options(self) -> SessionOptions:
        """A copy of those that the session was made with."""
        return deepcopy(self._options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[NDArray[Any]]:
        """New arrays for the named outputs, or with None for all."""
        places = self._places(output_names)
        if not isinstance(run_options, RunOptions | None):
            raise TypeError(f"run: run_options is {run_options!r}. Pass a convdrop.onnx.RunOptions().")
        streams = self._streams if run_options is None or run_options.seed is None else Streams(run_options.seed)
        block, ports = self._block_for(input_feed)
        with ThreadCount(self._threads), StandardFloatMode():
            results = streams.serve(block, *[port.accepted(input_feed[port.name]) for port in ports])
            return [as_array(results[at], self._outputs[at].elem_type) for at in places]

    def _places(self, wanted: Sequence[str] | None) -> Sequence[int]:
        names = [port.name for port in self._outputs]
        if not isinstance(wanted, list | tuple | None) or not all(name in names for name in wanted or ()):
            raise InvalidArgument(f"run: output_names is {wanted!r}. Pass None, or a list of some of {names}.")
        return [names.index(name) for name in wanted] if wanted else range(len(names))

    def _block_for(self, feed: Mapping[str, Any]) -> tuple[Block, list[Port]]:
        ports = list(self._inputs.values())
        if not isinstance(feed, Mapping):
            raise InvalidArgument(f"run: input_feed is a {type(feed).__name__}. Pass a dict of {list(self._inputs)}.")
        if feed.keys() == self._inputs.keys():
            return self._block, ports
        absent = [name for name in self._inputs if name not in feed]
        unknown = [name for name in feed if name not in self._inputs and name not in self._overridable]
        if absent or unknown or self._file is None:
            faults = [f"{verb} {names}" for verb, names in (("lacks", absent), ("has the unknown", unknown)) if names]
            raise InvalidArgument(f"run: input_feed {' and '.join(faults)}. Pass the inputs {list(self._inputs)}.")
        ports += [port for name, port in self._overridable.items() if name in feed]
        names, (latest, block) = [port.name for port in ports], self._overridden
        if names != latest:
            block = self._built(self._file, names)
            self._overridden = names, block
        return block, ports
