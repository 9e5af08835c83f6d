"""A write that is whole or absent."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def replace(call: str, target: Path, fill: Callable[[BinaryIO], None]) -> None:
    """Has `fill` write a draft beside the target, and renames it. A link stays, as do the owner and permissions."""
    path = Path(os.path.realpath(target))
    # File systems limit a name's bytes, not its characters.
    stem = os.fsencode(path.name)[:100].decode(errors="ignore")
    draft = path.parent / f".{stem}.{os.urandom(6).hex()}.part"
    try:
        old = _status(path)
        # A private file's draft is private from the start, since a crash may leave it behind.
        draft.touch(0o666 if old is None else 0o600, exist_ok=False)
        with draft.open("wb") as stream:
            fill(stream)
            stream.flush()
            if old is not None:
                with suppress(OSError):  # only root may give a file away
                    os.fchown(stream.fileno(), -1, old.st_gid)
                    os.fchown(stream.fileno(), old.st_uid, -1)
                os.fchmod(stream.fileno(), stat.S_IMODE(old.st_mode))
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        message = f"{call}: {target} could not be written, and is as it was: {error.strerror or error}."
        raise OSError(error.errno, message) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # not every file system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _status(path: Path) -> os.stat_result | None:
    """Of the file that is to be replaced, if there is one."""
    advice = "it is not a file in a folder that exists. Make the folder, or choose another path"
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, advice)
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, advice)
    return status
