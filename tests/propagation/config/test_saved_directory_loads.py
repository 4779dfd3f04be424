"""A directory that is written loads in its library with no tensor missing or misshapen, or the save raises."""

import json
import os
import pathlib
import re

import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model, load_pretrained, raises_surgery_error, run_python

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
LAYERS = "-e 'drop model.layers.{1,3}' -e 'renumber model.layers'"


def update_config(directory="a", without=(), **changes):
    path = pathlib.Path(directory, "config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without} | changes
    path.write_text(json.dumps(config))
    return config


@pytest.mark.parametrize(
    ("kind", "options", "line", "cause"),
    [
        ("llama", {}, f"apply {LAYERS} -e 'set config.num_hidden_layers 3'", "`set config.num_hidden_layers 2`"),
        ("llama", {}, f"apply {LAYERS} -e 'set config.use_cache false'", "`set config.num_hidden_layers 2`"),
        ("llama", {}, "set config.num_hidden_layers 5", "random values for model.layers.4"),
        ("llama", {}, "apply -e 'resize model.embed_tokens 100' -e 'set config.vocab_size 100'", "lm_head.weight is"),
        ("llama", {"tie_word_embeddings": True}, "set config.tie_word_embeddings false", "random values for lm_head"),
        ("llama", {}, "rename model.norm model.ln", "random values for model.norm.weight"),
        ("llama", {}, "set config.num_attention_heads 3", "cannot be built"),
        ("mixtral", {}, "resize model.layers.0.block_sparse_moe.experts.1.w2 9", "experts.down_proj"),
        (
            "t5",
            {},
            "apply -e 'drop encoder.block.0' -e 'renumber encoder.block' -e 'set config.num_layers 1'",
            "relative_att",
        ),
    ],
)
def test_unloadable_edit_raises_and_fails_check(run, kind, options, line, cause):
    build_tiny_model(kind, **options, **{} if kind == "t5" else {"num_hidden_layers": 4}).save_pretrained("a")
    run("check a")
    assert cause in run(f"{line} a -o b/", code=1).stderr and not os.path.exists("b")
    run(f"{line} a -o b/ --keep-config")
    assert re.search("random values|where \\w+ has|cannot be built", run("check b", code=1).stdout)


def test_repeated_advice_produces_loadable_directory(run):
    build_tiny_model("gpt2").save_pretrained("a")
    steps = ["drop transformer.h.1", "resize transformer.wte 100"]
    for _ in range(3):
        error = run(f"apply {' '.join(f'-e {step!r}' for step in steps)} a -o b/", code=1).stderr
        steps += re.findall(r"Add `(.*?)`", error)
    run(f"apply {' '.join(f'-e {step!r}' for step in steps)} a -o b/")
    assert (load_pretrained("b").config.n_layer, load_pretrained("b").config.vocab_size) == (3, 100)


@pytest.mark.parametrize(
    ("kind", "options", "without"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 2}, ()),
        ("gemma3_text", {"sliding_window": 2, "sliding_window_pattern": 3, "head_dim": 16}, ()),
        ("gemma3_text", {"sliding_window": 2, "sliding_window_pattern": 3, "head_dim": 16}, ["layer_types"]),
        ("qwen2_moe", {"mlp_only_layers": [1, 2], "num_experts": 4, "moe_intermediate_size": 8}, ()),
    ],
)
def test_layer_removal_retains_per_layer_settings(run, kind, options, without):
    build_tiny_model(kind, num_hidden_layers=4, **options).save_pretrained("a")
    update_config(without=without, **options if without else {})
    run(f"apply {LAYERS} -e 'set config.num_hidden_layers 2' a -o b/")
    before = load_pretrained("a")
    after = load_pretrained("b")
    for number in (1, 3):
        before.model.layers[number].forward = lambda hidden, **_: hidden
    tokens = torch.arange(12).view(1, -1)
    torch.testing.assert_close(after(tokens, use_cache=False).logits, before(tokens, use_cache=False).logits)


def test_existing_mismatch_does_not_block_edit(run):
    build_tiny_model("llama").save_pretrained("a")
    run("drop lm_head a --in-place --keep-config")
    run("apply -e 'drop model.layers.1' -e 'set config.num_hidden_layers 1' a -o b/")
    assert len(cs.open("b")) == len(cs.open("a")) - 9


def test_unknown_architecture_allows_only_verifiable_edits(run):
    build_tiny_model("qwen3", num_hidden_layers=4, vocab_size=101).save_pretrained("a")
    pathlib.Path("a/mine.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    update_config(model_type="mine", architectures=["Mine"], auto_map=auto_map, layer_types=list("wxyz"))
    wider = "-e 'resize {model.embed_tokens,lm_head} 110'"
    run(f"apply {LAYERS} {wider} -e 'set config.num_hidden_layers 2' -e 'set config.vocab_size 110' a -o b/")
    assert update_config("b")["layer_types"] == ["w", "y"] and not os.path.exists("ran")
    for line in (
        f"apply {LAYERS} -e 'set config.num_hidden_layers 3'",
        f"apply {wider} -e 'set config.use_cache false'",
        "apply -e 'resize lm_head 110' -e 'set config.vocab_size 110'",
        "rename model.norm model.ln",
        "set config.hidden_size 32",
    ):
        assert "--keep-config" in run(f"{line} a -o c/", code=1).stderr
    run("set config.num_hidden_layers 5 a -o c/ --keep-config")
    assert "layer_types has 4 items" in run("check c", code=1).stdout


def test_layer_removal_does_not_require_transformers():
    build_tiny_model("qwen3").save_pretrained("a")
    edit = "cs.open('a').drop('model.layers.1').set('config.num_hidden_layers', 1).save('b/')"
    run_python("-c", f"import sys; sys.modules['transformers'] = None; import ckptsurgeon as cs; {edit}")
    assert len(load_pretrained("b").model.layers) == 1


@pytest.mark.parametrize(("layers", "cause"), [(10**12, "limit of 100,000"), (90_000, "calls into torch")])
def test_oversized_config_is_not_built(layers, cause):
    build_tiny_model("llama").save_pretrained("a")
    update_config(num_hidden_layers=layers)
    with raises_surgery_error(cause):
        cs.open("a").check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_retains_float32_modules_like_from_pretrained(dtype):
    model = build_tiny_model("t5")
    model.save_pretrained("a")
    cs.open("a").cast(dtype).save("b/")
    assert_same_tensors(
        load_pretrained("b", type(model)).state_dict(), type(model).from_pretrained("a", dtype=dtype).state_dict()
    )


def test_unscaled_fp8_cast_of_directory_raises(run):
    build_tiny_model("llama").save_pretrained("a")
    assert "without scales" in run("cast float8_e4m3fn a -o b/", code=1).stderr
    run("cast float8_e4m3fn a -o b.safetensors")


def save_two_tower_model():
    text = build_tiny_model(
        "qwen3", num_hidden_layers=4, use_sliding_window=True, sliding_window=2, max_window_layers=2
    ).config
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("a")
    prefixes = {name.partition(".0.")[0] for name in cs.open("a") if ".0." in name}
    return *sorted(prefixes, key=lambda prefix: "vision" in prefix), text.layer_types


def test_layer_types_update_only_for_edited_tower():
    text, vision, types = save_two_tower_model()
    cs.open("a").rename(f"{vision}.0", f"{vision}.9").renumber(vision).save("b/")
    assert update_config("b")["text_config"]["layer_types"] == types
    edited = cs.open("a").drop([f"{vision}.3", f"{text}.0"]).renumber(text)
    edited.set("config.*.num_hidden_layers", 3).save("c/")
    assert update_config("c")["text_config"]["layer_types"] == types[1:]


@pytest.mark.parametrize("flag", ["", "--keep-config"])
def test_default_layer_types_are_written_after_layer_removal(run, flag):
    build_tiny_model("gemma2", num_hidden_layers=26, head_dim=8).save_pretrained("a")
    types = update_config()["layer_types"]
    update_config(without=["layer_types", "num_hidden_layers"])
    run(f"apply {LAYERS} -e 'set config.num_hidden_layers 24' a -o b/ {flag}")
    assert load_pretrained("b").config.layer_types == types[:1] + types[2:3] + types[4:]


def test_backbone_out_features_update_with_layer_count(run):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained("a")
    run("apply -e 'drop encoder.layer.2' -e 'set config.num_hidden_layers 2' a -o b/")
    assert load_pretrained("b", transformers.AutoModel).config.out_features == ["stage2"]


def test_set_rejects_key_ignored_by_loader(run):
    build_tiny_model("llama").save_pretrained("a")
    for step, cause in [
        ("rope_theta 500000.0", "config.rope_parameters.rope_theta"),
        ("torch_dtype bfloat16", "mean config.dtype"),
        ("dtype bf16", "requires the full name bfloat16"),
    ]:
        assert cause in run(f"set config.{step} a -o b/", code=1).stderr


def test_set_token_id_updates_generation_config(run):
    build_tiny_model("llama").save_pretrained("a")
    run("set config.eos_token_id 7 a --in-place")
    assert load_pretrained("a").generation_config.eos_token_id == 7


def test_head_is_validated_without_declared_class(run):
    build_tiny_model("llama").save_pretrained("a")
    update_config(without=["architectures"])
    steps = "-e 'resize model.embed_tokens 110' -e 'set config.vocab_size 110'"
    assert "lm_head.weight is (96, 64)" in run(f"apply {steps} a -o b/", code=1).stderr


def test_classifier_edit_updates_labels(run):
    config = build_tiny_model("bert", id2label={0: "bad", 1: "fair", 2: "good"}).config
    transformers.BertForSequenceClassification(config).save_pretrained("a")
    for step, labels in [
        ("pick classifier 2,1,0", "good fair bad"),
        ("pick classifier 0,2", "bad good"),
        ("resize classifier 4", "bad fair good LABEL_3"),
    ]:
        run(f"{step} a -o b/ --overwrite")
        assert load_pretrained("b", transformers.AutoModelForSequenceClassification).config.id2label == dict(
            enumerate(labels.split())
        )


def test_embedding_pick_updates_special_token_ids(run):
    build_tiny_model("llama", eos_token_id=[90, 95]).save_pretrained("a")
    steps = "apply -e 'pick {{model.embed_tokens,lm_head}} {}' -e 'set config.vocab_size 90' a -o b/"
    assert "a row that model.embed_tokens.weight no longer has" in run(steps.format("0..89"), code=1).stderr
    assert "updated the config's eos_token_id" in run(steps.format("0..9,16..95")).stdout
    assert load_pretrained("b").config.eos_token_id == load_pretrained("b").generation_config.eos_token_id == [84, 89]


def test_restore_without_config_must_match_existing_config():
    build_tiny_model("llama").save_pretrained("a")
    cs.open(build_tiny_model("llama", vocab_size=50)).snapshot("other", store="store")
    with raises_surgery_error("does not match"):
        cs.open("a").restore("other", store="store").save("b/")


def test_check_passes_if_model_requires_missing_library(monkeypatch):
    build_tiny_model("llama").save_pretrained("a")
    update_config(use_cache=False, rms_norm_eps=0.125)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", lambda _: __import__("not_installed"))
    assert cs.open("a").check().ok


def test_single_file_output_omits_training_files_only_with_weights_only_option(run):
    build_tiny_model("llama").save_pretrained("a")
    torch.save({"last_epoch": 3}, "a/scheduler.pt")
    assert "would lose: scheduler.pt" in run("convert a -o a.safetensors", code=1).stderr
    run("convert a -o a.safetensors --weights-only")
