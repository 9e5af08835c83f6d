"""Trains a small CNN on Fashion-MNIST. Stopped at any time, it resumes from its checkpoint to the same hash."""

import argparse
import hashlib
from pathlib import Path

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn, optim
from convdrop._demo import idx

BATCH = 64


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = [nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)]
    return nn.Sequential(block(1, 32), block(32, 64), *head)


def read(folder: Path, name: str, device: str) -> tuple[cd.Tensor, cd.Tensor]:
    split = idx.read_split(folder, name)
    return cd.tensor(split.images, device=device).unsqueeze(1), cd.tensor(split.labels, device=device).long()


@cd.no_grad()
def accuracy(model: nn.Module, images: cd.Tensor, labels: cd.Tensor) -> float:
    model.eval()
    guesses = cd.cat([model(part / 255).argmax(1) for part in images.split(250)])
    return (guesses == labels).sum().item() / len(labels)


def plot(history: list[tuple[float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, values, title in zip(
        figure.subplots(1, 2), zip(*history, strict=True), ("training loss", "test accuracy"), strict=True
    ):
        axes.plot(range(1, len(values) + 1), values, marker="o")
        axes.set(xlabel="epoch", title=title)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=100)


def main(options: argparse.Namespace) -> None:
    (images, labels), test = (read(options.data, name, options.device) for name in ("train", "t10k"))
    cd.manual_seed(0)
    model = network().to(options.device)
    optimizer = optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * -(-len(images) // BATCH))
    run = {"model": model, "optimizer": optimizer, "schedule": schedule, "generator": cd.default_generator}
    history = (
        cd.restore(options.checkpoint, **run)["history"] if options.checkpoint and options.checkpoint.exists() else []
    )

    while len(history) < options.epochs:
        model.train()
        total = cd.zeros((), device=options.device)
        for chosen in cd.randperm(len(images), device=options.device).split(BATCH):
            loss = F.cross_entropy(model(images[chosen] / 255), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach() * len(chosen)
        history.append((total.item() / len(images), accuracy(model, *test)))
        if options.checkpoint:
            cd.save({**run, "history": history}, options.checkpoint)
        print(f"epoch {len(history)}: loss {history[-1][0]:.4f}, accuracy {history[-1][1]:.4f}", flush=True)

    if options.plot:
        plot(history, options.plot)
    values = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    print(f"accuracy={history[-1][1]:.4f} sha256={hashlib.sha256(values).hexdigest()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=idx.SHIPPED, help="the four IDX files (default: a small slice)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="written after each epoch, and resumed from if it exists")
    parser.add_argument("--plot", type=Path, help="draw the curves (needs matplotlib)")
    parser.add_argument("--device", default="cpu")
    try:
        main(parser.parse_args())
    except (idx.DataError, cd.CheckpointError) as error:
        parser.exit(1, f"{error}\n")
