"""Attention that is cut into parts to save memory keeps the bits of the whole."""

import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from convdrop._backend import cache
from convdrop.nn._functional import attention
from torch_cases import assert_identical, leaf, normal


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": normal(37, 50) > -1}, {"attn_mask": normal(1, 50)}]
)
def test_attention_in_blocks_of_rows_has_the_same_bits_and_holds_few_scores(options, monkeypatch):
    query, key, held, weights = normal(4, 37, 8), normal(2, 50, 8, seed=1), [], attention._weights
    with bridge.enabled(strict=True):
        whole = F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **options)
        monkeypatch.setattr(attention, "_MOST_SCORES", 1000)
        monkeypatch.setattr(attention, "_weights", lambda *given: held.append(weights(*given)) or held[-1])
        assert_identical(F.scaled_dot_product_attention(query * 1, key, key, enable_gqa=True, **options), whole)
    assert max(each.numel() for each in held) == 1000
    torch.testing.assert_close(whole, F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **options))


MASK = torch.arange(600 * 50).view(600, 50) % 7 * torch.arange(600).unsqueeze(1) % 3 > 0


@pytest.mark.parametrize("needs", ["qkv", "q", "v", "k"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": MASK}, {"attn_mask": MASK[5] * -2.0}])
def test_attention_that_computes_its_scores_again_has_the_same_gradients(options, needs, monkeypatch):
    shapes = {"q": (2, 3, 600, 8), "k": (2, 3, 50, 8), "v": (1, 3, 50, 5)}
    operands = [normal(*shape, seed=ord(name)).requires_grad_(name in needs) for name, shape in shapes.items()]
    leaves, sizes, scores = [each for each in operands if each.requires_grad], [], attention._scores

    @bridge.enabled(strict=True)
    def derivatives(order):
        loss = F.scaled_dot_product_attention(*operands, **options).tanh().sum()
        found = torch.autograd.grad(loss, leaves, create_graph=order > 1)
        return found if order == 1 else torch.autograd.grad(sum(each.square().sum() for each in found) + loss, leaves)

    expected = derivatives(1), derivatives(2)
    cache.clear()
    monkeypatch.setattr(attention, "_MOST_SCORES", 30_000)
    monkeypatch.setattr(attention, "_MOST_SAVED_SCORES", 30_000)
    monkeypatch.setattr(attention, "_scores", lambda *given: sizes.append((found := scores(*given)).numel()) or found)
    assert_identical(derivatives(1), expected[0])
    assert max(sizes) <= 30_000
    assert_identical(derivatives(2), expected[1])


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": normal(20, 20) > -1}])
def test_attention_by_heads_keeps_two_derivatives_of_operands_that_are_used_elsewhere(options, batch, monkeypatch):
    leaves, sizes, scores = [leaf(*batch, 20, 8, seed=seed) for seed in range(3)], [], attention._scores

    @bridge.enabled(strict=True)
    def derivatives():
        cache.clear()
        q, k, v = (each * 1 for each in leaves)
        before = (q * k * v).sum()
        loss = before + (F.scaled_dot_product_attention(q, k, v, **options).tanh() * q * k * v).sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        most = max(sizes)
        recorded = torch.autograd.grad(loss, leaves, create_graph=True)
        return most, [*first, *torch.autograd.grad(sum(each.square().sum() for each in recorded) + loss, leaves)]

    monkeypatch.setattr(attention, "_scores", lambda *given: sizes.append((found := scores(*given)).numel()) or found)
    expected = derivatives()[1]
    sizes.clear()
    monkeypatch.setattr(attention, "_MOST_SCORES_BY_HEADS", 399)
    most, found = derivatives()
    assert most == 400
    assert_identical(found, expected)
