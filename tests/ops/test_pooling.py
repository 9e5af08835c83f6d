"""Pooling on random windows and layouts: PyTorch's maxima, and the written order of every sum."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from devices import tensor_on, to_numpy


def random_input(rng, rank):
    size = [int(rng.integers(1, pick(rng, [5, [3000, 60, 14][rank - 1]]))) for _ in range(rank)]
    shape = [pick(rng, [1, 2]), pick(rng, [1, 2, 5, 16, 35]), *size][rng.integers(2) :]
    return laid_out(rng.standard_normal(shape).astype(pick(rng, DTYPES)), pick(rng, LAYOUTS[:-1]), rng)


def random_window(rng, rank):
    kernel = [pick(rng, [1, 2, 2, 3, 3, 5]) for _ in range(rank)]
    stride, padding = [pick(rng, [1, 2, 2, 3, 7]) for _ in kernel], [int(rng.integers(k // 2 + 1)) for k in kernel]
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": bool(rng.integers(2))}


def with_gradient(library, name, x, options, rng):
    y = getattr(library.nn.functional, name)(x.requires_grad_(), **options)
    y, *indices = y if isinstance(y, tuple) else [y]
    g = rng.standard_normal(y.shape).astype(f"f{y.dtype.itemsize}")
    (slope,) = library.autograd.grad(y, x, library.from_numpy(g).to(x.device))
    return [each.detach().cpu().numpy() for each in (y, slope, *indices)]


def test_random_windows_agree_with_pytorch(device, threads, seeds):
    compared = 0
    for seed in seeds(90):
        rng, rank = np.random.default_rng([seed, threads]), 1 + seed // 3 % 3
        kind, x, options = ["max", "avg", "adaptive_avg"][seed % 3], random_input(rng, rank), random_window(rng, rank)
        if kind == "max":
            x[...] = np.where(rng.random(x.shape) < 0.05, -np.inf, np.round(x))
            options |= {"dilation": pick(rng, [1, 1, 2]), "return_indices": True}
        elif kind == "avg":
            options["count_include_pad"] = bool(rng.integers(2))
        else:
            options = {"output_size": [int(rng.integers(1, 9)) for _ in range(rank)]}
        name = f"{kind}_pool{rank}d"
        if kind != "adaptive_avg" and any(
            n < 2 * k - 1 for n, k in zip(x.shape[-rank:], options["kernel_size"], strict=True)
        ):
            continue
        found = with_gradient(cd, name, tensor_on(device, x), options, np.random.default_rng(seed))
        expected = with_gradient(torch, name, torch.tensor(x.copy()), options, np.random.default_rng(seed))
        for ours, theirs in zip(found, expected, strict=True):
            # PyTorch's maxima and their gradient, which it adds up in the same order, are exact.
            tolerance = 0 if kind == "max" else 50 * np.finfo(x.dtype).eps
            np.testing.assert_allclose(
                ours, theirs, rtol=tolerance, atol=tolerance, err_msg=f"{x.shape} {options}", strict=True
            )
        compared += 1
    assert compared > len(seeds(90)) / 2


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize(("size", "kernel"), [((9, 11), 3), ((100, 101), 95)], ids=["packed", "in place"])
def test_average_adds_in_row_major_order_and_divides_once(device, layout, size, kernel):
    rng = np.random.default_rng(0)
    x = laid_out(rng.standard_normal((2, 5, *size)).astype(np.float32), layout, rng)
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (2, 3))[:, :, ::2, ::2]
    total = np.zeros(windows.shape[:4], np.float32)
    for i, j in itertools.product(range(kernel), repeat=2):
        total += windows[..., i, j]
    assert_same_bits(to_numpy(F.avg_pool2d(tensor_on(device, x), kernel, 2)), total / np.float32(kernel**2))


@pytest.mark.parametrize("channels", [1, 16])
def test_the_first_nan_or_else_the_first_of_equals_is_the_maximum(device, channels):
    x = cd.tensor([[1, np.nan, np.nan, 9, -0.0, 0.0, -1, -1]] * channels, device=device)
    maxima, indices = F.max_pool1d(x, 4, return_indices=True)
    assert_same_bits(to_numpy(maxima), np.array([[np.nan, -0.0]] * channels, np.float32))
    assert indices.tolist() == [[1, 4]] * channels


def test_argmax_of_a_long_axis_finds_the_first(device):
    x = cd.zeros(3, 2048 * 2048 // 400 + 5, device=device)
    x[0, [5000, 9000]], x[1, -1], x[2, [7, 4097]] = 1, 1, cd.tensor([np.inf, np.nan], device=device)
    assert x.argmax(1).tolist() == [5000, x.shape[1] - 1, 4097]
    assert (-x).argmin(1).tolist() == [5000, x.shape[1] - 1, 4097]


def test_argmax_of_millions_finds_the_first():
    x = cd.zeros(2048 * 2048 + 77, dtype=cd.uint8)
    x[-9:] = 3
    assert x.argmax().item() == len(x) - 9


@pytest.mark.parametrize("kind", ["sliding", "adaptive"])
def test_averaging_at_many_sizes_holds_a_bounded_number_of_bytes(kind):
    x = cd.zeros(1, 1, 700, 770)
    tracemalloc.start()
    try:
        for width in range(700, 770):
            part = x[..., :width]
            if kind == "sliding":
                F.avg_pool2d(part, 3, 1, 1, count_include_pad=False)
            else:
                F.adaptive_avg_pool2d(part, (650, 650))
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) <= 8 << 20
