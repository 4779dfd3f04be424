"""What a call did, or in a dry run would do."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import fold_names
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import as_html, format_count, format_section


@dataclass(repr=False)
class Report:
    """What a call did, or in a dry run would do. It prints as a short table.

    Attributes:
        title: A description of the call.
        written: The names of the tensors that were assigned new values or new names.
        skipped: For each selected tensor that was not changed, the reason.
        unused: The names in the source whose values were not used.
        removed: The names that an edit removed.
        renamed: For each old name, its new name.
        reshaped: For each tensor whose shape an edit changed, its old and its new shape.
        retained: For each layer that was approximated at a lower rank, the share of its squared Frobenius norm that
            the approximation retains, from 0 to 1.
        notes: Further actions and warnings.
        dry_run: Whether the call was only planned.

    Example:
        >>> report = cs.load(nn.Linear(4, 2), nn.Linear(4, 2), only="bias")
        >>> report.written, report.unused
        (['bias'], ['weight'])
    """

    title: str = ""
    written: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    retained: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dry_run: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to JSON-serializable data.

        Returns:
            A dict with a key for each attribute.

        Raises:
            Nothing.

        Example:
            >>> report = cs.load(nn.Linear(4, 2), nn.Linear(4, 2), only="bias")
            >>> report.to_dict()["written"]
            ['bias']
        """
        return asdict(self)

    def text(self, *, brief: bool = False) -> str:
        """Format the report as `print` shows it.

        Args:
            brief: Include only the counts and the notes, without the names.

        Returns:
            The lines, joined.

        Raises:
            Nothing.

        Example:
            >>> report = cs.load(nn.Linear(4, 2), nn.Linear(4, 2), only="bias")
            >>> report.text(brief=True)
            'load the given Linear: 1 tensor written, 1 unused'
        """
        categories = {"skipped": self.skipped, "unused": self.unused, "renamed": self.renamed, "removed": self.removed}
        summary = [f"{format_count(len(self.written), 'tensor')} {'would be ' if self.dry_run else ''}written"]
        summary += [f"{len(names):,} {label}" for label, names in categories.items() if names]
        lines = [f"{self.title}{' (dry run)' if self.dry_run else ''}: {', '.join(summary)}"]
        shapes = format_section("shape", self._describe_shapes())
        shares = self._describe_retained_shares()
        if brief:
            lines += shapes + format_section("retained", shares[:1]) + format_section("note", self.notes)
            return "\n".join(map(escape_control_characters, lines))
        lines += format_section("written", fold_names(self.written))
        lines += shapes
        lines += format_section("retained", shares)
        lines += format_section("skipped", self._describe_skipped_tensors())
        lines += format_section("unused", fold_names(self.unused))
        lines += format_section("removed", fold_names(self.removed))
        lines += format_section("note", self.notes, max_lines=len(self.notes))
        return "\n".join(map(escape_control_characters, lines))

    def _describe_skipped_tensors(self) -> list[str]:
        names_by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            names_by_reason[reason].append(name)
        return [f"{line}  ({reason})" for reason, names in names_by_reason.items() for line in fold_names(names)]

    def _describe_shapes(self) -> list[str]:
        names_by_shapes = defaultdict(list)
        for name, shapes in self.reshaped.items():
            names_by_shapes[shapes].append(name)
        return [
            f"{line}: {old} -> {new}" for (old, new), names in names_by_shapes.items() for line in fold_names(names)
        ]

    def _describe_retained_shares(self) -> list[str]:
        """Return a summary, and then a line for each layer, starting with the lowest share."""
        if not self.retained:
            return []
        layers = sorted(self.retained, key=self.retained.__getitem__)
        lowest = self.retained[layers[0]]
        mean = sum(self.retained.values()) / len(layers)
        summary = f"{mean:.1%} of the squared update, as a mean of {format_count(len(layers), 'layer')}"
        return [f"{summary}; at least {lowest:.1%}", *(f"{self.retained[layer]:6.1%}  {layer}" for layer in layers)]

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(str(self))


def combine_reports(earlier: Report, later: Report) -> Report:
    """Combine the reports `earlier` and `later` of consecutive edits, using the tensor names after `later`."""
    removed = set(later.removed)
    earlier_written = [later.renamed.get(name, name) for name in earlier.written if name not in removed]
    written = dict.fromkeys(earlier_written + later.written)
    skipped = _translate_keys(earlier.skipped, later.renamed, removed) | later.skipped
    original_names = {new: old for old, new in earlier.renamed.items()}
    renamed = {old: new for old, new in earlier.renamed.items() if new not in removed}
    renamed |= {original_names.get(old, old): new for old, new in later.renamed.items()}
    reshaped = _translate_keys(earlier.reshaped, later.renamed, removed)
    for name, (old_shape, new_shape) in later.reshaped.items():
        original_shape = reshaped[name][0] if name in reshaped else old_shape
        reshaped[name] = (original_shape, new_shape)
    return Report(
        written=list(written),
        skipped={name: reason for name, reason in skipped.items() if name not in written},
        unused=earlier.unused + later.unused,
        removed=earlier.removed + [original_names.get(name, name) for name in later.removed],
        renamed=renamed,
        reshaped=reshaped,
        notes=list(dict.fromkeys(earlier.notes + later.notes)),
    )


def _translate_keys[Item](items: dict[str, Item], renamed: dict[str, str], removed: set[str]) -> dict[str, Item]:
    """Return `items` with the keys in `renamed` replaced, and without the keys in `removed`."""
    return {renamed.get(name, name): item for name, item in items.items() if name not in removed}
