"""The bits of this numerics version. If a hash here must change, NUMERICS_VERSION must rise."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import convdrop as cd
import convdrop.nn.functional as F
import golden
import reference
from cases import Layer
from devices import tensor_on

PINNED = json.loads(Path(__file__).with_name("golden.json").read_text())


def dropout(x, p, seed, sample_offset, channels=False):
    return (F.dropout2d if channels else F.dropout)(x, p, generator=cd.Generator(seed), sample_offset=sample_offset)


def convdrop_on(device):
    def there(function):
        def call(*arguments, **options):
            moved = (tensor_on(device, each) if isinstance(each, np.ndarray) else each for each in arguments)
            result = function(*moved, **options)
            assert result.device == device
            return result.cpu().numpy()

        return call

    def drawn(function):
        return there(
            lambda count, dtype, seed: function(count, dtype=dtype, generator=cd.Generator(seed), device=device)
        )

    return SimpleNamespace(
        conv_forward=there(Layer.forward),
        conv_input_grad=there(Layer.input_grad),
        conv_weight_grad=there(Layer.weight_grad),
        sum_axes=there(cd.Tensor.sum),
        dropout=there(dropout),
        rand=drawn(cd.rand),
        randn=drawn(cd.randn),
    )


def test_the_reference_gives_the_pinned_hashes():
    assert {"numerics_version": cd.NUMERICS_VERSION, "sha256": golden.hashes(reference)} == PINNED


def test_the_kernels_give_the_pinned_hashes(device, threads):
    assert golden.hashes(convdrop_on(device)) == PINNED["sha256"]
