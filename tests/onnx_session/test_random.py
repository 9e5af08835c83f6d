"""Random operators have their distributions, and follow a seed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convdrop as cd
import convdrop.onnx as ours
from cases import assert_same_bits
from onnx_models import model, node, noise, programs, session

COUNT = 40_000
WEIGHTS = {
    "p": np.full(COUNT, 0.25, np.float32),
    "logits": np.array([[np.log(3), -np.inf, 0]], np.float32),
    "ratio": np.float32(0.2),
    "yes": True,
}
# Each with its mean and its variance.
DISTRIBUTIONS = [
    (node("RandomNormal", [], ["y"], shape=[COUNT], mean=2.0, scale=3.0), 2, 9),
    (node("RandomNormalLike", ["p"], ["y"], dtype=11), 0, 1),
    (node("RandomUniform", [], ["y"], shape=[COUNT], low=-1.0, high=5.0), 2, 3),
    (node("RandomUniformLike", ["p"], ["y"], seed=3.0), 0.5, 1 / 12),
    (node("Bernoulli", ["p"], ["y"]), 0.25, 3 / 16),
    (node("Multinomial", ["logits"], ["y"], sample_size=COUNT), 0.5, 0.75),
    (node("Dropout", ["p", "ratio", "yes"], ["y"]), 0.25, 1 / 64),
]


@pytest.mark.parametrize(
    ("drawing", "mean", "variance"), DISTRIBUTIONS, ids=[each[0].op_type for each in DISTRIBUTIONS]
)
def test_moments_and_seeds(drawing, mean, variance):
    running, seeded = session(model([drawing], None, WEIGHTS)), ours.RunOptions(seed=5)
    (y,) = running.run(None, {}, seeded)
    assert abs(y.mean() - mean) < 4 * (variance / COUNT) ** 0.5
    assert y.var() == pytest.approx(variance, rel=0.04)
    assert not np.array_equal(running.run(None, {}), running.run(None, {}))
    assert np.array_equal(running.run(None, {}, seeded)[0], y)


def sampling():
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        *[node("RandomNormalLike", ["h"], [name]) for name in "ab"],
        node("Sub", ["a", "b"], ["difference"]),
        node("MatMul", ["difference", "w"], ["y"]),
    ]
    feed = {"x": noise(4, 5)}
    return session(model(nodes, feed, {"w": noise(5, 5)}, ["y", "a", "b"])), feed


def test_equal_nodes_draw_apart_and_freezing_moves_no_draw():
    running, feed = sampling()
    ours.set_seed(7)
    found = [each for _ in range(5) for each in running.run(["a", "b"], feed)]
    assert programs(running)[-1] == 1
    generator = cd.Generator(7)
    for each in found:
        assert_same_bits(each, cd.randn(4, 5, generator=generator))


def test_a_runs_own_seed_holds_among_other_threads():
    running, feed = sampling()

    def run(seed):
        return running.run(["y"], feed, ours.RunOptions(seed=seed % 3))[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(60))) == [run(seed) for seed in range(3)] * 20
    assert run(0) != run(1)
