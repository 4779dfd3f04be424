"""The entry point for editing an axis: it resolves the key, verifies the edit, and applies it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.components import (
    get_component_index,
    iter_config_sections,
    list_components,
    with_component_config,
)
from ckptsurgeon.contents.config.architecture import Architecture, UnbuildableConfigError, build_architecture
from ckptsurgeon.contents.config.axis_keys import AxisKind
from ckptsurgeon.contents.config.updates import get_written_key, set_labels, with_settings
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.axes.lookup import MANUAL_EDIT_ADVICE, AxisLookup
from ckptsurgeon.edits.axes.new_settings import compute_new_settings, compute_size_settings
from ckptsurgeon.edits.axes.selections import (
    LayerSelections,
    UnitSelection,
    assign_layers,
    expand_index_ranges,
    resize_indices,
    select_groups,
    select_leading_units,
    select_units,
    validate_unit_count,
)
from ckptsurgeon.edits.axes.stored_tensors import Fills, StoredEditPlan
from ckptsurgeon.edits.axes.verification import EditVerifier
from ckptsurgeon.edits.shapes.arguments import TargetSize
from ckptsurgeon.edits.shapes.resize import create_zero_rows
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.tensors.byte_sources import Array

type IndexRanges = Sequence[range]


class AxisEditor:
    """Edits the axis of one config key.

    Args:
        index: The checkpoint.
        updated: The same checkpoint with the config that a save would write, which describes its current tensors.
        selector: `config.KEY`. For one model of a pipeline, the key starts with that model's name.
    """

    def __init__(self, index: Index, updated: Index, selector: str) -> None:
        self._index = index
        self._selector = selector
        self._label = escape_control_characters(selector)
        key = selector.removeprefix("config.")
        prefixes = [component.prefix for component in list_components(index) if key.startswith(component.prefix)]
        self._prefix = max(prefixes, key=len, default="")
        self._model = get_component_index(updated, self._prefix)
        lookup = AxisLookup(self._model, f"config.{self._prefix}")
        self._settings = lookup.settings
        key = key.removeprefix(self._prefix)
        grouped_key = lookup.find_grouped_key(key)
        self._axis = lookup.find_axis(grouped_key or key)
        self._counts_groups = grouped_key is not None and self._axis.keys.group_key is not None
        self._count = self._axis.keys.group_count if self._counts_groups else self._axis.count

    @property
    def prefix(self) -> str:
        """The prefix of the names of the model that has the axis."""
        return self._prefix

    def expand_indices(self, index_ranges: IndexRanges) -> Array:
        """Return `index_ranges` as non-negative indices. Raises if one is out of range."""
        return expand_index_ranges(index_ranges, self._count, self._label)

    def pick_units(self, index_ranges: IndexRanges) -> Index:
        """Retain the units at `index_ranges` in every layer."""
        return self._apply_selections({"": self._select_units(index_ranges)})

    def pick_units_per_layer(self, ranges: Mapping[int | str, IndexRanges] | Sequence[IndexRanges]) -> Index:
        """Retain other units in each layer. `ranges` is in the order of the layers, or keyed by number or name."""
        ranges_by_layer = assign_layers(self._axis, ranges, self._label)
        selections = {layer: self._select_units(index_ranges) for layer, index_ranges in ranges_by_layer.items()}
        first_layer, first = next(iter(selections.items()))
        for layer, selection in selections.items():
            if selection.counts != first.counts:
                raise SurgeryError(
                    f"{self._label} is one number for all layers, but {first_layer} would have "
                    f"{_describe_counts(first)} and {layer} {_describe_counts(selection)}.",
                    "Pick equally many in each layer.",
                )
        return self._apply_selections(selections)

    def resize_axis(self, size: TargetSize, fills: Fills) -> Index:
        """Remove or add units at the end."""
        count = self._count + size.amount if size.is_relative else size.amount
        validate_unit_count(count, self._label)
        if count > self._count and (self._axis.keys.kind is AxisKind.EXPERTS or self._axis.unit_lists):
            copied_indices = [f"0..{self._count - 1}"] * (count // self._count)
            copied_indices += [f"0..{count % self._count - 1}"] if count % self._count else []
            raise SurgeryError(
                f"{self._label} cannot grow without changing the outputs, since the router could choose a new expert.",
                f"To add copies of experts, use {format_step('pick', self._selector, ','.join(copied_indices))}.",
            )
        if self._counts_groups:
            selection = select_groups(self._axis, resize_indices(self._count, count))
        else:
            selection = select_leading_units(self._axis, count, self._label)
        return self._apply_selections({"": selection}, fills)

    def _select_units(self, index_ranges: IndexRanges) -> UnitSelection:
        indices = self.expand_indices(index_ranges)
        if self._counts_groups:
            return select_groups(self._axis, indices)
        return select_units(self._axis, indices, self._label)

    def _apply_selections(self, selections: LayerSelections, fills: Fills | None = None) -> Index:
        selection = next(iter(selections.values()))
        if all(np.array_equal(other.units, np.arange(self._axis.count)) for other in selections.values()):
            return self._index.with_report(Report(notes=[f"the units of {self._label} are unchanged"]))
        new_architecture = self._build_edited_architecture(selection)
        verified = EditVerifier(self._model, self._settings, self._axis, selections, self._label).verify_edit()
        plan = StoredEditPlan(self._model, self._axis, selections, verified, new_architecture)
        edited = plan.apply_to_index(self._index, self._prefix, fills or Fills(None, create_zero_rows))
        return self._update_config(edited, selection)

    def _build_edited_architecture(self, selection: UnitSelection) -> Architecture:
        """Build the model with the edited config. Raises unless only the axis's dimensions change, as predicted."""
        problem = f"{self._label} cannot have {_describe_counts(selection)}"
        config = with_settings(self._settings.config, compute_new_settings(self._settings, self._axis, selection))
        try:
            architecture = build_architecture(replace(self._model, config=config))
        except UnbuildableConfigError as error:
            raise SurgeryError(f"{problem}: {error}", "Choose a number that the library accepts.") from error
        assert architecture is not None
        for name, old_shape in self._axis.architecture.shapes.items():
            extents = [self._axis.extents.get((name, dim)) for dim in range(len(old_shape))]
            expected = tuple(
                extent.compute_size(*selection.counts) if extent else size
                for extent, size in zip(extents, old_shape, strict=True)
            )
            actual = architecture.shapes.get(name, expected)
            if actual != expected:
                raise SurgeryError(
                    f"{problem}: {architecture.name} would have {escape_control_characters(name)} with the shape "
                    f"{actual}, instead of {expected}.",
                    f"Choose a number that the library does not round. {MANUAL_EDIT_ADVICE}",
                )
        return architecture

    def _update_config(self, index: Index, selection: UnitSelection) -> Index:
        """Set the axis's keys. A save updates the special tokens and other per-label settings from the edited rows."""
        old_config = get_component_index(index, self._prefix).config or {}
        path = _find_section_path(old_config, self._settings.config)
        sizes = compute_size_settings(self._settings, self._axis, selection)
        settings = {path + get_written_key(self._settings.config, key): value for key, value in sizes.items()}
        config = with_settings(old_config, settings)
        if path + self._axis.keys.key == "num_labels":
            values = self._settings.values
            set_labels(config, [values.get(f"id2label.{unit}") for unit in selection.units])
        index = with_component_config(index, self._prefix, config)
        if not settings:
            return index
        assignments = ", ".join(f"{self._prefix}{key} to {value}" for key, value in settings.items())
        report = Report(notes=[f"set the config's {escape_control_characters(assignments)}"])
        return index.with_changes(ConfigSet([self._prefix + key for key in settings])).with_report(report)


def _find_section_path(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    """Return the path of `model_config` in `config`. It is nested if an earlier step extracted a part of the model."""
    model_type = model_config.get("model_type")
    return next((path for path, section in iter_config_sections(config) if section.get("model_type") == model_type), "")


def _describe_counts(selection: UnitSelection) -> str:
    unit_count, group_count = selection.counts
    return f"{unit_count} units in {group_count} groups" if group_count > 1 else f"{unit_count} units"
