"""The invariants of numbered layers: no gap, a count that matches, and no per-layer table in the old order."""

import math
from collections.abc import Iterator, Mapping

from ckptsurgeon.contents.config.architecture import Architecture, build_with_decremented_count
from ckptsurgeon.contents.config.keys import find_module_counts, infer_tower
from ckptsurgeon.errors import escape_control_characters, format_option, format_step
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import find_layer_numbers, parse_layer
from ckptsurgeon.propagation.config.model_edit import LayerList, ModelEdit
from ckptsurgeon.validation.loadability.messages import build_config_violation
from ckptsurgeon.validation.violation import Violation


def find_layer_count_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield the layer gaps and stale layer counts of `edit`. The tensor names suffice to detect these."""
    for list_name in _find_lists_with_gaps(edit):
        yield Violation(
            f"The layer numbers of {escape_control_characters(list_name)} now have a gap, "
            "which from_pretrained would fill with random weights.",
            f"Add {format_step('renumber', edit.prefix + list_name)}, "
            f"or pass {format_option('keep_config')} if the gap is intentional.",
        )
    fix = _find_stale_counts(edit)
    if fix:
        problems = [
            f"the layer count is now {length}, which differs from config.{escape_control_characters(key)}"
            for key, length in fix.items()
        ]
        yield build_config_violation(edit, problems, fix)


def _find_lists_with_gaps(edit: ModelEdit) -> Iterator[str]:
    """Yield the name of each layer list in which `edit` removed a layer before the last remaining one."""
    old_numbers = find_layer_numbers(edit.before.tensors)
    for prefix, numbers in find_layer_numbers(edit.after.tensors).items():
        removed = old_numbers.get(prefix, set()) - numbers
        if min(removed, default=math.inf) < max(numbers):
            yield prefix[:-1]


def _find_stale_counts(edit: ModelEdit) -> dict[str, int]:
    """Map each count key that does not match its resized layer list to the new length of that list."""
    new_counts = find_module_counts(edit.after.config or {})
    fix = {}
    for layers in edit.layer_lists:
        length = len(layers.source_numbers)
        if length == layers.old_count:
            continue
        keys = _find_count_keys(edit, layers, new_counts)
        if keys and all(new_counts[key] != length for key in keys):
            closest_key = max(keys, key=lambda key: (infer_tower(key) == infer_tower(layers.prefix), -len(key)))
            fix[closest_key] = length
    return fix


def _find_count_keys(edit: ModelEdit, layers: LayerList, new_counts: Mapping[str, int]) -> list[str]:
    """Return the keys of `new_counts` that may specify the length of `layers`."""
    old_counts = find_module_counts(edit.before.config or {})
    keys = [
        key for key, count in old_counts.items() if key in new_counts and layers in edit.find_counted_lists(key, count)
    ]
    side = infer_tower(layers.prefix).side
    if keys and side:  # the input config may omit the encoder's or decoder's count, which has a default
        keys += [key for key in new_counts if key not in old_counts and infer_tower(key).side == side]
    return keys


def find_per_layer_tensor_violations(edit: ModelEdit, old: Architecture) -> Iterator[Violation]:
    """Yield a violation for tensors with one slice per layer, as in Gemma, that were not reordered with the layers."""
    moved_lists = [
        layers for layers in edit.layer_lists if layers.source_numbers != list(range(len(layers.source_numbers)))
    ]
    if not moved_lists:
        return
    unedited = {
        lineage.original_name for lineage in edit.checkpoint.lineages.values() if not any(map(callable, lineage.steps))
    }
    for key, count in find_module_counts(edit.before.config or {}).items():
        if not any(layers in moved_lists for layers in edit.find_counted_lists(key, count)):
            continue
        shallower = build_with_decremented_count(edit.before, key, count)
        tables = old.find_resized_tensors(edit.before.shapes, shallower) if shallower else []
        stale = [name for name in tables if edit.component.original_prefix + name in unedited and not parse_layer(name)]
        if stale:
            yield Violation(
                f"{format_name_list(stale)} has a slice for each layer, and those slices would not be reordered.",
                f"Reorder the slices with pick to match the layers, or pass {format_option('keep_config')}.",
            )
