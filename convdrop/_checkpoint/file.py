"""The file itself: its header, its versions and its checksum.

safetensors reads it, but does not write it. That writer orders the metadata at random, leaves a temporary file of its
own when it is killed, and reads the tensors after their checksum was taken, when another thread may have changed them.
"""

import json
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from convdrop._checkpoint import atomic
from convdrop._checkpoint.errors import IF_DAMAGED, CheckpointError, check_start
from convdrop._core import foreign
from convdrop._version import FORMAT_VERSION, NUMERICS_VERSION

Arrays = dict[str, NDArray[Any]]

# From NumPy's and PyTorch's name of a dtype to safetensors'.
DTYPE_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
}
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}

# Version 2 changes only results that were wrong, so a run goes on from either as it would have.
_ALIKE_NUMERICS = {"1", "2"}
_CHUNK_BYTES = 2**20


def _path(call: str, f: Any) -> Path:
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"{call}: f is a {type(f).__name__}. Pass a path.")
    return Path(os.fsdecode(f))


def _label(name: str, values: NDArray[Any]) -> bytes:
    """What the checksum takes before an array's bytes."""
    return json.dumps([name, values.dtype.name, values.shape]).encode()


def _checksum(text: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        checksum = zlib.crc32(values.reshape(-1).view("u1").data, zlib.crc32(_label(name, values), checksum))
    return f"{checksum:08x}"


def _chunks(values: NDArray[Any]) -> Iterator[bytes]:
    """Copies of the elements in row-major order, so that the checksum and the file see the same bytes."""
    words, size = values.view(f"u{values.itemsize}"), _CHUNK_BYTES // values.itemsize
    for chunk in np.nditer(words, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=size):
        # NumPy lets any byte but 0 stand for True.
        yield (np.not_equal(chunk, 0) if values.dtype == np.bool_ else np.asarray(chunk)).tobytes()


def _header(text: str, checksum: int, entries: dict[str, Any]) -> bytes:
    """Its length does not depend on the checksum."""
    metadata = {
        "format": "pt",  # accelerate and transformers ask for it
        "convdrop.format_version": str(FORMAT_VERSION),
        "convdrop.numerics_version": str(NUMERICS_VERSION),
        "convdrop.structure": text,
        "convdrop.crc32": f"{checksum:08x}",
    }
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _serialize(stream: BinaryIO, text: str, arrays: Arrays) -> None:
    entries: dict[str, Any] = {}
    end = 0
    # The widest dtypes come first, which aligns every tensor for readers that map the file.
    for name, values in sorted(arrays.items(), key=lambda each: (-each[1].itemsize, each[0])):
        start, end = end, end + values.nbytes
        entries[name] = {"dtype": DTYPE_CODES[values.dtype.name], "shape": values.shape, "data_offsets": (start, end)}
    body, checksum = len(_header(text, 0, entries)), zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        stream.seek(body + entries[name]["data_offsets"][0])
        checksum = zlib.crc32(_label(name, values), checksum)
        for chunk in _chunks(values):
            checksum = zlib.crc32(chunk, checksum)
            stream.write(chunk)
    stream.seek(0)
    stream.write(_header(text, checksum, entries))
    stream.flush()


def write(call: str, f: Any, structure: dict[str, Any], arrays: Arrays) -> None:
    from safetensors import SafetensorError, safe_open

    def fill(draft: BinaryIO) -> None:
        _serialize(draft, json.dumps(structure), arrays)
        try:
            # The reader limits the header's size, and its older releases lack some dtypes.
            safe_open(draft.name, "numpy")
        except SafetensorError as error:
            raise ValueError(
                f"{call}: {f} is as it was, since safetensors could not read the new file ({error}). "
                "Store long lists and strings as arrays. For float8 or complex values, upgrade safetensors."
            ) from error

    atomic.replace(call, _path(call, f), fill)


def _deserialize(context: str, path: Path) -> tuple[dict[str, str], Arrays]:
    from safetensors import SafetensorError, deserialize

    # The file is opened once, since another process may replace it at any time.
    with atomic.patiently(lambda: path.open("rb", buffering=0)) as stream:
        check_start(context, stream.read(64))
        stream.seek(0)
        content = stream.readall()
    if content[8:11] == b"{},":  # convdrop 0.1.0 with safetensors 0.4.3 wrote this for a state without tensors
        content = content[:8] + b"{  " + content[11:]
    try:
        entries = dict(deserialize(content))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise CheckpointError(f"{context} is truncated or damaged ({error}). {IF_DAMAGED}") from error
    arrays = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in _DTYPE_NAMES:
            raise CheckpointError(f"{context}: {name} has the dtype {entry['dtype']}. Convert it to float32 first.")
        dtype = foreign.dtype_named(_DTYPE_NAMES[entry["dtype"]])
        arrays[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}, arrays


def read(call: str, f: Any) -> tuple[Any, Arrays]:
    """The structure, or None if another program wrote the file, and the arrays."""
    metadata, arrays = _deserialize(f"{call}: {f}", _path(call, f))
    own = {name.removeprefix("convdrop."): value for name, value in metadata.items() if name.startswith("convdrop.")}
    if not own:
        return None, arrays
    if own.get("format_version") != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{call}: {f} has format version {own.get('format_version')}, and this convdrop reads {FORMAT_VERSION}. "
            "Upgrade it."
        )
    if own.get("crc32") != _checksum(own.get("structure", ""), arrays):
        raise CheckpointError(f"{call}: {f} is damaged: its checksum differs. {IF_DAMAGED}")
    versions = {own.get("numerics_version"), str(NUMERICS_VERSION)}
    if len(versions) > 1 and not versions <= _ALIKE_NUMERICS:
        warnings.warn(
            f"{call}: {f} was written under numerics version {own.get('numerics_version')}, and this is "
            f"{NUMERICS_VERSION}. "
            "Its values load whole, but what is computed from them may differ in the last bits.",
            stacklevel=3,
        )
    return json.loads(own["structure"]), arrays
