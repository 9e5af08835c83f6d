"""Routed calls under PyTorch's own dispatch modes: selective checkpointing and the counting of operations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import convdrop.torch as bridge
from torch_cases import assert_identical, converted_copy, leaf, normal, small_network

POLICIES = {
    "all but convolutions": lambda name: "convolution" not in name,
    "convolutions": lambda name: "convolution" in name,
    "everything": lambda name: True,
    "nothing": lambda name: False,
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing_keeps_the_bits(policy, strict):
    def decide(context, operation, *arguments, **options):
        return CheckpointPolicy.MUST_SAVE if POLICIES[policy](str(operation)) else CheckpointPolicy.PREFER_RECOMPUTE

    def gradients(run):
        model, x = small_network(p=0.3), leaf(4, 3, 8, 8, dtype=torch.float32)
        model[1] = nn.GroupNorm(2, 8)

        def function(x):
            y = F.silu(model(x * torch.randint(1, 3, x.shape)), inplace=True)
            return F.dropout(y + y, 0.2).exp()

        loss = bridge.enabled(strict=strict)(lambda: run(function, x).sum())()
        return torch.autograd.grad(loss, [x, *model.parameters()])

    contexts = partial(create_selective_checkpoint_contexts, decide)
    found = gradients(partial(checkpoint, use_reentrant=False, context_fn=contexts))
    assert_identical(found, gradients(lambda function, x: function(x)))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.up = small_network(), nn.ConvTranspose1d(2, 4, 3, groups=2)

    def forward(self, x):
        y = self.up(self.body(x)[None])
        return torch.baddbmm(y[..., :4], y, y.mT) @ y, torch.addmm(y[0, 0, :4], y[0], y[0].t())


@pytest.mark.parametrize("backward", [False, True])
def test_the_flop_counter_counts_what_it_counts_in_pytorch(backward):
    def counted(model):
        with FlopCounterMode(display=False) as counter:
            results = model(normal(2, 3, 8, 8, dtype=torch.float32))
            if backward:
                sum(each.sum() for each in results).backward()
        return {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}

    expected = counted(Products())
    assert expected["Products.body.0"] > 0
    assert counted(converted_copy(Products(), strict=True)) == expected
