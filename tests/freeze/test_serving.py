"""A frozen model among threads, shapes, mistakes, copies, forks and interrupts."""

import copy
import ctypes
import gc
import mmap
import pickle
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import convdrop as cd
from convdrop._backend import active_trace, cache
from convdrop._freeze import store
from convdrop.torch import _compat
from frozen_cases import assert_same, both_libraries, check, eager, freeze, network, noise, step_names
from interrupts import at_every_point
from programs import needs_threads, run


def image(m, size=8, seed=0):
    return noise(m, 1, 3, size, size, seed=seed)


@both_libraries
def test_many_threads_call_one_model_at_old_and_new_shapes(m):
    model, barrier = network(m, 64), threading.Barrier(4, timeout=60)
    frozen, inputs = freeze(m, model), [image(m, 8 + seed % 5, seed) for seed in range(20)]
    expected = [eager(m, model, x) for x in inputs]

    def work(first):
        barrier.wait()
        return [(at, frozen(inputs[at])) for at in np.random.default_rng(first).integers(20, size=100)]

    cd.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, range(4)):
            for at, result in results:
                assert_same(result, expected[at])
    assert len(frozen._store) == 5


@both_libraries
def test_a_known_shape_does_not_wait_for_a_new_one(m):
    inside, done = threading.Lock(), threading.Lock()

    def function(x):
        if len(x) == 3:
            inside.release()
            assert done.acquire(timeout=60)
        return x + 1

    frozen = freeze(m, function)
    frozen(m.zeros(2)), inside.acquire(), done.acquire()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(frozen, m.zeros(3))
        assert inside.acquire(timeout=60)
        assert_same(frozen(m.zeros(2)), m.ones(2))
        done.release()
        assert_same(slow.result(), m.ones(3))


@both_libraries
def test_results_are_the_callers_own(m):
    model = network(m)

    def function(x):
        return model(x), model[0](x)[:, 1:], model[0].weight, m.ones(3)

    frozen = freeze(m, function)
    results = [frozen(image(m, seed=seed)) for seed in range(4)]
    for each in results.pop(0):
        each.zero_()
    results.append(frozen(image(m, seed=4)))
    del frozen
    gc.collect()
    for seed, result in enumerate(results, 1):
        assert_same(result, eager(m, function, image(m, seed=seed)))


@both_libraries
def test_no_input_is_kept_and_a_dropped_model_is_freed(m):
    frozen, values = freeze(m, network(m)), np.ones((1, 3, 8, 8), np.float32)
    frozen(m.from_numpy(values))
    given, packed = weakref.ref(values), [weakref.ref(slot) for slot in frozen._store.latest().constants]
    del values
    assert given() is None
    del frozen
    gc.collect()
    assert [each() for each in packed] == [None] * len(packed)


# Shapes and memory.


def large_constants(frozen):
    return {slot for slot in frozen._store.latest().constants if slot.size > 100_000}


@both_libraries
def test_shapes_share_packed_weights_and_the_programs_are_bounded(m, monkeypatch):
    monkeypatch.setattr(store, "MOST_PROGRAMS", 4)
    model, packed = network(m, 64), set()
    frozen = freeze(m, model)
    for size in (*range(16, 24), 16):
        assert_same(frozen(image(m, size)), eager(m, model, image(m, size)))
        packed |= large_constants(frozen)
    assert (len(packed), len(frozen._store)) == (1, 4)


def test_a_new_shape_leaves_nothing_in_the_cache_of_eager_calls():
    frozen = cd.freeze(network(cd))
    cache.clear()
    cd.nn.functional.conv2d(image(cd), noise(cd, 2, 3, 1, 1))
    before = cache.count(), cache.bytes_held()
    frozen(image(cd, 17))
    assert (cache.count(), cache.bytes_held()) == before > (0, 0)


def test_the_least_recently_used_program_makes_room(monkeypatch):
    monkeypatch.setattr(store, "MOST_PROGRAMS", 2)
    frozen, programs = cd.freeze(lambda x: x + 1), []
    for size in (1, 2, 1, 3, 1, 2):
        frozen(cd.zeros(size))
        programs.append(frozen._store.latest())
    assert [programs.index(each) for each in programs] == [0, 1, 0, 3, 0, 5]


def test_the_constants_of_other_shapes_are_bounded(monkeypatch):
    monkeypatch.setattr(store, "LEAST_ALLOWANCE", 1 << 20)
    frozen = cd.freeze(lambda x: x + cd.arange(len(x)).float())
    for size in range(100_000, 100_010):
        frozen(cd.zeros(size))
    assert len(frozen._store) == 3


def resident_share(m, tensor):
    address = (tensor.data_ptr() if m is torch else tensor._array.address) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = (ctypes.c_ubyte * (4 * tensor.numel() // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(pages) * mmap.PAGESIZE), pages)
    return np.mean(np.array(pages) & 1)


LARGE_LAYERS = {
    "convolution": (lambda nn: nn.Conv2d(67, 131, 3, padding=1), (67, 9, 9)),
    "grouped": (lambda nn: nn.Conv1d(240, 360, 5, groups=3), (240, 20)),
    "transposed": (lambda nn: nn.ConvTranspose2d(70, 90, 4, stride=2), (70, 5, 5)),
    "linear": (lambda nn: nn.Linear(300, 500), (300,)),
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep released pages")
@both_libraries
@pytest.mark.parametrize("name", LARGE_LAYERS)
def test_only_the_packed_copy_of_a_weight_stays_in_memory(m, name, isa):
    make, shape = LARGE_LAYERS[name]
    layer = make(m.nn).eval()
    frozen = freeze(m, layer)
    for batch in (2, 3, 1):
        assert_same(frozen(noise(m, batch, *shape)), eager(m, layer, noise(m, batch, *shape)))
        assert resident_share(m, frozen._capture.model.weight) < 0.1


@both_libraries
def test_a_weight_that_one_shape_reads_as_it_lies_stays_for_good(m):
    layer = m.nn.Linear(200, 200).eval()

    def function(x):
        return x + layer.weight if len(x) == 200 else layer(x)

    frozen = freeze(m, function)
    for rows in (2, 200, 3, 200, 2):
        assert_same(frozen(noise(m, rows, 200)), eager(m, function, noise(m, rows, 200)))


@both_libraries
def test_weights_may_overlap_or_be_used_in_parts(m):
    flat, whole = noise(m, 600, 200), noise(m, 400, 200, seed=1)
    first, second = flat[:400].detach(), flat[200:].detach()

    def function(x):
        return m.nn.functional.linear(x, first), x[0] + second, m.nn.functional.linear(x, whole[len(x) :])

    frozen = freeze(m, function)
    for rows in (100, 2, 100):
        assert_same(frozen(noise(m, rows, 200)), eager(m, function, noise(m, rows, 200)))


def test_a_normalised_weight_is_kept_packed_and_shared():
    layer = cd.nn.utils.parametrizations.weight_norm(cd.nn.Conv1d(128, 128, 3)).eval()
    frozen, x = cd.freeze(lambda x, length: layer(x)[..., :length]), noise(cd, 1, 128, 50)
    for length in (20, 30):
        assert_same(frozen(x, length), eager(cd, layer, x)[..., :length])
    made = {slot for slot in frozen._capture.constants.made.values() if slot.size > 100_000}
    assert made == large_constants(frozen)
    assert len(made) == 1


# Mistakes.

MISTAKES = {
    "dtype": lambda m: [noise(m, 1, 3, 8, 8, dtype=np.float64)],
    "integers": lambda m: [image(m).long()],
    "rank": lambda m: [noise(m, 8, 8)],
    "channels": lambda m: [noise(m, 1, 8, 8, 3)],
    "size": lambda m: [image(m, 1)],
    "no argument": lambda m: [],
    "no tensor": lambda m: [None],
}


@both_libraries
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_eager_error_and_the_model_stays_usable(m, name):
    model = network(m, 64)
    frozen = freeze(m, model)
    with pytest.raises((TypeError, ValueError)) as expected:
        eager(m, model, *MISTAKES[name](m))
    for size in (8, 9):
        with pytest.raises(expected.type) as found:
            frozen(*MISTAKES[name](m))
        assert str(found.value) == str(expected.value)
        assert_same(frozen(image(m, size)), eager(m, model, image(m, size)))


# Reports.


@both_libraries
def test_explain_prints_each_step(m, capsys):
    frozen = freeze(m, network(m))
    with pytest.raises(RuntimeError, match="has not been called yet"):
        frozen.explain()
    frozen.explain(image(m))
    text = capsys.readouterr().out
    assert text.startswith(f"{len(step_names(frozen))} steps for 1x3x8x8")
    assert re.search(r"conv_packed 3x3 3>8, normalize, relu +1x8x8x8 channels last +\w+", text)
    frozen(image(m, 10))
    frozen.explain()
    assert "for 1x3x10x10" in capsys.readouterr().out
    frozen(image(m))
    frozen.explain()
    assert capsys.readouterr().out == text


@both_libraries
def test_profile_prints_each_steps_time_and_share_and_writes_to_no_input(m, capsys):
    model, x = network(m), image(m)
    frozen = freeze(m, lambda x: model(x.mul_(0.5)))
    frozen.profile(x)
    rows = re.findall(r"^ *\d+  .* ([\d.]+)% .* \d+%  (FMA|copy)", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == len(step_names(frozen))
    assert sum(float(share) for share, _ in rows) == pytest.approx(100, abs=1)
    assert_same(x, image(m))


@both_libraries
def test_a_program_without_steps_has_reports_too(m, capsys):
    frozen = freeze(m, lambda x: x.t())
    frozen.explain(noise(m, 2, 3)), frozen.profile(noise(m, 2, 3))
    assert capsys.readouterr().out.count("0 steps for 2x3") == 2


# Copies, forks and interrupts.


@both_libraries
def test_a_pickle_holds_the_weights_and_a_copy_is_the_same_model(m):
    model = network(m, 64)
    frozen = check(m, model, lambda seed: (image(m, seed=seed),))
    assert copy.copy(frozen) is copy.deepcopy(frozen) is frozen
    assert_same(pickle.loads(pickle.dumps(frozen))(image(m, 9)), eager(m, model, image(m, 9)))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(freeze(m, lambda x: model(x)))


@needs_threads
def test_a_child_prepares_a_shape_though_it_was_forked_during_another():
    run("""
        import convdrop as cd
        cd.set_num_threads(2)
        layer, inside, forked = cd.nn.Conv2d(64, 64, 3).eval(), threading.Lock(), threading.Lock()

        def function(x):
            if len(x) == 3:
                inside.release()
                forked.acquire()
            return layer(x)

        def compare(batch):
            x = cd.randn(batch, 64, 16, 16)
            assert cd.equal(frozen(x), layer(x))

        frozen = cd.freeze(function)
        compare(1), inside.acquire(), forked.acquire()
        in_child(lambda: (compare(1), compare(2)))
        thread = threading.Thread(target=frozen, args=[cd.ones(3, 64, 16, 16)])
        thread.start(), inside.acquire()
        in_child(lambda: (compare(1), compare(2)))
        forked.release(), thread.join(), compare(2)
    """)


def modes():
    return (
        active_trace(),
        cd.is_grad_enabled(),
        torch.is_grad_enabled(),
        _compat.function_modes(),
        _compat.dispatch_modes(),
    )


@both_libraries
@pytest.mark.parametrize(("is_new", "step"), [(False, 1), (True, 61)], ids=["known shape", "new shape"])
def test_ctrl_c_leaves_the_model_and_the_modes_as_they_were(m, is_new, step, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # The finalisers of other tests' garbage would swallow an interrupt.
    layer, x = m.nn.Linear(130, 130).eval(), noise(m, 2, 130)
    frozen, expected, before = freeze(m, layer), eager(m, layer, x), modes()
    frozen(x)
    # Its constants stay, so that none is finalised under an interrupt.
    _first = frozen._store.latest()

    def compare():
        assert modes() == before
        assert_same(frozen(x), expected)
        if is_new:
            frozen._store = store.Store(frozen._capture.constants)

    compare()
    assert at_every_point(lambda: (frozen(x), is_new and frozen._store._entries.clear()), compare, step) > 10
