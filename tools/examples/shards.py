"""Trains a PyTorch CNN on Fashion-MNIST, to one hash on any number of processes.

Run it with `python`, or with `torchrun --standalone --nproc-per-node 3`. Stopped at any time, it resumes from its
checkpoint, on as many processes as you like.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn

import convdrop.torch
from convdrop._demo import idx

SHARDS, SAMPLES_IN_A_SHARD = 6, 8


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10))


def read(folder: Path, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    split = idx.read_split(folder, name)
    return torch.tensor(split.images).unsqueeze(1), torch.tensor(split.labels).long()


def save(state: dict[str, object], path: Path) -> None:
    draft = path.with_name(f"{path.name}.partial")
    torch.save(state, draft)
    draft.replace(path)


def main(options: argparse.Namespace, is_first_rank: bool) -> None:
    (images, labels), (test_images, test_labels) = (read(options.data, name) for name in ("train", "t10k"))
    torch.manual_seed(0)
    model, done = network(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    if options.checkpoint and options.checkpoint.exists():
        state = torch.load(options.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["generator"])
        done = state["done"]

    shards = convdrop.torch.Shards(model, SHARDS)
    for step in range(done + 1, options.steps + 1):
        batch = torch.randint(len(labels), (SHARDS, SAMPLES_IN_A_SHARD))
        optimizer.zero_grad()
        for index in shards:
            x = images[batch[index]].float() / 255
            loss = nn.functional.cross_entropy(model(x + 0.05 * torch.randn_like(x)), labels[batch[index]])
            loss.backward()
            mean_loss = shards.mean(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if is_first_rank and step % options.every == 0:
            if options.checkpoint:
                parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save({**parts, "generator": torch.get_rng_state(), "done": step}, options.checkpoint)
            print(f"step {step}: loss {mean_loss.item():.4f}", flush=True)

    if is_first_rank:
        with torch.no_grad():
            guesses = torch.cat([model.eval()(part.float() / 255).argmax(1) for part in test_images.split(250)])
        values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        accuracy = (guesses == test_labels).sum().item() / len(test_labels)
        print(f"accuracy={accuracy:.4f} sha256={hashlib.sha256(values).hexdigest()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=idx.SHIPPED, help="the four IDX files (default: a small slice)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=50, help="steps between lines and checkpoints")
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists; every rank must see it")
    arguments = parser.parse_args()
    convdrop.torch.enable()
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("gloo")
    try:
        main(arguments, os.environ.get("RANK", "0") == "0")
    except idx.DataError as error:
        parser.exit(1, f"{error}\n")
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
