"""Applying the advice of `load` and `copy` on mismatched shapes and changed names yields the expected values."""

import re

import pytest
import torch
from advice_parsing import (
    apply_suggested_steps,
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_shell_steps,
)
from helpers import assert_same_tensors, copy_state_dict
from torch import nn

import ckptsurgeon as cs


def build_vit(**arguments):
    timm = pytest.importorskip("timm")
    return timm.models.VisionTransformer(**{"img_size": 64, "embed_dim": 8, "depth": 1, "num_heads": 1} | arguments)


def test_advice_of_single_error_resolves_all_shape_mismatches():
    timm = pytest.importorskip("timm")
    source = build_vit()
    model = build_vit(img_size=(32, 96), in_chans=1, num_classes=3)
    head = copy_state_dict(model.head)
    message = capture_error_message(cs.load, model, source)
    policies = parse_options(message)["on_mismatch"]
    assert policies == {"pos_embed": "interpolate", "patch_embed.proj.weight": "channels", "head": "skip"}
    cs.load(model, source, on_mismatch=policies)
    torch.testing.assert_close(model.pos_embed, timm.layers.resample_abs_pos_embed(source.pos_embed, (2, 6)))
    torch.testing.assert_close(model.patch_embed.proj.weight, source.patch_embed.proj.weight.sum(1, keepdim=True))
    assert_same_tensors(model.head.state_dict(), head)
    assert cs.load(model, source, exclude=parse_options(message)["exclude"]).written


def test_advice_includes_current_mismatch_policy():
    source = build_vit()
    model = build_vit(img_size=96, in_chans=1)
    policies = parse_options(capture_error_message(cs.load, model, source, on_mismatch="interpolate"))["on_mismatch"]
    assert policies == {"pos_embed": "interpolate", "patch_embed.proj.weight": "channels"}


def test_cli_advice_uses_one_copy_step_per_mismatch_policy(run):
    source = build_vit()
    model = build_vit(img_size=96, in_chans=1, num_classes=3)
    torch.save(source.state_dict(), "source.pth")
    torch.save(model.state_dict(), "model.pth")
    message = run("copy source.pth model.pth --in-place", code=1).stderr
    commands = re.findall(r"--on-mismatch \w+ --\w+ (?:'[^']*'|[\w.]*\w)", message)
    assert len(commands) == 2
    for arguments in commands:
        run(f"copy source.pth model.pth --in-place {arguments}")
    expected = cs.open(model).copy_from(
        source, on_mismatch={"pos_embed": "interpolate", "patch_embed": "channels", "head": "skip"}
    )
    assert_same_tensors(torch.load("model.pth"), dict(expected))


def transpose_weights(model):
    return {name: value.t().contiguous() for name, value in model.state_dict().items()}


def test_advice_transposes_matrices():
    source = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    message = capture_error_message(cs.load, model, transpose_weights(source))
    cs.load(model, transpose_weights(source), on_mismatch=parse_options(message)["on_mismatch"])
    assert_same_tensors(model.state_dict(), source.state_dict())


def build_net_with_square():
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2))


@pytest.mark.parametrize("policy", ["error", "transpose", {"*": "transpose"}])
def test_advice_offers_both_layouts_of_square_matrices(policy):
    source = nn.ModuleDict({"embed": nn.Embedding(9, 4), "net": build_net_with_square()})
    stored = transpose_weights(source) | {"embed.weight": source["embed"].weight}
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "net": build_net_with_square()})
    message = capture_error_message(cs.load, model, stored, on_mismatch=policy)
    with_square, without_square, *_ = parse_option_alternatives(message)
    cs.load(model, stored, **with_square)
    assert_same_tensors(model.state_dict(), source.state_dict())
    cs.load(model, stored | {"net.1.weight": source["net"][1].weight}, **without_square)
    assert_same_tensors(model.state_dict(), source.state_dict())


def test_cli_advice_permutes_square_matrices(run):
    source = build_net_with_square()
    torch.save(transpose_weights(source), "source.pth")
    torch.save(build_net_with_square().state_dict(), "model.pth")
    message = run("copy source.pth model.pth --in-place --on-mismatch transpose", code=1).stderr
    run(f"apply {parse_shell_steps(message)[0]} source.pth --in-place")
    run("copy source.pth model.pth --in-place")
    assert_same_tensors(torch.load("model.pth"), source.state_dict())


def test_advice_inflates_kernels_of_any_depth():
    source = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1))
    model = nn.Sequential(nn.Conv3d(3, 4, 3), nn.Conv3d(4, 2, 1))
    message = capture_error_message(cs.load, model, source)
    assert "reshape" not in message
    cs.load(model, source, on_mismatch=parse_options(message)["on_mismatch"])
    torch.testing.assert_close(model(IMAGES[:, :, None].expand(-1, -1, 3, -1, -1))[:, :, 0], source(IMAGES))


def test_advice_resamples_patch_kernel():
    timm = pytest.importorskip("timm")
    source = build_vit()
    model = build_vit(patch_size=8)
    cs.load(model, source, on_mismatch=parse_options(capture_error_message(cs.load, model, source))["on_mismatch"])
    expected = timm.layers.resample_patch_embed(source.patch_embed.proj.weight, [8, 8])
    torch.testing.assert_close(model.patch_embed.proj.weight, expected)


def test_advice_keeps_callers_function():
    source = build_vit()
    model = build_vit(img_size=96, num_classes=3)
    message = capture_error_message(cs.load, model, source, on_mismatch={"head": lambda old, current: old[:3]})
    assert 'on_mismatch={"pos_embed": "interpolate", "head": FUNCTION}' in message


def test_unit_dimensions_suggest_source_edit():
    source = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    stored = {
        f"net.{name}": value[:, :, None, None] if value.ndim == 2 else value
        for name, value in copy_state_dict(source).items()
    }
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    message = capture_error_message(cs.load, model, stored)
    assert "overlap" not in message
    cs.load(model, apply_suggested_steps(cs.open(stored), message))
    assert_same_tensors(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "build_model",
    [
        lambda size: nn.Sequential(nn.Linear(3, size), nn.LayerNorm(size), nn.Linear(size, 2)),
        lambda size: nn.ModuleDict({"qkv": nn.Linear(5, 3 * size), "norm": nn.LayerNorm(5)}),
        lambda size: nn.Sequential(nn.Conv2d(size, 2, 1), nn.BatchNorm2d(2)),
    ],
    ids=["width", "fused", "inner channels"],
)
def test_advice_omits_inapplicable_mismatch_policies(build_model):
    suggestions = parse_option_alternatives(capture_error_message(cs.load, build_model(8), build_model(16)))
    assert [list(suggestion) for suggestion in suggestions] == [["exclude"]]


@pytest.fixture(scope="module")
def resnet():
    model = pytest.importorskip("torchvision").models.resnet18()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    return model.eval()


IMAGES = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)


@pytest.mark.parametrize("child_count", [6, 9])
def test_suggested_renames_load_resnet_into_sequential(resnet, child_count):
    model = nn.Sequential(*list(pytest.importorskip("torchvision").models.resnet18().children())[:child_count])
    cs.load(model, resnet, rename=parse_options(capture_error_message(cs.load, model, resnet))["rename"])
    assert torch.equal(model.eval()(IMAGES), nn.Sequential(*list(resnet.children())[:child_count])(IMAGES))


@pytest.mark.parametrize("label_count", [1000, 10])
def test_suggested_renames_load_resnet_into_transformers(resnet, label_count):
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": label_count}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes)).eval()
    message = capture_error_message(cs.load, model, resnet)
    options = parse_options(message)
    assert options["rename"] == "auto"
    cs.load(model, resnet, rename="auto", exclude=None if label_count == 1000 else options["exclude"])
    features = nn.Sequential(*list(resnet.children())[:-1])(IMAGES)
    torch.testing.assert_close(model.resnet(IMAGES).pooler_output, features)
    assert torch.equal(model.classifier[1].weight, resnet.fc.weight) == (label_count == 1000)


def test_suggested_renames_include_prefix_swap_matches():
    timm = pytest.importorskip("timm")
    source = timm.create_model("convnext_atto")
    model = timm.create_model("convnext_atto", features_only=True)
    cs.load(model, source, rename=parse_options(capture_error_message(cs.load, model, source))["rename"])
    assert torch.equal(model(IMAGES)[-1], source.forward_features(IMAGES))


def test_suggested_renames_renumber_whole_sequential():
    source = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4))
    cs.load(model, source, rename=parse_options(capture_error_message(cs.load, model, source))["rename"])
    assert torch.equal(model(torch.ones(4)), source(torch.ones(4)))


def test_suggested_renames_include_user_rules():
    source = nn.ModuleDict({"first": nn.Linear(2, 3), "second": nn.Linear(3, 4)})
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    rename = parse_options(capture_error_message(cs.load, model, source, rename={"first": "0"}))["rename"]
    assert rename == {"first": "0", "second": "1"}
