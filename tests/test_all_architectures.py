"""Each architecture of transformers against its own `from_pretrained` and its own constructor."""

import random

import pytest
import torch
from advice_parsing import parse_options

import ckptsurgeon as cs

architectures = pytest.importorskip("architectures")

# Fused experts, cut and permuted projections, interleaving, ties, weight norm, and one that needs an old renaming
REQUIRED_KINDS = [
    "mixtral",
    "qwen3_moe",
    "deepseek_v3",
    "kimi_k25",
    "inkling2",
    "modernbert",
    "longformer",
    "fnet",
    "wav2vec2",
]
REQUIRED_KINDS += ["llava_onevision1_5", "ernie4_5_vl_moe", "vit_mae", "clip"]
SAMPLE = {*REQUIRED_KINDS, *random.Random(0).sample(architectures.list_model_types(), 12)}

pytestmark = pytest.mark.all_architectures


@pytest.fixture(params=architectures.list_model_types(), ids=lambda kind: f"{kind}-sample" if kind in SAMPLE else kind)
def build(request, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some configs fetch their backbone's
    factory = architectures.find_model_factory(request.param)
    if factory is None:
        assert request.param not in REQUIRED_KINDS
        pytest.skip("it does not build from a shrunken config")
    return factory


def test_load_equals_from_pretrained(build):
    trained = build()
    model = build()
    by_copy = build()
    for parameter in trained.parameters():
        parameter.data.uniform_()
    for embedding in (item for item in trained.modules() if getattr(item, "padding_idx", None) is not None):
        if isinstance(embedding, torch.nn.Embedding):
            embedding.weight.data[embedding.padding_idx] = 0  # as it is in a real one; `from_pretrained` may zero it
    trained.save_pretrained("directory")
    expected = type(trained).from_pretrained("directory").state_dict()
    report = cs.load(model, "directory")
    assert [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, expected[name])] == []
    assert report.unused == [] and not cs.diff("directory", model, match=True)
    cs.load(by_copy, dict(model.state_dict()))  # its own layout is not converted again
    assert not cs.diff(by_copy, model)


def test_reinit_matches_constructor_or_advises_factory(build):
    model = build()
    expected = dict(build().named_parameters())
    for parameter in model.parameters():
        parameter.data.fill_(7)
    try:
        cs.reinit(model, seed=0)
    except cs.SurgeryError as error:
        assert "factory=" in str(error)
        exclude = parse_options(str(error))["exclude"]
        cs.reinit(model, exclude=exclude, seed=0)
        cs.reinit(model, exclude, factory=build, seed=0)
    assert [
        name for name, item in model.named_parameters() if not architectures.has_same_distribution(item, expected[name])
    ] == []
