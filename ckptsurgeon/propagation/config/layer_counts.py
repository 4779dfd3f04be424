"""Updates the counts of layers, experts and blocks in a config after `layers` and `duplicate`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.keys import find_module_counts, infer_tower, is_expert_count_key
from ckptsurgeon.names.layers import Layer, find_layer_numbers, parse_layer, strip_layer_prefix
from ckptsurgeon.propagation.config.model_edit import LayerList, ModelEdit

_STANDARD_COUNT_KEY = re.compile(
    r"num_hidden_layers|n_layers?|num_layers|n_blocks|depth|(num_)?(en|de)coder_(hidden_)?layers"
)
_PER_STAGE_KEY = re.compile(r"(\w+_)?depths|num_blocks|num_block_repeats")

type _InnerLengths = Mapping[tuple[str, str], list[int]]
"""For each list of lists, by its outer and inner prefix, the length of each inner list."""


def propagate_layer_counts(edit: ModelEdit, old_settings: Mapping[str, Any], config: dict[str, Any]) -> list[str]:
    """Set each count in `config` to the new length of its list, and return the changed keys.

    A count that may belong to several lists is not changed. Validation then asks the user for it.
    """
    new_values = _compute_layer_counts(edit, find_module_counts(old_settings))
    new_values |= _compute_inner_counts(edit, old_settings)
    if all(value == old_settings[key] for key, value in new_values.items()):
        return []
    sections_by_path = dict(iter_config_sections(config))
    changed_keys = []
    for key, value in new_values.items():
        path, dot, leaf = key.rpartition(".")
        section = sections_by_path.get(path + dot, config)  # a flat config has its text model's keys at the top level
        written_key = leaf if section is config else key
        if written_key in edit.set_keys:
            continue
        if value != old_settings[key]:
            section[leaf] = value
            changed_keys.append(written_key)
        elif path + dot in sections_by_path:
            # An unchanged count is written too: T5 takes its decoder's from the encoder's if the file lacks it.
            section[leaf] = value
    return changed_keys


def _compute_layer_counts(edit: ModelEdit, old_counts: Mapping[str, int]) -> dict[str, int]:
    lists_by_key = {key: _find_layer_lists_for_key(edit, key, count) for key, count in old_counts.items()}
    matched_prefixes = [layers.prefix for layer_lists in lists_by_key.values() for layers in layer_lists]
    # A nonstandard key may have the same value by chance, so it is used only if no other key matches its lists.
    exclusive_keys = [
        key
        for key, layer_lists in lists_by_key.items()
        if all(matched_prefixes.count(layers.prefix) == 1 for layers in layer_lists)
    ]
    standard_keys = [key for key in lists_by_key if _STANDARD_COUNT_KEY.fullmatch(key.rpartition(".")[2])]
    new_counts = {}
    for key in exclusive_keys + standard_keys:
        lengths = {len(layers.source_numbers) for layers in lists_by_key[key]}
        if len(lengths) == 1:
            new_counts[key] = lengths.pop()
    return new_counts


def _find_layer_lists_for_key(edit: ModelEdit, key: str, count: int) -> list[LayerList]:
    """Find the layer lists that `key` counts. A generic `key` counts only the encoder if a decoder key exists."""
    layer_lists = edit.find_counted_lists(key, count)
    matches_both_sides = {infer_tower(layers.prefix).side for layers in layer_lists} == {"encoder", "decoder"}
    has_decoder_key = any(
        infer_tower(other_key).side == "decoder" for other_key in find_module_counts(edit.before.config or {})
    )
    if matches_both_sides and has_decoder_key and not infer_tower(key).side:
        return [layers for layers in layer_lists if infer_tower(layers.prefix).side == "encoder"]
    return layer_lists


def _compute_inner_counts(edit: ModelEdit, old_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Compute the settings that count within each layer: its experts, or its blocks, like the `depths` of ResNet."""
    old_lengths = _compute_inner_list_lengths(edit.before.tensors)
    new_lengths = _compute_inner_list_lengths(edit.after.tensors)
    old_expert_counts = _collect_expert_counts(old_lengths)
    new_expert_counts = _collect_expert_counts(new_lengths)
    new_values: dict[str, Any] = {}
    if len(new_expert_counts) == 1:
        for key, count in find_module_counts(old_settings).items():
            if is_expert_count_key(key) and old_expert_counts == {count}:
                new_values[key] = min(new_expert_counts)
    for key, value in old_settings.items():
        if not _PER_STAGE_KEY.fullmatch(key.rpartition(".")[2]):
            continue
        matches = [prefixes for prefixes, lengths in old_lengths.items() if lengths == value]
        if len(matches) == 1 and len(new_lengths.get(matches[0], ())) == len(value):
            new_values[key] = new_lengths[matches[0]]
    return new_values


def _collect_expert_counts(inner_lengths: _InnerLengths) -> set[int]:
    expert_counts: set[int] = set()
    for (_, inner_prefix), lengths in inner_lengths.items():
        if inner_prefix.endswith(".experts."):
            expert_counts.update(lengths)
    return expert_counts


def _compute_inner_list_lengths(names: Iterable[str]) -> _InnerLengths:
    names_by_layer: dict[Layer, list[str]] = defaultdict(list)
    for name in names:
        layer = parse_layer(name)
        if layer is not None:
            names_by_layer[layer].append(strip_layer_prefix(name))
    lengths = defaultdict(list)
    for (outer_prefix, _), inner_names in sorted(names_by_layer.items()):
        for inner_prefix, numbers in find_layer_numbers(inner_names).items():
            lengths[outer_prefix, inner_prefix].append(len(numbers))
    return lengths
