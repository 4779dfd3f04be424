"""The cast command, which changes the dtype of floating-point weights."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.components import get_component_index, iter_config_sections, list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.selectors import CheckpointNames
from ckptsurgeon.edits.selection import select_float_tensors
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.libraries.transformers_float32 import get_float32_patterns
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.names.quantization.weights import QuantizedWeight
from ckptsurgeon.names.selectors import MatchKind, Selection, Selector
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.lazy import LazyTensor
lazy from ckptsurgeon.edits.dequantization.weights import with_dequantized_weights
lazy from ckptsurgeon.edits.values.quantization_markers import (
    is_model_quantization_marker,
    list_obsolete_quantization_tensors,
)


def cast_tensors(index: Index, dtype: DType, only: Selector | None, exclude: Selector | None) -> Index:
    """Cast the selected weights to `dtype`. Scaled FP8 weights are dequantized; other quantized weights are skipped."""
    selection = select_entries_and_buffers(index, only, exclude)
    return cast_selection(index, selection, dtype, _select_fp8_weights(index, selection, dtype))


def cast_selection(index: Index, selection: Selection, dtype: DType, decoded: Sequence[QuantizedWeight]) -> Index:
    """Dequantize the weights `decoded` to `dtype`, and cast the plain weights of `selection` to it."""
    floats, skipped = select_float_tensors(index, selection)
    consumed_names = set(list_obsolete_quantization_tensors(index, decoded)) if decoded else set()
    consumed_names.update(weight.codes for weight in decoded)
    skipped |= _find_uncastable_tensors(index, selection, floats)
    plain_tensors = {name: data for name, data in floats.items() if name not in skipped and name not in consumed_names}
    buffer_names = _find_float_buffers(index, selection)
    if not plain_tensors and not decoded and not buffer_names:
        _raise_empty_selection_error(index, selection)

    cast_values, unchanged = _cast_plain_tensors(index, plain_tensors, dtype, selection)
    edited = _with_cast_buffers(index, buffer_names, dtype).with_data(cast_values, ValueChange.CAST)
    if decoded:
        edited = with_dequantized_weights(edited, decoded, dtype)

    skipped = {name: reason for name, reason in (skipped | unchanged).items() if name not in consumed_names}
    return edited.with_report(Report(skipped=skipped))


def select_entries_and_buffers(index: Index, only: Selector | None, exclude: Selector | None) -> Selection:
    """Apply `only` and `exclude` to the entries of `index` and the non-persistent buffers of its pickled models."""
    buffers = index.non_persistent_buffers
    names = CheckpointNames({**index.entries, **buffers}, index.label, index.roles, ()) if buffers else index.names
    selection = names.select_names(only, exclude)
    if selection.excluded:
        selection.validate_no_split_ties(index.find_ties(selection.excluded))
    return selection


def _find_uncastable_tensors(index: Index, selection: Selection, floats: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Return the reason for skipping each selected tensor that is complex or belongs to a quantization."""
    reasons = {
        name: f"{data.dtype} is not a real floating-point dtype"
        for name, data in floats.items()
        if data.dtype.kind != "float"
    }
    quantized = index.roles.quantized
    if quantized:
        for name, weight in quantized.items():
            if name in selection.selected:
                reasons[name] = f"quantized as {weight.kind}"
        reasons |= {name: "quantization marker" for name in floats if is_model_quantization_marker(name)}
    return reasons


def _find_float_buffers(index: Index, selection: Selection) -> set[str]:
    buffers = index.non_persistent_buffers
    return {name for name, entry in buffers.items() if name in selection.selected and entry.data.dtype.kind == "float"}


def _raise_empty_selection_error(index: Index, selection: Selection) -> NoReturn:
    quantized = index.roles.quantized
    packed_names = [name for name in selection.selected if name in quantized and not quantized[name].is_scaled]
    quantized.validate_unquantized_names(packed_names, index.label)
    raise SurgeryError(f"There is no floating-point tensor to cast in the selected part of {index.label}.")


def _cast_plain_tensors(
    index: Index, tensors: Mapping[str, LazyTensor], dtype: DType, selection: Selection
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the cast values of `tensors`, and a reason for each one that already has its target dtype."""
    implicit_names = [name for name in tensors if selection.selected[name] is not MatchKind.NAMED]
    float32_names = _find_float32_names(index, dtype).intersection(implicit_names)
    names_by_tie = _group_by_tie_marker(index)
    values = {}
    unchanged = {}
    for name, data in tensors.items():
        target_dtype = FLOAT32 if name in float32_names else dtype
        if data.dtype is target_dtype:
            unchanged[name] = "the model requires float32" if name in float32_names else f"already {dtype}"
            continue
        # An overflow error suggests an `exclude`, which has to cover all names of a tie.
        tied_names = names_by_tie.get(index.tensors[name].tie)
        tie_selector = suggest_selector(tied_names, index.tensors) if tied_names else None
        values[name] = cast_lazy_tensor(data, target_dtype, name, selector=tie_selector)
    return values, unchanged


def _select_fp8_weights(index: Index, selection: Selection, dtype: DType) -> list[QuantizedWeight]:
    """Return the FP8 weights to dequantize. Raises if a selected one cannot be decoded reliably."""
    quantized = index.roles.quantized
    if not quantized:
        return []
    floats, _ = select_float_tensors(index, selection)
    selected = quantized.find_weights_by_codes(floats)
    quantized.validate_unquantized_names((weight.codes for weight in selected if not weight.scales), index.label)
    if dtype.bits <= 8:
        return []
    undecodable = [weight for weight in selected if weight.problem]
    if undecodable:
        first = undecodable[0]
        names = {name for weight in undecodable for name in weight.names}
        raise SurgeryError(
            f"Cannot dequantize the FP8 weight {escape_control_characters(first.codes)} in {index.label}: "
            f"{first.problem}.",
            "Pass the model's directory with its config, or dequantize it with the library that wrote it. "
            f"To cast only the other tensors, use {format_option('exclude', suggest_selector(names, index.tensors))}.",
        )
    return [weight for weight in selected if weight.is_scaled]


def _group_by_tie_marker(index: Index) -> dict[object, list[str]]:
    """Return the names that share each tie marker. The ties are not verified, which would read the tensors."""
    names_by_tie: dict[object, list[str]] = {}
    for name, entry in index.tensors.items():
        if entry.tie is not None:
            names_by_tie.setdefault(entry.tie, []).append(name)
    return names_by_tie


def _find_float32_names(index: Index, dtype: DType) -> set[str]:
    """Return the names that `from_pretrained(dtype=dtype)` would keep in float32."""
    names: set[str] = set()
    if not index.config:
        return names
    for component in list_components(index):
        model = get_component_index(index, component.prefix)
        patterns: list[str] = []
        for _, section in iter_config_sections(model.config or {}):
            patterns += get_float32_patterns(section.get("model_type"), dtype.name)
        if patterns:
            regex = re.compile("|".join(patterns))
            names.update(component.prefix + name for name in model.tensors if regex.search(name))
    return names


def _with_cast_buffers(index: Index, names: Collection[str], dtype: DType) -> Index:
    """Return `index` with the non-persistent buffers `names` of its pickled models cast to `dtype`."""
    if not names or index.layout is None:
        return index
    containers = dict(index.layout.containers)
    for prefix, container in containers.items():
        cast_buffers = {
            key: replace(entry, data=cast_lazy_tensor(entry.data, dtype, prefix + key))
            for key, entry in container.non_persistent_buffers.items()
            if prefix + key in names
        }
        containers[prefix] = replace(
            container, non_persistent_buffers={**container.non_persistent_buffers, **cast_buffers}
        )
    return replace(index, layout=replace(index.layout, containers=containers)).with_report(
        Report(written=sorted(names))
    )
