"""A ResNet-18 training step under `Shards` against DistributedDataParallel, and with `record` against without."""

import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from typing import Any

from engines.measures import seconds
from report import check, heading, row
from run import Run

RANKS, SAMPLES_IN_A_SHARD = 2, 2


def medians(steps: list[Callable[[], Any]], rounds: int) -> list[float]:
    """They take turns, after one that is not timed."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, taken in zip(steps, times, strict=True):
            taken.append(seconds(step))
    return [median(each[1:]) for each in times]


def training(threads: int, converted: bool, samples: int) -> tuple[Any, Any, Callable[[Any, slice], Any]]:
    """A model, its optimiser, and the loss of some samples."""
    import torch

    import convdrop.torch
    from workloads.classifiers import resnet18

    torch.set_num_threads(threads)
    convdrop.set_num_threads(threads)
    torch.manual_seed(0)
    model, images, labels = resnet18(), torch.randn(samples, 3, 224, 224), torch.randint(1000, (samples,))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    model = convdrop.torch.convert(model) if converted else model
    return model, optimizer, lambda module, part: torch.nn.functional.cross_entropy(module(images[part]), labels[part])


def time_rank(rank: int, store: str, count: int, rounds: int) -> list[float]:
    import torch

    import convdrop.torch

    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    (model, optimizer, loss), (twin, twins_optimizer, _) = (training(1, True, count * SAMPLES_IN_A_SHARD) for _ in "ab")
    parts = [slice(index * SAMPLES_IN_A_SHARD, (index + 1) * SAMPLES_IN_A_SHARD) for index in range(count)]
    shards, parallel = convdrop.torch.Shards(model, count), torch.nn.parallel.DistributedDataParallel(twin)
    own = parts[rank * count // RANKS : (rank + 1) * count // RANKS]

    def sharded() -> None:
        optimizer.zero_grad()
        for index in shards:
            loss(model, parts[index]).backward()
        optimizer.step()

    def with_ddp() -> None:
        twins_optimizer.zero_grad()
        for part in own:
            with nullcontext() if part is own[-1] else parallel.no_sync():
                (loss(parallel, part) / len(own)).backward()
        twins_optimizer.step()

    sharded()
    with_ddp()
    check("Shards", model.conv1.weight.grad.numpy(), twin.conv1.weight.grad.numpy())
    times = medians([sharded, with_ddp], rounds)
    torch.distributed.destroy_process_group()
    return times


def time_recording(threads: int, converted: bool, batch: int, rounds: int) -> list[float]:
    import convdrop.torch

    model, optimizer, loss = training(threads, converted, batch)

    def step() -> None:
        optimizer.zero_grad()
        loss(model, slice(None)).backward()
        optimizer.step()

    def recorded() -> None:
        with convdrop.torch.record(f"{folder}/record"):
            step()

    with tempfile.TemporaryDirectory() as folder:
        return medians([recorded, step], rounds)


def in_processes(function: Callable[..., list[float]], calls: list[tuple[Any, ...]]) -> list[str]:
    with multiprocessing.get_context("spawn").Pool(len(calls)) as pool:
        ours, theirs = pool.starmap(function, calls, 1)[0]
    return [f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{ours / theirs:.2f}x"]


def shards(run: Run) -> None:
    columns = [f"Shards of {SAMPLES_IN_A_SHARD} images", "Shards, ms", "DistributedDataParallel, ms", "Time against it"]
    heading(f"A converted ResNet-18's training step, on {RANKS} ranks of one thread", columns)
    for count in (2, 12):
        with tempfile.TemporaryDirectory() as folder:
            calls = [(rank, f"{folder}/store", count, run.rounds) for rank in range(RANKS)]
            row([str(count), *in_processes(time_rank, calls)])


def record(run: Run) -> None:
    heading("ResNet-18's training step at batch 8", ["Model", "Recorded, ms", "Not recorded, ms", "Time against that"])
    for converted in (True, False):
        times = in_processes(time_recording, [(run.threads, converted, 8, run.rounds)])
        row(["Converted" if converted else "As it is", *times])
