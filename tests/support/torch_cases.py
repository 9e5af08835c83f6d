"""What the tests of convdrop.torch share."""

import copy

import torch

import convdrop.torch as bridge
from cases import assert_same_bits


def normal(*shape, seed=0, dtype=torch.float64):
    """PyTorch's own numbers, in a routed scope too."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def leaf(*shape, seed=0, dtype=torch.float64):
    return normal(*shape, seed=seed, dtype=dtype).requires_grad_()


def converted_copy(model, **options):
    return bridge.convert(copy.deepcopy(model), **options)


def assert_identical(found, expected):
    """Of two tensors, or two sequences of them."""
    pairs = [(found, expected)] if isinstance(found, torch.Tensor) else list(zip(found, expected, strict=True))
    assert pairs
    for a, b in pairs:
        assert_same_bits(a.detach().numpy(), b.detach().numpy())


def uncovered(model, example):
    return [each.operation for each in bridge.coverage(model, example)]


def small_network(dtype=torch.float32, p=0.0):
    """For inputs of (N, 3, 8, 8)."""
    torch.manual_seed(0)
    nn = torch.nn
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(p)
    return nn.Sequential(*features, nn.Conv2d(8, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(16, 5)).to(dtype)


def is_routed():
    with torch.enable_grad():
        return "Convdrop" in type(torch.ones(2, requires_grad=True).exp().grad_fn).__name__
