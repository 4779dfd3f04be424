"""Replaces the tensors of quantized weights with their values."""

from collections import Counter
from collections.abc import Sequence

from ckptsurgeon.contents.changes import Removed, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.names.rename import rename_entries
from ckptsurgeon.edits.selection import dequantize_weight
from ckptsurgeon.edits.values.quantization_markers import list_obsolete_quantization_tensors
from ckptsurgeon.names.quantization.weights import QuantizedWeight, get_dequantized_name
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.text import format_count


def with_dequantized_weights(index: Index, weights: Sequence[QuantizedWeight], dtype: DType | None) -> Index:
    """Return `index` with each of `weights` as one plain tensor, under its name in the unquantized model.

    With `dtype=None`, each weight has the dtype that its decoder returns.
    """
    values = {weight.codes: dequantize_weight(index, weight.codes, dtype) for weight in weights}
    obsolete_names = list_obsolete_quantization_tensors(index, weights)
    edited = index.with_data(values, ValueChange.CAST)
    entries = {name: entry for name, entry in edited.entries.items() if name not in obsolete_names}
    edited = edited.with_changes(Removed(obsolete_names), entries=entries)
    moves = {weight.codes: get_dequantized_name(weight.codes) for weight in weights if weight.packing}
    if any(name != new_name for name, new_name in moves.items()):
        edited = rename_entries(edited, moves)
    weight_counts = Counter(weight.kind for weight in weights)
    notes = [f"{format_count(count, f'{kind} weight')} dequantized" for kind, count in weight_counts.items()]
    return edited.with_report(Report(notes=notes))
