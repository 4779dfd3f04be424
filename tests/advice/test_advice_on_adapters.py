"""Applying the advice in a LoRA error gives the same weights as peft's `merge_and_unload`."""

import json
import os
import re
import shutil

import pytest
import torch
from advice_parsing import (
    apply_suggested_steps,
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_shell_options,
    parse_shell_steps,
)
from helpers import assert_same_tensors, build_tiny_model, load_pretrained
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::ckptsurgeon.SurgeryWarning")
QUERY_WEIGHT = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(autouse=True)
def _saved_base(_isolate_test):
    build_tiny_model("llama").save_pretrained("base")


def save_adapter(directory, **settings):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings)
    model = peft.get_peft_model(load_pretrained("base"), config)
    model.save_pretrained(directory)
    return model


def merge_with_peft(directory):
    return peft.PeftModel.from_pretrained(load_pretrained("base"), directory).merge_and_unload().state_dict()


@pytest.mark.parametrize("in_shell", [False, True])
def test_advice_merges_adapter_in_base_directory(run, in_shell):
    save_adapter("lora")
    shutil.copytree("lora", shutil.copytree("base", "both"), dirs_exist_ok=True)
    if in_shell:
        edit = "-e 'drop model.layers.1' -e 'set config.num_hidden_layers 1' both -o b/"
        run(f"apply {parse_shell_steps(run(f'apply {edit}', code=1).stderr)[0]} {edit}")
    else:
        message = capture_error_message(
            cs.open("both").drop("model.layers.1").set("config.num_hidden_layers", 1).save, "b/"
        )
        apply_suggested_steps(cs.open("both"), message).drop("model.layers.1").set("config.num_hidden_layers", 1).save(
            "b/"
        )
    expected = {name: tensor for name, tensor in merge_with_peft("lora").items() if "layers.1" not in name}
    torch.testing.assert_close(load_pretrained("b").state_dict(), expected)


def test_advice_retains_compatible_adapter_in_base_directory():
    save_adapter("lora")
    shutil.copytree("lora", shutil.copytree("base", "both"), dirs_exist_ok=True)
    edited = cs.open("both").resize("{model.embed_tokens,lm_head}", 99).set("config.vocab_size", 99)
    edited.save("b/", **parse_options(capture_error_message(edited.save, "b/")))
    tokens = torch.arange(8).view(1, -1)
    torch.testing.assert_close(load_pretrained("b")(tokens).logits[..., :96], load_pretrained("both")(tokens).logits)


def test_advice_resizes_both_lora_factors(run):
    save_adapter("a")
    assert "Resize the factors instead" in run("set config.r 3 a -o b/", code=1).stderr
    edited = cs.open("a").resize("*.lora_A", 3)
    edited.resize("*.lora_B", 3, fill=0, **parse_options(capture_error_message(edited.save, "b/"))).save("b/")
    flag = parse_shell_options(run("resize *.lora_A 3 a -o c/", code=1).stderr)[0]
    run(f"apply -e 'resize *.lora_A 3' -e 'resize *.lora_B 3 --fill 0 {flag}' a -o c/")
    assert peft.LoraConfig.from_pretrained("b").r == peft.LoraConfig.from_pretrained("c").r == 3
    torch.testing.assert_close([merge_with_peft("b"), merge_with_peft("c")], [merge_with_peft("a")] * 2)


def test_advice_updates_rank_in_metadata():
    a = torch.randn(2, 4)
    b = torch.randn(4, 2)
    key = "lora_adapter_metadata"
    factors = {"unet.fc.lora_A.weight": a, "unet.fc.lora_B.weight": b}
    save_file(factors, "a.safetensors", {key: '{"unet.r": 2, "unet.lora_alpha": 6}'})
    edited = cs.open("a.safetensors").resize("*.lora_A", 4)
    new = {"unet.r": 4, "unet.lora_alpha": 12}
    edited = edited.resize("*.lora_B", 4, dim=1, fill=0)
    apply_suggested_steps(edited, capture_error_message(edited.save, "b.safetensors"), JSON=json.dumps(new)).save(
        "b.safetensors"
    )
    with safe_open("b.safetensors", "pt") as file:
        assert json.loads(file.metadata()[key]) == new
    base = cs.open({"fc.weight": torch.zeros(4, 4)})
    torch.testing.assert_close(base.merge_lora("b.safetensors")["fc.weight"], 3 * b @ a)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"trainable_token_indices": [3]}])
def test_advice_merges_unsummable_adapters_into_base_first(settings):
    save_adapter("a", **{"trainable_token_indices": [4]} if "trainable_token_indices" in settings else {})
    save_adapter("b", **settings)
    if "use_dora" in settings:
        save_adapter("a", **settings)
    assert "Merge each adapter into its base with merge-lora" in capture_error_message(cs.open("a").average, "b")
    first, second = (cs.open("base").merge_lora(directory) for directory in "ab")
    a = merge_with_peft("a")
    b = merge_with_peft("b")
    torch.testing.assert_close(dict(first.average(second)), {name: (a[name] + b[name]) / 2 for name in a})


def test_advice_excludes_lora_factors_from_blend():
    a, b = (save_adapter(directory).state_dict() for directory in "ab")
    b = {name: tensor + 2 for name, tensor in b.items()}
    blend = cs.open(a).average(b, **parse_options(capture_error_message(cs.open(a).average, b)))
    torch.testing.assert_close(dict(blend), {name: a[name] + ("lora" not in name) for name in a})


def test_advice_omits_exclude_option_if_only_lora_factors_exist():
    for directory in "ab":
        save_adapter(directory)
    message = capture_error_message(cs.open("a/adapter_model.safetensors").average, "b/adapter_model.safetensors")
    assert "blend of factors" in message and "exclude" not in message


def test_advice_resets_or_removes_optimizer_of_concatenated_factors():
    def build_optimizer(model):
        return torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])

    model = save_adapter("a")
    save_adapter("b")
    model(torch.arange(8).view(1, -1)).logits.sum().backward()
    adam = build_optimizer(model)
    adam.step()
    torch.save(adam.state_dict(), "a/optimizer.pt")
    edited = cs.open("a").average("b")
    reset, remove, *_ = parse_option_alternatives(capture_error_message(edited.save, "c/"))
    edited.save("c/", **reset)
    edited.save("d/", **remove)
    torch.testing.assert_close(
        [merge_with_peft("c")[QUERY_WEIGHT], merge_with_peft("d")[QUERY_WEIGHT]],
        [(merge_with_peft("a")[QUERY_WEIGHT] + merge_with_peft("b")[QUERY_WEIGHT]) / 2] * 2,
    )
    model = peft.PeftModel.from_pretrained(load_pretrained("base"), "c", is_trainable=True)
    adam = build_optimizer(model)
    adam.load_state_dict(torch.load("c/optimizer.pt"))
    model(torch.arange(8).view(1, -1)).logits.sum().backward()
    adam.step()
    assert [state["step"] for state in adam.state.values()] == [1] * 4
    assert not os.path.exists("d/optimizer.pt")


def test_advice_edits_weights_file_if_config_is_unsupported(run):
    peft.get_peft_model(
        load_pretrained("base"), peft.AdaLoraConfig(init_r=2, target_modules=["q_proj"], total_step=9)
    ).save_pretrained("a")
    before = load_file("a/adapter_model.safetensors")
    message = run("drop *.layers.1 a -o b/", code=1).stderr
    run(f"drop *.layers.1 a/adapter_model.safetensors --in-place {parse_shell_options(message)[0]}")
    assert_same_tensors(load_file("a/adapter_model.safetensors"), {n: before[n] for n in before if "layers.1" not in n})


def test_advice_moves_adapter_out_of_output_directory():
    save_adapter("b")
    message = capture_error_message(cs.open("base").save, "b/", overwrite=True)
    for name in re.search("move its (.+) to another directory", message)[1].split(" and "):
        shutil.move(f"b/{name}", name)
    cs.open("base").save("b/", overwrite=True)
    assert_same_tensors(load_pretrained("b").state_dict(), load_pretrained("base").state_dict())


@pytest.mark.parametrize(("settings", "part"), [({}, "lora_B"), ({"use_dora": True}, "lora_magnitude_vector")])
def test_advice_drops_entire_adapter_module(settings, part):
    save_adapter("a", **settings)
    assert re.search(
        "Select (both factors|all tensors) of each module",
        capture_error_message(cs.open("a").drop(f"*.0.*.q_proj.{part}").save, "b/"),
    )
    cs.open("a").drop("*.0.*.q_proj").save("b/")
    torch.testing.assert_close(
        merge_with_peft("b"), merge_with_peft("a") | {QUERY_WEIGHT: load_pretrained("base").state_dict()[QUERY_WEIGHT]}
    )
