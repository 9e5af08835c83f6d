"""Makes a model's constants and nodes. Equal ones are shared, and a node of constants is computed at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper

from convdrop._backend import Tracing
from convdrop._program.trace import Observer
from convdrop._tensor import Tensor
from convdrop.onnx._binding import Operation, operation_of
from convdrop.onnx._errors import InvalidArgument, invalid, past_limit
from convdrop.onnx._file import File
from convdrop.onnx._graph import Conversion, Node, Value
from convdrop.onnx._scope import Scope
from convdrop.onnx._types import HELD_IN, held, name_of

# Folding may allocate this much, and more in proportion to the weights.
MOST_FOLDED_BYTES = 1 << 30
_FOLDED_PER_WEIGHT_BYTE = 4
# Equal constants of up to this size become one.
_SMALL_BYTES = 256
_PLAIN_CONSTANTS = {
    **dict.fromkeys([AttributeProto.INT, AttributeProto.INTS], TensorProto.INT64),
    **dict.fromkeys([AttributeProto.FLOAT, AttributeProto.FLOATS], TensorProto.FLOAT),
}


class _Budget(Observer):
    """Counts allocations, before their memory is touched."""

    def __init__(self) -> None:
        self.limit, self.spent = MOST_FOLDED_BYTES, 0

    def allocated(self, owner: object, address: int, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise past_limit(f"folding the model's constants makes more than {self.limit:,} bytes")


class Builder:
    """`missing` counts what convdrop lacks. Once it has any, values only get their types, so that all can be listed."""

    def __init__(self, file: File, device: str) -> None:
        self._file, self._budget = file, _Budget()
        self._to_device: Conversion = None if device == "cpu" else lambda x: x.to(device)
        self.missing = Counter[str]()
        self._small: dict[Hashable, Value] = {}
        self._operations: dict[Hashable, Operation] = {}
        # Static nodes that are equal share one, by which a `Block` knows that it has already run them.
        self._computes: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}
        self._converted: dict[Hashable, Any] = {}

    def constant(self, tensor: TensorProto, name: str, raw: bytes | None = None) -> Value:
        elem_type = tensor.data_type
        if elem_type not in HELD_IN:
            self.missing[f"constants of {name_of(elem_type)}"] += 1
            return Value(elem_type)
        array = self._file.array(tensor, name, raw)
        self._budget.limit += _FOLDED_PER_WEIGHT_BYTE * array.nbytes
        if array.nbytes > _SMALL_BYTES:
            return Value(elem_type, True, held(array, elem_type))
        key = elem_type, array.shape, array.tobytes()
        if key not in self._small:
            self._small[key] = Value(elem_type, True, held(array, elem_type))
        return self._small[key]

    def constant_node(self, attributes: list[AttributeProto], label: str) -> Value:
        if len(attributes) != 1:
            raise invalid(f"{label} has {len(attributes)} attributes, and needs one")
        (attribute,) = attributes
        if attribute.type == AttributeProto.TENSOR:
            return self.constant(attribute.t, label)
        if attribute.type not in _PLAIN_CONSTANTS:
            self.missing[f"Constant with {attribute.name}"] += 1
            return Value(TensorProto.UNDEFINED)
        elem_type = _PLAIN_CONSTANTS[attribute.type]
        return Value(elem_type, True, held(np.array(helper.get_attribute_value(attribute)), elem_type))

    def bind(
        self, inputs: Sequence[Value | None], conversions: Sequence[Conversion]
    ) -> tuple[list[Any], list[Value], list[tuple[int, Conversion]]]:
        """A node's `arguments`, `inputs` and `places`. Constants are converted now, and the rest on each run."""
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

    def operator(
        self, proto: NodeProto, inputs: list[Value | None], attributes: list[AttributeProto], scope: Scope, label: str
    ) -> list[Value]:
        elem_types = [None if value is None else value.elem_type for value in inputs]
        if TensorProto.UNDEFINED in elem_types and self.missing:
            return [Value(TensorProto.UNDEFINED) for _ in proto.output]
        spelled = [each.SerializeToString() for each in attributes]
        key = proto.op_type, scope.opset, tuple(elem_types), tuple(map(bool, proto.output)), *spelled
        if key not in self._operations:
            self._operations[key] = operation_of(
                proto, attributes, elem_types, scope.opset, label, lambda tensor: self.constant(tensor, label).constant
            )
        operation = self._operations[key]
        self.missing.update(operation.missing)
        if self.missing:
            return [Value(elem_type) for elem_type in operation.elem_types]
        # Its second input only lends its type.
        inputs = inputs[:1] if proto.op_type == "CastLike" else inputs
        identity = object() if operation.rule.draws(inputs) else (key, *inputs)
        if identity not in scope.results:
            scope.results[identity] = self._added(operation, key, inputs, scope, label)
        return scope.results[identity]

    def _added(
        self, operation: Operation, key: Hashable, inputs: list[Value | None], scope: Scope, label: str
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
            arguments, variables, places = self.bind(inputs, conversions)
        except ValueError as error:
            raise invalid(f"{label} cannot take its constants: {error}") from None
        compute = operation.bound()
        if is_static and variables:
            constants = [value if value and value.constant is not None else None for value in inputs]
            compute = self._computes.setdefault((key, *constants), compute)
        outputs = [Value(elem_type, is_static) for elem_type in operation.elem_types]
        node = Node(label, compute, arguments, variables, places, outputs, is_static)
        node.is_eager = draws or reads_feeds or (rule.reads_all and not is_static)
        node.has_products, node.only_shapes = rule.has_products, rule.only_shapes
        if variables or draws or not self._folded(node, scope):
            scope.nodes.append(node)
        return outputs

    def _folded(self, node: Node, scope: Scope) -> bool:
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
