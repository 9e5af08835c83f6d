"""Values, gradients and accuracy, with PyTorch in float64 as the oracle."""

import numpy as np
import pytest
import torch

import convdrop as cd
from cases import Layer, pick, random_layer


def value_and_gradients(library, convolve, operands, cotangent):
    leaves = [library.from_numpy(array).requires_grad_() for array in operands]
    result = convolve(*leaves, functions=library.nn.functional)
    gradients = library.autograd.grad(result, leaves, library.from_numpy(cotangent))
    return [value.detach().numpy() for value in (result, *gradients)]


@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients_agree_in_float64(transposed, seeds):
    for seed in seeds(150):
        rng = np.random.default_rng(seed)
        layer = random_layer(rng)
        x, w, g = layer.operands(rng, np.float64)
        convolve, x, g = (layer.transposed, g, x) if transposed else (layer.forward, x, g)
        operands = [x, w, rng.standard_normal(g.shape[1])][: pick(rng, [2, 3])]
        for ours, theirs in zip(*(value_and_gradients(lib, convolve, operands, g) for lib in (cd, torch)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-11, err_msg=str(layer), strict=True)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "options"),
    [
        ("conv1d", (2, 3, 9), (4, 3, 4), {"padding": "same"}),
        ("conv2d", (2, 3, 9, 8), (4, 3, 2, 3), {"padding": "same", "dilation": (3, 2)}),
        ("conv3d", (3, 5, 6, 7), (4, 3, 2, 1, 4), {"padding": "same"}),
        ("conv2d", (3, 9, 8), (4, 3, 3, 3), {"padding": "valid", "stride": [2]}),
        ("conv_transpose1d", (4, 7), (4, 3, 4), {"stride": 2, "padding": 1}),
        ("conv_transpose2d", (2, 4, 5, 5), (4, 3, 3, 3), {"dilation": 3, "output_padding": (2, 1), "groups": 2}),
        ("conv_transpose2d", (2, 4, 5, 5), (4, 3, 1, 1), {"dilation": 3, "output_padding": 2}),
        ("conv_transpose3d", (1, 2, 3, 4, 5), (2, 3, 1, 2, 3), {"stride": 3, "padding": 2, "output_padding": 2}),
    ],
)
def test_named_padding_output_padding_and_unbatched_input(name, x_shape, w_shape, options):
    def convolve(x, w, functions):
        return getattr(functions, name)(x, w, **options)

    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(shape) for shape in (x_shape, w_shape)]
    g = rng.standard_normal(convolve(*operands, cd.nn.functional).shape)
    for ours, theirs in zip(*(value_and_gradients(lib, convolve, operands, g) for lib in (cd, torch)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12, strict=True)


ACCURACY = {
    "1024 channels": Layer.of(2, 1024, 1024, (7, 7), 3, padding=1),
    "32x8x112x112": Layer.of(32, 8, 8, (112, 112), 3, padding=1),
    "depthwise": Layer.of(8, 1, 1, (56, 56), 7, padding=3, groups=16),
    "stem": Layer.of(4, 3, 64, (112, 112), 7, stride=2, padding=3),
}


@pytest.mark.parametrize("signed", [True, False], ids=["normal", "positive"])
@pytest.mark.parametrize("name", ACCURACY)
def test_float32_error_is_under_3e_6_in_all_passes(name, signed):
    layer = ACCURACY[name]
    x, w, g = (array if signed else abs(array) for array in layer.operands(np.random.default_rng(0), np.float32))
    found = value_and_gradients(cd, layer.forward, [x, w], g)
    exact = value_and_gradients(torch, layer.forward, [x.astype(float), w.astype(float)], g.astype(float))
    errors = [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, exact, strict=True)]
    print(name, "forward, input gradient, weight gradient:", *(f"{error:.1e}" for error in errors))
    assert max(errors) < 3e-6
