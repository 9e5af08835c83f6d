"""PyTorch's networks as they are, converted and compiled, with their backward passes."""

import hashlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import convdrop.torch
from engines.measures import Call, peak_mb, settled_mb
from engines.models import Eager
from workloads import models

CLASSIFIER_BATCH = 4
MEMORY_STEPS = 3


class _PassingOn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class Plain(Eager):
    # The calls before the first that is checked and timed.
    warm_up = 1

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        convdrop.set_num_threads(threads)

    def scope(self) -> Any:
        return _PassingOn()

    def model(self, name: str, batch: int | None = None) -> Call:
        return self._warmed(super().model(name, batch))

    def _warmed(self, call: Call) -> Call:
        for _ in range(self.warm_up):
            call()
        return call

    def _step(self, name: str, batch: int | None, has_dropout: bool = True) -> tuple[Any, Call]:
        is_classifier = models.NETWORKS[name].shape == models.IMAGE
        module, x = self.build(name, batch or (CLASSIFIER_BATCH if is_classifier else None))
        for each in module.train().modules():
            if isinstance(each, torch.nn.Dropout) and not has_dropout:
                each.p = 0
        run = self.prepared(module)

        @torch.enable_grad()
        def step() -> torch.Tensor:
            module.zero_grad()
            y = run(x)
            y.square().mean().backward()
            return y.detach()

        return module, step

    def training(self, name: str) -> Call:
        self.module, self.step = self._step(name, None)
        return self._warmed(self.step)

    def digest(self) -> str:
        """Of the gradients of the network that `training` made last."""
        torch.manual_seed(0)
        self.step()
        gradients = [each.grad.numpy().tobytes() for each in self.module.parameters() if each.grad is not None]
        return hashlib.sha256(b"".join(gradients)).hexdigest()

    def without_dropout(self, name: str) -> Any:
        """The two libraries draw other masks."""
        return self._step(name, None, has_dropout=False)[1]().numpy()

    def step_memory(self, name: str, batch: int) -> float:
        """Beyond the imports, the weights and the input."""
        _, step = self._step(name, batch)
        start = settled_mb()
        return peak_mb(lambda: [step() is None for _ in range(MEMORY_STEPS)]) - start

    def small_call(self, name: str, needs_gradient: bool, count: int) -> Call:
        x, vectors = models.example((1, 96, 14, 14)), [torch.ones(96) for _ in range(4)]
        for each in (x, *vectors[2:]):
            each.requires_grad_(needs_gradient)
        call = {"ReLU6": partial(F.relu6, x), "batch norm": partial(F.batch_norm, x, *vectors)}[name]

        @torch.set_grad_enabled(needs_gradient)
        def calls() -> torch.Tensor:
            with self.scope():
                for _ in range(count - 1):
                    call()
                return call()

        return calls


class Converted(Plain):
    # A call is known from its fourth time on, and its gradient from the sixth.
    warm_up = 5

    def prepared(self, module: Any) -> Any:
        return convdrop.torch.convert(module)

    def scope(self) -> Any:
        return convdrop.torch.enabled()


class Compiled(Plain):
    def prepared(self, module: Any) -> Any:
        # The networks share a wrapper, whose code would reach the limit on recompilations.
        torch.compiler.reset()
        return torch.compile(module, backend="convdrop", dynamic=False)
