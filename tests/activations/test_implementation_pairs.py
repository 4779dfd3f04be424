"""Matching by activations between real libraries, and with published weights."""

import re
import runpy

import pytest
import torch
from helpers import ROOT, raises_surgery_error
from safetensors.torch import load_file

import ckptsurgeon as cs

pairs = pytest.importorskip("implementation_pairs")

SAMPLE = {
    "resnet18-transformers-into-torchvision",
    "convnext-timm_1x1-into-transformers",
    "vit-torchvision-into-transformers",
    "beit-timm-into-transformers",
    "swin-transformers-into-torchvision",
    "bart_decoder-transformers-into-torch",
    "bart_decoder-torch-into-transformers",
    "gpt2-gpt2-into-bigcode",
    "partial_rotary-phi3-into-glm",
    "whisper-transformers-into-torch",
    "wav2vec2-wav2vec2-into-hubert",
    "lstm-fused-into-cell",
}
# torchvision zeroes the key's share of its fused bias in each forward pass, and the others store no such share.
UNMATCHABLE = {
    "swin_v2-timm-into-torchvision",
    "swin_v2-transformers-into-torchvision",
    "swin_v2-torchvision-into-timm",
    "swin_v2-torchvision-into-transformers",
}


@pytest.mark.all_architectures
@pytest.mark.parametrize("name", pairs.PAIRS, ids=lambda name: f"{name}-sample" if name in SAMPLE else name)
def test_loaded_target_reproduces_source_outputs(name):
    pair = pairs.PAIRS[name]
    source = pairs.randomize_weights(pair.build_source())
    target = pair.build_target().eval()
    if name in UNMATCHABLE:
        with raises_surgery_error("The source has no weight for|compute different functions", target):
            cs.load(target, source, example_inputs=pair.sample_inputs())
        return
    cs.load(target, source, example_inputs=pair.sample_inputs())
    inputs = pair.sample_inputs()
    with torch.no_grad():
        expected = pairs.get_main_output(source(*inputs))
        actual = pairs.get_main_output(target(*inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.hub
@torch.no_grad()
def test_documented_ports_reproduce_published_models():
    blocks = re.findall(r"^```python porting\n(.*?)^```", (ROOT / "docs/porting.md").read_text("utf-8"), re.S | re.M)
    load_vit, load_resnet, convert_vit = blocks
    images = torch.randn(1, 3, 224, 224)
    names = {}

    exec(load_vit, names)
    torch.testing.assert_close(names["vit"].eval()(images), names["source"](images).logits, atol=1e-3, rtol=0)

    exec(load_resnet, names)
    features = names["resnet"].eval().resnet(images).last_hidden_state
    torch.testing.assert_close(features, names["source"].eval().forward_features(images), atol=1e-4, rtol=1e-4)

    exec(convert_vit, names)
    assert not cs.diff(load_file("vit.safetensors"), dict(names["vit"].state_dict()))


@pytest.mark.hub
@torch.no_grad()
def test_gpt2_example_reproduces_published_logits(capsys):
    names = runpy.run_path(str(ROOT / "examples/port_gpt2.py"))
    ids = names["tokenizer"]("Another text, of another length.", return_tensors="pt").input_ids
    torch.testing.assert_close(names["model"](ids), names["source"](ids).logits, atol=1e-3, rtol=1e-5)
    assert "next token:  Paris" in capsys.readouterr().out
