"""Bad input gets an error that names the call and the values, before any kernel runs."""

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._backend import HOST
from convdrop.nn import grad


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W = ones(2, 4, 8, 8), ones(6, 4, 3, 3)
T = cd.from_numpy(ones(2, 3))
WINDOWS = np.lib.stride_tricks.sliding_window_view(ones(9), 3, writeable=True)
PACKED = np.zeros((2, 4, 8, 8), [("flag", "u1"), ("value", "f4")])["value"]

CASES = [
    (lambda: F.conv2d(X[0, 0], W), ValueError, r"conv2d: input \(8, 8\) has 2 axes"),
    (lambda: F.conv1d(X, W[0]), ValueError, r"conv1d: input \(2, 4, 8, 8\) has 4 axes"),
    (lambda: F.conv3d(X, W), ValueError, r"conv3d: weight \(6, 4, 3, 3\) has 4 axes"),
    (lambda: F.conv2d(X[:, :3], W), ValueError, "has 3 channels, but weight .* needs 4"),
    (lambda: F.conv2d(X.transpose(0, 2, 3, 1), W), ValueError, r"NHWC, pass x.permute\(0, 3, 1, 2\)"),
    (lambda: F.conv_transpose2d(X, W), ValueError, "conv_transpose2d: .* has 4 channels, .* needs 6"),
    (lambda: F.conv2d(X, W[:, :1], groups=4), ValueError, "groups=4 must be positive and divide"),
    (lambda: F.conv2d(X, W, groups=0), ValueError, "groups=0"),
    (lambda: F.conv2d(X, W, groups=1.0), TypeError, "groups must be an integer, not 1.0"),
    (lambda: F.conv2d(X, W, ones(5)), ValueError, r"bias has shape \(5,\), but needs \(6,\)"),
    (lambda: F.conv2d(X, W, ones(1, 6)), ValueError, r"bias has shape \(1, 6\)"),
    (lambda: F.conv2d(X, W.astype(float)), TypeError, "input is float32, but weight is float64"),
    (lambda: F.conv2d(X, W, np.ones(6)), TypeError, "input is float32, but bias is float64"),
    (lambda: F.conv2d(X.astype(np.uint8), W), TypeError, r"input has dtype uint8.*astype\(np.float32\)"),
    (lambda: F.conv2d(X.astype(np.float16), W), TypeError, "input has dtype float16"),
    (lambda: F.conv2d(X.astype(X.dtype.newbyteorder()), W), TypeError, "byte-swapped"),
    (lambda: F.conv2d(np.ma.array(X), W), TypeError, "masked array"),
    (lambda: F.conv2d(PACKED, W), ValueError, "not whole elements"),
    (lambda: F.conv2d(X.tolist(), W), TypeError, "input is a list"),
    (lambda: F.conv2d(X, torch.from_numpy(W)), TypeError, "weight is a torch.Tensor.*from_dlpack"),
    (lambda: F.conv2d(X, W, stride=0), ValueError, "stride=0 is out of range"),
    (lambda: F.conv2d(X, W, stride=(1, -1)), ValueError, r"stride=\(1, -1\) is out of range"),
    (lambda: F.conv2d(X, W, stride=(1, 1, 1)), ValueError, "stride=.* has 3 items"),
    (lambda: F.conv2d(X, W, stride=()), ValueError, "stride=.* has 0 items"),
    (lambda: F.conv2d(X, W, stride=(1.0, 1.0)), TypeError, "stride must be an integer"),
    (lambda: F.conv2d(X, W, stride=True), TypeError, "stride must be an integer"),
    (lambda: F.conv2d(X, W, dilation=0), ValueError, "dilation=0 is out of range"),
    (lambda: F.conv2d(X, W, padding=-1), ValueError, "padding=-1 is out of range"),
    (lambda: F.conv2d(X, W, padding=2**63), ValueError, "padding=9223372036854775808 is out of range"),
    (lambda: F.conv2d(X, W, padding=2**31 - 1), MemoryError, "cannot allocate"),
    (lambda: F.conv2d(X, W, padding=2**22), MemoryError, "cannot allocate"),
    (lambda: F.conv2d(X, W, padding="full"), ValueError, "padding='full' is unknown"),
    (lambda: F.conv2d(X, W, padding="same", stride=2), ValueError, "needs stride 1"),
    (lambda: F.conv2d(X, W, dilation=4), ValueError, r"spans \(9, 9\), but .* only \(8, 8\)"),
    (lambda: F.conv2d(X[..., :0], W, padding=2), ValueError, "empty spatial axis"),
    (lambda: F.conv2d(X, W[..., :0]), ValueError, "empty spatial axis"),
    (lambda: F.conv_transpose2d(X, W[:4], padding="same"), ValueError, "not defined for a transposed"),
    (lambda: F.conv_transpose2d(X, W[:4], stride=2, output_padding=2), ValueError, "output_padding=.* less than"),
    (lambda: F.conv_transpose2d(X, W[:4], padding=5), ValueError, r"output size \(0, 0\)"),
    (lambda: grad.conv2d_input(X.shape, W, X), ValueError, r"conv2d_input: grad_output .* give \(2, 6, 6, 6\)"),
    (lambda: grad.conv2d_weight(X, (6, 4, -3, 3), X), ValueError, "conv2d_weight: shape .* out of range"),
    (lambda: F.dropout(X, -0.1), ValueError, "dropout: p=-0.1 is not a probability"),
    (lambda: F.dropout(X, 1.5, training=False), ValueError, "p=1.5"),
    (lambda: F.dropout2d(X, float("nan")), ValueError, "dropout2d: p=nan"),
    (lambda: F.dropout(X, "0.5"), TypeError, "p must be a number"),
    (lambda: F.dropout(X, 0.5, "no"), TypeError, "training must be True or False"),
    (lambda: F.dropout(X, generator=7), TypeError, "generator is 7"),
    (lambda: F.dropout(X, sample_offset=-1), ValueError, "sample_offset=-1"),
    (lambda: F.dropout(X, sample_offset=2**60), ValueError, r"2\*\*64 draws"),
    (lambda: F.dropout2d(X[0]), ValueError, r"ambiguous.*dropout1d.*unsqueeze\(0\)"),
    (lambda: F.dropout1d(X), ValueError, "dropout1d: .* has 4 axes"),
    (lambda: F.dropout(WINDOWS, inplace=True), ValueError, "overlap in memory"),
    (lambda: F.dropout(np.broadcast_to(X, X.shape), inplace=True), ValueError, "read-only"),
    (lambda: T + T.permute(1, 0), ValueError, r"add: shapes \(2, 3\) and \(3, 2\)"),
    (lambda: T[0].add_(T), ValueError, r"add_: \(2, 3\) does not broadcast to \(3,\)"),
    (lambda: T * "2", TypeError, "mul: an operand is a str"),
    (lambda: T.reshape(4, -1), ValueError, "does not fit the 6 elements"),
    (lambda: T.reshape(-2, -3), ValueError, "does not fit"),
    (lambda: T.permute(1, 0).view(6), ValueError, "Use reshape"),
    (lambda: T.permute(0, 0), ValueError, "each axis"),
    (lambda: T.expand(4, 3), ValueError, "cannot become"),
    (lambda: T.expand(2**40, 2**40, 2, 3), ValueError, "out of range"),
    (lambda: T.sum(2), IndexError, "dim 2 is out of range"),
    (lambda: T.sum((0, -2)), ValueError, "twice"),
    (lambda: T[2], IndexError, "2 is out of range for axis 0"),
    (lambda: T[0, 0, 0], IndexError, "at most 2 indices"),
    (lambda: T[0.5], TypeError, "must be an integer"),
    (lambda: T.reshape((1,) * 32 + (6,)), ValueError, "at most 32 axes"),
    (lambda: T.to("tpu"), ValueError, "device 'tpu' is not available"),
    (lambda: T.to(np.float16), TypeError, "is not supported"),
    (lambda: T.to(torch.float64), TypeError, "dtype torch.float64 is not supported"),
    (lambda: T.item(), ValueError, "6 elements"),
    (lambda: T.backward(), RuntimeError, "does not require a gradient"),
    (lambda: T.detach().requires_grad_().backward(), RuntimeError, "only a scalar"),
    (lambda: T.detach().requires_grad_().backward(T[0]), RuntimeError, r"\(3,\), but output 0 has shape \(2, 3\)"),
    (lambda: T.detach().requires_grad_().numpy(), RuntimeError, r"detach\(\)"),
    (lambda: cd.tensor(np.ones(2, np.int32)), TypeError, "Pass dtype=convdrop.int64"),
    (lambda: cd.zeros(-1), ValueError, "out of range"),
    (lambda: cd.Generator(2**64), ValueError, "64 bits"),
    (lambda: cd.set_num_threads(0), ValueError, "from 1 to"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[message for _, _, message in CASES])
def test_error_comes_before_any_kernel(call, error, message, monkeypatch):
    F.conv2d(X, W, stride=(1, 1))  # a cached geometry must not let equal-looking arguments through
    for kernel in ("elementwise", "sum", "conv_forward", "conv_input_grad", "conv_weight_grad", "dropout", "draw"):
        monkeypatch.setattr(HOST, kernel, lambda *arguments: pytest.fail("a kernel ran"))
    with pytest.raises(error, match=f"(?s){message}"):
        call()


@pytest.mark.parametrize("use", [F.conv2d, lambda x, w: x[0, 0, 0, 0] + w, lambda x, w: x.mul_(w[0, 0, 0, 0])])
def test_devices_do_not_mix(use, on_other_device):
    with pytest.raises(ValueError, match=r"is on cpu, but .* is on other:1"):
        use(cd.from_numpy(X), on_other_device(cd.from_numpy(W)))


def test_numpy_integers_and_lists_are_arguments_too():
    y = F.conv2d(X, W, None, np.array([2, 1]), [np.int32(1), 0], np.int64(1), np.uint8(1))
    assert y.shape == (2, 6, 4, 6)
