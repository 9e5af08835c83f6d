"""From a model's protobuf to a block of nodes. Functions are inlined, and what is constant is computed."""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper

from convdrop._backend import Tracing
from convdrop._ops.views import contiguous
from convdrop._tensor import Tensor
from convdrop.onnx._binding import Operation, operation_of
from convdrop.onnx._errors import InvalidArgument, invalid, past_limit
from convdrop.onnx._file import File
from convdrop.onnx._graph import Block, Conversion, Node, Value, free_values, used_by
from convdrop.onnx._operators.table import as_number
from convdrop.onnx._survey import functions_of, opset_of, refuse, type_name
from convdrop.onnx._types import HALVES, HELD_IN, held, name_of, rounded

# Folding may allocate this much, and four times the weights.
MOST_FOLDED_BYTES = 1 << 30
# Equal constants of up to this size become one.
_SMALL_BYTES = 256


class _Budget:
    """A trace that only counts allocations, before their memory is touched."""

    def __init__(self) -> None:
        self.limit, self.spent = MOST_FOLDED_BYTES, 0

    def allocated(self, owner: object, address: int, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise past_limit(f"folding the model's constants makes more than {self.limit:,} bytes")

    def record(self, primitive: object, arguments: object) -> None:
        pass

    def note_escape(self, operand: object, how: str) -> None:
        pass


class _Scope(NamedTuple):
    # None is an optional input that a function's caller has left out.
    values: ChainMap[str, Value | None]
    opset: int
    attributes: Mapping[str, AttributeProto]  # of the function that is being inlined
    nodes: list[Node]
    # The results of each operation so far, by its operands.
    results: ChainMap[Hashable, list[Value]]
    in_branch: bool = False


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in [each.g for each in node.attribute if each.HasField("g")]:
        own = {name for each in graph.node for name in each.output} | {each.name for each in graph.initializer}
        yield from {*[name for each in graph.node for name in _names_read(each)], *[e.name for e in graph.output]} - own


def _in_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The file's own order, as far as that has each node after its operands."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    awaited = [{makers[name] for name in _names_read(node) if name in makers} for node in nodes]
    waiters: list[list[int]] = [[] for _ in nodes]
    for at, earlier in enumerate(awaited):
        for maker in earlier:
            waiters[maker].append(at)
    ready = [at for at, earlier in enumerate(awaited) if not earlier]
    while ready:
        yield nodes[at := heappop(ready)]
        for waiter in waiters[at]:
            awaited[waiter].remove(at)
            if not awaited[waiter]:
                heappush(ready, waiter)
    if stuck := [at for at, earlier in enumerate(awaited) if earlier]:
        at, seen = stuck[0], set()
        while at not in seen:
            seen.add(at)
            at = min(awaited[at])
        raise invalid(f"the graph has a cycle: {_label(nodes[at])} depends on its own result")


def _label(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _find(scope: _Scope, name: str, user: str) -> Value | None:
    try:
        return scope.values[name] if name else None
    except KeyError:
        raise invalid(f"{user} needs {name!r}, which is no input, weight or result") from None


def _define(scope: _Scope, name: str, value: Value | None) -> None:
    if name in scope.values.maps[0]:
        raise invalid(f"{name!r} is defined twice")
    if name:
        scope.values[name] = value


def _attributes(node: NodeProto, scope: _Scope) -> list[AttributeProto]:
    found = []
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found.append(attribute)
        elif attribute.ref_attr_name in scope.attributes:
            found.append(AttributeProto())
            found[-1].CopyFrom(scope.attributes[attribute.ref_attr_name])
            found[-1].name = str(attribute.name)
    return found


class _Lowering:
    def __init__(self, file: File, device: str) -> None:
        self._file, self._functions, self._budget = file, functions_of(file.model), _Budget()
        self._to_device: Conversion = None if device == "cpu" else lambda x: x.to(device)
        self.missing = Counter[str]()
        self._small: dict[Hashable, Value] = {}
        self._operations: dict[Hashable, Operation] = {}
        self._computes: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}
        self._converted: dict[Hashable, Any] = {}

    def constant(self, tensor: TensorProto, name: str, raw: bytes | None = None) -> Value:
        kind = tensor.data_type
        if kind not in HELD_IN:
            self.missing[f"constants of {name_of(kind)}"] += 1
            return Value(kind)
        array = self._file.array(tensor, name, raw)
        self._budget.limit += 4 * array.nbytes
        key = (kind, array.shape, array.tobytes()) if array.nbytes <= _SMALL_BYTES else object()
        if key not in self._small:
            self._small[key] = Value(kind, True, held(array, kind))
        return self._small[key]

    def graph(self, graph: GraphProto, scope: _Scope, fed: Collection[str] | None = None) -> list[Value]:
        """`fed` is None for a branch."""
        for at, tensor in enumerate(graph.initializer):
            if tensor.name not in (fed or ()):
                raw = None if fed is None else self._file.raw.get(at)
                _define(scope, tensor.name, self.constant(tensor, tensor.name, raw))
        self._nodes(graph.node, scope)
        outputs = [_find(scope, info.name, "the graph's output") for info in graph.output]
        if not outputs or None in outputs:
            raise invalid(f"the graph {graph.name!r} lacks an output, or the name of one")
        return [value for value in outputs if value]

    def _nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        for node in _in_order(list(nodes)):
            label, attributes = _label(node), _attributes(node, scope)
            inputs = [_find(scope, name, label) for name in node.input]
            outputs: Sequence[Value | None]
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                outputs = self._inlined(function, inputs, attributes, scope)[: len(node.output)]
            elif node.op_type == "Constant":
                outputs = [self._constant_node(attributes, label)]
            elif node.op_type == "If":
                outputs = self._branches(inputs, attributes, scope, label)
            else:
                outputs = self._operator(node, inputs, attributes, scope, label)
            if len(outputs) != len(node.output):
                raise invalid(f"{label} names {len(node.output)} results, but gives {len(outputs)}")
            for name, value in zip(node.output, outputs, strict=True):
                _define(scope, name, value)

    def _inlined(
        self, function: FunctionProto, inputs: list[Value | None], attributes: list[AttributeProto], scope: _Scope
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
        return [_find(inner, name, label) for name in function.output]

    def _constant_node(self, attributes: list[AttributeProto], label: str) -> Value:
        if len(attributes) != 1:
            raise invalid(f"{label} has {len(attributes)} attributes, and needs one")
        (attribute,), kinds = attributes, AttributeProto
        if attribute.type == kinds.TENSOR:
            return self.constant(attribute.t, label)
        if attribute.type not in (kinds.FLOAT, kinds.FLOATS, kinds.INT, kinds.INTS):
            self.missing[f"Constant with {attribute.name}"] += 1
            return Value(TensorProto.UNDEFINED)
        kind = TensorProto.INT64 if attribute.type in (kinds.INT, kinds.INTS) else TensorProto.FLOAT
        return Value(kind, True, held(np.array(helper.get_attribute_value(attribute)), kind))

    def _branches(
        self, inputs: list[Value | None], attributes: list[AttributeProto], scope: _Scope, label: str
    ) -> list[Value]:
        graphs = {each.name: each.g for each in attributes if each.HasField("g") and not each.g.input}
        condition = inputs[0] if len(inputs) == 1 else None
        if graphs.keys() != {"then_branch", "else_branch"} or not condition or condition.kind != TensorProto.BOOL:
            raise invalid(f"{label} needs one input of bools, and a then_branch and an else_branch without inputs")
        pair = graphs["else_branch"], graphs["then_branch"]
        if condition.constant is not None and condition.constant.numel() == 1:
            return self.graph(pair[bool(condition.constant)], scope._replace(values=scope.values.new_child()))
        parts = []
        for graph in pair:
            inner = scope._replace(
                values=scope.values.new_child(), nodes=[], results=scope.results.new_child(), in_branch=True
            )
            results = self.graph(graph, inner)
            parts.append((used_by(inner.nodes, results), results))
        kinds = [[name_of(value.kind) for value in results] for _, results in parts]
        if kinds[0] != kinds[1] and not self.missing:
            raise invalid(f"one branch of {label} gives {kinds[0]}, and the other {kinds[1]}")
        captured = list(dict.fromkeys([value for part in parts for value in free_values(*part)]))
        blocks, nodes = [Block(captured, *part) for part in parts], [node for part in parts for node in part[0]]
        outputs = [
            Value(a.kind, condition.is_static and a.is_static and b.is_static)
            for a, b in zip(parts[0][1], parts[1][1], strict=False)
        ]
        node = Node(
            label,
            lambda taken, *operands: blocks[as_number(taken)](*operands),
            *self._bind([condition, *captured], [None] * (1 + len(captured))),
            outputs,
            is_eager=not condition.is_static or any(each.is_eager for each in nodes),
            has_products=any(each.has_products for each in nodes),
            blocks=blocks,
        )
        scope.nodes.append(node)
        return outputs

    def _bind(
        self, inputs: Sequence[Value | None], conversions: Sequence[Conversion]
    ) -> tuple[list[Any], list[Value], list[tuple[int, Conversion]]]:
        """Constants are converted now, and the rest on each run."""
        arguments, variables, places = list[Any](), [], []
        for place, (value, convert) in enumerate(zip(inputs, conversions, strict=True)):
            constant = None if value is None else value.constant
            if constant is not None and convert is not None:
                if (value, convert) not in self._converted:
                    self._converted[value, convert] = convert(constant)
                constant = self._converted[value, convert]
            elif constant is None and value is not None:
                variables.append(value)
                places.append((place, convert))
            arguments.append(constant)
        return arguments, variables, places

    def _operator(
        self, proto: NodeProto, inputs: list[Value | None], attributes: list[AttributeProto], scope: _Scope, label: str
    ) -> list[Value]:
        kinds = [None if value is None else value.kind for value in inputs]
        if TensorProto.UNDEFINED in kinds and self.missing:
            return [Value(TensorProto.UNDEFINED) for _ in proto.output]
        spelled = [each.SerializeToString() for each in attributes]
        key = proto.op_type, scope.opset, tuple(kinds), tuple(map(bool, proto.output)), *spelled
        if key not in self._operations:
            self._operations[key] = operation_of(
                proto, attributes, kinds, scope.opset, label, lambda tensor: self.constant(tensor, label).constant
            )
        operation = self._operations[key]
        self.missing.update(operation.missing)
        if self.missing:
            return [Value(kind) for kind in operation.kinds]
        # Its second input only lends its type.
        inputs = inputs[:1] if proto.op_type == "CastLike" else inputs
        identity = object() if operation.rule.draws(inputs) else (key, *inputs)
        if identity not in scope.results:
            scope.results[identity] = self._added(operation, key, inputs, scope, label)
        return scope.results[identity]

    def _added(
        self, operation: Operation, key: Hashable, inputs: list[Value | None], scope: _Scope, label: str
    ) -> list[Value]:
        rule, draws = operation.rule, operation.rule.draws(inputs)
        is_static = not draws and (rule.only_shapes or all(value.is_static for value in inputs if value))
        conversions = [rule.conversion(at, value) for at, value in enumerate(inputs)]
        reads_feeds = any(
            value and read and not value.is_static for value, read in zip(inputs, conversions, strict=True)
        )
        if not is_static:
            conversions = [each or self._to_device for each in conversions]
        try:
            arguments, variables, places = self._bind(inputs, conversions)
        except ValueError as error:
            raise invalid(f"{label} cannot take its constants: {error}") from None
        compute = operation.bound()
        if is_static and variables:
            constants = [value if value and value.constant is not None else None for value in inputs]
            compute = self._computes.setdefault((key, *constants), compute)
        outputs = [Value(kind, is_static) for kind in operation.kinds]
        node = Node(label, compute, arguments, variables, places, outputs, is_static)
        node.is_eager = draws or reads_feeds or (rule.reads_all and not is_static)
        node.has_products, node.only_shapes = rule.has_products, rule.only_shapes
        if variables or draws or not self._folded(node, scope):
            scope.nodes.append(node)
        return outputs

    def _folded(self, node: Node, scope: _Scope) -> bool:
        try:
            with Tracing(self._budget):
                results = node(())
        except InvalidArgument as error:
            # The branch may never be taken.
            if scope.in_branch:
                return False
            raise invalid(str(error).removeprefix("run: ").rstrip(".")) from None
        for value, result in zip(node.outputs, results, strict=True):
            value.constant = result
        return True


def _delivery(name: str, value: Value) -> Node:
    """A result is row-major, and shares its memory with nothing."""

    def compute(x: Tensor) -> Sequence[Tensor]:
        return [contiguous(rounded(x, value.kind)) if value.kind in HALVES else x._of(x._array.row_major_copy())]

    variables = [value] if value.constant is None else []
    return Node(
        f"the output {name!r}", compute, [value.constant], variables, [(0, None)] * len(variables), [Value(value.kind)]
    )


def lowered(file: File, fed: Sequence[str], device: str) -> Block:
    """The block takes the inputs that `fed` names."""
    graph, lowering = file.model.graph, _Lowering(file, device)
    scope = _Scope(ChainMap(), opset_of(file.model.opset_import), {}, [], ChainMap())
    kinds = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    inputs = [Value(kinds[name]) for name in fed]
    for name, value in zip(fed, inputs, strict=True):
        _define(scope, name, value)
    results = lowering.graph(graph, scope, fed)
    refuse(lowering.missing)
    for info, value in zip(graph.output, results, strict=True):
        if info.type.ByteSize() and type_name(info) not in (name_of(value.kind), name_of(TensorProto.UNDEFINED)):
            raise invalid(f"the output {info.name!r} is declared as {type_name(info)}, but is {name_of(value.kind)}")
    deliveries = [_delivery(info.name, value) for info, value in zip(graph.output, results, strict=True)]
    return Block(inputs, [*used_by(scope.nodes, results), *deliveries], [node.outputs[0] for node in deliveries])
