"""Why a file does not load."""

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write. "
    "Read it with torch.load or np.load, and pass that to load_state_dict",
    b"\x80": "a pickle, as older torch.save files are. Read it with torch.load, and pass that to load_state_dict",
    b"\x93NUM": "a NumPy array. Read it with np.load",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"version ": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    b"\x89HDF": "an HDF5 file, as Keras writes. Export the weights to safetensors",
    b"<": "a web page. Download the file itself",
    b"{": "JSON, such as the index of a sharded model. Load each .safetensors shard, and merge the dicts",
}

IF_DAMAGED = "Use an earlier checkpoint, or copy it again."


class CheckpointError(RuntimeError):
    """A file is damaged, is not a checkpoint, or does not fit what it is loaded into."""


def check_start(context: str, start: bytes) -> None:
    """Raises unless a file starts as safetensors do: with the 64-bit length of a JSON object."""
    if start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{"):
        return
    if len(start) < 9:
        raise CheckpointError(f"{context} is truncated: it has only {len(start)} bytes. {IF_DAMAGED}")
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if start.lstrip().startswith(magic)), None)
    cause = f", but {kind}" if kind else ". Pass one that convdrop.save or safetensors wrote"
    raise CheckpointError(f"{context} is not a safetensors file{cause}.")
