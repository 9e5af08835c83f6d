"""Memory that tensors share with each other and with other libraries."""

import copy
import pickle
from collections import deque

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop import nn
from devices import tensor_on, to_numpy

BYTES = np.array([[255, 0, 2, 1], [0, 128, 1, 254]], np.uint8)
FLAGS = BYTES != 0


def out_of_band(x):
    buffers = []
    return pickle.loads(pickle.dumps(x, 5, buffer_callback=buffers.append), buffers=buffers)


def written_later(through):
    x = cd.zeros(BYTES.shape, dtype=cd.bool)
    through(x).view(np.uint8)[...] = BYTES
    return x


def changed_after_the_import():
    memory = np.zeros_like(BYTES)
    x = cd.from_numpy(memory.view(bool))
    memory[...] = BYTES
    return x


def odd():
    return BYTES.copy().view(bool)


WAYS_IN = {
    "tensor": lambda: cd.tensor(odd()),
    "from_numpy": lambda: cd.from_numpy(odd()),
    "as_tensor": lambda: cd.as_tensor(odd()),
    "operand": odd,
    "buffer": lambda: cd.tensor(memoryview(BYTES.tobytes()).cast("?", BYTES.shape)),
    "from_dlpack": lambda: cd.from_dlpack(torch.tensor(BYTES).view(torch.bool)),
    "pickle": lambda: pickle.loads(pickle.dumps(cd.from_numpy(odd()))),
    "deepcopy": lambda: copy.deepcopy(cd.from_numpy(odd())),
    "changed after the import": changed_after_the_import,
    "numpy": lambda: written_later(cd.Tensor.numpy),
    "data": lambda: written_later(lambda x: x.data.numpy()),
    "__dlpack__": lambda: written_later(lambda x: torch.from_dlpack(x).numpy()),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_bool_is_true_for_any_byte_but_zero(way):
    assert cd.sum(WAYS_IN[way]()).item() == 6


def assigned(target, key, value):
    target[key] = value
    return target


USES = [
    lambda m, x: m.float(),
    lambda m, x: m.byte(),
    lambda m, x: m * x,
    lambda m, x: m * m.flip(1),
    lambda m, x: m + m.flip(1),
    lambda m, x: ~m,
    lambda m, x: m & m.flip(1),
    lambda m, x: m ^ m.flip(1),
    lambda m, x: m == m.flip(1),
    lambda m, x: m < m.flip(1),
    lambda m, x: m == True,  # noqa: E712
    lambda m, x: m.all(0),
    lambda m, x: m.argmax(1),
    lambda m, x: m.amax(1),
    lambda m, x: m.topk(3).indices,
    lambda m, x: m.clone(),
    lambda m, x: m[[1, 0]],
    lambda m, x: cd.cat([m, m]),
    lambda m, x: F.pad(m, (1, 1)),
    lambda m, x: cd.where(m, x, -x),
    lambda m, x: cd.where(m.repeat(1, 40), x.repeat(1, 40), 0),
    lambda m, x: x[m],
    lambda m, x: x.masked_fill(m, 9),
    lambda m, x: assigned(x, m, x[0, 0]),
    lambda m, x: assigned(x, m, x.flatten()[:6] * 2),
    lambda m, x: assigned(x > 0, [1, 0], m),
    lambda m, x: x.copy_(m),
    lambda m, x: m.clone().mul_(m),
]


def test_every_use_of_such_a_bool_gives_the_bytes_that_a_plain_one_does(device):
    for at, use in enumerate(USES):
        found, expected = (
            to_numpy(use(tensor_on(device, flags), cd.arange(8.0, device=device).view(2, 4)))
            for flags in (odd(), FLAGS)
        )
        assert found.tobytes() == expected.tobytes(), at


def test_such_a_bool_moves_to_cuda_and_serves_as_an_index(cuda):
    assert cd.from_numpy(odd()).to(cuda).sum().item() == 6
    assert cd.arange(8, device=cuda).view(2, 4)[odd()].tolist() == [0, 2, 3, 5, 6, 7]


def test_importing_such_a_bool_shares_its_memory_and_leaves_it_alone():
    values = odd()
    x = cd.from_numpy(values)
    x.sum()
    x[0, 1] = True
    assert values.view(np.uint8)[0].tolist() == [255, 1, 2, 1]


def parameter_of_a_copied_module(x):
    module = nn.Identity()
    module.weight = nn.Parameter(x, requires_grad=False)
    return copy.copy(copy.copy(module).weight)


ALIASES = {
    "copy": copy.copy,
    "copy of a Parameter": lambda x: copy.copy(nn.Parameter(x, requires_grad=False)),
    "copy of a module": parameter_of_a_copied_module,
    "detach": cd.Tensor.detach,
    "as_tensor": cd.as_tensor,
    "from_dlpack": cd.from_dlpack,
    "numpy": lambda x: cd.from_numpy(x.numpy()),
    "a part through numpy": lambda x: cd.as_tensor(np.asarray(x)[::-1][:1]),
    "DLPack through NumPy": lambda x: cd.from_dlpack(x.numpy()),
    "DLPack through PyTorch": lambda x: cd.from_dlpack(torch.from_dlpack(x)),
}


def assert_the_write_is_noticed(saved, write):
    y = (cd.ones(saved.shape, requires_grad=True) * saved).sum()
    write()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize("name", ALIASES)
def test_a_write_through_an_alias_is_noticed_in_both_directions(name):
    x = cd.ones(3)
    assert_the_write_is_noticed(x, lambda: ALIASES[name](x).mul_(5))
    assert_the_write_is_noticed(ALIASES[name](x), lambda: x.mul_(5))


@pytest.mark.parametrize(
    ("make", "share"), [(np.ones, cd.from_numpy), (np.ones, cd.as_tensor), (torch.ones, cd.from_dlpack)]
)
def test_two_imports_of_one_array_count_their_writes_together(make, share):
    values = make((2, 3))
    assert_the_write_is_noticed(share(values), lambda: share(values.T).mul_(5))


def test_writes_by_functions_on_a_tensors_array_are_noticed():
    x = cd.ones(3)
    assert_the_write_is_noticed(x.numpy(), lambda: x.mul_(5))
    assert_the_write_is_noticed(x, lambda: F.relu(x.numpy(), inplace=True))
    assert_the_write_is_noticed(x, lambda: np.copyto(x, 2))
    assert_the_write_is_noticed(x, lambda: np.copyto(dst=x, src=2))
    assert_the_write_is_noticed(x, lambda: np.put(a=x, ind=[0], v=[3]))
    assert_the_write_is_noticed(x, lambda: np.clip(x, 0, 1, x))
    assert_the_write_is_noticed(x, lambda: np.nan_to_num(x, copy=False))
    assert_the_write_is_noticed(x, lambda: np.sum(np.ones((4, 3)), 0, out=x))
    assert x.tolist() == [4, 4, 4]


def test_separate_memory_and_data_count_separately():
    values, w = np.ones((2, 3), np.float32), cd.ones(3, requires_grad=True)
    x = cd.from_numpy(values[0])
    y = (w * x).sum()
    for other in (cd.from_numpy(values[1]), copy.deepcopy(x), out_of_band(x), x.clone()):
        other.mul_(5)
    x.data.mul_(1)
    y.backward()
    assert w.grad.tolist() == [1, 1, 1]


def test_an_alias_keeps_its_own_read_only_flag():
    x = cd.ones(3)
    with pytest.raises(ValueError, match="read-only"):
        cd.from_numpy(np.broadcast_to(x.numpy(), 3)).mul_(2)
    values = np.ones(3)
    frozen = cd.from_numpy(np.broadcast_to(values, 3))
    cd.from_numpy(values).mul_(2)
    assert frozen.tolist() == [2, 2, 2]


def test_a_shallow_copy_is_a_leaf_of_the_same_kind(device):
    x = nn.Parameter(cd.ones(2, device=device))
    x.grad, x.label = cd.zeros_like(x), "bias"
    twin = copy.copy(x)
    x.detach().mul_(2)
    assert (type(twin), twin.requires_grad, twin.label, twin.tolist()) == (nn.Parameter, True, "bias", [2, 2])
    assert twin.grad is x.grad


@pytest.mark.parametrize("alias", [lambda x: x.data, lambda x: cd.from_numpy(x.numpy())], ids=["data", "numpy"])
def test_an_alias_of_a_leafs_grad_may_be_the_gradient(alias):
    a, b = cd.ones(2, requires_grad=True), cd.ones(2, requires_grad=True)
    a.grad = cd.ones(2)
    (a + b).backward(alias(a.grad))
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [1, 1])


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle 4": lambda x: pickle.loads(pickle.dumps(x, 4)),
    "pickle 5": lambda x: pickle.loads(pickle.dumps(x, 5)),
    "out of band": out_of_band,
    "from_dlpack": lambda x: cd.from_dlpack(x, copy=True),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_a_read_only_tensor_can_be_written(name):
    frozen = np.frombuffer(np.ones(600, np.float32).tobytes(), np.float32)
    for values in (frozen, frozen[:2], frozen.reshape(2, -1).T, frozen[::-2], np.broadcast_to(frozen[0], (2, 3))):
        assert (COPIES[name](cd.from_numpy(values)).add_(1) == 2).all()
    assert (frozen == 1).all()


@pytest.mark.parametrize("make", [np.ones, torch.ones, cd.ones])
@pytest.mark.parametrize(("copies", "expected"), [(True, 1), (False, 2), (None, 2)])
def test_from_dlpack_takes_the_protocols_keywords(make, copies, expected):
    source = make(2)
    cd.from_dlpack(source, copy=copies, device="cpu").mul_(2)
    assert source.tolist() == [expected] * 2


def test_from_dlpack_says_what_it_cannot_share():
    with pytest.raises(ValueError, match="negated lazily, so it needs a copy"):
        cd.from_dlpack(torch.tensor([2j]).conj().imag, copy=False)
    with pytest.raises(TypeError, match="copy must be True or False"):
        cd.from_dlpack(np.ones(1), copy="no")
    with pytest.raises((RuntimeError, BufferError), match=r"from_dlpack: a Tensor of dtype torch.bfloat16 cannot"):
        cd.from_dlpack(torch.ones(1, dtype=torch.bfloat16))


def test_dlpack_export_takes_the_protocols_keywords():
    x = cd.arange(3.0)
    assert torch.from_dlpack(x[::-1].__dlpack__(copy=True)).tolist() == [2, 1, 0]
    torch.from_dlpack(x.__dlpack__(copy=True)).zero_()
    torch.from_dlpack(x.__dlpack__(stream=-1, dl_device=(1, 0), copy=False)).add_(1)
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(BufferError, match=r"dl_device=\(2, 0\) is not the CPU"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream=7 has no meaning"):
        x.__dlpack__(stream=7)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs NumPy's versioned DLPack")
def test_numpy_may_ask_for_a_copy_on_the_cpu(device):
    x = cd.arange(3.0, device=device)
    values = np.from_dlpack(x[::-1], device="cpu", copy=True)
    x.zero_()
    assert values.tolist() == [2, 1, 0]


REDUCTIONS = [np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.ptp, np.any, np.all, np.argmax, np.argmin]


@pytest.mark.parametrize("function", REDUCTIONS)
def test_numpys_reductions_give_numpys_results(function):
    values = np.array([[1, 0, 7], [4, 2, 3]], np.float32)
    for options in ({}, {"axis": 1}, {"axis": 0, "keepdims": True}):
        expected = function(values, **options)
        np.testing.assert_array_equal(function(cd.from_numpy(values), **options), expected, strict=True)
    out = np.zeros_like(expected)
    assert function(cd.from_numpy(values), out=out, **options) is out
    np.testing.assert_array_equal(out, expected)


CALLS = [
    lambda x: np.sum(x, dtype=np.float64, where=x > 1),
    lambda x: np.std(x, ddof=1),
    lambda x: np.size(x),
    lambda x: np.size(a=x, axis=1),
    lambda x: np.squeeze(x[:1], axis=0),
    lambda x: np.round(x / 3, 1),
    lambda x: np.clip(x, 1, 3),
    lambda x: np.repeat(x, 2),
    lambda x: np.cumsum(x),
    lambda x: np.allclose(x, x),
    lambda x: np.concatenate(deque([x, x])),
]


@pytest.mark.parametrize("call", CALLS)
def test_numpys_other_functions_give_numpys_results(call):
    values = np.array([[1, 0, 7], [4, 2, 3]], np.float32)
    np.testing.assert_array_equal(np.asarray(call(cd.from_numpy(values))), call(values), strict=True)


def test_numpy_never_drops_a_graph_silently():
    x = cd.ones(1, 2, requires_grad=True)
    assert (np.shape(x), np.size(x), np.squeeze(x).requires_grad, np.flip(x).requires_grad) == ((1, 2), 2, True, True)
    for call in (np.sum, lambda x: np.array_equal(x, x)):
        with pytest.raises(RuntimeError, match=r"requires a gradient.*detach"):
            call(x)
