"""A run as two heat maps, of step sizes and of norms: a row for each layer, and a column for each checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.colors import ListedColormap, LogNorm, Normalize
lazy from matplotlib.patches import Patch

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.views.figures import format_label, write_figure
from ckptsurgeon.views.history.anomalies import Anomaly
from ckptsurgeon.views.history.measurement import LayerSeries
from ckptsurgeon.views.history.table import choose_step_scale, format_percentage

_MAX_LAYER_LABELS = 50
_MAX_CHECKPOINT_LABELS = 8
_MAX_MARKED_JUMPS = 200
_MAX_DOUBLINGS = 8  # of a norm, on the colour scale
_JUMP_COLOR = "red"
_NAN_COLOR = "black"
_UNCHANGED_COLOR = "0.88"


def write_history_plot(
    title: str, unit: str, labels: Sequence[str], series: LayerSeries, anomalies: Sequence[Anomaly], path: str
) -> None:
    """Write the plot to `path`. `labels` name the checkpoints on the axis `unit`."""

    def draw_figure(figure: Any) -> None:
        figure.set_size_inches(11, 2.6 + 0.17 * min(len(series.layers), _MAX_LAYER_LABELS))
        figure.suptitle(format_label(title, 110), fontsize=11)
        step_axes, norm_axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        _draw_steps(step_axes, series)
        _draw_norms(norm_axes, series)
        for axes in (step_axes, norm_axes):
            _draw_cells(axes, series.is_non_finite, _NAN_COLOR)
            _set_ticks(axes.xaxis, [format_label(label, 16) for label in labels], _MAX_CHECKPOINT_LABELS)
            axes.set_xlabel(unit)
            if max(map(len, labels)) > 6:
                axes.tick_params("x", labelrotation=30)
        _set_ticks(step_axes.yaxis, [format_label(layer, 48) for layer in series.layers], _MAX_LAYER_LABELS)
        _mark_anomalies(step_axes, series, anomalies, [f"{unit} {label}" for label in labels])
        _draw_legend(figure, series)

    write_figure(draw_figure, path)


def _draw_steps(axes: Any, series: LayerSeries) -> None:
    low, high = choose_step_scale(series.relative_steps)
    colormap = colormaps["viridis"].with_extremes(bad="white")
    image = _draw_image(axes, series.relative_steps, colormap, LogNorm(low, high))
    _draw_cells(axes, series.relative_steps == 0, _UNCHANGED_COLOR)
    axes.set_title("Step size: distance from the checkpoint before / norm", fontsize=10)
    decades = 10.0 ** np.arange(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    ticks = decades if len(decades) > 1 else np.geomspace(low, high, 3)
    _draw_colorbar(image, ticks, list(map(format_percentage, ticks)))


def _draw_norms(axes: Any, series: LayerSeries) -> None:
    """Plot each norm relative to its first value above zero, as a logarithm, so that halving mirrors doubling."""
    first_columns = np.argmax(series.norms > 0, axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        changes = np.log2(series.norms / np.take_along_axis(series.norms, first_columns, axis=1))
    magnitudes = np.abs(changes[np.isfinite(changes) & (changes != 0)])
    # Outliers, such as layers that start near zero, get the darkest colour but must not make all others white.
    limit = min(magnitudes.max(), 4 * np.quantile(magnitudes, 0.9), _MAX_DOUBLINGS) if magnitudes.size else 1.0
    colormap = colormaps["RdBu_r"].with_extremes(bad="white")
    image = _draw_image(axes, changes.clip(-limit, limit), colormap, Normalize(-limit, limit))
    axes.set_title("Norm: change since the start", fontsize=10)
    ticks = np.linspace(-limit, limit, 5)
    lowest, *middle, highest = (_format_change(2**tick - 1) for tick in ticks)
    _draw_colorbar(image, ticks, [f"≤ {lowest}", *middle, f"≥ {highest}"])


def _format_change(fraction: float) -> str:
    if not fraction:
        return "0"
    return ("-" if fraction < 0 else "+") + format_percentage(abs(fraction))


def _draw_image(axes: Any, values: Array, colormap: Any, norm: Any = None) -> Any:
    return axes.imshow(values, colormap, norm, aspect="auto", interpolation="nearest")


def _draw_colorbar(image: Any, ticks: Array, labels: Sequence[str]) -> None:
    colorbar = image.figure.colorbar(image, pad=0.02, aspect=40)
    colorbar.set_ticks(ticks, labels=labels, fontsize=8)
    colorbar.minorticks_off()


def _draw_cells(axes: Any, mask: Array, color: str) -> None:
    _draw_image(axes, np.ma.masked_array(mask, ~mask), ListedColormap([color]))


def _set_ticks(axis: Any, labels: Sequence[str], max_count: int) -> None:
    """Label evenly spaced cells. Of the possible strides and offsets, choose the one with the roundest numbers."""

    def rate_roundness(indices: range) -> float:
        return sum(len(labels[index]) - len(labels[index].rstrip("0")) for index in indices) / len(indices)

    min_stride = math.ceil(len(labels) / max_count)
    strides = range(min_stride, math.ceil(1.6 * min_stride) if min_stride > 1 else 2)
    choices = [range(offset, len(labels), stride) for stride in strides for offset in range(stride)]
    indices = max(choices, key=rate_roundness)
    axis.set_ticks(indices, [labels[index] for index in indices], fontsize=8)


def _mark_anomalies(axes: Any, series: LayerSeries, anomalies: Sequence[Anomaly], positions: Sequence[str]) -> None:
    """Circle the jumps, and label the first anomaly of each kind."""
    rows_by_layer = {layer: row for row, layer in enumerate(series.layers)}
    jumps = [anomaly for anomaly in anomalies if anomaly.kind == "jump"]
    cells = [(jump.index, rows_by_layer[layer]) for jump in jumps for layer in jump.layers][:_MAX_MARKED_JUMPS]
    for column, row in cells:
        axes.plot(column, row, "o", markersize=12, fillstyle="none", color=_JUMP_COLOR, markeredgewidth=1.5)
    first_anomalies = {anomaly.kind: anomaly for anomaly in reversed(anomalies)}
    for distance, anomaly in zip((26, 62), first_anomalies.values(), strict=False):
        row = rows_by_layer[anomaly.layer]
        is_on_right = anomaly.index > len(positions) / 2
        is_on_top = row < len(series.layers) / 2
        color = _JUMP_COLOR if anomaly.kind == "jump" else _NAN_COLOR
        kind = "jump" if anomaly.kind == "jump" else "NaN"
        axes.annotate(
            f"first {kind}: {format_label(positions[anomaly.index], 40)}\n{format_label(anomaly.layer, 40)}",
            (anomaly.index, row),
            xytext=(-24 if is_on_right else 24, -distance if is_on_top else distance),
            textcoords="offset points",
            horizontalalignment="right" if is_on_right else "left",
            verticalalignment="center",
            fontsize=9,
            bbox={"facecolor": "white", "edgecolor": color, "boxstyle": "round"},
            arrowprops={"arrowstyle": "->", "color": color, "shrinkB": 6},
        ).set_in_layout(False)


def _draw_legend(figure: Any, series: LayerSeries) -> None:
    handles = []
    if np.any(series.relative_steps == 0):
        handles.append(Patch(color=_UNCHANGED_COLOR, label="unchanged"))
    if series.is_non_finite.any():
        handles.append(Patch(color=_NAN_COLOR, label="NaN or inf"))
    if handles:
        figure.legend(handles=handles, loc="outside lower left", ncols=len(handles), frameon=False, fontsize=9)
