"""A tiny training run. `python tests/support/training.py FILE` writes its checkpoint after three steps."""

import hashlib
import sys

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn, optim

NOTES = {"step": 3, "name": "ünïcode", 7: (None, True, [0.1, float("inf"), 2**70])}


def start(seed=0, width=4, device="cpu"):
    cd.manual_seed(seed)
    body = [
        nn.utils.parametrizations.weight_norm(nn.Conv2d(1, width, 3)),
        nn.BatchNorm2d(width),
        nn.GELU(),
        nn.MaxPool2d(2),
    ]
    model = nn.Sequential(*body, nn.Dropout(0.2), nn.Flatten(), nn.Linear(width * 9, 3)).to(device)
    adam, sgd = optim.AdamW(model[:2].parameters(), 0.01), optim.SGD(model[2:].parameters(), 0.1, 0.9)
    schedule = optim.lr_scheduler.CosineAnnealingLR(adam, 10)
    return {"model": model, "adam": adam, "sgd": sgd, "schedule": schedule, "generator": cd.default_generator}


def train(run, steps):
    """Returns the model's hash."""
    device = next(run["model"].parameters()).device
    for _ in range(steps):
        run["model"].zero_grad()
        F.cross_entropy(
            run["model"](cd.randn(5, 1, 8, 8, device=device)), cd.randint(3, (5,), device=device)
        ).backward()
        for name in ("adam", "sgd", "schedule"):
            run[name].step()
    return hashlib.sha256(
        b"".join(each.cpu().numpy().tobytes() for each in run["model"].state_dict().values())
    ).hexdigest()


if __name__ == "__main__":
    run = start()
    train(run, 3)
    cd.save({**run, "notes": NOTES}, sys.argv[1])
    print(train(run, 3))
