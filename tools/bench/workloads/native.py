"""Networks in convdrop's own API. PyTorch runs the source of tools/examples with only its imports changed."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from workloads.layers import operand

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name: str, library: Any) -> SimpleNamespace:
    source = re.sub(r"^from convdrop\._demo .*", "", (EXAMPLES / f"{name}.py").read_text(), flags=re.MULTILINE)
    names = {"__name__": name}
    exec(re.sub(r"^(import|from) convdrop\b", rf"\1 {library.__name__}", source, flags=re.MULTILINE), names)
    return SimpleNamespace(**names)


def normal(library: Any, *shape: int, seed: int = 0) -> Any:
    return library.from_numpy(operand(list(shape), "default", "float32", seed))


def with_shared_weights(library: Any, model: Any) -> Any:
    for seed, parameter in enumerate(model.parameters()):
        values = normal(library, *parameter.shape, seed=seed)
        parameter.detach().copy_(values / math.sqrt(values[0].numel()) if values.ndim > 1 else 0.5 + values / 10)
    return model


def checkable_once(library: Any, models: list[Any], step: Callable[[], Any]) -> Callable[[], Any]:
    """The libraries draw different numbers. So the first call, whose gradients are compared, draws none."""
    calls = []

    def call() -> Any:
        if calls:
            return step()
        calls.append(1)
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(library.nn.Dropout, "forward", lambda self, x: x))
            for name in ("rand", "randn"):
                patches.enter_context(mock.patch.object(library, name, lambda *shape, device: normal(library, *shape)))
            step()
        return np.concatenate([each.grad.numpy().ravel() for model in models for each in model.parameters()])

    return call


def cnn_step(library: Any) -> Callable[[], Any]:
    model = with_shared_weights(library, example("fashion_mnist", library).network())
    optimizer = library.optim.AdamW(model.parameters(), lr=1e-4)
    images, labels = normal(library, 64, 1, 28, 28), library.arange(64) % 10

    def step() -> None:
        loss = library.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return checkable_once(library, [model], step)


def small_cnn_step(library: Any, convert: Callable[[Any], Any] = lambda model: model) -> Callable[[], Any]:
    """Its kernels take tens of microseconds, so it shows what starting and ending a parallel loop costs."""
    nn = library.nn
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((1, 8), (8, 16))
    ]
    model = convert(with_shared_weights(library, nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))))
    optimizer = library.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images, labels = normal(library, 32, 1, 28, 28), library.arange(32) % 10

    def step() -> Any:
        logits = model(images)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return logits

    return step


def wgan_step(library: Any) -> Callable[[], Any]:
    trainer, images = example("wgan_gp", library).Trainer("cpu"), normal(library, 32, 1, 28, 28).tanh()
    models = [with_shared_weights(library, model) for model in (trainer.critic, trainer.generator)]
    return checkable_once(library, models, lambda: trainer.step(images))


def resnet_inference(library: Any) -> Callable[[], Any]:
    model = with_shared_weights(library, example("resnet18", library).ResNet18()).eval()
    images = normal(library, 4, 3, 224, 224)
    return library.no_grad()(lambda: model(images))


NETWORKS = {
    "CNN training step, batch 64": cnn_step,
    "WGAN-GP step, batch 32": wgan_step,
    "ResNet-18 inference, batch 4": resnet_inference,
}
