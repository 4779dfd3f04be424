"""Real checkpoints from the hub. Deselect them with -m "not hub"."""

import copy
import json
import os
import pathlib
import shutil

import pytest
import torch
from helpers import ROOT, assert_same_tensors, download_published_file, raises_surgery_error, run_python

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
DISTILGPT2 = "distilbert/distilgpt2"


@pytest.mark.parametrize(
    ("repo", "class_name"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        (BERT, "BertModel"),
        (BERT, "BertForMaskedLM"),
        (VIT, "ViTForImageClassification"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("microsoft/resnet-50", "ResNetModel"),
    ],
)
def test_load_equals_from_pretrained(repo, class_name):
    expected = getattr(transformers, class_name).from_pretrained(repo)
    model = type(expected)(expected.config)
    cs.load(model, download_published_file(repo))
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_load_adapts_vit_to_384_pixels_and_10_classes():
    original = transformers.ViTForImageClassification.from_pretrained(VIT)
    model = type(original)(transformers.ViTConfig.from_pretrained(VIT, image_size=384, num_labels=10))
    cs.load(model, download_published_file(VIT), exclude="classifier", on_mismatch="interpolate")
    expected = original.vit.embeddings.interpolate_pos_encoding(torch.empty(1, 577, 768), 384, 384)
    assert torch.equal(model.vit.embeddings.position_embeddings, expected)
    pixels = torch.randn(1, 3, 384, 384)
    torch.testing.assert_close(model.eval().vit(pixels)[0], original.vit(pixels, interpolate_pos_encoding=True)[0])


def test_match_command_infers_vit_renames(run):
    expected = transformers.ViTForImageClassification.from_pretrained(VIT).state_dict()
    torch.save(expected, "today.pth")
    recipe = run(f"match {download_published_file(VIT)} today.pth").stdout
    run(f"apply -f - {download_published_file(VIT)} -o renamed.safetensors", input=recipe)
    assert_same_tensors(cs.open("renamed.safetensors"), expected)
    assert len(expected) == 200
    assert len(recipe.splitlines()) < 12
    with raises_surgery_error("Try --rename|Try rename=.*q_proj"):
        cs.open("today.pth").copy_from(download_published_file(VIT))


def test_cli_reinitialises_and_restores_bert_layers(run):
    original = download_published_file(BERT)
    shutil.copy(original, "bert.safetensors")
    pathlib.Path("bert_factory.py").write_text(
        "import transformers as t\ndef build():\n    return t.BertModel(t.BertConfig())\n"
    )
    top_layer_arguments = "--only 'bert.encoder.layer.{-2..-1}' bert.safetensors --in-place"
    run("snapshot before bert.safetensors")
    run(f"reinit --model bert_factory:build --seed 0 {top_layer_arguments}")
    changed = json.loads(run(f"diff {original} bert.safetensors --json", code=1).stdout)["changed"]
    assert changed == [name for name in cs.open(original) if ".layer.10." in name or ".layer.11." in name]
    assert len(changed) == 32
    assert cs.open("bert.safetensors")["bert.encoder.layer.11.output.dense.weight"].std() == pytest.approx(
        0.02, rel=0.01
    )
    run(f"restore before {top_layer_arguments}")
    assert "no differences" in run(f"diff {original} bert.safetensors").stdout


def test_apply_prunes_distilgpt2_and_extends_vocabulary(run):
    original = transformers.GPT2LMHeadModel.from_pretrained(DISTILGPT2)
    directory = download_published_file(DISTILGPT2).parent
    run(
        f"apply -e 'drop transformer.h.{{1,3,5}}' -e 'renumber transformer.h' -e 'set config.n_layer 3' {directory} "
        "-o three/"
    )
    run(f"apply -e 'resize transformer.wte 50304' -e 'set config.vocab_size 50304' {directory} -o wide/")
    (three, first), (wide, second) = (
        type(original).from_pretrained(name, output_loading_info=True) for name in ("three", "wide")
    )
    assert not any(loading_info[key] for loading_info in (first, second) for key in ("missing_keys", "mismatched_keys"))
    assert wide.lm_head.weight is wide.transformer.wte.weight
    assert torch.equal(wide.lm_head.weight[:50257], original.lm_head.weight)
    torch.testing.assert_close(wide.lm_head.weight[-1], original.lm_head.weight.mean(0))
    expected = copy.copy(original)
    expected.transformer.h = torch.nn.ModuleList(list(original.transformer.h)[::2])
    assert_same_tensors(three.state_dict(), expected.state_dict())


def test_hub_address_downloads_weights_lazily():
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    environment = {**os.environ, "HF_HUB_CACHE": "cache"}
    assert "104 tensors" in run_python("-m", "ckptsurgeon", "inspect", f"hf://{repo}@main", env=environment)
    assert not list(pathlib.Path("cache").rglob("*.safetensors"))
    assert not cs.diff(f"hf://{repo}/model.safetensors", download_published_file(repo))
    with raises_surgery_error("does not exist"):
        cs.open(f"hf://{repo}/nope.bin")


def test_top_layers_example_changes_only_last_layer():
    drift = run_python(ROOT / "examples/top_layers.py", "sentence-transformers/all-MiniLM-L6-v2").partition(
        'snapshot "init" ->'
    )[2]
    assert "16 changed" in drift
    assert "layer.5" in drift
    assert "layer.4" not in drift
