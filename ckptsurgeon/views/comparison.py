"""Comparing two indexes, to build a `Diff`."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping

from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import are_graphs_equivalent, describe_node
from ckptsurgeon.contents.roles import TRAINING_ROLES
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.edits.dequantization.sources import decode_for_comparison
from ckptsurgeon.edits.selection import dequantize_measurable_weights
from ckptsurgeon.errors import format_option
from ckptsurgeon.names.selectors import Names, Selection
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.views.diff import Diff
from ckptsurgeon.views.distances import Distance, compute_distances
from ckptsurgeon.views.tensor_files import find_optimizer_files

type _TensorPairsByName = dict[str, tuple[LazyTensor, LazyTensor]]


def compare_indexes(
    old_index: Index, new_index: Index, select_names: Callable[[Names], Selection] | None, *, is_matched: bool
) -> Diff:
    """Return the differences from `old_index` to `new_index`.

    Args:
        old_index: The old version.
        new_index: The new version.
        select_names: Selects from the names of both indexes. With None, all names are compared.
        is_matched: Whether the caller has already paired the names, as `match=True` does.
    """
    old_index, new_index = decode_for_comparison(old_index, new_index)
    old_entries = _collect_comparable_entries(old_index, new_index)
    new_entries = _collect_comparable_entries(new_index, old_index)
    names: Iterable[str] = {**old_entries, **new_entries}
    if select_names is not None:
        names = select_names(Names(dict.fromkeys(names), f"{old_index.label} or {new_index.label}")).selected
    common_names = [name for name in names if name in old_entries and name in new_entries]

    tensor_pairs, details = _compare_headers(common_names, old_entries, new_entries)
    changed_names = _find_changed_names(tensor_pairs, details)
    changed_pairs = {name: pair for name, pair in tensor_pairs.items() if name in changed_names}
    distances_by_name = _measure_distances(changed_pairs, old_index, new_index)
    unmeasured_names = sorted(changed_names.difference(details, distances_by_name))
    details |= dict.fromkeys(unmeasured_names, "other bytes")
    return Diff(
        title=f"{old_index.label} -> {new_index.label}",
        changed=[name for name in common_names if name in changed_names],
        added=[name for name in names if name not in old_entries],
        removed=[name for name in names if name not in new_entries],
        unchanged=[name for name in common_names if name not in changed_names],
        distances=distances_by_name,
        details=details,
        _plotted_names=_select_plotted_names(tensor_pairs, old_index),
        _rename_hint=_format_rename_hint(is_matched),
    )


def _collect_comparable_entries(index: Index, other: Index) -> Mapping[str, TensorEntry | ValueEntry]:
    """Return the entries of `index`, plus the extra content that `other` can store too.

    The extra content is metadata, the config, non-persistent buffers, and optimizer files under their stems.
    """
    extras: dict[str, TensorEntry | ValueEntry] = {}
    if _has_pickled_module(other):
        extras.update(index.non_persistent_buffers)
    if index.config is not None and other.config is not None:
        extras.update((f"config.{key}", ValueEntry(value)) for key, value in index.config.items())
    if index.format.startswith("safetensors") and other.format.startswith("safetensors"):
        extras.update(
            (f"metadata.{key}", ValueEntry(text))
            for key, text in index.metadata.items()
            if (key, text) != ("format", "pt")
        )
    other_optimizer_files = find_optimizer_files(other)
    for file_name, open_file in find_optimizer_files(index).items():
        if file_name in other_optimizer_files:
            prefix = posixpath.splitext(file_name)[0]
            extras.update((f"{prefix}.{name}", entry) for name, entry in open_file().entries.items())
    return {**index.entries, **{name: value for name, value in extras.items() if name not in index.entries}}


def _has_pickled_module(index: Index) -> bool:
    if not index.layout:
        return False
    return any(container.is_module for container in index.layout.containers.values())


def _compare_headers(
    names: Iterable[str],
    old_entries: Mapping[str, TensorEntry | ValueEntry],
    new_entries: Mapping[str, TensorEntry | ValueEntry],
) -> tuple[_TensorPairsByName, dict[str, str]]:
    """Return the tensor pairs of equal shape, and a description of each changed shape, dtype or non-tensor value."""
    tensor_pairs: _TensorPairsByName = {}
    details: dict[str, str] = {}
    for name in names:
        old = old_entries[name]
        new = new_entries[name]
        if isinstance(old, TensorEntry) and isinstance(new, TensorEntry):
            if old.data.shape != new.data.shape:
                details[name] = f"{old.data.shape} -> {new.data.shape}"
                continue
            if old.data.dtype is not new.data.dtype:
                details[name] = f"{old.data.dtype} -> {new.data.dtype}"
            tensor_pairs[name] = (old.data, new.data)
        elif (
            isinstance(old, TensorEntry)
            or isinstance(new, TensorEntry)
            or not are_graphs_equivalent(old.node, new.node)
        ):
            details[name] = f"{_describe_entry(old)} -> {_describe_entry(new)}"
    return tensor_pairs, details


def _describe_entry(entry: TensorEntry | ValueEntry) -> str:
    return "a tensor" if isinstance(entry, TensorEntry) else describe_node(entry.node)


def _find_changed_names(tensor_pairs: _TensorPairsByName, known_changes: Collection[str]) -> set[str]:
    """Return `known_changes`, plus the names of the other tensor pairs whose bytes differ."""
    validate_readable((data for pair in tensor_pairs.values() for data in pair), undoable=True)
    candidate_names = [name for name in tensor_pairs if name not in known_changes]
    changed_indices = find_unequal_pairs([tensor_pairs[name] for name in candidate_names])
    return {*known_changes, *(candidate_names[pair_index] for pair_index in changed_indices)}


def _measure_distances(tensor_pairs: _TensorPairsByName, old_index: Index, new_index: Index) -> dict[str, Distance]:
    """Return the distance of each numeric pair in `tensor_pairs`. A quantized weight is decoded, or else omitted."""
    old_values = dequantize_measurable_weights(old_index)
    new_values = dequantize_measurable_weights(new_index)
    undecodable_names = _find_code_names(old_index) - old_values.keys()
    undecodable_names |= _find_code_names(new_index) - new_values.keys()
    measurable_pairs: _TensorPairsByName = {}
    for name, (old_data, new_data) in tensor_pairs.items():
        old = old_values.get(name, old_data)
        new = new_values.get(name, new_data)
        if name not in undecodable_names and old.shape == new.shape and _is_distance_defined(old, new):
            measurable_pairs[name] = (old, new)
    return dict(zip(measurable_pairs, compute_distances(list(measurable_pairs.values())), strict=True))


def _find_code_names(index: Index) -> set[str]:
    return {weight.codes for weight in index.roles.quantized.weights}


def _is_distance_defined(old_data: LazyTensor, new_data: LazyTensor) -> bool:
    kinds = {old_data.dtype.kind, new_data.dtype.kind}
    return "opaque" not in kinds and ("complex" not in kinds or len(kinds) == 1)


def _select_plotted_names(names: Collection[str], index: Index) -> set[str]:
    """Return the weights and buffers among `names`, or all `names` if the selection has only training state."""
    quantized = index.roles.quantized
    own_names = index.entries.keys() | index.non_persistent_buffers.keys()  # excludes the entries of optimizer files
    plotted_names = set()
    for name in names:
        is_quantization_parameter = name in quantized and name != quantized[name].codes
        if name in own_names and not is_quantization_parameter and index.roles[name] not in TRAINING_ROLES:
            plotted_names.add(name)
    return plotted_names or set(names)


def _format_rename_hint(is_matched: bool) -> str:
    if is_matched:
        return "if the added and removed names are the same tensors, `match` infers the renames"
    return f"if the added and removed names are the same tensors, {format_option('match')} pairs them as `load` does"
