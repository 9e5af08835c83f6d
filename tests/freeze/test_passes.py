"""The passes keep every bit of random graphs, and each does its job. `--rounds 80` runs 20,000 graphs."""

from functools import reduce

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.torch
from cases import assert_same_bits, pick
from convdrop._native import runtime
from convdrop._program.passes import PASSES
from convdrop.nn import functional as F
from convdrop.nn.utils.parametrizations import weight_norm
from graphs import input_shape, random_function

PARTS = 5


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def outcome(model, m, arrays):
    """The results, and the inputs as the call left them."""
    inputs = [m.from_numpy(each.copy(order="K")) for each in arrays]
    with m.no_grad():
        return [each.numpy() for each in (*model(*inputs), *inputs)]


def sharing(arrays):
    return [np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at]]


def check_graph(seed):
    rng, m = np.random.default_rng([seed, 2]), torch if seed % 3 == 0 else cd
    function, dtype = random_function(seed, m), pick(rng, [np.float32] * 5 + [np.float64])
    eager = function if m is cd else cd.torch.convert(_Function(function).eval())
    frozen = cd.freeze(function) if m is cd else cd.torch.freeze(function)
    for without in ((), (PASSES[seed % len(PASSES)],)):
        frozen._without, shape = frozenset(without), input_shape(seed, pick(rng, [1, 1, 2, 3]))
        arrays = [rng.standard_normal(shape).astype(dtype) for _ in range(2)]
        if rng.random() < 0.25:
            arrays[0] = np.moveaxis(np.moveaxis(arrays[0], 1, -1).copy(), -1, 1)
        runtime.set_isa(runtime.available_isas()[0])
        cd.set_num_threads(1)
        expected = outcome(eager, m, arrays)
        runtime.set_isa(pick(rng, runtime.available_isas()))
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        # It is prepared on other values, so that one that was baked in would show.
        outcome(frozen, m, [np.ones_like(each) for each in arrays])
        found = outcome(frozen, m, arrays)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_bits(ours, theirs, f"seed {seed}, without {without}")
        assert sharing(found) == sharing(expected), f"seed {seed}, without {without}"


@pytest.mark.parametrize("part", range(PARTS))
def test_a_frozen_graph_has_the_bits_of_eager_calls(part, seeds):
    for seed in seeds(250)[part::PARTS]:
        check_graph(seed)


def graph_of(function, shape, without=()):
    frozen = cd.freeze(function)
    frozen._without = frozenset(without)
    frozen(cd.randn(shape))
    x = cd.randn(shape)
    assert_same_bits(frozen(x), function(x))
    return frozen._store.latest().graph


def names_in(graph):
    return [node.arguments[0] if node.primitive.name == "elementwise" else node.primitive.name for node in graph.nodes]


@pytest.fixture(scope="module")
def network():
    """Something for each pass to do."""
    first, second, third = cd.randn(16, 8, 3, 3), cd.randn(16, 16, 3, 3), cd.randn(8, 32, 1, 1)
    mean, variance = cd.randn(16), cd.rand(16) + 1

    def forward(x):
        x.exp()
        shortcut = x.clone()
        x = F.batch_norm(F.conv2d(F.pad(x, [1, 1, 1, 1]), first), mean, variance).relu_()
        y = F.conv2d(x, second, padding=1)
        y += x
        y = F.max_pool2d(cd.cat([x, y], 1), 3, 1, 1)
        return F.conv2d((y * 2).tanh(), third) + shortcut

    return forward


def test_a_network_becomes_its_convolutions_and_what_they_cannot_apply(network):
    graph = graph_of(network, (1, 8, 12, 12))
    # The second convolution reads one half of the concatenation and writes the other, so the first is copied in.
    assert names_in(graph) == ["conv_packed", "conv_packed", "copy", "pool", "chain", "conv_packed"]


def summary(graph):
    slots = {view.slot for node in graph.nodes for view in node.writes}
    return names_in(graph), [node.writes[0].strides for node in graph.nodes], len(slots)


# Strips need larger layers, which tests/conv/test_strips.py has.
@pytest.mark.parametrize("name", [name for name in PASSES if name != "run in strips"])
def test_each_pass_changes_the_graph_and_no_bit(name, network):
    assert summary(graph_of(network, (1, 8, 12, 12), [name])) != summary(graph_of(network, (1, 8, 12, 12)))


def test_the_parts_of_a_concatenation_are_written_in_their_places():
    left, right = cd.randn(8, 8, 3, 3), cd.randn(16, 8, 1, 1)
    graph = graph_of(lambda x: cd.cat([F.conv2d(x, left, padding=1).relu(), F.conv2d(x, right)], 1), (2, 8, 9, 9))
    assert names_in(graph) == ["conv_packed", "conv_packed"]


def test_a_weight_norm_is_computed_once():
    layer = weight_norm(cd.nn.Conv1d(8, 8, 3)).eval()
    with cd.no_grad():
        assert names_in(graph_of(layer, (1, 8, 20))) == ["conv_packed"]


def test_the_memory_of_a_call_does_not_grow_with_depth():
    weight = cd.randn(8, 8, 3, 3) / 8

    def scratch(depth):
        frozen = cd.freeze(lambda x: reduce(lambda x, _: F.conv2d(x, weight, padding=1).relu() + x, range(depth), x))
        frozen(cd.randn(1, 8, 32, 32))
        return frozen._store.latest().program.scratch_bytes

    assert scratch(20) == scratch(5)
