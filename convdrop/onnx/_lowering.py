"""From a model's protobuf to a block of nodes. Functions are inlined, and each `If` holds a block for each branch."""

from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from convdrop._ops.views import contiguous
from convdrop._tensor import Tensor
from convdrop.onnx._builder import Builder
from convdrop.onnx._errors import invalid, refuse
from convdrop.onnx._file import File
from convdrop.onnx._graph import Block, Node, Value, free_values, used_by
from convdrop.onnx._operators.table import as_number
from convdrop.onnx._opsets import opset_of
from convdrop.onnx._order import in_order, label_of
from convdrop.onnx._scope import Scope
from convdrop.onnx._survey import functions_of
from convdrop.onnx._types import HALVES, name_of, rounded, type_name


class _Branch(NamedTuple):
    nodes: list[Node]
    results: list[Value]


class _Lowering:
    def __init__(self, file: File, builder: Builder) -> None:
        self._file, self._builder, self._functions = file, builder, functions_of(file.model)

    def graph(self, graph: GraphProto, scope: Scope, fed: Collection[str] | None = None) -> list[Value]:
        """`fed` is None for a branch."""
        for at, tensor in enumerate(graph.initializer):
            if tensor.name not in (fed or ()):
                raw = None if fed is None else self._file.raw.get(at)
                scope.define(tensor.name, self._builder.constant(tensor, tensor.name, raw))
        self._nodes(graph.node, scope)
        outputs = [scope.find(info.name, "the graph's output") for info in graph.output]
        if not outputs or None in outputs:
            raise invalid(f"the graph {graph.name!r} lacks an output, or the name of one")
        return [value for value in outputs if value]

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        for node in in_order(list(nodes)):
            label, attributes = label_of(node), scope.attributes_of(node)
            inputs = [scope.find(name, label) for name in node.input]
            outputs: Sequence[Value | None]
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                outputs = self._inlined(function, inputs, attributes, scope)[: len(node.output)]
            elif node.op_type == "Constant":
                outputs = [self._builder.constant_node(attributes, label)]
            elif node.op_type == "If":
                outputs = self._conditional(inputs, attributes, scope, label)
            else:
                outputs = self._builder.operator(node, inputs, attributes, scope, label)
            if len(outputs) != len(node.output):
                raise invalid(f"{label} names {len(node.output)} results, but gives {len(outputs)}")
            for name, value in zip(node.output, outputs, strict=True):
                scope.define(name, value)

    def _inlined(
        self, function: FunctionProto, inputs: list[Value | None], attributes: list[AttributeProto], scope: Scope
    ) -> list[Value | None]:
        label = f"the function {function.name!r}"
        if len(inputs) > len(function.input):
            raise invalid(f"{label} takes {len(function.input)} inputs, but is given {len(inputs)}")
        inner = scope._replace(
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))),
            opset=opset_of(function.opset_import, scope.opset),
            attributes={each.name: each for each in (*function.attribute_proto, *attributes)},
        )
        self._nodes(function.node, inner)
        return [inner.find(name, label) for name in function.output]

    def _branch(self, graph: GraphProto, scope: Scope) -> _Branch:
        inner = scope._replace(
            values=scope.values.new_child(), nodes=[], results=scope.results.new_child(), in_branch=True
        )
        results = self.graph(graph, inner)
        return _Branch(used_by(inner.nodes, results), results)

    def _conditional(
        self, inputs: list[Value | None], attributes: list[AttributeProto], scope: Scope, label: str
    ) -> list[Value]:
        graphs = {each.name: each.g for each in attributes if each.HasField("g") and not each.g.input}
        condition = inputs[0] if len(inputs) == 1 else None
        if graphs.keys() != {"then_branch", "else_branch"} or not condition or condition.elem_type != TensorProto.BOOL:
            raise invalid(f"{label} needs one input of bools, and a then_branch and an else_branch without inputs")
        pair = graphs["else_branch"], graphs["then_branch"]
        if condition.constant is not None and condition.constant.numel() == 1:
            return self.graph(pair[bool(condition.constant)], scope._replace(values=scope.values.new_child()))
        branches = [self._branch(graph, scope) for graph in pair]
        otherwise, then = ([name_of(value.elem_type) for value in each.results] for each in branches)
        if otherwise != then and not self._builder.missing:
            raise invalid(f"one branch of {label} gives {otherwise}, and the other {then}")
        captured = list(dict.fromkeys([value for each in branches for value in free_values(each.nodes, each.results)]))
        blocks = [Block(captured, each.nodes, each.results) for each in branches]
        nodes = [node for each in branches for node in each.nodes]
        outputs = [
            Value(a.elem_type, condition.is_static and a.is_static and b.is_static)
            for a, b in zip(*[each.results for each in branches], strict=False)
        ]
        node = Node(
            label,
            lambda taken, *operands: blocks[as_number(taken)](*operands),
            *self._builder.bind([condition, *captured], [None] * (1 + len(captured))),
            outputs,
            is_eager=not condition.is_static or any(each.is_eager for each in nodes),
            has_products=any(each.has_products for each in nodes),
            blocks=blocks,
        )
        scope.nodes.append(node)
        return outputs


def _output_node(name: str, value: Value) -> Node:
    """A result is row-major, and shares its memory with nothing."""

    def compute(x: Tensor) -> Sequence[Tensor]:
        return [
            contiguous(rounded(x, value.elem_type)) if value.elem_type in HALVES else x._of(x._array.row_major_copy())
        ]

    variables = [value] if value.constant is None else []
    return Node(
        f"the output {name!r}",
        compute,
        [value.constant],
        variables,
        [(0, None)] * len(variables),
        [Value(value.elem_type)],
    )


def lowered(file: File, fed: Sequence[str], device: str) -> Block:
    """The block takes the inputs that `fed` names."""
    graph, builder = file.model.graph, Builder(file, device)
    scope = Scope(ChainMap(), opset_of(file.model.opset_import), {}, [], ChainMap())
    elem_types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    inputs = [Value(elem_types[name]) for name in fed]
    for name, value in zip(fed, inputs, strict=True):
        scope.define(name, value)
    results = _Lowering(file, builder).graph(graph, scope, fed)
    refuse(builder.missing)
    for info, value in zip(graph.output, results, strict=True):
        if info.type.ByteSize() and type_name(info) not in (name_of(value.elem_type), name_of(TensorProto.UNDEFINED)):
            raise invalid(
                f"the output {info.name!r} is declared as {type_name(info)}, but is {name_of(value.elem_type)}"
            )
    ends = [_output_node(info.name, value) for info, value in zip(graph.output, results, strict=True)]
    return Block(inputs, [*used_by(scope.nodes, results), *ends], [node.outputs[0] for node in ends])
