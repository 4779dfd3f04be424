"""Pickles whose weights are NumPy arrays: listing those arrays as tensors, and writing tensors back as arrays."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import Global, Instance
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.formats.pickles.containers import format_state_dict_conversion
from ckptsurgeon.formats.pickles.known_types import build_bytes_node, is_numpy_node, view_array
from ckptsurgeon.formats.pickles.rendering import render_bytes
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, UINT8
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor

_NDARRAY = Global("numpy", "ndarray")
_GENERATOR_DTYPES = ("uint32", "uint64")  # the state of NumPy's random generators, and never a weight


@dataclass(eq=False)
class ArrayOrigin:
    """The `TensorEntry.format_details` of a tensor that was read from the pickled array `node`."""

    node: Instance
    data: LazyTensor


def list_weight_arrays_as_tensors(index: Index) -> Index:
    """Return `index` with the NumPy arrays that are weights listed as tensors.

    If `index` has torch tensors, its arrays are statistics, histories or generator state, and remain values.
    """
    if index.tensors:
        return index
    origins_by_node: dict[Instance, ArrayOrigin | None] = {}
    origins = {}
    for name, entry in index.entries.items():
        if isinstance(entry, ValueEntry) and is_numpy_node(entry.node):
            if entry.node not in origins_by_node:
                origins_by_node[entry.node] = _read_array(entry.node)
            origin = origins_by_node[entry.node]
            if origin:
                origins[name] = origin
    if not origins:
        return index
    names = _select_weight_names(index, origins)
    markers = create_tie_markers(Ties.from_identities((name, origins[name]) for name in names))
    tensors = {name: TensorEntry(origins[name].data, markers.get(name), origins[name]) for name in names}
    if index.layout and index.layout.is_bare:
        return replace(index, entries={"tensor": tensors["value"]})
    return replace(index, entries={**index.entries, **tensors})


def _read_array(node: Instance) -> ArrayOrigin | None:
    """Read the pickled array `node` as a tensor.

    Returns None for a scalar, a subclass, a malformed array, and an array of a dtype that no weight has.
    """
    try:
        if node.constructor.name == "scalar" or (node.constructor.name == "_reconstruct" and node.args[0] != _NDARRAY):
            return None
        array = view_array(node)
    except ValueError, TypeError, LookupError, AttributeError:
        return None
    if array.dtype.name not in DTYPES_BY_NAME or array.dtype.name in _GENERATOR_DTYPES:
        return None
    content = MemoryBytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8), "memory")
    return ArrayOrigin(node, StoredTensor(DTYPES_BY_NAME[array.dtype.name], array.shape, content))


def _select_weight_names(index: Index, origins: dict[str, ArrayOrigin]) -> list[str]:
    """Return the names in `origins` that are weights.

    These are the arrays of each top-level container that has a matrix or only arrays, or all arrays if there is no such
    container.
    """
    locations = index.layout.locations if index.layout else {}
    groups = defaultdict(list)
    for name in index.entries:
        prefix, _ = locations.get(name, ("", None))
        groups[prefix.partition(".")[0]].append(name)
    weights = []
    for top_level_key, names in groups.items():
        arrays = [name for name in names if name in origins]
        has_only_arrays = bool(top_level_key) and len(arrays) == len(names)
        if has_only_arrays or any(_is_matrix(origins[name].data) for name in arrays):
            weights += arrays
    return weights if weights and len(origins) < len(index.entries) else list(origins)


def _is_matrix(data: LazyTensor) -> bool:
    is_placeholder = data.dtype is UINT8 and not data.size  # in a snapshot's skeleton, it replaces every tensor
    return len(data.shape) > 1 or is_placeholder


def find_array_template(index: Index) -> Instance | None:
    """Return an array node of `index` if the input's weights are arrays. All tensors are then written as arrays."""
    first_entry = next(iter(index.original.tensors.values()), None)
    if first_entry is None or not isinstance(first_entry.format_details, ArrayOrigin):
        return None
    return next(
        (
            entry.format_details.node
            for entry in index.tensors.values()
            if isinstance(entry.format_details, ArrayOrigin)
        ),
        None,
    )


def mark_arrays_as_torch_tensors(index: Index) -> Index:
    """Return `index` with its arrays marked to be written as torch tensors."""
    arrays = {name: entry for name, entry in index.tensors.items() if isinstance(entry.format_details, ArrayOrigin)}
    tensors = {name: replace(entry, format_details=None) for name, entry in arrays.items()}
    return replace(index, entries={**index.entries, **tensors}) if tensors else index


def build_array_node(data: LazyTensor, template: Instance, protocol: int) -> Instance:
    """Build the node of a NumPy array with the elements of `data`, for the NumPy version that pickled `template`."""
    dtype = data.dtype.numpy
    dtype_state = (3, dtype.str[0], None, None, None, -1, -1, 0)
    dtype_node = Instance("REDUCE", Global("numpy", "dtype"), (dtype.str[1:], False, True), [("BUILD", dtype_state)])
    content = render_bytes(Output(data.nbytes, [(0, data)], lambda _: ()))
    state: tuple[Any, ...] = (1, data.shape, dtype_node, False, build_bytes_node(content, protocol))
    package = template.constructor.module.rpartition(".")[0]
    arguments = (_NDARRAY, (0,), build_bytes_node(b"b", protocol))
    return Instance("REDUCE", Global(f"{package}.multiarray", "_reconstruct"), arguments, [("BUILD", state)])


def validate_tensors_writable_as_arrays(index: Index) -> None:
    """Raise for tensors of `index` that cannot be written as arrays, before any of them is computed."""
    limits.validate_limit(index.nbytes, limits.MAX_PICKLE_BYTES, "bytes of pickle", "The output")
    for name, entry in index.tensors.items():
        dtype = entry.data.dtype
        if dtype.kind == "opaque" or dtype.numpy.isbuiltin != 1:
            raise SurgeryError(
                f"{escape_control_characters(name)} would be written as a NumPy array, and NumPy has no dtype {dtype}.",
                f"Use {format_step('cast', 'fp16')}, or add {format_state_dict_conversion()} to write torch tensors.",
            )
