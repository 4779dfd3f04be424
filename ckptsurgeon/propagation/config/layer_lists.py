"""Updates the config settings that refer to individual layers, after layers are moved, repeated or removed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.architecture import complete_config, try_build_architecture
from ckptsurgeon.contents.config.keys import (
    LAYER_OVERRIDES,
    find_module_counts,
    flatten_settings,
    infer_tower,
    is_layer_number_list,
    is_per_layer_setting,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.propagation.config.layer_counts import propagate_layer_counts
from ckptsurgeon.propagation.config.model_edit import LayerList, ModelEdit

_LAYER_TYPES_KEY = re.compile(r"(^|\.)(layer_types|layers_block_type)$")
_BACKBONE_KEYS = ("out_indices", "out_features", "stage_names")


def propagate_layer_settings(edit: ModelEdit, config: dict[str, Any]) -> list[str]:
    """Reorder the per-layer lists in `config`, and renumber its lists of layer numbers. Returns report notes."""
    if not edit.updates_counts and not any(map(_are_layers_reordered, edit.layer_lists)):
        return []
    _update_quantization_modules(edit, config)
    old_settings = _get_old_settings(edit)
    sections_by_path = dict(iter_config_sections(config))
    set_paths = with_ancestors(edit.set_keys)
    updated_keys = propagate_layer_counts(edit, old_settings, config) if edit.updates_counts else []
    for count_key, old_count in (find_module_counts(old_settings) | _find_implicit_counts(old_settings)).items():
        path, dot, _ = count_key.rpartition(".")
        section_path = path + dot
        section = sections_by_path.get(section_path, config)  # a flat config has its text model's keys at the top level
        is_implicit = isinstance(old_settings[count_key], list)
        layer_lists = _find_traceable_lists(edit, section, count_key, old_count, is_implicit)
        if not layer_lists:
            continue
        for leaf, value in _iter_section_settings(old_settings, section_path, section.get(LAYER_OVERRIDES)):
            written_key = leaf if section is config else section_path + leaf
            if written_key in set_paths or written_key in updated_keys:
                continue
            new_value = _remap_setting_for_all_lists(edit, written_key, value, layer_lists)
            if new_value != value:
                section[leaf] = new_value
                updated_keys.append(written_key)
    return _describe_updated_keys(updated_keys)


def _describe_updated_keys(keys: Sequence[str]) -> list[str]:
    return [f"updated the config's {', '.join(keys)} to the new layers"] if keys else []


def _are_layers_reordered(layers: LayerList) -> bool:
    return None not in layers.source_numbers and layers.source_numbers != list(range(layers.old_count))


def _get_old_settings(edit: ModelEdit) -> dict[str, Any]:
    """Return the settings before the edits, including the counts and lists for which transformers has defaults.

    transformers derives a missing list from the layer numbers, which the edits have changed.
    """
    config = edit.before.config or {}
    written_settings = flatten_settings(config)
    if "model_type" not in config or try_build_architecture(edit.before) is None:
        return written_settings
    completed_settings = flatten_settings(complete_config(config))
    return {key: value for key, value in completed_settings.items() if re.search("layer|depth", key)} | written_settings


def _find_implicit_counts(old_settings: Mapping[str, Any]) -> dict[str, int]:
    """Some hybrid models have no layer count other than the length of their list of layer types."""
    lengths = {
        key: len(value)
        for key, value in old_settings.items()
        if isinstance(value, list) and _LAYER_TYPES_KEY.search(key)
    }
    return {key: length for key, length in lengths.items() if length not in find_module_counts(old_settings).values()}


def _find_traceable_lists(
    edit: ModelEdit, section: Mapping[str, Any], count_key: str, old_count: int, is_implicit: bool
) -> list[LayerList]:
    """Find the lists counted by `count_key` in which each layer has one source, and whose length matches `section`."""
    candidates = edit.find_counted_lists(count_key, old_count)
    layer_lists = [layers for layers in candidates if None not in layers.source_numbers]
    if is_implicit:
        return layer_lists
    new_count = section.get(count_key.rpartition(".")[2], old_count)
    return [layers for layers in layer_lists if len(layers.source_numbers) == new_count]


def _iter_section_settings(
    old_settings: Mapping[str, Any], section_path: str, layer_overrides: Any
) -> Iterator[tuple[str, Any]]:
    """Yield the key and value of each setting directly in one section, including its `layer_overrides`."""
    if layer_overrides:
        old_settings = {**old_settings, section_path + LAYER_OVERRIDES: layer_overrides}
    for key, value in old_settings.items():
        leaf = key.removeprefix(section_path)
        if key.startswith(section_path) and "." not in leaf:
            yield leaf, value


def _remap_setting_for_all_lists(edit: ModelEdit, key: str, value: Any, layer_lists: Sequence[LayerList]) -> Any:
    """Return the new value of the dotted `key`. Raises unless it is the same for all `layer_lists`."""
    new_value, *alternatives = (_remap_setting(key.rpartition(".")[2], value, layers) for layers in layer_lists)
    if any(alternative != new_value for alternative in alternatives):
        raise SurgeryError(
            f"config.{escape_control_characters(key)} may refer to the layers of "
            f"{format_name_list(layers.prefix[:-1] for layers in layer_lists)}, "
            "which the edits have changed in different ways.",
            f"Specify its new value with {format_step('set', f'config.{edit.prefix}{key}', 'LIST')}.",
        )
    return new_value


def _remap_setting(key: str, value: Any, layers: LayerList) -> Any:
    """Return the value of the setting `key` for the edited `layers`. It is `value` if it does not refer to them."""
    if key.endswith(_BACKBONE_KEYS):
        old_defaults = _list_backbone_defaults(layers.old_count)
        if value in old_defaults:
            return _list_backbone_defaults(len(layers.source_numbers))[old_defaults.index(value)]
    if key == LAYER_OVERRIDES and isinstance(value, dict):
        return _remap_layer_overrides(value, layers)
    attention_types = _expand_attention_types(value, layers.old_count) if key == "attention_types" else None
    if attention_types is not None:
        new_types = _reorder_items(attention_types, layers)
        return value if new_types == attention_types else [[new_types, 1]]
    if is_layer_number_list(key, value, layers.old_count):
        return [number for number, source in enumerate(layers.source_numbers) if source in value]
    return _reorder_items(value, layers) if is_per_layer_setting(key, value, layers.old_count) else value


def _reorder_items(items: Any, layers: LayerList) -> list[Any]:
    return [items[source] for source in layers.source_numbers]


def _list_backbone_defaults(stage_count: int) -> list[list[Any]]:
    """Return the defaults of `_BACKBONE_KEYS`. The stem has index 0, so the last stage has index `stage_count`."""
    stage_names = [f"stage{number}" for number in range(1, stage_count + 1)]
    return [[stage_count], [f"stage{stage_count}"], ["stem", *stage_names]]


def _remap_layer_overrides(value: dict[str, Any], layers: LayerList) -> dict[str, Any]:
    old_overrides = {number.lstrip("0") or "0": overrides for number, overrides in value.items()}
    new_overrides = {
        str(number): old_overrides[str(source)]
        for number, source in enumerate(layers.source_numbers)
        if str(source) in old_overrides
    }
    return value if new_overrides == old_overrides else new_overrides


def _expand_attention_types(value: Any, layer_count: int) -> list[Any] | None:
    """Expand GPT-Neo's list of (pattern, repeat count) to one item for each layer. None if `value` has another form."""
    if not isinstance(value, list):
        return None
    try:
        total_length = sum(len(pattern) * repeat_count for pattern, repeat_count in value)
        if total_length != layer_count or min(repeat_count for _, repeat_count in value) < 0:
            return None
        return [attention_type for pattern, repeat_count in value for attention_type in pattern * repeat_count]
    except TypeError, ValueError:
        return None


def _update_quantization_modules(edit: ModelEdit, config: dict[str, Any]) -> None:
    """Renumber the module names in a `quantization_config`, and remove those of removed layers."""
    for path, section in iter_config_sections(config):
        if "quantization_config." not in path:
            continue
        for key, value in section.items():
            is_name_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
            if is_name_list and path + key not in edit.set_keys:
                section[key] = [new_name for name in value for new_name in _renumber_module(edit, name)]


def _renumber_module(edit: ModelEdit, name: str) -> list[str]:
    """Return `name`, a module name or a regular expression, once for each layer that is derived from its layer."""
    match = re.search(r"(\w+)\\?\.([0-9]{1,9})(?![0-9])", name)
    if match is None:
        return [name]
    candidates = [layers for layers in edit.layer_lists if f".{layers.prefix}".endswith(f".{match[1]}.")]
    candidates = [layers for layers in candidates if infer_tower(layers.prefix) == infer_tower(name)] or candidates
    if len(candidates) != 1:
        return [name]
    numbers = [number for number, source in enumerate(candidates[0].source_numbers) if source == int(match[2])]
    return [f"{name[: match.start(2)]}{number}{name[match.end(2) :]}" for number in numbers]
