import copy
import json
import os
import pathlib

import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model, load_pretrained, raises_surgery_error

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")


def test_shard_size_option_shards_and_unshards_directory(run):
    model = build_tiny_model("llama")
    model.save_pretrained("a")
    pathlib.Path("a/tokenizer.json").write_text("{}")
    run("convert a --in-place --shard-size 100KB")
    assert "model.safetensors" not in os.listdir("a")
    assert len(os.listdir("a")) > 6
    assert_same_tensors(load_pretrained("a").state_dict(), model.state_dict())
    run("convert a -o b/ --shard-size 1GB")
    assert sorted(os.listdir("b")) == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    run("convert a -o b/ --overwrite")
    assert sorted(os.listdir("b")) == sorted(os.listdir("a"))
    shard = sorted(pathlib.Path("a").glob("model-*"))[1]
    os.unlink(shard)
    assert f"shards, first {shard.name}" in run("check a", code=1).stderr


def test_bin_shards_convert_and_cast_in_place(run):
    model = build_tiny_model("llama")
    model.config.save_pretrained("a")
    shards = {
        name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(model.state_dict())
    }
    for shard in set(shards.values()):
        torch.save({name: tensor for name, tensor in model.state_dict().items() if shards[name] == shard}, f"a/{shard}")
    pathlib.Path("a/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    run("convert a -o b/")
    run("cast bf16 a --in-place")
    assert_same_tensors(load_pretrained("b").state_dict(), model.state_dict())
    assert_same_tensors(load_pretrained("a").state_dict(), model.bfloat16().state_dict())


def test_open_rejects_shard_outside_directory():
    cs.open({"w": torch.ones(1)}).save("outside.safetensors")
    os.mkdir("a")
    pathlib.Path("a/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": "../outside.safetensors"}})
    )
    with raises_surgery_error("outside the directory"):
        cs.open("a")


def test_config_must_match_edited_tensors(run):
    model = build_tiny_model("gpt2")
    model.save_pretrained("a")
    run("cast bf16 a -o half/")
    assert_same_tensors(load_pretrained("half").state_dict(), copy.deepcopy(model).bfloat16().state_dict())
    for line in ("drop transformer.h.-1", "resize transformer.wte 100"):
        assert "--keep-config" in run(f"{line} a -o b/", code=1).stderr
    assert "Did you mean n_layer" in run("set config.n_layers 3 a -o b/", code=1).stderr
    run("apply -e 'drop transformer.h.-1' -e 'set config.n_layer 3' a -o b/")
    run("drop transformer.h.-1 a -o c/ --config b/config.json")
    run("drop transformer.h.-1 a -o d/ --keep-config")
    assert len(load_pretrained("b").transformer.h) == len(load_pretrained("c").transformer.h) == 3
    assert pathlib.Path("d/config.json").read_bytes() == pathlib.Path("a/config.json").read_bytes()
    run("snapshot s a")
    run("apply -e 'drop transformer.h.-1' -e 'set config.n_layer 3' -e 'cast fp16' a --in-place")
    run("restore s a --in-place")
    assert_same_tensors(load_pretrained("a").state_dict(), model.state_dict())


def test_overwrite_option_deletes_only_shadowing_files(run):
    retained_names = ["model-run1.safetensors", "model-epoch3.bin", "model.fp16.safetensors", "pytorch_model.bin"]
    for name in [*retained_names, "model-00001-of-00002.safetensors"]:
        cs.open({"w": torch.ones(1)}).save(f"a/{name}")
    assert (
        "would delete the input" in run("convert a/model-00001-of-00002.safetensors -o a/ --overwrite", code=1).stderr
    )
    assert (
        "deleted: model-00001-of-00002.safetensors"
        in run("cast bf16 a/model-run1.safetensors -o a/ --overwrite").stdout
    )
    assert sorted(os.listdir("a")) == sorted([*retained_names, "model.safetensors"])
    run("convert a -o b/")
    assert os.listdir("b") == ["model.safetensors"]


def test_in_place_save_retains_weights_file_name(run):
    cs.open({"w": torch.ones(1)}).save("a/consolidated.safetensors")
    run("cast bf16 a --in-place")
    assert os.listdir("a") == ["consolidated.safetensors"]
    assert cs.open("a")["w"].dtype is torch.bfloat16


def test_stale_config_causes_error_or_note(run):
    build_tiny_model("gpt2").save_pretrained("a")
    run("convert a -o shards/ --shard-size 300KB")
    shard = min(pathlib.Path("shards").glob("model-*"))
    for line, message in [
        ("apply -e 'drop transformer.h.1' -e 'set config.n_layer 3' a -o b/", "`renumber transformer.h`"),
        ("convert a/model.safetensors -o shards/ --overwrite", "has no config to replace"),
        (f"rename transformer net {shard} --in-place", "Pass the directory"),
        ("resize transformer.wte 100 a/model.safetensors --in-place", "Pass the directory"),
        ("drop '*.bias' a -o b/", "random values"),
    ]:
        assert message in run(line, code=1).stderr
    assert "config.json in the same directory is unchanged" in run("cast bf16 a/model.safetensors --in-place").stdout
