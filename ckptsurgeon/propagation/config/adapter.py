"""Updates the modules, ranks and alphas that a LoRA adapter declares."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.lora_factors import (
    RankResized,
    find_factor_pairs,
    get_alpha_rank,
    get_module_name,
    get_original_rank,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step, is_command_line
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.libraries.diffusers_api import LORA_METADATA
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import ElementwiseTensor


def propagate_lora_ranks(index: Index) -> Index:
    """Rescale each module's `alpha` tensor with its rank. Raises if the two factors of a module no longer match."""
    alphas = {}
    for (module, _), pair in find_factor_pairs(index).items():
        is_reshaped = any(callable(step) for name in pair.values() for step in index.lineages[name].steps)
        if len(pair) < 2 or not is_reshaped:
            continue
        _validate_factor_shapes(index, pair["A"], pair["B"])
        rank = index.shapes[pair["A"]][0]
        is_metadata_unchanged = index.metadata.get(LORA_METADATA, "") == index.original.metadata.get(LORA_METADATA)
        if is_metadata_unchanged and rank != get_original_rank(index, pair["A"]):
            raise SurgeryError(
                f"The metadata of {index.label} stores the old rank of {escape_control_characters(module)}.",
                f"Add {format_step('set', f'metadata.{LORA_METADATA}', 'JSON')}, with the new r and lora_alpha.",
            )
        alpha_name = f"{module}.alpha"
        rank_ratio = rank / (get_alpha_rank(index, alpha_name, pair["A"]) or 1) if alpha_name in index.tensors else 1
        if rank_ratio != 1:
            alpha = cast_lazy_tensor(index.tensors[alpha_name].data, FLOAT32, alpha_name)
            alphas[alpha_name] = ElementwiseTensor(FLOAT32, [alpha], partial(np.multiply, np.float32(rank_ratio)))
    return index.with_data(alphas, ValueChange.BLENDED) if alphas else index


def _validate_factor_shapes(index: Index, name_a: str, name_b: str) -> None:
    shape_a = index.tensors[name_a].data.shape
    shape_b = index.tensors[name_b].data.shape
    description = (
        f"{escape_control_characters(name_a)} is {shape_a} and {escape_control_characters(name_b)} is {shape_b}"
    )
    if len(shape_a) != len(shape_b):
        raise SurgeryError(f"{description}, but LoRA factors must have the same number of dimensions.")
    if shape_a[0] != shape_b[1]:
        dim_option = "--dim 1" if is_command_line.get() else "dim=1"
        raise SurgeryError(
            f"{description}, so their ranks differ.",
            f"Apply the same edit to the rows of A and, with {dim_option}, to the columns of B.",
        )


def propagate_to_adapter_config(edit: ModelEdit, config: dict[str, Any]) -> list[str]:
    """Update the modules and ranks in peft's `config`. Returns notes for the report."""
    old_ranks = get_module_ranks(edit.before)
    new_ranks = get_module_ranks(edit.after)
    source_modules = _map_source_modules(edit)
    _update_non_lora_modules(edit, config)
    _validate_dora_magnitudes(edit.after, config)
    is_module_lora = config.get("peft_type") == "LORA" and not config.get("target_parameters")
    if new_ranks == old_ranks and all(module == source for module, source in source_modules.items()):
        if is_module_lora:
            _validate_declared_ranks(config, new_ranks)
        return []
    if not is_module_lora:
        old_ranks, new_ranks = _get_ranks_per_expert(edit, old_ranks, new_ranks)
    if new_ranks.keys() != old_ranks.keys():
        peft_api.set_target_modules(config, new_ranks)

    is_alpha_set_by_user = edit.has_new_config or bool(edit.set_keys & {"lora_alpha", "alpha_pattern"})
    alphas = {}
    for module, rank in new_ranks.items():
        source = source_modules.get(module, module)
        old_rank = old_ranks.get(source) or peft_api.get_lora_rank(config, module)
        alphas[module] = _rescale_alpha(config, source, 1 if is_alpha_set_by_user else rank / (old_rank or rank))
    peft_api.set_module_settings(config, new_ranks, alphas)
    note = f"updated the config to r = {config['r']} and lora_alpha = {config['lora_alpha']:g}"
    return [note if is_alpha_set_by_user else f"{note}, which preserves the scaling"]


def _get_ranks_per_expert(
    edit: ModelEdit, old_row_counts: Mapping[str, int], new_row_counts: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the old and the new rank of each module or parameter of an adapter whose factors may stack experts.

    Raises unless `resize config.r` accounts for the new row counts of the A factors.
    """
    config = edit.before.config or {}
    resizes = [change for change in edit.checkpoint.changes if isinstance(change, RankResized)]
    if resizes and old_row_counts.keys() == new_row_counts.keys():
        modules = {name: module for module in old_row_counts for name in peft_api.list_setting_names(config, module)}
        old_ranks = {name: peft_api.get_lora_rank(config, name) for name in modules}
        new_ranks = {
            name: old_ranks[name] * new_row_counts[module] / old_row_counts[module] for name, module in modules.items()
        }
        if all(rank in resizes[-1].ranks for rank in new_ranks.values()):
            return old_ranks, {name: int(rank) for name, rank in new_ranks.items()}
    raise SurgeryError(
        f"Cannot update the config of {edit.after.label}: expected peft_type 'LORA' and no target_parameters, "
        f"got peft_type {config.get('peft_type')!r} and target_parameters {config.get('target_parameters')!r}.",
        f"Merge the adapter first, or edit its weights file alone with {format_option('keep_config')}, "
        "and update the config manually.",
    )


def get_module_ranks(index: Index) -> dict[str, int]:
    a_factors = (pair["A"] for pair in find_factor_pairs(index).values() if "A" in pair)
    return {get_module_name(name): index.tensors[name].data.shape[0] for name in a_factors}


def _map_source_modules(edit: ModelEdit) -> dict[str, str]:
    """Map each LoRA module to the module that it was derived from. Raises if a module has only one factor."""
    pairs = find_factor_pairs(edit.after).values()
    unpaired = [name for pair in pairs if len(pair) == 1 for name in pair.values()]
    if unpaired:
        raise SurgeryError(
            f"The LoRA factor {format_name_list(unpaired)} would lack its other factor.",
            "Select both factors of each module.",
        )
    source_modules = {}
    for pair in pairs:
        source_names = edit.source_names[pair["A"]]
        if source_names:
            source_modules[get_module_name(pair["A"])] = get_module_name(source_names[0])
    return source_modules


def _rescale_alpha(config: Mapping[str, Any], module: str, rank_ratio: float) -> float:
    """Return the alpha that preserves the scaling of `module` when its rank is multiplied by `rank_ratio`."""
    multiplier = math.sqrt(rank_ratio) if config.get("use_rslora") else rank_ratio
    return peft_api.get_lora_alpha(config, module) * multiplier


def _validate_declared_ranks(config: Mapping[str, Any], ranks: Mapping[str, int]) -> None:
    for module, rank in ranks.items():
        declared_rank = peft_api.get_lora_rank(config, module)
        if declared_rank != rank:
            raise SurgeryError(
                f"The config would declare rank {declared_rank} for {escape_control_characters(module)}, "
                f"but its factors have rank {rank}.",
                "Resize the factors instead, which also updates the config.",
            )


def _validate_dora_magnitudes(index: Index, config: Mapping[str, Any]) -> None:
    magnitude_count = sum("lora_magnitude_vector" in name for name in index.tensors)
    if not config.get("use_dora"):
        return
    module_count = len(find_factor_pairs(index))
    if magnitude_count < module_count:
        raise SurgeryError(
            f"{index.label} sets use_dora, but would have {magnitude_count} magnitudes for {module_count} modules.",
            "Select all tensors of each module.",
        )


def _update_non_lora_modules(edit: ModelEdit, config: dict[str, Any]) -> None:
    """Update `modules_to_save` and `trainable_token_indices`. peft fails on a listed module that the file lacks."""

    def is_removed(substring: str) -> bool:
        return _has_name_containing(edit.before, substring) and not _has_name_containing(edit.after, substring)

    suffixes = config.get("modules_to_save")
    if isinstance(suffixes, list):
        new_suffixes = [new for suffix in suffixes for new in _translate_module_suffix(edit, str(suffix))]
        config["modules_to_save"] = new_suffixes or None
    if "trainable_token_indices" not in config:
        return
    indices = config["trainable_token_indices"]
    if isinstance(indices, dict):
        indices = {module: rows for module, rows in indices.items() if not is_removed(f"{module}.token_adapter.")}
    config["trainable_token_indices"] = None if is_removed(".trainable_tokens_delta") else indices or None


def _translate_module_suffix(edit: ModelEdit, suffix: str) -> list[str]:
    """Return the items that replace `suffix`, an item of `modules_to_save` that matches the end of module names."""
    substring = f"{suffix}."
    if not _has_name_containing(edit.before, substring):
        return [suffix]
    new_suffixes = [suffix] if _has_name_containing(edit.after, substring) else []
    for name, source_names in edit.source_names.items():
        if source_names and substring in source_names[0] and substring not in name and not parse_lora_factor_name(name):
            name_in_module = source_names[0].rpartition(substring)[2]
            new_suffixes.append(name.removeprefix(peft_api.SAVED_PREFIX).rsplit(".", name_in_module.count(".") + 1)[0])
    return list(dict.fromkeys(new_suffixes))


def _has_name_containing(index: Index, substring: str) -> bool:
    return any(substring in name for name in index.tensors)
