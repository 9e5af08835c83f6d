"""What is wrong with a file or a feed is named."""

import ast
import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import convdrop.onnx as ours
import onnx_mutations
from cases import python
from onnx_models import external, function, graph, model, network, node, noise, session

X = {"x": noise(2, 3)}


def test_all_that_is_unsupported_is_listed_at_once():
    body = graph([node("Det", ["x"], ["d"])], outputs=["d"])
    nodes = [
        node("QuantizeLinear", ["x", "s"], ["q"]),
        node("DequantizeLinear", ["q", "s"], ["a"]),
        node("DequantizeLinear", ["q", "s"], ["b"]),
        node("FusedConv", ["a"], ["c"], domain="com.microsoft"),
        node("Inner", ["c"], ["e"], domain="local"),
        node("Loop", ["", ""], ["y"], body=body),
    ]
    inner = function("Inner", ["a"], ["b"], [node("DFT", ["a"], ["b"])])
    listed = (
        r"lacks: DFT; DequantizeLinear \(2 times\); Det; Loop; QuantizeLinear; com.microsoft.FusedConv; "
        r"weights of tensor\(uint64\)\."
    )
    with pytest.raises(ours.UnsupportedModel, match=listed):
        session(model(nodes, X, {"s": np.uint64(1)}, functions=[inner]))


def changed(change):
    proto, _ = network()
    change(proto)
    return proto


def nested_functions(depth, calls):
    def body(level):
        inner = {"op_type": f"F{level - 1}", "domain": "local"} if level else {"op_type": "Neg"}
        return [node(inputs=[f"v{at}"], outputs=[f"v{at + 1}"], **inner) for at in range(calls)]

    functions = [function(f"F{level}", ["v0"], [f"v{calls}"], body(level)) for level in range(depth)]
    return model([node(f"F{depth - 1}", ["x"], ["y"], domain="local")], X, functions=functions)


def folding(*nodes, **weights):
    return model([*nodes, node("ReduceSum", ["big"], ["s"]), node("Add", ["x", "s"], ["y"])], X, weights)


INTEGERS = {"x": np.eye(2, dtype=np.int32)}
ITSELF = function("F", ["a"], ["b"], [node("F", ["a"], ["b"], domain="local")])
DOUBLINGS = [node("Concat", [f"c{at}"] * 2, [f"c{at + 1}" if at < 20 else "big"], axis=0) for at in range(21)]
UNSUPPORTED = {
    "MatMul of tensor.int32.; Cast of|Cast of tensor.float8e5m2.; MatMul of": model(
        [node("MatMul", ["x", "x"], ["p"]), node("Cast", ["p"], ["y"], to=TensorProto.FLOAT8E5M2)], INTEGERS
    ),
    "Add of opset 6": model([node("Add", ["x", "x"], ["y"])], X, opset=6),
    "Relu of opset 99": model([node("Relu", ["x"], ["y"])], X, opset=99),
    "nest more than 32 deep": nested_functions(33, 1),
    "more than 1,000,000 nodes": nested_functions(30, 2),
    "a function calls itself": model([node("F", ["x"], ["y"], domain="local")], X, functions=[ITSELF]),
    "folding .* more than 1,073,": folding(node("ConstantOfShape", ["n"], ["big"]), n=[2**29]),
    "constants makes more": folding(node("Expand", ["one", "n"], ["big"]), one=noise(1), n=[2**29]),
    "model's constants": folding(
        node("Range", ["a", "b", "c"], ["big"]), a=noise() * 0, b=np.float32(1e9), c=np.float32(1)
    ),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_a_model_past_a_limit_is_refused(message):
    with pytest.raises(ours.UnsupportedModel, match=message):
        session(UNSUPPORTED[message])


def test_the_limit_on_folding_counts_all_nodes_together(monkeypatch):
    monkeypatch.setattr(ours._builder, "MOST_FOLDED_BYTES", 12 << 20)
    with pytest.raises(ours.UnsupportedModel, match="folding"):
        session(folding(*DOUBLINGS, c0=noise(1)))
    session(nested_functions(32, 1)).run(None, X)


DATA = network()[0].SerializeToString()
INVALID = {
    "of 0 bytes is cut off": b"",
    "of 5,000 bytes is cut off": DATA[:5000],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "gzipped": gzip.compress(DATA),
    "torch.save": b"PK\3\4\0\0\x08\x08",
    "a web page": b"<!DOCTYPE html>\n<html>",
    "cycle: the (Neg|Abs) node": model(
        [node("Relu", ["a"], ["y"]), node("Neg", ["b"], ["a"]), node("Abs", ["a"], ["b"])], X
    ),
    "needs 'z', which is no input": model([node("Neg", ["z"], ["y"])], X),
    "no name for its input 1": model([node("Concat", ["x", ""], ["y"], axis=0)], X),
    "'y' is defined twice": model([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], X),
    r"data of 'w' does not fit its shape \(8, 3, 3, 3, 2\)": changed(lambda m: m.graph.initializer[0].dims.append(2)),
    "a size is negative": changed(lambda m: m.graph.initializer[0].dims.append(-1)),
    "'first conv' does not fit .*strides": changed(
        lambda m: m.graph.node[0].attribute.append(helper.make_attribute("strides", 1.5))
    ),
    r"one type, but has tensor\(float\) and tensor\(double\)": model([node("Add", ["x", "w"], ["y"])], X, {"w": 1.0}),
    r"cannot have tensor\(int32\) as its X": model([node("Sqrt", ["x"], ["y"])], INTEGERS),
    r"'y' is declared as tensor\(int64\)": changed(
        lambda m: m.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT64, None))
    ),
    "the Reshape node 'y' cannot take": model([node("Reshape", ["w", "n"], ["y"])], X, {"w": noise(3), "n": [2]}),
    "opset 13, in which there is no Gelu": model([node("Gelu", ["x"], ["y"])], X, opset=13),
}


@pytest.mark.parametrize("message", INVALID)
def test_an_invalid_file_is_refused(message):
    with pytest.raises(ours.InvalidModel, match=f"^InferenceSession: .*{message}"):
        session(INVALID[message])


def test_external_data_must_be_whole_and_inside_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    data = external(network()[0], "")
    (tmp_path / "outside").write_bytes(data)
    (folder / "short").write_bytes(data[:-1])
    (folder / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "pipe")
    causes = dict.fromkeys(["../outside", tmp_path / "outside", "link"], "leads outside")
    for location, cause in (causes | {"short": "cut off", "absent": "no file", "pipe": "no file"}).items():
        proto, _ = network()
        external(proto, location)
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(ours.InvalidModel, match=f"the data of 'w' is in .*{cause}"):
            session(folder / "m.onnx")
    with pytest.raises(ours.InvalidModel, match="has no folder"):
        session(proto)
    with pytest.raises(FileNotFoundError, match="there is no file"):
        session(folder)


IMAGE = noise(1, 3, 4, 4)
BAD_RUNS = {
    r"lacks \['x'\]\. Pass the inputs \['x'\]": (None, {}),
    r"lacks \['x'\] and has the unknown \['input'\]": (None, {"input": IMAGE}),
    r"dtype float64, but the model takes tensor\(float\)": (None, {"x": IMAGE.astype(float)}),
    r"shape \(3, 4, 4\), but the model takes \['batch', 3, None, 'width'\]": (None, {"x": IMAGE[0]}),
    r"shape \(1, 4, 4, 3\)": (None, {"x": IMAGE.transpose(0, 2, 3, 1)}),
    "is a NoneType": (None, {"x": None}),
    "is a MaskedArray": (None, {"x": np.ma.array(IMAGE)}),
    "a list that is ragged": (None, {"x": [[1], []]}),
    "input_feed is a list": (None, [IMAGE]),
    r"output_names is \['z'\].*\['y', 'features'\]": (["z"], {"x": IMAGE}),
    "output_names is 'y'": ("y", {"x": IMAGE}),
    r"the Conv node 'first conv' cannot take a tensor of shape \(1, 3, 0, 4\)": (None, {"x": IMAGE[:, :, :0]}),
}


@pytest.mark.parametrize("message", BAD_RUNS)
def test_a_feed_that_does_not_fit_is_refused_and_the_session_stays_usable(message):
    running = session(network()[0])
    with pytest.raises(ours.InvalidArgument, match=f"^run: .*{message}"):
        running.run(*BAD_RUNS[message])
    assert running.run(None, {"x": IMAGE})[0].shape == (1, 2100)


def test_a_frozen_model_still_checks_its_indices():
    feed = {"ids": np.array([1, -2])}
    running = session(model([node("Gather", ["table", "ids"], ["y"])], feed, {"table": noise(4, 2)}))
    running.run(None, feed)
    with pytest.raises(ours.InvalidArgument, match="holds 4, but the axis has size 4"):
        running.run(None, {"ids": np.array([1, 4])})


def test_damaged_models_end_in_a_result_or_a_clear_error(seeds):
    count = len(seeds(500))
    result = python(Path(onnx_mutations.__file__), str(count), OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr[-3000:]
    *others, summary = result.stdout.splitlines()
    print(f"\n{summary}")
    assert others == []
    outcomes = ast.literal_eval(summary)
    assert (len(outcomes), sum(outcomes.values())) == (4, count)
