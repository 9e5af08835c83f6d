"""The text and the flags that nvcc is given."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from convdrop._backend.cuda.conv.micro_kernel import THIN_TILES, TILES, BlockTile
from convdrop._core.layout import MAX_RANK

FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_NUMERIC_FLAG = re.compile(r"fmad|ftz|prec.div|prec.sqrt|fast.math|options-file|-optf", re.IGNORECASE)

# By NumPy's kind and item size.
TYPES = {"f4": "float", "f8": "double", "i8": "int64_t", "u1": "uint8_t", "b1": "uint8_t"}

_PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED = _PACKAGE / "_backend" / "cuda" / "kernels"
KERNELS = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "gpu"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def check_environment() -> None:
    for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        for flag in os.environ.get(name, "").split():
            if _NUMERIC_FLAG.search(flag) and flag not in FLAGS:
                raise RuntimeError(f"{name} holds {flag}, which could change the kernels' bits. Remove it.")


def read(name: str) -> str:
    """A `.cu` file is named by its path under gpu/, and a header by its path under include/."""
    return ((KERNELS if name.endswith(".cu") else _PACKAGE / "include") / name).read_text()


def _expand(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = read(name).replace("#pragma once", "")

    def included(match: re.Match[str]) -> str:
        following = text.count("\n", 0, match.start()) + 2
        return f'{_expand(match[1], seen)}\n#line {following} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(included, text)}'


def all_modules() -> list[str]:
    """Every file of gpu/, as `program` names it."""
    return sorted(path.relative_to(KERNELS).with_suffix("").as_posix() for path in KERNELS.rglob("*.cu"))


def modules_by_element() -> dict[str, list[str]]:
    """The files that have kernels of their own, for each C++ type that they are compiled for."""
    moves = ["ops/elementwise", "ops/indexing"]
    integers = [*moves, "ops/reduce", "common/pairwise", "ops/pool", "ops/sort"]
    convolutions = [f"conv/{kind}{end}" for kind in ("igemm", "depthwise", "direct") for end in ("", "_weight_grad")]
    floats = [*convolutions, "conv/depthwise_2d", "ops/rowwise", "ops/moments", "ops/dropout", *integers]
    return {"float": floats, "double": floats, "int64_t": integers, "uint8_t": moves}


def _listed(tiles: Sequence[BlockTile]) -> str:
    return " ".join(f"X({tile.name}, {', '.join(map(str, tile))})" for tile in tiles)


def program(element: str, *modules: str) -> str:
    """Files of gpu/ for one C++ element type, with the files that they include."""
    itemsize = 4 if element == "float" else 8
    settings = {
        "DTYPE": element,
        "MAX_RANK": MAX_RANK,
        "TILES(X)": _listed(TILES[itemsize]),
        "THIN_TILES(X)": _listed(THIN_TILES[itemsize]),
    }
    seen: set[str] = set()
    lines = [f"#define CONVDROP_{name} {value}" for name, value in settings.items()]
    lines += [_expand(f"{module}.cu", seen) for module in modules]
    # PyCUDA runs the preprocessor on every load if it sees "#include", and only standard headers are left.
    return "\n".join(lines).replace("#include", "# include")
