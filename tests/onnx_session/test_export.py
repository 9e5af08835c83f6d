"""A converted model exports as the plain one does, and a session then has its bits."""

import copy
import runpy
import threading
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import convdrop.torch as bridge
from cases import assert_same_bits
from examples import TOOLS
from onnx_models import noise, peer, programs, session

pytestmark = pytest.mark.filterwarnings("ignore")
MODELS = runpy.run_path(str(TOOLS / "bench/workloads/models.py"))
WITHOUT_FOLDING = {True: {"optimize": False}, False: {"do_constant_folding": False}}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.InstanceNorm2d(8, affine=True), nn.Hardswish()),
            *(nn.ConvTranspose2d(8, 8, 2, 2), nn.LeakyReLU(), nn.AvgPool2d(2), nn.SiLU(), nn.PReLU(8), nn.ELU()),
        )
        self.head = nn.Sequential(
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 5), nn.GELU(), nn.LogSoftmax(1))
        )
        self.stem(torch.randn(4, 3, 8, 8))
        self.stem[1].weight.data.normal_()
        self.eval()

    @property
    def gain(self):
        return self.stem[1].weight.mean()

    def forward(self, x):
        h = self.stem(x)
        return self.head(h + self.block(h) * self.gain)


X = torch.from_numpy(noise(2, 3, 16, 16))


def exported(module, x, path, dynamo, **options):
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False, **options)
    return onnx.load(path)


def nodes_of(proto):
    return [(each.op_type, each.input, each.output, each.attribute) for each in proto.graph.node]


OLD_DYNAMO = pytest.mark.skipif(torch.__version__ < "2.11", reason="it cannot trace a subclass of property")


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=OLD_DYNAMO)])
def test_torch_export_gives_the_plain_graph(strict):
    def code_of(module):
        return torch.export.export(module, (X,), strict=strict).graph_module.code

    converted = bridge.convert(Network(), strict=True)
    before, expected = converted(X), code_of(Network())
    assert code_of(converted) == expected
    with nullcontext() if strict else bridge.enabled(strict=True):
        assert code_of(converted) == expected
    assert_same_bits(converted(X).detach().numpy(), before.detach().numpy())


def test_another_thread_does_not_lose_its_routing_during_an_export():
    found = []

    class Meanwhile(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=lambda: found.append(bridge._compat.is_exporting()))
            thread.start(), thread.join()
            found.append(bridge._compat.is_exporting())
            return x + 1

    torch.export.export(Meanwhile(), (X,), strict=False)
    assert found == [False, True]


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_converted_model_exports_the_plain_graph_and_a_session_has_its_bits(dynamo, tmp_path):
    converted, options = bridge.convert(Network(), strict=True), {"opset_version": 20, **WITHOUT_FOLDING[dynamo]}
    plain = exported(Network(), X, tmp_path / "plain.onnx", dynamo, **options)
    assert nodes_of(exported(converted, X, tmp_path / "converted.onnx", dynamo, **options)) == nodes_of(plain)
    assert_same_bits(session(tmp_path / "converted.onnx").run(None, {"x": X.numpy()})[0], converted(X).detach().numpy())


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_have_the_converted_bits(kind, tmp_path):
    layer, x = kind(4, 6, 2, bidirectional=True).eval(), torch.from_numpy(noise(5, 1, 4))
    found = session(exported(layer, x, tmp_path / "m.onnx", False)).run(None, {"x": x.numpy()})[0]
    assert_same_bits(found, bridge.convert(layer)(x)[0].detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", MODELS["NETWORKS"])
@torch.no_grad()
def test_the_benchmarks_networks(name, dynamo, tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("diffusers"), pytest.importorskip("monai")
    (module, x), path = MODELS["build"](name), tmp_path / "m.onnx"
    converted, feed = bridge.convert(copy.deepcopy(module)).eval(), {"x": x.numpy()}
    exported(converted, x, path, dynamo)
    running = session(path)
    (found,), (expected,) = running.run(None, feed), peer(path).run(None, feed)
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    assert programs(running) == [1]
    if name in ("ResNet-50", "MobileNetV2"):
        exported(converted, x, path, dynamo, **WITHOUT_FOLDING[dynamo])
        assert_same_bits(session(path).run(None, feed)[0], converted(x).numpy())
