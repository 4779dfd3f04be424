"""`match(example_inputs=)`: recipes that are inferred on shallow models convert deep checkpoints."""

import json
import pathlib
from collections import OrderedDict

import pytest
import torch
from configurable_transformer import Transformer, TransposedLinear, sample_ids
from helpers import assert_same_tensors, build_tiny_model, raises_surgery_error
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs

FACTORIES = """
import torch
from configurable_transformer import Transformer, sample_ids

def build_source():
    print("building")
    return Transformer("heads", rotary="pairs")

def build_linear():
    return torch.nn.Sequential(torch.nn.Linear(4, 2))

linear = torch.nn.Linear(4, 2)
"""


@pytest.fixture
def factories(monkeypatch):
    pathlib.Path("recipe_nets.py").write_text(FACTORIES)
    monkeypatch.syspath_prepend(".")


def convert_file(run, recipe, source):
    """Apply the text of `recipe` to the path `source` with the CLI, and return the tensors of the output."""
    pathlib.Path("recipe.txt").write_text(str(recipe))
    run(f"apply -f recipe.txt {source} -o converted.safetensors")
    return load_file("converted.safetensors")


@pytest.mark.parametrize(
    ("source_layout", "target_layout"),
    [
        (("separate",), ("blocks",)),
        (("blocks", "qkv", "halves", TransposedLinear), ("separate", "kvq")),
        (("heads", "qkv", "pairs"), ("blocks", "qkv", "halves", TransposedLinear)),
        (("blocks",), ("heads",)),
    ],
)
@pytest.mark.parametrize("depth", [1, 2])
def test_recipe_from_shallow_models_converts_deep_checkpoint(run, source_layout, target_layout, depth):
    shallow_source = Transformer(*source_layout, key_head_count=2, depth=depth)
    shallow_target = Transformer(*target_layout, key_head_count=2, depth=depth)
    recipe = cs.open(shallow_source).match(shallow_target, example_inputs=sample_ids())
    source = Transformer(*source_layout, key_head_count=2, depth=11)
    save_file(source.state_dict(), "deep.safetensors")
    target = Transformer(*target_layout, key_head_count=2, depth=11)
    target.load_state_dict(convert_file(run, recipe, "deep.safetensors"))
    ids = sample_ids()
    torch.testing.assert_close(target(ids), source(ids), atol=1e-4, rtol=1e-4)
    assert not cs.diff(recipe.apply(cs.open(source)), target)


def test_recipe_has_one_step_for_all_layers_and_both_tensors():
    recipe = cs.open(Transformer()).match(Transformer("blocks"), example_inputs=sample_ids())
    edits = [str(step) for step in recipe.steps if step.command != "reshape"]
    assert edits == ["concat 'layers.{i}.parts.{q,k,v}' 'layers.{i}.fused'"]


@pytest.mark.parametrize("target_fusion", ["blocks", "separate"])
def test_recipe_from_one_key_head_rejects_checkpoint_with_more(target_fusion):
    """With one key head, interleaving by head equals the layout in blocks, so the recipe reorders nothing."""
    source = Transformer("heads", key_head_count=1)
    recipe = cs.open(source).match(Transformer(target_fusion, key_head_count=1), example_inputs=sample_ids())
    with raises_surgery_error("The step `reshape .* failed"):
        recipe.apply(cs.open(Transformer("heads")))


def test_recipe_with_head_sizes_rejects_other_width():
    recipe = cs.open(Transformer("heads")).match(Transformer(), example_inputs=sample_ids())
    with raises_surgery_error("The step `reshape .* failed"):
        recipe.apply(cs.open(Transformer("heads", key_head_count=2)))


def test_recipe_shifts_layer_numbers_onto_existing_names(run):
    source = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    target = nn.Sequential(nn.Identity(), *(nn.Linear(4, 4) for _ in range(3)))
    recipe = cs.open(source).match(target, example_inputs=torch.randn(2, 4))
    save_file(source.state_dict(), "source.safetensors")
    target.load_state_dict(convert_file(run, recipe, "source.safetensors"))
    assert_same_tensors(target[3].state_dict(), source[2].state_dict())


def test_recipe_produces_only_selected_tensors():
    source = Transformer("blocks")
    recipe = cs.open(source).match(Transformer(), example_inputs=sample_ids(), only="*.parts.k", exclude="*.bias")
    converted = recipe.apply(cs.open(Transformer("blocks", depth=3)))
    assert list(converted) == [f"layers.{layer}.parts.k.weight" for layer in range(3)]


def test_recipe_lists_tensors_that_it_cannot_produce():
    target = Transformer()
    target.mask_token = nn.Parameter(torch.zeros(3))
    recipe = cs.open(Transformer()).match(target, example_inputs=sample_ids())
    assert "# not produced (not used by the forward pass): mask_token" in str(recipe)


def test_recipe_converts_saved_layout_of_transformers(run):
    transformers = pytest.importorskip("transformers")
    settings = {"n_embd": 16, "n_head": 2, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}

    def build_target(depth):
        config = transformers.GPTBigCodeConfig(n_layer=depth, multi_query=False, **settings)
        return transformers.GPTBigCodeForCausalLM(config).eval()

    shallow_source = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, **settings))
    recipe = cs.open(shallow_source).match(build_target(2), example_inputs=sample_ids())
    source = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=5, **settings)).eval()
    source.save_pretrained("gpt2")  # without the tied head
    target = build_target(5)
    target.load_state_dict(convert_file(run, recipe, "gpt2/"))
    ids = sample_ids()
    torch.testing.assert_close(target(ids).logits, source(ids).logits)


def test_model_layout_gives_state_dict_of_loaded_model(run):
    model = build_tiny_model("mixtral")
    model.save_pretrained("moe")
    run("convert --model-layout moe/ -o state.pth")
    assert set(cs.open("moe")) != set(model.state_dict())
    assert_same_tensors(dict(sorted(torch.load("state.pth").items())), dict(sorted(model.state_dict().items())))


def test_name_that_reads_as_pattern_is_rejected():
    source = nn.Sequential(OrderedDict([("{a,b}", nn.Linear(4, 2))]))
    with raises_surgery_error("reads as a pattern"):
        cs.open(source).match(nn.Linear(4, 2), example_inputs=torch.randn(2, 4))


def test_match_command_prints_recipe_from_factories(run, factories):
    result = run("match recipe_nets:build_source recipe_nets:Transformer --example-inputs recipe_nets:sample_ids")
    source = Transformer("heads", rotary="pairs", depth=3)
    save_file(source.state_dict(), "source.safetensors")
    target = Transformer(depth=3)
    target.load_state_dict(convert_file(run, result.stdout, "source.safetensors"))
    ids = sample_ids()
    torch.testing.assert_close(target(ids), source(ids), atol=1e-4, rtol=1e-4)


def test_match_command_samples_inputs_of_shape(run, factories):
    result = run("match recipe_nets:build_linear recipe_nets:linear --example-inputs 3,4 --json")
    assert json.loads(result.stdout)["steps"] == ["rename 0 ''"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("a.pth recipe_nets:linear --example-inputs 3,4", 2, "SOURCE expects MODULE:FACTORY"),
        ("recipe_nets:linear recipe_nets:missing --example-inputs 3,4", 1, "Cannot import recipe_nets:missing"),
        ("recipe_nets:linear recipe_nets:linear --example-inputs 3x4", 1, "is not a shape"),
        ("recipe_nets:linear recipe_nets:linear --example-inputs 3,5", 1, "forward pass of the source"),
    ],
)
def test_match_command_rejects_invalid_arguments(run, factories, arguments, exit_code, message):
    assert message in run(f"match {arguments}", exit_code).stderr
