"""Exact histograms that are computed in one pass, chunk by chunk.

The bins have a width that is a power of two, and edges that are multiples of it. So each bin is within one bin of any
coarser histogram, and the histograms of chunks can be combined although their ranges were not known in advance.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array

_MAX_BIN_COUNT = 12


class Histogram(NamedTuple):
    """Bin number `n` counts the values from `n * 2**exponent` up to, but excluding, `(n + 1) * 2**exponent`."""

    exponent: int = 0
    first_bin: int = 0
    counts: Sequence[int] = ()

    @property
    def inner_edges(self) -> list[float]:
        return [math.ldexp(self.first_bin + offset, self.exponent) for offset in range(1, len(self.counts))]


def compute_histogram(values: Array, minimum: float, maximum: float) -> Histogram:
    """Return the histogram of the finite floats `values`, which range from `minimum` to `maximum`."""
    # Bins are never narrower than the gap between two floats, so that each edge is exact in the dtype of `values`.
    limits = np.finfo(values.dtype)
    magnitude = max(-minimum, maximum, float(limits.smallest_normal))
    exponent = math.frexp(magnitude)[1] - 1 - limits.nmant
    first_bin = _find_bin(minimum, exponent)
    last_bin = _find_bin(maximum, exponent)
    shift = _find_shift(first_bin, last_bin)
    edges = (
        math.ldexp(number, exponent + shift) for number in range((first_bin >> shift) + 1, (last_bin >> shift) + 1)
    )
    cumulative_counts = [0, *(int(np.count_nonzero(values < edge)) for edge in edges), values.size]
    counts = [after - before for before, after in pairwise(cumulative_counts)]
    return Histogram(exponent + shift, first_bin >> shift, counts)


def combine_histograms(parts: Iterable[Histogram]) -> Histogram:
    parts = [part for part in parts if part.counts]
    if len(parts) <= 1:
        return parts[0] if parts else Histogram()
    exponent = max(part.exponent for part in parts)
    bins = [
        ((part.first_bin + offset) >> (exponent - part.exponent), count)
        for part in parts
        for offset, count in enumerate(part.counts)
    ]
    first_bin = min(number for number, _ in bins)
    last_bin = max(number for number, _ in bins)
    shift = _find_shift(first_bin, last_bin)
    counts = [0] * ((last_bin >> shift) - (first_bin >> shift) + 1)
    for number, count in bins:
        counts[(number >> shift) - (first_bin >> shift)] += count
    return Histogram(exponent + shift, first_bin >> shift, counts)


def _find_bin(value: float, exponent: int) -> int:
    """Return `floor(value / 2**exponent)`, in integers, since the quotient of floats can underflow."""
    numerator, denominator = value.as_integer_ratio()
    return (numerator << max(0, -exponent)) // (denominator << max(0, exponent))


def _find_shift(first_bin: int, last_bin: int) -> int:
    """Return how often the bins' width must be doubled for this range to need at most `_MAX_BIN_COUNT` bins."""
    shift = max(0, ((last_bin - first_bin) // _MAX_BIN_COUNT).bit_length() - 1)
    while (last_bin >> shift) - (first_bin >> shift) >= _MAX_BIN_COUNT:
        shift += 1
    return shift
