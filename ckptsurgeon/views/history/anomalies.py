"""The NaNs and jumps of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptsurgeon.contents.run import Run
from ckptsurgeon.text import format_count
from ckptsurgeon.views.history.jumps import compute_jump_ratios
from ckptsurgeon.views.history.measurement import LayerSeries


@dataclass(frozen=True)
class Anomaly:
    """A checkpoint at which layers jump, or start to have non-finite values.

    Attributes:
        kind: `"jump"`, or `"nan"`, which includes infinities.
        layer: The layer with the largest jump, or the first layer with a NaN. It is a selector.
        layers: All layers with this anomaly at this checkpoint, starting with `layer`.
        checkpoint: The checkpoint's path, or the snapshot's name.
        previous: The path or name of the last earlier checkpoint that has `layer`, or None.
        index: The checkpoint's index in the run.
        step: The checkpoint's step, or None if that is unknown.
        description: The anomaly of `layer`, as a sentence.
    """

    kind: Literal["jump", "nan"]
    layer: str
    layers: list[str]
    checkpoint: str
    previous: str | None
    index: int
    step: int | None
    description: str


def find_anomalies(run: Run, series: LayerSeries) -> list[Anomaly]:
    """Return the anomalies in step order. At one checkpoint, a NaN precedes a jump."""

    def build_anomaly(kind: Literal["jump", "nan"], rows: Sequence[int], column: int, detail: str) -> Anomaly:
        layers = [series.layers[row] for row in rows]
        earlier_columns = np.flatnonzero(series.is_present[rows[0], :column])
        previous = run.checkpoints[int(earlier_columns[-1])].label if earlier_columns.size else None
        checkpoint = run.checkpoints[column]
        description = f"{layers[0]} {detail}"
        return Anomaly(kind, layers[0], layers, checkpoint.label, previous, column, checkpoint.step, description)

    jump_ratios = compute_jump_ratios(series, [checkpoint.step for checkpoint in run.checkpoints])
    was_non_finite = np.zeros(len(series.layers), bool)
    anomalies = []
    for column in range(len(run.checkpoints)):
        is_non_finite = series.is_non_finite[:, column]
        nan_rows = np.flatnonzero(is_non_finite & ~was_non_finite).tolist()
        if nan_rows:
            anomalies.append(build_anomaly("nan", nan_rows, column, _describe_counts(series, nan_rows[0], column)))
        was_non_finite = np.where(series.is_present[:, column], is_non_finite, was_non_finite)

        ratios = jump_ratios[:, column]
        jump_rows = [row for row in np.argsort(-ratios, kind="stable").tolist() if ratios[row]]
        if jump_rows:
            detail = _describe_jump(series, jump_rows[0], column, ratios[jump_rows[0]])
            anomalies.append(build_anomaly("jump", jump_rows, column, detail))
    return anomalies


def _describe_counts(series: LayerSeries, row: int, column: int) -> str:
    counts = {"NaN": series.nan_counts[row, column], "inf": series.inf_counts[row, column]}
    return "has " + " and ".join(format_count(count, f"{kind} value") for kind, count in counts.items() if count)


def _describe_jump(series: LayerSeries, row: int, column: int, ratio: float) -> str:
    if math.isinf(ratio):
        movement = f"moved by {series.step_sizes[row, column]:.3g} while it was otherwise constant"
    else:
        movement = f"moved {ratio:,.0f} times as far as expected" if ratio < 1e6 else "moved far more than expected"
    return f"{movement} (norm {series.previous_norms[row, column]:.3g} -> {series.norms[row, column]:.3g})"
