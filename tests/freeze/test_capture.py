"""A frozen model repeats what the model does, or refuses it by name. Nothing is baked in."""

import copy
import dataclasses
import functools
import random
import threading
import weakref
from collections import OrderedDict, UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import convdrop as cd
from frozen_cases import assert_same, both_libraries, check, eager, freeze, network, noise

pytestmark = both_libraries


def images(m):
    return lambda seed: (noise(m, 2, 3, 8, 8, seed=seed),)


def module_of(m, forward, **attributes):
    model = type("Model", (m.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval()


def test_a_module_has_the_bits_of_its_eager_calls(m, isa, threads):
    check(m, network(m), images(m))


def test_float64_and_integers(m):
    model = network(m).double()
    check(m, lambda x: model(x).argmax(1) * 3 + (x > 0).sum(), lambda s: (noise(m, 2, 3, 8, 8, seed=s, dtype=float),))


KINDS = {
    "module": lambda model: model,
    "closure": lambda model: lambda x: model(x),
    "method": lambda model: model.forward,
    "partial": lambda model: functools.partial(lambda inner, x: inner(x), model),
    "default": lambda model: lambda x, inner=model: inner(x),
    "global": lambda model: eval("lambda x: models[0](x)", {"models": [model], "__name__": "script"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_copied(m, kind):
    model, x = network(m), noise(m, 1, 3, 8, 8)
    expected, frozen = eager(m, model, x), freeze(m, KINDS[kind](model))
    with m.no_grad():
        for each in model.parameters():
            each.zero_()
    assert_same(frozen(x), expected)


def through(function):
    return lambda owner, x: function(x)


# How a model holds its layer, and how it gets from that to something to call.
LINKS = {
    "closure": (lambda model: through(model.layer), lambda link: functools.partial(link, None)),
    "partial": (lambda model: functools.partial(through(model.layer), None), lambda link: link),
    "patched method": (lambda model: MethodType(through(model.layer), model), lambda link: link),
    "built-in method": (lambda model: {0: model.layer}.get, lambda link: link(0)),
    "cached method": (lambda model: functools.lru_cache(model.get), lambda link: link()),
    "weak reference": (lambda model: weakref.ref(model.layer), lambda link: link()),
    "list": (lambda model: [(lambda: model.layer,)], lambda link: link[0][0]()),
    "set": (lambda model: {lambda: model.layer}, lambda link: min(link)()),
    "named tuple": (lambda model: namedtuple("Link", "get")(lambda: model.layer), lambda link: link.get()),
    "UserDict": (lambda model: UserDict(get=lambda: model.layer), lambda link: link["get"]()),
}


@pytest.mark.parametrize("kind", LINKS)
def test_a_link_within_the_model_leads_to_the_copy(m, kind):
    (make, follow), x = LINKS[kind], noise(m, 2, 4)
    model = module_of(m, lambda self, x: follow(self.link)(x), layer=m.nn.Linear(4, 4))
    type(model).get = lambda self: self.layer
    link = model.link = make(model)
    expected, frozen = eager(m, model, x), freeze(m, model)
    with m.no_grad():
        model.layer.weight.zero_()
    assert_same(frozen(x), expected)
    assert model.link is link
    assert_same(eager(m, model, x), eager(m, model.layer, x))


def test_a_cached_table_may_be_among_the_results(m):
    class Model(m.nn.Linear):
        @functools.cached_property
        def table(self):
            return self.bias * 2

        def forward(self, x):
            return x + self.table, self.table

    model, x = Model(4, 4).eval(), noise(m, 2, 4)
    frozen = freeze(m, model)
    frozen(x)[1].zero_()
    assert_same(frozen(x), eager(m, model, x))


def test_the_model_is_left_as_it_was(m):
    model, x = network(m, 64), noise(m, 1, 3, 8, 8)
    before, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    freeze(m, model)(x)
    assert_same(dict(model.state_dict()), dict(before))
    assert set(vars(model)) == attributes
    assert all(each.requires_grad for each in model.parameters())


def test_a_weight_that_copies_share_is_left_as_it_was(m):
    def share(self, memo):
        memo[id(self.weight)] = self.weight
        return self

    layer = type("Shared", (m.nn.Linear,), {"__deepcopy__": share})(256, 256).eval()
    before = layer.weight.detach().clone()
    check(m, layer, lambda seed: (noise(m, 3, 256, seed=seed),))
    assert_same(layer.weight, before)


def test_training_mode_is_refused_by_name(m):
    model = network(m)
    model[1].train()
    with pytest.raises(ValueError, match=r"freeze: 1 \(BatchNorm2d\) is in training mode.*\.eval\(\)"):
        freeze(m, model)
    with pytest.raises(ValueError, match="BatchNorm2d is in training mode"):
        freeze(m, lambda x: model(x))


def test_a_helper_without_weights_need_not_be_in_eval_mode(m):
    helper, model = m.nn.Tanh(), network(m)
    check(m, lambda x: helper(model(x)), images(m))


def test_what_is_no_model_is_refused(m):
    with pytest.raises(TypeError, match=r"freeze: model is a \w*[Dd]ict"):
        freeze(m, network(m).state_dict())


def test_a_model_may_hold_a_lock(m):
    def forward(self, x):
        with self.lock:
            return x + 1

    check(m, module_of(m, forward, lock=threading.Lock()), images(m))


# Arguments and results.


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: Any
    label: str = "box"


def test_arguments_and_results_may_be_nested(m):
    def function(pair, table):
        total = pair.first * table["scale"] + table["parts"][0].content
        return OrderedDict(total=total, rest=[Pair(total, None), Box(pair.second.exp(), table["name"]), total.shape[0]])

    def arguments(seed):
        a, b, c = (noise(m, 2, 3, seed=3 * seed + at) for at in range(3))
        return Pair(a, b), {"scale": 0.5, "parts": [Box(c)], "name": "mine"}

    check(m, function, arguments)


def test_plain_arguments_are_not_baked_in(m):
    def function(x, scale=1, *, negate=False):
        return -x * scale if negate else x * scale

    frozen, x = freeze(m, function), m.arange(4)
    for scale in (2, 3, 1, 1.0, True, 0.0, -0.0, float("nan")):
        for options in ({}, {"negate": True}):
            assert_same(frozen(x, scale, **options), eager(m, function, x, scale, **options))
    assert_same(frozen(scale=4, x=x), x * 4)


def test_an_argument_that_could_change_unseen_is_refused(m):
    frozen, x = freeze(m, lambda x, then: then(x)), noise(m, 2)
    with pytest.raises(TypeError, match=r"the closure .* is among the arguments.*functools.partial"):
        frozen(x, lambda y: y + x)


def test_a_change_to_an_argument_list_is_refused(m):
    with pytest.raises(NotImplementedError, match="changes one of its arguments"):
        freeze(m, lambda x, found: found.append(x + 1))(noise(m, 2), [])


def test_a_generator_is_refused(m):
    with pytest.raises(NotImplementedError, match="the model returns a generator"):
        freeze(m, lambda x: (x + at for at in range(2)))(noise(m, 2))


def test_an_input_is_written_in_place_once(m):
    def function(x, y):
        x += y
        y[0] = 7
        return x.relu_() * 2

    check(m, function, lambda seed: (noise(m, 3, 4, seed=seed), noise(m, 3, 4, seed=seed + 5)))


def test_an_input_or_a_view_of_it_is_returned_as_it_came(m):
    frozen = freeze(m, lambda x: (x, x[1:].t(), x + 1))
    for seed in (1, 2):
        x = noise(m, 4, 5, seed=seed)[1:]
        same, view, _ = frozen(x)
        assert same is x
        x += 1
        assert_same(view, x[1:].t())


def test_inputs_may_share_memory_in_one_call_and_not_in_the_next(m):
    def function(a, b):
        a *= 2
        return a + b

    frozen = freeze(m, function)
    for split in (
        lambda x: (x[:4], x[4:]),
        lambda x: (x[:4], x[2:6]),
        lambda x: (x[:4],) * 2,
        lambda x: (x[1:5], x[:4]),
    ):
        for seed in (1, 2):
            ours, theirs = noise(m, 8, seed=seed), noise(m, 8, seed=seed)
            assert_same((frozen(*split(ours)), ours), (eager(m, function, *split(theirs)), theirs))


LAYOUTS = {
    "channels last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "transposed": lambda x: x.transpose(2, 3),
    "sliced": lambda x: x[1:, :, 1::2, 2:],
    "expanded": lambda x: x[:1, :1].expand(2, 3, 8, 8),
    "empty batch": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_eager_bits_and_strides(m, layout):
    model = network(m)

    def function(x):
        return model(x), model[0](x)

    frozen = check(m, function, lambda seed: (LAYOUTS[layout](noise(m, 2, 3, 8, 8, seed=seed)),))
    x = LAYOUTS[layout](noise(m, 2, 3, 8, 8))
    assert frozen(x)[1].stride() == eager(m, function, x)[1].stride()


def test_a_function_may_have_no_tensor_or_a_0_d_one(m):
    check(m, lambda: m.arange(5) * 2, lambda seed: ())
    check(m, lambda x: x.exp() + 1, lambda seed: (noise(m, 1, seed=seed)[0],))


def test_infinities_and_nans_come_through(m):
    def arguments(seed):
        x = noise(m, 2, 3, 8, 8, seed=seed)
        x[0, 1, 0, seed] = float("inf" if seed == 1 else "nan")
        return (x,)

    check(m, network(m), arguments)


def test_an_input_that_needs_a_gradient_is_refused(m):
    frozen, x = freeze(m, network(m)), noise(m, 1, 3, 8, 8)
    expected = frozen(x)
    assert not expected.requires_grad
    with pytest.raises(RuntimeError, match=r"requires a gradient.*\.detach\(\)"):
        frozen(x.requires_grad_())
    with m.no_grad():
        assert_same(frozen(x), expected)


def test_indices_may_be_inputs(m):
    table = noise(m, 10, 4)
    frozen = check(m, lambda at: table[at] * 2, lambda seed: (m.arange(3) * seed,))
    with pytest.raises(IndexError):
        frozen(m.arange(3) * 5)
    assert_same(frozen(-m.arange(3)), table[[0, 9, 8]] * 2)


# What no program can repeat.

READS = {
    "bool": lambda x: x + 1 if x.sum() > 0 else x,
    "item": lambda x: x * x.max().item(),
    "float": lambda x: x * float(x[0, 0]),
    "int": lambda x: x[int(x[:, 0].argmax())],
    "tolist": lambda x: x * x.tolist()[0][0],
    "numpy": lambda x: x * float(x.numpy().sum()),
    "array": lambda x: x * float(np.asarray(x).sum()),
    "dlpack": lambda x: x * float(np.from_dlpack(x).sum()),
    "repr": lambda x: x * len(repr(x)),
    "equal": lambda x: x * x.equal(x.abs()),
    "mask": lambda x: x[x > 0],
    "slice": lambda x: x[: x[:, 0].argmax()],
}


@pytest.mark.parametrize("name", READS)
def test_a_read_of_values_is_refused_where_it_happens(m, name):
    with pytest.raises(NotImplementedError, match=r"freeze: .* the input.*test_capture.py:\d+"):
        freeze(m, READS[name])(noise(m, 3, 4))


def test_a_refusal_that_the_model_catches_is_raised_again(m):
    def function(x):
        try:
            return x * x.sum().item()
        except Exception:
            return x

    with pytest.raises(NotImplementedError, match="reads values"):
        freeze(m, function)(noise(m, 3))


def test_a_refusal_leaves_the_inputs_and_the_model_usable(m):
    frozen, x = freeze(m, lambda x: x.add_(1) * (x.sum().item() if len(x) > 2 else 2)), noise(m, 3)
    with pytest.raises(NotImplementedError, match="reads values"):
        frozen(x)
    assert_same(x, noise(m, 3))
    assert_same(frozen(x[:2]), (noise(m, 3)[:2] + 1) * 2)


def test_a_branch_on_a_shape_or_a_weight_is_followed(m):
    def forward(self, x):
        return x * self.gain.item() if len(x) > 2 and self.gain > 0 else -x

    model = module_of(m, forward, gain=m.tensor(3.0))
    frozen = freeze(m, model)
    for x in (noise(m, 3), noise(m, 2), noise(m, 3, seed=1)):
        assert_same(frozen(x), eager(m, model, x))


RANDOM = {
    "dropout": lambda m, x: m.nn.functional.dropout(x),
    "noise": lambda m, x: x + m.randn(3),
    "like": lambda m, x: x + m.rand_like(x),
    "in place": lambda m, x: x + m.zeros(3).normal_(),
    "coin": lambda m, x: x * 2 if m.rand(1) > 0.5 else x,
    "python": lambda m, x: x * random.random(),
    "numpy": lambda m, x: x * np.random.rand(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_numbers_are_refused(m, name):
    with pytest.raises(NotImplementedError, match="draws random numbers"):
        freeze(m, functools.partial(RANDOM[name], m))(noise(m, 3))


def counts(self, x):
    self.calls += 1
    return x * self.calls


def steps_a_buffer(self, x):
    self.state.add_(1)
    return x * self.state


def accumulates(self, x):
    return self.state.add_(x) * 2


def remembers(self, x):
    result, self.state = x + self.state, x * 2
    return result


def logs(self, x):
    self.log.append(1)
    return x * len(self.log)


def draws(self, x):
    return x * self.rng.random()


def assigns(self, x):
    self.state.data = self.state + 1
    return x * self.state


def assigns_the_input(self, x):
    self.state.data = x * 2
    return x + 1


@pytest.mark.parametrize(
    "forward", [counts, assigns, assigns_the_input, steps_a_buffer, accumulates, remembers, logs, draws]
)
def test_a_model_with_state_is_refused(m, forward):
    model = module_of(m, forward, calls=0, state=m.zeros(3), log=[], rng=np.random.default_rng(0))
    frozen = freeze(m, model)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"state|outlives the call"):
            frozen(noise(m, 3))
    assert (model.calls, model.log, model.state.tolist()) == (0, [], [0, 0, 0])


@pytest.mark.parametrize("base", [dict, OrderedDict, list, set])
def test_a_collections_own_attributes_are_state_too(m, base):
    def forward(self, x):
        if not hasattr(self.table, "ramp"):
            self.table.ramp = m.ones(1) * len(x)
        return x * self.table.ramp

    frozen = freeze(m, module_of(m, forward, table=type("Table", (base,), {})()))
    for size in (3, 4):
        assert_same(frozen(noise(m, size)), noise(m, size) * size)


def test_a_function_that_a_collection_holds_as_an_attribute_gets_its_own_weights(m):
    layer, table, x = m.nn.Linear(3, 3).eval(), type("Table", (dict,), {})(), noise(m, 2, 3)
    table.run = lambda x: layer(x)
    expected, frozen = eager(m, layer, x), freeze(m, lambda x: table.run(x))
    layer.weight.data.zero_()
    assert_same(frozen(x), expected)


def test_state_outside_the_model_is_refused(m):
    calls, rng = [], np.random.default_rng(0)
    for function in (lambda x: calls.append(1) or x * len(calls), lambda x: x + m.from_numpy(rng.random(3))):
        with pytest.raises(NotImplementedError, match="a second call's results are not the program's"):
            freeze(m, function)(noise(m, 3))


def test_work_on_another_thread_is_not_baked_in(m):
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: x * 2).result() + x

    with pytest.raises(NotImplementedError, match="computes on another thread"):
        freeze(m, function)(m.zeros(3))


def test_a_model_may_fill_a_cache(m):
    def forward(self, x):
        if len(x) not in self.cache:
            self.cache[len(x)] = m.arange(len(x)).float().exp()
        return x * self.cache[len(x)]

    model = module_of(m, forward, cache={})
    frozen = freeze(m, model)
    for size in (3, 4, 3):
        assert_same(frozen(noise(m, size)), eager(m, model, noise(m, size)))


class Table:
    __slots__ = ("ramp", "scale")


@pytest.mark.parametrize("attributes", [{}, {"scale": 2.0}])
def test_a_model_may_fill_a_cache_in_a_slot_that_was_empty(m, attributes):
    def forward(self, x):
        if not hasattr(self.table, "ramp"):
            self.table.ramp = m.ones(1) * len(x)
        return x * self.table.ramp

    table = Table()
    for name, value in attributes.items():
        setattr(table, name, value)
    frozen = freeze(m, module_of(m, forward, table=table))
    for size in (3, 4):
        assert_same(frozen(noise(m, size)), noise(m, size) * size)


def test_a_frozen_model_may_be_part_of_another(m):
    model = network(m, 64)
    inner = check(m, model, images(m))
    outer = freeze(m, lambda x: inner(x) * 2)
    for seed in (1, 2):
        assert_same(outer(*images(m)(seed)), eager(m, model, *images(m)(seed)) * 2)


def test_the_other_librarys_tensors_are_not_baked_in(m):
    other = cd if m is torch else torch
    frozen = freeze(m, lambda x, y: x + m.from_numpy(y.numpy()))
    with pytest.raises(TypeError, match="among the arguments"):
        frozen(noise(m, 3), noise(other, 3))
