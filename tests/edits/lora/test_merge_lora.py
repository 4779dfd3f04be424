import contextlib
import os
import pathlib
import shutil

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    load_pretrained,
    raises_surgery_error,
    read_directory_files,
    run_python,
)
from torch import nn

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")


peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"ensure_weight_tying": True}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
ADAPTERS = {
    "alpha": ("llama", {"target_modules": ["q_proj", "down_proj"], "lora_alpha": 24}),
    "rslora": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "llama",
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
        },
    ),
    "fan in": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules to save": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied head saved": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "modules_to_save": ["lm_head"]}),
    "biases": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "bias": "all"}),
    "square and not": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "square alone": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "dora": ("llama", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "dora, fan in": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tokens": (
        "llama",
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [15, 11], "lm_head": [3]}},
    ),
    "tokens, tied": ("tied llama", {"target_modules": ["q_proj"], "trainable_token_indices": [15, 11]}),
    "tokens alone": ("llama", peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[15, 11])),
    "tied embedding saved": ("tied llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "both saved": ("tied llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved, still tied": ("tied llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], **TIED}),
    "tied embedding": ("tied llama", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied llama", {"target_modules": ["lm_head"]}),
    "tied factors": ("tied llama", {"target_modules": ["embed_tokens"], **TIED}),
    "two ties": ("bert", {"target_modules": ["query"], "modules_to_save": ["word_embeddings"]}),
    "experts": ("mixtral", EXPERTS),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "q_proj"]}),
    "experts with inputs first": ("gpt_oss", EXPERTS),
    "renamed head": ("gpt_neox", {"target_modules": ["query_key_value"], "modules_to_save": ["lm_head"]}),
    "llava": ("llava", {"target_modules": ["q_proj", "linear_1", "lm_head"]}),
    "vit": ("vit", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["classifier"]}),
}


def build_base_model(model_type, sizes):
    if model_type not in ("vit", "llava"):
        return build_tiny_model(
            model_type.removeprefix("tied "), **{"tie_word_embeddings": True} if "tied" in model_type else sizes
        )
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    if model_type == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**vision))
    parts = {"vision_config": transformers.CLIPVisionConfig(**vision), "text_config": build_tiny_model("llama").config}
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**parts, image_token_index=5))


def train_and_save_adapter(base, options, name="default"):
    config = options if isinstance(options, peft.PeftConfig) else peft.LoraConfig(r=4, **options)
    model = peft.get_peft_model(base, config, adapter_name=name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    model.save_pretrained("adapter")
    return model


def save_base_and_adapter(model_type, options, name="default", sizes=None):
    base = build_base_model(model_type, sizes or {})
    base.save_pretrained("base")
    return train_and_save_adapter(base, options, name)


def compute_outputs(model):
    inputs = {} if model.config.model_type == "vit" else {"input_ids": torch.arange(10, 22).view(2, 6)}
    if model.config.model_type in ("vit", "llava"):
        inputs["pixel_values"] = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
    if model.config.model_type == "llava":
        inputs["input_ids"][:, :4] = 5
    return model.eval()(**inputs)[0]


@pytest.mark.parametrize("case", ADAPTERS)
def test_merge_lora_matches_peft(run, case):
    expected = save_base_and_adapter(*ADAPTERS[case]).merge_and_unload()
    run("merge-lora adapter base -o merged/")
    merged = load_pretrained("merged", type(expected))
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    torch.testing.assert_close(compute_outputs(merged), compute_outputs(expected))
    assert cs.open("merged").check().ok


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.conv = nn.Conv2d(4, 8, 3)
        self.point = nn.Conv1d(8, 8, 1)
        self.fc = nn.Linear(8, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["attention"]},
        {"target_modules": ["conv", "point", "fc"], "use_dora": True},
        {"target_modules": ["conv", "fc"], "lora_bias": True},
    ],
)
def test_merge_lora_matches_peft_for_torch_layers(options):
    base = Layers()
    cs.open(base).save("base.pth")
    expected = train_and_save_adapter(base, options).merge_and_unload()
    torch.testing.assert_close(dict(cs.open("base.pth").merge_lora("adapter")), dict(expected.state_dict()))


def test_merge_lora_orients_square_experts():
    for model_type in ("mixtral", "gpt_oss"):
        expected = save_base_and_adapter(model_type, EXPERTS, sizes={"intermediate_size": 64}).merge_and_unload()
        cs.open("base").merge_lora("adapter").save(f"{model_type}/")
        torch.testing.assert_close(load_pretrained(model_type).state_dict(), expected.state_dict())


def test_merge_lora_matches_peft_for_multi_chunk_tensors():
    sizes = {"hidden_size": 512, "intermediate_size": 640, "num_hidden_layers": 1, "vocab_size": 1100}
    for options in (EXPERTS, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}):
        expected = save_base_and_adapter("mixtral", options, sizes=sizes).merge_and_unload()
        cs.open("base").merge_lora("adapter").save("merged/", overwrite=True)
        torch.testing.assert_close(load_pretrained("merged").state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [11, 99]}]
)
def test_merge_lora_applies_resized_vocabulary(run, options):
    base = build_tiny_model("llama", tie_word_embeddings=True)
    base.save_pretrained("base")
    base = load_pretrained("base")
    base.resize_token_embeddings(100)
    expected = train_and_save_adapter(base, {"target_modules": ["q_proj"], **options}).merge_and_unload()
    run("merge-lora adapter base -o merged/")
    torch.testing.assert_close(compute_outputs(load_pretrained("merged")), compute_outputs(expected))


def test_plain_merge_lora_does_not_import_torch():
    save_base_and_adapter(*ADAPTERS["alpha"])
    code = (
        "import sys, ckptsurgeon as cs; cs.open('base').merge_lora('adapter').save('b/'); print('torch' in sys.modules)"
    )
    assert run_python("-c", code) == "False\n"


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("merge-lora both both -o out/", "out"),
        ("merge-lora adapter both -o out/", "out"),
        ("merge-lora both both --in-place", "both"),
        ("merge-lora adapter base -o adapter/ --overwrite", "adapter"),
    ],
)
def test_merge_lora_applies_adapter_in_base_directory_once(run, command, result):
    expected = compute_outputs(save_base_and_adapter(*ADAPTERS["alpha"]))
    adapter = read_directory_files("adapter")["adapter_model.safetensors"]
    shutil.copytree("adapter", shutil.copytree("base", "both"), dirs_exist_ok=True)
    run(command)
    torch.testing.assert_close(
        compute_outputs(transformers.AutoModelForCausalLM.from_pretrained(result)), expected, atol=1e-4, rtol=0
    )
    assert result == "out" or read_directory_files(result)["merged-adapter/adapter_model.safetensors"] == adapter


@pytest.mark.parametrize("output", ["-o out/", "--in-place"])
def test_merge_lora_copies_adapter_tokenizer(run, output):
    save_base_and_adapter(*ADAPTERS["alpha"])
    transformers.BertTokenizer({"[UNK]": 0, "old": 1}, chat_template="old").save_pretrained("base")
    transformers.BertTokenizer({"[UNK]": 0, "new": 1}, chat_template="new").save_pretrained(
        "adapter", save_jinja_files=False
    )
    pathlib.Path("base/kenlm.model").write_text("x")
    assert "would override the adapter's files: chat_template.jinja" in run(f"merge-lora adapter base {output}").stdout
    assert os.path.exists("base/kenlm.model" if "place" in output else "out/kenlm.model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base" if "place" in output else "out")
    assert "new" in tokenizer.vocab and tokenizer.chat_template == "new"


def test_merge_lora_rejects_pissa_adapter():
    save_base_and_adapter("llama", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"})
    with raises_surgery_error("pissa.*modified the base weights"):
        cs.open("base").merge_lora("adapter")


def compute_delta_weights(directory):
    model = peft.PeftModel.from_pretrained(load_pretrained("base"), directory)
    return torch.stack([module.get_delta_weight("default") for module in model.modules() if hasattr(module, "lora_A")])


def merge_with_peft(directory):
    return peft.PeftModel.from_pretrained(load_pretrained("base"), directory).merge_and_unload().state_dict()


def test_adapter_blend_equals_weighted_sum_of_products(run):
    for name, options in {
        "a": {"lora_alpha": 4},
        "b": {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        "c": {"alpha_pattern": {"q_proj": 3}},
    }.items():
        save_base_and_adapter("llama", {"target_modules": ["q_proj", "v_proj"], **options})
        os.rename("adapter", name)
    a, b, c = map(compute_delta_weights, "abc")
    run("average a b c --weights 1,1,2 -o mean/")
    run("merge a --base c --weight -0.5 b -o moved/")
    torch.testing.assert_close(
        [compute_delta_weights("mean"), compute_delta_weights("moved")], [(a + b + 2 * c) / 4, b - (a - c) / 2]
    )
    with raises_surgery_error("blend of factors.*merge-lora"):
        cs.open("a/adapter_model.safetensors").merge("b")


def test_chained_average_of_adapters_with_different_targets_is_exact():
    build_tiny_model("llama").save_pretrained("base")
    for name, options in {
        "a": {"target_modules": ["q_proj"], "modules_to_save": ["norm"], "use_rslora": True},
        "b": {"target_modules": ["v_proj"], "modules_to_save": ["norm"], "rank_pattern": {"v_proj": 3}},
        "c": {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "modules_to_save": ["norm"], "lora_alpha": 1},
    }.items():
        train_and_save_adapter(load_pretrained("base"), options)
        cs.open("adapter").keep(["*lora*", "*.norm"]).save(f"{name}/")
    a, b, c = map(merge_with_peft, "abc")
    expected = {name: (a[name] + b[name] + 2 * c[name]) / 4 for name in a}
    mean = cs.open("a").average("b").average("c")
    mean.save("mean/")
    torch.testing.assert_close(merge_with_peft("mean"), expected)
    torch.testing.assert_close(dict(cs.open("base").merge_lora(mean)), expected)
    with raises_surgery_error("would discard them: .*v_proj"):
        cs.open("a").average("b", exclude="*.layers.0")


def test_adapter_edits_propagate_to_adapter_config(run):
    save_base_and_adapter("llama", {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 3}})
    before = compute_delta_weights("adapter")
    run("apply -e 'resize *.q_proj.lora_A 6' -e 'resize *.q_proj.lora_B 6 --dim 1 --fill 0' adapter -o wider/")
    run("set config.lora_alpha 16 adapter -o stronger/")
    run("drop '*.layers.0' adapter -o fewer/")
    assert "same scaling first" in run("copy stronger adapter -o out/", code=1).stderr
    torch.testing.assert_close(compute_delta_weights("wider"), before)
    torch.testing.assert_close(compute_delta_weights("stronger"), before * torch.tensor([2, 1, 2, 1]).view(4, 1, 1))
    torch.testing.assert_close(compute_delta_weights("fewer"), before[2:])
    for command, cause in [
        ("resize '*.lora_A' 6", "ranks differ"),
        ("set config.r 6", "rank 6"),
        ("drop '*.0.*.lora_B'", "other factor"),
    ]:
        assert cause in run(f"{command} adapter -o out/", code=1).stderr


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "DoRA"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "IA3"),
    ],
)
def test_load_accepts_dora_and_ia3_and_merge_lora_rejects_ia3(config, name):
    peft.get_peft_model(build_tiny_model("llama"), config).save_pretrained("adapter")
    with raises_surgery_error(name) if name == "IA3" else contextlib.nullcontext():
        cs.open(build_tiny_model("llama")).merge_lora("adapter")
    model = peft.get_peft_model(build_tiny_model("llama"), config)
    cs.load(model, "adapter", only=["*lora_*"] if name == "DoRA" else "*ia3_l")
    assert_same_tensors(peft.get_peft_model_state_dict(model), cs.open("adapter"))


@pytest.mark.parametrize("name", ["default", "mine"])
def test_load_fills_peft_model_from_base_and_adapter(device, name):
    options = ADAPTERS["modules to save"][1]
    trained_model = save_base_and_adapter("llama", options, name)
    model = peft.get_peft_model(build_tiny_model("llama"), peft.LoraConfig(r=4, **options), adapter_name=name)
    with raises_surgery_error("no value for 4 tensors.*lora_A.*exclude=", model):
        cs.load(model, "base")
    cs.load(model, "base", exclude="*.lora_*")
    cs.load(model, "adapter" if name == "default" else f"adapter/{name}", on_missing="skip")
    assert_same_tensors(model.state_dict(), trained_model.state_dict())


def test_load_of_unmerged_lora_into_plain_model_warns():
    with pytest.warns(cs.SurgeryWarning, match="LoRA matrices are unused"):
        cs.load(build_tiny_model("llama"), save_base_and_adapter(*ADAPTERS["alpha"]))


def test_merge_lora_adds_head_missing_from_base():
    build_tiny_model("gpt2").transformer.save_pretrained("base")
    expected = train_and_save_adapter(
        load_pretrained("base"), {"target_modules": ["c_attn", "lm_head"]}
    ).merge_and_unload()
    cs.open("base").merge_lora("adapter").save("tied/")
    torch.testing.assert_close(compute_outputs(load_pretrained("tied")), compute_outputs(expected))

    model_class = transformers.AutoModelForSequenceClassification
    model = model_class.from_pretrained("base", num_labels=3, pad_token_id=0)
    expected = train_and_save_adapter(model, {"target_modules": ["c_attn"], "task_type": "SEQ_CLS"}).merge_and_unload()
    cs.open("base").merge_lora("adapter").set("config.pad_token_id", 0).save("labels/")
    torch.testing.assert_close(compute_outputs(load_pretrained("labels", model_class)), compute_outputs(expected))


def test_merge_lora_rejects_possibly_tied_embedding_without_config():
    save_base_and_adapter(*ADAPTERS["tied embedding saved"])
    with raises_surgery_error("may also be the head.*directory"):
        cs.open("base/model.safetensors").merge_lora("adapter")


def test_average_rejects_adapters_with_different_extra_tensors():
    extras = {"a": {}, "b": {"modules_to_save": ["lm_head"]}} | {n: {"trainable_token_indices": [int(n)]} for n in "12"}
    for name, options in extras.items():
        save_base_and_adapter("llama", {"target_modules": ["q_proj"], **options})
        os.rename("adapter", name)
    with raises_surgery_error("would discard them: .*lm_head"):
        cs.open("a").average("b")
    with raises_surgery_error("different tokens"):
        cs.open("1").average("2")


def test_dropping_adapter_tensors_updates_config(run):
    extras = {"modules_to_save": ["lm_head"], "trainable_token_indices": [3], "use_dora": True}
    save_base_and_adapter("llama", {"target_modules": ["q_proj"], **extras})
    before = compute_delta_weights("adapter")
    run("keep '*lora*' adapter -o factors/")
    torch.testing.assert_close(compute_delta_weights("factors"), before)
    assert "magnitudes" in run("drop '*.lora_magnitude_vector' adapter -o out/", code=1).stderr


@pytest.mark.parametrize("setting", [{"modules_to_save": 1}, {"target_parameters": [1]}, {"lora_alpha": float("nan")}])
def test_merge_lora_error_names_malformed_config_key(setting):
    save_base_and_adapter(*ADAPTERS["alpha"])
    [(key, value)] = setting.items()
    with raises_surgery_error(key):
        cs.open("base").merge_lora(cs.open("adapter").set(f"config.{key}", value, new=True))
