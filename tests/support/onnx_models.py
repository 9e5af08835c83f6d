"""Small ONNX models, and the ways to run one."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import convdrop.onnx as ours

node = helper.make_node
onnxruntime.disable_telemetry_events()


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def graph(nodes, feed=None, weights=None, outputs=("y",), shapes=None):
    """The inputs have the types of `feed`'s arrays, and any shape unless `shapes` has one."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), (shapes or {}).get(name))
        for name, array in (feed or {}).items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in (weights or {}).items()]
    return helper.make_graph(nodes, "graph", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), tensors)


def model(*arguments, opset=22, functions=(), **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph(*arguments, **options), opset_imports=imports, functions=functions, ir_version=10)


def function(name, inputs, outputs, nodes, **options):
    imports = [helper.make_opsetid("", 22), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, imports, **options)


def session(proto, frozen=True, providers=None, **options):
    level = ours.GraphOptimizationLevel(99 if frozen else 0)
    source = proto.SerializeToString() if hasattr(proto, "graph") else proto
    return ours.InferenceSession(source, ours.SessionOptions(graph_optimization_level=level, **options), providers)


def peer(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = proto.SerializeToString() if hasattr(proto, "graph") else proto
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def programs(running):
    """How many each frozen stage holds. None was refused."""
    stages = [each.compute for each in running._block.nodes if hasattr(each.compute, "refusal")]
    assert not [each.refusal for each in stages if each.refusal]
    return [len(each._store) for each in stages]


def network():
    """A model with its feed. It flattens by shape arithmetic, as exporters do, and takes any batch and size."""
    weights = {
        "w": noise(8, 3, 3, 3, seed=1),
        **{name: noise(8, seed=seed) for seed, name in enumerate(["b", "scale", "shift", "mean"], 2)},
        "variance": noise(8, seed=6) ** 2,
        "head": noise(2100, 8, seed=7),
        "zero": np.array(0),
        "first": np.array([0]),
        "rest": np.array([-1]),
    }
    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], "first conv", pads=[1, 1, 1, 1]),
        node("BatchNormalization", ["c", "scale", "shift", "mean", "variance"], ["n"]),
        node("Relu", ["n"], ["features"]),
        node("GlobalAveragePool", ["features"], ["pooled"]),
        node("Shape", ["pooled"], ["shape"]),
        node("Gather", ["shape", "zero"], ["batch"]),
        node("Unsqueeze", ["batch", "first"], ["rows"]),
        node("Concat", ["rows", "rest"], ["flat shape"], axis=0),
        node("Reshape", ["pooled", "flat shape"], ["flat"]),
        node("Gemm", ["flat", "head"], ["y"], transB=1),
    ]
    feed = {"x": noise(2, 3, 9, 7)}
    return model(nodes, feed, weights, ("y", "features"), {"x": ["batch", 3, None, "width"]}), feed


def branching():
    """A function with an attribute, inside a branch that uses values from outside."""
    slope = helper.make_attribute_ref("alpha", helper.AttributeProto.FLOAT, ref_attr_name="slope")
    leaky = node("LeakyRelu", ["sum"], ["out"])
    leaky.attribute.append(slope)
    body = [node("Add", ["a", "b"], ["sum"]), leaky]
    joined = function("Join", ["a", "b"], ["out"], body, attribute_protos=[helper.make_attribute("slope", 0.5)])
    branches = {
        "then_branch": graph([node("Join", ["h", "x"], ["t"], domain="local", slope=0.25)], outputs=["t"]),
        "else_branch": graph([node("Join", ["x", "own"], ["e"], domain="local")], None, {"own": noise(4)}, ["e"]),
    }
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Constant", [], ["limit"], value_float=0.0),
        node("Greater", ["total", "limit"], ["is positive"]),
        node("If", ["is positive"], ["chosen"], **branches),
        node("MatMul", ["chosen", "w"], ["y"]),
    ]
    feed = {"x": noise(3, 4)}
    return model(nodes, feed, {"w": noise(4, 4, seed=1)}, functions=[joined]), feed


def external(proto, location):
    """Points the first weight at a file, and returns the bytes that belong there."""
    tensor = proto.graph.initializer[0]
    data, tensor.data_location = tensor.raw_data, TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
    tensor.external_data.add(key="location", value=str(location))
    return data
