"""Settings of single-file LoRAs that depend on a component's prefix, or on a tensor's shape."""

import pytest
import torch
from safetensors.torch import save_file

import ckptsurgeon as cs


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_anchored_alpha_pattern_is_relative_to_component():
    diffusers = pytest.importorskip("diffusers")
    peft = pytest.importorskip("peft")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=[4, 4, 8], **sizes
    )
    model.save_pretrained("base")
    factors = {}
    for module, rank in {"to_q": 8, "to_k": 8, "to_v": 2}.items():
        factors[f"transformer.transformer_blocks.0.attn.{module}.lora_A.weight"] = torch.randn(rank, 32)
        factors[f"transformer.transformer_blocks.0.attn.{module}.lora_B.weight"] = torch.randn(32, rank)
    model.load_lora_adapter(factors, prefix="transformer", adapter_name="default")
    diffusers.FluxPipeline.save_lora_weights(
        "adapter",
        transformer_lora_layers=peft.get_peft_model_state_dict(model),
        transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
    )
    model.fuse_lora()
    model.unload_lora()
    merged = cs.open("base").merge_lora("adapter/pytorch_lora_weights.safetensors")
    torch.testing.assert_close(dict(merged), dict(model.state_dict()))


@pytest.mark.parametrize("shape", [(8, 8), (6, 8), (8, 8, 3, 3), (700, 500)])
@pytest.mark.parametrize("axis", [0, 1])
def test_dora_scale_axis_is_inferred_from_shape(shape, axis):
    weight = torch.randn(shape)
    down = torch.randn(2, *shape[1:])
    up = torch.randn(shape[0], 2, *[1] * len(shape[2:]))
    total = weight + (up.flatten(1) @ down.flatten(1)).view(shape)
    norms = torch.linalg.vector_norm(total, dim=[dim for dim in range(len(shape)) if dim != axis], keepdim=True)
    magnitude = torch.rand_like(norms) + 0.5
    parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(2.0), "dora_scale": magnitude}
    save_file({f"lora_unet_fc.{name}": part for name, part in parts.items()}, "dora.safetensors")
    merged = cs.open({"fc.weight": weight}).merge_lora("dora.safetensors")
    torch.testing.assert_close(merged["fc.weight"], total * magnitude / norms)
