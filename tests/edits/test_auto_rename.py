"""`rename="auto"` gives a model with the source's outputs, or an error."""

import copy
from collections import OrderedDict

import pytest
import torch
from helpers import assert_same_tensors, build_net, build_tied_model, build_tiny_model, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs


def randomize_vectors(model):
    """Make the norm layers distinct, so that exchanging two of them changes the outputs."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    return model.eval()


def save_as_safetensors(model):
    cs.open(model).save("source.safetensors")
    return "source.safetensors"


@pytest.fixture(params=["model", "safetensors"])
def as_source(request):
    """A safetensors file does not record the order in which its model defines the tensors."""
    return save_as_safetensors if request.param == "safetensors" else lambda model: model


def build_vision_model(name):
    timm = pytest.importorskip("timm")
    models = pytest.importorskip("torchvision").models
    transformers = pytest.importorskip("transformers")
    resnet_sizes = {"embedding_size": 64, "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    if name == "sequential resnet":
        *body, head = models.resnet18().children()
        return nn.Sequential(*body, nn.Flatten(), head)
    return {
        "torchvision resnet": models.resnet18,
        "transformers resnet": lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(layer_type="basic", **resnet_sizes)
        ),
        "torchvision efficientnet": models.efficientnet_b0,
        "timm efficientnet": timm.models.efficientnet_b0,
        "torchvision vit": lambda: models.VisionTransformer(32, 8, 3, 2, 16, 64, num_classes=5),
        "timm vit": lambda: timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=16, depth=3, num_heads=2),
        "torchvision mnasnet": models.mnasnet1_0,
        "timm mnasnet": timm.models.mnasnet_100,
    }[name]()


@pytest.mark.parametrize(
    ("source_name", "model_name"),
    [
        ("torchvision resnet", "sequential resnet"),
        ("transformers resnet", "torchvision resnet"),
        ("timm efficientnet", "torchvision efficientnet"),
        ("timm vit", "torchvision vit"),
    ],
)
def test_auto_rename_reproduces_outputs_of_other_library(as_source, source_name, model_name):
    source = randomize_vectors(build_vision_model(source_name))
    model = build_vision_model(model_name)
    report = cs.load(model, as_source(source), rename="auto")
    assert any("rename rules inferred" in note for note in report.notes)
    assert not cs.diff(source, model, example_inputs=torch.randn(2, 3, 32, 32)).outputs.changed


def test_auto_rename_rejects_pairing_by_numbers_alone(as_source):
    # `match` pairs all tensors, but exchanges the stem's `bn1` and the first block's.
    source = as_source(build_vision_model("timm mnasnet"))
    model = build_vision_model("torchvision mnasnet")
    with raises_surgery_error("neither order nor words confirm.*bn1", model):
        cs.load(model, source, rename="auto")
    assert "bn1.weight" in cs.open(source).match(model).unconfirmed
    with raises_surgery_error("Check these rules first: neither order nor words confirm"):
        cs.load(model, source)


def build_layers(template, names, layer_count=2):
    return {template.format(index, name): torch.randn(4, 4) for index in range(layer_count) for name in names}


@given(st.permutations([("query", "q_proj"), ("key", "k_proj"), ("value", "v_proj"), ("output", "o_proj")]))
def test_auto_rename_pairs_projections_in_any_order(name_pairs):
    source = build_layers("encoder.{}.{}.weight", ["query", "key", "value", "output"])
    destination = build_layers("blocks.{}.attn.{}.weight", [new for _, new in name_pairs])
    edited = cs.open(destination).copy_from(source, rename="auto")
    for old, new in name_pairs:
        assert torch.equal(edited[f"blocks.1.attn.{new}.weight"], source[f"encoder.1.{old}.weight"])


def test_auto_rename_does_not_take_post_attention_norm_for_attention_norm():
    source = build_layers("layers.{}.{}.weight", ["attention_norm", "ffn_norm"])
    destination = build_layers("layers.{}.{}.weight", ["input_layernorm", "post_attention_layernorm"])
    with raises_surgery_error("ambiguous pairing between .*attention_norm"):
        cs.open(destination).copy_from(source, rename="auto")


@pytest.mark.parametrize(("template", "layer_count"), [("norm{1}.{0}.weight", 2), ("norm.{1}.{0}.weight", 3)])
def test_auto_rename_rejects_transposed_numbering(template, layer_count):
    source = dict(sorted(build_layers(template, [1, 2], layer_count).items()))
    with raises_surgery_error("neither order nor words confirm"):
        cs.open(build_layers("layers.{}.norm{}.weight", [1, 2], layer_count)).copy_from(source, rename="auto")


def test_auto_rename_rejects_scalar_with_unrelated_name():
    source = {"fc.weight": torch.ones(2, 3), "iteration": torch.tensor(900.0)}
    destination = {"head.weight": torch.zeros(2, 3), "temperature": torch.tensor(1.0)}
    with raises_surgery_error("iteration with temperature"):
        cs.open(destination).copy_from(source, rename="auto")


def test_auto_rename_renumbers_sequential_despite_equal_names(as_source):
    source = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).eval()
    cs.load(nn.DataParallel(model), as_source(source), rename="auto")
    assert torch.equal(model(torch.ones(4)), source(torch.ones(4)))


def build_renamed_net(classes=3):
    net = build_net(classes)
    return nn.Sequential(OrderedDict(features=net.body, classifier=net.head))


def test_auto_rename_needs_exclusion_only_for_unpaired_head():
    source = randomize_vectors(build_net(3))
    model = build_renamed_net(5)
    with raises_surgery_error('only in the source: head.*exclude="classifier"', model):
        cs.load(model, source, rename="auto")
    assert cs.load(model, source, rename="auto", exclude="classifier").unused == ["head.weight", "head.bias"]
    assert_same_tensors(model.features.state_dict(), source.body.state_dict())


def test_auto_rename_ignores_optimizer_state_and_rejects_second_copy():
    source = build_net()
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    checkpoint = {"model": source.state_dict(), "optimizer": optimizer.state_dict()}
    model = build_renamed_net()
    cs.load(model, checkpoint, rename="auto")
    assert torch.equal(model.classifier.weight, source.head.weight)
    with raises_surgery_error("ambiguous pairing between model.body.0.weight, ema.body.0.weight", model):
        cs.load(model, checkpoint | {"ema": copy.deepcopy(source.state_dict())}, rename="auto")


def test_auto_rename_rejects_unused_bias_despite_skip_policy():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.LayerNorm(8))
    source = nn.ModuleDict({"fc": nn.Linear(4, 8), "norm": nn.LayerNorm(8)})
    with raises_surgery_error("only in the source: fc.bias", model):
        cs.load(model, source, rename="auto", on_missing="skip")


def test_auto_rename_rejects_ambiguity_despite_skip_policy():
    source = {"fc.bias": torch.ones(3), "left.weight": torch.ones(2), "right.weight": torch.ones(2)}
    destination = {"fc.bias": torch.zeros(3), "x.weight": torch.zeros(2), "y.weight": torch.zeros(2)}
    with raises_surgery_error("ambiguous pairing between left.weight, right.weight"):
        cs.open(destination).copy_from(source, rename="auto", on_missing="skip")


def test_auto_rename_fills_tie_from_one_name():
    source = {"token_embedding.weight": torch.randn(6, 4), "fc.weight": torch.randn(4, 4), "fc.bias": torch.randn(4)}
    model = build_tied_model()
    cs.load(model, source, rename="auto")
    assert torch.equal(model.head.weight, source["token_embedding.weight"])


def test_auto_rename_combines_with_transformers_conversions():
    source = build_tiny_model("mixtral")
    source.save_pretrained("saved")
    model = build_tiny_model("mixtral")
    model.output = model.lm_head
    del model.lm_head
    cs.load(model, "saved", rename="auto")
    assert torch.equal(model.output.weight, source.lm_head.weight)
    assert_same_tensors(model.model.state_dict(), source.model.state_dict())


def test_cli_auto_rename_copies_renamed_tensors(run):
    source = build_net()
    torch.save(source.state_dict(), "source.pth")
    torch.save(build_renamed_net().state_dict(), "model.pth")
    assert "cannot be combined" in run("copy source.pth model.pth --in-place --auto-rename --rename a b", code=2).stderr
    run("copy source.pth model.pth --in-place --auto-rename")
    assert torch.equal(torch.load("model.pth")["classifier.weight"], source.head.weight)
