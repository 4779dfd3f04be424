"""Small variants of a config that retain one axis at its full size."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptsurgeon.contents.config.axes import Axis
from ckptsurgeon.contents.config.axis_keys import (
    ACTIVE_EXPERTS_KEY,
    EXPERT_GROUPS_KEY,
    HEAD_COUNT_KEY,
    KEY_VALUE_HEADS_KEY,
    AxisKind,
    ModelSettings,
)
from ckptsurgeon.contents.config.keys import (
    LAYER_OVERRIDES,
    find_module_counts,
    is_expert_count_key,
    is_layer_number_list,
    is_per_layer_setting,
    is_token_id_key,
)

DEPTHS = (2, 4, 8, 16, math.inf)
"""The numbers of layers to try. A hybrid model needs several before it has each kind of layer."""

_WIDTH = 32
_HEAD_COUNT = 2
_EXPERT_COUNT = 4
_VOCABULARY_SIZE = 256
_WIDTH_KEY = re.compile(r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size)|d_model|n_embd|emb_dim|dim")
_INNER_WIDTH_KEY = re.compile(r"\w*(intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim|feed_?forward|lora_rank)\w*|dff")

type Settings = dict[str, Any]


def shrink_depth(settings: ModelSettings, depth: float) -> Settings:
    """Return the settings that retain the first `depth` layers of each list."""
    changes: Settings = {}
    for key, count in find_module_counts(settings.values).items():
        if "expert" in key or count <= depth:
            continue
        changes[key] = int(depth)
        path = key[: key.rfind(".") + 1]
        for other, value in settings.get_section(path).items():
            if is_layer_number_list(other.removeprefix(path), value, count):
                changes[other] = [number for number in value if number < depth]
            elif is_per_layer_setting(other.removeprefix(path), value, count):
                changes[other] = value[: int(depth)]
        changes |= _truncate_layer_overrides(settings, path, depth)
    return changes


def _truncate_layer_overrides(settings: ModelSettings, path: str, depth: float) -> Settings:
    overrides: dict[str, Settings] = {}
    for key, value in settings.values.items():
        match = re.fullmatch(rf"{re.escape(path)}{LAYER_OVERRIDES}\.([0-9]+)\.(\w+)", key)
        if match:
            overrides.setdefault(match[1], {})[match[2]] = value
    retained = {number: values for number, values in overrides.items() if int(number) < depth}
    return {path + LAYER_OVERRIDES: retained} if overrides else {}


def iter_width_settings(settings: ModelSettings, axis: Axis, new_count: int) -> Iterator[Settings]:
    """Yield settings that reduce the sizes other than `axis`, from the smallest model to the one that is unchanged.

    A config's sizes may depend on each other in any way, so the caller tries each result until one runs.
    """
    axis_keys = {*axis.keys.build_settings(axis.count, 0), *axis.keys.pinned_settings}
    sizes = {key: value for key, value in settings.values.items() if type(value) is int and key not in axis_keys}
    inner_sizes = _cap_sizes(sizes, _INNER_WIDTH_KEY.fullmatch, _WIDTH)
    if axis.keys.kind is not AxisKind.EXPERTS:
        inner_sizes |= _shrink_experts(sizes)
    small_sizes = inner_sizes | ({} if axis.keys.kind is AxisKind.VOCABULARY else _shrink_vocabulary(sizes))
    # Some configs require the hidden size to be a multiple of the head count, even if the heads have their own size.
    is_heads = axis.keys.kind is AxisKind.HEADS
    width_unit = math.lcm(2 * axis.count, new_count, 2) if is_heads else _WIDTH
    widths = _cap_sizes(sizes, _is_width_key, width_unit * math.ceil(_WIDTH / width_unit))
    heads = _cap_sizes(sizes, HEAD_COUNT_KEY.fullmatch, _HEAD_COUNT)
    yield small_sizes | widths | heads
    yield inner_sizes | widths | heads
    yield small_sizes | _remove_heads(settings, sizes)
    yield small_sizes
    yield {}


def _is_width_key(leaf: str) -> bool:
    return bool(_WIDTH_KEY.fullmatch(leaf)) and not _INNER_WIDTH_KEY.fullmatch(leaf)


def _cap_sizes(sizes: Mapping[str, int], is_selected: Callable[[str], object], limit: int) -> Settings:
    return {key: limit for key, value in sizes.items() if value > limit and is_selected(key.rpartition(".")[2])}


def _shrink_experts(sizes: Mapping[str, int]) -> Settings:
    changes = _cap_sizes(sizes, is_expert_count_key, _EXPERT_COUNT)
    if changes:
        changes |= _cap_sizes(sizes, ACTIVE_EXPERTS_KEY.fullmatch, _EXPERT_COUNT // 2)
        changes |= _cap_sizes(sizes, lambda leaf: leaf != "n_groups" and EXPERT_GROUPS_KEY.fullmatch(leaf), 1)
        changes |= _cap_sizes(sizes, "topk_group".__eq__, 1)
    return changes


def _shrink_vocabulary(sizes: Mapping[str, int]) -> Settings:
    """Return a small vocabulary. Special tokens that it would lack move to its end."""
    changes = _cap_sizes(sizes, lambda leaf: "vocab_size" in leaf, _VOCABULARY_SIZE)
    large_ids = {key: value for key, value in sizes.items() if is_token_id_key(key) and value >= _VOCABULARY_SIZE}
    ranks = {token_id: rank for rank, token_id in enumerate(sorted(set(large_ids.values())))}
    return changes | {key: _VOCABULARY_SIZE - 1 - ranks[token_id] for key, token_id in large_ids.items()}


def _remove_heads(settings: ModelSettings, sizes: Mapping[str, int]) -> Settings:
    """Return settings for a single head and a model as narrow as that head, which retains its size."""
    changes: Settings = {}
    for key, head_count in sizes.items():
        path = key[: key.rfind(".") + 1]
        width_key = settings.find_key(f"{path}hidden_size") or ""
        if key == settings.find_key(f"{path}num_attention_heads") and width_key in sizes and head_count > 1:
            width = sizes[width_key]
            same_widths = [other for other, value in sizes.items() if value == width and other.startswith(path)]
            changes |= dict.fromkeys(same_widths, width // head_count)
            changes[key] = 1
            changes |= dict.fromkeys(settings.find_sibling_keys(key, KEY_VALUE_HEADS_KEY), 1)
    return changes
