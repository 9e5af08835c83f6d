"""The file that `convdrop.torch.record` writes: JSON Lines, with a header, the operations and an end mark."""

import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

FORMAT, VERSION = "convdrop record", 1
_END = {"end": True}
_LONGEST_LINE = 1 << 26


class RecordError(ValueError):
    pass


class Record(NamedTuple):
    operation: str
    operands: dict[str, str]  # by name: a tensor's dtype, shape and digest, or a plain value
    results: list[str]
    module: str
    line: str


class Writer:
    """Each line goes to the system at once, so a kill loses at most the one that is being written."""

    def __init__(self, path: str | os.PathLike[str], about: dict[str, Any]) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self.write({"format": FORMAT, "version": VERSION, **about})

    def write(self, value: object) -> None:
        rest = memoryview(f"{json.dumps(value)}\n".encode())
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        with self._file:
            self.write(_END)


class Reader:
    """`about` is the header. Once `lines` has run out, `is_whole` says whether the file has its end mark."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name, self.is_whole, self.count = file, name, False, 0
        about = _parsed(file.readline(_LONGEST_LINE))
        if not isinstance(about, dict) or about.get("format") != FORMAT:
            raise RecordError(
                f"{name} does not start as a record does. Pass a file, uncompressed, that "
                "`python -m convdrop run --record FILE` or convdrop.torch.record wrote."
            )
        if about.get("version") != VERSION:
            raise RecordError(
                f"{name} has version {about.get('version')!r} of the format, and this convdrop reads {VERSION}. "
                "Compare it with the convdrop that wrote it."
            )
        self.about: dict[str, Any] = about

    def lines(self) -> Iterator[bytes]:
        """A last line that has no end was cut off, and is left out."""
        while line := self._file.readline(_LONGEST_LINE):
            if not line.startswith(b"[") and _parsed(line) == _END:
                self.is_whole = True
                return
            if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                return
            self.count += 1
            if not (line.startswith(b"[") and line.endswith((b"]\n", b"]\r\n"))):
                raise self._damaged()
            yield line

    def record(self, line: bytes) -> Record:
        """Of the line that `lines` gave last."""
        match _parsed(line):
            case [str(operation), dict(operands), list(results), str(module), str(place)]:
                return Record(operation, operands, results, module, place)
        raise self._damaged()

    def _damaged(self) -> RecordError:
        return RecordError(f"line {self.count + 1} of {self.name} is damaged. Copy the file again, or record again.")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
