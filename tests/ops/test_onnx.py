"""The node cases that the onnx package generates, mapped onto the public API."""

import importlib
import math
import re
from pathlib import Path

import numpy as np
import pytest
from onnx.backend.test.case import node as generated
from onnx.helper import get_attribute_value

import convdrop as cd
import convdrop.nn.functional as F

# Each module registers its cases on import. `collect_testcases` would generate those of every operator.
for path in Path(generated.__file__).parent.glob("*.py"):
    if re.fullmatch("conv|convtranspose|maxpool|averagepool|batch_?norm.*", path.stem):
        importlib.import_module(f"{generated.__name__}.{path.stem}")
CASES = {case.name: case for case in generated._NodeTestCases}


class Window:
    def __init__(self, attributes, kernel):
        self.rank = len(kernel)
        self.stride, self.dilation = (attributes.get(name, [1] * self.rank) for name in ("strides", "dilations"))
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, self.dilation, strict=True)]
        self.auto_pad, pads = attributes.get("auto_pad", b"NOTSET"), attributes.get("pads", [0] * 2 * self.rank)
        self.pads = list(zip(pads[: self.rank], pads[self.rank :], strict=True))

    def share(self, totals):
        halves = [(total // 2, total - total // 2) for total in totals]
        self.pads = halves if self.auto_pad == b"SAME_UPPER" else [pair[::-1] for pair in halves]

    def cover(self, size):
        """auto_pad, for a window that slides over `size`."""
        if self.auto_pad.startswith(b"SAME"):
            axes = zip(size, self.stride, self.spans, strict=True)
            self.share([max((math.ceil(n / step) - 1) * step + span - n, 0) for n, step, span in axes])
        return self

    def padded(self, x, value=0, sign=1):
        return F.pad(x, [sign * side for pair in self.pads[::-1] for side in pair], value=value)


def conv(attributes, x, w, bias=None):
    window = Window(attributes, w.shape[2:]).cover(x.shape[2:])
    function = getattr(F, f"conv{window.rank}d")
    return [function(window.padded(x), w, bias, window.stride, 0, window.dilation, attributes.get("group", 1))]


def conv_transpose(attributes, x, w):
    window = Window(attributes, w.shape[2:])
    options = attributes.get("output_padding", 0), attributes.get("group", 1), window.dilation
    whole = getattr(F, f"conv_transpose{window.rank}d")(x, w, None, window.stride, 0, *options)
    same = [n * step for n, step in zip(x.shape[2:], window.stride, strict=True)]
    if wanted := attributes.get("output_shape", same if window.auto_pad.startswith(b"SAME") else None):
        totals = [n - goal for n, goal in zip(whole.shape[2:], wanted, strict=True)]
        window.share(totals)
        # An output_shape that is larger grows at its end, as output_padding does.
        window.pads = [(0, total) if total < 0 else pair for total, pair in zip(totals, window.pads, strict=True)]
    return [window.padded(whole, sign=-1)]


def without_windows_in_the_padding(y, size, window):
    axes = zip(size, window.pads, window.stride, strict=True)
    return y[(..., *(slice(math.ceil((n + before) / step)) for n, (before, _), step in axes))]


def max_pool(attributes, x):
    kernel, size = attributes["kernel_shape"], x.shape[2:]
    window = Window(attributes, kernel).cover(size)
    padded, options = window.padded(x.double(), -np.inf), (window.dilation, bool(attributes.get("ceil_mode")), True)
    found = getattr(F, f"max_pool{window.rank}d")(padded, kernel, window.stride, 0, *options)
    y, indices = (without_windows_in_the_padding(each, size, window) for each in found)
    places = cd.arange(math.prod(size), device=x.device)
    places = places.view(size[::-1]).T if attributes.get("storage_order") else places.view(size)
    return [y.to(x.dtype), window.padded(places).flatten()[indices]]


def average_pool(attributes, x):
    kernel, size = attributes["kernel_shape"], x.shape[2:]
    window = Window(attributes, kernel).cover(size)
    counted = attributes.get("count_include_pad", 0)

    def total(values, past_the_end):
        if max(window.dilation) == 1:
            return getattr(F, f"avg_pool{window.rank}d")(
                values, kernel, window.stride, 0, bool(attributes.get("ceil_mode"))
            )
        # Like PyTorch's, average pooling has no dilation. A depthwise convolution with ones does.
        axes = zip(values.shape[2:], window.spans, window.stride, strict=True)
        extra = [
            side
            for n, span, step in list(axes)[::-1]
            for side in (0, (span - n) % step * attributes.get("ceil_mode", 0))
        ]
        ones = cd.ones(x.shape[1], 1, *kernel, device=x.device)
        return getattr(F, f"conv{window.rank}d")(
            F.pad(values, extra, value=past_the_end), ones, None, window.stride, 0, window.dilation, len(ones)
        )

    return [
        without_windows_in_the_padding(
            total(window.padded(x), 0) / total(window.padded(cd.ones_like(x), counted), counted), size, window
        )
    ]


def batch_norm(attributes, x, weight, bias, mean, variance):
    training, kept = bool(attributes.get("training_mode")), attributes.get("momentum", 0.9)
    new_mean, new_variance, count = mean.clone(), variance.clone(), x.numel() // len(mean)
    y = F.batch_norm(x, new_mean, new_variance, weight, bias, training, 1 - kept, attributes.get("epsilon", 1e-5))
    # ONNX's running variance is the biased one.
    return [y, new_mean, (variance * kept).lerp(new_variance, (count - 1) / count)]


NODES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
}


def test_no_kind_of_case_is_missing():
    kinds = [case.model.graph.node[0].op_type for case in CASES.values()]
    assert set(kinds) == set(NODES)
    assert kinds.count("Conv") + kinds.count("ConvTranspose") >= 17


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    case = CASES[name]
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {each.name: get_attribute_value(each) for each in node.attribute}
    found = NODES[node.op_type](attributes, *(cd.tensor(each, device=device) for each in inputs))
    for ours, expected in zip(found[: len(outputs)], outputs, strict=True):
        np.testing.assert_allclose(ours.cpu().numpy(), expected, case.rtol, case.atol, strict=True)
