"""The scaling of an adapter's layers while edits change their ranks.

A single file declares it in `alpha` tensors or in its metadata, which `declare_scalings` updates at once. The config of
a directory is updated by the save, so until then its alphas refer to the original ranks.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.lora_factors import AlphaRescaled, get_alpha_rank, get_module_name, get_original_rank
from ckptsurgeon.edits.lora.adapter import Adapter, LoraLayer, read_adapter
from ckptsurgeon.edits.lora.single_file import apply_metadata_config, read_metadata_settings
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.libraries.diffusers_api import LORA_METADATA
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.dtypes import FLOAT32

_KOHYA_RANK = "ss_network_dim"
_KOHYA_ALPHA = "ss_network_alpha"
_KOHYA_MIXED_VALUE = "Dynamic"  # the value of those keys if the modules differ


def read_scaled_adapter(index: Index) -> Adapter:
    """Read the adapter `index`. Raises unless it declares the scaling of each layer."""
    adapter = read_adapter(index)
    if not adapter.config:
        apply_metadata_config(adapter, index.metadata)
    return adapter


def get_scaling(index: Index, layer: LoraLayer, rank: int) -> float:
    """Return the multiplier of `B @ A` that `layer` has when `index` is saved with `rank` for that layer."""
    a_name = layer.names["A"]
    if "alpha" in layer.parts:
        return layer.get_scaling(get_alpha_rank(index, layer.names["alpha"], a_name), layer.module)
    if not layer.config:
        return 1.0
    if not index.config:
        declared_rank = peft_api.get_lora_rank(layer.config, layer.module.removeprefix(layer.config_prefix))
        return layer.get_scaling(declared_rank, layer.module)
    original_names = index.lineages[a_name].original_names if a_name in index.tensors else []
    module = get_module_name(original_names[0]) if original_names else layer.base_module
    if _is_alpha_set_by_user(index):
        return layer.get_scaling(rank, module)
    if original_names:
        return layer.get_scaling(get_original_rank(index, a_name), module)
    return layer.get_scaling(peft_api.get_lora_rank(layer.config, module), module)


def _is_alpha_set_by_user(index: Index) -> bool:
    key_lists = [change.keys for change in index.changes if isinstance(change, ConfigSet)]
    return any(not keys or not {"lora_alpha", "alpha_pattern"}.isdisjoint(keys) for keys in key_lists)


def declare_scalings(index: Index, layers: Sequence[LoraLayer], scalings: Mapping[str, float]) -> Index:
    """Return the single file `index`, in which all `layers` have the `scalings` (by module) at their current ranks."""
    ranks = {layer.module: index.shapes[layer.names["A"]][0] for layer in layers}
    alphas = {}
    steps = {}
    for layer in layers:
        if "alpha" in layer.names:
            name = layer.names["alpha"]
            rank = ranks[layer.module]
            alphas[name] = build_constant_tensor(scalings[layer.module] * rank, FLOAT32, index.shapes[name], name)
            steps[name] = AlphaRescaled(rank)
    metadata = dict(index.metadata)
    if LORA_METADATA in metadata:
        settings = read_metadata_settings(metadata, index.label)
        metadata[LORA_METADATA] = json.dumps(settings | _build_settings(settings, layers, ranks, scalings), indent=2)
    kohya_values: dict[str, set[float]] = {
        _KOHYA_RANK: set(ranks.values()),
        _KOHYA_ALPHA: {scalings[module] * rank for module, rank in ranks.items()},
    }
    for key, values in kohya_values.items():
        if key in metadata:
            metadata[key] = f"{max(values):g}" if len(values) == 1 else _KOHYA_MIXED_VALUE
    return index.with_data(alphas, steps).with_changes(metadata=metadata)


def _build_settings(
    old_settings: Mapping[str, Any],
    layers: Sequence[LoraLayer],
    ranks: Mapping[str, int],
    scalings: Mapping[str, float],
) -> dict[str, Any]:
    """Return the keys of diffusers' metadata that declare the modules, ranks and alphas of each component."""
    modules_by_prefix = defaultdict(list)
    for layer in layers:
        modules_by_prefix[layer.config_prefix].append(layer.module)
    settings: dict[str, Any] = {}
    for module_prefix, modules in modules_by_prefix.items():
        key_prefix = "" if "lora_alpha" in old_settings else module_prefix
        is_rank_stabilized = old_settings.get(f"{key_prefix}use_rslora")
        local_ranks = {}
        local_alphas = {}
        for module in modules:
            local_name = module.removeprefix(module_prefix)
            rank = ranks[module]
            local_ranks[local_name] = rank
            local_alphas[local_name] = scalings[module] * (math.sqrt(rank) if is_rank_stabilized else rank)
        config: dict[str, Any] = {}
        peft_api.set_target_modules(config, local_ranks)
        peft_api.set_module_settings(config, local_ranks, local_alphas)
        settings |= {key_prefix + key: value for key, value in config.items()}
    return settings
