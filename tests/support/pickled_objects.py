"""Objects that a release pickles, so that every later one can be held to what they did then.

`python tests/support/pickled_objects.py FILE`, under that release, writes them with the hash of each one's outcome.
Commit ecf03a8 wrote tests/fixtures/release_0_1_0/objects.pickle.
"""

import hashlib
import pickle
import sys
from functools import partial
from pathlib import Path

import convdrop as cd
import convdrop.nn.functional as F
import surface
from convdrop import nn, optim
from convdrop.nn.utils.parametrizations import weight_norm


def normal(*shape):
    return cd.randn(*shape, generator=cd.Generator(5))


def images():
    return normal(2, 2, 6, 6)


def models():
    convolutions = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.ConvTranspose2d(4, 2, 2, 2, groups=2)
    norms = nn.BatchNorm2d(2), nn.GroupNorm(1, 2)
    pools = nn.ZeroPad2d(1), nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2)
    activations = nn.PReLU(2), nn.ELU(), nn.GELU(), nn.LeakyReLU(), nn.Softplus(), nn.ReLU(True), nn.LogSoftmax(1)
    normed = (
        weight_norm(nn.Conv2d(2, 3, 3)),
        weight_norm(nn.Linear(4, 2), dim=None),
        weight_norm(nn.Linear(2, 2), dim=1),
    )
    return {
        "convolutions": nn.Sequential(*convolutions),
        "norms in training": nn.Sequential(*norms),
        "norms in eval": nn.Sequential(nn.BatchNorm2d(2), nn.Identity()).eval(),
        "pools": nn.Sequential(*pools, nn.Flatten(), nn.Linear(8, 3)),
        "activations": nn.Sequential(*activations),
        "dropout": nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.2), nn.Conv2d(2, 2, 1)),
        "weight norm": nn.Sequential(*normed),
    }


def train(model, optimizer, schedule):
    for _ in range(3):
        optimizer.zero_grad()
        model(images()).square().mean().backward()
        optimizer.step()
        schedule.step()


def run_of(kind, **options):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2))
    optimizer = kind(model.parameters(), lr=0.1, **options)
    run = model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    train(*run)
    return run


def objects():
    cd.manual_seed(0)
    used, with_gradient, generator = models(), normal(3).requires_grad_(), cd.Generator(11)
    # Whatever a call leaves on a model must load too.
    for model in used.values():
        model(images()).sum().backward()
    with_gradient.exp().sum().backward()
    cd.rand(3, generator=generator)
    return {
        **used,
        "SGD": run_of(optim.SGD, momentum=0.9),
        "AdamW": run_of(optim.AdamW, amsgrad=True),
        "channels last": images().contiguous(memory_format=cd.channels_last),
        "float64": normal(2, 3).double().t(),
        "integers": cd.arange(5),
        "bools": normal(4) > 0,
        "with a gradient": with_gradient,
        "parameter": nn.Parameter(normal(2, 2)),
        "generator": generator,
        "descriptions": [cd.device("cpu"), cd.ones(1).device, cd.float32, cd.channels_last],
        "F.relu": F.relu,
        "partial of F.conv2d": partial(F.conv2d, weight=normal(1, 2, 3, 3), padding=1),
        "Tensor.exp": cd.Tensor.exp,
        "bound method": normal(6).add,
        "bound loss": partial(nn.MSELoss(), cd.zeros(2, 2, 6, 6)),
    }


def values_of(thing):
    if isinstance(thing, cd.Tensor):
        return [thing.detach(), type(thing).__name__, thing.requires_grad, thing.grad]
    if isinstance(thing, cd.Generator):
        return [cd.rand(4, generator=thing)]
    if isinstance(thing, tuple):
        train(*thing)
        return [*thing[0].state_dict().values(), thing[2].get_last_lr()]
    if isinstance(thing, nn.Module):
        result = thing(images())
        result.square().sum().backward()
        return [result.detach(), *thing.state_dict().values(), *[each.grad for each in thing.parameters()]]
    return [thing(images())] if callable(thing) else [(each, type(each).__name__) for each in thing]


def outcome(thing):
    """Uses it, and so may change it."""
    cd.manual_seed(1)
    digest = hashlib.sha256()
    for value in values_of(thing):
        is_tensor = isinstance(value, cd.Tensor)
        digest.update(repr((value.shape, value.dtype.name) if is_tensor else value).encode())
        digest.update(value.detach().numpy().tobytes() if is_tensor else b"")
    return digest.hexdigest()[:16]


def can_be_pickled(value):
    try:
        return bool(pickle.dumps(value))
    except (pickle.PicklingError, AttributeError):
        return False


if __name__ == "__main__":
    pickles = {name: pickle.dumps(thing) for name, thing in objects().items()}
    with_outcomes = {name: (each, outcome(pickle.loads(each))) for name, each in pickles.items()}
    public = {name: value for name, value in surface.everything() if callable(value) and can_be_pickled(value)}
    Path(sys.argv[1]).write_bytes(pickle.dumps({"objects": with_outcomes, "public": pickle.dumps(public)}))
