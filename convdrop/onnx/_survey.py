"""Looks over a whole model before any of it is built, for its size and for what convdrop lacks."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs

from convdrop.onnx._errors import invalid, past_limit, refuse
from convdrop.onnx._operators import RULES
from convdrop.onnx._opsets import NEWEST_OPSET, OLDEST_OPSET, OWN_DOMAIN, opset_of, schema_of
from convdrop.onnx._types import HELD_IN, name_of, type_name

MOST_NESTING = 32
MOST_NODES = 1_000_000
# These have no rule, since they shape the graph itself.
STRUCTURAL = ("Constant", "If")

# Its domain, name and overload.
_FunctionKey = tuple[str, str, str]


def functions_of(model: ModelProto) -> dict[_FunctionKey, FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


class _Size(NamedTuple):
    nodes: int  # with every function inlined
    levels: int  # of functions and branches below them


class _Survey:
    def __init__(self, model: ModelProto) -> None:
        self.functions, self.missing = functions_of(model), Counter[str]()
        self._sizes: dict[_FunctionKey, _Size] = {}

    def graph(self, graph: GraphProto, opset: int, depth: int) -> _Size:
        elem_types = {tensor.data_type for tensor in graph.initializer} - HELD_IN.keys()
        self.missing.update(f"weights of {name_of(elem_type)}" for elem_type in elem_types)
        self.missing.update("sparse weights" for _ in graph.sparse_initializer)
        return self.nodes(graph.node, opset, depth)

    def nodes(self, nodes: Iterable[NodeProto], opset: int, depth: int) -> _Size:
        count = levels = 0
        _check(count, depth)
        for node in nodes:
            graphs = [each.g for each in node.attribute if each.HasField("g")]
            inner = [self.graph(graph, opset, depth + 1) for graph in graphs]
            if (key := (node.domain, node.op_type, node.overload)) in self.functions:
                if key not in self._sizes:
                    function = self.functions[key]
                    self._sizes[key] = self.nodes(function.node, opset_of(function.opset_import, opset), depth + 1)
                inner.append(self._sizes[key])
            elif reason := _why_missing(node, opset):
                self.missing[reason] += 1
            count += 1
            for size, below in inner:
                count, levels = count + size, max(levels, below + 1)
        _check(count, depth + levels)
        return _Size(count, levels)


def _check(count: int, depth: int) -> None:
    if depth > MOST_NESTING:
        raise past_limit(f"a function calls itself, or functions and branches nest more than {MOST_NESTING} deep")
    if count > MOST_NODES:
        raise past_limit(f"with its functions inlined, the model has more than {MOST_NODES:,} nodes")


def _why_missing(node: NodeProto, opset: int) -> str | None:
    name = node.op_type
    if node.domain not in OWN_DOMAIN:
        return f"{node.domain}.{name}"
    if name not in RULES and name not in STRUCTURAL:
        return str(name or "a node without an operator")
    schema, oldest = schema_of(name, opset), schema_of(name, OLDEST_OPSET)
    if schema is None:
        raise invalid(f"the model has opset {opset}, in which there is no {name}")
    is_unknown = schema.since_version > NEWEST_OPSET or opset > defs.onnx_opset_version()
    if is_unknown or (oldest and schema.since_version < oldest.since_version):
        return f"{name} of opset {opset}"
    return None


def survey(model: ModelProto) -> None:
    found = _Survey(model)
    found.graph(model.graph, opset_of(model.opset_import), 0)
    for info in model.graph.input:
        if info.type.tensor_type.elem_type not in HELD_IN:
            found.missing[f"inputs of {type_name(info)}"] += 1
    refuse(found.missing)
