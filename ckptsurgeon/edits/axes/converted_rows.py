"""Translates an edit of rows from the model's layout to the file's, where transformers fuses or splits tensors."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.config.architecture import Architecture
from ckptsurgeon.edits.axes.row_edits import RowEdit, RowSelection
from ckptsurgeon.edits.axes.selections import NEW
from ckptsurgeon.edits.conversions.loaded_checkpoint import ConversionError, trace_conversion
from ckptsurgeon.libraries.transformers_api import WeightConversion
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import mask_numbers
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.index_select import build_index_tensor
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_ABSENT = -2


class _StoredRows(NamedTuple):
    """The model rows that a stored tensor becomes, numbered consecutively through all results of its conversion."""

    dim: int | None  # None if the entire tensor becomes one row, as a single expert does
    rows: Array


class RowTranslator:
    """Translates edits for the conversions of a checkpoint with `shapes`, whose edited model is `new_architecture`."""

    def __init__(self, shapes: Mapping[str, Shape], new_architecture: Architecture) -> None:
        self._shapes = shapes
        self._new_architecture = new_architecture
        # The layers have equal conversions, so each is traced only once.
        self._traces: dict[object, list[_StoredRows]] = {}
        self._edits: dict[object, list[RowEdit]] = {}

    def find_list_prefixes(self, conversion: WeightConversion, edits: Sequence[RowEdit]) -> list[str]:
        """If `conversion` stacks numbered tensors along the dimension of `edits`, return their lists' prefixes."""
        stored_rows = self._trace_old_rows(conversion, edits)
        if any(stored.dim is not None for stored in stored_rows):
            return []
        prefixes = [names[0].rpartition(".0.")[0] + "." for names in conversion.source_groups]
        rows_by_name = dict(zip(conversion.source_names, stored_rows, strict=True))
        for prefix, names in zip(prefixes, conversion.source_groups, strict=True):
            if not all(name.startswith(f"{prefix}{rows_by_name[name].rows[0]}.") for name in names):
                raise _build_untranslatable_error(conversion)
        return list(dict.fromkeys(prefixes))

    def translate_edits(self, conversion: WeightConversion, edits: Sequence[RowEdit]) -> list[RowEdit]:
        """Return an edit for each input of `conversion`, such that it produces its results with their `edits`."""
        cache_key = _get_cache_key(conversion, [self._shapes[name] for name in conversion.source_names], tuple(edits))
        if cache_key not in self._edits:
            self._edits[cache_key] = self._compute_edits(conversion, edits)
        return self._edits[cache_key]

    def _compute_edits(self, conversion: WeightConversion, edits: Sequence[RowEdit]) -> list[RowEdit]:
        names = conversion.source_names
        old_rows = self._trace_old_rows(conversion, edits)
        source_rows = _concatenate_source_rows(edits)
        # A new row belongs to the same stored tensor as the row before it.
        neighbors = source_rows[np.maximum.accumulate(np.where(source_rows == NEW, 0, np.arange(len(source_rows))))]
        new_shapes = [
            with_size(self._shapes[name], old.dim or 0, int(np.isin(neighbors, old.rows).sum()))
            for name, old in zip(names, old_rows, strict=True)
        ]
        [new_conversion] = self._new_architecture.plan_loading(names)
        new_rows = self._trace_rows(new_conversion, new_shapes, _get_edited_dims(edits))
        row_count = sum(edit.selections[0][1].old_size for edit in edits)
        stored_edits = []
        for old, new in zip(old_rows, new_rows, strict=True):
            stored_indices = np.full(row_count + 1, _ABSENT)
            stored_indices[old.rows] = np.arange(len(old.rows))
            stored_indices[NEW] = NEW
            rows = stored_indices[source_rows[new.rows]]
            if old.dim is None or (rows == _ABSENT).any():
                raise _build_untranslatable_error(conversion)
            stored_edits.append(RowEdit(((old.dim, RowSelection(rows, len(old.rows))),)))
        return stored_edits

    def _trace_old_rows(self, conversion: WeightConversion, edits: Sequence[RowEdit]) -> list[_StoredRows]:
        if any(len(edit.selections) != 1 for edit in edits):
            raise _build_untranslatable_error(conversion)
        shapes = [self._shapes[name] for name in conversion.source_names]
        return self._trace_rows(conversion, shapes, _get_edited_dims(edits))

    def _trace_rows(self, conversion: WeightConversion, shapes: Sequence[Shape], dims: Shape) -> list[_StoredRows]:
        """Invert `conversion` for inputs of `shapes`, on results whose values are their indices along `dims`."""
        cache_key = _get_cache_key(conversion, shapes, dims)
        if cache_key not in self._traces:
            names = conversion.source_names
            inputs = {name: build_index_tensor(shape, 0) for name, shape in zip(names, shapes, strict=True)}
            trace = trace_conversion(conversion, inputs)
            results = [trace.results[target].shape for target in conversion.targets]
            starts = accumulate((shape[dim] for shape, dim in zip(results, dims, strict=True)), initial=0)
            index_tensors = map(build_index_tensor, results, dims, starts, strict=False)
            stored = trace.compute_inputs(dict(zip(conversion.targets, index_tensors, strict=True)))
            self._traces[cache_key] = [_read_stored_rows(conversion, stored[name]) for name in names]
        return self._traces[cache_key]


def _get_cache_key(conversion: WeightConversion, shapes: Sequence[Shape], details: object) -> object:
    return mask_numbers(conversion.source_names[0]), tuple(shapes), details


def _get_edited_dims(edits: Sequence[RowEdit]) -> Shape:
    return tuple(edit.selections[0][0] for edit in edits)


def _concatenate_source_rows(edits: Sequence[RowEdit]) -> Array:
    selections = [edit.selections[0][1] for edit in edits]
    starts = accumulate((selection.old_size for selection in selections), initial=0)
    return np.concatenate(
        [np.where(part.rows == NEW, NEW, part.rows + start) for part, start in zip(selections, starts, strict=False)]
    )


def _read_stored_rows(conversion: WeightConversion, indices: LazyTensor) -> _StoredRows:
    """Find the one dimension along which the values of `indices` vary."""
    origin = (0,) * len(indices.shape)
    lines = [
        indices.read_block(origin, with_size((1,) * len(origin), dim, size)).ravel()
        for dim, size in enumerate(indices.shape)
    ]
    varying_dims = [dim for dim, line in enumerate(lines) if line.min() != line.max()]
    if not varying_dims:
        return _StoredRows(None, lines[0][:1])
    rows = lines[varying_dims[0]]
    if len(varying_dims) > 1 or len(np.unique(rows)) < len(rows):
        raise _build_untranslatable_error(conversion)
    return _StoredRows(varying_dims[0], rows)


def _build_untranslatable_error(conversion: WeightConversion) -> ConversionError:
    return ConversionError(
        f"transformers builds {format_name_list(conversion.targets)} from "
        f"{format_name_list(conversion.source_names, 2)} in a way that mixes the edited dimension with others.",
        "Load the model, save it with save_pretrained(save_original_format=False), and edit that directory.",
    )
