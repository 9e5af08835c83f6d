"""Masked padding keeps the bits of attention as far as the manual says, and no further."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as TF

import convdrop.torch as bridge
from torch_cases import normal

MANUAL = Path(__file__).parents[2] / "docs/numerics.md"
# The real keys and queries. The keys are more than a chunk of a long product, so that its order shows.
REAL, FEW = 600, 8


def stated_limit(side, what):
    (limit,) = re.findall(rf"^\| {side} \| {what} \| ([\d,]+) ", MANUAL.read_text(), re.MULTILINE)
    return int(limit.replace(",", ""))


def results(side, keys=REAL, queries=FEW):
    """The output and the gradients, at the real positions of operands that are padded to these lengths."""

    def real(length, count):
        return slice(length - count, None) if side == "Left" else slice(count)

    def padded(length, count, seed, filler):
        whole = torch.full((1, length, 4), filler)
        whole[:, real(length, count)] = normal(1, count, 4, seed=seed, dtype=torch.float32)
        return whole

    sizes = (queries, FEW), (keys, REAL), (keys, REAL)
    operands = [padded(*size, seed, 0.5).requires_grad_() for seed, size in enumerate(sizes)]
    mask = torch.zeros(1, 1, keys, dtype=torch.bool)
    mask[..., real(keys, REAL)] = True
    with bridge.enabled():
        y = TF.scaled_dot_product_attention(*operands, mask)
        found = y, *torch.autograd.grad(y, operands, padded(*sizes[0], 3, 0.0))
    return [each.detach()[:, real(*size)] for each, size in zip(found, (sizes[0], *sizes), strict=True)]


def agree(found, expected):
    return [torch.equal(*pair) for pair in zip(found, expected, strict=True)]


@pytest.mark.parametrize("side", ["Left", "Right"])
def test_padded_keys_change_no_bit_up_to_the_stated_length(side):
    limit, expected = stated_limit(side, "keys"), results(side)
    for keys in (REAL + 1, REAL + 37, limit - 45, limit):
        assert all(agree(results(side, keys), expected)), keys
    assert not agree(results(side, limit + REAL // 2), expected)[0]


def test_padded_queries_change_no_bit_up_to_the_stated_length():
    limit, expected = stated_limit("Left", "queries"), results("Left")
    for queries in (FEW + 37, limit):
        assert all(agree(results("Left", queries=queries), expected)), queries
    assert agree(results("Left", queries=limit + FEW // 2), expected) == [True, True, False, False]
    assert all(agree(results("Right", queries=9 * limit + 1), results("Right")))
