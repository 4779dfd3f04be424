"""`on_mismatch="interpolate"` between patch grids that models and configs declare. timm is the oracle."""

import pytest
import torch
from helpers import raises_surgery_error

import ckptsurgeon as cs

timm = pytest.importorskip("timm")


def build_vit(image_size, **arguments):
    return timm.models.VisionTransformer(img_size=image_size, embed_dim=8, depth=1, num_heads=1, **arguments)


def resample_with_timm(source, model):
    return timm.layers.resample_abs_pos_embed(
        source.pos_embed,
        new_size=model.patch_embed.grid_size,
        old_size=source.patch_embed.grid_size,
        num_prefix_tokens=0 if model.no_embed_class else model.num_prefix_tokens,
    )


@pytest.mark.parametrize("arguments", [{}, {"reg_tokens": 4}, {"no_embed_class": True}])
@pytest.mark.parametrize("image_size", [384, 96, (256, 128), (288, 512), (128, 512)])
def test_interpolation_from_square_state_dict_matches_timm(image_size, arguments):
    source = build_vit(224, **arguments)
    model = build_vit(image_size, **arguments)
    cs.load(model, source.state_dict(), on_mismatch="interpolate")
    torch.testing.assert_close(model.pos_embed, resample_with_timm(source, model))


@pytest.mark.parametrize(("source_size", "model_size"), [((288, 512), 224), (224, (112, 448)), ((64, 32), (32, 64))])
def test_interpolation_uses_source_model_grid(source_size, model_size):
    source = build_vit(source_size)
    model = build_vit(model_size)
    cs.load(model, source, on_mismatch="interpolate")
    torch.testing.assert_close(model.pos_embed, resample_with_timm(source, model))


def test_interpolation_copies_table_if_grids_are_equal():
    source = build_vit((288, 512))
    model = build_vit((288, 512))
    cs.load(model, source, on_mismatch="interpolate")
    assert torch.equal(model.pos_embed, source.pos_embed)


def test_interpolation_rejects_undeclared_non_square_grid():
    model = build_vit(224)
    with raises_surgery_error("8 patches do not form a square", model):
        cs.load(model, build_vit((64, 32)).state_dict(), on_mismatch="interpolate")


def test_interpolation_rejects_different_class_token_count():
    model = build_vit(64)
    with raises_surgery_error("number of class tokens", model):
        cs.load(model, build_vit(32, reg_tokens=4), on_mismatch="interpolate")


def test_interpolation_uses_grid_from_timm_directory():
    arguments = {"embed_dim": 6, "depth": 1}
    source = timm.create_model("vit_tiny_patch16_224", img_size=(32, 128), **arguments)
    model = timm.create_model("vit_tiny_patch16_224", **arguments)
    timm.models._hub.save_for_hf(source, "source", model_args={"img_size": (32, 128)}, safe_serialization=True)
    cs.load(model, "source", on_mismatch="interpolate")
    torch.testing.assert_close(model.pos_embed, resample_with_timm(source, model))


def test_interpolation_matches_transformers_for_model_and_directory():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    source = transformers.ViTModel(transformers.ViTConfig(image_size=48, **sizes)).eval()
    model = transformers.ViTModel(transformers.ViTConfig(image_size=(32, 128), **sizes)).eval()
    model.save_pretrained("model")
    cs.load(model, source, on_mismatch="interpolate")
    images = torch.randn(1, 3, 32, 128)
    expected = source(images, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(model(images).last_hidden_state, expected)
    copied = cs.open("model").copy_from(source, on_mismatch="interpolate")
    assert torch.equal(copied["embeddings.position_embeddings"], model.embeddings.position_embeddings)
