"""Valid calls with arguments swapped for junk. Each works, or raises an error that names a call and writes nothing."""

import re

import numpy as np

import convdrop as cd
import convdrop.nn.functional as F
from cases import guarded, pick
from convdrop import nn, optim

CLEAR = (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, MemoryError, RuntimeError)
NUMBERS = [0, 1, 2, 3, -1, -2, 7, 2**62, 2**63, -(2**63), 10**400, 0.5, -0.0, np.nan, np.inf, 1e300, True, np.int8(2)]
OTHERS = [
    None,
    "same",
    "mean",
    "",
    (),
    [],
    (1, 2),
    [2, -1],
    (0, 0, 0),
    (1.5, 2),
    [[1], [0]],
    {},
    ...,
    slice(2),
    1j,
    cd.float64,
    cd.bool,
]


def operand(shape, dtype=np.float32):
    """Flush against a guard page."""
    array = guarded(int(np.prod(shape)) * np.dtype(dtype).itemsize, at_end=True).view(dtype).reshape(shape)
    array[...] = (np.arange(array.size) % 2).reshape(shape)
    return cd.from_numpy(array)


def junk(rng):
    if rng.random() < 0.6:
        return pick(rng, NUMBERS + OTHERS)
    shape = [pick(rng, [0, 1, 1, 2, 2, 3, 4, 5]) for _ in range(rng.integers(6))]
    tensor = operand(shape, pick(rng, [np.float32] * 4 + [np.float64, np.int64, np.uint8, np.bool_]))
    return pick(rng, [tensor, tensor, tensor.numpy()])


class Of(tuple):
    """Stands for an operand of this shape."""


X, ROWS, C, LABELS = Of((2, 4, 5, 5)), Of((2, 4)), Of((4,)), object()
W = Of((4, 2, 3, 3))
UNARY = [
    "abs",
    "neg",
    "sign",
    "round",
    "exp",
    "log",
    "erf",
    "sigmoid",
    "square",
    "isnan",
    "isfinite",
    "t",
    "zeros_like",
    "randn_like",
    "tensor",
    "as_tensor",
    "from_dlpack",
]
BINARY = ["add", "sub", "mul", "div", "pow", "remainder", "floor_divide", "maximum", "lt", "eq", "equal", "allclose"]
CALLS = [
    *[(getattr(cd, name), ROWS) for name in UNARY],
    *[(getattr(cd, name), ROWS, C) for name in [*BINARY, "matmul"]],
    *[(getattr(cd, name), X, 1, True) for name in ("sum", "mean", "var", "std", "any", "max", "amin", "argmax")],
    *[
        (getattr(cd, name), X, 1)
        for name in ("softmax", "squeeze", "unsqueeze", "flip", "flatten", "chunk", "split", "full_like")
    ],
    *[(getattr(cd, name), 3) for name in ("zeros", "rand", "eye", "randperm", "Generator")],
    (cd.arange, 1, 5, 2),
    (cd.full, (2, 2), 1),
    (cd.randint, 1, 5, (2,)),
    (cd.clamp, X, 0, 1),
    (cd.lerp, X, X, 0.5),
    (cd.norm, X, 3, 1, True),
    (cd.topk, X, 2, 1, True),
    (cd.reshape, ROWS, (4, 2)),
    (cd.permute, ROWS, (1, 0)),
    (cd.transpose, X, 1, 2),
    (cd.addmm, Of((2,)), ROWS, Of((4, 2))),
    (lambda a, b, dim: cd.cat([a, b], dim), X, X, 1),
    (lambda a, b, dim: cd.stack([a, b], dim), X, X, 1),
    (lambda condition, a: cd.where(condition, a, 0), X, X),
    (cd.gather, Of((3,)), 0, LABELS),
    *[
        (name, X, Of((5,)))
        for name in ("add_", "mul_", "div_", "copy_", "fill_", "pow_", "clamp_", "__and__", "type_as", "expand_as")
    ],
    *[(name, X, 1, 2) for name in ("uniform_", "normal_")],
    *[(name, Of((1, 2)), (2, 2)) for name in ("expand", "repeat", "view", "to", "contiguous", "size")],
    ("__getitem__", X, LABELS),
    ("__setitem__", X, LABELS, 1.0),
    (F.conv2d, X, W, C, 1, 1, 1, 2),
    (F.conv1d, Of((2, 4, 5)), Of((4, 4, 2)), C, 2, 1, 1, 1),
    (F.conv_transpose2d, X, W, C, 2, 1, 1, 2, 1),
    (nn.grad.conv2d_input, (2, 4, 5, 5), W, X, 1, 1, 1, 2),
    (nn.grad.conv2d_weight, X, (4, 2, 3, 3), X, 1, 1, 1, 2),
    (F.dropout, X, 0.5, True, True, None, 2),
    (F.dropout2d, X, 0.5, True, False, None, 2),
    (F.linear, ROWS, Of((4, 4)), C),
    (F.leaky_relu, X, 0.1, True),
    (F.prelu, X, C),
    (F.elu, X, 1.0, False),
    (F.gelu, X, "tanh"),
    (F.softplus, X, 1, 20),
    *[(F.pad, X, (1, 2), mode, 0) for mode in ("constant", "reflect", "replicate", "circular")],
    (F.max_pool2d, X, 3, 2, 1, 1, True, True),
    (F.avg_pool2d, X, 3, 2, 1, True, False, None),
    (F.adaptive_avg_pool2d, X, 3),
    (F.batch_norm, X, C, C, C, C, True, 0.1, 1e-5),
    (F.batch_norm, X, C, C, C, C, False, 0.1, 1e-5),
    (F.group_norm, X, 2, C, C, 1e-5),
    (F.cross_entropy, ROWS, LABELS, C),
    (F.mse_loss, X, X),
    (F.binary_cross_entropy_with_logits, ROWS, ROWS, C),
    (nn.Conv2d, 4, 4, 3, 1, 1, 1, 2, True, "zeros"),
    (nn.ConvTranspose1d, 4, 4, 3, 2, 1, 1, 2, True, 1),
    (nn.Linear, 2, 3, True, "cpu", cd.float64),
    (nn.BatchNorm2d, 4, 1e-5, 0.1, True, True),
    (nn.GroupNorm, 2, 4, 1e-5, True),
    (nn.Parameter, X, True),
    (nn.ModuleList, []),
    (nn.init.kaiming_normal_, W, 0, "fan_in", "relu"),
    (nn.init.trunc_normal_, C, 0, 1, -1, 1),
    (nn.utils.clip_grad_norm_, [], 1, 2),
    (optim.Adam, [cd.ones(1)], 0.1, (0.9, 0.9), 0, 0, True),
    (optim.SGD, [cd.ones(1)], 0.1, 0.9, 0, 0, True),
    (lambda state: nn.Linear(1, 1).load_state_dict({"weight": state, "bias": cd.ones(1)}), Of((1, 1))),
]


def malformed(rng):
    function, *template = pick(rng, CALLS)
    arguments = [
        operand(each) if isinstance(each, Of) else operand([2], np.int64) if each is LABELS else each
        for each in template
    ]
    first = isinstance(function, str)  # a method needs its tensor
    for _ in range(pick(rng, [1, 1, 2])):
        arguments[rng.integers(first, len(arguments))] = junk(rng)
    return getattr(cd.Tensor, function) if first else function, arguments


def test_junk_gets_a_clear_error_and_changes_nothing(seeds):
    unclear, worked = {}, 0
    for seed in seeds(4000):
        function, arguments = malformed(np.random.default_rng(seed))
        memory = [np.asarray(each) for each in arguments if isinstance(each, cd.Tensor | np.ndarray)]
        before = [each.tobytes() for each in memory]
        try:
            function(*arguments)
            worked += 1
        except Exception as error:
            if not (isinstance(error, CLEAR) and re.match(r"\w[\w. ]*: |cannot allocate", str(error))):
                shown = [
                    (each.shape, each.dtype.name) if isinstance(each, cd.Tensor | np.ndarray) else each
                    for each in arguments
                ]
                unclear[function.__name__, type(error).__name__, str(error)[:30]] = f"seed {seed}: {shown!s:.90}"
            assert [each.tobytes() for each in memory] == before, f"seed {seed}"
    assert not unclear, "\n".join(map(str, unclear.items()))
    assert worked > len(seeds(4000)) / 20
