"""Statistics of small samples of tensors, from which a mirror is classified."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ckptsurgeon.numerics.casting import upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor

_MAX_ROWS = 32
_MAX_COLUMNS = 128
_MIN_SAMPLE_SIZE = 16  # below this, one tensor's correlation is noise
_MAX_CORRELATION = 1 - 1e-12  # prevents an infinite atanh
_MAX_MAGNITUDE = 1e30  # prevents overflow in sums of squares


class SamplePair(NamedTuple):
    source: Array
    mirror: Array


class Correlation(NamedTuple):
    coefficient: float
    sample_size: int

    @property
    def z_score(self) -> float:
        """The standard deviations by which the coefficient exceeds that of independent values (Fisher's z)."""
        bounded = max(-_MAX_CORRELATION, min(_MAX_CORRELATION, self.coefficient))
        return math.atanh(bounded) * math.sqrt(max(0, self.sample_size - 3))


def read_sample(data: LazyTensor) -> Array:
    """Read the top left block of `data`, viewed as a matrix, in float64. Non-finite values become 0."""
    row_count = data.shape[0] if len(data.shape) > 1 else 1
    matrix = reshape_lazy_tensor(data, (row_count, data.size // row_count))
    sample_rows = min(row_count, _MAX_ROWS)
    sample_columns = min(matrix.shape[1], _MAX_COLUMNS * _MAX_ROWS // sample_rows)
    block = matrix.read_block((0, 0), (sample_rows, sample_columns))
    values = upcast_small_floats(block, data.dtype).real.astype(np.float64)
    return np.nan_to_num(values, posinf=0, neginf=0).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def is_constant_sample(values: Array) -> bool:
    return bool(values.min() == values.max())


def are_samples_close(source: Array, other: Array) -> bool:
    """Whether `other` is much nearer to `source` than an independent sample would be."""
    return bool(np.linalg.norm(other - source) < np.linalg.norm(source - source.mean()) / 2)


def compute_correlations(pairs: Sequence[SamplePair]) -> list[Correlation]:
    """Correlate each of `pairs` that has variance. If all samples are too small, they are concatenated first."""
    if pairs and all(pair.source.size < _MIN_SAMPLE_SIZE for pair in pairs):
        source = np.concatenate([pair.source.ravel() for pair in pairs])
        mirror = np.concatenate([pair.mirror.ravel() for pair in pairs])
        pairs = [SamplePair(source, mirror)]
    return [
        _correlate_pair(pair)
        for pair in pairs
        if not is_constant_sample(pair.source) and not is_constant_sample(pair.mirror)
    ]


def _correlate_pair(pair: SamplePair) -> Correlation:
    source = pair.source - pair.source.mean()
    mirror = pair.mirror - pair.mirror.mean()
    norms = float(np.linalg.norm(source) * np.linalg.norm(mirror))
    return Correlation(float(np.vdot(source, mirror)) / norms if norms else 0.0, source.size)


def combine_correlations(correlations: Sequence[Correlation]) -> Correlation:
    """Return the minimum of the mean and the median of `correlations`, both weighted by sample size.

    The mean has less noise. The median ignores a few tables that are equal in independent models.
    """
    ordered = sorted(correlations)
    cumulative_sizes = list(accumulate(correlation.sample_size for correlation in ordered))
    sample_size = cumulative_sizes[-1]
    median = ordered[bisect_left(cumulative_sizes, sample_size / 2)].coefficient
    mean = sum(correlation.coefficient * correlation.sample_size for correlation in ordered) / sample_size
    return Correlation(min(mean, median), sample_size)


def compute_scale_ratios(pairs: Sequence[SamplePair]) -> list[float]:
    """Return the mirror's norm divided by the source's norm, for each of `pairs` with a nonzero source."""
    return [float(np.linalg.norm(pair.mirror) / np.linalg.norm(pair.source)) for pair in pairs if pair.source.any()]


def compute_rank_ratio(pairs: Sequence[SamplePair]) -> float:
    """Return the mirror-to-source ratio of stable ranks in `pairs`. Gradients have a much lower rank than weights."""
    source_rank = sum(_compute_stable_rank(pair.source) for pair in pairs)
    mirror_rank = sum(_compute_stable_rank(pair.mirror) for pair in pairs)
    return mirror_rank / source_rank if source_rank else 1.0


def _compute_stable_rank(matrix: Array) -> float:
    largest_singular_value = float(np.linalg.norm(matrix, 2))
    return (float(np.linalg.norm(matrix)) / largest_singular_value) ** 2 if largest_singular_value else 0.0
