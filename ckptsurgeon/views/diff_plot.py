"""A diff as a heat map: a column for each numbered layer, a row for each part of a layer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.colors import LogNorm
lazy from matplotlib.figure import Figure

from ckptsurgeon.names.segments import get_natural_sort_key
from ckptsurgeon.views.distances import Distance, combine_distances
from ckptsurgeon.views.figures import format_label, write_figure

_MAX_ROWS = 80
_MAX_COLUMNS = 130
_NO_LAYER = "other"
_ABSENT = -1.0  # the value of a cell without a tensor
_LAYER_NUMBER = re.compile(r"(?:^|(?<=\.))[0-9]{1,9}(?=\.|$)")


def write_heat_map(title: str, distances: Mapping[str, Distance], unchanged_names: Iterable[str], path: str) -> None:
    distances_by_cell: dict[tuple[str, str], list[Distance]] = {_get_cell_labels(name): [] for name in unchanged_names}
    for name, distance in distances.items():
        distances_by_cell.setdefault(_get_cell_labels(name), []).append(distance)
    drift = {cell: combine_distances(cell_distances).relative_l2 for cell, cell_distances in distances_by_cell.items()}
    write_figure(lambda figure: _draw_heat_map(figure, title, drift), path)


def _draw_heat_map(figure: Figure, title: str, drift: Mapping[tuple[str, str], float]) -> None:
    """Plot `drift`, which has the relative L2 distance for each (row label, column label), on a logarithmic scale."""
    parts = _select_labels(drift, axis=0, max_count=_MAX_ROWS)
    layers = _select_labels(drift, axis=1, max_count=_MAX_COLUMNS)
    values = np.array([[drift.get((part, layer), _ABSENT) for layer in layers] for part in parts])
    positive_values = values[np.isfinite(values) & (values > 0)]
    high = positive_values.max() if positive_values.size else 1.0
    low = positive_values.min(initial=high / 2)
    values = np.where(np.isfinite(values), values, 2 * high)  # a change from all zeros, or to NaN: above the scale
    masked_values = np.ma.masked_array(np.where(values == 0, low / 2, values), values == _ABSENT)

    figure.set_size_inches(6.5 + 0.3 * len(layers), 2 + 0.28 * len(parts))
    axes = figure.subplots()
    colormap = colormaps["viridis"].with_extremes(under="0.88", over="crimson", bad="white")
    image = axes.imshow(masked_values, colormap, LogNorm(low, high), aspect="auto")
    axes.set_xticks(range(len(layers)), layers)
    axes.set_yticks(range(len(parts)), [format_label(part, 60) for part in parts], fontsize=9)
    axes.set_xlabel("layer")
    figure.suptitle(format_label(title, 90))
    colorbar = figure.colorbar(image, extend="both", label="relative L2 (grey: unchanged)")
    ticks = list(np.geomspace(low, high, 5))
    colorbar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    colorbar.minorticks_off()


def _get_cell_labels(name: str) -> tuple[str, str]:
    """Return a tensor's row and column labels: `("layers.#.mlp", "3")` for `layers.3.mlp.weight`."""
    module = re.sub(r"\.(weight|bias)$", "", name)
    match = _LAYER_NUMBER.search(module)
    if match is None:
        return module, _NO_LAYER
    return f"{module[: match.start()]}#{module[match.end() :]}", match[0]


def _select_labels(drift: Mapping[tuple[str, str], float], axis: int, max_count: int) -> list[str]:
    """Return the `max_count` row (`axis` 0) or column (`axis` 1) labels with the largest drift, in natural order."""
    max_drift: dict[str, float] = defaultdict(float)
    for cell, value in drift.items():
        label = cell[axis]
        max_drift[label] = max(max_drift[label], math.inf if math.isnan(value) else value)
    labels = sorted(max_drift, key=max_drift.__getitem__, reverse=True)[:max_count]
    return sorted(labels, key=get_natural_sort_key) or [_NO_LAYER]
