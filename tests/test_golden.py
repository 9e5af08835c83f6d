"""The bits of this numerics version. If a hash here must change, NUMERICS_VERSION must rise."""

import json
from pathlib import Path
from types import SimpleNamespace

import convdrop as cd
import convdrop.nn.functional as F
import golden
import reference
from cases import Layer

PINNED = json.loads(Path(__file__).with_name("golden.json").read_text())


def dropout(x, p, seed, sample_offset, channels=False):
    return (F.dropout2d if channels else F.dropout)(x, p, generator=cd.Generator(seed), sample_offset=sample_offset)


CONVDROP = SimpleNamespace(
    conv_forward=Layer.forward,
    conv_input_grad=Layer.input_grad,
    conv_weight_grad=Layer.weight_grad,
    sum_axes=lambda x, axes: cd.from_numpy(x).sum(axes),
    dropout=dropout,
    rand=lambda count, dtype, seed: cd.rand(count, dtype=dtype, generator=cd.Generator(seed)),
    randn=lambda count, dtype, seed: cd.randn(count, dtype=dtype, generator=cd.Generator(seed)),
)


def test_the_reference_gives_the_pinned_hashes():
    assert {"numerics_version": cd.NUMERICS_VERSION, "sha256": golden.hashes(reference)} == PINNED


def test_the_kernels_give_the_pinned_hashes(isa, threads):
    assert golden.hashes(CONVDROP) == PINNED["sha256"]
