"""The dropout stream, on any strides."""

import itertools

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._native import dropout as native
from devices import on, to_numpy

# From Random123, by D. E. Shaw Research: counter, key, words.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN_ANSWERS)
def test_philox_matches_the_known_answers(isa, counter, key, words):
    assert tuple(reference.philox(counter, key)) == words
    block, call, seed = (low | high << 32 for low, high in (counter[:2], counter[2:], key))
    assert tuple(native.philox(seed, call, block)) == words


def test_any_shape_and_layout_matches_the_reference(device, threads, seeds):
    for seed in seeds(150):
        rng = np.random.default_rng([seed, threads])
        shape = [pick(rng, [1, 2, 3, 5, 8, 17, 32, 70, 600, 20_000]) for _ in range(rng.integers(6))]
        while np.prod(shape, dtype=float) > 200_000:
            shape[rng.integers(len(shape))] = pick(rng, [1, 2, 3])
        layout, p = pick(rng, LAYOUTS), pick(rng, [0, 1e-10, 0.3, 0.5, 0.999, 1])
        x = laid_out(np.asarray(rng.standard_normal(shape), pick(rng, DTYPES)), layout, rng)
        key, offset = int(rng.integers(2**64, dtype=np.uint64)), pick(rng, [0, 0, 3, 2**34 - 1, 2**40 + 1])
        channels = len(shape) >= 3 and rng.random() < 0.3
        function = getattr(F, f"dropout{len(shape) - 2}d") if channels else F.dropout
        expected = reference.dropout(x, p, key, sample_offset=offset, channels=channels)
        inplace = layout != "broadcast" and rng.random() < 0.5
        x = on(device, x)
        found = function(x, p, inplace=inplace, generator=cd.Generator(key), sample_offset=offset)
        assert_same_bits(found, expected, f"seed {seed}: {shape} {layout}")
        assert (found is x) == inplace


@pytest.mark.parametrize("function", [F.dropout, F.dropout2d])
def test_shards_draw_the_masks_of_the_whole_batch(device, function):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((7, 5, 3, 9)).astype(np.float32)
    whole = function(x, generator=cd.Generator(9))
    for (start, end), layout in zip([(0, 1), (1, 4), (4, 7)], ["channels_last", "sliced", "reversed"], strict=True):
        shard = on(device, laid_out(x[start:end], layout, rng))
        assert_same_bits(function(shard, generator=cd.Generator(9), sample_offset=start), whole[start:end])


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_dense_input_keeps_its_strides_and_its_mask(device, order):
    x = np.arange(2 * 9 * 4 * 11, dtype=np.float32).reshape(2, 9, 4, 11) + 1
    permuted = x.transpose(order).copy().transpose(np.argsort(order))
    y = to_numpy(F.dropout(on(device, permuted), generator=cd.Generator(1)))
    assert y.strides == permuted.strides
    assert_same_bits(y, reference.dropout(x, 0.5, 1))


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((4, 3), (1, 4), (1, 4)),
        ((3, 2), (4, 2), (2, 1)),
        ((2, 3, 3, 3), (54, 1, 18, 6), (27, 1, 9, 3)),
        ((2, 1, 3), (3, 7, 1), (3, 7, 1)),
        ((3, 4), (0, 1), (4, 1)),
        ((3, 4), (1, -3), (1, 3)),
    ],
)
def test_output_strides(shape, strides, expected):
    x = np.lib.stride_tricks.as_strided(np.ones(300, np.float32)[100:], shape, [4 * stride for stride in strides])
    assert F.dropout(cd.from_numpy(x)).stride() == expected


def test_each_training_call_takes_one_call_number():
    x = np.ones(64, np.float32)
    cd.manual_seed(5)
    for p in (0, 1):
        F.dropout(x, p)
    F.dropout(x[:0])
    cd.rand(3)
    assert F.dropout(x, training=False) is x
    with pytest.raises(ValueError, match="not a probability"):
        F.dropout(x, 2)
    assert_same_bits(F.dropout(x), reference.dropout(x, 0.5, 5, call=4))


def test_unbatched_input_is_one_sample():
    x = np.ones((40, 2, 2, 3), np.float32)
    assert_same_bits(
        F.dropout3d(x, generator=cd.Generator(2), sample_offset=3), reference.dropout(x[None], 0.5, 2, 0, 3, True)[0]
    )
    x = x[:, 0, 0]
    assert_same_bits(F.dropout1d(x, generator=cd.Generator(2)), reference.dropout(x[None], 0.5, 2, channels=True)[0])


@pytest.mark.parametrize("function", [F.dropout, F.dropout1d])
@pytest.mark.parametrize("value", [np.inf, np.nan, -1])
def test_whatever_is_dropped_becomes_positive_zero(device, function, value):
    x = np.full((4, 50, 3), value, np.float32)
    dropped = function(np.ones_like(x), generator=cd.Generator(0)) == 0
    assert dropped.any()
    assert not to_numpy(function(on(device, x), generator=cd.Generator(0)))[dropped].view(np.uint32).any()


@pytest.mark.parametrize("p", [0.3, 1])
def test_backward_uses_the_same_mask(device, p):
    x = cd.ones(6, 5, 4, requires_grad=True, device=device)
    y = F.dropout(x.permute(2, 0, 1), p)
    y.sum().backward()
    assert_same_bits(x.grad.permute(2, 0, 1), y.detach())


@pytest.mark.parametrize("p", [0.3, 0.5, 0.7])
def test_the_mean_is_kept(p):
    assert F.dropout(cd.ones(1 << 22), p, generator=cd.Generator(0)).mean().item() == pytest.approx(1, abs=3e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["rand", "randn"])
def test_draws_match_the_reference(device, threads, name, dtype):
    generator = cd.Generator(2**63 + 5)
    for call, count in enumerate((1, 6, 30_001)):
        expected = getattr(reference, name)(count, dtype, 2**63 + 5, call)
        assert_same_bits(getattr(cd, name)(count, generator=generator, dtype=dtype, device=device), expected)


def test_randn_is_box_muller_of_rand():
    u, v = cd.rand(100_000, 2, generator=cd.Generator(1), dtype=cd.float64).numpy().T
    point = np.sqrt(-2 * np.log(1 - u)) * np.exp(2j * np.pi * v)
    found = cd.randn(100_000, 2, generator=cd.Generator(1), dtype=cd.float64).numpy()
    np.testing.assert_allclose(found, np.stack([point.real, point.imag], 1), rtol=0, atol=5e-15)
