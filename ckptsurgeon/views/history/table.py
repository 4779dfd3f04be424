"""A run as a table that fits a screen: a row for each group of layers, with its step sizes as a sparkline."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched, chain

import numpy as np

from ckptsurgeon.names.folding import fold_names
from ckptsurgeon.names.segments import get_common_path
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.text import SPARKLINE_BARS, format_table
from ckptsurgeon.views.history.anomalies import Anomaly
from ckptsurgeon.views.history.measurement import LayerSeries

_MIN_ROWS = 10
_MAX_ROWS = 30
_MAX_ISOLATED_LAYERS = 3  # the first anomalies' layers also have rows of their own
_MAX_DEPTH = 40
_SPARKLINE_HEADING = "over time"
_MAX_DECADES = 3  # of the sparklines' scale
_MARKERS = {"jump": "!", "nan": "x"}
_UNCHANGED_MARKER = "."


def format_history_table(series: LayerSeries, anomalies: Sequence[Anomaly], width: int) -> list[str]:
    isolated_layers = list(dict.fromkeys(anomaly.layer for anomaly in anomalies))[:_MAX_ISOLATED_LAYERS]
    groups = _group_layers(series.layers, isolated_layers)
    grouped = series.combine_rows(
        [_format_group_label([series.layers[row] for row in group]) for group in groups], groups
    )
    cells = [["layer", "first norm", "last norm", "median step", "max step"]]
    cells += map(_format_numbers, grouped.layers, grouped.norms, grouped.relative_steps, strict=True)

    checkpoint_count = series.norms.shape[1]
    preferred_length = max(len(_SPARKLINE_HEADING), min(checkpoint_count, width // 4))
    lines = format_table(cells, "<>>>>", width - preferred_length - 2)
    # Each character covers the same number of checkpoints, so that an even run looks even.
    bin_size = math.ceil(checkpoint_count / max(len(_SPARKLINE_HEADING), width - len(lines[0]) - 2))
    scale = choose_step_scale(grouped.relative_steps)
    markers = _build_markers(series, anomalies)
    sparklines = [
        _format_sparkline(grouped.relative_steps[row], markers[group], scale, bin_size)
        for row, group in enumerate(groups)
    ]
    rows = [
        f"{line}  {sparkline}".rstrip()
        for line, sparkline in zip(lines, [_SPARKLINE_HEADING, *sparklines], strict=True)
    ]
    low, high = map(format_percentage, scale)
    legend = f"step size / norm: {SPARKLINE_BARS[0]} {low} to {SPARKLINE_BARS[-1]} {high}"
    return [*rows, "", f"{legend}, {_UNCHANGED_MARKER} none, {_MARKERS['jump']} jump, {_MARKERS['nan']} NaN or inf"]


def format_percentage(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _format_numbers(label: str, norms: Array, relative_steps: Array) -> list[str]:
    norms = norms[~np.isnan(norms)]
    steps = relative_steps[~np.isnan(relative_steps)]
    norm_cells = [f"{norms[0]:.4g}", f"{norms[-1]:.4g}"] if norms.size else ["-", "-"]
    step_cells = [format_percentage(np.median(steps)), format_percentage(steps.max())] if steps.size else ["-", "-"]
    return [label, *norm_cells, *step_cells]


def _group_layers(layers: Sequence[str], isolated_layers: Collection[str]) -> list[list[int]]:
    """Return the indices of the layers in each row: whole modules, or ranges of them if there are too many."""
    paths = [layer.split(".") for layer in layers]
    depth = _choose_depth(paths)
    modules = _group_by_prefix(paths, depth)
    modules_per_row = math.ceil(len(modules) / _MAX_ROWS)
    siblings_by_parent = defaultdict(list)
    for module in modules:
        siblings_by_parent[tuple(paths[module[0]][: depth - 1])].append(module)
    # Only siblings share a row, unless there are too many parents for that.
    sibling_lists = list(siblings_by_parent.values()) if len(siblings_by_parent) <= _MIN_ROWS else [modules]
    groups = []
    for siblings in sibling_lists:
        for batch in batched(siblings, modules_per_row, strict=False):
            group = list(chain(*batch))
            groups.append(group)
            groups += [[row] for row in group if layers[row] in isolated_layers and len(group) > 1]
    return groups


def _choose_depth(paths: Sequence[list[str]]) -> int:
    """Return the greatest depth whose modules fit the table, or the next one if those are too few to be informative."""
    for depth in range(1, _MAX_DEPTH):
        if len(_group_by_prefix(paths, depth + 1)) > _MAX_ROWS and len(_group_by_prefix(paths, depth)) >= _MIN_ROWS:
            return depth
    return _MAX_DEPTH


def _group_by_prefix(paths: Sequence[list[str]], depth: int) -> list[list[int]]:
    rows_by_prefix = defaultdict(list)
    for row, path in enumerate(paths):
        rows_by_prefix[tuple(path[:depth])].append(row)
    return list(rows_by_prefix.values())


def _format_group_label(layers: Sequence[str]) -> str:
    paths = [layer.split(".") for layer in layers]
    module = get_common_path(paths)
    if module in layers:
        return module
    depth = module.count(".") + 2 if module else 1
    children = list(dict.fromkeys(".".join(path[:depth]) for path in paths))
    selectors = fold_names(children)
    return selectors[0] if len(selectors) == 1 else f"{children[0]} .. {children[-1]}"


def choose_step_scale(relative_steps: Array) -> tuple[float, float]:
    positive_steps = relative_steps[relative_steps > 0]
    high = float(positive_steps.max()) if positive_steps.size else 1.0
    low = float(positive_steps.min(initial=high / 10))
    return max(low, high / 10**_MAX_DECADES), high


def _build_markers(series: LayerSeries, anomalies: Sequence[Anomaly]) -> Array:
    """Return the marker of each layer at each checkpoint, or an empty string."""
    rows_by_layer = {layer: row for row, layer in enumerate(series.layers)}
    markers = np.where(series.is_non_finite, _MARKERS["nan"], "")
    for anomaly in anomalies:
        markers[[rows_by_layer[layer] for layer in anomaly.layers], anomaly.index] = _MARKERS[anomaly.kind]
    return markers


def _format_sparkline(relative_steps: Array, markers: Array, scale: tuple[float, float], bin_size: int) -> str:
    """Format a character for each `bin_size` checkpoints: an anomaly's marker, or else their largest step."""
    characters = []
    for start in range(0, len(relative_steps), bin_size):
        bin_markers = markers[:, start : start + bin_size]
        step = float(np.fmax.reduce(relative_steps[start : start + bin_size]))
        marker = next((marker for marker in _MARKERS.values() if marker in bin_markers), None)
        characters.append(marker or _select_bar(step, *scale))
    return "".join(characters)


def _select_bar(step: float, low: float, high: float) -> str:
    if math.isnan(step):
        return " "
    if not step:
        return _UNCHANGED_MARKER
    fraction = math.log(max(step, low) / low) / math.log(high / low)
    return SPARKLINE_BARS[round(fraction * (len(SPARKLINE_BARS) - 1))]
