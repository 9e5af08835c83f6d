"""Recurrent layers, contractions, audio and indexing against PyTorch's, under `strict`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import convdrop.torch as bridge
from examples import imported
from torch_cases import assert_identical, leaf, normal


def outcome(function, leaves):
    results = [each for each in tree_leaves(function()) if isinstance(each, torch.Tensor)]
    reals = [torch.view_as_real(each) if each.is_complex() else each for each in results if each.requires_grad]
    cotangents = [(torch.arange(each.numel()) % 5 - 1).view(each.shape).to(each.dtype) for each in reals]
    return results, torch.autograd.grad(reals, leaves, cotangents, materialize_grads=True) if leaves else ()


def assert_agrees(function, *leaves):
    with bridge.enabled(strict=True):
        found = outcome(function, leaves)
    torch.testing.assert_close(found, outcome(function, leaves), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, bias=False, batch_first=True, proj_size=2),
        lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.RNN(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_recurrent_layers(make, is_packed):
    layer, x = make().double(), leaf(4, 4, 3)

    def run():
        if not is_packed:
            return layer(x)
        output, state = layer(nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1, 2], enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(output)[0], state

    assert_agrees(run, x, *layer.parameters())


@pytest.mark.parametrize("make", [nn.GRU, nn.RNN, lambda *sizes, **options: nn.LSTM(*sizes, proj_size=2, **options)])
def test_recurrent_layers_have_second_derivatives(make):
    layer, x = make(3, 4, bidirectional=True).double(), leaf(5, 3, 3)

    def gradients():
        output = layer(nn.utils.rnn.pack_padded_sequence(x, [5, 4, 1]))[0].data
        return torch.autograd.grad(output.square().sum(), [x, *layer.parameters()], create_graph=True)

    assert_agrees(gradients, x, *layer.parameters())


@pytest.mark.parametrize("size", [1, 2, 6, 7, 15, 16, 50, 400])
def test_stft_of_any_size_of_frame(size):
    x, window = leaf(2, 450), leaf(size)
    for onesided in (False, True):
        assert_agrees(
            partial(torch.stft, x, size, 20, window=window, center=False, onesided=onesided, return_complex=True),
            x,
            window,
        )
    with bridge.enabled(strict=True):
        spectrum = torch.stft(x, size, 20, window=window, center=False, return_complex=True)
    assert not spectrum.imag[:, [0, -1 + size % 2]].any()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    cell, x = kind(3, 4).double(), leaf(2, 3)
    assert_agrees(lambda: cell(x, cell(x)), x, *cell.parameters())


def test_a_recogniser_gives_a_sample_the_same_outputs_and_loss_in_any_batch():
    model, features, lengths = (
        imported("bench/workloads/programs.py").Recogniser().eval(),
        normal(3, 20, 30, dtype=torch.float32),
        torch.tensor([22, 30, 17]),
    )
    targets, counts = torch.tensor([[1, 1, 2], [3, 4, 0], [5, 0, 0]]), torch.tensor([3, 2, 1])
    with bridge.enabled(strict=True):
        together = model(features, lengths)
        losses = F.ctc_loss(together, targets, lengths - 2, counts, reduction="none")
        for at, length in enumerate(lengths.tolist()):
            alone = model(features[at : at + 1, :, :length], lengths[at : at + 1])[:, 0]
            loss = F.ctc_loss(alone, targets[at, : counts[at]], lengths[at] - 2, counts[at], reduction="sum")
            assert_identical([alone, loss], [together[: length - 2, at], losses[at]])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeats_and_with_empty_or_impossible_targets(zero_infinity):
    x, targets = leaf(6, 4, 3), torch.tensor([1, 1, 2, 2, 1, 1, 1])
    lengths = [6, 3, 2, 4 if zero_infinity else 5], [3, 0, 1, 3]
    assert_agrees(lambda: F.ctc_loss(x.log_softmax(2), targets, *lengths, zero_infinity=zero_infinity), x)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, jk", [(2, 1, 3, 4), (4, 5)]),
        ("i...,j...->...ji", [(2, 1, 3), (4, 5, 1)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("ab,bc,cd,->da", [(2, 3), (3, 4), (4, 5), ()]),
        ("aB,c", [(2, 3), (4,)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [leaf(*shape, seed=at) for at, shape in enumerate(shapes)]
    assert_agrees(lambda: torch.einsum(equation, *operands), *operands)


@pytest.mark.parametrize("equation", ["ij,jk", "i,jk", "ij,kl->m", "ij,kl->ii", "ij", "i2,jk", "ii,jk"])
def test_a_bad_equation_is_refused(equation):
    with bridge.enabled(), pytest.raises(ValueError, match="einsum"):
        torch.einsum(equation, torch.ones(2, 3), torch.ones(2, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16},
        {"n_fft": 16, "hop_length": 3, "win_length": 11, "normalized": True, "pad_mode": "constant"},
        {"n_fft": 15, "center": False, "onesided": False},
    ],
)
def test_stft_its_magnitude_and_its_inverse(options):
    x, length = leaf(2, 60), options.get("win_length", options["n_fft"])

    def run():
        window = torch.hamming_window(length, dtype=x.dtype)
        spectrum = x.stft(window=window, return_complex=True, **options)
        inverse = {name: value for name, value in options.items() if name != "pad_mode"}
        # The first and the middle bins are real, so the sign of a zero would decide their angles.
        return spectrum, spectrum.abs(), spectrum[:, 1:7, 1:-1].angle(), torch.istft(spectrum, window=window, **inverse)

    assert_agrees(run, x)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_windows(name):
    window = getattr(torch, f"{name}_window")
    assert_agrees(
        lambda: [window(n, periodic, dtype=torch.float64) for n in (0, 1, 7, 8) for periodic in (True, False)]
    )


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[:, i, ..., i % 2],
        lambda x, i: x[1, i],
        lambda x, i: x[[0, 0, 1], None, 1:],
        lambda x, i: x[x > 0],
        lambda x, i: x.repeat_interleave(i, 2),
        lambda x, i: x.index_put((i % 2, i), x[0, 0], accumulate=True),
        lambda x, i: x.clone().index_put_((i % 2,), x[:1, :1], accumulate=True),
    ],
)
def test_indexing_gradients(pick):
    x = leaf(2, 3, 4)
    assert_agrees(lambda: pick(x, torch.tensor([2, 0, 2, 1])), x)


def test_ties_are_sorted_in_index_order():
    x = (torch.arange(300) % 2).float()
    with bridge.enabled(strict=True):
        assert x.argsort(descending=True).tolist() == [*range(1, 300, 2), *range(0, 300, 2)]
        assert x.topk(3, sorted=False).indices.tolist() == [1, 3, 5]


def test_a_few_of_many_are_those_that_a_sort_gives():
    x = leaf(3, 200)
    for values in (x, x.round(), torch.where(x > 2, torch.nan, x)):
        with bridge.enabled(strict=True):
            found, (ordered, order) = values.topk(5), values.sort(descending=True)
            assert_identical(found, [ordered[:, :5], order[:, :5]])
            assert_identical(
                *[torch.autograd.grad(each.sum(), x, retain_graph=True) for each in (found[0], ordered[:, :5])]
            )


def test_integers_that_become_floats_are_routed_and_the_rest_stay_whole():
    k = torch.arange(1, 9, dtype=torch.uint8)
    assert_agrees(lambda: [k / 4, 0.5**k, k**2.0, k**2, 2**k, k // 3, k.div(3, rounding_mode="floor"), (k > 3) / 2])
    with bridge.enabled(strict=True):
        assert_identical([k / 255, k.log(), k.sin()], [k.float() / 255, k.float().log(), k.float().sin()])


def test_a_running_sum_does_not_depend_on_what_follows():
    x = normal(1000)
    with bridge.enabled(strict=True):
        assert_identical([x[:n].cumsum(0) for n in (1, 2, 77, 512)], [x.cumsum(0)[:n] for n in (1, 2, 77, 512)])


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (5, 5), (1, 3), (3, 1)])
def test_qr_has_lapacks_factors(shape):
    for matrix in (normal(*shape).double(), torch.eye(*shape).double()):
        assert_agrees(lambda matrix=matrix: (torch.linalg.qr(matrix).Q, torch.linalg.qr(matrix).R))


class Tagged(torch.Tensor):
    pass


def test_a_subclass_that_passes_a_call_on_is_routed_and_keeps_its_class():
    x, weight = normal(2, 30, 5, 5), leaf(4, 30, 3, 3)
    with bridge.enabled(strict=True):
        found, expected = (F.softmax(F.conv2d(each, weight), 1) for each in (x.as_subclass(Tagged), x))
        assert type(found) is Tagged
        assert_identical(*[[y, *torch.autograd.grad(y.square().sum(), weight)] for y in (found, expected)])
