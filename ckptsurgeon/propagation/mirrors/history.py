"""Compares the edits of a mirror with the edits of its source."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ckptsurgeon.contents.changes import (
    Added,
    Change,
    Copied,
    Excluded,
    Lineage,
    Recombined,
    Removed,
    Renamed,
    ValueChange,
)
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.mirror import Mirror, NamePattern


class EditHistory:
    """The edits of an index, by the names that its entries had when it was opened."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._exclusions = [change for change in index.changes if isinstance(change, Excluded)]

    def count_reshapes(self, origin: str) -> int:
        return max(map(_count_reshapes, self._get_lineages(origin)), default=0)

    def has_new_values(self, origin: str) -> bool:
        return any(not callable(step) for lineage in self._get_lineages(origin) for step in _list_steps(lineage))

    def has_unrelated_values(self, origin: str) -> bool:
        """Whether the values were replaced, and not just blended."""
        steps = (step for lineage in self._get_lineages(origin) for step in _list_steps(lineage))
        return any(not callable(step) and step is not ValueChange.BLENDED for step in steps)

    def is_name_excluded(self, source: str, name: str, *, from_values: bool) -> bool:
        """Whether an edit of `source` has excluded `name`: an edit of values, or else one of names or shapes."""
        return any(
            change.changes_values == from_values and source in change.edited_names and name in change.excluded_names
            for change in self._exclusions
        )

    @cached_property
    def edited_tensors(self) -> list[str]:
        """The tensors that were removed, renamed, repeated, reshaped or given new values. A cast is no such edit."""
        lineages = self.index.lineages
        return [
            name
            for name in self.index.original.tensors
            if self.index.get_derived_names(name) != [name] or lineages[name].steps
        ]

    @cached_property
    def inserted_tensors(self) -> list[str]:
        if not self.index.has_change(Added):
            return []
        return [
            name
            for name in self.index.tensors
            if name not in self.index.original.tensors and self._is_inserted_entry(name)
        ]

    @property
    def affected_tensors(self) -> list[str]:
        """The original tensors whose mirrors may need an edit. An insertion affects the mirrors of the entire model."""
        return list(self.index.original.tensors) if self.inserted_tensors else self.edited_tensors

    def _is_inserted_entry(self, name: str) -> bool:
        return not self.index.lineages[name].original_names

    def _get_lineages(self, origin: str) -> list[Lineage]:
        return [self.index.lineages[name] for name in self.index.get_derived_names(origin)]


def _list_steps(lineage: Lineage) -> list[object]:
    return [*lineage.steps, *(step for part in lineage.inputs for step in _list_steps(part))]


def _count_reshapes(lineage: Lineage) -> int:
    return sum(map(callable, _list_steps(lineage)))


class PrefixTracker:
    """Tracks a model's prefix through the changes. Moving the whole model changes the prefix, and is no edit of it."""

    def __init__(self, prefix: str, names: Iterable[str]) -> None:
        self.prefix = prefix
        self._names = set(names)

    def apply_change(self, change: Change) -> None:
        if isinstance(change, Removed):
            self._names = {name for name in self._names if name not in change.names}
        elif isinstance(change, Recombined):
            results = [name for name, (inputs, _) in change.results.items() if inputs[0] in self._names]
            self._names = self._names.difference(change.inputs).union(results)
        elif isinstance(change, Copied):
            self._names.update(
                new for new, old in change.source_names.items() if old in self._names and self.contains_name(new)
            )
        elif isinstance(change, Renamed):
            self.prefix = self._find_new_prefix(change.new_names)
            self._names = set(filter(self.contains_name, (change.new_names.get(name, name) for name in self._names)))

    def contains_name(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def _find_new_prefix(self, moves: Mapping[str, str]) -> str:
        new_prefixes = set()
        for name in self._names:
            relative_name = name.removeprefix(self.prefix)
            if name not in moves or not moves[name].endswith(relative_name):
                return self.prefix
            new_prefixes.add(moves[name].removesuffix(relative_name))
        if len(new_prefixes) != 1:
            return self.prefix
        new_prefix = new_prefixes.pop()
        # `model.fc` to `model.backbone.fc` is a rename within the model.
        return self.prefix if self.prefix and self.contains_name(new_prefix) else new_prefix


def track_prefix(index: Index, prefix: str, names: Iterable[str]) -> str:
    """Return the current prefix of the model that originally had `names` below `prefix`."""
    tracker = PrefixTracker(prefix, names)
    for change in index.changes:
        tracker.apply_change(change)
    return tracker.prefix


@dataclass
class MirrorComparison:
    """The pairs of one mirror whose two sides were edited differently, by their source names."""

    history: EditHistory
    mirror: Mirror
    compares_names: bool  # false for a list, and for a sibling module, whose names are its own

    @cached_property
    def source_prefix(self) -> str:
        return track_prefix(self.history.index, self.mirror.source_prefix, self.mirror.pairs)

    @cached_property
    def pattern(self) -> NamePattern | None:
        """The mirror's pattern with its current prefix."""
        pattern = self.mirror.pattern
        if pattern is None or not self.compares_names:
            return None
        return pattern._replace(prefix=track_prefix(self.history.index, pattern.prefix, self.mirror.pairs.values()))

    @cached_property
    def pairs(self) -> dict[str, str]:
        """The pairs whose mirror tensor still exists. It is empty if all source tensors were removed."""
        get_derived_names = self.history.index.get_derived_names
        if not any(map(get_derived_names, self.mirror.pairs)):
            return {}
        return {
            source: name
            for source, name in self.mirror.pairs.items()
            if get_derived_names(name) and name not in self.history.index.independent_names
        }

    @cached_property
    def differing_structure(self) -> list[str]:
        """The source tensors that were renamed or reshaped differently from their mirrors."""
        return [
            source
            for source, name in self.pairs.items()
            if not self.history.is_name_excluded(source, name, from_values=False)
            and (self._has_mismatched_names(source, name) or self._has_mismatched_shape(source, name))
        ]

    @cached_property
    def differing_values(self) -> list[str]:
        """The sources that have new values, while their mirrors do not."""
        history = self.history
        return [
            source
            for source, name in self.pairs.items()
            if self._has_same_original_shape(source, name)
            and history.has_new_values(source)
            and not history.has_new_values(name)
            and not history.is_name_excluded(source, name, from_values=True)
        ]

    @cached_property
    def missing_insertions(self) -> list[str]:
        """The current names of the tensors that were inserted into the source, and not into the mirror."""
        pattern = self.pattern
        if pattern is None or not self.pairs:
            return []
        return [
            name
            for name in self.history.inserted_tensors
            if name.startswith(self.source_prefix)
            and not (len(pattern.prefix) > len(self.source_prefix) and name.startswith(pattern.prefix))
            and pattern.format_name(name.removeprefix(self.source_prefix)) not in self.history.index.entries
        ]

    def has_original_structure(self, source: str) -> bool:
        """Whether no step has changed the name or the shape of the mirror of `source`."""
        name = self.mirror.pairs[source]
        outputs = self.history.index.get_derived_names(name)
        if self.history.count_reshapes(name):
            return False
        if self.pattern is None:
            return len(outputs) == 1
        expected = self.pattern.format_name(source.removeprefix(self.mirror.source_prefix))
        return [output for output in outputs if output.startswith(self.pattern.prefix)] == [expected]

    def _has_mismatched_names(self, source: str, name: str) -> bool:
        if self.pattern is None:
            return False
        relative_names = [
            output.removeprefix(self.source_prefix)
            for output in self.history.index.get_derived_names(source)
            if output.startswith(self.source_prefix)
        ]
        if relative_names == [source.removeprefix(self.mirror.source_prefix)]:
            return False
        outputs = {
            output for output in self.history.index.get_derived_names(name) if output.startswith(self.pattern.prefix)
        }
        return set(map(self.pattern.format_name, relative_names)) != outputs

    def _has_mismatched_shape(self, source: str, name: str) -> bool:
        history = self.history
        reshape_count = history.count_reshapes(source)
        if not reshape_count or not history.index.original.shapes.get(name):  # a counter has no shape to change
            return False
        if not self._has_same_original_shape(source, name):
            return not history.count_reshapes(name)
        source_shapes = {history.index.shapes.get(output) for output in history.index.get_derived_names(source)}
        mirror_shapes = {history.index.shapes.get(output) for output in history.index.get_derived_names(name)}
        return history.count_reshapes(name) < reshape_count or source_shapes.isdisjoint(mirror_shapes)

    def _has_same_original_shape(self, source: str, name: str) -> bool:
        shapes = self.history.index.original.shapes
        return shapes.get(name) == shapes[source]
