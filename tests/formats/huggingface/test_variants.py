"""Variants such as `model.fp16.safetensors`, loaded back with the call that loaded the input."""

import json
import os
import pathlib
import re

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    build_tiny_pipeline,
    raises_surgery_error,
    read_directory_files,
)

import ckptsurgeon as cs


def list_weights_files(directory):
    return sorted(name for name in read_directory_files(directory) if ".safetensors" in name or ".bin" in name)


@pytest.mark.parametrize("output", ["-o b", "--in-place"])
@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
@pytest.mark.parametrize("variant", ["fp16", "non_ema"])
def test_transformers_variant_loads_after_edit(variant, shard_size, output, run):
    model = build_tiny_model("llama").half()
    model.save_pretrained("a", variant=variant, max_shard_size=shard_size)
    assert_same_tensors(cs.open("a"), model.state_dict())
    run(f"reinit --init lm_head zeros a {output}")
    model.lm_head.weight.data.zero_()
    directory = "a" if output == "--in-place" else "b"
    assert_same_tensors(type(model).from_pretrained(directory, variant=variant).state_dict(), model.state_dict())
    assert all(variant in name for name in list_weights_files(directory))


@pytest.mark.parametrize("output", ["-o b", "--in-place"])
@pytest.mark.parametrize("plain_components", [[], ["vae", "unet"]])
def test_pipeline_variant_loads_after_edit(plain_components, output, run):
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("a", variant="fp16", max_shard_size="40KB")
    for name in plain_components:  # the text encoder still needs the variant
        getattr(pipeline, name).save_pretrained(f"a/{name}")
    run(f"apply -e 'resize unet.conv_in.weight 9 --dim 1 --fill 0' -e 'set config.unet.in_channels 9' a {output}")
    edited = type(pipeline).from_pretrained("a" if output == "--in-place" else "b", variant="fp16", tokenizer=None)
    latents = torch.randn(1, 9, 8, 8)
    text = torch.randn(1, 3, 16)
    torch.testing.assert_close(edited.unet(latents, 1, text).sample, pipeline.unet(latents[:, :4], 1, text).sample)
    for name in ("vae", "text_encoder"):
        assert_same_tensors(getattr(edited, name).state_dict(), getattr(pipeline, name).state_dict())


def test_plain_weights_take_precedence_and_cast_drops_dtype_variant(run):
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("a")
    pipeline.to(torch.float16).save_pretrained("a", variant="fp16", max_shard_size="40KB")
    assert "unet/diffusion_pytorch_model.safetensors.index.fp16.json" in run("convert a -o b").stdout
    assert not any("fp16" in name for name in list_weights_files("b"))
    assert cs.open("b")["vae.quant_conv.bias"].itemsize == 4

    run("cast fp32 a/unet/diffusion_pytorch_model.safetensors.index.fp16.json -o c")
    assert_same_tensors(type(pipeline.unet).from_pretrained("c").state_dict(), pipeline.unet.float().state_dict())


def test_old_diffusers_variant_names_convert_in_place(run):
    unet = build_tiny_pipeline().unet
    unet.save_pretrained("a", max_shard_size="40KB")
    index = pathlib.Path("a/diffusion_pytorch_model.safetensors.index.json")
    text = re.sub(r"(?<=[0-9])\.safetensors", ".fp16.safetensors", index.read_text())
    index.rename(str(index).replace(".index", ".fp16.index")).write_text(text)
    for name in set(json.loads(text)["weight_map"].values()):
        os.rename(f"a/{name.replace('.fp16', '')}", f"a/{name}")
    run("convert a --in-place")
    assert_same_tensors(type(unet).from_pretrained("a", variant="fp16").state_dict(), unet.state_dict())


def test_open_rejects_ambiguous_variants():
    for variant in ("fp16", "bf16"):
        build_tiny_model("gpt2").save_pretrained("a", variant=variant)
    with raises_surgery_error("several variants.*model.bf16.safetensors, model.fp16.safetensors"):
        cs.open("a")
    for name in ("weights.safetensors", "pytorch_model.old.bin"):
        cs.open({"w": torch.ones(1)}).save(f"b/{name}")
    with raises_surgery_error("pytorch_model.old.bin, weights.safetensors"):
        cs.open("b")


@pytest.mark.parametrize("name", ["Qwen2.5-7B", "Llama-3.1-8B.v2", "model.final", "lr0.001", "bert.base"])
def test_output_name_with_dot_is_directory(name):
    cs.open({"w": torch.ones(1)}).save(name)
    assert os.listdir(name) == ["model.safetensors"]


@pytest.mark.parametrize("suffix", ["safetensor", "saftensors", "pht", "ptt", "ckp", "chkpt", "pt2", "gguf"])
def test_save_rejects_misspelled_suffix(suffix):
    with raises_surgery_error("names no format"):
        cs.open({"w": torch.ones(1)}).save(f"model.{suffix}")
