"""ONNX's own backend suite."""

import re
import unittest
from collections import Counter

import numpy as np
import pytest
from onnx.backend.test import BackendTest

import convdrop as cd
import convdrop.onnx as ours
from cases import assert_same_bits
from convdrop._native import runtime
from convdrop.onnx import backend
from convdrop.onnx._operators import RULES
from convdrop.onnx._types import HELD_IN
from onnx_cases import arrays, node_cases
from onnx_models import node, noise, peer, session

# The cases whose values are NumPy's random numbers. test_random.py checks those operators.
RANDOM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")
# ONNX Runtime fails these too, and they are held to its results.
DISPUTED = re.compile(
    r"test_(logsoftmax_small_log_probability_float(32|64).*|averagepool_3d_dil.*_is_1_ceil_mode_is_True)"
)


def has_only_listed_parts(model):
    """Judged by the table alone, so that a session cannot excuse itself."""

    def is_listed(graph):
        tensors = [*graph.initializer, *[each.t for n in graph.node for each in n.attribute if each.HasField("t")]]
        kinds = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
        return (
            kinds | {each.data_type for each in tensors} <= HELD_IN.keys()
            and all(not each.domain and each.op_type in {*RULES, "Constant", "If"} for each in graph.node)
            and all(is_listed(each.g) for n in graph.node for each in n.attribute if each.HasField("g"))
        )

    return is_listed(model.graph)


def feed_of(case, inputs):
    return dict(zip([each.name for each in case.model.graph.input], map(np.asarray, arrays(inputs)), strict=True))


def outcome_of(case):
    try:
        prepared = backend.prepare(case.model)
    except ours.UnsupportedModel:
        return "unsupported"
    for inputs, outputs in case.data_sets:
        found, expected = prepared.run(arrays(inputs)), arrays(outputs)
        assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
        try:
            BackendTest.assert_similar_outputs(expected, found, case.rtol, case.atol)
        except AssertionError:
            if DISPUTED.fullmatch(case.name):
                BackendTest.assert_similar_outputs(peer(case.model).run(None, feed_of(case, inputs)), found, 1e-5, 1e-7)
            return "failed"
    return "passed"


def test_every_node_case_of_the_listed_operators_and_types_passes():
    outcomes = {case.name: outcome_of(case) for case in node_cases()}
    print(f"\n{dict(Counter(outcomes.values()))} of {len(outcomes)}")
    failed = [name for name, outcome in outcomes.items() if outcome == "failed"]
    assert [name for name in failed if not (RANDOM.fullmatch(name) or DISPUTED.fullmatch(name))] == []
    listed = [case.name for case in node_cases() if has_only_listed_parts(case.model)]
    assert len(listed) > 1000
    assert [name for name in listed if outcomes[name] == "unsupported"] == []


def results_of_cases(every, **options):
    cases = [case for case in node_cases() if has_only_listed_parts(case.model) and "expanded" not in case.name]
    for case in sorted(cases, key=lambda case: case.name)[::every]:
        feed = feed_of(case, case.data_sets[0][0])
        for result in session(case.model, **options).run(None, feed, ours.RunOptions(seed=1)):
            yield case.name, result if result.dtype.kind in "biu" else result.astype(np.float64)


def assert_same_results(found, expected):
    for (name, a), (_, b) in zip(found, expected, strict=True):
        (np.testing.assert_array_equal if a.dtype.kind in "biu" else assert_same_bits)(a, b, name)


def test_the_node_cases_have_one_result_frozen_or_not_on_any_instruction_set():
    expected = list(results_of_cases(1))
    for isa in runtime.available_isas():
        runtime.set_isa(isa)
        assert_same_results(results_of_cases(1, frozen=False, intra_op_num_threads=3), expected)


def test_the_node_cases_have_the_same_bits_on_cuda(cuda):
    found = list(results_of_cases(3, providers=["CUDAExecutionProvider"]))
    assert_same_results(found, results_of_cases(3, frozen=False))


LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


def test_the_nine_light_models_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))
    node_cases()
    models = BackendTest(backend).test_cases["OnnxBackendRealModelTest"]
    result = unittest.TestSuite([models(f"test_{name}_cpu") for name in LIGHT.split()]).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (9, [], [], [])


def test_the_backend_runs_a_node_and_names_its_results():
    x = noise(2, 3)
    assert_same_bits(backend.run_node(node("Tanh", ["x"], ["y"]), [x])["y"], cd.from_numpy(x).tanh())
    assert backend.supports_device("CUDA") == cd.cuda.is_available()
    with pytest.raises(ValueError, match="'TPU' is not available"):
        backend.run_node(node("Tanh", ["x"], ["y"]), [x], "TPU")
