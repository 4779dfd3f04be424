"""`extract-lora`, judged by loading the adapter in peft and comparing the model with the fine-tune."""

import copy
import json
import pathlib

import pytest
import torch
from helpers import (
    build_tied_model,
    build_tiny_model,
    build_tiny_pipeline,
    load_pretrained,
    measure_peak_memory,
    raises_surgery_error,
    read_directory_files,
)
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "error:Found missing adapter keys"
)

FULL_RANK = 1000
TOKENS = torch.arange(10, 22).view(2, 6)
IMAGES = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4))


def build_convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ConvNextForImageClassification(config)


def build_whisper():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(**sizes, **heads, **ids, vocab_size=96, num_mel_bins=4, max_source_positions=6)
    return transformers.WhisperForConditionalGeneration(config)


MODELS = {
    "llama": lambda: build_tiny_model("llama"),
    "tied llama": lambda: build_tiny_model("llama", tie_word_embeddings=True),
    "Conv1D": lambda: build_tiny_model("gpt2"),
    "tied bias": lambda: build_tiny_model("bert"),
    "four tied names": lambda: build_tiny_model("t5"),
    "renamed head": lambda: build_tiny_model("gpt_neox"),
    "fused experts": lambda: build_tiny_model("mixtral"),
    "transposed experts": lambda: build_tiny_model("gpt_oss"),
    "subclass of Linear": lambda: build_tiny_model("falcon"),
    "subclass of Embedding": lambda: build_tiny_model("opt", ffn_dim=48, word_embed_proj_dim=64),
    "scaled embedding": lambda: build_tiny_model("gemma", head_dim=8, tie_word_embeddings=False),
    "weights that a parent reads": lambda: build_tiny_model("mamba"),
    "settings that a parent reads": build_whisper,
    "renamed layers": build_vit,
    "grouped convolutions": build_convnext,
}


def perturb_model(model, select=lambda name: True):
    """Return a copy of `model` with noise in each floating-point tensor whose name `select` accepts."""
    tuned = copy.deepcopy(model)
    for name, tensor in tuned.state_dict().items():
        if tensor.is_floating_point() and select(name):
            tensor += 0.02 * torch.randn_like(tensor)
    return tuned


def save_models(base, tuned=None):
    tuned = tuned or perturb_model(base)
    base.save_pretrained("base")
    tuned.save_pretrained("tuned")
    return tuned


def compute_logits(model):
    inputs = {"input_ids": TOKENS, "pixel_values": IMAGES, "input_features": IMAGES.view(2, 4, -1)[..., :12]}
    arguments = {model.main_input_name: inputs[model.main_input_name]}
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = TOKENS
    return model.eval()(**arguments).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_adapter_reproduces(tuned, base, compute_outputs=compute_logits):
    """Assert that `base` with the adapter equals `tuned`, both before and after peft merges it."""
    model = peft.PeftModel.from_pretrained(base, "adapter")
    assert_close(compute_outputs(model.eval()), compute_outputs(tuned.eval()))
    assert_close(model.merge_and_unload().state_dict(), tuned.state_dict())


def read_config(directory="adapter"):
    return json.loads(pathlib.Path(directory, "adapter_config.json").read_text())


@pytest.mark.parametrize("case", MODELS)
def test_extract_lora_at_full_rank_reproduces_fine_tune(run, case):
    tuned = save_models(MODELS[case]())
    run(f"extract-lora --base base --rank {FULL_RANK} tuned -o adapter/")
    assert_adapter_reproduces(tuned, load_pretrained("base", type(tuned)))
    run("merge-lora adapter base -o merged/")
    assert_close(compute_logits(load_pretrained("merged", type(tuned))), compute_logits(tuned))
    assert_close(compute_logits(type(tuned).from_pretrained("adapter")), compute_logits(tuned))


@pytest.mark.parametrize("case", ["llama", "Conv1D", "fused experts", "transposed experts", "renamed layers"])
def test_extract_lora_recovers_merged_adapter_at_its_rank(case):
    base = MODELS[case]()
    targets = {
        "llama": {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"]},
        "Conv1D": {"target_modules": ["c_attn", "c_proj"]},
        "renamed layers": {"target_modules": ["projection", "fc1"]},
    }.get(case, {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]})
    config = peft.LoraConfig(r=3, lora_alpha=1, init_lora_weights=False, **targets)
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    factors = peft.get_peft_model_state_dict(trained, save_embedding_layers=False)
    tuned = save_models(base, trained.merge_and_unload())
    adapter = cs.open("tuned").extract_lora(base="base", rank=3)
    report = adapter.save("adapter/")
    assert {name: adapter[name].shape for name in adapter} == {name: data.shape for name, data in factors.items()}
    assert list(report.retained.values()) == pytest.approx([1] * (len(factors) // 2), abs=1e-4)
    assert_adapter_reproduces(tuned, base)


def test_extract_lora_reports_share_that_peft_reproduces(run):
    base = build_tiny_model("llama")
    tuned = save_models(base)
    retained = json.loads(run("extract-lora --base base --rank 4 tuned -o adapter/ --json").stdout)["retained"]
    merged = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload()
    assert len(retained) == 16
    for layer, share in retained.items():
        base_weight, tuned_weight, weight = (model.get_submodule(layer).weight for model in (base, tuned, merged))
        error = (tuned_weight - weight).square().sum() / (tuned_weight - base_weight).square().sum()
        assert share == pytest.approx(1 - error.item(), abs=1e-4)
    lowest_layer = min(retained, key=retained.get)
    text = run("extract-lora --base base --rank 4 tuned -o other/ --dry-run").stdout
    assert f"{retained[lowest_layer]:.1%}  {lowest_layer}" in text


def test_extract_lora_output_is_independent_of_core_count(run, monkeypatch):
    base = {"large.weight": torch.randn(2100, 2050), "small.weight": torch.randn(200, 300)}
    save_file(base, "base.safetensors")
    save_file({name: weight + torch.randn_like(weight) for name, weight in base.items()}, "tuned.safetensors")
    for core_count in (1, 5):
        monkeypatch.setattr("os.process_cpu_count", lambda core_count=core_count: core_count)
        run(f"apply -e 'extract-lora --base base.safetensors --rank 4' tuned.safetensors -o {core_count}/")
    assert read_directory_files("1") == read_directory_files("5")


def test_extract_lora_memory_is_bounded_by_one_layer():
    weight = torch.randn(2100, 2050).bfloat16()  # 17 MB in float32
    peaks = []
    for layer_count in (1, 8):
        for name, factor in {"base": 1, "tuned": 2}.items():
            save_file({f"h.{index}.weight": weight * factor for index in range(layer_count)}, f"{name}.safetensors")
        call = f"cs.open('tuned.safetensors').extract_lora(base='base.safetensors', rank=8).save('{layer_count}/')"
        lines, peak = measure_peak_memory(f"import sys, ckptsurgeon as cs; {call}; print('torch' in sys.modules)")
        assert lines == ["False"]
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 50_000


def test_tied_embedding_remains_tied_and_base_is_unmodified():
    base = MODELS["tied llama"]()
    save_models(base)
    expected = compute_logits(base)
    cs.open("tuned").extract_lora(base="base", rank=2).save("adapter/")
    model = peft.PeftModel.from_pretrained(base, "adapter")
    with model.disable_adapter():
        assert_close(compute_logits(model), expected)
    merged = model.merge_and_unload()
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


@pytest.mark.parametrize("is_base_tied", [False, True])
def test_extract_lora_supports_different_ties(is_base_tied):
    base, tuned = (build_tiny_model("llama", tie_word_embeddings=tie) for tie in (is_base_tied, not is_base_tied))
    save_models(base, tuned)
    cs.open("tuned").extract_lora(base="base", rank=FULL_RANK).save("adapter/")
    assert_adapter_reproduces(tuned, base)


@pytest.mark.parametrize("case", ["llama", "tied llama", "tied bias"])
def test_extract_lora_stores_grown_vocabulary_and_tokenizer(case):
    base = MODELS[case]()
    tuned = perturb_model(base)
    tuned.resize_token_embeddings(100, mean_resizing=False)
    save_models(base, tuned)
    transformers.BertTokenizer({f"token{index}": index for index in range(95)}).save_pretrained("tuned")
    report = cs.open("tuned").extract_lora(base="base", rank=FULL_RANK).save("adapter/")
    assert "(96, 64) -> (100, 64)" in str(report) and "resize_token_embeddings" in str(report)
    auto_class = peft.AutoPeftModelForCausalLM if "llama" in case else peft.AutoPeftModel
    assert_close(compute_logits(auto_class.from_pretrained("adapter")), compute_logits(tuned))
    cs.open("base").merge_lora("adapter").save("merged/")
    assert_close(compute_logits(load_pretrained("merged", type(tuned))), compute_logits(tuned))


def test_extract_lora_names_class_of_old_tokenizer():
    save_models(build_tiny_model("bert"))
    pathlib.Path("tuned/vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\nword\n")
    pathlib.Path("tuned/tokenizer_config.json").write_text('{"do_lower_case": true}')
    cs.open("tuned").extract_lora(base="base", rank=2).save("adapter/")
    assert transformers.AutoTokenizer.from_pretrained("adapter")("Word")["input_ids"] == [1, 3, 2]


def test_extract_lora_stores_new_head():
    build_tiny_model("bert").bert.save_pretrained("base")
    model_class = transformers.BertForSequenceClassification
    tuned = perturb_model(model_class.from_pretrained("base", num_labels=3))
    tuned.save_pretrained("tuned")
    cs.open("tuned").extract_lora(base="base", rank=FULL_RANK).save("adapter/")
    assert {"classifier", "bert.pooler.dense"} <= set(read_config()["modules_to_save"])
    assert_adapter_reproduces(tuned, model_class.from_pretrained("base", num_labels=3))


def test_extract_lora_reports_changed_token_ids():
    save_models(build_tiny_model("llama"), build_tiny_model("llama", eos_token_id=[2, 7]))
    report = cs.open("tuned").extract_lora(base="base", rank=2).save("adapter/")
    assert any(note.endswith("set them in the base: eos_token_id = [2, 7]") for note in report.notes)


def test_extract_lora_omits_unchanged_and_excluded_tensors(run):
    base = MODELS["tied llama"]()
    save_models(base, perturb_model(base, lambda name: "q_proj" in name or "embed" in name).bfloat16())
    output = run("extract-lora --base base --rank 2 --exclude '*.embed_tokens' tuned -o adapter/").stdout
    assert "lm_head.weight  (changed, but not selected)" in output
    assert read_config()["target_modules"] == [f"model.layers.{index}.self_attn.q_proj" for index in range(2)]
    assert len(load_file("adapter/adapter_model.safetensors")) == 4


class Network(nn.Module):
    """Layers that a state_dict does not tell apart, and names that are suffixes of other names."""

    def __init__(self, groups):
        super().__init__()
        self.table = nn.Embedding(22, 8)
        self.offsets = nn.ParameterList([torch.zeros(8)])
        self.conv = nn.Conv1d(8, 8, 3, padding=1, groups=groups)
        self.norm = nn.BatchNorm1d(8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.square = transformers.Conv1D(8, 8)
        self.fc = nn.Linear(8, 3)
        self.inner = nn.ModuleDict({"norm": nn.LayerNorm(8), "fc": nn.Linear(8, 8), "square": nn.ReLU()})

    def forward(self, tokens):
        x = self.norm(self.conv((self.table(tokens) + self.offsets[0]).mT)).mT
        x = self.inner.fc(self.inner.norm(self.attention(x, x, x)[0]))
        return self.fc(self.inner.square(self.square(x)))


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("build", [lambda: Network(1), lambda: Network(8), lambda: build_tied_model(22)])
def test_extract_lora_supports_models_without_config(build, has_model):
    base = build()
    tuned = perturb_model(base)
    torch.save(base.state_dict(), "base.pth")
    torch.save(tuned.state_dict(), "tuned.pth")
    cs.open("tuned.pth").extract_lora(base=base if has_model else "base.pth", rank=FULL_RANK).save("adapter/")
    assert read_config()["target_modules"] or not has_model
    assert_close(dict(cs.open("base.pth").merge_lora("adapter")), dict(tuned.state_dict()))
    assert_adapter_reproduces(tuned, base, lambda model: model(TOKENS))


@pytest.mark.parametrize("stores_head", [False, True])
def test_extract_lora_preserves_tie_that_file_does_not_record(stores_head):
    base = MODELS["tied llama"]()
    tuned = perturb_model(base)
    for label, model in {"base": base, "tuned": tuned}.items():
        tensors = {name: data.clone() for name, data in model.state_dict().items() if stores_head or "head" not in name}
        save_file(tensors, f"{label}.safetensors")
    cs.open("tuned.safetensors").extract_lora(base="base.safetensors", rank=FULL_RANK).save("adapter/")
    assert_adapter_reproduces(tuned, base)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_extract_lora_accepts_wrapped_models(wrap):
    base = Network(1)
    tuned = perturb_model(base)
    cs.open(wrap(tuned)).extract_lora(base=wrap(base), rank=FULL_RANK).save("adapter/")
    assert_adapter_reproduces(tuned, base, lambda model: model(TOKENS))


def test_extract_lora_stores_subclass_of_convolution_in_full():
    class PointwiseConvolution(nn.Conv2d):
        def __init__(self, channel_count):
            super().__init__(channel_count, channel_count, 1)

    base = nn.Sequential(nn.Conv2d(3, 4, 3, padding=2, dilation=2, padding_mode="reflect"), PointwiseConvolution(4))
    tuned = perturb_model(base)
    cs.open(tuned).extract_lora(base=base, rank=FULL_RANK).save("adapter/")
    assert_adapter_reproduces(tuned, base, lambda model: model(IMAGES))


def test_extract_lora_supports_diffusers_model():
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("base")
    tuned = perturb_model(pipeline.unet)
    tuned.save_pretrained("tuned")
    with raises_surgery_error("several models.*such as"):
        cs.open("tuned").extract_lora(base="base", rank=2)
    cs.open("tuned").extract_lora(base="base/unet", rank=FULL_RANK).save("adapter/")
    inputs = torch.randn(1, 4, 8, 8), 1, torch.randn(1, 2, 16)
    assert_adapter_reproduces(tuned, pipeline.unet, lambda model: model(*inputs).sample)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, "has .*layers.2.*lacks"),
        ({"num_hidden_layers": 1}, "cannot add or remove layers"),
        ({"intermediate_size": 80}, r"down_proj.weight has shape \(64, 80\)"),
        ({"attention_bias": True}, "proj.*bias.*lacks"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "different models: .*rope_theta"),
    ],
)
def test_extract_lora_rejects_different_architecture(settings, message):
    save_models(build_tiny_model("llama"), build_tiny_model("llama", **settings))
    with raises_surgery_error(message):
        cs.open("tuned").extract_lora(base="base", rank=2).save("adapter/")
    assert not pathlib.Path("adapter").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rank 0 tuned -o adapter/", "rank must be a positive integer, not 0"),
        ("--rank 2 base -o adapter/", "have the same weights"),
        ("--rank 2 --only '*norm' tuned -o adapter/", "no selected layer"),
        ("--rank 2 --exclude '*.experts.0' tuned -o adapter/", "fuses with selected tensors"),
        ("--rank 2 tuned --in-place", "is an input of extract-lora"),
        ("--rank 2 tuned -o base/ --overwrite", "is an input of extract-lora"),
        ("--rank 2 tuned -o adapter.safetensors", "requires a directory"),
    ],
)
def test_extract_lora_error_leaves_files_unchanged(run, arguments, message):
    save_models(build_tiny_model("mixtral"))
    files = read_directory_files()
    assert message in run(f"extract-lora --base base {arguments}", code=1).stderr
    assert read_directory_files() == files


def test_extract_lora_rejects_incomplete_experts():
    save_models(build_tiny_model("mixtral"))
    cs.open("tuned").drop("*.0.*.experts.0.w1").save("incomplete/", keep_config=True)
    with raises_surgery_error("experts.0.w1.weight is missing|conversion fails"):
        cs.open("incomplete").extract_lora(base="base", rank=2)


def test_extract_lora_rejects_non_finite_difference():
    base = {"fc.weight": torch.ones(4, 4)}
    with raises_surgery_error("update of fc.weight cannot be approximated.*nan"):
        cs.open({"fc.weight": torch.full((4, 4), torch.nan)}).extract_lora(base=base, rank=2).save("adapter/")
    assert not pathlib.Path("adapter").exists()


def test_extract_lora_of_training_checkpoint_requires_extract_step():
    base = nn.Sequential(nn.Linear(4, 4))
    tuned = perturb_model(base)
    for name, model in {"base": base, "tuned": tuned}.items():
        torch.save({"model": nn.DataParallel(model).state_dict(), "epoch": 3}, f"{name}.pth")
    with raises_surgery_error(r'\.extract\("model"\)'):
        cs.open("tuned.pth").extract_lora(base="base.pth", rank=4)
    cs.open("tuned.pth").extract("model").extract_lora(base="base.pth", rank=4).save("adapter/")
    assert_adapter_reproduces(tuned, base, lambda model: model(torch.ones(4)))
