"""Seeded attributes and shapes against ONNX Runtime, and what neither it nor ONNX's suite covers."""

import random

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import convdrop.onnx as ours
from cases import assert_same_bits
from onnx_models import model, node, noise, peer, session


def window(rng, dilated):
    rank = rng.choice([1, 2, 2, 3])
    kernel, strides = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(2))
    attributes = {"kernel_shape": kernel, "strides": strides}
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
        attributes["strides"] = list(map(min, kernel, strides))
    else:
        attributes["pads"] = [rng.randrange(taps) for taps in kernel * 2]
        attributes["dilations"] = [rng.randint(1, dilated) for _ in range(rank)]
    return noise(2, 4, *[rng.randint(5, 8) for _ in range(rank)]), attributes


def conv(rng):
    (x, attributes), group = window(rng, 2), rng.choice([1, 2, 4])
    return "Conv", [x, noise(8, 4 // group, *attributes["kernel_shape"]), noise(8)], attributes | {"group": group}


def conv_transpose(rng):
    (x, attributes), group = window(rng, 2), rng.choice([1, 2])
    if "pads" in attributes:
        attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
    return (
        "ConvTranspose",
        [x, noise(4, 3, *attributes["kernel_shape"]), noise(3 * group)],
        attributes | {"group": group},
    )


def max_pool(rng):
    x, attributes = window(rng, 2)
    more = {"storage_order": rng.randrange(2), "ceil_mode": rng.randrange(1 + ("pads" in attributes))}
    return "MaxPool", [x], attributes | more, 2


def average_pool(rng):
    x, attributes = window(rng, 2)
    more = {"count_include_pad": rng.randrange(2), "ceil_mode": rng.randrange(1 + ("pads" in attributes))}
    return "AveragePool", [x], attributes | more


def resize(rng):
    x, mode = noise(1, 2, rng.randint(2, 9), rng.randint(2, 9)), rng.choice(["nearest", "linear", "cubic"])
    modes = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    attributes = {"mode": mode, "coordinate_transformation_mode": rng.choice(modes)}
    if mode == "nearest":
        attributes["nearest_mode"] = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    # With other ratios, ONNX Runtime's float32 can put a place that is a tie on the wrong side of it.
    if mode == "nearest" or rng.random() < 0.5:
        scales = np.array([1, 1, *rng.choices([0.5, 2, 4] if mode == "nearest" else [0.7, 1.5, 2, 3], k=2)], np.float32)
        return "Resize", [x, None, scales], attributes
    return "Resize", [x, None, None, np.array([1, 2, rng.randint(1, 12), rng.randint(1, 12)])], attributes


def recurrent(rng):
    name, gates, count = rng.choice([("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    passes, attributes = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 3}
    shapes = [(5, 2, 4), (passes, gates * 3, 4), (passes, gates * 3, 3), (passes, gates * 6), (), (passes, 2, 3)]
    shapes += [(passes, 2, 3), (passes, 9)] * (name == "LSTM")
    inputs = [noise(*shape, seed=at) / 2 if at < 3 or rng.random() < 0.6 else None for at, shape in enumerate(shapes)]
    inputs[4] = None if inputs[4] is None else np.array([rng.randint(1, 5), 5], np.int32)
    if name != "RNN":
        attributes["input_forget" if name == "LSTM" else "linear_before_reset"] = rng.randrange(2)
    if rng.random() < 0.3:
        attributes["clip"] = 0.5
    if rng.random() < 0.3:
        attributes["activations"] = rng.choices(["Tanh", "Sigmoid", "Relu"], k=count * passes)
    return name, inputs, attributes, 2 + (name == "LSTM")


def slices(rng):
    ends = [-(2**63), -9, -5, -2, -1, 0, 1, 3, 5, 9]
    bounds = [np.array(rng.choices(ends, k=2)) for _ in range(2)]
    return "Slice", [noise(5, 2, 4), *bounds, np.array([-1, 0]), np.array(rng.choices([-3, -1, 1, 2], k=2))], {}


def padding(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    widths = np.array([rng.randint(-1 if mode == "constant" else 0, 2) for _ in range(6)])
    return "Pad", [noise(3, 4, 5), widths, np.array(1.5, np.float32)], {"mode": mode}


def integers(rng):
    name, dtype = rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Max"]), rng.choice([np.int32, np.int64, np.uint32])
    limits = np.iinfo(dtype)
    return (
        name,
        [np.array([rng.randint(limits.min, limits.max) >> shift or 1 for shift in (0, 0, 20)], dtype) for _ in "ab"],
        {},
    )


def built(name, inputs, attributes, outputs=1, constants=False):
    named = {f"in{at}": each for at, each in enumerate(inputs) if each is not None}
    feed = {"in0": inputs[0]} if constants else named
    names, results = (
        [f"in{at}" * (each is not None) for at, each in enumerate(inputs)],
        [f"y{n}" for n in range(outputs)],
    )
    weights = {key: each for key, each in named.items() if key not in feed}
    return model([node(name, names, results, **attributes)], feed, weights, results, opset=21), feed


@pytest.mark.parametrize(
    "make", [conv, conv_transpose, max_pool, average_pool, resize, recurrent, slices, padding, integers]
)
def test_seeded_cases_agree_with_onnx_runtime_and_have_one_result_frozen_or_not(make, seeds):
    for seed in seeds(60):
        case = make(random.Random(seed))
        proto, feed = built(*case, constants=seed % 3 > 0)
        results = session(proto).run(None, feed), session(proto, False).run(None, feed), peer(proto).run(None, feed)
        for frozen, eager, expected in zip(*results, strict=True):
            context = f"seed {seed}: {helper.printable_node(proto.graph.node[0])}"
            tolerance = 1e-4 * (expected.dtype.kind == "f")
            np.testing.assert_allclose(frozen, expected, tolerance, tolerance, err_msg=context, strict=True)
            assert frozen.tobytes() == eager.tobytes(), context


def test_a_recurrent_layer_gives_each_activation_its_own_parameters():
    inputs = [noise(*shape, seed=at) / 2 for at, shape in enumerate([(5, 2, 4), (2, 12, 4), (2, 12, 3)])]
    attributes = {
        "direction": "bidirectional",
        "hidden_size": 3,
        "activations": ["HardSigmoid", "Softsign", "LeakyRelu", "Affine", "ScaledTanh", "Elu"],
        "activation_alpha": [0.3, 0.1, 0.5, 1.5, 0.7],
        "activation_beta": [0.4, 0.2, 0.6],
    }
    proto, feed = built("LSTM", inputs, attributes)
    np.testing.assert_allclose(session(proto).run(None, feed)[0], peer(proto).run(None, feed)[0], 1e-4, 1e-5)


def result_of(name, *inputs, **attributes):
    proto, feed = built(name, inputs, attributes)
    return session(proto).run(None, feed)[0]


@pytest.mark.parametrize(
    ("name", "attributes"), [("InstanceNormalization", {}), ("GroupNormalization", {"num_groups": 2})]
)
def test_a_normalisation_of_constants_is_folded_with_the_same_bits(name, attributes):
    weights = {"x": noise(2, 4, 5, 5), "scale": noise(4, seed=1), "bias": noise(4, seed=2)}
    folded = session(model([node(name, list(weights), ["y"], **attributes)], None, weights))
    assert_same_bits(folded.run(None, {})[0], result_of(name, *weights.values(), **attributes))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_to_16_bits_rounds_every_tie_and_its_neighbours_to_nearest_even(dtype):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
        ties = (exact[:-1].astype(float) / 2 + exact[1:] / 2).astype(np.float32)
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), [65520, 3.4e38]], dtype="f4"
        )
        expected = x.astype(dtype).astype(np.float32)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [node("Cast", ["x"], ["h"], to=kind), node("Cast", ["h"], ["y"], to=TensorProto.FLOAT)]
    assert_same_bits(session(model(nodes, {"x": x})).run(None, {"x": x})[0], expected)


def test_integers_keep_all_their_bits():
    assert result_of("Pow", np.array([3, -7, 2]), np.array([39, 21, -1])).tolist() == [3**39, -(7**21), 0]
    assert result_of("ReduceProd", np.array([2**31 + 1, 2**31 - 3])).tolist() == [(2**31 + 1) * (2**31 - 3)]
    assert result_of("Cast", np.array([200, -129, 2**40 + 5]), to=TensorProto.INT8).tolist() == [-56, 127, 5]


@pytest.mark.parametrize("opset", [9, 10])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_oldest_resizing(opset, mode):
    feed, scales = {"x": noise(1, 2, 5, 4)}, np.array([1, 1, 0.6 if opset == 10 else 1.5, 2], np.float32)
    proto = model(
        [node("Resize" if opset == 10 else "Upsample", ["x", "s"], ["y"], mode=mode)], feed, {"s": scales}, opset=opset
    )
    np.testing.assert_allclose(session(proto).run(None, feed)[0], peer(proto).run(None, feed)[0], 1e-5, 1e-5)


def test_an_unknown_choice_is_named():
    with pytest.raises(ours.InvalidArgument, match="mode='mirror' is none of"):
        result_of("Pad", noise(3), np.array([1, 1]), mode="mirror")


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel"])
def test_a_scale_that_float32_cannot_hold_picks_the_pixels_that_were_meant(mode, rounding):
    # ONNX Runtime also takes a place for a tie if it is a step of float32 off, as 9 / 1.2 is. These have none such.
    for scale in (1 / 3, 2 / 3, 0.1, 0.7, 0.8, 1.6):
        inputs = [np.arange(30, dtype=np.float32).reshape(1, 1, 30), None, np.array([1, 1, scale], np.float32)]
        proto, feed = built("Resize", inputs, {"coordinate_transformation_mode": mode, "nearest_mode": rounding})
        assert_same_bits(session(proto).run(None, feed)[0], peer(proto).run(None, feed)[0])


def test_a_bound_with_an_axis_does_not_give_clip_one():
    assert result_of("Clip", np.array(1.5), np.array([0.0]), np.array([1.0])).tolist() == 1
