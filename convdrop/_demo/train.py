"""Trains a small convolutional network. Its arithmetic is convdrop's or plain IEEE, so it repeats anywhere."""

import hashlib
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._demo.idx import CLASSES, Split

BATCH = 50
LEARNING_RATE = 0.006
WEIGHT_SHAPES = [(16, 1, 5, 5), (32, 16, 3, 3), (CLASSES, 32, 7, 7)]


class Network:
    def __init__(self, generator: cd.Generator, device: str) -> None:
        self.generator, self.device = generator, device
        self.weights = [
            cd.randn(shape, generator=generator, device=device) / math.sqrt(math.prod(shape[1:]))
            for shape in WEIGHT_SHAPES
        ]
        self.biases = [cd.zeros(shape[0], device=device) for shape in WEIGHT_SHAPES]
        self.parameters = [parameter.requires_grad_() for parameter in self.weights + self.biases]

    def scores(self, images: NDArray[np.uint8], training: bool) -> cd.Tensor:
        x = cd.tensor(images, dtype=cd.float32, device=self.device).unsqueeze(1) / 128 - 0.5
        x = F.relu(F.conv2d(x, self.weights[0], self.biases[0], stride=2, padding=2))
        x = F.relu(F.conv2d(x, self.weights[1], self.biases[1], stride=2, padding=1))
        x = F.dropout(x, 0.25, training, generator=self.generator)
        return F.conv2d(x, self.weights[2], self.biases[2]).flatten(1)

    def accuracy(self, split: Split) -> float:
        with cd.no_grad():
            parts = np.array_split(split.images, math.ceil(len(split.images) / 500))
            guesses = np.concatenate([self.scores(part, training=False).cpu().numpy().argmax(1) for part in parts])
        return int((guesses == split.labels).sum()) / len(guesses)

    def sha256(self) -> str:
        values = (parameter.detach().cpu().numpy().astype("<f4").tobytes() for parameter in self.parameters)
        return hashlib.sha256(b"".join(values)).hexdigest()


class Adam:
    def __init__(self, parameters: list[cd.Tensor]) -> None:
        self.state = [(parameter, cd.zeros_like(parameter), cd.zeros_like(parameter)) for parameter in parameters]
        self.mean_decay = self.square_decay = 1.0

    @cd.no_grad()
    def step(self, gradients: tuple[cd.Tensor, ...], rate: float) -> None:
        # Running products, since `**` would call libm.
        self.mean_decay *= 0.9
        self.square_decay *= 0.99
        rate *= math.sqrt(1 - self.square_decay) / (1 - self.mean_decay)
        for (parameter, mean, square), gradient in zip(self.state, gradients, strict=True):
            mean.mul_(0.9).add_(gradient, alpha=0.1)
            square.mul_(0.99).add_(gradient * gradient, alpha=0.01)
            parameter.sub_(mean / (square.sqrt() + 1e-8), alpha=rate)


def squared_hinge(scores: cd.Tensor, labels: NDArray[np.uint8]) -> cd.Tensor:
    signs = cd.tensor(np.where(labels[:, None] == np.arange(CLASSES), 1, -1), dtype=cd.float32, device=scores.device)
    return (F.relu(1 - signs * scores) ** 2).mean()


def batches(count: int, generator: cd.Generator) -> Iterator[NDArray[np.intp]]:
    while True:
        order = np.argsort(cd.rand(count, generator=generator, dtype=cd.float64).numpy(), kind="stable")
        yield from (order[start : start + BATCH] for start in range(0, count, BATCH))


def train(split: Split, steps: int, seed: int, device: str) -> Network:
    generator = cd.Generator(seed)
    network = Network(generator, device)
    optimizer = Adam(network.parameters)
    with tqdm(islice(batches(len(split.labels), generator), steps), "training", steps, unit="step") as progress:
        for step, chosen in enumerate(progress):
            loss = squared_hinge(network.scores(split.images[chosen], training=True), split.labels[chosen])
            optimizer.step(cd.autograd.grad(loss, network.parameters), LEARNING_RATE * (1 - step / steps))
            progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    return network
