"""Encodings: a quantized weight is saved with all its parts, or is decoded together with its markers.

The edits reject arithmetic on the parts of a quantized weight. This module validates the combined result of all edits.
"""

from collections.abc import Iterator, Mapping, Sequence

from ckptsurgeon.contents.changes import RestoredValues, ValueChange
from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import escape_control_characters, format_option
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.quantization.weights import QuantizedWeight, find_quantized_weights
from ckptsurgeon.names.segments import get_common_path
from ckptsurgeon.validation.violation import PlannedOutput, Violation
lazy from ckptsurgeon.edits.values.quantization_markers import (
    is_model_quantization_marker,
    list_config_markers,
    list_dequantized_names,
)
lazy from ckptsurgeon.names.quantization.declarations import MODEL_MARKER, get_file_prefix, is_declaration_file


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    if not index.changes or not index.original.roles.quantized:
        return
    dequantized = list_dequantized_names(index)
    yield from _find_partial_edit_violations(index, set(dequantized))
    yield from _find_separated_scale_violations(index)
    if dequantized and not (output and output.request.keep_config):
        yield from _find_partial_dequantization_violations(
            index, dequantized, output is None or output.format.is_directory
        )


def _find_partial_edit_violations(index: Index, dequantized: set[str]) -> Iterator[Violation]:
    """Yield a violation for each weight outside `dequantized` whose parts are partly removed or modified."""
    for weight in index.original.roles.quantized.weights:
        if dequantized.issuperset(index.get_derived_names(weight.codes)):
            continue
        parts = (weight.codes, *weight.scales)
        missing = [part for part in parts if not index.get_derived_names(part)]
        if missing:
            yield _build_weight_violation(
                weight, f"would lose {format_name_list(missing)}", "Retain or remove all parts together."
            )
            continue
        changed = _list_changed_parts(index, {part: index.get_derived_names(part) for part in parts})
        if changed:
            is_replaced = len(changed) == len(parts) and all(
                _has_replaced_values(index, name) for name in changed.values()
            )
            if not is_replaced:
                advice = "Exclude all parts from the edit, or edit the unquantized model."
                yield _build_weight_violation(
                    weight, f"would be corrupted by the edit of {format_name_list(changed)}", advice
                )


def _list_changed_parts(index: Index, descendants: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map each original name in `descendants` to a derived name whose data has changed."""
    opened = index.original.tensors
    return {
        part: name
        for part, names in descendants.items()
        for name in names
        if name not in index.tensors or index.tensors[name].data is not opened[part].data
    }


def _has_replaced_values(index: Index, name: str) -> bool:
    lineage = index.lineages[name]
    if lineage.original_name is None or not lineage.steps:
        return False
    return all(step is ValueChange.REPLACED or isinstance(step, RestoredValues) for step in lineage.steps)


def _find_separated_scale_violations(index: Index) -> Iterator[Violation]:
    """Yield a violation for each quantized weight whose scales would not be detected after renames and copies."""
    moved = [weight for weight in index.roles.quantized.weights if _has_new_structure(index, weight)]
    if not moved:
        return
    redetected = find_quantized_weights({name: entry.data for name, entry in index.tensors.items()}, index.config)
    for weight in moved:
        names = redetected[weight.codes].names if weight.codes in redetected else ()
        separated = [name for name in weight.scales if name not in names]
        if separated:
            advice = "Apply the same rename to all parts."
            yield _build_weight_violation(weight, f"would be separated from {format_name_list(separated)}", advice)


def _has_new_structure(index: Index, weight: QuantizedWeight) -> bool:
    """Whether the names of the parts of `weight` have changed in more than their common prefix."""
    names = [weight.codes, *weight.scales]
    origins = [index.lineages[name].original_name or "" for name in names]
    return _strip_common_prefix(names) != _strip_common_prefix(origins)


def _strip_common_prefix(names: list[str]) -> list[str]:
    prefix_length = len(get_common_path(name.split(".") for name in names))
    return [name[prefix_length:].removeprefix(".") for name in names]


def _build_weight_violation(weight: QuantizedWeight, problem: str, advice: str) -> Violation:
    return Violation(
        f"{escape_control_characters(weight.codes)}, which is quantized as {weight.kind}, {problem}.",
        f"Its parts are {format_name_list(weight.names)}. {advice}",
    )


def _find_partial_dequantization_violations(
    index: Index, dequantized: Sequence[str], is_directory: bool
) -> Iterator[Violation]:
    """Yield a violation for each model-wide marker whose weights are only partly in `dequantized`."""
    markers = {name: name.removesuffix(MODEL_MARKER) for name in index.tensors if is_model_quantization_marker(name)}
    if is_directory:
        paths = index.directory.files if index.directory else ()
        markers |= {path: get_file_prefix(path) for path in paths if is_declaration_file(path)}
        for part in list_components(index):
            markers |= {f"The config's {key}": part.prefix for key in list_config_markers(index, part.prefix)}
    for marker, prefix in markers.items():
        remaining = [weight.codes for weight in index.roles.quantized.weights if weight.codes.startswith(prefix)]
        if remaining and any(name.startswith(prefix) for name in dequantized):
            yield Violation(
                f"Only some weights would be dequantized: {format_name_list(remaining, 2)} would remain quantized. "
                f"{escape_control_characters(marker)} applies to all weights of the model.",
                "Dequantize all quantized weights, "
                f"or pass {format_option('keep_config')} and correct that declaration manually.",
            )
