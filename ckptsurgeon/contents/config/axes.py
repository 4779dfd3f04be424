"""Finds the tensor dimensions that a config key sizes, by building the model with other values of that key."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckptsurgeon.contents.config.architecture import Architecture, build_variant
from ckptsurgeon.contents.config.axis_keys import AxisKeys
from ckptsurgeon.contents.index import Index

_TRIAL_COUNT = 64  # for a key without a value

type TensorDim = tuple[str, int]
"""The name of a tensor in the model, and one of its dimensions."""


class Extent(NamedTuple):
    """The composition of one dimension. A row is one slice along it."""

    unit_rows: int  # for each unit
    group_rows: int  # for each group of units
    fixed_rows: int  # the others, such as a detector's background class

    def compute_size(self, count: int, group_count: int) -> int:
        return self.unit_rows * count + self.group_rows * group_count + self.fixed_rows


@dataclass(frozen=True)
class Axis:
    """A config key's axis in the model `architecture`.

    Attributes:
        count: The number of units.
        extents: The dimensions that have rows for each unit or group.
        unit_lists: The prefixes of the lists that have one module for each unit, such as `mlp.experts.`.
    """

    architecture: Architecture
    keys: AxisKeys
    count: int
    extents: Mapping[TensorDim, Extent]
    unit_lists: Collection[str]

    @property
    def is_empty(self) -> bool:
        return not self.extents and not self.unit_lists

    @property
    def tensor_names(self) -> list[str]:
        """The model's tensors that have the axis, or that belong to one of its units."""
        unit_lists = tuple(self.unit_lists)
        sized_names = {name for name, _ in self.extents}
        return [name for name in self.architecture.shapes if name in sized_names or name.startswith(unit_lists)]


class NonlinearAxisError(Exception):
    """A dimension's size is not a whole number of rows for each unit. The argument is the tensor's name."""


def measure_axis(index: Index, architecture: Architecture, keys: AxisKeys) -> Axis | None:
    """Measure the axis of `keys` in `architecture`, the model of `index`. None if no other value can be built."""
    count = keys.count or _infer_count(index, architecture, keys)
    if count is None:
        return None
    group_count = keys.group_count
    group_size = count // group_count
    unit_trials = ((size * group_count, group_count) for size in _list_trial_counts(group_size))
    unit_variant = _build_first_variant(index, keys, unit_trials)
    group_trials = ((group_size * groups, groups) for groups in _list_trial_counts(group_count) if keys.group_key)
    group_variant = _build_first_variant(index, keys, group_trials)
    if unit_variant is None:
        return None
    extents = {}
    for (name, dim), size in _iter_sizes(architecture):
        unit_rows = _divide_rows(unit_variant.get_size(name, dim, size) - size, unit_variant.count - count, name)
        group_rows = 0
        if group_variant is not None:
            added_rows = group_variant.get_size(name, dim, size) - size - unit_rows * (group_variant.count - count)
            group_rows = _divide_rows(added_rows, group_variant.group_count - group_count, name)
        fixed_rows = size - unit_rows * count - group_rows * group_count
        if fixed_rows < 0:
            raise NonlinearAxisError(name)
        if unit_rows or group_rows:
            extents[name, dim] = Extent(unit_rows, group_rows, fixed_rows)
    unit_lists = _find_unit_lists(architecture.shapes, unit_variant.architecture.shapes)
    return Axis(architecture, replace(keys, count=count), count, extents, unit_lists)


@dataclass(frozen=True)
class _Variant:
    architecture: Architecture
    count: int
    group_count: int

    def get_size(self, name: str, dim: int, default: int) -> int:
        shape = self.architecture.shapes.get(name, ())
        return shape[dim] if dim < len(shape) else default


def _list_trial_counts(count: int) -> list[int]:
    """Return other values than `count`. Multiples come first, since they satisfy most constraints of a config."""
    return [other for other in dict.fromkeys((2 * count, count // 2, count + 1, count - 1)) if other > 0]


def _build_first_variant(index: Index, keys: AxisKeys, trials: Iterable[tuple[int, int]]) -> _Variant | None:
    """Build the model for the first of `trials`, pairs of a count and a group count, that its library accepts."""
    for count, group_count in trials:
        architecture = build_variant(index, keys.build_settings(count, group_count))
        if architecture is not None:
            return _Variant(architecture, count, group_count)
    return None


def _infer_count(index: Index, architecture: Architecture, keys: AxisKeys) -> int | None:
    """Infer the value that the model uses for a key that is null, such as GPT-2's `n_inner`."""
    variant = _build_first_variant(index, keys, [(_TRIAL_COUNT, 1)])
    doubled = _build_first_variant(index, keys, [(2 * _TRIAL_COUNT, 1)])
    if variant is None or doubled is None:
        return None
    for (name, dim), size in _iter_sizes(architecture):
        trial_size = variant.get_size(name, dim, size)
        unit_rows = _divide_rows(doubled.get_size(name, dim, size) - trial_size, _TRIAL_COUNT, name)
        if unit_rows:
            return _TRIAL_COUNT + (size - trial_size) // unit_rows
    return None


def _iter_sizes(architecture: Architecture) -> Iterator[tuple[TensorDim, int]]:
    for name, shape in architecture.shapes.items():
        for dim, size in enumerate(shape):
            yield (name, dim), size


def _divide_rows(added_rows: int, added_count: int, name: str) -> int:
    row_count, remainder = divmod(added_rows, added_count)
    if remainder or row_count < 0:
        raise NonlinearAxisError(name)
    return row_count


def _find_unit_lists(names: Collection[str], other_names: Collection[str]) -> list[str]:
    """Find the prefixes of the numbered lists that have different lengths in `names` and in `other_names`."""
    prefixes: dict[str, None] = {}
    for name in sorted(set(names).symmetric_difference(other_names)):
        for number in re.finditer(r"[0-9]+", name):
            first_item = f"{name[: number.start()]}0{name[number.end() :]}"
            if first_item in names and first_item in other_names:
                prefixes[name[: number.start()]] = None
    return list(prefixes)
