"""The settings of a config that count a classifier's rows, or that have one item per row, such as its label names."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.architecture import try_build_architecture
from ckptsurgeon.contents.config.updates import format_default_label, set_labels
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.index_tracing import SourceIndices
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.conventions import is_classifier_tensor
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.propagation.config.index_tracing import get_source_shape, trace_indices
from ckptsurgeon.propagation.config.model_edit import ModelEdit

# The length alone does not identify a per-row list: a model of three classes also has an image `mean` of three items.
_LABEL_KEY = re.compile(r"label|class(?!ifi)|categor|^names$")
_LABEL_COUNT_KEY = re.compile(r"_?(num|n)_(classes|labels|categories)")
_DEFAULT_LABEL_COUNT = 2  # transformers does not write `id2label` for two unnamed labels


def propagate_labels(edit: ModelEdit, config: dict[str, Any]) -> list[str]:
    """Apply the edits of a classifier's rows to the per-row settings in `config`. Returns notes for the report."""
    rows_by_name = trace_classifier_rows(edit)
    set_paths = with_ancestors(edit.set_keys)
    if not rows_by_name or "id2label" in set_paths:
        return []
    name, rows = next(iter(rows_by_name.items()))
    updated_keys = _update_per_row_settings(edit, config, rows_by_name, set_paths)
    if "id2label" in updated_keys:
        set_labels(config, [config["id2label"].get(str(index)) for index in range(len(rows))])
    elif get_label_count(config) != len(rows) and _find_declared_label_count(config) is None:
        set_labels(config, [None] * len(rows))
        updated_keys.append("id2label")
    return [f"updated the config's {', '.join(updated_keys)} to the rows of {name}"] if updated_keys else []


def _update_per_row_settings(
    edit: ModelEdit, config: dict[str, Any], rows_by_name: Mapping[str, SourceIndices], set_paths: Collection[str]
) -> list[str]:
    """Update the per-row settings of `config` that are not in `set_paths`, and return the changed keys."""
    rows = next(iter(rows_by_name.values()))
    is_ambiguous = any(other_rows != rows for other_rows in rows_by_name.values())
    sections_by_path = dict(iter_config_sections(config))
    updated_keys = []
    for path, leaf, new_value in _select_per_row_settings(edit.before.config or {}, rows):
        key = path + leaf
        if key in set_paths or path not in sections_by_path:
            continue
        if is_ambiguous or new_value is None:
            cause = "were edited in different ways" if is_ambiguous else "include new rows that have no default value"
            raise SurgeryError(
                f"config.{escape_control_characters(key)} describes the rows of {format_name_list(rows_by_name)}, "
                f"which {cause}.",
                f"Add {format_step('set', f'config.{edit.prefix}{key}', 'VALUE')}.",
            )
        if sections_by_path[path].get(leaf) != new_value:
            sections_by_path[path][leaf] = new_value
            updated_keys.append(key)
    return updated_keys


def get_label_count(config: Mapping[str, Any]) -> int | None:
    return _find_declared_label_count(config) or (_DEFAULT_LABEL_COUNT if "model_type" in config else None)


def trace_classifier_rows(edit: ModelEdit) -> dict[str, SourceIndices]:
    """Map each classifier weight whose rows were edited to the source indices of its labels."""
    label_count = get_label_count(edit.before.config or {})
    if label_count is None:
        return {}
    rows_by_name = {}
    for name in edit.after.tensors:
        source_shape = get_source_shape(edit, name) or ()
        if len(source_shape) < 2 or source_shape[0] not in (label_count, label_count + 1):
            continue
        rows = trace_indices(edit, name)
        if rows and _is_sized_by_labels(edit.before, edit.source_names[name][0], label_count):
            if source_shape[0] > label_count:  # a detector's last row is the background class, and has no label
                rows = [None if row == label_count else row for row in rows[:-1]]
            rows_by_name[name] = rows
    return rows_by_name


def _is_sized_by_labels(index: Index, name: str, label_count: int) -> bool:
    config = index.config or {}
    has_row_per_label = index.shapes[name][0] == label_count
    declared_modules = _find_declared_classifiers(config)
    if declared_modules:
        return has_row_per_label and name.rpartition(".")[0] in declared_modules
    if has_row_per_label and is_classifier_tensor(name):
        return True
    architecture = try_build_architecture(index)
    if architecture is None:
        candidates = [other for other, shape in index.shapes.items() if len(shape) > 1 and shape[0] == label_count]
        return candidates == [name] and _find_declared_label_count(config) is not None
    larger_config = dict(config)
    set_labels(larger_config, [None] * (label_count + 1))
    larger = try_build_architecture(replace(index, config=larger_config))
    return larger is not None and name in architecture.find_resized_tensors(index.shapes, larger)


def _find_declared_classifiers(config: Mapping[str, Any]) -> list[str]:
    """Return the modules that `config` lists under `classifier`, as a timm config does."""
    values = [section["classifier"] for _, section in iter_config_sections(config) if "classifier" in section]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return [name for name in names if isinstance(name, str) and "model_type" not in config]


def _find_label_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the section path, key and value of each label setting in `config`, except in nested models."""
    for path, section in iter_config_sections(config):
        if not path or "model_type" not in section:
            yield from ((path, key, value) for key, value in section.items() if _LABEL_KEY.search(key))


def _find_declared_label_count(config: Mapping[str, Any]) -> int | None:
    if isinstance(config.get("id2label"), dict):
        return len(config["id2label"]) or None
    label_settings = [(key, value) for _, key, value in _find_label_settings(config)]
    counts = [value for key, value in label_settings if _LABEL_COUNT_KEY.fullmatch(key) and type(value) is int]
    lengths = [len(value) for _, value in label_settings if _is_text_list(value)]
    return next(filter(None, counts + lengths), None)


def _select_per_row_settings(config: Mapping[str, Any], rows: SourceIndices) -> Iterator[tuple[str, str, Any]]:
    """Yield the section path, key and new value of each per-row setting. The value is None if new rows lack one."""
    label_count = get_label_count(config) or 0
    label_settings = list(_find_label_settings(config))
    items_by_key = {(path, key): _get_row_items(value, label_count) for path, key, value in label_settings}
    label_lists = [items for items in items_by_key.values() if items and _is_text_list(items)]
    for path, key, value in label_settings:
        items = items_by_key[path, key]
        if _LABEL_COUNT_KEY.fullmatch(key) and value == label_count:
            yield path, key, len(rows)
        elif items is not None:
            yield path, key, _convert_items_to_container(value, _select_items(items, rows))
        elif isinstance(value, dict) and value:
            new_value = _select_items_by_label(value, label_lists, rows)
            if new_value is not None:
                yield path, key, new_value


def _select_items_by_label(
    value: dict[str, Any], label_lists: list[list[str]], rows: SourceIndices
) -> dict[str, Any] | None:
    """Select `rows` from a dict whose keys are labels. Returns None if its keys match none of `label_lists`."""
    for labels in label_lists:
        if value.keys() == set(labels):
            return {label: value.get(label, label) for label in _select_items(labels, rows) or []}
    return None


def _get_row_items(value: Any, row_count: int) -> list[Any] | None:
    """Return the items of `value` in row order, if it is a list, or a dict from or to all row indices."""
    if not isinstance(value, (list, dict)) or len(value) != row_count:
        return None
    if isinstance(value, list):
        return value
    indices = [str(index) for index in range(row_count)]
    if value.keys() == set(indices):
        return [value[index] for index in indices]
    keys_by_index = {str(index): key for key, index in value.items()}
    return [keys_by_index[index] for index in indices] if keys_by_index.keys() == set(indices) else None


def _convert_items_to_container(template: Any, items: list[Any] | None) -> Any:
    """Convert `items` to the container form of `template`. This inverts `_get_row_items`."""
    if items is None or isinstance(template, list):
        return items
    if template.keys() == set(map(str, range(len(template)))):
        return {str(index): item for index, item in enumerate(items)}
    return {item: index for index, item in enumerate(items)}


def _select_items(items: list[Any], rows: SourceIndices) -> list[Any] | None:
    if None in rows and not _is_text_list(items):
        return None
    return [format_default_label(index) if row is None else items[row] for index, row in enumerate(rows)]


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
