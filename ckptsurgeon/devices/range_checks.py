"""Finding values that a cast cannot represent, before any write. Torch tensors are checked on their device."""

from collections.abc import Sequence
from typing import Any

from ckptsurgeon.devices.statistics import compute_min_max
from ckptsurgeon.numerics.casting import (
    build_range_error,
    find_first_out_of_range_value,
    is_range_representable,
    may_exceed_range,
    upcast_small_floats,
)
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor
from ckptsurgeon.tensors.threads import map_chunks


def validate_cast_ranges(casts: Sequence[tuple[str, LazyTensor, DType]]) -> None:
    """Read each `(name, data, dtype)` now, and raise if a value is out of range. For writes that cannot be undone."""
    for index, value in find_out_of_range_values([(data, dtype) for _, data, dtype in casts]).items():
        name, _, dtype = casts[index]
        raise build_range_error(value, dtype, name, name, is_model=True)


def find_out_of_range_values(casts: Sequence[tuple[LazyTensor, DType]]) -> dict[int, Any]:
    """Return, by index in `casts`, the first value of each tensor that its target dtype cannot represent."""
    indices = _find_casts_to_scan(casts)

    def scan_chunk(group_index: int, start: int, stop: int) -> Any:
        data, dtype = casts[indices[group_index]]
        return find_first_out_of_range_value(upcast_small_floats(data.read(start, stop), data.dtype), dtype)

    results = map_chunks([[casts[index][0]] for index in indices], scan_chunk, chunk_size=2 * CHUNK_ELEMENTS)
    outliers: dict[int, Any] = {}
    for index, chunk_results in zip(indices, results, strict=True):
        for value in chunk_results:
            if value is not None:
                outliers.setdefault(index, value)
    return outliers


def _find_casts_to_scan(casts: Sequence[tuple[LazyTensor, DType]]) -> list[int]:
    """Return the indices of the casts that neither the dtypes nor the tensor's minimum and maximum prove safe."""
    narrowing_indices = [index for index, (data, dtype) in enumerate(casts) if may_exceed_range(data.dtype, dtype)]
    if not narrowing_indices:
        return []
    ranges = compute_min_max([casts[index][0] for index in narrowing_indices])
    indices = []
    for range_index, index in enumerate(narrowing_indices):
        data, dtype = casts[index]
        if range_index not in ranges or not is_range_representable(ranges[range_index], data.dtype.is_inexact, dtype):
            indices.append(index)
    return indices
