"""The result of `history`."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ckptsurgeon.contents.run import Run
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage.paths import as_path, validate_local_path
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.text import as_html, format_count, format_section
from ckptsurgeon.views.history.anomalies import Anomaly, find_anomalies
from ckptsurgeon.views.history.measurement import LayerSeries
from ckptsurgeon.views.history.table import format_history_table
lazy from ckptsurgeon.views.history.plot import write_history_plot

_MAX_LISTED_ITEMS = 3


class History:
    """Each layer's norm and step size over a run. It prints as a table.

    Attributes:
        checkpoints: The checkpoints' paths or the snapshots' names, in step order.
        steps: Each checkpoint's step, or None where that is unknown.
        unit: What `steps` count: `"step"` or `"epoch"`.
        norms: For each layer, its L2 norm at each checkpoint. None where it is absent or not finite.
        step_sizes: For each layer, the L2 distance from its previous version at each checkpoint, or None.
        anomalies: The NaNs and jumps, in step order. Each has a `kind`, a `layer`, a `checkpoint`, a `step`, and the
            `previous` checkpoint.
        skipped: The checkpoints that are not part of the run, each with the reason.

    Example:
        >>> history = cs.history([{"w": torch.full((4,), value)} for value in (1.0, 2.0, 4.0)])
        >>> history.norms["w"], history.step_sizes["w"]
        ([2.0, 4.0, 8.0], [None, 2.0, 4.0])
    """

    def __init__(self, run: Run, series: LayerSeries) -> None:
        self.checkpoints = [checkpoint.label for checkpoint in run.checkpoints]
        self.steps = [checkpoint.step for checkpoint in run.checkpoints]
        self.unit = run.unit
        self.norms = _convert_rows(series.layers, series.norms)
        self.step_sizes = _convert_rows(series.layers, series.step_sizes)
        self.anomalies = find_anomalies(run, series)
        self.skipped = list(run.skipped)
        self._label = run.label
        self._series = series

    def to_dict(self) -> dict[str, Any]:
        """Return the history as plain data.

        Returns:
            A dict of `checkpoints`, `steps`, `unit`, `anomalies`, `skipped`, `norms` and `step_sizes`.

        Raises:
            Nothing.

        Example:
            >>> history = cs.history([{"w": torch.ones(2)}, {"w": torch.tensor([1.0, torch.nan])}])
            >>> history.to_dict()["anomalies"][0]["description"]
            'w has 1 NaN value'
        """
        return {
            "checkpoints": self.checkpoints,
            "steps": self.steps,
            "unit": self.unit,
            "anomalies": list(map(asdict, self.anomalies)),
            "skipped": self.skipped,
            "norms": self.norms,
            "step_sizes": self.step_sizes,
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot the step sizes and the norms as heat maps, with a row for each layer and a column for each checkpoint.

        Args:
            path: The image file to write. Its suffix selects the format: `.png`, `.svg` or `.pdf`.

        Returns:
            None.

        Raises:
            SurgeryError: matplotlib (the `plot` extra) is not installed, the suffix is unknown, or the file cannot be
                written.

        Example:
            >>> cs.history([{"w": torch.ones(2)}, {"w": torch.zeros(2)}]).plot("history.png")
        """
        has_steps = any(step is not None for step in self.steps)
        labels = [
            os.path.basename(checkpoint.rstrip("/")) if step is None else str(step)
            for checkpoint, step in zip(self.checkpoints, self.steps, strict=True)
        ]
        write_history_plot(
            self._format_heading(),
            self.unit if has_steps else "checkpoint",
            labels,
            self._series,
            self.anomalies,
            validate_local_path(as_path(path), "a plot"),
        )

    def text(self, width: int | None = None) -> str:
        """Format the history as `print` shows it.

        Args:
            width: The maximum line width of the table. By default, the terminal's width.

        Returns:
            A multi-line string.

        Raises:
            Nothing.

        Example:
            >>> cs.history([{"w": torch.ones(2)}, {"w": torch.ones(2)}]).text().splitlines()[0]
            'the given list: 2 checkpoints, 1 layer, no NaN or jump'
        """
        lines = [self._format_heading()]
        for kind in dict.fromkeys(anomaly.kind for anomaly in self.anomalies):
            first, *later = (anomaly for anomaly in self.anomalies if anomaly.kind == kind)
            lines += format_section("NaN" if kind == "nan" else kind, self._format_anomalies(first, later))
        lines += format_section("skipped", self.skipped, _MAX_LISTED_ITEMS)
        table = format_history_table(self._series, self.anomalies, width or shutil.get_terminal_size((120, 24)).columns)
        return "\n".join(map(escape_control_characters, [*lines, "", *table]))

    def _format_heading(self) -> str:
        facts = [format_count(len(self.checkpoints), "checkpoint")]
        known_steps = [step for step in self.steps if step is not None]
        if known_steps:
            facts.append(f"{self.unit}s {known_steps[0]} to {known_steps[-1]}")
        facts.append(format_count(len(self.norms), "layer"))
        if not self.anomalies:
            facts.append("no NaN or jump")
        return f"{self._label}: {', '.join(facts)}"

    def _format_anomalies(self, first: Anomaly, later: Sequence[Anomaly]) -> list[str]:
        location = first.checkpoint if first.step is None else f"{self.unit} {first.step} ({first.checkpoint})"
        lines = [f"first at {location}", first.description]
        other_layers = first.layers[1:]
        if other_layers:
            lines.append(f"also in {format_count(len(other_layers), 'layer')}: {format_name_list(other_layers, 2)}")
        if later:
            positions = [
                anomaly.checkpoint if anomaly.step is None else f"{self.unit} {anomaly.step}" for anomaly in later
            ]
            ellipsis = ", ..." if len(later) > _MAX_LISTED_ITEMS else ""
            lines.append(f"later at {', '.join(positions[:_MAX_LISTED_ITEMS])}{ellipsis}")
        return lines

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self.text(120))


def _convert_rows(layers: Sequence[str], values: Array) -> dict[str, list[float | None]]:
    return {
        layer: [None if math.isnan(value) else value for value in row]
        for layer, row in zip(layers, values.tolist(), strict=True)
    }
