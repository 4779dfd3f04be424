"""FP8 is decoded only if its declaration and its scale's axis are certain, and its markers are updated."""

import json
from pathlib import Path

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import assert_same_tensors, raises_surgery_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs

FP8 = torch.float8_e4m3fn
COMFY_FP8 = {"format": "float8_e4m3fn"}


def encode_json(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def create_layer(name="fc", shape=(8, 8), scale_shape=()):
    return {f"{name}.weight": torch.randn(shape).to(FP8), f"{name}.weight_scale": torch.rand(scale_shape) + 0.5}


def save_directory(tensors, settings=None, files=None, metadata=None):
    Path("input").mkdir()
    save_file(tensors, "input/model.safetensors", metadata)
    config = {"quantization_config": settings} if settings else {}
    for name, content in {"config.json": config, **(files or {})}.items():
        Path("input", name).write_text(json.dumps(content))
    return cs.open("input")


def create_transforms(*locations):
    rotation = {"apply": [{"location": location} for location in locations]}
    return {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R": rotation}}}


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


UNPROVEN = {
    "shuffled in the config": {"settings": {"quant_method": "fp8", "shuffled": True}},
    "quant_method 'other'": {"settings": {"quant_method": "other"}},
    "tile in the config": {"settings": {"config_groups": {"group": {"weights": {"tile": 4}}}}},
    "rotation of activations": {"settings": create_transforms("input", "weight_input")},
    "layout in my_quant.json": {"files": {"my_quant.json": {"layout": "tiled"}}},
    "quant_info in the metadata": {"metadata": {"quant_info": '{"layout": "tiled"}'}},
    "format 'mxfp8' in _quant": {"metadata": {"_quantization_metadata": '{"layers": {"fc": {"format": "mxfp8"}}}'}},
    "convrot in its comfy_quant": {"tensors": {"fc.comfy_quant": encode_json(COMFY_FP8 | {"convrot": True})}},
    "role of fc.pre_quant_scale": {"tensors": {"fc.pre_quant_scale": torch.ones(8)}},
    "rows or to its columns": {"tensors": {"fc.weight_scale": torch.ones(8)}},
    "more than one size": {"tensors": create_layer(shape=(8, 96), scale_shape=(8, 2))},
    "swizzled": {"tensors": create_layer(shape=(128, 128)) | {"fc.weight_scale": torch.ones(128, 4).byte()}},
}


@pytest.mark.parametrize("cause", UNPROVEN)
def test_unverified_fp8_layout_raises_and_can_be_excluded(cause):
    arguments = dict(UNPROVEN[cause])
    tensors = create_layer() | arguments.pop("tensors", {})
    checkpoint = save_directory(tensors | {"norm.weight": torch.ones(8)}, **arguments)
    message = capture_error_message(checkpoint.cast, "bf16")
    assert cause in message
    checkpoint.cast("bf16", **parse_options(message)).save("output/")
    assert_same_tensors(load_file("output/model.safetensors"), tensors | {"norm.weight": torch.ones(8).bfloat16()})
    assert cause in capture_error_message(cs.open("output").cast, "bf16")
    with raises_surgery_error("cannot be decoded"):
        cs.open({"fc.weight": torch.ones(tensors["fc.weight"].shape)}).copy_from(checkpoint)


def test_weights_with_fused_rotations_are_decoded():
    tensors = create_layer()
    checkpoint = save_directory(tensors, create_transforms("weight_output", "weight_input"))
    assert_same_tensors(
        checkpoint.cast("fp32"), {"fc.weight": tensors["fc.weight"].float() * tensors["fc.weight_scale"]}
    )


@pytest.mark.parametrize("shape", [(32, 32), (64, 32), (128, 80)])
def test_column_scales_of_fbgemm_experts_require_config(shape):
    codes = torch.randn(2, *shape).to(FP8)
    scales = torch.rand(2, 1, shape[1])
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale": scales.reshape(2, shape[1], 1)}
    assert "with its config" in capture_error_message(cs.open(tensors).cast, "fp32")
    checkpoint = save_directory(tensors, {"quant_method": "fbgemm_fp8"})
    assert_same_tensors(checkpoint.cast("fp32"), {"experts.down_proj": codes.float() * scales})


def test_modelopt_file_declares_row_scales_and_is_removed():
    tensors = create_layer(scale_shape=(8,))
    declaration = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    save_directory(tensors, files={"hf_quant_config.json": declaration}).cast("fp32").save("output/")
    expected = tensors["fc.weight"].float() * tensors["fc.weight_scale"][:, None]
    assert_same_tensors(load_file("output/model.safetensors"), {"fc.weight": expected})
    assert not Path("output/hf_quant_config.json").exists()


def test_scales_of_attention_cache_are_removed():
    tensors = create_layer("attn.k_proj") | {"attn.k_scale": torch.ones(1)}
    save_directory(tensors, {"quant_method": "fp8", "kv_cache_scheme": {"num_bits": 8}}).cast("bf16").save("output/")
    assert list(load_file("output/model.safetensors")) == ["attn.k_proj.weight"]


def test_comfy_markers_move_with_layers():
    tensors = create_layer("a") | create_layer("b") | {f"{name}.comfy_quant": encode_json(COMFY_FP8) for name in "ab"}
    metadata = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys("ab", COMFY_FP8)}), "title": "Model"}
    save_file(tensors, "input.safetensors", metadata)
    cs.open("input.safetensors").cast("bf16", only="a").rename("b", "c").save("half.safetensors")
    assert sorted(load_file("half.safetensors")) == ["a.weight", "c.comfy_quant", "c.weight", "c.weight_scale"]
    assert json.loads(read_metadata("half.safetensors")["_quantization_metadata"]) == {"layers": {"c": COMFY_FP8}}
    cs.open("half.safetensors").cast("bf16").save("whole.safetensors")
    assert sorted(load_file("whole.safetensors")) == ["a.weight", "c.weight"]
    assert read_metadata("whole.safetensors").keys() - {"format"} == {"title"}


def test_model_marker_is_removed_with_last_weight():
    checkpoint = cs.open(create_layer("net.a") | create_layer("net.b") | {"net.scaled_fp8": torch.zeros(2).to(FP8)})
    partial = checkpoint.cast("bf16", exclude="net.b")
    message = capture_error_message(partial.save, "output.safetensors")
    assert "net.scaled_fp8 applies to all weights" in message
    partial.save("output.safetensors", **parse_options(message))
    assert load_file("output.safetensors")["net.scaled_fp8"].dtype is FP8
    assert list(checkpoint.cast("bf16")) == ["net.a.weight", "net.b.weight"]


def test_copy_between_differently_declared_weights_raises():
    plain = create_layer() | {"fc.comfy_quant": encode_json(COMFY_FP8)}
    save_file(create_layer(), "rotated.safetensors", {"quant_info": '{"rotated": true}'})
    with raises_surgery_error("encoded differently"):
        cs.open(plain).copy_from("rotated.safetensors", on_missing="skip")
