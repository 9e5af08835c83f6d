"""A chain of operators in one pass has the bits of the operators run one by one."""

import numpy as np
import pytest

import convdrop as cd
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._array import Array
from convdrop._backend import HOST
from convdrop._backend.cpu.ops import CHAIN
from convdrop._backend.protocol import MOST_CHAIN_OPERANDS, MOST_LINKS, Value
from convdrop._program.graph import reads_and_writes

ARITY = {
    **dict.fromkeys(["copy", "relu", "neg", "sigmoid", "tanh", "gelu", "gelu_tanh", "exp"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "gated", "maximum"], 2),
    **{"clamp": 3, "leak": 3, "normalize": 4, "normalize_backward": 7},
}
SHAPES = [(), (1,), (5,), (2, 24, 9, 7), (1, 16, 33, 20), (3, 3, 50), (2, 100, 7, 7), (1, 2, 5000), (2, 3, 2, 5, 17)]


def array_of(values):
    return cd.from_numpy(values)._array


def random_array(rng, shape, dtype, layout):
    values = np.asarray(rng.standard_normal(shape), dtype)
    return laid_out(values, layout, rng) if shape else values


def random_chain(rng, out, layout):
    links, arrays = [], 0
    for number in range(int(rng.integers(1, pick(rng, [4, MOST_LINKS + 1])))):
        name, operands = pick(rng, list(ARITY)), []
        for slot in range(ARITY[name]):
            kind = pick(rng, ["value", "number", "whole", "part", "part", "out"]) if slot else "latest"
            if kind in ("latest", "value") or arrays == MOST_CHAIN_OPERANDS:
                operands.append(Value(number if kind == "latest" else int(rng.integers(number + 1))))
            elif kind == "number":
                operands.append(float(rng.standard_normal()))
            else:
                shape = tuple(size if kind == "whole" or rng.random() < 0.4 else 1 for size in out.shape)
                values = random_array(rng, shape, out.dtype, pick(rng, [layout, layout, *LAYOUTS[:3]]))
                operands.append(array_of(out if kind == "out" else values))
                arrays += 1
        links.append((name, tuple(operands)))
    return tuple(links)


def one_by_one(out, links):
    values = [out.copy()]
    for name, operands in links:
        given = [values[each.number] if isinstance(each, Value) else each for each in operands]
        values.append(Array.empty(HOST, out.dtype, out.shape).assign(name, *given))
    return cd.Tensor._of(values[-1])


def test_chain_has_the_bits_of_its_operators(isa, seeds):
    for seed in seeds(150):
        rng = np.random.default_rng([seed, len(isa), 41])
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        layout = pick(rng, [*LAYOUTS[:-1], "default", "channels_last"])
        out = random_array(rng, pick(rng, SHAPES), pick(rng, DTYPES), layout)
        links = random_chain(rng, out, layout)
        expected = one_by_one(array_of(out), links)
        CHAIN(array_of(out), links)
        assert_same_bits(out, expected, f"seed {seed}")


def test_chain_declares_that_it_reads_its_result_only_if_it_does():
    out, x = cd.zeros(3)._array, cd.ones(3)._array
    for first, is_read in ((Value(0), True), (x, False)):
        reads, writes = reads_and_writes(CHAIN, (out, (("relu", (first,)), ("add", (Value(1), x)))))
        assert any(each is out for each in reads) is is_read
        assert {id(each) for each in writes} == {id(out)}


def test_chain_beyond_its_limits_is_refused():
    out, x = cd.zeros(3)._array, cd.ones(3)._array
    CHAIN(out, (("relu", (1.0,)),) * MOST_LINKS)
    CHAIN(out, (("relu", (x,)),) * MOST_CHAIN_OPERANDS)
    for links, message in (
        ((("relu", (1.0,)),) * (MOST_LINKS + 1), "links are out of range"),
        ((("relu", (x,)),) * (MOST_CHAIN_OPERANDS + 1), "arrays are too many"),
        ((("relu", (Value(1),)),), "earlier link"),
        ((("relu", (x.copy(cd.float64),)),), "one dtype"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            CHAIN(out, links)
