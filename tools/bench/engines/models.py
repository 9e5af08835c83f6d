"""PyTorch's and `freeze`'s ways to run a network of workloads/models.py. `model` returns the call to time."""

import random
import warnings
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import Any

import numpy as np

from engines.exports import exported
from engines.measures import Call, peak_mb, seconds, settled_mb


class Engine:
    package: str

    def version(self) -> str:
        return version(self.package)

    def model(self, name: str, batch: int | None = None) -> Call:
        raise NotImplementedError

    def import_for(self, name: str) -> None:
        """Whatever building the network imports."""

    def memory_use(self, name: str, batch: int | None, counts: list[int]) -> list[float]:
        """The peak up to the end of the second call, and then that over each count of further calls."""
        self.import_for(name)
        start, calls = settled_mb(), []

        def load() -> None:
            calls.append(self.model(name, batch))
            settled_mb()
            calls[0](), calls[0]()

        peaks = [peak_mb(load)]
        settled_mb()
        peaks += [peak_mb(lambda count=count: [calls[0]() is None for _ in range(count)]) for count in counts]
        return [peak - start for peak in peaks]


class Eager(Engine):
    package = "torch"

    def __init__(self, threads: int) -> None:
        import torch

        from workloads import models

        self.torch, self.models = torch, models
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)

    def prepared(self, module: Any) -> Any:
        return module

    def build(self, name: str, batch: int | None = None) -> tuple[Any, Any]:
        module, x = self.models.build(name)
        return module, x if batch is None else self.models.example((batch, *x.shape[1:]))

    def model(self, name: str, batch: int | None = None) -> Call:
        module, x = self.build(name, batch)
        run = self.prepared(module)
        return lambda: run(x)

    def import_for(self, name: str) -> None:
        with self.torch.device("meta"):
            self.models.NETWORKS[name].make()

    def first_call(self, name: str) -> tuple[float, np.ndarray]:
        (module, x), results = self.build(name), []
        return seconds(lambda: results.append(self.prepared(module)(x))), results[0].numpy()

    def weights_mb(self, name: str) -> float:
        return sum(each.nbytes for each in self.build(name)[0].state_dict().values()) / 1e6

    def export(self, name: str, batch: int | None = None, dynamo: bool = False) -> None:
        """The input is written last, and so shows that the file is whole."""
        path = exported(name, batch, dynamo)
        path.parent.mkdir(parents=True, exist_ok=True)
        module, x = self.build(name, batch)
        with warnings.catch_warnings(action="ignore"):
            self.torch.onnx.export(module.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
        np.save(path.with_suffix(".npy"), x.numpy())


class Inductor(Eager):
    """It needs TORCHINDUCTOR_FREEZING=1."""

    def prepared(self, module: Any) -> Any:
        # The networks share a wrapper, whose code would reach the limit on recompilations.
        self.torch.compiler.reset()
        return self.torch.compile(module, dynamic=False)


class Frozen(Eager):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        import convdrop.torch

        self.convdrop = convdrop
        convdrop.set_num_threads(threads)

    def version(self) -> str:
        return f"{self.convdrop.__version__} ({self.convdrop._backend.get_isa()})"

    def prepared(self, module: Any) -> Any:
        return self.convdrop.torch.freeze(module)

    def first_calls(self, name: str) -> tuple[float, np.ndarray, dict[tuple[int, ...], tuple[float, float]]]:
        """The very first call's seconds and result, and at some new shapes the seconds of the first and a later one."""
        (module, x), frozen, later = self.build(name), [], {}
        first = seconds(lambda: (frozen.append(self.prepared(module)), frozen[0](x)))
        for shape in ((1, 3, 256, 192), (1, 3, 199, 251), (4, 3, 224, 224)):
            call = partial(frozen[0], self.models.example(shape))
            later[shape] = seconds(call), median([seconds(call) for _ in range(5)])
        return first, frozen[0](x).numpy(), later

    def memory_over_shapes(self, name: str, count: int) -> list[float]:
        """The peak over each quarter of the shapes."""
        self.import_for(name)
        start, frozen = settled_mb(), self.prepared(self.build(name)[0])
        settled_mb()
        sizes = [(height, width) for height in range(96, 225, 8) for width in range(96, 225, 8)]
        shapes = [(1, 3, *size) for size in random.Random(0).sample(sizes, count)]

        def call_each(some: list[tuple[int, ...]]) -> None:
            for shape in some:
                frozen(self.models.example(shape))

        return [peak_mb(partial(call_each, shapes[at::4])) - start for at in range(4)]
