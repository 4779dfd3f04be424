"""Tests of our peft interface and our assumptions about its files, against the real library."""

import json
import pathlib

import pytest
import torch
from helpers import build_tied_model, build_tiny_model, raises_surgery_error
from safetensors.torch import load_file

from ckptsurgeon.libraries import peft_api
from ckptsurgeon.names.conventions import parse_lora_factor_name

peft = pytest.importorskip("peft")


def build_peft_model(**options):
    config = peft.LoraConfig(r=2, target_modules=["embed", "mix"], modules_to_save=["head"], **options)
    return peft.get_peft_model(build_tied_model(), config)


def save_and_read_config(model):
    model.save_pretrained("adapter")
    return json.loads(pathlib.Path("adapter", peft_api.ADAPTER_CONFIG).read_text())


def test_layer_accessors_match_peft_structure():
    model = build_peft_model()
    assert set(peft_api.get_adapter_attributes(model.mix)) >= {"lora_A", "lora_B"}
    assert not peft_api.get_adapter_attributes(model.head) and peft_api.get_adapter_names(model.mix) == ["default"]
    assert peft_api.is_adapter_layer_class(type(model.mix)) and not peft_api.is_adapter_layer_class(type(model.head))
    assert all(peft_api.is_wrapper_class(type(module)) for module in (model, model.base_model, model.mix, model.head))
    assert f"{peft_api.BASE_LAYER}weight" in model.mix.state_dict()
    assert (
        peft_api.get_active_module_copy_adapters(model.head) == ["default"]
        and peft_api.get_active_module_copy_adapters(model.mix) is None
    )
    assert list(dict(model.head.named_parameters())) == [
        f"{peft_api.ORIGINAL_MODULE}weight",
        f"{peft_api.TRAINED_COPIES}default.weight",
    ]


@pytest.mark.parametrize("init_method", [True, False])
def test_plain_lora_reset_matches_peft_init(init_method):
    model = build_peft_model(init_lora_weights=init_method)
    model.mix.lora_B.default.weight.data.fill_(1)
    config = peft_api.get_adapter_configs(model.base_model)["default"]
    default_init_children, reset = peft_api.get_plain_lora_reset(model.mix, "default", config)
    reset()
    assert bool(model.mix.lora_B.default.weight.any()) == bool(default_init_children) == (not init_method)
    assert reset.func.__qualname__ == peft_api.LORA_RESET


def test_rebuild_adapter_recomputes_dora_magnitude():
    config = peft.LoraConfig(target_modules=["mix"], use_dora=True)
    model = peft.get_peft_model(build_tied_model(), config)
    assert peft_api.get_plain_lora_reset(model.mix, "default", config) is None
    model.mix.base_layer.weight.data.fill_(1)
    with torch.no_grad():
        peft_api.rebuild_adapter({"mix": model.mix}, config, "default")
    assert model.mix.lora_magnitude_vector.default.weight.tolist() == [2] * 4
    vera = peft.VeraConfig(target_modules=["mix"])
    shared = peft.get_peft_model(build_tied_model(), vera)
    assert peft_api.has_shared_state(vera, shared.mix) and not peft_api.has_shared_state(config, model.mix)


def test_active_adapter_names_and_config_match_saved_adapter():
    config = peft.LoraConfig(target_modules=["mix"], lora_alpha=3)
    model = build_peft_model()
    model.add_adapter("other", config)
    before = peft_api.get_activation_state(model.mix)
    model.set_adapter("other")
    assert peft_api.get_active_adapter(model) == "other"
    names = {peft_api.get_saved_tensor_name(name, "other") for name in model.state_dict()} - {None}
    assert names == peft.get_peft_model_state_dict(model, adapter_name="other").keys()
    vars(model.mix).update(before)
    assert model.mix.active_adapters == ["default"]
    assert peft_api.find_config_mismatch(save_and_read_config(model), model.peft_config["default"]) is None
    assert peft_api.find_config_mismatch(save_and_read_config(model), config) == ("lora_alpha", 8, 3)
    assert peft_api.get_saved_config(save_and_read_config(model), {})["r"] == 2 and not peft_api.get_saved_config(
        {"r": 2}, {}
    )


def test_merge_state_round_trip_allows_unmerge():
    layer = peft.get_peft_model(build_tied_model(), peft.LoraConfig(target_modules=["mix"], use_dora=True)).mix
    assert peft_api.get_merge_state(layer, torch.Tensor.cpu) is None
    layer.merge()
    merge_state = peft_api.get_merge_state(layer, torch.Tensor.cpu)
    peft_api.set_merge_state(layer, None, torch.Tensor.to)
    assert peft_api.get_merged_adapters(merge_state) == ["default"] and not layer.merged
    peft_api.set_merge_state(layer, merge_state, torch.Tensor.to)
    layer.unmerge()  # it raises without DoRA's cache


def test_saved_adapter_names_parse_as_factors():
    build_peft_model().save_pretrained("adapter")
    names = [name.removeprefix(peft_api.SAVED_PREFIX) for name in load_file("adapter/adapter_model.safetensors")]
    assert {name: parse_lora_factor_name(name) for name in names if "base_layer" not in name} == {
        "embed.lora_embedding_A": ("embed", "A", ""),
        "embed.lora_embedding_B": ("embed", "B", ""),
        "mix.lora_A.weight": ("mix", "A", ""),
        "mix.lora_B.weight": ("mix", "B", ""),
        "head.weight": None,
    }


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"alpha_pattern": {"mix": 3}}])
def test_lora_scaling_alpha_and_rank_match_peft(options):
    model = build_peft_model(**options)
    config = save_and_read_config(model)
    peft_api.validate_mergeable(config, "adapter")
    assert peft_api.get_lora_scaling(config, "mix", 2) == pytest.approx(model.mix.scaling["default"])
    assert peft_api.get_lora_alpha(config, "mix") == model.mix.lora_alpha["default"]
    assert peft_api.get_lora_rank(config, "mix") == model.mix.r["default"]
    assert peft_api.is_in_modules_to_save(config, "head.weight") and not peft_api.is_in_modules_to_save(
        config, "mix.bias"
    )


def test_validate_mergeable_rejects_unsupported_variant():
    with raises_surgery_error(f"use_qalora.*{peft_api.USE_PEFT}"):
        peft_api.validate_mergeable(save_and_read_config(build_peft_model()) | {"use_qalora": True}, "adapter")


@pytest.mark.parametrize("rows", [[1, 5], {"embed_tokens": [1, 5]}])
def test_token_rows_match_peft(rows):
    model = peft.get_peft_model(
        build_tiny_model("llama"), peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows)
    )
    adapter = model.get_input_embeddings().token_adapter
    assert (
        peft_api.get_token_rows(save_and_read_config(model), "model.embed_tokens") == adapter.token_indices["default"]
    )


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_target_parameter_accessors_match_peft(model_type):
    model = peft.get_peft_model(
        build_tiny_model(model_type), peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    )
    config = save_and_read_config(model)
    layer = model.model.model.layers[0].mlp.experts
    assert peft_api.is_target_parameter(config, "mlp.experts.down_proj") and not peft_api.is_target_parameter(
        config, "down_proj"
    )
    assert peft_api.get_model_class_name(config) == type(model.get_base_model()).__name__
    assert peft_api.has_transposed_expert_weights(layer.base_layer) == (
        layer.in_features == layer.base_layer.down_proj.shape[1]
    )


@pytest.mark.parametrize("method", [True, False, "gaussian", "orthogonal", "mica", "nora", "pissa", "olora"])
def test_get_residual_init_reports_base_modifying_methods(method):
    base = torch.nn.Sequential(torch.nn.Linear(8, 8))
    before = base[0].weight.clone()
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=method)
    peft.get_peft_model(base, config)
    is_unchanged = torch.equal(base[0].base_layer.weight, before)
    assert peft_api.get_residual_init(config) == (None if is_unchanged else method)


def test_module_settings_give_each_peft_layer_its_rank_and_alpha():
    inner = torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 8), "head": torch.nn.Linear(8, 8)})
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 8), "inner": inner})
    ranks = {"fc": 2, "inner.fc": 4, "inner.head": 4}
    alphas = {"fc": 3.0, "inner.fc": 3.0, "inner.head": 0.5}
    assert peft_api.find_ambiguous_names(ranks, ranks) == {"fc"}
    settings = {"exclude_modules": ["head"]}
    peft_api.set_target_modules(settings, ranks)
    peft_api.set_module_settings(settings, ranks, alphas)
    peft.get_peft_model(model, peft.LoraConfig(**settings))
    assert {name: model.get_submodule(name).r["default"] for name in ranks} == ranks
    assert {name: model.get_submodule(name).lora_alpha["default"] for name in ranks} == alphas


def test_setting_names_give_rank_of_each_peft_layer():
    settings = {
        "r": 4,
        "target_modules": ["q_proj"],
        "target_parameters": ["gate.weight"],
        "rank_pattern": {"gate.weight": 2, "q_proj": 3},
    }
    model = build_tiny_model("mixtral")
    peft.get_peft_model(model, peft.LoraConfig(**settings))
    for module in ("model.layers.0.mlp.gate", "model.layers.0.self_attn.q_proj"):
        ranks = [peft_api.get_lora_rank(settings, name) for name in peft_api.list_setting_names(settings, module)]
        assert ranks == [model.get_submodule(module).r["default"]]
