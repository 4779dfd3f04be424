"""Applying the advice of a config error produces a directory that transformers loads with correct values."""

import json
import pathlib
import re

import pytest
import torch
from advice_parsing import (
    apply_suggested_steps,
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_shell_options,
    parse_shell_steps,
    parse_steps,
)
from helpers import assert_same_tensors, build_tiny_model, build_tiny_pipeline, load_pretrained
from safetensors.torch import load_file

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
TABLES = "{model.embed_tokens,lm_head}"
FP8 = torch.float8_e4m3fn


def save_llama(directory="a", **settings):
    model = build_tiny_model("llama", **settings)
    model.save_pretrained(directory)
    return model.state_dict()


def load_weights(directory="b"):
    return load_file(f"{directory}/model.safetensors")


def read_config(directory="b"):
    return json.loads(pathlib.Path(directory, "config.json").read_text())


def update_config(directory="a", **changes):
    pathlib.Path(directory, "config.json").write_text(json.dumps(read_config(directory) | changes))


def test_layer_gap_advice_renumbers_layers_then_sets_layer_count():
    before = save_llama(num_hidden_layers=3)
    remaining = {name: tensor for name, tensor in before.items() if "layers.1" not in name}
    edited = cs.open("a").drop("model.layers.1")
    message = capture_error_message(edited.save, "b/")
    edited.save("gap/", **parse_options(message))
    assert_same_tensors(load_weights("gap"), remaining)
    edited = apply_suggested_steps(edited, message)
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/")).save("b/")
    assert_same_tensors(
        load_pretrained("b").state_dict(), {name.replace("layers.2", "layers.1"): remaining[name] for name in remaining}
    )


def test_size_mismatch_advice_sets_two_config_keys(run):
    before = save_llama(intermediate_size=80)
    line = f"apply -e 'pick {TABLES} 0..49' -e 'resize *.{{gate,up}}_proj 7' -e 'resize *.down_proj 7 --dim 1'"
    message = run(f"{line} a -o b/", code=1).stderr
    run(f"{line} {' '.join(parse_shell_steps(message))} a -o b/")
    after = load_pretrained("b").state_dict()
    assert after["lm_head.weight"].shape == (50, 64) and after["model.layers.1.mlp.down_proj.weight"].shape == (64, 7)
    assert_same_tensors(after, {name: before[name][tuple(map(slice, after[name].shape))] for name in before})
    run(f"{line} {parse_shell_options(message)[0]} a -o kept/")
    assert_same_tensors(load_weights("kept"), after)
    assert read_config("kept") == read_config("a")


def test_missing_head_error_suggests_tying_embeddings():
    before = save_llama()
    edited = cs.open("a").drop("lm_head")
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/")).save("b/")
    assert_same_tensors(
        load_pretrained("b").state_dict(), before | {"lm_head.weight": before["model.embed_tokens.weight"]}
    )


def test_unresolved_mismatch_advice_sets_config_key():
    before = save_llama()
    edited = cs.open("a").resize(TABLES, 100).set("config.vocab_size", 101)
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/"), KEY="vocab_size", VALUE=100).save("b/")
    assert torch.equal(load_pretrained("b").lm_head.weight[:96], before["lm_head.weight"])


def test_unknown_architecture_advice_keeps_or_replaces_config():
    before = save_llama(intermediate_size=80)
    update_config(model_type="mine", architectures=["Mine"])
    edited = cs.open("a").resize("*.{gate,up}_proj", 7).resize("*.down_proj", 7, dim=1)
    new = read_config("a") | {"intermediate_size": 7}
    pathlib.Path("new.json").write_text(json.dumps(new))
    keep, give = parse_option_alternatives(capture_error_message(edited.save, "b/"), FILE="new.json")
    edited.save("kept/", **keep)
    edited.save("b/", **give)
    assert (read_config("kept"), read_config("b")) == (read_config("a"), new)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(load_weights("b")[name], before[name][:7]) and torch.equal(
        load_weights("kept")[name], before[name][:7]
    )


def test_unknown_pipeline_component_advice_sets_config_key():
    build_tiny_pipeline().save_pretrained("a")
    update_config("a/text_encoder", model_type="mine", architectures=["Mine"])
    edited = cs.open("a").resize("text_encoder.*.fc1", 7).resize("text_encoder.*.fc2.weight", 7, dim=1)
    message = capture_error_message(edited.save, "b/")
    edited = apply_suggested_steps(edited, message, KEY="intermediate_size", VALUE=7)
    edited.save("b/", **parse_options(message))
    update_config("b/text_encoder", model_type="clip_text_model", architectures=["CLIPTextModel"])
    model = load_pretrained("b/text_encoder", transformers.CLIPTextModel)
    assert model.config.intermediate_size == 7


@pytest.mark.parametrize("old", [95, [5, 95]])
def test_removed_special_token_advice_sets_token_id(old):
    before = save_llama(eos_token_id=old)
    edited = cs.open("a").pick(TABLES, "0..89").set("config.vocab_size", 90)
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/"), ID=5).save("b/")
    model = load_pretrained("b")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 5
    assert torch.equal(model.lm_head.weight, before["lm_head.weight"][:90])


def test_ambiguous_layer_list_advice_sets_config_value():
    cs.open({f"{stack}.{n}.w": torch.full((1,), n) for stack in ("left", "right") for n in range(3)}).save(
        "a/", config={"num_hidden_layers": 3, "layer_types": ["x", "y", "z"]}
    )
    edited = cs.open("a").drop("{left.0,right.2}").renumber("left").set("config.num_hidden_layers", 2)
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/"), LIST='["y", "z"]').save("b/")
    assert read_config() == {"num_hidden_layers": 2, "layer_types": ["y", "z"]}
    assert {name: w.item() for name, w in load_weights().items()} == {
        "left.0.w": 1, "left.1.w": 2, "right.0.w": 0, "right.1.w": 1,
    }  # fmt: skip


def test_unscaled_fp8_cast_advice_writes_fp8_tensors():
    before = save_llama()
    edited = cs.open("a").cast("fp8_e4m3")
    message = capture_error_message(edited.save, "b/")
    edited.save("b/", **parse_options(message))
    assert "write a single file" in message
    edited.save("b.safetensors")
    for actual in (load_weights(), load_file("b.safetensors")):
        assert_same_tensors(actual, {name: tensor.to(FP8) for name, tensor in before.items()})


def test_partial_dequantization_advice_casts_all_tensors_or_keeps_config():
    codes = torch.randn(4, 4).to(FP8)
    scale = torch.full((1, 1), 0.5)
    tensors = {f"{name}.weight{end}": t.clone() for name in "pq" for end, t in (("", codes), ("_scale_inv", scale))}
    described = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    cs.open(tensors).save("a/", config={"quantization_config": described})
    edited = cs.open("a").cast("fp32", only="p")
    message = capture_error_message(edited.save, "b/")
    edited.cast("fp32").save("all/")
    assert_same_tensors(load_weights("all"), {"p.weight": codes.float() / 2, "q.weight": codes.float() / 2})
    edited.set("config.quantization_config.modules_to_not_convert", ["p"]).save("b/", **parse_options(message))
    assert_same_tensors(load_weights(), {"p.weight": codes.float() / 2, "q.weight": codes, "q.weight_scale_inv": scale})
    assert (read_config("all"), read_config()) == (
        {},
        {"quantization_config": described | {"modules_to_not_convert": ["p"]}},
    )


def test_overwrite_without_config_advice_keeps_or_replaces_config():
    save_llama("kept")
    save_llama("b")
    same = save_llama("same")
    narrow = save_llama("narrow", intermediate_size=8)
    give, keep = parse_option_alternatives(
        capture_error_message(cs.open(same).save, "b/", overwrite=True), FILE="narrow/config.json"
    )
    cs.open(narrow).save("b/", overwrite=True, **give)
    cs.open(same).save("kept/", overwrite=True, **keep)
    assert_same_tensors(load_pretrained("b").state_dict(), narrow)
    assert_same_tensors(load_pretrained("kept").state_dict(), same)


def test_pipeline_component_advice_extracts_model():
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("a")
    edited = cs.open("a").keep("text_encoder")
    parse_steps(capture_error_message(edited.save, "b/"), NAME="text_encoder")[0](edited).save("b/")
    assert_same_tensors(
        load_pretrained("b", transformers.CLIPTextModel).state_dict(), pipeline.text_encoder.state_dict()
    )


def test_weights_file_advice_names_directory(run):
    before = save_llama()
    edit = "apply -e 'drop model.layers.1' -e 'set config.num_hidden_layers 1'"
    assert "Pass the model's directory" in run(f"{edit} a/model.safetensors -o b/", code=1).stderr
    assert "End the output's path with a /" in run(f"{edit} a -o b.pth", code=1).stderr
    message = run("drop model.layers.1 a/model.safetensors --in-place", code=1).stderr
    run(f"{edit} {re.search('Pass the directory, (.+?), ', message)[1]} --in-place")
    assert_same_tensors(
        load_pretrained("a").state_dict(), {name: before[name] for name in before if "layers.1" not in name}
    )


def test_weights_file_advice_keeps_matching_config(run):
    before = save_llama()
    cs.open(before | {"unused": torch.ones(1)}).save("a/", overwrite=True, keep_config=True)
    line = "drop unused a/model.safetensors --in-place"
    run(f"{line} {parse_shell_options(run(line, code=1).stderr)[0]}")
    assert_same_tensors(load_pretrained("a").state_dict(), before)


def test_shard_advice_names_directory(run):
    model = build_tiny_model("llama", tie_word_embeddings=False)
    model.save_pretrained("a", max_shard_size="100KB")
    shard = json.loads(pathlib.Path("a/model.safetensors.index.json").read_text())["weight_map"]["model.norm.weight"]
    message = run(f"rename model. '' a/{shard} --in-place", code=1).stderr
    run(f"rename model. '' {re.search('Pass the directory, (.+?), ', message)[1]} --in-place --keep-config")
    assert_same_tensors(load_pretrained("a").state_dict(), model.state_dict())


def test_set_advice_names_valid_key_and_dtype():
    before = save_llama()
    opened = cs.open("a")
    meant = re.search(r"Did you mean (.+)\?", capture_error_message(opened.set, "config.rope_theta", 500.0))[1]
    spelled = re.search(
        r"requires the full name (\w+)\.\n.*use cast", capture_error_message(opened.set, "config.dtype", "bf16")
    )[1]
    opened.set(meant, 500.0).set("config.dtype", spelled).save("b/")
    opened.cast("bf16").save("c/")
    assert (
        load_pretrained("b").config.rope_parameters["rope_theta"] == 500
        and load_pretrained("b").dtype is torch.bfloat16
    )
    assert_same_tensors(load_pretrained("c").state_dict(), {name: tensor.bfloat16() for name, tensor in before.items()})


def test_new_config_with_set_steps_advice_merges_values():
    before = save_llama()
    message = capture_error_message(cs.open("a").set("config.eos_token_id", 7).save, "b/", config=read_config("a"))
    assert "Add those values to the new config, and remove the steps" in message
    cs.open("a").save("b/", config=read_config("a") | {"eos_token_id": 7})
    model = load_pretrained("b")
    assert model.config.eos_token_id == 7
    assert_same_tensors(model.state_dict(), before)
