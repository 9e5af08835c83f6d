"""The file itself: its versions, its checksum, and a write that is whole or absent."""

import json
import os
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from convdrop._version import FORMAT_VERSION, NUMERICS_VERSION

Arrays = dict[str, NDArray[Any]]

_FOREIGN = {
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write",
    b"\x93NUM": "a NumPy array",
    b"\x1f\x8b": "a gzip archive",
    b"version ": "a Git LFS pointer",
    b"\x80": "a pickle",
}


class CheckpointError(RuntimeError):
    """A file is damaged, is not a checkpoint, or does not fit what it is loaded into."""


def _path(call: str, f: Any) -> Path:
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"{call}: f is a {type(f).__name__}. Pass a path.")
    return Path(f)


def _checksum(text: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        checksum = zlib.crc32(json.dumps([name, values.dtype.name, values.shape]).encode(), checksum)
        checksum = zlib.crc32(values.reshape(-1).view("u1").data, checksum)
    return f"{checksum:08x}"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(call: str, f: Any, structure: dict[str, Any], arrays: Arrays) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path, text = _path(call, f).resolve(), json.dumps(structure)
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise OSError(f"{call}: {f} is not a file in a folder that exists. Make the folder, or choose another path.")
    metadata = {
        "format_version": FORMAT_VERSION,
        "numerics_version": NUMERICS_VERSION,
        "structure": text,
        "crc32": _checksum(text, arrays),
    }
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.part")
    draft.touch(exist_ok=False)
    try:
        mode = (path if path.exists() else draft).stat().st_mode
        save_file(arrays, draft, {f"convdrop.{name}": str(value) for name, value in metadata.items()})
        _flush(draft)
        draft.chmod(mode)
        draft.replace(path)
    except SafetensorError as error:
        raise OSError(f"{call}: {f} could not be written, and is as it was: {error}") from error
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every file system can flush a folder
        _flush(path.parent)


def _diagnosis(start: bytes, error: Exception) -> str:
    if start[8:9] == b"{":
        return f"is truncated or damaged ({error}). Use an earlier checkpoint, or copy it again"
    kind = next((kind for magic, kind in _FOREIGN.items() if start.startswith(magic)), None)
    if kind is None and len(start) < 9:
        return f"is truncated: it has only {len(start)} bytes. Use an earlier checkpoint, or copy it again"
    return (
        f"is not a safetensors file{f', but {kind}' if kind else ''}. Pass one that convdrop.save or safetensors wrote"
    )


def read(call: str, f: Any) -> tuple[Any, Arrays]:
    """The structure, or None if another program wrote the file, and the arrays."""
    from safetensors import SafetensorError, safe_open

    with _path(call, f).open("rb") as stream:
        start = stream.read(9)
    try:
        with safe_open(f, "numpy") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            arrays = {name: opened.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise CheckpointError(f"{call}: {f} {_diagnosis(start, error)}.") from error
    except (TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{call}: {f} holds a dtype that NumPy lacks ({error}). Convert it to float32."
        ) from error
    own = {name.removeprefix("convdrop."): value for name, value in metadata.items() if name.startswith("convdrop.")}
    if not own:
        return None, arrays
    if own.get("format_version") != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{call}: {f} has format version {own.get('format_version')}, and this convdrop reads {FORMAT_VERSION}. "
            "Upgrade it."
        )
    if own.get("crc32") != _checksum(own.get("structure", ""), arrays):
        raise CheckpointError(
            f"{call}: {f} is damaged: its checksum differs. Use an earlier checkpoint, or copy it again."
        )
    if own.get("numerics_version") != str(NUMERICS_VERSION):
        warnings.warn(
            f"{call}: {f} was written under numerics version {own.get('numerics_version')}, and this is "
            f"{NUMERICS_VERSION}. "
            "Its values load whole, but what is computed from them may differ in the last bits.",
            stacklevel=3,
        )
    return json.loads(own["structure"]), arrays
