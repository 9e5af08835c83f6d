"""Where the networks' ONNX files and Inductor's cache are kept between runs."""

import hashlib
import os
import re
from importlib.metadata import version
from pathlib import Path

DEFINITIONS = Path(__file__).parents[1] / "workloads/models.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "convdrop", "bench")


def exported(name: str, batch: int | None, dynamo: bool = False) -> Path:
    """Where the ONNX file is kept, with its input beside it. Other definitions or libraries give another name."""
    versions = [version(each) for each in ("torch", "transformers", "diffusers", "monai")]
    digest = hashlib.sha256(DEFINITIONS.read_bytes() + str(versions).encode()).hexdigest()
    return (
        CACHE
        / ("dynamo" if dynamo else "onnx")
        / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{batch or 'default'}-{digest[:12]}.onnx"
    )
