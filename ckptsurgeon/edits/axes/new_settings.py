"""The settings of a config after an edit of one of its axes."""

from typing import Any

from ckptsurgeon.contents.config.axes import Axis
from ckptsurgeon.contents.config.axis_keys import ACTIVE_EXPERTS_KEY, AxisKind, ModelSettings
from ckptsurgeon.contents.config.keys import is_token_id_key
from ckptsurgeon.edits.axes.selections import NEW, UnitSelection


def compute_new_settings(settings: ModelSettings, axis: Axis, selection: UnitSelection) -> dict[str, Any]:
    """Return all settings that the edited model needs, by dotted key. A removed special token gets the id 0."""
    new_ids = selection.invert(axis.count)
    token_settings = {
        key: 0 if new_ids[token_id] == NEW else int(new_ids[token_id])
        for key, token_id in find_moved_token_ids(settings, axis, selection).items()
    }
    return compute_size_settings(settings, axis, selection) | token_settings


def find_moved_token_ids(settings: ModelSettings, axis: Axis, selection: UnitSelection) -> dict[str, int]:
    """Return the old id of each special token that `selection` moves or removes, by dotted key."""
    if axis.keys.kind is not AxisKind.VOCABULARY:
        return {}
    new_ids = selection.invert(axis.count)
    token_ids = _find_token_ids(settings, axis)
    return {key: old_id for key, old_id in token_ids.items() if old_id < axis.count and new_ids[old_id] != old_id}


def compute_size_settings(settings: ModelSettings, axis: Axis, selection: UnitSelection) -> dict[str, Any]:
    """Return the counts of `axis` after `selection`, and the settings that those counts bound or shift."""
    count, group_count = selection.counts
    if selection.counts == (axis.count, axis.keys.group_count):
        return {}
    new_settings = axis.keys.build_settings(count, group_count)
    if axis.keys.kind is AxisKind.EXPERTS:
        active_counts = settings.find_sibling_keys(axis.keys.key, ACTIVE_EXPERTS_KEY)
        new_settings |= {key: count for key, active_count in active_counts.items() if active_count > count}
    if axis.keys.kind is AxisKind.VOCABULARY:  # an embedding may have further rows after the vocabulary
        row_count = axis.count + max(extent.fixed_rows for extent in axis.extents.values())
        for key, token_id in _find_token_ids(settings, axis).items():
            if axis.count <= token_id < row_count:
                new_settings[key] = token_id + count - axis.count
    return new_settings


def _find_token_ids(settings: ModelSettings, axis: Axis) -> dict[str, int]:
    """Return the ids of the special tokens in the section of `axis` and in the sections that enclose it."""
    return {
        key: value
        for key, value in settings.values.items()
        if is_token_id_key(key)
        and type(value) is int
        and value >= 0
        and axis.keys.key.startswith(key[: key.rfind(".") + 1])
    }
