"""The units that an edit of an axis retains, and the groups that they form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from ckptsurgeon import limits
from ckptsurgeon.contents.config.axes import Axis
from ckptsurgeon.contents.config.axis_keys import AxisKind
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import parse_layer
from ckptsurgeon.tensors.byte_sources import Array

NEW = -1
"""The source index of a unit, a group or a row that an edit adds."""


@dataclass(frozen=True, eq=False)
class UnitSelection:
    """The source index of each unit and of each group in the output. An axis without groups has one group."""

    units: Array
    groups: Array

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.units), len(self.groups)

    @cached_property
    def has_new_units(self) -> bool:
        return bool((self.units == NEW).any())

    @property
    def has_repeats(self) -> bool:
        return not np.array_equal(self.units, _replace_repeats(self.units))

    def without_repeats(self) -> UnitSelection:
        """Return this selection with new units and groups instead of the repeated ones."""
        groups = _replace_repeats(self.groups)
        is_in_new_group = np.repeat(groups == NEW, len(self.units) // len(groups))
        return UnitSelection(np.where(is_in_new_group, NEW, _replace_repeats(self.units)), groups)

    @property
    def moves_units(self) -> bool:
        """Whether a retained unit gets another index."""
        return bool(((self.units != np.arange(len(self.units))) & (self.units != NEW)).any())

    def invert(self, old_count: int) -> Array:
        """Return the first new index of each of the `old_count` source units, or `NEW` if it is removed."""
        new_indices = np.full(old_count + 1, NEW)  # the last item absorbs the new units
        new_indices[self.units[::-1]] = np.arange(len(self.units))[::-1]
        return new_indices[:old_count]


def _replace_repeats(indices: Array) -> Array:
    """Return `indices` with `NEW` for each occurrence of a number after its first."""
    values, first_occurrences = np.unique(indices, return_index=True)
    result = np.full_like(indices, NEW)
    result[first_occurrences] = values
    return result


type LayerSelections = Mapping[str, UnitSelection]
"""The selection for each layer, by the layer's name. The empty name has the selection for all other tensors."""


def get_layer_name(name: str) -> str:
    """Return the name of the outermost numbered layer in the tensor name `name`, or "" if there is none."""
    layer = parse_layer(name)
    return f"{layer[0]}{layer[1]}" if layer else ""


def get_selection(selections: LayerSelections, name: str) -> UnitSelection:
    """Return the selection for the model's tensor `name`."""
    return selections.get(get_layer_name(name)) or selections[""]


def list_axis_layers(axis: Axis) -> list[str]:
    """Return the layers that have `axis`, in the model's order. "" stands for the tensors outside of any layer."""
    return list(dict.fromkeys(map(get_layer_name, chain((name for name, _ in axis.extents), axis.unit_lists))))


def expand_index_ranges(index_ranges: Sequence[range], count: int, label: str) -> Array:
    """Return the indices in `index_ranges` as non-negative numbers. `label` names the key that has `count` units."""
    index_ranges = list(filter(None, index_ranges))
    if not index_ranges:
        raise SurgeryError(f"The indices for {label} are empty, but pick requires at least one index.")
    for bound in (bound for index_range in index_ranges for bound in (index_range[0], index_range[-1])):
        if not -count <= bound < count:
            raise SurgeryError(f"{label} is {count}, so it has no index {bound}.")
    validate_unit_count(sum(map(len, index_ranges)), label)
    return np.fromiter(chain.from_iterable(index_ranges), np.int64) % count


def validate_unit_count(count: int, label: str) -> None:
    if not 1 <= count <= limits.MAX_AXIS_UNITS:
        raise SurgeryError(f"The new value of {label} must be from 1 to {limits.MAX_AXIS_UNITS:,}, not {count}.")


def select_units(axis: Axis, units: Array, label: str) -> UnitSelection:
    """Return the selection of `units`. Raises unless they form groups of one size, each from a single old group."""
    if axis.keys.group_key is None or axis.keys.group_count == 1:
        return UnitSelection(units, np.zeros(1, np.int64))
    old_size = axis.count // axis.keys.group_count
    source_groups = units // old_size
    first_run_length = int(np.argmax(source_groups != source_groups[0])) or len(units)
    for size in (old_size, first_run_length):
        if len(units) % size == 0:
            rows = source_groups.reshape(-1, size)
            has_distinct_groups = len(np.unique(rows[:, 0])) == len(rows)
            if (rows == rows[:, :1]).all() and (size == old_size or has_distinct_groups):
                return UnitSelection(units, rows[:, 0])
    raise SurgeryError(
        f"The indices for {label} split its groups: {_describe_groups(axis)}.",
        f"Pick whole groups, such as 0..{old_size - 1}, or equally many consecutive indices from each picked group.",
    )


def select_groups(axis: Axis, groups: Array) -> UnitSelection:
    """Return the selection of all units in `groups`."""
    if axis.keys.group_key is None:
        return UnitSelection(groups, np.zeros(1, np.int64))
    group_size = axis.count // axis.keys.group_count
    return _combine_indices(groups, np.arange(group_size), group_size)


def select_leading_units(axis: Axis, count: int, label: str) -> UnitSelection:
    """Return the selection that removes or adds whole groups at the end, or else units at the end of each group."""
    validate_unit_count(count, label)
    group_count = axis.keys.group_count
    group_size = axis.count // group_count
    # The router scores whole groups of experts, so it needs their number.
    prefers_groups = group_count > 1 and (axis.keys.kind is AxisKind.HEADS or count % group_count)
    if prefers_groups and count % group_size == 0:
        return select_groups(axis, resize_indices(group_count, count // group_size))
    if count % group_count:
        raise SurgeryError(
            f"{label} cannot be {count}: {_describe_groups(axis)}.",
            f"Use a multiple of {group_size} or of {group_count}.",
        )
    return _combine_indices(np.arange(group_count), resize_indices(group_size, count // group_count), group_size)


def resize_indices(old_count: int, count: int) -> Array:
    indices = np.arange(count)
    indices[old_count:] = NEW
    return indices


def sample_permutation(axis: Axis, shift: int = 0) -> UnitSelection:
    """Return a fixed random order that keeps the groups intact. Consecutive values of `shift` give different orders."""
    generator = np.random.default_rng(0)
    group_size = axis.count // axis.keys.group_count

    def sample_order(count: int) -> Array:
        cycle = generator.permutation(count)
        order = np.empty(count, np.int64)
        order[cycle] = np.roll(cycle, 1 + shift)
        return order

    return _combine_indices(sample_order(axis.keys.group_count), sample_order(group_size), group_size)


def _combine_indices(groups: Array, members: Array, group_size: int) -> UnitSelection:
    """Return the selection of `members` in each of `groups`, which have `group_size` units in the source."""
    is_new = (groups == NEW)[:, None] | (members == NEW)
    return UnitSelection(np.where(is_new, NEW, groups[:, None] * group_size + members).ravel(), groups)


def _describe_groups(axis: Axis) -> str:
    group_key = escape_control_characters(axis.keys.group_key or "")
    return f"{group_key} is {axis.keys.group_count}, so each {axis.count // axis.keys.group_count} units form a group"


def assign_layers[Value](
    axis: Axis, values: Mapping[int | str, Value] | Sequence[Value], label: str
) -> dict[str, Value]:
    """Key `values` by layer name. They are in the order of the layers, or keyed by layer number or layer name."""
    layers = list_axis_layers(axis)
    if "" in layers:
        shared_names = [name for name, _ in axis.extents if not get_layer_name(name)]
        raise SurgeryError(
            f"The layers share {label} through {format_name_list(shared_names, 2)}.", "Pass one list of indices."
        )
    if isinstance(values, Mapping):
        layers_by_number: dict[int | str, str] = {int(layer.rpartition(".")[2]): layer for layer in layers}
        has_unique_numbers = len(layers_by_number) == len(layers)
        aliases = layers_by_number if has_unique_numbers else {}
        names = [aliases.get(key, key) for key in values]
        if len(names) == len(layers) and set(names) == set(layers):
            return dict(zip(map(str, names), values.values(), strict=True))
    elif len(values) == len(layers):
        return dict(zip(layers, values, strict=True))
    raise SurgeryError(
        f"The indices for {label} do not match the {len(layers)} layers that have it: {format_name_list(layers)}.",
        "Pass one list for each of them, in that order or in a dict by layer name.",
    )
