"""The options of a session and of a run, with ONNX Runtime's names."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from convdrop import cuda
from convdrop._backend import backend_for
from convdrop._core.arguments import count

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(Enum):
    """With `ORT_DISABLE_ALL` nothing is frozen. The other levels are alike, and none changes a bit."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Enum):
    """Nodes run one after another in both."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """`intra_op_num_threads` is the threads of each run, or 0 for `convdrop.get_num_threads()`.

    The fields after `graph_optimization_level` have no effect. They are there for programs that set them.
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Only `session.model_external_initializers_file_folder_path` has an effect, on a model given as bytes."""
        self._entries[key] = value


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """With a `seed`, the run draws its own random numbers, whatever other runs do. The other fields have no effect."""

    seed: int | None = None
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def get_available_providers() -> list[str]:
    """The names of the devices that a session can run on."""
    return [CUDA, CPU] if cuda.is_available() else [CPU]


def get_device() -> str:
    """Either "GPU", if there is one to run on, or "CPU"."""
    return "GPU" if cuda.is_available() else "CPU"


def device_of(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> str:
    """That of the first provider that is available. As in ONNX Runtime, the others are passed over with a warning."""
    if isinstance(providers, str) or (options is not None and len(options) != len(providers or ())):
        raise ValueError(
            f"InferenceSession: providers={providers!r} and provider_options={options!r} do not fit. Pass a list "
            f"such as [{CPU!r}], and None or a dict for each of its entries."
        )
    for at, provider in enumerate(providers or ()):
        name, settings = (provider, options[at] if options else {}) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name in get_available_providers():
            index = count("InferenceSession", "device_id", int(settings.get("device_id", 0)))
            return str(backend_for("InferenceSession", f"cuda:{index}").device)
        warnings.warn(
            f"InferenceSession: {name!r} is not among {get_available_providers()}, so the next provider or the CPU is "
            "used. All give the same bits.",
            stacklevel=3,
        )
    return "cpu"
