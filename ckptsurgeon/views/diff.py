"""The result of `diff`, and its text form."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import fold_names
from ckptsurgeon.names.segments import get_common_path, get_natural_sort_key
from ckptsurgeon.storage.paths import as_path, validate_local_path
from ckptsurgeon.text import as_html, format_count, format_section, format_table
from ckptsurgeon.views.distances import Distance, combine_distances
from ckptsurgeon.views.output_diff import OutputDiff
lazy from ckptsurgeon.views.diff_plot import write_heat_map

_MAX_ROWS = 28
_MAX_DEPTH = 40
_MAX_UNGROUPED_NAMES = 8  # with more names, a module's weight and bias share a row


@dataclass(repr=False)
class Diff:
    """The differences between two checkpoints. It is true if anything differs.

    Attributes:
        title: The two sources.
        changed: The names in both sources, with different content.
        added: The names that are only in the second source.
        removed: The names that are only in the first source.
        unchanged: The names in both sources, with the same content.
        distances: For each changed tensor whose shape is unchanged, `max_abs`, `relative_l2` and `cosine`.
        details: For each name whose shape, dtype or non-tensor value changed, that change as text.
        outputs: With `example_inputs`, how the two models' outputs differ: `changed`, `distances`, `details`,
            `tolerance` and `first_divergence`. Otherwise None.

    Example:
        >>> difference = cs.diff({"w": torch.ones(2)}, {"w": torch.full((2,), 1.5)})
        >>> bool(difference), difference.distances["w"].relative_l2
        (True, 0.5)
    """

    title: str
    changed: list[str]
    added: list[str]
    removed: list[str]
    unchanged: list[str]
    distances: dict[str, Distance] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    outputs: OutputDiff | None = None
    _plotted_names: Collection[str] = ()
    _rename_hint: str = ""  # shown if there are both added and removed names

    def __bool__(self) -> bool:
        return bool(self.changed or self.added or self.removed or self.outputs)

    def to_dict(self) -> dict[str, Any]:
        """Return the differences as plain data.

        Returns:
            A dict of `changed`, `added`, `removed`, `distances` and `details`, and the number of `unchanged` names.
            With `example_inputs`, it also has `outputs`.

        Raises:
            Nothing.

        Example:
            >>> difference = cs.diff({"w": torch.ones(2)}, {"w": torch.full((2,), 1.5)})
            >>> difference.to_dict()["distances"]["w"]["max_abs"]
            0.5
        """
        return {
            "changed": self.changed,
            "added": self.added,
            "removed": self.removed,
            "unchanged": len(self.unchanged),
            "distances": {name: distance.to_dict() for name, distance in self.distances.items()},
            "details": self.details,
        } | ({} if self.outputs is None else {"outputs": self.outputs.to_dict()})

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot the weights' relative L2 distances as a heat map, with a column for each layer and a row for each part.

        Args:
            path: The image file to write. Its suffix selects the format: `.png`, `.svg` or `.pdf`.

        Returns:
            None.

        Raises:
            SurgeryError: matplotlib (the `plot` extra) is not installed, the suffix is unknown, or the file cannot be
                written.

        Example:
            >>> difference = cs.diff({"w": torch.ones(2)}, {"w": torch.full((2,), 1.5)})
            >>> difference.plot("drift.png")
        """
        distances = {name: distance for name, distance in self.distances.items() if name in self._plotted_names}
        unchanged = [name for name in self.unchanged if name in self._plotted_names]
        write_heat_map(self.title, distances, unchanged, validate_local_path(as_path(path), "a plot"))

    def text(self, width: int | None = None) -> str:
        """Format the differences as `print` shows them.

        Args:
            width: The maximum line width of the table. By default, the terminal's width.

        Returns:
            A multi-line string.

        Raises:
            Nothing.

        Example:
            >>> difference = cs.diff({"w": torch.ones(2)}, {"w": torch.full((2,), 1.5)})
            >>> difference.text().splitlines()[0]
            'the given dict -> the given dict: 1 changed'
        """
        lines = [f"{self.title}: {self._summarize_names()}"]
        lines += format_section("changed", self._format_details())
        lines += format_section("added", fold_names(self.added)) + format_section("removed", fold_names(self.removed))
        if self.added and self.removed:
            lines += format_section("note", [self._rename_hint])
        if self.outputs is not None:
            lines += self.outputs.format_lines()
        if self.distances:
            lines += ["", *self._format_drift_table(width or shutil.get_terminal_size((120, 24)).columns)]
        return "\n".join(map(escape_control_characters, lines))

    def _summarize_names(self) -> str:
        if not (self.changed or self.added or self.removed):
            return f"no differences in {format_count(len(self.unchanged), 'name')}"
        groups = {"changed": self.changed, "added": self.added, "removed": self.removed, "unchanged": self.unchanged}
        return ", ".join(f"{len(names):,} {label}" for label, names in groups.items() if names)

    def _group_names_by_row(self) -> dict[str, list[str]]:
        """Return the names in each table row. If there are weights, training state has one row per top-level key."""
        weights = [name for name in self.distances if name in self._plotted_names]
        if not weights:
            return _group_names_by_module(self.distances)
        state_by_key = defaultdict(list)
        for name in self.distances:
            if name not in self._plotted_names:
                state_by_key[name.partition(".")[0]].append(name)
        rows = _group_names_by_module(weights)
        for names in state_by_key.values():
            rows.setdefault(get_common_path(name.split(".") for name in names), []).extend(names)
        return rows

    def _format_details(self) -> list[str]:
        names_by_detail = defaultdict(list)
        for name, detail in self.details.items():
            names_by_detail[detail].append(name)
        lines = []
        for detail, names in names_by_detail.items():
            lines += [f"{folded_names}  ({detail})" for folded_names in fold_names(names)]
        return lines

    def _format_drift_table(self, width: int) -> list[str]:
        module_distances = {
            module: combine_distances(self.distances[name] for name in names)
            for module, names in self._group_names_by_row().items()
        }
        ranked_modules = sorted(module_distances, key=lambda module: -module_distances[module].difference_squared)
        shown_modules = ranked_modules[: 2 * _MAX_ROWS]
        relative_distances = [distance.relative_l2 for distance in module_distances.values()]
        max_relative_l2 = max(filter(math.isfinite, relative_distances), default=0) or 1
        max_bar_length = 10 if width < 100 else 24
        prefix = get_common_path(module.split(".")[:-1] for module in module_distances)
        rows = [[f"drift in {prefix}" if prefix else "drift", "max abs", "cosine", "rel L2", ""]]
        for module in sorted(shown_modules, key=get_natural_sort_key):
            distance = module_distances[module]
            bar_fraction = distance.relative_l2 / max_relative_l2 if math.isfinite(distance.relative_l2) else 1
            bar = "█" * math.ceil(bar_fraction * max_bar_length)
            cosine = "-" if math.isnan(distance.cosine) else f"{distance.cosine:.4f}"
            label = module.removeprefix(f"{prefix}.")
            rows.append([label, f"{distance.max_abs:.3g}", cosine, f"{distance.relative_l2:.3g}", bar])
        lines = format_table(rows, "<>>><", width)
        if len(ranked_modules) > len(shown_modules):
            lines.append(f"... and {len(ranked_modules) - len(shown_modules):,} more")
        return lines

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self.text(120))


def _group_names_by_module(names: Iterable[str]) -> dict[str, list[str]]:
    """Group `names` by module, at the greatest depth that fits a screen. Each key is its group's common prefix."""
    paths = [name.split(".") for name in names]
    depth = _choose_group_depth(paths)
    groups = defaultdict(list)
    for path in paths:
        is_grouped_with_siblings = (
            len(path) > 1 and len(paths) > _MAX_UNGROUPED_NAMES and path[-1] in ("weight", "bias")
        )
        module_path = path[:-1] if is_grouped_with_siblings else path
        groups[tuple(module_path[:depth])].append(path)
    return {get_common_path(group): [".".join(path) for path in group] for group in groups.values()}


def _choose_group_depth(paths: list[list[str]]) -> int:
    def count_groups(depth: int) -> int:
        return len({tuple(path[:depth]) for path in paths})

    max_depth = min(_MAX_DEPTH, max(map(len, paths)))
    for depth in range(1, max_depth):
        # A table of at most 3 rows is uninformative, so the next depth may have twice the usual number.
        max_groups = _MAX_ROWS if count_groups(depth) > 3 else 2 * _MAX_ROWS
        if count_groups(depth + 1) > max_groups:
            return depth
    return max_depth
