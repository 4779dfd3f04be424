"""Applies a verified edit of an axis to the tensors as the checkpoint stores them."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.changes import ConvertedRearrangement, Rearrangement
from ckptsurgeon.contents.config.architecture import Architecture, get_weight_shapes
from ckptsurgeon.contents.config.axes import Axis, Extent
from ckptsurgeon.contents.config.axis_keys import AxisKind
from ckptsurgeon.contents.config.mismatches import find_shape_mismatches
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.samples import read_sample
from ckptsurgeon.edits.axes.converted_rows import RowTranslator
from ckptsurgeon.edits.axes.layouts import RowLayout, compute_source_rows, get_dim_pattern
from ckptsurgeon.edits.axes.row_edits import RowEdit, RowSelection
from ckptsurgeon.edits.axes.selections import LayerSelections, UnitSelection, get_selection
from ckptsurgeon.edits.axes.unit_lists import select_list_items
from ckptsurgeon.edits.axes.verification import VerifiedEdit
from ckptsurgeon.edits.selection import get_plain_tensors
from ckptsurgeon.edits.shapes.resize import RowFiller, create_zero_rows
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.transformers_api import WeightConversion
from ckptsurgeon.names.layers import parse_layer, strip_layer_prefix
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor, Shape


class Fills(NamedTuple):
    """The sources of new rows."""

    requested: RowFiller | None  # the user's choice, if it is not the default
    standard_normal: RowFiller


class _StoredEdit(NamedTuple):
    rows: RowEdit
    step: Rearrangement  # the same edit, as it is recorded for optimizer state
    zero_dims: frozenset[int] = frozenset()


class StoredEditPlan:
    """The edits of the stored tensors of `model` that apply `selections` to `axis` and yield `new_architecture`."""

    def __init__(
        self,
        model: Index,
        axis: Axis,
        selections: LayerSelections,
        verified: VerifiedEdit,
        new_architecture: Architecture,
    ) -> None:
        self._model = model
        self._axis = axis
        self._selections = selections
        self._verified = verified
        self._translator = RowTranslator(model.shapes, new_architecture)
        # Equal edits are one object, so that optimizer propagation need not distinguish their weights.
        self._get_row_selection = cache(self._compute_row_selection)
        self._edits: dict[str, _StoredEdit] = {}
        self._units_by_list: dict[str, Array] = {}
        self._list_item_steps: dict[str, Rearrangement] = {}  # by the new name of an item's tensor
        self._validate_shapes()
        stored_shapes = get_weight_shapes(model)
        for conversion in axis.architecture.plan_loading(stored_shapes):
            self._plan_conversion(conversion)
        loaded_names = axis.architecture.find_loaded_names(stored_shapes)
        self._plan_unloaded_tensors([name for name in stored_shapes if name not in loaded_names])

    def _validate_shapes(self) -> None:
        for name, expected, actual in find_shape_mismatches(self._model, self._axis.architecture):
            dims = [dim for dim in range(len(expected or ())) if (name, dim) in self._axis.extents]
            if expected and actual and any(actual[dim : dim + 1] != (expected[dim],) for dim in dims):
                raise SurgeryError(
                    f"{escape_control_characters(name)} is {actual}, where the config's model has {expected}.",
                    "Edit the config's key before any step that resizes its tensors by name.",
                )

    def _compute_row_selection(self, extent: Extent, layout: RowLayout, selection: UnitSelection) -> RowSelection:
        rows = compute_source_rows(self._axis, extent, layout, selection)
        return RowSelection(rows, extent.compute_size(self._axis.count, self._axis.keys.group_count))

    def _build_model_edit(self, name: str) -> _StoredEdit:
        """Return the edit of the model's tensor `name`. It has no selections if the tensor lacks the axis."""
        selections = []
        zero_dims = set()
        for dim in range(len(self._axis.architecture.shapes.get(name, ()))):
            extent = self._axis.extents.get((name, dim))
            if extent is not None:
                pattern = get_dim_pattern(name, dim)
                units = get_selection(self._selections, name)
                selections.append((dim, self._get_row_selection(extent, self._verified.layouts[pattern], units)))
                zero_dims |= {dim} if pattern in self._verified.zero_dims else set()
        rows = RowEdit(tuple(selections))
        return _StoredEdit(rows, rows, frozenset(zero_dims))

    def _plan_conversion(self, conversion: WeightConversion) -> None:
        self._plan_module_list(conversion)
        edits = list(map(self._build_model_edit, conversion.targets))
        if not any(edit.rows.selections for edit in edits):
            return
        if not conversion.has_converter:
            self._edits[conversion.source_names[0]] = edits[0]
            return
        self._validate_unpacked(conversion.source_names)
        model_edits = [edit.rows for edit in edits]
        prefixes = self._translator.find_list_prefixes(conversion, model_edits)
        if prefixes:
            self._plan_stacked_list(conversion, prefixes, model_edits)
            return
        has_zero_rows = any(edit.zero_dims for edit in edits)
        stored_edits = self._translator.translate_edits(conversion, model_edits)
        for index, (name, rows) in enumerate(zip(conversion.source_names, stored_edits, strict=True)):
            zero_dims = frozenset(dim for dim, _ in rows.selections if has_zero_rows)
            self._edits[name] = _StoredEdit(rows, ConvertedRearrangement(rows, model_edits, index, index), zero_dims)

    def _plan_module_list(self, conversion: WeightConversion) -> None:
        """If the model has the result of `conversion` in a module of one unit, select the items of the stored list."""
        target = conversion.targets[0]
        prefix = next((prefix for prefix in self._axis.unit_lists if target.startswith(prefix)), None)
        if prefix is not None:
            source = conversion.source_names[0]
            # A rename may change any segment, so the item's number is identified by the count of segments after it.
            stored_path = source.rsplit(".", target[len(prefix) :].count("."))[0]
            self._units_by_list[stored_path.rstrip("0123456789")] = get_selection(self._selections, target).units

    def _plan_stacked_list(
        self, conversion: WeightConversion, prefixes: Sequence[str], model_edits: Sequence[RowEdit]
    ) -> None:
        """Select the items of the stored lists that `conversion` stacks."""
        units = model_edits[0].selections[0][1].rows
        self._units_by_list |= dict.fromkeys(prefixes, units)
        for group_index, names in enumerate(conversion.source_groups):
            prefix = next(prefix for prefix in prefixes if names[0].startswith(f"{prefix}0."))
            suffix = names[0].removeprefix(f"{prefix}0")
            for number, unit in enumerate(units.tolist()):
                old_index = group_index * len(names) + unit
                new_index = group_index * len(units) + number
                step = ConvertedRearrangement(None, model_edits, old_index, new_index)
                self._list_item_steps[f"{prefix}{number}{suffix}"] = step

    def _plan_unloaded_tensors(self, names: Sequence[str]) -> None:
        """Plan the tensors that the model ignores but other runtimes load, such as a multi-token prediction layer."""
        shapes = self._model.shapes
        edits = {(strip_layer_prefix(name), shapes.get(name)): edit for name, edit in self._edits.items()}
        lists = {strip_layer_prefix(prefix): units for prefix, units in self._units_by_list.items()}
        for name in names:
            relative_name = strip_layer_prefix(name)
            shape = shapes.get(name, ())
            if parse_layer(name) and (relative_name, shape) in edits:
                rows, _, zero_dims = edits[relative_name, shape]
                self._edits[name] = _StoredEdit(rows, rows, zero_dims)
            elif self._axis.keys.kind is AxisKind.VOCABULARY and shape[:1] == (self._axis.count,):
                rows = RowEdit(((0, self._get_row_selection(Extent(1, 0, 0), RowLayout(), self._selections[""])),))
                self._edits[name] = _StoredEdit(rows, rows)
            for prefix in filter(relative_name.startswith, lists):
                self._units_by_list[name.removesuffix(relative_name) + prefix] = lists[prefix]

    def _validate_unpacked(self, names: Sequence[str]) -> None:
        """Raise if one of `names` is the name that a packed weight would have without quantization."""
        quantized = self._model.roles.quantized
        prefixes = tuple(name.removesuffix("weight") for name in names if name not in self._model.tensors)
        if prefixes:
            quantized.validate_unquantized_names(
                (name for name in quantized if name.startswith(prefixes)), self._model.label
            )

    def apply_to_index(self, index: Index, prefix: str, fills: Fills) -> Index:
        """Apply the edits to `index`, in which the model's names have `prefix`."""
        if self._edits:
            index = self._select_rows(index, prefix, fills)
        index = select_list_items(index, {prefix + path: units for path, units in self._units_by_list.items()})
        steps = {prefix + name: step for name, step in self._list_item_steps.items()}
        # Quantized weights have no optimizer state, which is what these steps are recorded for.
        quantized = index.roles.quantized
        values = {name: entry.data for name, entry in index.tensors.items() if name in steps and name not in quantized}
        return index.with_data(values, steps, lambda name, data: data) if values else index

    def _select_rows(self, index: Index, prefix: str, fills: Fills) -> Index:
        self._validate_unpacked(list(self._edits))
        edits = {prefix + name: edit for name, edit in self._edits.items()}
        tensors = get_plain_tensors(index, list(edits))
        ties = index.find_ties(edits)

        def edit_weight(name: str, data: LazyTensor) -> LazyTensor:
            source = next(alias for alias in ties.get_group(name) if alias in edits)
            return edits[source].rows.apply(source, data, self._choose_fills(edits[source], tensors[source], fills))

        values = {name: edit_weight(name, data) for name, data in tensors.items()}
        return index.with_data(values, {name: edit.step for name, edit in edits.items()}, edit_weight)

    def _choose_fills(self, edit: _StoredEdit, data: LazyTensor, fills: Fills) -> Mapping[int, RowFiller | None]:
        """Return the filler of each edited dimension of `data`. None stands for the mean of the old rows."""
        kind = self._axis.keys.kind
        fill = fills.requested
        if fill is None and kind is AxisKind.INPUTS:
            fill = create_zero_rows
        elif fill is None and kind.is_hidden and len(data.shape) > 1:  # equal units would get equal gradients
            fill = partial(_sample_rows_like, data, fills.standard_normal)
        return {dim: create_zero_rows if dim in edit.zero_dims else fill for dim, _ in edit.rows.selections}


def _sample_rows_like(
    data: LazyTensor, standard_normal: RowFiller, name: str, dtype: DType, full_shape: Shape, added_shape: Shape
) -> LazyTensor:
    """Sample normal rows with the root mean square of `data`."""
    scale = np.float32(np.sqrt(np.mean(np.square(read_sample(data)))))
    noise = standard_normal(name, FLOAT32, full_shape, added_shape)
    return cast_lazy_tensor(ElementwiseTensor(FLOAT32, [noise], lambda chunk: chunk * scale), dtype, name)
