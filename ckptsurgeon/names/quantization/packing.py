"""The packed formats that a library can decode, and what a checkpoint's names and config declare about a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from ckptsurgeon.text import truncate_middle
lazy from ckptsurgeon.names.quantization.declarations import Declarations

# transformers' GPT-2 family has `Conv1D` layers with these names. It transposes their weights for bitsandbytes.
CONV1D_MODEL_TYPES = ("clvp", "clvp_decoder", "decision_transformer", "gpt2", "imagegpt", "openai-gpt")
CONV1D_MODULES = ("c_attn", "c_fc", "c_proj", "q_attn")
_MXFP4_EXPERT_LEAVES = ("gate_up_proj_blocks", "down_proj_blocks")


class PackedFormat(Enum):
    BITSANDBYTES_4BIT = auto()
    BITSANDBYTES_8BIT = auto()
    PACKED_INTEGERS = auto()  # compressed-tensors' `pack-quantized`
    COMPRESSED_MXFP4 = auto()  # compressed-tensors' `mxfp4-pack-quantized`
    MXFP4_EXPERTS = auto()  # gpt-oss's experts, as transformers saves them


_QUANT_METHODS = {
    PackedFormat.BITSANDBYTES_4BIT: "bitsandbytes",
    PackedFormat.BITSANDBYTES_8BIT: "bitsandbytes",
    PackedFormat.PACKED_INTEGERS: "compressed-tensors",
    PackedFormat.COMPRESSED_MXFP4: "compressed-tensors",
    PackedFormat.MXFP4_EXPERTS: "mxfp4",
}


@dataclass(frozen=True)
class Packing:
    """The format of one packed weight. `packed_layouts` validates its tensors."""

    format: PackedFormat
    keys: tuple[str, ...]  # the format's name for each of the weight's `scales`, which a rename does not change
    problem: str = ""  # why the weight cannot be decoded
    is_transposed: bool = False  # whether the codes store the transpose of the model's weight
    schemes: Sequence[Mapping[str, Any]] = ()  # the weight schemes of compressed-tensors' config


def with_declarations(packing: Packing, codes: str, declarations: Declarations) -> Packing:
    """Return `packing` with the settings that `declarations` have for the weight whose codes are named `codes`."""
    method = _QUANT_METHODS[packing.format]
    unknown = declarations.find_unknown_packed_setting(codes, method)
    if unknown:
        return replace(packing, problem=f"{truncate_middle(unknown, 200)} is not supported")
    module, _, leaf = codes.rpartition(".")
    if method == "compressed-tensors":
        return replace(packing, schemes=declarations.get_weight_schemes(codes))
    if method == "mxfp4" and leaf not in _MXFP4_EXPERT_LEAVES:
        return replace(packing, problem="its axis order is known only for the experts of gpt-oss")
    if method == "bitsandbytes" and module.removesuffix(".base_layer").rpartition(".")[2] in CONV1D_MODULES:
        return _with_conv1d_orientation(packing, declarations.config)
    return packing


def _with_conv1d_orientation(packing: Packing, config: Mapping[str, Any]) -> Packing:
    """Determine from `config` whether a layer is a `Conv1D`. Other models use the same names for linear layers."""
    sections = [config, *(section for section in config.values() if isinstance(section, Mapping))]
    if any(section.get("model_type") in CONV1D_MODEL_TYPES for section in sections):
        return replace(packing, is_transposed=True)
    if "model_type" in config and "auto_map" not in config:
        return packing
    problem = "it may be a Conv1D, which is stored transposed, and only the config of a transformers model shows that"
    return replace(packing, problem=problem)
