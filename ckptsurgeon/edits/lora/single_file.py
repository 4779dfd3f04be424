"""The LoRAs that diffusers and kohya's scripts save as one file: their settings, and their names in the base."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.lora.adapter import Adapter, LoraLayer
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.libraries.diffusers_api import LORA_METADATA
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG, SAVED_PREFIX
from ckptsurgeon.names.folding import format_name_list

_DENOISER = "the denoiser"
_COMPONENTS = {  # a name prefix in an adapter or a checkpoint -> the pipeline component
    r"lora_(unet|transformer)_|(unet|transformer|(model\.)?diffusion_model)\.": _DENOISER,
    r"lora_te1?_|(text_encoder|(cond_stage_model|conditioner\.embedders\.0)\.transformer)\.": "text_encoder",
    r"lora_te2_|text_encoder_2\.": "text_encoder_2",
}
_ORIGINAL_LEAVES = {  # in the original Stable Diffusion UNet -> in diffusers
    "in_layers_2": "conv1", "out_layers_3": "conv2", "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut", "in_layers_0": "norm1", "out_layers_0": "norm2", "out_0": "conv_norm_out",
    "input_blocks_0_0": "conv_in", "out_2": "conv_out", "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2", "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}  # fmt: skip
_ORIGINAL_LEAF = re.compile(rf"(?:^|(?<=[0-9]_))(?:{'|'.join(_ORIGINAL_LEAVES)})$")
_FIRST_BLOCK_RESNET = re.compile(r"down_blocks_0_resnets_[0-9]+_conv1")
_ORIGINAL_DOWNSAMPLER = re.compile(r"input_blocks_([1-9][0-9]{0,3})_0_op")
_STANDARD_RESNET_COUNT = 2  # in each level of the UNet of every Stable Diffusion release


def read_metadata_settings(metadata: Mapping[str, str], label: str) -> dict[str, Any]:
    """Return the peft settings that diffusers records in `metadata`. In a pipeline, a key starts with a component."""
    with translate_parse_errors(label, "its metadata"):
        return dict(json.loads(metadata.get(LORA_METADATA, "{}")).items())


def apply_metadata_config(adapter: Adapter, metadata: Mapping[str, str]) -> None:
    """Set the config of each layer of `adapter` to the peft config that diffusers records in `metadata`, if any.

    Otherwise the layer's `alpha` tensor applies, or a scaling of 1. That would be wrong for a file that peft wrote,
    so such a file is rejected.
    """
    settings = read_metadata_settings(metadata, adapter.label)
    unprefixed_config = settings if "lora_alpha" in settings else {}
    for layer in adapter.layers:
        prefix = layer.module.partition(".")[0] + "."
        prefixed_config = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        component, _ = _split_component(layer.module)
        layer.config = prefixed_config or unprefixed_config
        layer.config_prefix = prefix if prefixed_config or component else ""
        if layer.has_factors and not layer.config and "alpha" not in layer.parts and component is None:
            raise SurgeryError(
                f"{adapter.label} was passed without an {ADAPTER_CONFIG}, so its LoRA scaling is unknown.",
                "Pass the directory that peft's save_pretrained wrote.",
            )


def get_module_key(module: str) -> tuple[str | None, str]:
    """Return a key that is equal for all names of one module: kohya's, diffusers' and the original UNet's."""
    component, local_name = _split_component(module)
    return component, _to_diffusers_name(_flatten_name(local_name), _STANDARD_RESNET_COUNT)


def get_naming_style(layer: LoraLayer) -> tuple[bool, ...]:
    """Return the traits of the names of `layer` by which a loader detects the format of an entire file."""
    name = layer.names["A"]
    return (
        name.startswith("lora_"),
        name.startswith(SAVED_PREFIX),
        "diffusion_model." in name,
        name.endswith("down.weight"),
    )


def find_base_weights(adapter: Adapter, index: Index) -> dict[str, str]:
    """Return, for each module of `adapter`, the name of its weight in `index`."""
    lookup = _WeightLookup(index)
    weight_names = {}
    missing = []
    for layer in adapter.layers:
        name = lookup.find_weight(layer.module)
        if name is None:
            missing.append(layer.module)
        else:
            weight_names[layer.module] = name
    if missing:
        raise SurgeryError(
            f"{index.label} lacks {format_name_list(missing, 2)}, which the adapter changes.",
            "Pass the full pipeline or model that the adapter was trained on. If the base is correct, "
            "the adapter names or fuses its layers differently: load it in diffusers, and use fuse_lora.",
        )
    if len(set(weight_names.values())) < len(weight_names):
        raise SurgeryError(
            f"{adapter.label} changes several models, but {index.label} is a single model.", "Pass the full pipeline."
        )
    return weight_names


class _WeightLookup:
    """A checkpoint's weight names, by pipeline component and flat module name.

    kohya's names have underscores instead of dots, so both sides are compared in that flat form. Either side may have
    the names of the original UNet, so those are converted to diffusers' names.
    """

    def __init__(self, index: Index) -> None:
        # A tensor that is not a module's weight, such as `modulation`, can have a `.diff` under its own name.
        modules = {name: name.removesuffix(".weight") for name in index.tensors if not name.endswith(".bias")}
        self._names: dict[tuple[str | None, str], str] = {}
        weight_components = set()
        for name, module in modules.items():
            component, local_name = _split_component(module)
            if name != module:
                self._names[component, _flatten_name(local_name)] = name
                weight_components.add(component)
            else:
                self._names.setdefault((component, _flatten_name(local_name)), name)
        self._is_single_model = None in weight_components and not any(part.prefix for part in list_components(index))
        if self._is_single_model:  # such as a UNet alone
            for name, module in reversed(modules.items()):
                self._names.setdefault((None, _flatten_name(module)), name)
        self._resnet_count = _count_resnets([flat_name for _, flat_name in self._names])
        for (component, flat_name), name in list(self._names.items()):
            self._names.setdefault((component, _to_diffusers_name(flat_name, self._resnet_count)), name)

    def find_weight(self, adapter_module: str) -> str | None:
        component, local_name = _split_component(adapter_module)
        flat_name = _flatten_name(local_name)
        components = [component, None] if self._is_single_model else [component]
        flat_names = [flat_name, _to_diffusers_name(flat_name, self._resnet_count)]
        return next((self._names[key] for key in product(components, flat_names) if key in self._names), None)


def _count_resnets(flat_names: Sequence[str]) -> int:
    """Return the number of resnets in each level of the encoder of the UNet that has `flat_names`."""
    downsamplers = [int(match[1]) for match in map(_ORIGINAL_DOWNSAMPLER.fullmatch, flat_names) if match]
    if downsamplers:
        return min(downsamplers) - 1  # input block 0 is `conv_in`
    return sum(bool(_FIRST_BLOCK_RESNET.fullmatch(name)) for name in flat_names) or _STANDARD_RESNET_COUNT


def _split_component(name: str) -> tuple[str | None, str]:
    """Split `name` into its pipeline component, or None, and the name within that component."""
    for prefix_pattern, component in _COMPONENTS.items():
        match = re.match(prefix_pattern, name)
        if match:
            return component, name[match.end() :]
    return None, name


def _flatten_name(module: str) -> str:
    """Replace dots with underscores, and normalise the names that differ between library versions."""
    flat_name = module.replace(".", "_").removeprefix("text_model_")
    if flat_name.endswith("to_out_0"):
        return flat_name.removesuffix("_0")
    return re.sub(r"(?<=self_attn_)to_(q|k|v|out)$", r"\1_proj", flat_name)


def _to_diffusers_name(flat_name: str, resnet_count: int) -> str:
    """Convert `flat_name` from the original UNet to diffusers. A level has `resnet_count` resnets and a resampler."""
    flat_name = _ORIGINAL_LEAF.sub(lambda match: _ORIGINAL_LEAVES[match[0]], flat_name)
    match = re.fullmatch(r"middle_block_([012])_(.+)", flat_name)
    if match:
        layer = ("resnets_0", "attentions_0", "resnets_1")[int(match[1])]
        return f"mid_block_{layer}_{match[2]}"
    match = re.fullmatch(r"(input|output)_blocks_([0-9]{1,4})_([0-9])_(.+)", flat_name)
    if not match:
        return flat_name
    side, block_number, layer_number, leaf = match.groups()
    direction = "down" if side == "input" else "up"
    first_block_number = 1 if side == "input" else 0  # input block 0 is `conv_in`
    level, layer_index = divmod(int(block_number) - first_block_number, resnet_count + 1)
    if leaf in ("op", "conv"):
        return f"{direction}_blocks_{level}_{direction}samplers_0_conv"
    container = "resnets" if layer_number == "0" else "attentions"
    return f"{direction}_blocks_{level}_{container}_{layer_index}_{leaf}"
