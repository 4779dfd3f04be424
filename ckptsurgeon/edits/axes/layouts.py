"""The possible orders of the units' rows along a dimension, and the rows that a selection of units has under each."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.config.axes import Axis, Extent
from ckptsurgeon.edits.axes.selections import NEW, UnitSelection
from ckptsurgeon.names.layers import mask_numbers
from ckptsurgeon.tensors.byte_sources import Array

_MAX_CANDIDATES = 48
_MAX_BLOCKS = 4

type DimPattern = tuple[str, int]
"""A tensor name with masked numbers, and a dimension. It identifies that dimension in all layers."""


class Order(Enum):
    BLOCKS = auto()  # each block has consecutive rows for every unit, as in [gate, up] or [query, key, value]
    STRIDED = auto()  # each block has one row for every unit
    BY_GROUP = auto()  # each group has the rows of its units, and then its own


class RowLayout(NamedTuple):
    order: Order = Order.BLOCKS
    block_count: int = 1  # if the groups have rows too, it counts their blocks, which follow one block of the units
    has_leading_fixed_rows: bool = False


type Layouts = Mapping[DimPattern, RowLayout]


def get_dim_pattern(name: str, dim: int) -> DimPattern:
    return mask_numbers(name), dim


def compute_source_rows(axis: Axis, extent: Extent, layout: RowLayout, selection: UnitSelection) -> Array:
    """Return the source index of each row of a dimension after `selection`, or `NEW`."""
    unit_rows, group_rows, fixed_count = extent
    old_group_count = axis.keys.group_count
    if layout.order is Order.BY_GROUP:
        rows = _select_rows_by_group(extent, selection, axis.count // old_group_count)
    else:
        block_count = unit_rows or group_rows if layout.order is Order.STRIDED else layout.block_count
        units = _select_block_rows(selection.units, axis.count, unit_rows, 1 if group_rows else block_count)
        groups = _select_block_rows(selection.groups, old_group_count, group_rows, block_count)
        rows = np.concatenate([units, _add_offset(groups, unit_rows * axis.count)])
    fixed_rows = np.arange(fixed_count)
    if layout.has_leading_fixed_rows:
        return np.concatenate([fixed_rows, _add_offset(rows, fixed_count)])
    return np.concatenate([rows, fixed_rows + extent.compute_size(axis.count, old_group_count) - fixed_count])


def _select_block_rows(indices: Array, old_count: int, row_count: int, block_count: int) -> Array:
    """Return the rows of the items at `indices`. Each of `old_count` items has `row_count` in `block_count` blocks."""
    rows = np.arange(old_count * row_count).reshape(block_count, old_count, row_count // block_count)[:, indices]
    rows[:, indices == NEW] = NEW
    return rows.ravel()


def _select_rows_by_group(extent: Extent, selection: UnitSelection, old_group_size: int) -> Array:
    unit_row_count = old_group_size * extent.unit_rows
    rows = []
    for group, units in zip(selection.groups, np.split(selection.units, len(selection.groups)), strict=True):
        members = np.where(units == NEW, NEW, units % old_group_size)
        member_rows = _select_block_rows(members, old_group_size, extent.unit_rows, 1)
        local_rows = np.concatenate([member_rows, unit_row_count + np.arange(extent.group_rows)])
        start = group * (unit_row_count + extent.group_rows)
        rows.append(np.full_like(local_rows, NEW) if group == NEW else _add_offset(local_rows, start))
    return np.concatenate(rows)


def _add_offset(rows: Array, offset: int) -> Array:
    return np.where(rows == NEW, NEW, rows + offset)


def has_single_layout(extent: Extent) -> bool:
    return extent.unit_rows + extent.group_rows == 1 and not extent.fixed_rows


def is_applicable_layout(layout: RowLayout, extent: Extent) -> bool:
    if layout.order is Order.BLOCKS:
        return (extent.group_rows or extent.unit_rows) % layout.block_count == 0
    return (layout.order is Order.BY_GROUP) == bool(extent.unit_rows and extent.group_rows)


def iter_candidate_layouts(axis: Axis) -> Iterator[Layouts]:
    """Yield assignments of layouts to the dimensions of `axis`, simplest first. Equal extents get equal layouts."""
    extents_by_pattern = {get_dim_pattern(*tensor_dim): extent for tensor_dim, extent in axis.extents.items()}
    extents = list(dict.fromkeys(extents_by_pattern.values()))
    row_counts = {extent.unit_rows for extent in extents} | {1}
    options = [_list_layouts(extent, row_counts) for extent in extents]
    combinations = islice(product(*(range(len(layouts)) for layouts in options)), _MAX_CANDIDATES**2)
    for choices in sorted(combinations, key=sum)[:_MAX_CANDIDATES]:
        chosen = {extent: layouts[choice] for extent, layouts, choice in zip(extents, options, choices, strict=True)}
        yield {pattern: chosen[extent] for pattern, extent in extents_by_pattern.items()}


def _list_layouts(extent: Extent, row_counts: set[int]) -> list[RowLayout]:
    """List the layouts of `extent`. A block is likely to have as many rows per unit as another tensor: `row_counts`."""
    row_count = extent.group_rows or extent.unit_rows
    layouts = [RowLayout()]
    layouts += [RowLayout(block_count=count) for count in range(2, _MAX_BLOCKS + 1) if row_count / count in row_counts]
    layouts.append(RowLayout(Order.BY_GROUP))
    if row_count > _MAX_BLOCKS:
        layouts.append(RowLayout(Order.STRIDED))
    if extent.fixed_rows:
        layouts += [layout._replace(has_leading_fixed_rows=True) for layout in layouts]
    return [layout for layout in layouts if is_applicable_layout(layout, extent)]
