"""The Loadability invariant, with transformers and timm as oracles. Each error's advice is followed."""

import json
import logging
import pathlib
import re

import pytest
import torch
from advice_parsing import apply_suggested_steps, capture_error_message, parse_options, parse_shell_steps
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    download_published_file,
    load_pretrained,
    raises_surgery_error,
    run_python,
    run_trainer,
)

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
TABLES = "{model.embed_tokens,lm_head}"
INPUT_IDS = torch.arange(3, 11)[None]


def read_config(directory):
    return json.loads(pathlib.Path(directory, "config.json").read_text())


def update_config(directory, removed_keys=(), **changes):
    config = {key: value for key, value in read_config(directory).items() if key not in removed_keys}
    pathlib.Path(directory, "config.json").write_text(json.dumps(config | changes))


def save_tokenizer(directory, token_numbers, added_tokens=()):
    import tokenizers

    vocabulary = {f"t{number}": token_id for token_id, number in enumerate(token_numbers)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save_pretrained(directory)


def test_new_config_with_too_few_layers_raises():
    model = build_tiny_model("llama", num_hidden_layers=4)
    build_tiny_model("llama", num_hidden_layers=2).save_pretrained("shallow")
    checkpoint = cs.open(model.state_dict())
    message = capture_error_message(checkpoint.save, "output/", config="shallow/config.json")
    assert "would ignore model.layers.{2..3}" in message
    key, value = re.search(r"In the new config, set (\w+) to (\d+)", message).groups()
    checkpoint.save("output/", config=read_config("shallow") | {key: int(value)})
    assert_same_tensors(load_pretrained("output").state_dict(), model.state_dict())

    checkpoint.save("unchecked/", config="shallow/config.json", keep_config=True)
    assert "would ignore model.layers.{2..3}" in cs.open("unchecked").check().problems[0]


def test_layer_count_reduction_requires_layer_drop():
    build_tiny_model("llama", num_hidden_layers=3).save_pretrained("input")
    checkpoint = cs.open("input").set("config.num_hidden_layers", 2)
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/")).save("output/")
    assert len(load_pretrained("output").model.layers) == 2


def test_disabled_bias_error_names_config_key(run):
    model = build_tiny_model("llama", mlp_bias=True)
    model.save_pretrained("input")
    update_config("input", mlp_bias=False)
    assert "would ignore model.layers.{0..1}.mlp" in run("check input", code=1).stdout

    build_tiny_model("llama").save_pretrained("unbiased")
    checkpoint = cs.open("unbiased")
    for name, bias in model.state_dict().items():
        checkpoint = checkpoint.insert(name, bias) if name.endswith("bias") else checkpoint
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/")).save("output/")
    assert load_pretrained("output").config.mlp_bias


def test_unused_extra_tensors_do_not_fail_check_or_edits():
    model = build_tiny_model("gpt2")
    extras = {f"transformer.h.{index}.attn.masked_bias": torch.ones(()) for index in range(4)}
    extras |= {"value_head.weight": torch.ones(1, 64)}
    extras |= {f"transformer.h.4.{name}.weight": torch.ones(64) for name in ("ln_1", "multi_token_norm")}
    model.save_pretrained("input", state_dict=model.state_dict() | extras)
    assert cs.open("input").check().problems == []
    cs.open("input").drop("transformer.h.4").save("four/")
    cs.open("four").layers("transformer.h", "0,1,2,3,3").save("five/")
    assert cs.open("five").check().problems == []


def test_new_class_may_ignore_old_head():
    build_tiny_model("llama").save_pretrained("input")
    checkpoint = cs.open("input").insert("score.weight", torch.ones(2, 64))
    checkpoint.set("config.architectures", ["LlamaForSequenceClassification"]).save("output/")
    assert cs.open("output").check().problems == []


@pytest.mark.parametrize("removed_keys", [(), ["head_dim"]])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("0..15,32..47", {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}),
        ("0..7,16..23,32..39,48..55", {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}),
    ],
)
def test_pruned_attention_error_suggests_config_keys(run, rows, expected, removed_keys):
    build_tiny_model("llama", num_attention_heads=4).save_pretrained("input")
    update_config("input", removed_keys)
    command = f"apply -e 'pick *.{{q,k,v}}_proj {rows}' -e 'pick *.o_proj {rows} --dim 1' input -o output/"
    run(f"{command} {' '.join(parse_shell_steps(run(command, code=1).stderr))}")
    model = load_pretrained("output")
    assert {key: getattr(model.config, key) for key in expected} == expected
    assert model(INPUT_IDS, labels=INPUT_IDS).loss.isfinite()


def test_config_search_finds_key_with_none_default():
    build_tiny_model("gpt2").save_pretrained("input")
    checkpoint = cs.open("input").resize("*.mlp.c_fc", 100, dim=-1).resize("*.mlp.c_proj.weight", 100)
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/")).save("output/")
    assert load_pretrained("output").config.n_inner == 100


def test_config_error_precedes_optimizer_error():
    run_trainer(build_tiny_model("llama"))
    checkpoint = cs.open("run/checkpoint-3").drop("model.layers.1")
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/")).save("output/")
    assert len(load_pretrained("output").model.layers) == 1
    with raises_surgery_error("the config does not match"):
        cs.open("run/checkpoint-3").rename("model.norm", "model.final_norm").save("renamed/")


def test_save_raises_if_edit_breaks_forward_pass():
    build_tiny_model("mixtral").save_pretrained("input")
    checkpoint = cs.open("input").set("config.num_experts_per_tok", 3)
    message = capture_error_message(checkpoint.save, "output/")
    assert "a forward pass of MixtralForCausalLM fails" in message
    checkpoint.save("output/", **parse_options(message))
    with pytest.raises(RuntimeError):
        load_pretrained("output")(INPUT_IDS)
    assert "a forward pass" in cs.open("output").check().problems[0]
    cs.open("output").set("config.rms_norm_eps", 0.5).save("unrelated_edit/")


def test_forward_pass_includes_loss():
    build_tiny_model("t5", decoder_start_token_id=0).save_pretrained("input")
    with raises_surgery_error("with labels fails"):
        cs.open("input").set("config.decoder_start_token_id", None).save("output/")


def test_data_dependent_forward_pass_is_accepted():
    build_tiny_model("llama").save_pretrained("input")
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    cs.open("input").set("config.rope_parameters", rope_parameters).save("output/")
    assert load_pretrained("output")(INPUT_IDS).logits.isfinite().all() and cs.open("output").check().ok


def test_embedding_rows_without_tokens_are_editable():
    build_tiny_model("llama").save_pretrained("input")
    save_tokenizer("input", range(90))
    for row_count in (90, 128):
        cs.open("input").resize(TABLES, row_count).set("config.vocab_size", row_count).save(f"{row_count}/")
    # The MLP has as many rows as the vocabulary.
    cs.open("input").pick("*.{gate,up}_proj", "95..0").pick("*.down_proj", "95..0", dim=1).save("permuted/")


def test_check_finds_token_id_without_row(run):
    build_tiny_model("llama").save_pretrained("input")
    save_tokenizer("input", range(96), ["<tool>"])
    assert "1 token without a row, first <tool>" in run("check input", code=1).stdout
    cs.open("input").resize(TABLES, 97).set("config.vocab_size", 97).save("output/")
    run("check output")


def test_merged_adapter_with_larger_tokenizer_raises():
    peft = pytest.importorskip("peft")
    model = build_tiny_model("llama")
    model.save_pretrained("base")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    save_tokenizer("adapter", range(96), ["<pad>"])
    checkpoint = cs.open("base").merge_lora("adapter")
    for _ in range(2):  # first the rows, then the vocabulary size
        checkpoint = apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/"))
    checkpoint.save("output/")
    assert (
        load_pretrained("output").config.vocab_size == len(transformers.AutoTokenizer.from_pretrained("output")) == 97
    )


@pytest.mark.parametrize("destination", ["-o output/", "--in-place"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_encoding_is_reported_and_repaired(run, encoding, destination):
    build_tiny_model("llama").save_pretrained("input", max_shard_size="100KB")
    save_tokenizer("input", range(96))
    paths = sorted(pathlib.Path("input").glob("*.json"))
    for path in paths:
        path.write_text(path.read_text("utf-8"), encoding)
    assert [problem.split()[0] for problem in sorted(cs.open("input").check().problems)] == [p.name for p in paths]
    run(f"convert input {destination}")
    directory = "input" if destination == "--in-place" else "output"
    assert load_pretrained(directory) and len(transformers.AutoTokenizer.from_pretrained(directory)) == 96
    run(f"check {directory}")


def test_check_finds_invalid_json(run):
    build_tiny_model("llama").save_pretrained("input")
    pathlib.Path("input/generation_config.json").write_text("{")
    assert "generation_config.json is not valid JSON" in run("check input", code=1).stdout


def test_config_check_prints_no_library_warnings():
    build_tiny_model("llama", pad_token_id=None).save_pretrained("input")
    update_config("input", eos_token_id=1000)
    program = "import os; os.dup2(1, 2); from ckptsurgeon.cli import main; main(['check', 'input'])"
    assert len(run_python("-c", program).splitlines()) == 1


def test_logging_is_restored_after_build():
    build_tiny_model("llama", rms_norm_eps=0.25).save_pretrained("input")
    assert cs.open("input").check().ok and logging.root.manager.disable == logging.NOTSET


def test_value_edit_imports_no_library():
    build_tiny_model("llama").save_pretrained("input")
    save_tokenizer("input", range(96))
    edit = "cs.open('input').cast('bf16').scale('model.embed_tokens', 2).save('output/')"
    program = f"import sys, ckptsurgeon as cs; {edit}; print(*{{'torch', 'transformers'}} & sys.modules.keys())"
    assert run_python("-c", program).strip() == ""


def test_snapshot_validates_pending_edits():
    build_tiny_model("llama").save_pretrained("input")
    with raises_surgery_error("would use random values for model.norm"):
        cs.open("input").drop("model.norm").snapshot("broken")


@pytest.mark.hub
@pytest.mark.parametrize("repository", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_published_model_with_extra_tensors_passes_check(repository):
    assert cs.open(download_published_file(repository).parent).check().problems == []
