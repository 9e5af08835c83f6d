"""Half precision and autocast: each operation widens to float32, computes as ever, and rounds once."""

import copy

import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from routed_calls import as_tuple
from torch_cases import assert_identical, normal, small_network

CALLS = {
    "convolution": lambda x, y: F.conv2d(x, y),
    "product": lambda x, y: x @ y.mT,
    "softmax": lambda x, y: x.softmax(1),
    "layer norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y),
    "a number": lambda x, y: x * 0.1,
    "from a number": lambda x, y: 0.1 - x,
    "in place": lambda x, y: x.clone().add_(y, alpha=0.3),
    "broadcast": lambda x, y: x + y[:1, :, :1],
    "mean": lambda x, y: x.mean((0, 2)),
    "pooling": lambda x, y: F.max_pool2d(x, 2, return_indices=True),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_those_of_float32_rounded(name, dtype):
    def outcome(kind):
        x, y = (normal(2, 3, 5, 7, seed=seed).to(dtype).to(kind).requires_grad_() for seed in range(2))
        result = as_tuple(CALLS[name](x, y))[0]
        assert result.dtype == kind
        return [each.to(dtype).float() for each in (result, *torch.autograd.grad(result, x, result.to(dtype).to(kind)))]

    with bridge.enabled(strict=True):
        assert_identical(outcome(dtype), outcome(torch.float32))


def test_running_statistics_in_half_precision_are_updated():
    layer, x = torch.nn.BatchNorm1d(3), normal(8, 3).bfloat16()
    narrow = copy.deepcopy(layer).bfloat16()
    with bridge.enabled(strict=True):
        assert (layer(x).dtype, narrow(x).dtype) == (torch.bfloat16, torch.bfloat16)
    assert_identical(narrow.running_mean.float(), layer.running_mean.bfloat16().float())


def test_autocast_gives_pytorchs_dtypes_and_nearly_its_values():
    def step(model):
        with torch.autocast("cpu"):
            logits = model(x)
            loss = F.cross_entropy(logits, torch.arange(4))
        return logits, loss, *torch.autograd.grad(loss, model[-1].weight)

    model, x = small_network(), normal(4, 3, 8, 8, dtype=torch.float32)
    expected = step(copy.deepcopy(model))
    with bridge.enabled(strict=True):
        found = step(model)
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32, torch.float32]
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.01)
