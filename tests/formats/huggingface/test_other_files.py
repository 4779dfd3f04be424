"""Which files of a directory are its weights, which are copied, and which are stale copies of the weights."""

import json
import os
import pathlib
import shutil

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    build_tiny_pipeline,
    load_pretrained,
    raises_surgery_error,
    read_directory_files,
)

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def write_file(name, text="x"):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)


def test_save_omits_weight_copies(run):
    model = build_tiny_model("llama")
    model.save_pretrained("a")
    model.save_pretrained("a/checkpoint-500")
    model.save_pretrained("a/best")
    cs.open(model).rename("model", "net").save("a/ema.pt")
    cs.open("a/model.safetensors").snapshot("s")
    for name in ("consolidated.safetensors", "original/params.json", "onnx/model.onnx", "onnx/config.json", "q4.gguf"):
        write_file(f"a/{name}")
    torch.save({"weight": torch.ones(64, 64), "bias": torch.ones(64)}, "a/value_head.pt")
    torch.save(["not", "tensors"], "a/labels.bin")
    for name in ("docs/card.md", "docs/features.h5", "docs/old.gguf"):
        write_file(f"a/{name}")
    write_file("shared/tokenizer.json")
    os.symlink("../shared", "a/tokenizer")
    os.symlink("..", "a/up")
    copies = ["best/", "checkpoint-500/", "consolidated.safetensors", "ema.pt", "model.safetensors.snapshots/", "onnx/"]
    copies = sorted([*copies, "docs/old.gguf", "original/", "q4.gguf"])

    notes = cs.open("a").reinit("lm_head", init=0).save("b/").notes
    assert sorted(notes[0].removeprefix("left out, since they contain the unedited weights: ").split(", ")) == copies
    assert notes[1].endswith("links to large directories: up")
    retained_names = ["docs/card.md", "docs/features.h5", "labels.bin", "tokenizer/tokenizer.json", "value_head.pt"]
    assert sorted(read_directory_files("b")) == sorted(
        [*retained_names, "config.json", "generation_config.json", "model.safetensors"]
    )

    os.unlink("a/up")
    before = read_directory_files("a")
    edited = cs.open("a").reinit("lm_head", init=0)
    with raises_surgery_error("ema.pt in a"):
        edited.save("a", overwrite=True)
    [note] = edited.save("a", overwrite=True, optimizer="keep").notes
    assert sorted(note.removeprefix("these files still contain the old weights: ").split(", ")) == copies
    assert [name for name, content in read_directory_files("a").items() if content != before[name]] == [
        "model.safetensors"
    ]


@pytest.mark.parametrize("output", ["-o b/", "--in-place", "--in-place --shard-size 100KB"])
def test_edit_uses_weights_file_named_in_config(run, output):
    build_tiny_model("llama").save_pretrained("a")
    model = build_tiny_model("llama")
    cs.open(model).save("a/mine.safetensors")
    write_file("a/config.json", json.dumps(model.config.to_diff_dict() | {"transformers_weights": "mine.safetensors"}))
    run(f"cast bf16 a {output}")
    assert_same_tensors(load_pretrained("b" if "-o" in output else "a").state_dict(), model.bfloat16().state_dict())


def save_sentence_model(path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    build_tiny_model("bert").bert.save_pretrained("bert")
    transformers.BertTokenizer({"[UNK]": 0, "[PAD]": 1, "a": 2}).save_pretrained("bert")
    parts = [modules.Transformer("bert"), modules.Pooling(64), modules.Dense(64, 8)]
    model = library.SentenceTransformer(modules=parts)
    model.save(path, create_model_card=False)
    return model


def test_sentence_transformers_directory_opens_as_one_checkpoint(run):
    a = save_sentence_model("a")
    b = save_sentence_model("b")
    assert "2_Dense.linear.weight" in cs.open("a")
    run("merge b a -o mean/")
    expected = {name: (tensor + b.state_dict()[name]) / 2 for name, tensor in a.state_dict().items()}
    torch.testing.assert_close(dict(type(a)("mean").state_dict()), expected)
    for flag in ("", "--config a/2_Dense/config.json"):
        assert "`set config.2_Dense.KEY VALUE`" in run(f"resize 2_Dense 4 a -o small/ {flag}", code=1).stderr
    run("apply -e 'resize 2_Dense 4' -e 'set config.2_Dense.out_features 4' a --in-place --keep-config")
    assert type(a)("a").encode("a").shape == (4,)
    assert "which the directory needs" in run("drop 2_Dense a -o less/", code=1).stderr


def test_restore_skips_submodel_missing_from_snapshot():
    save_sentence_model("a")
    shutil.copytree("a", "b", ignore=shutil.ignore_patterns("2_Dense"))
    cs.open("b").snapshot("s", store="store")
    assert not cs.diff(cs.open("a").reinit("embeddings", init=0).restore("s", store="store"), "a")


def test_diffusers_pipeline_opens_as_one_checkpoint(run):
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("a")
    run("check a")
    assert "conv_in.weight is (8, 9, 3, 3)" in run("resize unet.conv_in.weight 9 --dim 1 a -o b/", code=1).stderr
    run("apply -e 'resize unet.conv_in.weight 9 --dim 1 --fill 0' -e 'set config.unet.in_channels 9' a -o b/")
    assert type(pipeline).from_pretrained("b", tokenizer=None).unet.conv_in.in_channels == 9
    assert read_directory_files("b").keys() == read_directory_files("a").keys()
    assert "cannot be replaced in place by one of them" in run("extract unet a --in-place", code=1).stderr
    run("extract unet a -o unet/")
    assert read_directory_files("unet").keys() == read_directory_files("a/unet").keys()
    assert not cs.diff("unet", "a/unet")
    with raises_surgery_error("None of the directory's models would contain"):
        cs.open("a").rename("unet.conv_in", "conv_in").save("c/", keep_config=True)


def test_overwrite_option_rejects_directory_with_unrelated_adapter(run):
    peft = pytest.importorskip("peft")
    build_tiny_model("llama").save_pretrained("a")
    peft.get_peft_model(build_tiny_model("llama"), peft.LoraConfig()).save_pretrained("b")
    assert "contains an adapter" in run("convert a -o b/ --overwrite", code=1).stderr
