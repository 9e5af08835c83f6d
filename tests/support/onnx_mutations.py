"""Runs damaged models under a cap on memory and time. usage: onnx_mutations.py COUNT

It prints each case that ends in anything but a result or a session's own error, and then how all of them ended.
"""

import faulthandler
import random
import resource
import sys
import warnings
from collections import Counter

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from onnx import ModelProto, numpy_helper

import convdrop.onnx as ours
from convdrop.onnx._operators import RULES
from onnx_cases import arrays, node_cases
from onnx_models import branching, network

MOST_BYTES, MOST_SECONDS = 3 << 30, 30
INTEGERS = [
    0,
    1,
    -1,
    2,
    -2,
    3,
    4,
    5,
    7,
    9,
    16,
    100,
    1000,
    2**15,
    2**20,
    2**31 - 1,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e4, 1e30, np.inf, -np.inf, np.nan]


def originals():
    """Two of the suite's for each operator, with small operands as weights, and two of our own."""
    counts, found = Counter(), [network(), branching()] * 10
    for case in sorted(node_cases(), key=lambda case: (-len(case.model.graph.node[0].attribute), case.name)):
        (first, *others), names = case.model.graph.node, [each.name for each in case.model.graph.input]
        if others or first.op_type not in {*RULES, "If"} or counts[first.op_type] == 2:
            continue
        try:
            ours.InferenceSession(case.model)
        except ours.UnsupportedModel:
            continue
        counts[first.op_type] += 1
        model, feed = ModelProto(), dict(zip(names, map(np.asarray, arrays(case.data_sets[0][0])), strict=True))
        model.CopyFrom(case.model)
        for name in names[1:] if counts[first.op_type] == 1 else ():
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
        del model.graph.input[len(feed) :]
        for each in model.graph.input:
            each.type.tensor_type.ClearField("shape")
        found.append((model, feed))
    return found


def fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for each in value if field.is_repeated else [value]:
                yield from fields(each)


def other_value(rng, field, words):
    if field.type == FieldDescriptor.TYPE_ENUM:
        return rng.choice(field.enum_type.values).number
    if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        word = rng.choice(list(RULES) if field.name == "op_type" else [*words, "", "linear", "SAME_LOWER"])
        return word if field.type == FieldDescriptor.TYPE_STRING else word.encode()
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    return rng.choice(INTEGERS) if field.type == FieldDescriptor.TYPE_INT64 else rng.randrange(30)


def change_field(rng, model, feed):
    places = list(fields(model))
    words = [getattr(message, "name", "") for message, _ in places] + [
        name for n in model.graph.node for name in n.output
    ]
    weights = [8 if field.name in ("i", "ints", "f", "s", "dims", "op_type", "input") else 1 for _, field in places]
    ((message, field),) = rng.choices(places, weights)
    if field.is_repeated:
        items = getattr(message, field.name)
        at, action = rng.randrange(len(items)), rng.random()
        if action < 0.2:
            del items[at]
        elif action < 0.35 or field.type == FieldDescriptor.TYPE_MESSAGE:
            items.append(items[at])
        else:
            items[at] = other_value(rng, field, words)
    elif field.type == FieldDescriptor.TYPE_MESSAGE or rng.random() < 0.1:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, other_value(rng, field, words))


def other_array(rng, array):
    if rng.random() < 0.5 and array.size:
        changed = array.copy()
        changed.flat[rng.randrange(array.size)] = np.array(
            rng.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)
        ).astype(array.dtype)
        return changed
    shape, at = list(array.shape), rng.randrange(array.ndim + 1)
    shape[at : at + rng.randrange(2)] = [rng.choice([0, 1, 2, 3, 5])] * (rng.random() < 0.8)
    return np.resize(array, shape)


def change_array(rng, model, feed):
    name = rng.choice([*feed, *model.graph.initializer, None])
    if isinstance(name, str):
        feed[name] = other_array(rng, feed[name])
    elif name is not None:
        name.CopyFrom(numpy_helper.from_array(other_array(rng, numpy_helper.to_array(name)), name.name))


def mutated(seed, models):
    rng, model = random.Random(seed), ModelProto()
    original, feed = rng.choice(models)
    model.CopyFrom(original)
    feed = dict(feed)
    changes = rng.choice([[change_array], [change_array] * 2, [change_field], [change_array, change_field], []])
    for change in changes:
        change(rng, model, feed)
    data = bytearray(model.SerializeToString())
    if not changes:
        at = rng.randrange(min(len(data), 1000))
        data[at : rng.choice([at, at + 1, at + 1, at + 1, len(data)])] = rng.randbytes(1)
    return bytes(data), feed


def main(count):
    models, outcomes = originals(), Counter()
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    for seed in range(count):
        with warnings.catch_warnings(action="ignore"):
            data, feed = mutated(seed, models)
        print(f"case {seed}", file=sys.stderr)
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        try:
            with warnings.catch_warnings(action="error"):
                ours.InferenceSession(data).run(None, feed)
            outcomes["result"] += 1
        except (ours.InvalidModel, ours.UnsupportedModel, ours.InvalidArgument) as error:
            outcomes[type(error).__name__] += 1
        except Exception as error:
            print(f"case {seed}: {error!r}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
