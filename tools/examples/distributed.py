"""Trains a converted PyTorch model with DistributedDataParallel. Each rank draws the masks of the whole batch.

Run it with `torchrun --standalone --nproc-per-node 2`, or with `python` for one process.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as distributed
from torch import nn

import convdrop.torch
from convdrop._demo import idx

BATCH = 32


def network() -> nn.Module:
    # Batch normalisation would see only its own rank's samples.
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.GELU(), nn.Dropout2d(0.1)
        )

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10))


def train(steps: int, rank: int = 0, ranks: int = 1) -> nn.Module:
    if BATCH % ranks:
        raise SystemExit(f"{ranks} ranks cannot share a batch of {BATCH} evenly.")
    split = idx.read_split(idx.SHIPPED, "train")
    images, labels = torch.tensor(split.images).unsqueeze(1), torch.tensor(split.labels).long()

    # One seed for all ranks: they pick the same batch, and sample_offset sets their masks apart.
    torch.manual_seed(0)
    model = convdrop.torch.convert(network(), strict=True)
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    first, share = rank * BATCH // ranks, BATCH // ranks
    for step in range(1, steps + 1):
        chosen = torch.randint(len(labels), (BATCH,))[first : first + share]
        with convdrop.torch.enabled(sample_offset=first):
            loss = nn.functional.cross_entropy(parallel(images[chosen].float() / 255), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", metavar="FILE", help="write the trained state_dict here")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        distributed.init_process_group("gloo")
    state = train(options.steps, rank, ranks).state_dict()
    if ranks > 1:
        distributed.destroy_process_group()
    if rank == 0:
        print(f"sha256={hashlib.sha256(b''.join(each.numpy().tobytes() for each in state.values())).hexdigest()}")
        if options.save:
            torch.save(state, options.save)
