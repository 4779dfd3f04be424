"""Finding jumps: steps that are far larger than the same layer's steps before and after.

An *interval* is the time between a checkpoint and the one before it. A layer's expected step in an interval is its step
in a nearby interval, scaled by how much faster the median layer moves. That cancels the learning rate schedule and
the spacing of the checkpoints. A step size that rises and stays high, as in a warm-up or after unfreezing, is no jump.
"""

import math
from collections.abc import Sequence

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.views.history.measurement import LayerSeries

JUMP_RATIO = 6  # a jump is at least this many times the expected step
_MIN_RELATIVE_STEP = 0.01  # above the rounding error of bf16
_PEER_QUANTILE = 0.75
_EARLIER_INTERVAL_COUNT = 8
_LATER_INTERVAL_COUNT = 3
_MIN_INTERVALS_FOR_RUN_JUMP = 3  # in a run that is shorter so far, a jump of all layers may be the end of a warm-up
_UNKNOWN_LENGTH_RATIO = 20  # an interval of unknown length may be this many times as long as another


def compute_jump_ratios(series: LayerSeries, steps: Sequence[int | None]) -> Array:
    """Return each step size divided by the expected one if it is a jump, and otherwise 0."""
    search = _JumpSearch(series, steps)
    ratios = np.zeros_like(series.step_sizes)
    with np.errstate(all="ignore"):
        for column in range(1, len(steps)):
            ratios[:, column] = search.find_jumps(column)
    return ratios


class _JumpSearch:
    def __init__(self, series: LayerSeries, steps: Sequence[int | None]) -> None:
        self._series = series
        self._lengths = np.diff(np.array(steps, float), prepend=np.nan)
        self._lengths[self._lengths == 0] = np.nan  # two snapshots may have the same step or epoch
        # The steps to compare with. They exclude the jumps found so far, and the interval in which a layer was
        # unfrozen, since it may have moved for only a part of it.
        self._references = series.step_sizes.copy()
        is_moving = series.step_sizes > 0
        is_first_move = is_moving & (is_moving.cumsum(axis=1) == 1)
        self._references[is_first_move & (np.roll(series.step_sizes, 1, axis=1) == 0)] = 0

    def find_jumps(self, column: int) -> Array:
        """Return one column of `compute_jump_ratios`. Call it for each column in turn."""
        series = self._series
        step_sizes = series.step_sizes[:, column]
        earlier = self._predict_from_earlier(column)
        later = self._predict_from_later(column, needs_persistence=earlier > 0)
        expected = np.where(earlier > 0, np.fmax(earlier, later), self._predict_first_step(column, earlier, later))

        # A run that diverges never slows down again, so later steps are no evidence for a step of this size.
        largest_norm = np.fmax.reduce(series.previous_norms[:, column])
        expected = np.where((earlier > 0) & (step_sizes > JUMP_RATIO * largest_norm), earlier, expected)

        ratios = step_sizes / expected
        is_jump = (ratios >= JUMP_RATIO) & (series.relative_steps[:, column] >= _MIN_RELATIVE_STEP)
        self._references[is_jump, column] = np.nan
        jump_ratios: Array = np.where(is_jump, ratios, 0)
        return jump_ratios

    def _predict_from_earlier(self, column: int) -> Array:
        """Return the largest prediction from a recent interval. It is 0 for a frozen layer, and NaN without any."""
        earlier_columns = range(max(1, column - _EARLIER_INTERVAL_COUNT), column)
        predictions = [self._predict_step(column, reference) for reference in earlier_columns]
        # If most layers slow down, the others need not.
        return np.fmax.reduce([self._references[:, column - 1], *predictions])

    def _predict_from_later(self, column: int, needs_persistence: Array) -> Array:
        """Return the smallest prediction from the next intervals, or NaN without any.

        One large later step does not show persistence: it may be the way back from a single corrupt checkpoint.
        """
        later_columns = range(column + 1, min(column + 1 + _LATER_INTERVAL_COUNT, len(self._lengths)))
        predictions = np.array([self._predict_step(column, reference) for reference in later_columns])
        if not predictions.size:
            return np.full(needs_persistence.shape, np.nan)
        is_undecided = needs_persistence & (np.count_nonzero(~np.isnan(predictions), axis=0) < 2)
        return np.where(is_undecided, np.nan, np.fmin.reduce(predictions))

    def _predict_first_step(self, column: int, earlier: Array, later: Array) -> Array:
        """Return the expected step of layers that have not moved before, or NaN where nothing can be expected.

        A first step is often large, so it must also stand out from the other layers' steps.
        """
        series = self._series
        previous_norms = series.previous_norms[:, column]
        is_moving = series.relative_steps[:, column] > 0
        has_peers = np.count_nonzero(is_moving) > 1
        expected = later
        if has_peers:
            absolute_step = _select_quantile(series.step_sizes[is_moving, column], _PEER_QUANTILE)
            relative_step = _select_quantile(series.relative_steps[is_moving, column], _PEER_QUANTILE)
            expected = np.fmax(later, np.fmax(absolute_step, relative_step * previous_norms))
        has_evidence = np.where(np.isnan(earlier), has_peers & ~np.isnan(later), has_peers | ~np.isnan(later))
        return np.where(has_evidence & (previous_norms > 0), expected, np.nan)

    def _predict_step(self, column: int, reference: int) -> Array:
        """Return the layers' steps in the interval `reference`, scaled to the speed of the interval `column`."""
        reference_steps: Array = self._references[:, reference]
        ratios = self._series.step_sizes[:, column] / reference_steps
        ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
        speedup = _select_quantile(ratios, 0.5) if ratios.size else 1.0
        length_ratio = self._lengths[column] / self._lengths[reference]
        if length_ratio > 1:  # even a random walk gets this much further in a longer interval
            speedup = max(speedup, math.sqrt(length_ratio))
        return reference_steps * min(speedup, self._get_max_speedup(column, reference))

    def _get_max_speedup(self, column: int, reference: int) -> float:
        """Return the speedup of all layers that the lengths of two intervals explain. Any more is a jump of the run."""
        length = self._lengths[column]
        is_short_so_far = np.nansum(self._lengths[:column]) < _MIN_INTERVALS_FOR_RUN_JUMP * length
        if column <= _MIN_INTERVALS_FOR_RUN_JUMP or is_short_so_far:
            return math.inf
        if math.isnan(length):
            return _UNKNOWN_LENGTH_RATIO
        return float(np.fmax(1, length / self._lengths[reference]))


def _select_quantile(values: Array, fraction: float) -> float:
    """Return a quantile of `values`, rounded down to one of them, so that the larger of two values is never typical."""
    return float(np.sort(values)[int(fraction * (len(values) - 1))])
