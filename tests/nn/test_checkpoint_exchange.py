"""Weights as PyTorch's tools and NumPy leave them load, or the error names the cause. Those tools read our files."""

import json
import warnings

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import convdrop as cd
from cases import python

# tools/gpu_check installs convdrop without its dependencies.
ml_dtypes = pytest.importorskip("ml_dtypes")

NARROW_FLOATS = [
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]


def network(m):
    m.manual_seed(int(m is torch))
    return m.nn.Sequential(m.nn.Conv1d(2, 3, 2), m.nn.BatchNorm1d(3), m.nn.Linear(3, 3), m.nn.Linear(3, 3))


def values(state):
    return {key: value.tolist() for key, value in state.items()}


def test_accelerate_loads_our_file(tmp_path):
    import accelerate

    ours, theirs = network(cd), network(torch)
    cd.save(ours, tmp_path / "model.safetensors")
    accelerate.load_checkpoint_in_model(theirs, str(tmp_path / "model.safetensors"))
    assert values(theirs.state_dict()) == values(ours.state_dict())


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_narrow_float_widens_as_in_pytorch(name, tmp_path):
    dtype = getattr(torch, name)
    x = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    safetensors.torch.save_file({"x": x}, tmp_path / "theirs")
    cd.save({"x": x}, tmp_path / "ours")
    back = safetensors.torch.load_file(tmp_path / "ours")["x"]
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), x.view(torch.uint8))
    as_array = np.frombuffer(x.view(torch.uint8).numpy(), getattr(ml_dtypes, name, name))
    found = [cd.load(tmp_path / each)["x"] for each in ("theirs", "ours")]
    for given in (x, as_array):
        holder = cd.nn.Module()
        holder.register_buffer("x", cd.zeros(len(x)))
        holder.load_state_dict({"x": given})
        found.append(holder.x)
    for each in found:
        np.testing.assert_array_equal(each.numpy(), x.float().numpy(), strict=True)


def test_a_bfloat16_file_loads_without_pytorch(tmp_path):
    safetensors.torch.save_file({"x": torch.tensor([1.5, -(2.0**100)]).bfloat16()}, tmp_path / "f")
    source = "import sys, convdrop as cd; x = cd.load(sys.argv[1]); cd.save(x, sys.argv[1]); print(x['x'].tolist())"
    result = python("-c", f"{source}; assert 'torch' not in sys.modules", tmp_path / "f")
    assert (result.returncode, result.stdout) == (0, f"{[1.5, -(2.0**100)]}\n")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_state_that_was_cast_whole_loads_with_its_batch_count(dtype, tmp_path, device):
    theirs, ours = network(torch), network(cd).to(device)
    theirs[1].num_batches_tracked += 7
    state = {key: value.to(dtype) for key, value in theirs.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "f")
    ours.load_state_dict(cd.load(tmp_path / "f"))
    assert values(ours.state_dict()) == values(state)
    for count in (0.5, float("inf"), float("nan")):
        with pytest.raises(RuntimeError, match="num_batches_tracked has float32 values that int64 cannot hold"):
            ours.load_state_dict({**state, "1.num_batches_tracked": torch.tensor(count, dtype=dtype)})


def test_a_scalar_that_numpy_gave_an_axis_loads():
    ours, state = network(cd), network(torch).state_dict()
    ours.load_state_dict({key: np.ascontiguousarray(value.numpy()) for key, value in state.items()})
    assert values(ours.state_dict()) == values(state)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint16", "uint32", "uint64"])
def test_integers_of_any_width_load_as_int64(dtype, tmp_path):
    numbers = [np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)]
    safetensors.numpy.save_file({"x": np.array(numbers, dtype)}, tmp_path / "f")
    x = cd.load(tmp_path / "f")["x"]
    assert (x.dtype, x.tolist()) == (cd.int64, numbers)


@pytest.mark.parametrize("array", [np.array([2**63], np.uint64), np.ones(1, np.complex64)], ids=["uint64", "complex"])
def test_values_that_no_tensor_holds_are_named(array, tmp_path):
    message = f"bias has {array.dtype} values that no tensor can hold"
    safetensors.numpy.save_file({"bias": array}, tmp_path / "f")
    with pytest.raises(cd.CheckpointError, match=message):
        cd.load(tmp_path / "f")
    with pytest.raises(TypeError, match=message):
        cd.nn.Linear(1, 1).load_state_dict({"bias": array}, strict=False)
    with pytest.raises(TypeError, match=message):
        cd.save({"bias": torch.from_numpy(array)}, tmp_path / "f")


def tie_weight(m, model):
    model[3].weight = model[2].weight


def tie_layer(m, model):
    model[3] = model[2]


def tie_row(m, model):
    model[3].bias = m.nn.Parameter(model[2].weight.detach()[1])


@pytest.mark.parametrize("tie", [tie_weight, tie_layer, tie_row])
def test_tied_weights_that_were_saved_once_load_only_where_they_are_tied(tie, tmp_path):
    ours, theirs = network(cd), network(torch)
    tie(torch, theirs)
    safetensors.torch.save_model(theirs, tmp_path / "f")
    with pytest.raises(RuntimeError, match=r"Missing keys: 3\."):
        ours.load_state_dict(cd.load(tmp_path / "f"))
    tie(cd, ours)
    assert ours.load_state_dict(cd.load(tmp_path / "f")) == ([], [])
    assert values(ours.state_dict()) == values(theirs.state_dict())


def test_a_weight_that_only_lies_beside_a_given_one_is_missing():
    model, memory = cd.nn.Module(), cd.zeros(6)
    for name, view in {"even": memory[:4:2], "odd": memory[1:2], "end": memory[4:], "all": memory}.items():
        model.register_buffer(name, view)
    assert model.load_state_dict({"even": cd.ones(2)}, strict=False).missing_keys == ["odd", "end", "all"]


@pytest.mark.parametrize("spelling", ["module.{}.{}", "_orig_mod.{}.{}", "_orig_mod.module.{}.{}", "{}._orig_mod.{}"])
@pytest.mark.parametrize("strict", [True, False])
def test_the_keys_of_a_wrapped_model_load(spelling, strict):
    ours, state = network(cd), network(torch).state_dict()
    wrapped = {spelling.format(*key.split(".")): value for key, value in state.items()}
    assert ours.load_state_dict(wrapped, strict) == ([], [])
    assert values(ours.state_dict()) == values(state)


def test_a_child_named_module_keeps_its_keys():
    model = cd.nn.Linear(1, 1, bias=False)
    model.module = cd.nn.Linear(1, 1, bias=False)
    model.load_state_dict({"weight": cd.ones(1, 1), "module.weight": cd.zeros(1, 1)})
    assert (model.weight.item(), model.module.weight.item()) == (1, 0)
    del model.module
    state = {"module.weight": cd.zeros(1, 1), "weight": cd.ones(1, 1), "module.other": None}
    assert model.load_state_dict(state, strict=False) == ([], ["module.weight", "module.other"])
    assert model.weight.item() == 1


MISPLACED = {
    r"one level down. Pass state\['state_dict'\]": lambda state: {"epoch": 1, "state_dict": state},
    "have the prefix 'model.'": lambda state: {f"model.{key}": value for key, value in state.items()},
    "lack the prefix '0.'": lambda state: {"weight": state["0.weight"], "bias": state["0.bias"]},
}


@pytest.mark.parametrize("message", MISPLACED)
def test_keys_at_another_level_are_explained(message):
    with pytest.raises(RuntimeError, match=message):
        network(cd).load_state_dict(MISPLACED[message](network(torch).state_dict()))


INDEX = {"metadata": {"total_size": 8}, "weight_map": {"w": "model-00001-of-00002.safetensors"}}
OTHER_FILES = {
    "zip archive.* torch.load": lambda path: torch.save({"w": torch.ones(2)}, path),
    "older torch.save .* torch.load": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "index of a sharded model": lambda path: path.write_text(json.dumps(INDEX, indent=2)),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "a web page": lambda path: path.write_text("\n<!DOCTYPE html><html></html>"),
    "HDF5": lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_another_format_is_named_with_its_way_out(message, tmp_path):
    OTHER_FILES[message](tmp_path / "f")
    with pytest.raises(cd.CheckpointError, match=message):
        cd.load(tmp_path / "f")


LAYOUTS = {
    "parameter": torch.nn.Parameter,
    "in a graph": lambda x: x.requires_grad_() * 2,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1, :, 1:, ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "negated lazily": lambda x: torch.complex(x, x).conj().imag,
    "scalar": lambda x: x.sum().double(),
    "empty": lambda x: x[:, :0].bfloat16(),
    "transposed bfloat16": lambda x: x.bfloat16().transpose(0, 3),
    "bfloat16 scalar": lambda x: x.sum().bfloat16(),
    "bool": lambda x: x > 0,
    "int32": lambda x: x.int(),
    "sparse": lambda x: x.relu().to_sparse(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pytorch_tensor_is_saved(layout, tmp_path):
    x = LAYOUTS[layout](torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)))
    cd.save({"a": [x]}, tmp_path / "f")
    ours, theirs = cd.load(tmp_path / "f")["a"][0], safetensors.torch.load_file(tmp_path / "f")["a.0"]
    assert (type(ours), ours.shape, theirs.dtype) == (cd.Tensor, x.shape, x.dtype)
    assert ours.tolist() == theirs.tolist() == x.to_dense().tolist()


def test_a_saved_pytorch_tensor_can_still_be_resized(tmp_path):
    x = torch.ones(2)
    cd.save(x, tmp_path / "f")
    assert x.resize_(99).shape == (99,)


def test_a_whole_pytorch_run_is_saved_and_restored_here(tmp_path):
    def start(m):
        model = network(m)
        optimizer = m.optim.AdamW(model.parameters(), 0.1)
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": m.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
        }

    def step(m, run):
        for parameter in run["model"].parameters():
            parameter.grad = m.ones_like(parameter) * parameter.detach()
        run["optimizer"].step()
        run["schedule"].step()

    theirs, ours = start(torch), start(cd)
    step(torch, theirs)
    cd.save(theirs, tmp_path / "f")
    cd.restore(tmp_path / "f", **ours)
    step(torch, theirs)
    step(cd, ours)
    for found, expected in zip(ours["model"].parameters(), theirs["model"].parameters(), strict=True):
        np.testing.assert_allclose(found.tolist(), expected.tolist(), atol=1e-6)


WITHOUT_VALUES = {
    "meta": lambda: torch.ones(1, device="meta"),
    "lazy": torch.nn.UninitializedParameter,
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
}


@pytest.mark.parametrize("kind", WITHOUT_VALUES)
def test_a_pytorch_tensor_without_plain_values_is_named(kind, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        state = {"bias": WITHOUT_VALUES[kind]()}
    with pytest.raises(TypeError, match="save: the values of bias cannot be read"):
        cd.save(state, tmp_path / "f")
    with pytest.raises(TypeError, match="load_state_dict: the values of bias cannot be read"):
        cd.nn.Linear(1, 1).load_state_dict(state, strict=False)


@pytest.mark.parametrize("dtype", ["float16", "int32", "uint32", "uint64", ">f4", "complex64", ml_dtypes.bfloat16])
def test_a_numpy_array_comes_back_in_its_own_dtype(dtype, tmp_path):
    array = np.arange(12).reshape(3, 4).astype(dtype).T[::-1]
    cd.save([np.ones(3, bool), array], tmp_path / "f")
    back = cd.load(tmp_path / "f")[1]
    assert (back.dtype.name, back.tolist(), back.flags.writeable) == (array.dtype.name, array.tolist(), True)


def test_numpys_generators_resume(tmp_path):
    legacy, modern = np.random.RandomState(1), np.random.Generator(np.random.Philox(1))
    cd.save([legacy.get_state(), modern.bit_generator.state], tmp_path / "f")
    expected = legacy.rand(), modern.random()
    stored, modern.bit_generator.state = cd.load(tmp_path / "f")
    legacy.set_state(stored)
    assert (legacy.rand(), modern.random()) == expected
