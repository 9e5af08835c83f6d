"""Forms of a call that PyTorch's own samples leave out. Each gives what PyTorch gives, or is refused as it is there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from routed_calls import as_tuple
from torch_cases import leaf, normal

aten, n = torch.ops.aten, torch.tensor
ROWS = n([0, 2, 1])
BYTES = n([200, 3, 100, 17], dtype=torch.uint8)
WEIGHTS = n([1, 2, 3, 4], dtype=torch.float64)
WINDOW = torch.from_numpy(np.hamming(4))


def spectrum(x):
    return torch.stft(x, 4, window=torch.ones(4), return_complex=True)


def written(operator, x, *arguments):
    values, indices = torch.zeros(3, 4), torch.zeros(3, 4, dtype=torch.int64)
    operator(x.detach(), *arguments, values=values, indices=indices)
    return values, indices


def product_in_place_under_autocast(x):
    with torch.autocast("cpu"):
        return x.clone().addmm_(x, normal(4, 4).float())


# Each takes a tensor of (3, 4).
TAKEN = {
    "elu with a scale": lambda x: (aten.elu(x, 2.0, 1.5), aten.elu_(x * 1, 2.0, 1, 1)),
    "elu with an input's scale": lambda x: (aten.elu(x, 2, 3, 0.5), aten.elu(x, -2, 1, -0.5)),
    "bytes in addcmul": lambda x: (torch.addcmul(x, BYTES, BYTES), (x * 1).addcmul_(BYTES, BYTES)),
    "addmm_ under autocast": product_in_place_under_autocast,
    "a sum in int32": lambda x: (x.detach() * 9).sum(0, dtype=torch.int32),
    "pooling five axes to one": lambda x: F.adaptive_avg_pool2d(x.view(3, 1, 1, 2, 2), (1, 1)),
    "pooling no leading axis to one": lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool3d(x[None], 1)),
    "one class as a vector": lambda x: tuple(loss(x[0].detach(), n([2])) for loss in (F.cross_entropy, F.nll_loss)),
    "integers in mse_loss": lambda x: F.mse_loss(ROWS, x[:, 0]),
    "mse_loss that broadcasts": lambda x: aten.mse_loss(x, x[0].detach()),
    "integers in cosine_similarity": lambda x: F.cosine_similarity(x, BYTES),
    "a wide pos_weight": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid() / 2, pos_weight=WEIGHTS),
    "a wide weight": lambda x: F.binary_cross_entropy(x.detach().sigmoid(), torch.ones(3, 4), WEIGHTS),
    "a wide target": lambda x: tuple(loss(x.detach(), WEIGHTS) for loss in (aten.huber_loss, F.soft_margin_loss)),
    "a wide window": lambda x: torch.view_as_real(torch.stft(x, 4, window=WINDOW, return_complex=True)),
    "a wide window, inverted": lambda x: torch.istft(spectrum(x), 4, window=WINDOW),
    "a wide number for a mask": lambda x: x.index_put((x > 0,), WEIGHTS[1]),
    "scatter_reduce's other names": lambda x: x.detach().scatter_reduce(0, ROWS[None], -x.detach(), "max"),
    "an empty index of floats": lambda x: x.detach().scatter(0, n([]), 1),
    "two ellipses": lambda x: x[ROWS, ..., ...],
    "a view of topk": lambda x: tuple(each.view(-1) for each in x.T.topk(2)),
    "a view of a scatter": lambda x: (x.T.scatter(0, ROWS[None], 1).view(-1), x.T.index_add(1, ROWS, x.T).view(-1)),
    "ATen's outputs of sort": lambda x: (*written(aten.sort.values, x), *written(aten.topk.values, x, 4)),
    "ATen's output of index_put": lambda x: aten.index_put.out(x.detach(), [ROWS], n(1.0), out=torch.zeros(3, 4)),
    "ATen's output of a draw": lambda x: aten.poisson.out(torch.zeros(3), out=torch.ones(3)),
    "ATen's centred stft": lambda x: aten.stft(x.detach(), 4, center=True, return_complex=True),
    "a dtype by position": lambda x: tuple(torch._foreach_norm([x], 2, torch.float64)),
    "NumPy's integers": lambda x: (torch.linalg.norm(x, dim=np.int64(1)), F.adaptive_max_pool1d(x, np.int64(2))),
    "a tensor as blank": lambda x: F.ctc_loss(x.log_softmax(1), n([1, 2]), (3,), (2,), blank=n(3)),
    "a tensor as n_fft": lambda x: torch.istft(torch.stft(x, n(4), window=WINDOW.float(), return_complex=True), n(4)),
    "a tensor as alpha": lambda x: torch.hamming_window(5, True, n(0.5)),
    "a tensor as p": lambda x: torch.alpha_dropout(x.detach(), n(1.0), True),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TAKEN)
def test_a_rare_form_gives_what_pytorch_gives(name):
    def outcome(function):
        x = leaf(3, 4, dtype=torch.float32)
        results = as_tuple(function(x))
        total = sum((each * normal(*each.shape)).sum() for each in results if each.requires_grad)
        return results, torch.autograd.grad(total, x) if torch.is_tensor(total) else None

    if name in ("one class as a vector", "integers in mse_loss") and torch.__version__ < "2.13":
        pytest.skip("an older PyTorch may refuse this form itself")
    expected = outcome(TAKEN[name])
    # Later calls are cached.
    for _ in range(4):
        torch.testing.assert_close(outcome(bridge.enabled()(TAKEN[name])), expected)


REFUSED = {
    "one state for a batch": lambda x: torch.nn.GRUCell(4, 4)(x, x[:1]),
    "one cell state for a batch": lambda x: torch.nn.LSTMCell(4, 4)(x, (x, x[:1])),
    "a target that widens the loss": lambda x: F.soft_margin_loss(x[0], x.detach()),
    "a weight that widens the loss": lambda x: F.binary_cross_entropy(x[0].sigmoid(), torch.ones(4), x.detach()),
    "an unknown reduce": lambda x: x.scatter(0, ROWS[None], 1, reduce="max"),
    "a negative step": lambda x: x[ROWS, ::-1],
    "an axis out of range": lambda x: torch.norm_except_dim(x, 2, 5),
    "too many scales": lambda x: torch._foreach_addcmul([x], [x], [x], n([1.0, 2.0])),
    "half of a two-sided spectrum": lambda x: torch.istft(spectrum(x), 4, window=torch.ones(4), onesided=False),
    "slopes that cross": lambda x: F.rrelu(x, 0.5, 0.1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_pytorch_refuses_is_refused(name):
    for function in REFUSED[name], bridge.enabled()(REFUSED[name]):
        with pytest.raises((RuntimeError, ValueError, IndexError)):
            function(leaf(3, 4, dtype=torch.float32))


def test_topk_names_an_axis_that_is_out_of_range():
    with bridge.enabled(), pytest.raises(IndexError, match="but got 5"):
        normal(3, 4).topk(2, 5)
