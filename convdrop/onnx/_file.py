"""Reads a model and its tensors."""

import os
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from convdrop.onnx._errors import InvalidModel, invalid
from convdrop.onnx._types import numpy_dtype
from convdrop.onnx._wire import model_and_weights

Source = str | os.PathLike[str] | bytes | ModelProto
FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model itself with `git lfs pull`",
    b"PK\3\4": "a zip archive, such as torch.save writes. Unpack it, or export the model with torch.onnx.export",
    b"\x1f\x8b": "gzipped. Unpack it",
    b"<": "a web page. Download the raw file",
    b"{": "JSON. Pass the .onnx file",
}


class File(NamedTuple):
    """`folders` may hold external data. Its paths start from the first."""

    model: ModelProto
    folders: tuple[Path, ...]
    # The `raw_data` that was left out of the graph's initialisers, by their index.
    raw: Mapping[int, bytes]

    def array(self, tensor: TensorProto, name: str, raw: bytes | None) -> NDArray[Any]:
        shape = tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, name).reshape(shape)
            if raw is not None:
                return np.frombuffer(raw, numpy_dtype(tensor.data_type)).reshape(shape)
            return numpy_helper.to_array(tensor)
        except InvalidModel:
            raise
        except (ValueError, OverflowError) as error:
            raise invalid(f"the data of {name!r} does not fit its shape {shape}: {error}") from None

    def _external(self, tensor: TensorProto, name: str) -> NDArray[Any]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        subject = f"InferenceSession: the data of {name!r} is in {location!r}"
        if not self.folders:
            raise InvalidModel(
                f"{subject}, but a model in memory has no folder. Pass its path, or set the option {FOLDER_KEY}."
            )
        path = Path(os.path.realpath(self.folders[0] / location))
        if not any(map(path.is_relative_to, self.folders)):
            raise InvalidModel(f"{subject}, which leads outside {self.folders[0]}. Save the data beside the model.")
        if not os.path.isfile(path):
            raise InvalidModel(f"{subject}, but there is no file {path}. Copy it along with the model.")
        dtype, count, offset = numpy_dtype(tensor.data_type), prod(tensor.dims), int(entries.get("offset", 0))
        size = count * dtype.itemsize
        if int(entries.get("length", size)) != size or offset < 0:
            raise ValueError(f"it needs {size:,} bytes, and its entries are {entries}")
        if offset + size > path.stat().st_size:
            raise InvalidModel(f"{subject}, which ends before byte {offset + size:,}. It is cut off: copy it again.")
        return np.fromfile(path, dtype, count, offset=offset)


def read(source: Source, folder: str | None) -> File:
    folders = (Path(folder).resolve(),) if folder else ()
    if isinstance(source, ModelProto):
        return File(source, folders, {})
    if isinstance(source, bytes):
        return _parsed(BytesIO(source), f"the model of {len(source):,} bytes", folders)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"InferenceSession: the model is a {type(source).__name__}. Pass a path, or the file's bytes.")
    path = Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"InferenceSession: there is no file {path}. Pass the path of an .onnx file.")
    with path.open("rb") as stream:
        # Hugging Face's cache holds links to a model and its data, which lie side by side in another folder.
        return _parsed(stream, str(path), (path.parent.resolve(), path.resolve().parent))


def _parsed(stream: BinaryIO, subject: str, folders: tuple[Path, ...]) -> File:
    with suppress(DecodeError):
        model, raw = model_and_weights(stream)
        if model.HasField("graph") and model.opset_import:
            return File(model, folders, raw)
    stream.seek(0)
    head = stream.read(64)
    causes = (cause for start, cause in _OTHER_FILES.items() if head.startswith(start))
    cause = next(causes, "cut off, damaged or not ONNX. Copy or export it again")
    raise InvalidModel(f"InferenceSession: {subject} is {cause}.")
