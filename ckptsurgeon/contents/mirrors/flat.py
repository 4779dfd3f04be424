"""Finds flat mirrors: the buckets in which distributed optimizers store master weights and optimizer state."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.by_name import iter_model_prefixes
from ckptsurgeon.contents.mirrors.mirror import FlatMirror
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.numerics.casting import upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor

_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)  # in elements
_MAX_PADDING = 0.02  # the fraction of a bucket that any other alignment may add
_PROBE_COUNT = 8
_PROBE_LENGTH = 8
_PROBE_TOLERANCE = 2**-7  # relative; covers rounding to bfloat16


def find_flat_mirrors(index: Index, names: Collection[str]) -> list[FlatMirror]:
    """Find the vectors in `names` whose size, alone or summed over numbered siblings, is that of a model."""
    vectors = find_possible_bucket_vectors(index, names)
    if not vectors:
        return []
    buckets: dict[str, list[str]] = defaultdict(list)
    for name in vectors:
        buckets[re.sub("[0-9]+", "#", name)].append(name)
    groups = [*([name] for name in vectors), *(group for group in buckets.values() if len(group) > 1)]
    groups.sort(key=lambda group: _count_elements(index, group))
    element_counts = [_count_elements(index, group) for group in groups]
    mirrors = []
    for sources in _iter_parameter_sets(index, names, set(vectors)):
        sizes = [index.tensors[name].data.size for name in sources]
        total = sum(sizes)
        if element_counts[-1] < total:
            continue
        padded_totals = _compute_padded_totals(sizes)
        for group, element_count in zip(groups, element_counts, strict=True):
            has_small_padding = total <= element_count <= total * (1 + _MAX_PADDING) + len(group) - 1
            if element_count in padded_totals or has_small_padding:
                mirrors.append(FlatMirror(group, sources))
    return mirrors


def find_flat_copies(index: Index, sources: Sequence[str], names: Collection[str]) -> list[FlatMirror]:
    """Find the vectors in `names` that contain values of `sources`. This detects shards, whose size is arbitrary."""
    vectors = find_possible_bucket_vectors(index, names)
    matrices = [
        name for name in sources if len(index.shapes[name]) > 1 and index.tensors[name].data.dtype.kind == "float"
    ]
    probed = matrices[:: max(1, len(matrices) // _PROBE_COUNT)] if vectors else []
    mirrors = []
    for source in probed:
        data = index.tensors[source].data
        large_vectors = [name for name in vectors if 2 * index.tensors[name].data.size >= data.size >= _PROBE_LENGTH]
        for name in large_vectors:
            container = find_container_prefix(index, name)
            is_separate = index.layout is None or container != find_container_prefix(index, source)
            if is_separate and _contains_weight_start_or_end(index.tensors[name].data, data):
                mirrors.append(FlatMirror([name], [source]))
    return mirrors


def _count_elements(index: Index, names: Sequence[str]) -> int:
    return sum(index.tensors[name].data.size for name in names)


def find_possible_bucket_vectors(index: Index, names: Collection[str]) -> list[str]:
    """Find the floating-point vectors in `names` whose length, unlike that of a bias, is no matrix dimension."""
    dimensions = {size for shape in index.shapes.values() if len(shape) > 1 for size in shape}
    return [
        name
        for name in names
        if len(index.shapes[name]) == 1
        and index.shapes[name][0] not in dimensions
        and index.tensors[name].data.dtype.kind == "float"
        # A module's state_dict contains no optimizer bucket.
        and find_container_prefix(index, name) not in index.module_versions
    ]


def _group_names_by_model(index: Index, names: Collection[str], vectors: Collection[str]) -> list[list[str]]:
    """Return the floating-point `names` below each model prefix, with one name per tie and no candidate buckets."""
    models: dict[str, dict[object, str]] = defaultdict(dict)
    for name in names:
        entry = index.tensors[name]
        if entry.data.dtype.kind != "float" or (name in vectors and not name.endswith((".weight", ".bias"))):
            continue
        for prefix in iter_model_prefixes(index, name):
            models[prefix].setdefault(entry.tie or name, name)
    return [list(model.values()) for model in models.values()]


def _iter_parameter_sets(index: Index, names: Collection[str], vectors: Collection[str]) -> Iterator[list[str]]:
    """Yield the subsets of `names` that an optimizer may have flattened: a module's weights, tensors or matrices."""
    for model_names in _group_names_by_model(index, names, vectors):
        tensors = [name for name in model_names if index.shapes[name]]
        weights = [name for name in tensors if index.roles[name] is not Role.BUFFER]
        matrices = [name for name in weights if len(index.shapes[name]) > 1]
        for sources in dict.fromkeys(map(tuple, (weights, tensors, matrices))):
            if matrices and len(sources) > 1:
                yield list(sources)


def _compute_padded_totals(sizes: Sequence[int]) -> set[int]:
    """Return the total element counts that result from aligning each of `sizes`, their sum, or both."""
    totals = {sum(_round_up_to_alignment(size, alignment) for size in sizes) for alignment in _ALIGNMENTS}
    return {_round_up_to_alignment(total, alignment) for total in totals for alignment in _ALIGNMENTS}


def _round_up_to_alignment(size: int, alignment: int) -> int:
    return (size + alignment - 1) // alignment * alignment


def _contains_weight_start_or_end(vector: LazyTensor, weight: LazyTensor) -> bool:
    probes = [_read_floats(weight, start, start + _PROBE_LENGTH) for start in (0, weight.size - _PROBE_LENGTH)]
    probes = [probe for probe in probes if len(np.unique(probe)) > _PROBE_LENGTH // 2]
    for start in range(0, vector.size if probes else 0, CHUNK_ELEMENTS):
        chunk = _read_floats(vector, start, min(vector.size, start + CHUNK_ELEMENTS + _PROBE_LENGTH))
        if any(_contains_sequence(chunk, probe) for probe in probes):
            return True
    return False


def _read_floats(data: LazyTensor, start: int, stop: int) -> Array:
    return upcast_small_floats(data.read(start, stop), data.dtype)


def _contains_sequence(values: Array, sequence: Array) -> bool:
    with np.errstate(all="ignore"):
        tolerances = np.abs(sequence) * _PROBE_TOLERANCE
        starts = np.flatnonzero(np.abs(values[: 1 - len(sequence)] - sequence[0]) <= tolerances[0])
        for offset in range(1, len(sequence)):
            starts = starts[np.abs(values[starts + offset] - sequence[offset]) <= tolerances[offset]]
    return bool(starts.size)
