import pytest
import torch
from helpers import raises_surgery_error
from torch.nn import functional

import ckptsurgeon as cs


def interpolate_table(name, old_shape, new_shape, **extra_tensors):
    table = torch.randn(old_shape)
    edited = cs.open({name: torch.zeros(new_shape), **extra_tensors}).copy_from(
        {name: table}, only=name, on_mismatch="interpolate"
    )
    return table, edited[name]


def test_interpolation_preserves_trailing_rows_of_beit_table():
    transformers = pytest.importorskip("transformers")
    from transformers.models.beit.modeling_beit import BeitRelativePositionBias

    small, large = (BeitRelativePositionBias(transformers.BeitConfig(image_size=size)) for size in (64, 96))
    small.relative_position_bias_table.data.normal_()
    cs.load(large, small, on_mismatch="interpolate")
    torch.testing.assert_close(large((6, 6)), small((6, 6)))


def test_square_lengths_do_not_imply_image_grid():
    with raises_surgery_error("text positions or a square grid of patches"):
        interpolate_table("pos_emb", (1, 256, 8), (1, 1024, 8))
    for name, old_shape, new_shape in [
        ("text.pos_emb", (1, 256, 8), (1, 1024, 8)),
        ("positions.weight", (258, 8), (1026, 8)),
    ]:
        table, result = interpolate_table(name, old_shape, new_shape)
        expected = functional.interpolate(table.view(1, -1, 8).mT, new_shape[-2], mode="linear").mT
        torch.testing.assert_close(result, expected.reshape(new_shape))


def test_patch_embedding_implies_image_grid():
    table, result = interpolate_table("pos_embed", (1, 16, 8), (1, 36, 8), **{"stem.weight": torch.ones(8, 3, 4, 4)})
    expected = functional.interpolate(table.view(1, 4, 4, 8).permute(0, 3, 1, 2), (6, 6), mode="bicubic")
    torch.testing.assert_close(result, expected.flatten(2).mT)
