"""The inputs of `merge`, `average` and `copy` describe one model, or the save reports their differences."""

import json
from pathlib import Path

import pytest
import torch
from advice_parsing import capture_error_message, parse_options, parse_shell_options
from helpers import assert_same_tensors, build_tiny_model, load_pretrained, raises_surgery_error, run_python
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
CONFIG = {"model_type": "toy", "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 4, "rope_parameters": ROPE}


def save_model(path, layer_count=2, extra=None, tokens="abcd", omitted=(), **settings):
    tensors = {f"model.layers.{index}.fc.weight": torch.randn(8, 8) for index in range(layer_count)}
    tensors |= {"model.embed_tokens.weight": torch.randn(4, 8), **(extra or {})}
    config = {key: value for key, value in CONFIG.items() if key not in omitted}
    Path(path).mkdir()
    save_file(tensors, f"{path}/model.safetensors")
    Path(path, "config.json").write_text(json.dumps(config | {"num_hidden_layers": layer_count} | settings))
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    Path(path, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    return cs.open(path)


EDITS = {
    "merge": lambda first, second, **keywords: first.merge(second, **keywords),
    "average": lambda first, second, **keywords: first.average(first, second, **keywords),
    "base": lambda first, second, **keywords: first.merge(first, base=second, **keywords),
    "copy": lambda first, second, **keywords: first.copy_from(second, **keywords),
}
DIFFERENCES = {
    "rope_theta is 10000.0 and 500000.0": {"rope_parameters": ROPE | {"rope_theta": 500000.0}},
    'rope_type is "default" and "yarn"': {
        "omitted": ["rope_parameters"],
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 4},
    },
    "num_attention_heads is 2 and 4": {"num_attention_heads": 4},
    'model_type is "toy" and "other"': {"model_type": "other"},
    "only second has model.layers.0.fc.bias": {"extra": {"model.layers.0.fc.bias": torch.ones(8)}},
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_input_difference_raises_without_keep_config_option(edit, difference):
    edited = EDITS[edit](save_model("first"), save_model("second", **DIFFERENCES[difference]))
    message = capture_error_message(edited.save, "output.safetensors")
    assert difference in message
    edited.save("output/", **parse_options(message))
    assert_same_tensors(load_file("output/model.safetensors"), dict(edited))
    assert Path("output/config.json").read_text() == Path("first/config.json").read_text()


HARMLESS = {
    "older spelling": {"omitted": ["rope_parameters"], "rope_theta": 10000, "rope_scaling": None},
    "omitted default": {"omitted": ["num_attention_heads"]},
    "unused token id": {"tokens": "abc"},
    "other token ids": {"tokens": "abdc"},
    "stored tie": {"extra": {"lm_head.weight": torch.ones(4, 8)}},
    "old buffers": {"extra": {"model.layers.0.inv_freq": torch.ones(4), "model.layers.0.bias": torch.ones(1, 1, 4, 4)}},
    "other keys": {
        "transformers_version": "4.1",
        "_name_or_path": "b",
        "torch_dtype": "float16",
        "attn_pdrop": 0.2,
        "eos_token_id": 3,
        "use_cache": False,
        "max_position_embeddings": 64,
        "id2label": {"0": "cat"},
    },
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("case", HARMLESS)
def test_compatible_input_difference_requires_no_option(edit, case):
    first = save_model("first", **dict.fromkeys(HARMLESS["other keys"], 1))
    EDITS[edit](first, save_model("second", **HARMLESS[case])).save("output.safetensors")


def test_depth_mismatch_fails_merge_but_not_copy():
    shallow = save_model("shallow")
    deep = save_model("deep", 3)
    with raises_surgery_error("num_hidden_layers is 2 and 3; only deep has model.layers.2"):
        shallow.average(deep).save("mean/")
    shallow.merge(deep, only="model.layers.0").save("partial/")
    shallow.copy_from(deep).save("copied/")


def test_extra_head_raises_in_merge_input_but_not_in_base_or_copy_source():
    first = save_model("first")
    second = save_model("second", extra={"classifier.weight": torch.ones(3, 8)})
    with raises_surgery_error("only second has classifier.weight"):
        first.merge(second).save("merged/")
    first.merge(first, base=second).save("tuned/")
    first.copy_from(second).save("copied/")


def test_selection_restricts_comparison():
    first = save_model("first")
    first.copy_from(save_model("heads", num_attention_heads=4), only="model.embed_tokens").save("embedding/")


def test_selection_restricts_comparison_to_selected_tower():
    def save_two_towers(path, activation):
        extra = {"vision_tower.layers.0.fc.weight": torch.randn(8, 8)}
        return save_model(path, extra=extra, vision_config={"hidden_act": activation})

    first = save_two_towers("first", "gelu")
    second = save_two_towers("second", "relu")
    first.copy_from(second, only="model").save("text/")
    with raises_surgery_error("vision_config.hidden_act"):
        first.copy_from(second, only="vision_tower").save("vision/")


def test_permuted_labels_raise():
    head = {"classifier.weight": torch.ones(2, 8)}
    first = save_model("first", extra=head, id2label={"0": "cat", "1": "dog"})
    with raises_surgery_error("same labels in another order"):
        first.merge(save_model("second", extra=head, id2label={"0": "dog", "1": "cat"})).save("output/")


def test_unsaved_merge_propagates_input_differences():
    first = save_model("first")
    with raises_surgery_error("num_attention_heads"):
        first.merge(first.merge(save_model("second", num_attention_heads=4))).save("output/")


def test_comparison_ignores_non_model_entries():
    first = {"model": {"fc.weight": torch.ones(2, 2)}, "epoch": 1}
    second = {"model": {"fc.weight": torch.ones(2, 2)}, "ema": {"fc.weight": torch.ones(2, 2)}, "epoch": 2}
    cs.open(first).average(second).save("output.pth")


def test_config_option_selects_other_input_config(run):
    build_tiny_model("llama").save_pretrained("base")
    long_context = build_tiny_model("llama", rope_parameters=ROPE | {"rope_theta": 500000.0})
    long_context.save_pretrained("long")
    line = "merge long --weight 1 base -o output/"
    _, config_option = parse_shell_options(run(line, code=1).stderr, FILE="long/config.json")
    run(f"{line} {config_option}")
    tokens = torch.arange(16)[None]
    torch.testing.assert_close(load_pretrained("output")(tokens).logits, long_context(tokens).logits)
    cs.open("base").merge("long").set("config.rope_parameters.rope_theta", 500000.0).save("by-set/")


def test_backbone_copy_allows_different_head_and_depth():
    transformers = pytest.importorskip("transformers")
    build_tiny_model("bert", num_hidden_layers=3).save_pretrained("pretrained")
    config = build_tiny_model("bert", num_labels=5, hidden_dropout_prob=0.3).config
    transformers.BertForTokenClassification(config).save_pretrained("tagger")
    cs.open("tagger").copy_from("pretrained", only="bert").save("output/")


def test_component_copy_includes_config():
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[32], scaling_factor=0.5).save_pretrained("pipeline/vae")
    diffusers.AutoencoderKL(block_out_channels=[32], scaling_factor=0.25, shift_factor=0.1).save_pretrained("new")
    Path("pipeline/model_index.json").write_text(json.dumps({"vae": ["diffusers", "AutoencoderKL"]}))
    cs.open("pipeline").copy_from("new", only="vae").save("output/")
    config = diffusers.AutoencoderKL.load_config("output/vae")
    assert (config["scaling_factor"], config["shift_factor"]) == (0.25, 0.1)
    with raises_surgery_error("vae.scaling_factor is 0.5 and 0.25"):
        cs.open("pipeline").copy_from("new", only="vae.decoder").save("partial/")


def test_average_reports_input_weights(run):
    for step in (800, 1000):
        torch.save({"weight": torch.ones(2)}, f"step-{step}.pt")
    output = run("average step-1000.pt step-800.pt --weights 1,3 -o mean.pt").output
    assert "mean of step-1000.pt * 0.25, step-800.pt * 0.75" in output


def test_comparison_imports_neither_torch_nor_transformers():
    save_model("first")
    save_model("second", tokens="abc", use_cache=False)
    program = "import sys, ckptsurgeon as cs; cs.open('first').merge('second').copy_from('second').save('output/'); "
    assert run_python("-c", program + "print(sorted({'torch', 'transformers'} & sys.modules.keys()))").strip() == "[]"
