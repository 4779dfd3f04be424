"""The distance between two versions of a tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from ckptsurgeon.devices.statistics import compute_chunk_statistics, compute_min_max
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.threads import map_chunks
from ckptsurgeon.views.statistics import UNDERFLOW_THRESHOLD, read_real_values
lazy from ckptsurgeon.devices import device_transfer


@dataclass(frozen=True)
class Distance:
    """The distance between tensors `a` and `b`. It stores sums of squares, so that distances can be combined."""

    max_abs: float = 0.0
    difference_squared: float = 0.0
    a_squared: float = 0.0
    b_squared: float = 0.0

    @property
    def relative_l2(self) -> float:
        """`|b - a| / |a|`."""
        if not self.a_squared:
            return math.inf if self.difference_squared else 0.0
        return math.sqrt(self.difference_squared / self.a_squared)

    @property
    def cosine(self) -> float:
        """The cosine similarity of `a` and `b`. NaN if either is all zeros."""
        norms = math.sqrt(self.a_squared) * math.sqrt(self.b_squared)
        cosine = (self.a_squared + self.b_squared - self.difference_squared) / (2 * norms) if norms else math.nan
        return float(np.clip(cosine, -1, 1))

    def to_dict(self) -> dict[str, float]:
        return {"max_abs": self.max_abs, "relative_l2": self.relative_l2, "cosine": self.cosine}


def combine_distances(parts: Iterable[Distance]) -> Distance:
    """Return the distance over all the elements of `parts` together."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    return Distance(
        float(np.max([part.max_abs for part in parts], initial=0)),
        sum(part.difference_squared for part in parts),
        sum(part.a_squared for part in parts),
        sum(part.b_squared for part in parts),
    )


def compute_distances(pairs: Sequence[tuple[LazyTensor, LazyTensor]]) -> list[Distance]:
    """Compute the distance within each pair of tensors, which must have the same shape.

    An element that is NaN in both, or the same infinity in both, as in masks, counts as no difference.
    """
    distances_by_index = _compute_distances_on_device(pairs)
    host_indices = [pair_index for pair_index in range(len(pairs)) if pair_index not in distances_by_index]
    host_pairs = [pairs[pair_index] for pair_index in host_indices]
    chunk_distances = map_chunks(host_pairs, partial(_compute_chunk_distance, host_pairs))
    distances_by_index.update(zip(host_indices, map(combine_distances, chunk_distances), strict=True))
    return [distances_by_index[pair_index] for pair_index in range(len(pairs))]


@np.errstate(all="ignore")
def _compute_chunk_distance(
    pairs: Sequence[tuple[LazyTensor, LazyTensor]], pair_index: int, start: int, stop: int
) -> Distance:
    a, b = (read_real_values(data, start, stop) for data in pairs[pair_index])
    is_complex = pairs[pair_index][0].dtype.kind == "complex"
    distance = _build_distance(*map(float, _reduce_pair(a, b, is_complex)))
    if _is_distance_reliable(distance):
        return distance
    is_same_non_finite = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
    a, b = (np.where(is_same_non_finite, 0, values).astype(np.float64) for values in (a, b))
    return _build_distance(*map(float, _reduce_pair(a, b, is_complex)))


def _compute_distances_on_device(pairs: Sequence[tuple[LazyTensor, LazyTensor]]) -> dict[int, Distance]:
    """Return, by index in `pairs`, the distances that torch computes reliably on the tensors' own device."""
    distances_by_index = {
        pair_index: combine_distances(_build_distance(*reductions) for reductions in chunks)
        for pair_index, chunks in compute_chunk_statistics(pairs, _reduce_torch_pair).items()
    }
    # A sum of squares near zero is either an underflow or a tensor of zeros. The value range distinguishes them.
    suspect_indices = [
        pair_index for pair_index, distance in distances_by_index.items() if not _is_distance_reliable(distance)
    ]
    value_ranges = compute_min_max([data for pair_index in suspect_indices for data in pairs[pair_index]])
    for suspect_number, pair_index in enumerate(suspect_indices):
        a_is_zero = value_ranges[2 * suspect_number] == (0, 0)
        b_is_zero = value_ranges[2 * suspect_number + 1] == (0, 0)
        if not _is_distance_reliable(distances_by_index[pair_index], a_is_zero, b_is_zero):
            del distances_by_index[pair_index]
    return distances_by_index


def _reduce_torch_pair(*tensors: Any) -> Sequence[Any]:
    needs_float64 = any(not tensor.is_floating_point() or tensor.itemsize > 4 for tensor in tensors)
    dtype = device_transfer.get_supported_dtype(torch.float64 if needs_float64 else torch.float32, tensors[0].device)
    a, b = (tensor.to(dtype) for tensor in tensors)
    return _reduce_pair(a, b, is_complex=False)


def _reduce_pair(a: Any, b: Any, is_complex: bool) -> Sequence[Any]:
    """Return the arguments of `_build_distance` for flat NumPy or torch floats. Complex parts are interleaved."""
    difference = b - a
    deltas = np.hypot(difference[::2], difference[1::2]) if is_complex else difference
    return deltas.min(), deltas.max(), difference.dot(difference), a.dot(a), b.dot(b)


def _build_distance(min_delta: float, max_delta: float, *sums_of_squares: float) -> Distance:
    return Distance(max(abs(min_delta), abs(max_delta)), *sums_of_squares)


def _is_distance_reliable(distance: Distance, a_is_zero: bool = False, b_is_zero: bool = False) -> bool:
    """Whether no sum can have overflowed or underflowed in float32, or include a non-finite value."""
    return (
        (distance.difference_squared > UNDERFLOW_THRESHOLD or not distance.max_abs)
        and (distance.a_squared > UNDERFLOW_THRESHOLD or a_is_zero)
        and (distance.b_squared > UNDERFLOW_THRESHOLD or b_is_zero)
        and distance.difference_squared + distance.a_squared + distance.b_squared < math.inf
    )
