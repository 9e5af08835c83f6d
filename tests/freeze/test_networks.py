"""Other people's networks, frozen, have the bits of their converted selves."""

import runpy
from pathlib import Path

import pytest
import torch

import convdrop as cd
import convdrop.torch as bridge
from convdrop._native import runtime
from frozen_cases import assert_same, check, eager, noise, step_names

MODELS = runpy.run_path(str(Path(__file__).parents[2] / "tools/bench/workloads/models.py"))
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tokens(seed):
    return torch.randint(3, 50, (2, 7), generator=torch.Generator().manual_seed(seed))


def test_an_output_class_of_transformers_comes_back_whole(transformers):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, output_hidden_states=True)).eval()
    result = check(torch, model, lambda seed: (tokens(seed),))(tokens(0))
    assert type(result) is transformers.modeling_outputs.CausalLMOutputWithPast
    assert result.logits is result["logits"] is result[0]
    assert result.past_key_values.get_seq_length() == 7


@pytest.mark.slow
@torch.no_grad()
def test_a_model_that_may_look_at_its_padding_mask_runs_under_compile(transformers):
    model = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    compiled = torch.compile(model, backend="convdrop")
    for length in (5, 3):
        inputs = {"input_ids": tokens(length), "attention_mask": (torch.arange(7) < length).long().expand(2, 7)}
        assert_same(compiled(**inputs), eager(torch, model, **inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS["NETWORKS"])
def test_the_benchmarks_networks(name, transformers):
    pytest.importorskip("diffusers"), pytest.importorskip("monai")
    model, x = MODELS["build"](name)
    frozen = check(torch, model, lambda seed: (noise(torch, *x.shape, seed=seed),))
    assert not [each for each in step_names(frozen) if each.startswith("aten.")]


@pytest.mark.slow
@torch.no_grad()
def test_resnet_50_with_its_real_weights(transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    x, small = noise(torch, 2, 3, 224, 224), noise(torch, 1, 3, 45, 70, seed=1)
    theirs, frozen = model(x).logits, bridge.freeze(model, strict=True)
    expected = bridge.convert(model)(x).logits
    torch.testing.assert_close(expected, theirs, rtol=1e-3, atol=1e-3)
    assert_same(frozen(x).logits, expected)
    for threads in (1, 3):
        cd.set_num_threads(threads)
        assert_same(frozen(x[1:]).logits, expected[1:])
    expected = model(small)
    for isa in runtime.available_isas():
        runtime.set_isa(isa)
        assert_same(frozen(small), expected)
