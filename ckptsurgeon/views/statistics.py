"""Statistics of tensors' values, computed chunk by chunk."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckptsurgeon.numerics.casting import upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.threads import map_chunks
from ckptsurgeon.views.histogram import Histogram, combine_histograms, compute_histogram

UNDERFLOW_THRESHOLD = 1e-20  # a smaller float32 sum of products may have lost terms to underflow
_OVERFLOW_THRESHOLD = 1e30  # a float32 sum of larger values could overflow


def read_real_values(data: LazyTensor, start: int, stop: int) -> Array:
    return as_real_values(data.read(start, stop), data.dtype)


def as_real_values(chunk: Array, dtype: DType) -> Array:
    """Return `chunk` as float32 or float64. A complex element becomes two values: its real and its imaginary part."""
    values = upcast_small_floats(chunk, dtype)
    if values.dtype.kind == "c":
        return values.view(values.real.dtype)
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def compute_dot_product(first: Array, second: Array) -> float:
    """Return `first @ second`, recomputed in float64 if a float32 result may have overflowed or underflowed."""
    product = float(first @ second)
    if first.dtype == np.float64 or UNDERFLOW_THRESHOLD < abs(product) < math.inf:
        return product
    return float(first.astype(np.float64) @ second.astype(np.float64))


@dataclass(frozen=True)
class Statistics:
    """Statistics of some values. `nan` and `inf` count non-finite values, which the other fields exclude."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    histogram: Histogram = field(default_factory=Histogram)

    @property
    def std(self) -> float:
        return math.sqrt(self.squared_deviations / self.count) if self.count else 0.0


def combine_statistics(parts: Iterable[Statistics]) -> Statistics:
    """Return the statistics of all the values of `parts` together."""
    parts = list(parts)
    count = sum(part.count for part in parts)
    mean = sum(part.mean * (part.count / count) for part in parts) if count else 0.0
    return Statistics(
        count,
        mean,
        sum(part.squared_deviations + part.count * (part.mean - mean) * (part.mean - mean) for part in parts),
        min((part.min for part in parts), default=math.inf),
        max((part.max for part in parts), default=-math.inf),
        sum(part.zeros for part in parts),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
        combine_histograms(part.histogram for part in parts),
    )


def compute_statistics(tensors: Sequence[LazyTensor]) -> list[Statistics]:
    @np.errstate(all="ignore")
    def measure_chunk(tensor_index: int, start: int, stop: int) -> Statistics:
        values = read_real_values(tensors[tensor_index], start, stop)
        minimum = float(values.min())
        maximum = float(values.max())
        nan_count = 0
        inf_count = 0
        if not math.isfinite(minimum + maximum):
            nan_count, inf_count = _count_nan_and_inf(values)
            values = values[np.isfinite(values)]
            if not values.size:
                return Statistics(nan=nan_count, inf=inf_count)
            minimum = float(values.min())
            maximum = float(values.max())
        if max(-minimum, maximum) > _OVERFLOW_THRESHOLD:
            values = values.astype(np.float64)
        mean = float(values.mean())
        deviations = values - mean
        return Statistics(
            count=values.size,
            mean=mean,
            squared_deviations=compute_dot_product(deviations, deviations),
            min=minimum,
            max=maximum,
            zeros=int(np.count_nonzero(values == 0)),
            nan=nan_count,
            inf=inf_count,
            histogram=compute_histogram(values, minimum, maximum),
        )

    return [combine_statistics(chunks) for chunks in map_chunks([[data] for data in tensors], measure_chunk)]


def count_non_finite_values(tensors: Sequence[LazyTensor]) -> list[tuple[int, int]]:
    """Return the NaN count and the infinity count of each floating-point tensor."""

    def count_chunk_non_finite(tensor_index: int, start: int, stop: int) -> tuple[int, int]:
        values = read_real_values(tensors[tensor_index], start, stop)
        return (0, 0) if np.isfinite(values).all() else _count_nan_and_inf(values)

    counts_by_tensor = map_chunks([[data] for data in tensors], count_chunk_non_finite)
    return [(sum(nan for nan, _ in chunks), sum(inf for _, inf in chunks)) for chunks in counts_by_tensor]


def _count_nan_and_inf(values: Array) -> tuple[int, int]:
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())
