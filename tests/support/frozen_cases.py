"""What the tests of frozen models share. `m` is either convdrop or torch, whose names agree."""

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.torch
from cases import assert_same_bits
from convdrop._freeze import nested

both_libraries = pytest.mark.parametrize("m", [cd, torch], ids=["native", "torch"])


def freeze(m, model):
    return cd.freeze(model) if m is cd else cd.torch.freeze(model)


def eager(m, model, *arguments, **options):
    with m.no_grad():
        return (model if m is cd else cd.torch.enabled()(model))(*arguments, **options)


def noise(m, *shape, seed=0, dtype=np.float32):
    return m.from_numpy(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def network(m, channels=8):
    """For images of three channels and any size. With 64 channels, a weight is large enough to be released."""
    nn = m.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(channels, channels, 3, padding=1), nn.GELU(), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 5)),
    )
    with m.no_grad():
        for seed, each in enumerate([*model.parameters(), model[1].running_mean]):
            each.copy_(noise(m, *each.shape, seed=seed) / 4)
    return model.eval()


def assert_same(found, expected):
    """Of nested results: the same containers and plain values, and tensors of the same kinds and bits."""
    (structure, ours), (expected_structure, theirs) = [
        nested.flattened(each, lambda value: isinstance(value, cd.Tensor | torch.Tensor | np.ndarray))
        for each in (found, expected)
    ]
    assert structure == expected_structure
    assert theirs
    for a, b in zip(ours, theirs, strict=True):
        assert isinstance(a, np.ndarray) == isinstance(b, np.ndarray)
        assert_same_bits(*[each if isinstance(each, np.ndarray) else each.detach().numpy() for each in (a, b)])


def check(m, model, make_arguments):
    """Freezes the model, and compares two calls with eager ones. The second shows what the first has baked in."""
    frozen = freeze(m, model)
    for seed in (1, 2):
        ours, theirs = make_arguments(seed), make_arguments(seed)
        assert_same((frozen(*ours), ours), (eager(m, model, *theirs), theirs))
    assert len(frozen._store) == 1
    return frozen


def step_names(frozen):
    return [each.name for each in frozen._store.latest().summaries()]
