"""Radix selection: finding exactly the `k` elements of a tensor with the largest magnitudes, in bounded memory.

Magnitudes have the same order as their bit patterns, read as integers. So a histogram of the leading bits gives a
prefix of the threshold. That is repeated until few enough elements have the prefix to be collected in memory.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptsurgeon.edits.merging.global_reduction import ReducePass
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS

_RADIX_BITS = 16  # determined by one histogram

type _TieCount = tuple[int, int, int]  # a chunk's start and stop, and how many of its elements equal the threshold


class Cutoff(NamedTuple):
    """Selects the elements whose magnitude bits exceed `threshold`, or equal it at an index below `tie_stop`."""

    threshold: int
    tie_stop: int

    def compute_mask(self, values: Array, start: int) -> Array:
        """Return which of `values`, the elements from index `start` on, are selected."""
        bits = _to_magnitude_bits(values)
        split = max(0, self.tie_stop - start)
        mask = np.empty(bits.size, bool)
        np.greater_equal(bits[:split], self.threshold, out=mask[:split])
        np.greater(bits[split:], self.threshold, out=mask[split:])
        return mask


def find_top_k_cutoff(
    read: Callable[[int, int], Array], size: int, bit_width: int, k: int, run_pass: ReducePass
) -> Cutoff:
    """Return the cutoff for the `k` largest of `size` floats of `bit_width` bits, which `read(start, stop)` returns.

    Among equal magnitudes, the lowest indices are selected. If that includes any zeros, it may include all of them.
    """
    return _RadixSelection(read, size, bit_width, k, run_pass).compute_cutoff()


def find_array_cutoff(values: Array, k: int) -> Cutoff:
    """Return the cutoff for the `k` largest magnitudes of `values`, which are already in memory."""
    size = values.size
    return find_top_k_cutoff(
        lambda start, stop: values[start:stop], size, 8 * values.itemsize, k, lambda function: function(0, size)
    )


class _RadixSelection:
    """The state of `find_top_k_cutoff`. Candidates have the high bits `_prefix` and `_unknown_bits` low bits."""

    def __init__(
        self, read: Callable[[int, int], Array], size: int, bit_width: int, k: int, run_pass: ReducePass
    ) -> None:
        self._read = read
        self._size = size
        self._run_pass = run_pass
        self._magnitude_bits = bit_width - 1
        self._prefix = 0
        self._unknown_bits = self._magnitude_bits
        self._candidate_count = size
        self._k = k  # how many of the candidates to select

    def compute_cutoff(self) -> Cutoff:
        while self._candidate_count > CHUNK_ELEMENTS and self._unknown_bits:
            self._extend_prefix()
        if self._unknown_bits:
            threshold, tie_counts = self._select_threshold_in_memory()
        else:
            threshold = self._prefix
            must_break_ties = threshold and self._k < self._candidate_count
            tie_counts = self._run_pass(self._count_candidates) if must_break_ties else []
        if not threshold or self._k >= sum(count for _, _, count in tie_counts):
            return Cutoff(threshold, self._size)
        return Cutoff(threshold, self._find_tie_stop(threshold, sorted(tie_counts)))

    def _read_candidates(self, start: int, stop: int) -> Array:
        bits = _to_magnitude_bits(self._read(start, stop))
        if self._unknown_bits == self._magnitude_bits:
            return bits
        return bits.compress(bits >> self._unknown_bits == self._prefix)

    def _count_candidates(self, start: int, stop: int) -> list[_TieCount]:
        return [(start, stop, self._read_candidates(start, stop).size)]

    def _compute_histogram(self, digit_bits: int, start: int, stop: int) -> Array:
        digits = np.right_shift(self._read_candidates(start, stop), self._unknown_bits - digit_bits, dtype=np.intp)
        if self._prefix:
            digits -= self._prefix << digit_bits
        return np.bincount(digits, minlength=1 << digit_bits)

    def _extend_prefix(self) -> None:
        """Determine the next digit of the threshold, in one pass."""
        digit_bits = self._unknown_bits % _RADIX_BITS or _RADIX_BITS
        counts = self._run_pass(partial(self._compute_histogram, digit_bits))
        reversed_digit, self._k = _find_bucket(counts[::-1], self._k)
        digit = counts.size - 1 - reversed_digit
        self._prefix = self._prefix << digit_bits | digit
        self._unknown_bits -= digit_bits
        self._candidate_count = int(counts[digit])

    def _select_threshold_in_memory(self) -> tuple[int, list[_TieCount]]:
        """Collect the candidates and return the threshold. `_k` becomes the number of ties to select."""
        chunks = self._run_pass(lambda start, stop: [(start, stop, self._read_candidates(start, stop))])
        candidates = np.concatenate([bits for _, _, bits in chunks])
        threshold_index = self._candidate_count - self._k
        candidates.partition(threshold_index)
        threshold = int(candidates[threshold_index])
        self._k -= int(np.count_nonzero(candidates > threshold))
        return threshold, [(start, stop, int(np.count_nonzero(bits == threshold))) for start, stop, bits in chunks]

    def _find_tie_stop(self, threshold: int, tie_counts: list[_TieCount]) -> int:
        """Return the index after the last selected element that equals `threshold`. `tie_counts` must be sorted."""
        chunk_index, rank = _find_bucket(np.array([count for _, _, count in tie_counts]), self._k)
        start, stop, _ = tie_counts[chunk_index]
        tie_indices = np.flatnonzero(_to_magnitude_bits(self._read(start, stop)) == threshold)
        return start + int(tie_indices[rank - 1]) + 1


def _to_magnitude_bits(values: Array) -> Array:
    magnitudes: Array = np.abs(values)
    return magnitudes.view(f"i{values.itemsize}")


def _find_bucket(counts: Array, rank: int) -> tuple[int, int]:
    """Return the index at which the cumulative sum of `counts` reaches `rank`, and the rank within that bucket."""
    totals = counts.cumsum()
    index = int(totals.searchsorted(rank))
    return index, rank - int(totals[index] - counts[index])
