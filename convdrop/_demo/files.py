"""Finds the four IDX files where torchvision, Keras, an unpacker or a browser left them."""

import os
import re
from glob import glob
from pathlib import Path

_FILES = [(f"{split}-{kind}", rank) for split in ("train", "t10k") for kind, rank in (("images", 3), ("labels", 1))]
# Far enough for data/FashionMNIST/raw.
_LEVELS = ("", "*/", "*/*/", "*/*/*/")
_OTHER_FORMS = {
    (".part", ".crdownload", ".download"): "is an unfinished download. Let it finish, or download it again.",
    (".zip", ".tar", ".tgz", ".tar.gz", ".bz2", ".xz", ".7z"): "is an archive. Unpack it first.",
    (".npz", ".csv", ".parquet", ".pt"): "is in another format. Download the IDX files, whose names end in ubyte.gz.",
}


class DataError(Exception):
    """The files cannot be used. The message says why."""


def find_folder(root: Path) -> Path:
    """The folder at or below `root` that has the most of the files. Of several data sets, Fashion-MNIST's."""
    root = Path(os.path.expanduser(root))
    if not os.path.isdir(root):
        advice = _other_form([root]) or "Pass the one that holds train-images-idx3-ubyte and the other three."
        raise DataError(f"{root} is not a folder. {advice}")
    if _count(root) == len(_FILES):
        return root
    found = {(root / name).parent for level in _LEVELS for name in glob(f"{level}*idx[13]-ubyte*", root_dir=root)}
    scores = {
        folder: (count, "fashion" in str(folder.relative_to(root)).lower())
        for folder in sorted(found)
        if (count := _count(folder))
    }
    best = [folder for folder, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and _count(best[0]) == len(_FILES):
        raise DataError(f"{root} has several data sets: {', '.join(map(str, best))}. Pass one of those folders.")
    return best[0] if best else root


def find_file(folder: Path, stem: str, rank: int) -> Path:
    if matches := _matches(folder, stem, rank):
        return matches[0]
    names = [folder / name for name in sorted(glob("*", root_dir=folder))]
    related = [path for path in names if re.search(f"{stem}|mnist|^archive", path.name, re.IGNORECASE)]
    raise DataError(
        f"{folder} has neither {stem}-idx{rank}-ubyte nor {stem}-idx{rank}-ubyte.gz. "
        f"{_other_form(related) or 'Put all four Fashion-MNIST files there.'}"
    )


def _matches(folder: Path, stem: str, rank: int) -> list[Path]:
    """The best first: a plain name before a numbered copy, and an empty placeholder last."""
    # Some unpackers write the name with a dot, or give each file a folder. Browsers number a second download.
    pattern = re.compile(rf"{stem}[-.]idx{rank}-ubyte( ?\(\d+\)|[- ]\d+)?(\.gz)*")
    paths = [folder / name for inner in ("", "/*") for name in glob(f"{stem}*{inner}", root_dir=folder)]
    found = [
        (not path.stat().st_size, match[1] is not None, path)
        for path in paths
        if (match := pattern.fullmatch(path.name)) and os.path.isfile(path)
    ]
    return [path for *_, path in sorted(found)]


def _count(folder: Path) -> int:
    return sum(bool(_matches(folder, stem, rank)) for stem, rank in _FILES)


def _other_form(paths: list[Path]) -> str | None:
    reasons = (f"{path.name} {why}" for ends, why in _OTHER_FORMS.items() for path in paths if path.name.endswith(ends))
    return next(reasons, None)
