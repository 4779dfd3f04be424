"""After `layers`, `duplicate` and `insert`, a directory loads as the expected model."""

import copy
import json
import pathlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from advice_parsing import apply_suggested_steps, capture_error_message
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_tiny_model,
    load_pretrained,
    raises_surgery_error,
    run_trainer,
)
from torch import nn

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(3, 15).view(2, 6)


def read_config(directory):
    return json.loads(pathlib.Path(directory, "config.json").read_text())


def update_config(without=(), **changes):
    config = {key: value for key, value in read_config("a").items() if key not in without}
    pathlib.Path("a/config.json").write_text(json.dumps(config | changes))


def reorder_layers(model, prefix, order):
    layers = model.get_submodule(prefix)
    model.set_submodule(prefix, nn.ModuleList(copy.deepcopy(layers[number]) for number in order))
    return model.state_dict()


def test_layers_edit_updates_layer_count_and_layer_types():
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = build_tiny_model("gemma2", num_hidden_layers=3, layer_types=kinds, head_dim=32)
    model.save_pretrained("a")
    report = cs.open("a").layers("model.layers", "1,1,0,2").save("b/")
    assert report.notes == ["updated the config's num_hidden_layers, layer_types to the new layers"]
    assert read_config("b")["layer_types"] == [kinds[number] for number in (1, 1, 0, 2)]
    assert_same_tensors(load_pretrained("b").state_dict(), reorder_layers(model, "model.layers", (1, 1, 0, 2)))
    cs.open("b").duplicate("model.layers.0", "model.layers.4").save("c/")
    assert load_pretrained("c").config.layer_types[4] == "full_attention"


def test_explicit_layer_count_is_validated_not_replaced():
    build_tiny_model("llama").save_pretrained("a")
    with raises_surgery_error("would ignore model.layers.3|layer count is now 4"):
        cs.open("a").layers("model.layers", "0,0,1,1").set("config.num_hidden_layers", 3).save("b/")


@pytest.mark.parametrize("side", ["encoder", "decoder"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_layers_edit_changes_only_edited_encoder_or_decoder(kind, side):
    if kind == "t5":
        model = build_tiny_model("t5")
        prefix = f"{side}.block"
    else:
        sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 96}
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
        prefix = f"model.{side}.layers"
    model.save_pretrained("a")
    # As in published configs, T5's decoder count defaults to the encoder's, and BART stores the encoder's twice.
    update_config(["num_decoder_layers"], **{"num_hidden_layers": 2} if kind == "bart" else {})
    cs.open("a").layers(prefix, "0,1,1").save("b/")
    assert_same_tensors(load_pretrained("b", type(model)).state_dict(), reorder_layers(model, prefix, (0, 1, 1)))


def test_layers_edit_updates_stage_depth():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic")
    model = transformers.ResNetModel(config)
    model.save_pretrained("a")
    prefix = "encoder.stages.1.layers"
    cs.open("a").layers(prefix, "0,1,1,1").save("b/")
    assert_same_tensors(load_pretrained("b", type(model)).state_dict(), reorder_layers(model, prefix, (0, 1, 1, 1)))


def test_layers_edit_raises_if_model_ignores_layer():
    build_tiny_model("bert").save_pretrained("a")
    update_config(num_hidden_layers=1)  # as with a last layer for multi-token prediction, which the count leaves out
    with raises_surgery_error("would ignore bert.encoder.layer.1"):
        cs.open("a").layers("bert.encoder.layer", "0,0,1").save("b/")


def test_layers_edit_repeats_layer_of_unknown_architecture():
    build_tiny_model("llama").save_pretrained("a")
    update_config(model_type="unknown", architectures=["Unknown"])
    cs.open("a").layers("model.layers", "0,1,0").save("b/")
    assert read_config("b")["num_hidden_layers"] == 3
    with raises_surgery_error("no installed library"):
        cs.open("a").duplicate("model.norm", "model.other").save("c/")


def test_dcp_save_fuses_repeated_experts():
    model = build_tiny_model("mixtral")
    model.save_pretrained("a")
    cs.open("a").layers("model.layers", "0,1,0").save("b", format="dcp")
    expected = reorder_layers(model, "model.layers", (0, 1, 0))
    actual = {name: torch.zeros_like(value) for name, value in expected.items()}
    dcp.load(actual, checkpoint_id="b")
    assert_same_tensors(actual, expected)


def test_inserted_head_disables_tying():
    build_tiny_model("llama", tie_word_embeddings=True).save_pretrained("a")
    head = torch.randn(96, 64)
    cs.open("a").insert("lm_head.weight", head).save("b/")
    assert read_config("b")["tie_word_embeddings"] is False and torch.equal(load_pretrained("b").lm_head.weight, head)


def test_untie_advice_duplicates_all_tied_names():
    model = build_tiny_model("bert").eval()
    model.save_pretrained("a")
    untied = cs.open("a").duplicate("bert.embeddings.word_embeddings", "cls.predictions.decoder")
    apply_suggested_steps(untied, capture_error_message(untied.save, "b/")).save("b/")
    result = load_pretrained("b", type(model))
    assert result.get_output_embeddings().weight is not result.get_input_embeddings().weight
    assert torch.equal(result(TOKENS).logits, model(TOKENS).logits)


def test_t5_untie_requires_different_values():
    model = build_tiny_model("t5").eval()
    model.save_pretrained("a")
    untied = cs.open("a").duplicate("shared", "lm_head")
    with raises_surgery_error("would tie lm_head.weight to shared.weight again"):
        untied.save("b/")
    untied.scale("lm_head", 2).save("b/")
    edited_logits, original_logits = (
        value(TOKENS, decoder_input_ids=TOKENS).logits for value in (load_pretrained("b", type(model)), model)
    )
    torch.testing.assert_close(edited_logits, 2 * original_logits)


def test_untied_head_and_inserted_biases_resume_in_trainer():
    before = run_trainer(build_tiny_model("llama", tie_word_embeddings=True))
    edited = cs.open("run/checkpoint-3").duplicate("model.embed_tokens", "lm_head")
    assert "optimizer.pt now also trains lm_head.weight" in edited.save("b/").notes
    assert_identical(
        run_trainer(load_pretrained("b"), 5, "b"), before | {"lm_head.weight": before["model.embed_tokens.weight"]}
    )

    before = run_trainer(build_tiny_model("llama"))
    edited = cs.open("run/checkpoint-3").set("config.mlp_bias", True)
    sizes = {"gate": 96, "up": 96, "down": 64}
    biases = {f"model.layers.{n}.mlp.{part}_proj.bias": size for n in range(2) for part, size in sizes.items()}
    for name, size in biases.items():
        edited = edited.insert(name, torch.zeros(size))
    edited.save("c/")
    assert_identical(
        run_trainer(load_pretrained("c"), 5, "c"),
        {name: before.get(name) for name, _ in load_pretrained("c").named_parameters()},
    )


def test_layers_edit_repeats_adapter_and_base_layers_equally():
    peft = pytest.importorskip("peft")
    model = build_tiny_model("llama")
    model.save_pretrained("base")
    config = peft.LoraConfig(
        target_modules=["q_proj"],
        layers_to_transform=[1],
        modules_to_save=["layers.1.input_layernorm"],
        init_lora_weights=False,
    )
    tuned = peft.get_peft_model(model, config)
    for parameter in (value for value in tuned.parameters() if value.requires_grad):
        parameter.data.normal_()
    tuned.save_pretrained("adapter")
    for edit in (lambda c: c.nest("x"), lambda c: c.insert("base_model.model.model.norm.weight", torch.ones(64))):
        with raises_surgery_error("peft would not load"):
            edit(cs.open("adapter")).save("other/")
    for directory in ("base", "adapter"):
        cs.open(directory).layers("*.layers", "1,0,1").save(f"deep-{directory}/")
    merged = peft.PeftModel.from_pretrained(load_pretrained("deep-base"), "deep-adapter").merge_and_unload()
    assert_same_tensors(merged.state_dict(), reorder_layers(tuned.merge_and_unload(), "model.layers", (1, 0, 1)))


def test_library_identifies_count_key_of_layer_list():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Blip2Config(
        vision_config=sizes,
        qformer_config=sizes | {"vocab_size": 96},
        text_config=sizes | {"model_type": "opt", "vocab_size": 96, "ffn_dim": 16},
    )
    model = transformers.Blip2ForConditionalGeneration(config)
    model.save_pretrained("a")
    prefix = "language_model.model.decoder.layers"
    cs.open("a").layers(prefix, "0,1,0").save("b/")
    assert_same_tensors(load_pretrained("b", type(model)).state_dict(), reorder_layers(model, prefix, (0, 1, 0)))


@pytest.mark.parametrize(
    ("kind", "options", "prefix", "setting"),
    [
        (
            "gemma4_text",
            {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
            "model.layers",
            lambda config: [layer.head_dim for layer in config.per_layer_config],
        ),
        (
            "gpt_neo",
            {"attention_types": [[["global", "local"], 1]]},
            "transformer.h",
            lambda config: config.expand_attention_types_params(config.attention_types),
        ),
        (
            "nemotron_h",
            {"layers_block_type": ["mlp", "full_attention"]},
            "*.layers",
            lambda config: config.layers_block_type,
        ),
    ],
)
def test_layers_edit_updates_model_specific_layer_settings(kind, options, prefix, setting):
    model = build_tiny_model(kind, **options)
    model.save_pretrained("a")
    cs.open("a").layers(prefix, "1,0,1").save("b/")
    first, second = setting(model.config)
    assert setting(load_pretrained("b").config) == [second, first, second] and first != second


def test_advice_drops_tensor_unique_to_last_layer():
    model = build_tiny_model("gpt_neox_japanese")
    model.save_pretrained("a")
    prefix = "gpt_neox_japanese.layers"
    deeper = cs.open("a").layers(prefix, "0,1,1")
    apply_suggested_steps(deeper, capture_error_message(deeper.save, "b/")).save("b/")
    expected = reorder_layers(model, prefix, (0, 1, 1))
    del expected[f"{prefix}.1.attention.dense_bias"]
    assert_same_tensors(load_pretrained("b").state_dict(), expected)


def test_layers_edit_repeats_first_t5_layer():
    build_tiny_model("t5").save_pretrained("a")
    cs.open("a").layers("encoder.block", "0,0,1").save("b/")
    assert len(transformers.T5ForConditionalGeneration.from_pretrained("b").encoder.block) == 3


def test_layers_edit_raises_for_stale_per_layer_table():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    sizes = {"num_hidden_layers": 3, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 96}
    build_tiny_model("gemma4_text", layer_types=kinds, **sizes).save_pretrained("a")
    swapped = cs.open("a").layers("model.layers", "1,0,2")
    with raises_surgery_error("embed_tokens_per_layer.weight.* has a slice for each layer"):
        swapped.save("b/")
    swapped = swapped.pick("model.embed_tokens_per_layer", "4..7,0..3,8..11", dim=1)
    swapped.pick("model.per_layer_model_projection", "4..7,0..3,8..11").save("b/")
    model = load_pretrained("a")
    inputs = []
    result = load_pretrained("b")
    for value in (model.model.layers[1], result.model.layers[0]):
        value.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[1]))
    model(TOKENS), result(TOKENS)
    torch.testing.assert_close(*inputs)


def test_check_propagates_edits_and_save_rejects_unused_tensor():
    run_trainer(build_tiny_model("llama"))
    findings = cs.open("run/checkpoint-3").layers("model.layers", "0,1,1").check()
    assert (findings.problems, findings.notes) == ([], [])
    with raises_surgery_error("LlamaForCausalLM would ignore lm_haed.weight"):
        cs.open("run/checkpoint-3").duplicate("model.embed_tokens", "lm_haed").save("b/")


def test_training_resumes_with_reset_optimizer_after_expert_removal():
    run_trainer(build_tiny_model("mixtral"))
    edited = cs.open("run/checkpoint-3").layers("*.experts", "1").pick("*.gate", "1")
    apply_suggested_steps(edited, capture_error_message(edited.save, "b/", weights_only=True)).save(
        "b/", optimizer="reset"
    )
    assert (
        not any(run_trainer(load_pretrained("b"), 5, "b").values())
        and load_pretrained("b").config.num_experts_per_tok == 1
    )


def test_manual_expert_stacking_raises_for_optimizer_state():
    run_trainer(build_tiny_model("mixtral"))
    edited = cs.open("run/checkpoint-3").rename("*.block_sparse_moe", "*.mlp")
    edited = edited.stack("*.experts.{0..1}.{w}.weight", "*.experts.{w}").rename("*.w2", "*.down_proj")
    with raises_surgery_error('fuses or splits.*optimizer="reset"'):
        edited.concat("*.experts.{w1,w3}", "*.experts.gate_up_proj", dim=1).save("b/")


def test_layers_edit_preserves_diffusers_per_axis_settings():
    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = kind(num_layers=3, num_single_layers=3, axes_dims_rope=(2, 2, 4), **sizes)
    model.save_pretrained("a")
    cs.open("a").layers("single_transformer_blocks", "2,1,1,0").save("b/")
    assert read_config("b") == read_config("a") | {"num_single_layers": 4}
    assert_same_tensors(
        kind.from_pretrained("b").state_dict(), reorder_layers(model, "single_transformer_blocks", (2, 1, 1, 0))
    )
