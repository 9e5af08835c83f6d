"""Builds and calls reference.cpp."""

import ctypes
import functools
import math
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "reference.so")
        flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        subprocess.run([*compiler, *flags, Path(__file__).with_name("reference.cpp"), "-o", target], check=True)
        return ctypes.CDLL(str(target))


def _pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def _convolve(name, layer, a, b, shape):
    def three(values, filler):
        return [filler] * (3 - len(values)) + list(values)

    sizes = [layer.batch, layer.groups, layer.channels, layer.outs]
    sizes += three(layer.size, 1) + three(layer.output_size, 1) + three(layer.kernel, 1)
    sizes += three(layer.stride, 1) + three(layer.padding, 0) + three(layer.dilation, 1)
    sizes, a, b, out = np.array(sizes, np.int64), a.copy("C"), b.copy("C"), np.empty(shape, a.dtype)
    getattr(library(), f"{name}_{a.dtype}")(*map(_pointer, (sizes, a, b, out)))
    return out


def _add_bias(out, bias):
    with np.errstate(invalid="ignore"):
        return out if bias is None else out + bias.reshape(-1, *[1] * (out.ndim - 2))


def conv_forward(layer, x, w, bias=None):
    return _add_bias(_convolve("forward", layer, x, w, layer.output_shape), bias)


def conv_input_grad(layer, g, w, bias=None):
    return _add_bias(_convolve("input_grad", layer, g, w, layer.input_shape), bias)


def conv_weight_grad(layer, x, g):
    return _convolve("weight_grad", layer, x, g, layer.weight_shape)


def sum_axes(x, axes):
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*kept, *sorted(axes)).copy("C")
    out = np.empty([x.shape[axis] for axis in kept], x.dtype)
    counts = map(ctypes.c_int64, (out.size, math.prod(x.shape[axis] for axis in axes)))
    getattr(library(), f"sum_rows_{x.dtype}")(*counts, _pointer(rows), _pointer(out))
    return out
