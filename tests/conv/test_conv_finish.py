"""A finished convolution, packed ahead of time or not, has the bits of the reference followed by each operator."""

import numpy as np
import pytest

import convdrop as cd
import reference
from cases import DTYPES, Layer, assert_same_bits, guarded, laid_out, pick, random_layer
from convdrop._backend import HOST
from convdrop._backend.cpu import conv, finish, requests
from convdrop._backend.cpu.in_python import Placed
from convdrop._backend.cpu.planner import Lanes, running_family
from convdrop._backend.protocol import Value
from convdrop._native import cache
from kernel_cases import (
    depthwise_3x3_layer,
    depthwise_nhwc_layer,
    direct_layer,
    geometry_of,
    short_reduction_layer,
    small_tuning,
)

WRITABLE = ["default", "channels_last", "permuted", "sliced", "reversed", "misaligned"]


def operand(array):
    if not isinstance(array, np.ndarray):
        return array
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Placed(array.ctypes.data, array.shape, strides, cd.float32 if array.itemsize == 4 else cd.float64)


def as_chain(links):
    return tuple((name, tuple(map(operand, operands))) for name, operands in links)


def channel_slice(values, rng):
    """Channels-last, and part of a wider tensor whose other channels are NaN."""
    wide = np.full((len(values), values.shape[1] + 5, *values.shape[2:]), np.nan, values.dtype)
    view = laid_out(wide, "channels_last", rng)[:, 2:-3]
    view[...] = values
    return view


def arranged(values, layout, rng):
    return channel_slice(values, rng) if layout == "channel slice" else laid_out(values, layout, rng)


def random_links(rng, shape, dtype, layout):
    """Mostly the stages of an epilogue in their order, and then others."""

    def per_channel():
        values = rng.standard_normal((shape[1], *[1] * (len(shape) - 2))).astype(dtype)
        return laid_out(values, pick(rng, ["default"] * 9 + ["sliced"]), rng)

    def full():
        other = pick(rng, [*WRITABLE, "broadcast"])
        return arranged(rng.standard_normal(shape).astype(dtype), pick(rng, [layout] * 4 + [other]), rng)

    def factor():
        return per_channel() if rng.random() < 0.6 else pick(rng, [0.0, -0.0, 0.3, -2])

    stages = [
        [
            lambda v: ("normalize", (v, per_channel(), per_channel(), factor())),
            lambda v: (pick(rng, ["mul", "add", "sub"]), pick(rng, [(v, factor()), (factor(), v)])),
        ],
        [lambda v: ("add", pick(rng, [(v, full()), (full(), v)]))],
        [
            lambda v: ("relu", (v,)),
            lambda v: ("clamp", (v, *pick(rng, [(0.0, 6.0), (-0.0, 0.5), (1, -1), (np.nan, 1.0), (-np.inf, 0.0)]))),
            lambda v: ("leak", (v, v, pick(rng, [0.1, -3.0, per_channel()]))),
        ],
        [
            lambda v: (pick(rng, ["gelu", "tanh", "sigmoid"]), (v,)),
            lambda v: ("gated", (Value(int(rng.integers(v.number + 1))), v)),
            lambda v: ("mul", (v, full())),
        ],
    ]
    chosen = [pick(rng, stage) for stage in stages if rng.random() < 0.55]
    if rng.random() < 0.15:
        rng.shuffle(chosen)
    return [make(Value(number)) for number, make in enumerate(chosen)]


def one_at_a_time(biased, links):
    values = [biased]
    for name, operands in links:
        out = np.empty_like(biased)
        given = [operand(values[each.number] if type(each) is Value else each) for each in operands]
        HOST.elementwise(name, operand(out).dtype, operand(out), given)
        values.append(out)
    return values[-1]


def run_packed(packed, out, source, links):
    memory = guarded(packed.size + -packed.size % 64, at_end=True)
    memory[...] = 0xFF
    packed.pack(memory.ctypes.data)
    arrays = [each for _, operands in links for each in operands if isinstance(each, np.ndarray)]
    packed.step(*[each.ctypes.data for each in (out, source, memory, *arrays)])


def assert_finishes_match(layer, rng, context):
    """Returns the strategy that ran packed, if any."""
    dtype, is_forward = pick(rng, DTYPES), rng.random() < 0.7
    x, w, g = layer.operands(rng, dtype)
    if rng.random() < 0.15:
        pick(rng, [x, w, g]).flat[pick(rng, [0, -1])] = pick(rng, [np.inf, np.nan])
    source, shape = (x, g.shape) if is_forward else (g, x.shape)
    layout = pick(rng, ["channels_last"] * 3 + ["default", "default", "channel slice", pick(rng, WRITABLE)])
    source = arranged(source, pick(rng, [layout] * 4 + ["default"]), rng)
    w = laid_out(w, pick(rng, WRITABLE), rng)
    bias = laid_out(rng.standard_normal(shape[1]).astype(dtype), pick(rng, WRITABLE), rng)
    bias = pick(rng, [bias, bias, None])
    links = random_links(rng, shape, dtype, layout)
    biased = (reference.conv_forward if is_forward else reference.conv_input_grad)(layer, source, w, bias)
    expected, primitive = one_at_a_time(biased, links), conv.FORWARD if is_forward else conv.INPUT_GRAD
    context = f"{layer} {primitive} {layout} {[name for name, _ in links]} {context}"

    out = arranged(np.full(shape, 7, dtype), layout, rng)
    arguments = *map(operand, (out, source, w, bias)), geometry_of(layer), as_chain(links)
    primitive(*arguments)
    assert_same_bits(out, expected, context)
    packed = conv.packed(primitive, *arguments)
    if packed is None:
        return None
    out[...] = 7
    run_packed(packed, out, source, links)
    assert_same_bits(out, expected, f"{packed.description} {context}")
    if layout == "channel slice":
        beside = np.lib.stride_tricks.as_strided(out, (len(out), shape[1] + 3, *shape[2:]))[:, -3:]
        assert np.isnan(beside).all(), context
    return packed.description.split()[0]


def random_case(rng):
    cd.set_num_threads(pick(rng, [1, 2, 3]))
    lanes = pick(rng, [None, Lanes.CHANNELS, *Lanes])
    HOST.tuning = pick(rng, [running_family(), small_tuning(rng, lanes), small_tuning(rng, lanes)])
    special = [depthwise_3x3_layer, depthwise_nhwc_layer, direct_layer, short_reduction_layer]
    return pick(rng, special)(rng) if rng.random() < 0.4 else random_layer(rng, 200_000)


def test_finished_layers_match_the_reference(isa, seeds):
    ran = set()
    for seed in seeds(400):
        rng = np.random.default_rng([seed, 1100])
        ran.add(assert_finishes_match(random_case(rng), rng, f"seed {seed}"))
    lanes = {f"igemm_{kind}_lanes" for kind in ("channel", "point", "group")}
    assert ran >= lanes | {"depthwise_3x3"} | (set() if isa == "scalar" else {"igemm_packed", "depthwise_nhwc"})


def test_a_transposed_layer_to_one_channel_is_finished(isa):
    layer, rng = Layer.of(2, 1, 7, (101,), 8, 4, 3), np.random.default_rng(0)
    x, w, g = layer.operands(rng, np.float32)
    out, links = np.empty_like(x), [("add", (Value(0), x)), ("tanh", (Value(1),))]
    with requests.watching() as seen:
        conv.INPUT_GRAD(operand(out), operand(g), operand(w), None, geometry_of(layer), as_chain(links))
    assert seen[0].plan.strategy == "phases_as_channels"
    assert_same_bits(out, one_at_a_time(reference.conv_input_grad(layer, g, w), links))


def packed_for(layer, w, bias=None, **options):
    rng = np.random.default_rng(0)
    x, y = (laid_out(np.zeros(s, w.dtype), "channels_last", rng) for s in (layer.input_shape, layer.output_shape))
    return conv.packed(conv.FORWARD, *map(operand, (y, x, w, bias)), geometry_of(layer), (), **options)


@pytest.mark.parametrize(
    ("channels", "out_channels", "kernel", "groups"),
    [(64, 200, 3, 1), (300, 1000, 1, 1), (16, 24, 3, 3), (1, 1, 7, 48)],
)
def test_shapes_and_thread_counts_share_packed_bytes(isa, channels, out_channels, kernel, groups):
    rng, found = np.random.default_rng(0), {}
    w = rng.standard_normal((groups * out_channels, channels, kernel, kernel)).astype(np.float32)
    bias = rng.standard_normal(len(w)).astype(np.float32)
    for batch, side, threads in (1, 7, 1), (1, 14, 2), (3, 9, 7), (2, 40, 2):
        cd.set_num_threads(threads)
        packed = packed_for(
            Layer.of(batch, channels, out_channels, (side, side), kernel, 1, kernel // 2, 1, groups), w, bias
        )
        memory = guarded(packed.size, at_end=False)
        memory[...] = side
        packed.pack(memory.ctypes.data)
        assert np.array_equal(found.setdefault(packed.key, memory), memory)
    assert len(found) == 1 or isa == "scalar"


def test_weights_are_read_only_where_padding_would_be_skipped(isa):
    w = np.ones((64, 64, 3, 3), np.float32)
    padded, unpadded = (Layer.of(1, 64, 64, (7, 7), 3, padding=padding) for padding in (1, 0))
    HOST.tuning = small_tuning(np.random.default_rng(1), Lanes.CHANNELS)
    assert (packed_for(padded, w).finite, packed_for(unpadded, w).finite) == (True, None)
    w[-1, -1, -1, -1] = np.inf
    assert (packed_for(padded, w).finite, packed_for(padded, w, finite=True).finite) == (False, True)


def test_common_chains_become_epilogues():
    out = operand(np.zeros((2, 5, 5, 32), np.float32).transpose(0, 3, 1, 2))
    vector, v = operand(np.zeros((32, 1, 1), np.float32)), Value
    chains = [
        (("normalize", (v(0), vector, vector, vector)), ("add", (out, v(1))), ("relu", (v(2),))),
        (("mul", (vector, v(0))), ("add", (v(1), out))),
        (("mul", (v(0), 0.5)), ("clamp", (v(1), 0.0, 6.0))),
        (("leak", (v(0), v(0), 0.1)),),
    ]
    for chain in chains:
        assert finish._longest_epilogue(chain, out).links == len(chain)
        assert conv.can_finish(out, chain)
    assert not conv.can_finish(out, (("add", (v(0), operand(np.zeros(out.shape, np.float32)))),))
    assert not conv.can_finish(out, tuple(("relu", (v(number),)) for number in range(17)))


def test_steps_are_cached_by_the_bits_of_their_numbers():
    layer = Layer.of(1, 3, 16, (4, 4), 1)
    x, w, y = layer.operands(np.random.default_rng(0), np.float32)
    arguments = operand(y), operand(x), operand(w), None, geometry_of(layer)
    cache.clear()
    steps = [conv.FORWARD.prepare(*arguments, (("mul", (Value(0), number)),)) for number in (0.0, -0.0, 0.0)]
    assert steps[0] is steps[2] is not steps[1]
    assert cache.bytes_held() > sum(step.__sizeof__() for step in steps[:2]) > 4096
