"""The `on_mismatch` policies for kernels and matrices, against timm and against the adapted model's outputs."""

import pytest
import torch
from helpers import assert_same_tensors, build_net, build_tiny_model, copy_state_dict, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs

timm = pytest.importorskip("timm")

KERNEL_SIZES = st.tuples(st.integers(2, 16), st.integers(2, 16))


@given(KERNEL_SIZES, KERNEL_SIZES)
def test_patch_kernel_resampling_matches_timm(old_size, new_size):
    source = {"patch_embed.weight": torch.randn(4, 3, *old_size)}
    edited = cs.open({"patch_embed.weight": torch.zeros(4, 3, *new_size)}).copy_from(source, on_mismatch="interpolate")
    expected = timm.layers.resample_patch_embed(source["patch_embed.weight"], new_size)
    torch.testing.assert_close(edited["patch_embed.weight"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("image_size", "patch_size"), [(64, 8), ((32, 96), (8, 4)), (128, 32)])
def test_interpolation_of_vit_matches_timm_checkpoint_filter(image_size, patch_size):
    sizes = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    source = timm.models.VisionTransformer(img_size=64, **sizes)
    model = timm.models.VisionTransformer(img_size=image_size, patch_size=patch_size, **sizes)
    expected = timm.models.vision_transformer.checkpoint_filter_fn(source.state_dict(), model)
    cs.load(model, source, on_mismatch="interpolate")
    torch.testing.assert_close(dict(model.state_dict()), expected)


def test_interpolation_finds_patch_kernel_by_position_table():
    vit = pytest.importorskip("torchvision").models.VisionTransformer
    source = vit(32, 8, 1, 1, 8, 8)
    model = vit(32, 4, 1, 1, 8, 8).bfloat16()
    cs.load(model, source, on_mismatch="interpolate")
    expected = timm.layers.resample_patch_embed(source.conv_proj.weight, [4, 4])
    torch.testing.assert_close(model.conv_proj.weight, expected.bfloat16())


def test_interpolation_of_other_convolution_requires_rule():
    source = nn.Conv2d(3, 4, 4, stride=4)
    model = nn.Conv2d(3, 4, 8, stride=8)
    with raises_surgery_error("may not embed patches", model):
        cs.load(model, source, on_mismatch="interpolate")
    cs.load(model, source, on_mismatch={"weight": "interpolate"})
    patch = torch.randn(1, 3, 4, 4)
    resized_patch = nn.functional.interpolate(patch, 8, mode="bicubic", antialias=True)
    torch.testing.assert_close(model(resized_patch), source(patch))


@pytest.mark.parametrize(("old_count", "new_count", "image_channels"), [(3, 1, 1), (3, 2, 2), (3, 7, 7), (48, 16, 1)])
def test_channels_policy_matches_timm(old_count, new_count, image_channels):
    source = nn.Conv2d(old_count, 4, 3)
    model = nn.Conv2d(new_count, 4, 3)
    cs.load(model, source, on_mismatch="channels")
    torch.testing.assert_close(model.weight, timm.models.adapt_input_conv(image_channels, source.weight))


def test_channels_policy_adapts_each_pixel_of_space_to_depth_stem():
    source = nn.Sequential(timm.layers.SpaceToDepth(), nn.Conv2d(48, 4, 1))
    model = nn.Sequential(timm.layers.SpaceToDepth(), nn.Conv2d(96, 4, 1))
    cs.load(model, source, on_mismatch="channels")
    image = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(model(image.repeat(1, 2, 1, 1)), source(image))


def test_inflated_resnet_layer_gives_frame_output_on_static_video():
    models = pytest.importorskip("torchvision").models
    source = models.resnet18().layer1.eval()
    model = models.video.r3d_18().layer1.eval()
    rules = {"{i}.conv1": "{i}.conv1.0", "{i}.bn1": "{i}.conv1.1", "{i}.conv2": "{i}.conv2.0", "{i}.bn2": "{i}.conv2.1"}
    report = cs.load(model, source, rename=rules, on_mismatch="inflate")
    frame = torch.randn(1, 64, 4, 4)
    video = frame[:, :, None].expand(-1, -1, 9, -1, -1)
    torch.testing.assert_close(model(video)[:, :, 4], source(frame))  # zero padding does not affect the middle frame
    assert sum("inflated to a depth of 3" in note for note in report.notes) <= 2


@pytest.mark.parametrize(
    ("name", "new_shape"), [("conv.weight", (4, 3, 2, 5, 5)), ("conv.weight_mask", (4, 3, 2, 3, 3))]
)
def test_inflate_rejects_other_tensors(name, new_shape):
    with raises_surgery_error('"inflate" does not apply'):
        cs.open({name: torch.zeros(new_shape)}).copy_from({name: torch.ones(4, 3, 3, 3)}, on_mismatch="inflate")


def test_transpose_ports_gpt2_to_linear_layers():
    source = build_tiny_model("gpt2").eval()
    model = build_tiny_model("gpt2").eval()
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            model.set_submodule(name, nn.Linear(*module.weight.shape))
    with raises_surgery_error(r"square matrices transposed: transformer.h.\{0..3\}.attn.c_proj.weight", model):
        cs.load(model, source, on_mismatch="transpose")
    cs.load(model, source, on_mismatch={"transformer.h": "transpose"})
    token_ids = torch.randint(96, (1, 5))
    torch.testing.assert_close(model(token_ids).logits, source(token_ids).logits)


@pytest.mark.parametrize(
    ("policy", "new_shape", "adapt"),
    [("transpose", (3, 2), torch.t), ("inflate", (2, 3, 2, 1, 1), lambda old: torch.stack([old, old], 2) / 2)],
)
def test_cli_applies_policy(run, policy, new_shape, adapt):
    old = torch.randn(2, 3) if policy == "transpose" else torch.randn(2, 3, 1, 1)
    torch.save({"weight": old}, "source.pth")
    torch.save({"weight": torch.zeros(new_shape)}, "model.pth")
    run(f"copy source.pth model.pth --in-place --on-mismatch {policy}")
    assert torch.equal(torch.load("model.pth")["weight"], adapt(old))


def fill_with_mean_row(source, current):
    current[:] = source.mean(0)
    current[: len(source)] = source
    source.zero_()
    return current


def test_function_adapts_copies_of_both_tensors(device):
    source = build_net(3)
    source_state = copy_state_dict(source)
    model = build_net(5).to(device)
    before = copy_state_dict(model)
    cs.load(model, source, on_mismatch=fill_with_mean_row, dry_run=True)
    assert_same_tensors(model.state_dict(), before)
    cs.load(model, source, on_mismatch={"head": fill_with_mean_row})
    assert_same_tensors(source.state_dict(), source_state)
    expected = torch.cat([source.head.weight, source.head.weight.mean(0).expand(2, -1)])
    assert torch.equal(model.head.weight.cpu(), expected.cpu())


def test_function_gets_meta_tensor_from_meta_model():
    source = nn.Linear(4, 5)
    model = nn.Linear(4, 3, device="meta")
    with raises_surgery_error("returned a meta tensor"):
        cs.load(model, source, on_mismatch=lambda old, current: current)
    cs.load(model, source, on_mismatch=lambda old, current: old[-len(current) :])
    assert torch.equal(model.weight, source.weight[2:])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda old, current: old, r"function does not apply: it returned the shape \(3, 8\)"),
        (lambda old, current: None, "returned NoneType"),
        (lambda old: old, "failed on head.weight: TypeError"),
    ],
)
def test_function_error_precedes_any_write(function, message):
    model = build_net(5)
    with raises_surgery_error(message, model):
        cs.load(model, build_net(3), on_mismatch=function)


def test_on_missing_rejects_function():
    with raises_surgery_error("on_missing cannot be"):
        cs.load(build_net(), build_net(), on_missing=lambda old, current: old)
