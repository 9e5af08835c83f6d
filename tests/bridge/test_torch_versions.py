"""What the bridge assumes of PyTorch, and one hash on every version. tools/torch_matrix runs these on several."""

import ast
import hashlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import convdrop.torch as bridge
from cases import python
from convdrop.torch import _compat
from torch_cases import assert_identical, leaf, small_network


def test_a_training_run_has_one_hash_on_every_pytorch():
    """The hash is also the first release's, on PyTorch 2.13."""
    rng = np.random.default_rng(0)

    def uniform(*shape):
        return torch.from_numpy(rng.random(shape, np.float32) - np.float32(0.5))

    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    model = nn.Sequential(attention, nn.Unflatten(1, (3, 8)), small_network(p=0.2))
    for parameter in model.parameters():
        parameter.data = uniform(*parameter.shape)
    bridge.convert(model, strict=True)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    for _ in range(8):
        images, labels = uniform(6, 24, 8), torch.from_numpy(rng.integers(5, size=6))
        with bridge.enabled(strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))
    assert digest.hexdigest() == "cf34079936aa2e2ec67244d7742fb400bbffa5ccf1489ce19750cf05afcbd222"


def test_only_one_package_uses_pytorchs_private_names():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    known = {*dir(torch), *dir(torch.Tensor), *dir(nn.Module()), *dir(torch.ops.aten.add.Tensor)}
    native = {"_grad"}  # convdrop's tensors have an attribute of that name too
    own = {"self._library", "self._parameters"}  # of classes that are not PyTorch's
    found = []
    for path in Path(bridge.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "_compat" else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr in known - native:
                found.append((path.name, ast.unparse(node)))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *[each.name for each in node.names]]
                found += [(path.name, name) for name in names if is_private(name)]
    assert [each for each in found if each[1] not in own] == []


def test_the_body_of_each_functional_stays_out_of_the_mode():
    """Or else the mode would be handed the same call without end."""
    tests = {"has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"}
    functions = [each for each in vars(F).values() if inspect.isfunction(each) and each.__module__ == F.__name__]
    handing_over = [each for each in functions if "handle_torch_function" in each.__code__.co_names]
    assert len(handing_over) > 80
    for function in handing_over:
        assert {name for name in function.__code__.co_names if "has_torch_function" in name} <= tests, function
        assert tests <= _compat.body_of(function).__globals__.keys()


def test_a_checkpoint_is_routed_whichever_function_leads_to_it(monkeypatch):
    """From PyTorch 2.14, `checkpoint` no longer goes through the module's best-known generator."""
    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    namespace = {}
    exec(
        inspect.getsource(module).partition(f"def {name}(")[2].join([f"def {name}(", ""]), dict(vars(module)), namespace
    )
    monkeypatch.setattr(module, name, namespace[name])

    def gradient(run):
        torch.manual_seed(0)
        x = leaf(100)
        return torch.autograd.grad(bridge.enabled()(run)(lambda x: F.dropout(x, 0.5) * x, x).sum(), x)

    found = gradient(lambda function, x: module.checkpoint(function, x, use_reentrant=False))
    assert_identical(found, gradient(lambda function, x: function(x)))


BREAKAGES = {
    "too old": "torch.__version__ = '2.7.1'",
    "private names exist": "del torch._C._is_fwd_grad_enabled",
    "autograd's state": "torch._C._is_fwd_grad_enabled = lambda: True",
    "a checkpoint recomputes": "checkpoints.checkpoint = lambda function, *inputs, **options: function(*inputs)",
    "compute_weight": "torch.nn.utils.weight_norm.__globals__['WeightNorm'].remove = lambda *arguments: None",
    "which nodes it will run": "torch._C._will_engine_execute_node = lambda node: False",
}


def test_a_broken_assumption_is_an_error_that_names_the_version():
    source = f"""
import os, torch, torch._dynamo, torch.utils.checkpoint as checkpoints
for breakage in {list(BREAKAGES.values())}:
    if os.fork():
        os.wait()
        continue
    exec(breakage)
    try:
        import convdrop.torch
        convdrop.torch.enabled()(torch.exp)(torch.ones((), requires_grad=True)).backward()
        print("no error", flush=True)
    except (ImportError, RuntimeError) as error:
        print(torch.__version__ in str(error), error, flush=True)
    os._exit(0)
"""
    result = python("-c", source)
    for expected, line in zip(BREAKAGES, result.stdout.splitlines(), strict=True):
        assert line.startswith("True convdrop.torch cannot run on PyTorch"), (line, result.stderr)
        assert expected in line


@pytest.mark.parametrize("mode", ["inference_mode()", "device('meta')"])
def test_the_checks_pass_in_any_mode_and_leave_the_generator_alone(mode):
    source = f"""
import torch
torch.set_default_dtype(torch.float64)
before = torch.get_rng_state()
with torch.{mode}:
    import convdrop.torch
print(torch.equal(before, torch.get_rng_state()))
"""
    result = python("-c", source)
    assert result.stdout == "True\n", result.stderr
