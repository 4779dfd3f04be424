"""LoRAs of diffusion models, with diffusers' `load_lora_weights` and `fuse_lora` as the oracle."""

import copy
import os

import pytest
import torch
from helpers import build_tiny_pipeline, raises_surgery_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

BLOCK = "down_blocks.1.attentions.0"
MODULES = {  # in diffusers -> in the original UNet
    f"{BLOCK}.transformer_blocks.0.attn1.to_q": "input_blocks.4.1.transformer_blocks.0.attn1.to_q",
    f"{BLOCK}.transformer_blocks.0.attn2.to_out.0": "input_blocks.4.1.transformer_blocks.0.attn2.to_out.0",
    f"{BLOCK}.transformer_blocks.0.ff.net.2": "input_blocks.4.1.transformer_blocks.0.ff.net.2",
    f"{BLOCK}.proj_in": "input_blocks.4.1.proj_in",
    "down_blocks.0.resnets.1.conv1": "input_blocks.2.0.in_layers.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.3.0.op",
    "mid_block.attentions.0.proj_out": "middle_block.1.proj_out",
    "mid_block.resnets.1.conv2": "middle_block.2.out_layers.3",
    "mid_block.resnets.0.time_emb_proj": "middle_block.0.emb_layers.1",
    "up_blocks.0.attentions.2.proj_in": "output_blocks.2.1.proj_in",
    "up_blocks.0.upsamplers.0.conv": "output_blocks.2.2.conv",
    "up_blocks.1.resnets.0.conv_shortcut": "output_blocks.3.0.skip_connection",
}
TEXT = ["encoder.layers.0.self_attn.q_proj", "encoder.layers.0.self_attn.out_proj", "encoder.layers.1.mlp.fc1"]


@pytest.fixture
def pipeline():
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("base")
    return pipeline


def build_factors(model, module, rank=2):
    outputs, *inputs = model.get_submodule(module).weight.shape
    return torch.randn(rank, *inputs), torch.randn(outputs, rank, *[1] * len(inputs[1:]))


def assert_merge_matches_diffusers(pipeline, run, file="lora.safetensors"):
    run(f"merge-lora {file} base -o merged/ --scale 0.5")
    assert cs.diff("base", "merged")
    pipeline.load_lora_weights(".", weight_name=file, unet_config=pipeline.unet.config)
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()
    merged = type(pipeline).from_pretrained("merged", tokenizer=None)
    for part in ("unet", "text_encoder", "vae"):
        torch.testing.assert_close(getattr(merged, part).state_dict(), getattr(pipeline, part).state_dict())


def save_kohya_lora(pipeline, use_original_names, with_text=True):
    names = {f"lora_unet_{old if use_original_names else new}": (pipeline.unet, new) for new, old in MODULES.items()}
    names |= {f"lora_te_text_model_{name}": (pipeline.text_encoder, name) for name in TEXT if with_text}
    tensors = {}
    for name, target in names.items():
        parts = zip(
            ("lora_down.weight", "lora_up.weight", "alpha"), (*build_factors(*target), torch.tensor(3.0)), strict=True
        )
        tensors |= {f"{name.replace('.', '_')}.{leaf}": tensor for leaf, tensor in parts}
    save_file(tensors, "lora.safetensors")


@pytest.mark.parametrize("use_original_names", [False, True])
def test_merge_lora_matches_diffusers_for_kohya_file(pipeline, run, use_original_names):
    save_kohya_lora(pipeline, use_original_names)
    assert_merge_matches_diffusers(pipeline, run)


@pytest.mark.parametrize("leaves", [("lora_A", "lora_B"), ("lora.down", "lora.up")])
def test_merge_lora_matches_diffusers_without_metadata(pipeline, run, leaves):
    modules = list(MODULES)[:2]
    tensors = {
        f"unet.{module}.{leaf}.weight": tensor
        for rank, module in enumerate(modules, 2)
        for leaf, tensor in zip(leaves, build_factors(pipeline.unet, module, rank), strict=True)
    }
    save_file(tensors, "lora.safetensors")
    assert_merge_matches_diffusers(pipeline, run)


@pytest.mark.parametrize("use_dora", [False, True])
def test_merge_lora_matches_diffusers_for_save_lora_weights_output(pipeline, run, use_dora):
    tuned = build_tiny_pipeline()
    saved = {}
    parts = [("unet", ["to_q", "conv1"], 7), ("text_encoder", ["v_proj"], 1)]
    for part, targets, alpha in parts[: 1 if use_dora else 2]:  # diffusers does not load a text encoder's magnitudes
        config = peft.LoraConfig(
            r=2, lora_alpha=alpha, target_modules=targets, init_lora_weights=False, use_dora=use_dora
        )
        getattr(tuned, part).add_adapter(config)
        saved[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(getattr(tuned, part))
        saved[f"{part}_lora_adapter_metadata"] = config.to_dict()
    type(tuned).save_lora_weights(".", **saved)
    assert_merge_matches_diffusers(pipeline, run, "pytorch_lora_weights.safetensors")


def test_merge_lora_accepts_single_pipeline_component(pipeline):
    save_kohya_lora(pipeline, True)
    with raises_surgery_error("lacks lora_te.*full pipeline"):
        cs.open("base/unet").merge_lora("lora.safetensors")
    save_kohya_lora(pipeline, True, with_text=False)
    from_pipeline = cs.open("base").merge_lora("lora.safetensors").extract("unet")
    assert not cs.diff(cs.open("base/unet").merge_lora("lora.safetensors"), from_pipeline)


def test_merge_lora_rejects_peft_file_without_config():
    lora = {
        "base_model.model.fc.lora_A.weight": torch.ones(1, 2),
        "base_model.model.fc.lora_B.weight": torch.ones(2, 1),
    }
    with raises_surgery_error("without an adapter_config.json"):
        cs.open({"fc.weight": torch.ones(2, 2)}).merge_lora(lora)


def test_rank_resize_preserves_kohya_scaling(pipeline):
    save_kohya_lora(pipeline, False)
    wider = cs.open("lora.safetensors").resize("*.lora_down", 4).resize("*.lora_up", 4, dim=1, fill=0)
    wider.save("wider.safetensors")
    torch.testing.assert_close(*(dict(cs.open("base").merge_lora(f"{name}.safetensors")) for name in ("wider", "lora")))
    cs.open("lora.safetensors").set("metadata.lora_adapter_metadata", '{"unet.r": 2}').save("noted.safetensors")
    with raises_surgery_error("stores the old rank"):
        cs.open("noted.safetensors").resize("*.lora_down", 4).resize("*.lora_up", 4, dim=1).save("out.safetensors")


def save_original_unet(pipeline):
    """Save the weights of `MODULES` as a single-file Stable Diffusion checkpoint. Return their names by module."""
    names = {new: f"model.diffusion_model.{old}.weight" for new, old in MODULES.items()}
    save_file({name: pipeline.unet.get_submodule(module).weight for module, name in names.items()}, "sd.safetensors")
    return names


@pytest.mark.parametrize("use_original_names", [False, True])
def test_merge_lora_matches_diffusers_for_single_file_base(pipeline, use_original_names):
    names = save_original_unet(pipeline)
    save_kohya_lora(pipeline, use_original_names, with_text=False)
    merged = cs.open("sd.safetensors").merge_lora("lora.safetensors")
    pipeline.load_lora_weights(".", weight_name="lora.safetensors", unet_config=pipeline.unet.config)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    for module, name in names.items():
        torch.testing.assert_close(merged[name], pipeline.unet.get_submodule(module).weight)


def build_kohya_layer(module, rank, alpha=1.0):
    parts = {"lora_down.weight": torch.randn(rank, 8), "lora_up.weight": torch.randn(8, rank)}
    return {f"{module}.{leaf}": tensor for leaf, tensor in (parts | {"alpha": torch.tensor(alpha)}).items()}


def compute_kohya_update(lora, module):
    down = lora[f"{module}.lora_down.weight"]
    return lora[f"{module}.alpha"] / len(down) * lora[f"{module}.lora_up.weight"] @ down


def test_merge_lora_assumes_standard_unet_without_downsamplers():
    name = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q.weight"
    module = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"
    lora = build_kohya_layer(module, 2)
    merged = cs.open({name: torch.zeros(8, 8)}).merge_lora(lora)
    torch.testing.assert_close(merged[name], compute_kohya_update(lora, module))


def test_merge_lora_adds_scaled_diff_tensors():
    base = {"q.weight": torch.randn(8, 8), "q.bias": torch.randn(8), "norm.weight": torch.ones(8)}
    base["modulation"] = torch.randn(1, 2, 8)
    lora = build_kohya_layer("diffusion_model.q", 2)
    differences = {"q.diff_b": torch.randn(8), "norm.diff": torch.randn(8), "modulation.diff": torch.randn(1, 2, 8)}
    lora |= {f"diffusion_model.{name}": tensor for name, tensor in differences.items()}
    updates = [compute_kohya_update(lora, "diffusion_model.q"), *differences.values()]
    expected = {name: base[name] + 0.5 * update for name, update in zip(base, updates, strict=True)}
    torch.testing.assert_close(dict(cs.open(base).merge_lora(lora, scale=0.5)), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [("norm.diff", r"its difference has shape \(1,\)"), ("norm.diff_b", "norm.bias, which .* lacks")],
)
def test_merge_lora_rejects_incompatible_diff_tensor(name, message):
    with raises_surgery_error(message):
        cs.open({"norm.weight": torch.ones(8)}).merge_lora({name: torch.ones(1)})


def test_average_of_kohya_files_is_exact_before_and_after_saving():
    first = build_kohya_layer("lora_unet_q", 2) | {"lora_unet_q.diff_b": torch.randn(8)}
    second = build_kohya_layer("lora_unet_q", 4, 3.0) | build_kohya_layer("lora_unet_v", 3, 0.5)
    second["lora_unet_norm.diff"] = torch.randn(8)
    save_file(first, "first.safetensors", {"ss_network_dim": "2", "ss_output_name": "first"})
    mean = cs.open("first.safetensors").average(second)
    mean.save("mean.safetensors")
    for result in (mean, load_file("mean.safetensors")):
        expected_q = (compute_kohya_update(first, "lora_unet_q") + compute_kohya_update(second, "lora_unet_q")) / 2
        torch.testing.assert_close(compute_kohya_update(result, "lora_unet_q"), expected_q)
        expected_v = compute_kohya_update(second, "lora_unet_v") / 2
        torch.testing.assert_close(compute_kohya_update(result, "lora_unet_v"), expected_v)
        torch.testing.assert_close(result["lora_unet_q.diff_b"], first["lora_unet_q.diff_b"] / 2)
        torch.testing.assert_close(result["lora_unet_norm.diff"], second["lora_unet_norm.diff"] / 2)
    with safe_open("mean.safetensors", "pt") as file:
        assert (file.metadata()["ss_network_dim"], file.metadata()["ss_output_name"]) == ("Dynamic", "first")


def save_diffusers_lora(file, targets, **settings):
    """Save a LoRA for the `targets` of each pipeline component, with its config in the metadata."""
    tuned = build_tiny_pipeline()
    saved = {}
    for part, modules in targets.items():
        config = peft.LoraConfig(target_modules=modules, init_lora_weights=False, **settings)
        getattr(tuned, part).add_adapter(config)
        saved[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(getattr(tuned, part))
        saved[f"{part}_lora_adapter_metadata"] = config.to_dict()
    type(tuned).save_lora_weights(".", weight_name=file, **saved)


def compute_fused_updates(pipeline, file):
    """Return the change that diffusers makes to each weight of `pipeline` for the LoRA in `file`."""
    fused = copy.deepcopy(pipeline)
    fused.load_lora_weights(".", weight_name=file, unet_config=fused.unet.config)
    fused.fuse_lora()
    fused.unload_lora_weights()
    updates = {}
    for part in ("unet", "text_encoder"):
        weights = getattr(pipeline, part).state_dict()
        updates |= {name: weight - weights[name] for name, weight in getattr(fused, part).state_dict().items()}
    return updates


@pytest.mark.parametrize("style", ["kohya", "diffusers"])
def test_average_of_single_files_matches_diffusers(pipeline, run, style):
    if style == "kohya":
        for file, use_original_names in {"a.safetensors": False, "b.safetensors": True}.items():
            save_kohya_lora(pipeline, use_original_names, with_text=use_original_names)
            os.rename("lora.safetensors", file)
    else:
        save_diffusers_lora("a.safetensors", {"unet": ["to_q", "conv1"]}, r=2, lora_alpha=7, use_rslora=True)
        save_diffusers_lora("b.safetensors", {"unet": ["to_q", "to_v"], "text_encoder": ["v_proj"]}, r=3, lora_alpha=2)
    run("average a.safetensors b.safetensors --weights 1,3 -o mean.safetensors")
    a, b, mean = (compute_fused_updates(pipeline, f"{name}.safetensors") for name in ("a", "b", "mean"))
    torch.testing.assert_close(mean, {name: (a[name] + 3 * b[name]) / 4 for name in a})
    assert_merge_matches_diffusers(pipeline, run, "mean.safetensors")


def test_average_accepts_other_naming_style_only_for_common_layers():
    first = build_kohya_layer("lora_unet_q", 2)
    second = {"unet.q.lora_A.weight": torch.randn(3, 8), "unet.q.lora_B.weight": torch.randn(8, 3)}
    expected = (
        compute_kohya_update(first, "lora_unet_q") + second["unet.q.lora_B.weight"] @ second["unet.q.lora_A.weight"]
    )
    torch.testing.assert_close(compute_kohya_update(cs.open(first).average(second), "lora_unet_q"), expected / 2)
    with raises_surgery_error("names its layers in another way"):
        cs.open(first).average(cs.open(second).rename("unet.q", "unet.v"))
