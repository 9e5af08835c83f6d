"""Every way into a converted model is routed: its methods, its graphs, its copies and what is added to it."""

import asyncio
import copy
import functools
import inspect
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import convdrop.torch as bridge
from torch_cases import assert_identical, converted_copy, is_routed, normal, small_network, uncovered

X = normal(2, 3, 8, 8, dtype=torch.float32)


class Mixin:
    def inherited(self):
        return is_routed()

    @property
    def inherited_property(self):
        return is_routed()


class Everything(Mixin, nn.Module):
    """Each of its methods tells whether it is routed."""

    def __init__(self):
        super().__init__()
        self.alias, self.with_arguments = self.compress, functools.partial(self._private, 1)
        self.closure = lambda: self and is_routed()

    def __call__(self):
        return is_routed()

    def __getitem__(self, key):
        return is_routed()

    def compress(self, quality=1):
        """Its own words."""
        return is_routed()

    def _private(self, argument):
        return is_routed()

    def train(self, mode=True):
        return is_routed()

    @torch.no_grad()
    def decorated(self):
        return is_routed()

    @staticmethod
    def static():
        return is_routed()

    @classmethod
    def of_the_class(cls):
        return is_routed()

    partly = functools.partialmethod(_private, 1)

    @property
    def computed(self):
        return is_routed()

    @functools.cached_property
    def computed_once(self):
        return is_routed()

    def stream(self):
        yield is_routed()
        yield is_routed()

    async def serve(self):
        await asyncio.sleep(0)
        return is_routed()

    async def serve_stream(self):
        await asyncio.sleep(0)
        yield is_routed()


async def collected(stream):
    return [(item, is_routed()) async for item in stream]


WAYS_IN = {
    **{
        name: lambda model, name=name: getattr(model, name)()
        for name in [
            "compress",
            "inherited",
            "train",
            "decorated",
            "static",
            "of_the_class",
            "partly",
            "alias",
            "with_arguments",
            "closure",
        ]
    },
    **{
        name: lambda model, name=name: getattr(model, name)
        for name in ("computed", "computed_once", "inherited_property")
    },
    "private": lambda model: model._private(0),
    "call": lambda model: model(),
    "index": lambda model: model[0],
    "generator": lambda model: [(item, is_routed()) for item in model.stream()] == [(True, False)] * 2,
    "coroutine": lambda model: asyncio.run(model.serve()),
    "asynchronous generator": lambda model: asyncio.run(collected(model.serve_stream())) == [(True, False)],
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_a_method_is_routed_on_the_converted_instance_alone(name):
    parent = bridge.convert(nn.Sequential(Everything()))
    assert [WAYS_IN[name](each) for each in (parent[0], Everything())] == [True, False]
    assert not is_routed()


def test_a_routed_method_looks_like_the_method():
    model = bridge.convert(Everything())
    assert list(inspect.signature(model.compress).parameters) == ["quality"]
    assert (model.compress.__name__, model.compress.__self__, type(model)) == ("compress", model, Everything)
    assert inspect.getdoc(model.compress) == "Its own words."


def test_a_decorated_generator_is_routed_and_passes_on_what_it_is_sent():
    @bridge.enabled()
    def echo():
        try:
            yield (yield is_routed()), is_routed()
        except KeyError:
            return is_routed()

    steps = echo()
    assert (next(steps), steps.send("sent"), is_routed()) == (True, ("sent", True), False)
    with pytest.raises(StopIteration, match="True"):
        steps.throw(KeyError())


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.analysis, self.norm, self.gain = (
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.Parameter(torch.ones(4, 4, 1, 1)),
        )
        self.register_buffer("logs", normal(4, 1, 1, dtype=torch.float32))

    def forward(self, x):
        return F.conv2d(self.norm(self.analysis(x)), self.gain).softmax(1) * self.logs.exp()

    def encode(self, x):
        return F.conv2d(x, self.analysis.weight), self.training

    def unsafe(self, x):
        return x.digamma()

    def reset_parameters(self):
        nn.init.normal_(self.gain)


def test_strict_checks_every_method_but_an_initialiser():
    model = bridge.convert(Codec(), strict=True)
    with pytest.raises(bridge.UncoveredError, match="digamma"):
        model.unsafe(X)
    model.apply(lambda module: module.reset_parameters())
    assert model.gain.std() > 0


class OwnState(Codec):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def __setstate__(self, state):
        self.__dict__ = state


class OwnCopies(Codec):
    def __deepcopy__(self, memo=None):
        duplicate = OwnCopies().train(self.training)
        duplicate.load_state_dict(self.state_dict())
        return duplicate

    def __copy__(self):
        return self.__deepcopy__()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "DataParallel": lambda model: model._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("kind", [Codec, OwnState, OwnCopies])
@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle", "torch.save"])
def test_a_copy_runs_its_own_methods_routed_and_checked(how, kind):
    model = bridge.convert(kind(), strict=True)
    duplicate = COPIES[how](COPIES[how](model))
    duplicate.training = False
    assert (duplicate.encode(X)[1], model.encode(X)[1]) == (False, True)
    assert uncovered(duplicate.encode, X) == uncovered(duplicate.analysis, X) == []
    with pytest.raises(bridge.UncoveredError):
        duplicate.unsafe(X)


def test_a_model_pickled_by_the_first_release_has_every_method_routed():
    """fixtures/converted.pt is `torch.save(convert(Codec().eval(), strict=True))`, after `manual_seed(0)`."""
    model = torch.load(Path(__file__).parents[1] / "fixtures/converted.pt", weights_only=False)
    plain = Codec().eval()
    plain.load_state_dict(model.state_dict())
    assert_identical(model(X), bridge.convert(plain)(X))
    assert uncovered(copy.deepcopy(model).encode, X) == uncovered(model.encode, X) == []
    with pytest.raises(bridge.UncoveredError):
        model.unsafe(X)


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("first", ["trace", "convert"])
def test_a_graph_module_and_its_copies_stay_converted(first, how):
    plain = Codec().eval()
    plain.logs = nn.Parameter(plain.logs)
    model = converted_copy(plain)
    traced = torch.fx.symbolic_trace(model) if first == "convert" else bridge.convert(torch.fx.symbolic_trace(plain))
    for each in (traced, COPIES[how](traced)):
        each.recompile()
        assert uncovered(each, X) == []
        assert_identical(each(X), model(X))


def test_a_trace_computes_its_constants_with_convdrop():
    model = bridge.convert(Codec().eval())
    traced = []
    assert "aten.exp" not in uncovered(lambda: traced.append(torch.fx.symbolic_trace(model)), ())
    assert_identical(traced[0](X), model(X))


def test_a_trace_that_would_dissolve_a_converted_part_is_refused():
    with pytest.raises(NotImplementedError, match="symbolic_trace: 1 is converted"):
        torch.fx.symbolic_trace(nn.Sequential(nn.Identity(), bridge.convert(Codec())))
    assert uncovered(torch.fx.symbolic_trace(nn.Sequential(bridge.convert(nn.Conv2d(3, 3, 1)))), X) == []


def exportable():
    image = nn.GroupNorm(2, 8), nn.ReflectionPad2d(1), nn.Upsample(scale_factor=1.5), nn.AdaptiveAvgPool2d(2)
    rows = nn.LayerNorm(5), nn.SiLU(), nn.LogSoftmax(1), nn.Softmax(1)
    network = small_network()
    return nn.Sequential(*network[:4], *image, nn.Conv2d(8, 4, 1), nn.Flatten(), network[-1], *rows).eval()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["module", "decomposed", "unflattened"])
def test_an_exported_module_is_routed_as_the_model_is(form):
    plain = exportable()
    program = torch.export.export(plain, (X,))
    with pytest.raises(TypeError, match=r"ExportedProgram.*\.module\(\)"):
        bridge.convert(program)
    if form == "decomposed":
        program = program.run_decompositions()
    model = bridge.convert(torch.export.unflatten(program) if form == "unflattened" else program.module(), strict=True)
    with torch.no_grad():
        # PyTorch cannot make a deep copy of an unflattened module.
        for each in (model, copy.copy(model) if form == "unflattened" else copy.deepcopy(model)):
            assert uncovered(each, X) == []
            torch.testing.assert_close(each(X), plain(X))
            if form != "decomposed":
                assert_identical(each(X), converted_copy(plain)(X))


def test_a_part_that_is_added_later_is_converted():
    model = bridge.convert(nn.Sequential(nn.Identity()), strict=True)
    model.head = Codec()
    model.append(nn.Sequential(Codec()))
    assert uncovered(model.head.encode, X) == uncovered(model[2][0].encode, X) == []


def removed_parametrization(layer):
    parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("first", ["convert", "wrap"])
@pytest.mark.parametrize(
    ("wrap", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (parametrizations.weight_norm, removed_parametrization),
        (parametrizations.spectral_norm, removed_parametrization),
    ],
)
def test_making_a_computed_weight_permanent_changes_no_output(wrap, remove, first):
    torch.manual_seed(0)
    layer, x = nn.Conv1d(32, 32, 7), normal(1, 32, 40, dtype=torch.float32)
    layer = (wrap(bridge.convert(layer)) if first == "convert" else bridge.convert(wrap(layer))).eval()
    before = layer(x)
    remove(layer)
    assert_identical(layer(x), before)
    assert uncovered(layer, x) == []
