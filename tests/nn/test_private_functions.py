"""The native functions that only the bridge calls so far. tests/bridge compares their values with PyTorch's."""

import numpy as np
import pytest

import convdrop as cd
from cases import assert_same_bits
from convdrop._functions import contractions, products, reductions, scattering, unary
from convdrop.nn._functional import (
    activation,
    attention,
    ctc,
    distance,
    dropout,
    interpolation,
    linear,
    loss,
    normalization,
)

X, V, HEADS = cd.ones(2, 3, 4), cd.ones(3), cd.ones(2, 5, 4)
attend = attention.scaled_dot_product_attention


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape) * 4


@pytest.mark.parametrize("name", ["hardtanh", "relu6", "hardsigmoid", "hardswish", "silu", "mish", "selu"])
def test_an_activation_in_place_has_the_same_values_and_gradient(name):
    function, x = getattr(activation, name), cd.tensor(normal(40), requires_grad=True)
    target, expected = x.clone(), function(x)
    assert function(target, inplace=True) is target
    assert_same_bits(target.detach().numpy(), expected.detach().numpy())
    assert_same_bits(*(cd.autograd.grad(y.square().sum(), x)[0].numpy() for y in (target, expected)))
    array = normal(40)
    assert function(array, inplace=True) is array
    assert_same_bits(array, expected.detach().numpy())


ON_ARRAYS = {
    "logsigmoid": (activation.logsigmoid, (5,)),
    "glu": (activation.glu, (3, 4)),
    "attention": (lambda *qkv: attend(*qkv, is_causal=True), (2, 3, 4), (2, 5, 4), (2, 5, 2)),
    "cosine_similarity": (distance.cosine_similarity, (3, 4), (1, 4)),
    "feature_dropout": (lambda x: dropout.feature_dropout(x, generator=cd.Generator(1)), (2, 3, 1, 2, 1, 2)),
    "broadcasting_linear": (linear.broadcasting_linear, (3, 4), (4,), ()),
    "l1_loss": (loss.l1_loss, (3, 4), (4,)),
    "huber_loss": (loss.huber_loss, (3, 4), (4,)),
    "smooth_l1_loss": (loss.smooth_l1_loss, (3, 4), (4,)),
    "instance_norm": (normalization.instance_norm, (2, 3, 4)),
    "layer_norm": (lambda x, w: normalization.layer_norm(x, 4, w), (3, 4), (4,)),
    "rms_norm": (lambda x, w: normalization.rms_norm(x, 4, w), (3, 4), (4,)),
    "weight_norm": (normalization.weight_norm, (3, 4), (3, 1)),
    "upsample_nearest": (lambda x: interpolation.upsample_nearest(x, 2), (1, 2, 3, 2)),
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_arrays_give_an_array_with_the_bits_that_tensors_give_on_every_call(name):
    function, *shapes = ON_ARRAYS[name]
    # Enough calls, on new values each, for one to be cached.
    for shift in range(5):
        arrays = [np.array(normal(*shape) + shift) for shape in shapes]
        found = function(*arrays)
        assert type(found) is np.ndarray
        assert_same_bits(function(*map(cd.tensor, arrays)).numpy(), found)


BAD_CALLS = [
    ("hardtanh: min_val must be a number", lambda: activation.hardtanh(X, "low")),
    ("relu6: input has dtype int64", lambda: activation.relu6(X.long())),
    ("silu: inplace must be True or False", lambda: activation.silu(X, 1)),
    ("mish: with shape .* elements overlap", lambda: activation.mish(V.expand(2, 3), True)),
    ("glu: axis 1 of input", lambda: activation.glu(X, 1)),
    ("glu: dim 3 is out of range", lambda: activation.glu(X, 3)),
    ("scaled_dot_product_attention: query .* do not fit", lambda: attend(X, HEADS, X)),
    ("scaled_dot_product_attention: attn_mask has dtype int64", lambda: attend(X, HEADS, HEADS, V.long())),
    ("scaled_dot_product_attention: .*broadcast", lambda: attend(X, HEADS, HEADS, V)),
    ("scaled_dot_product_attention: p=2 is not", lambda: attend(X, HEADS, HEADS, None, 2)),
    ("cosine_similarity: .*broadcast", lambda: distance.cosine_similarity(X, V)),
    ("feature_dropout: input .* has no channel axis", lambda: dropout.feature_dropout(V)),
    ("linear: .* cannot be multiplied", lambda: linear.broadcasting_linear(X, V)),
    ("l1_loss: reduction='all'", lambda: loss.l1_loss(X, X, reduction="all")),
    ("huber_loss: delta=0 is out of range", lambda: loss.huber_loss(X, X, delta=0)),
    ("smooth_l1_loss: beta=-1 is out of range", lambda: loss.smooth_l1_loss(X, X, beta=-1)),
    ("instance_norm: weight has shape", lambda: normalization.instance_norm(X, weight=X)),
    ("instance_norm: use_input_stats=False needs", lambda: normalization.instance_norm(X, use_input_stats=False)),
    ("layer_norm: input .* does not end in", lambda: normalization.layer_norm(X, 3)),
    ("layer_norm: eps=-1 is out of range", lambda: normalization.layer_norm(X, 4, eps=-1)),
    ("rms_norm: weight has shape", lambda: normalization.rms_norm(X, 4, V)),
    ("weight_norm: dim 3 is out of range", lambda: normalization.weight_norm(X, X, 3)),
    ("upsample_nearest: scale_factor=0 is out of range", lambda: interpolation.upsample_nearest(X, 0)),
    ("resample_nearest: sources .* do not fit", lambda: interpolation.resample_nearest(X, V)),
    ("logsumexp: dim 5 is out of range", lambda: reductions.logsumexp(X, 5)),
    ("vector_norm: ord must be a number", lambda: reductions.vector_norm(X, "nuc")),
    ("baddbmm: input .* must broadcast", lambda: products.baddbmm(cd.ones(7, 1, 1, 1), X, X.transpose(1, 2))),
    ("dot: .* must both be vectors", lambda: products.dot(X, V)),
    ("mv: .* cannot be multiplied", lambda: products.mv(X[0], V)),
    ("tensordot: .* an axis twice", lambda: contractions.tensordot(V[:, None] * V, V[:, None] * V, [0, 0], [0, 1])),
    ("tensordot: .* an axis twice", lambda: contractions.tensordot(V[:, None] * V, V[:, None] * V, [0, 1], [1, -1])),
    ("bilinear: .* differ before their last axis", lambda: contractions.bilinear(X, X[:1], cd.ones(2, 4, 4))),
    ("take: index has dtype bool", lambda: scattering.take(V, V > 0)),
    ("ctc_loss: targets .* do not hold the lengths", lambda: ctc.ctc_loss(X, cd.ones(4).long(), [2] * 3, [1] * 3)),
    ("reciprocal: input is a str", lambda: unary.reciprocal("1")),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[message for message, _ in BAD_CALLS])
def test_a_bad_argument_gets_an_error_that_names_the_call(message, call):
    with pytest.raises((TypeError, ValueError, IndexError), match=f"^{message}"):
        call()
