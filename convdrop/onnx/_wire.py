"""Parses a model without its large weights, each of which is read once into memory of its own.

Protobuf would hold the file, its own copy of each weight, and then ours. It still parses all the other fields.
"""

import os
from collections.abc import Callable
from typing import BinaryIO

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALL_BYTES = 1024


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def _merge(message: Message, stream: BinaryIO, end: int, field: int, take: Callable[[int], object]) -> None:
    """Reads up to `end`. In place of each large `field`, `take` reads up to the end that it is given."""
    start = at = stream.tell()

    def merge_up_to(stop: int) -> None:
        stream.seek(start)
        message.MergeFromString(stream.read(stop - start))

    while at < end:
        number, wire_type = divmod(_varint(stream), 8)
        value = _varint(stream) if wire_type in (_VARINT, _DELIMITED) else 0
        size, body = value if wire_type == _DELIMITED else _FIXED_BYTES.get(wire_type, 0), stream.tell()
        if body + size > end:
            raise DecodeError
        if number == field and size > _SMALL_BYTES:
            merge_up_to(at)
            stream.seek(body)
            take(start := body + size)
        at = stream.seek(body + size)
    merge_up_to(end)


def model_and_weights(stream: BinaryIO) -> tuple[ModelProto, dict[int, bytes]]:
    """The weights are the `raw_data` of the graph's initialisers, by their index."""
    model, weights = ModelProto(), {}

    def take_data(end: int) -> None:
        weights[len(model.graph.initializer) - 1] = stream.read(end - stream.tell())

    def take_tensor(end: int) -> None:
        _merge(model.graph.initializer.add(), stream, end, TensorProto.RAW_DATA_FIELD_NUMBER, take_data)

    def take_graph(end: int) -> None:
        _merge(model.graph, stream, end, GraphProto.INITIALIZER_FIELD_NUMBER, take_tensor)

    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    _merge(model, stream, size, ModelProto.GRAPH_FIELD_NUMBER, take_graph)
    return model, weights
