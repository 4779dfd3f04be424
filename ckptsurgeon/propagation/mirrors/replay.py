"""Replays a model's edits of names and shapes on its mirror."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from ckptsurgeon.contents.changes import Change, Copied, Modified, Recombined, Removed, Renamed
from ckptsurgeon.contents.entries import TieMarker
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container
from ckptsurgeon.edits.names.duplicate import add_duplicate_entries
from ckptsurgeon.edits.names.keep_drop import remove_entries
from ckptsurgeon.edits.names.rename import rename_entries
from ckptsurgeon.edits.shapes.split_concat_stack import RecombinationPlan, recombine_tensors
from ckptsurgeon.edits.values.insert import insert_tensor
from ckptsurgeon.propagation.mirrors.history import MirrorComparison, PrefixTracker


class EditReplay:
    """Translates each change record from the source's names to the mirror's, and applies it."""

    def __init__(
        self, comparison: MirrorComparison, sources: Sequence[str], *, is_copy: bool, list_prefix: str | None = None
    ) -> None:
        """Prepare to replay the edits of `sources`. With `list_prefix`, the caller must renumber that list."""
        mirror = comparison.mirror
        history = comparison.history
        self._index = history.index
        self._pattern = comparison.pattern
        self._list_prefix = list_prefix
        self._unused_numbers = count(len(history.index.original.entries))
        self._can_change_item_count = self._pattern is not None or list_prefix is not None
        self._is_copy = is_copy
        self._insertions = comparison.missing_insertions if is_copy else []
        self._tracker = PrefixTracker(mirror.source_prefix, mirror.pairs)
        # Maps the name that each source has at the change being replayed to the current name of its mirror.
        self._targets = {source: history.index.get_derived_names(mirror.pairs[source])[0] for source in sources}
        self._has_weight_shapes = mirror.parent_mirror is None
        self._state_parent = self._find_state_parent()

    def apply_changes(self) -> Index:
        source_index = self._index
        for change in source_index.changes:
            self._tracker.apply_change(change)
            self._replay_change(change)
        for name in self._insertions:
            data = source_index.tensors[name].data
            self._index = insert_tensor(self._index, self._translate_name(name), data.slice_flat(0, data.shape))
        self._restore_ties()
        return self._index if self._state_parent is None else self._add_state_containers(self._state_parent)

    @property
    def targets(self) -> Mapping[str, str]:
        """The current mirror name of each current source. It is valid after `apply_changes`."""
        return self._targets

    def _restore_ties(self) -> None:
        """Tie each replayed mirror tensor to its source, if their originals were tied."""
        index = self._index
        entries = {}
        for source, target in self._targets.items():
            origins = [index.lineages[name].original_name or "" for name in (source, target)]
            if index.original.are_tied(*origins) and not index.are_tied(source, target):
                entry = index.tensors[source]
                entries[source] = replace(entry, tie=entry.tie or TieMarker())
                entries[target] = replace(entries[source])
        if entries:
            self._index = replace(index, entries={**index.entries, **entries})

    def _find_state_parent(self) -> str | None:
        """Return the prefix of the container of the mirror's per-weight dicts, or None if it has no such dicts."""
        layout = self._index.layout
        if layout is None or self._pattern is None or not self._pattern.suffix.startswith(".") or not self._targets:
            return None
        state_prefix = next(iter(self._targets.values())).removesuffix(self._pattern.suffix) + "."
        return layout.containers[state_prefix].parent if state_prefix in layout.containers else None

    def _add_state_containers(self, parent: str) -> Index:
        """Add a per-weight dict under `parent` for each new name, which would otherwise be saved as a dotted key."""
        layout = self._index.layout
        assert layout is not None and self._pattern is not None
        containers = dict(layout.containers)
        for target in self._targets.values():
            path = target.removesuffix(self._pattern.suffix)
            if path.startswith(parent):
                containers.setdefault(f"{path}.", Container(None, [], parent, path.removeprefix(parent)))
        return replace(self._index, layout=replace(layout, containers=containers))

    def _replay_change(self, change: Change) -> None:
        if isinstance(change, Removed):
            self._remove_targets([name for name in self._targets if name in change.names])
        elif isinstance(change, Renamed):
            self._rename_targets(change.new_names)
        elif isinstance(change, Modified) and self._has_weight_shapes:
            self._reshape_targets(change)
        elif isinstance(change, Copied) and self._can_change_item_count:
            self._copy_targets(change)
        elif isinstance(change, Recombined):
            self._recombine_targets(change)

    def _translate_name(self, source: str) -> str:
        if self._pattern is None:
            return f"{self._list_prefix}{next(self._unused_numbers)}"
        return self._pattern.format_name(source.removeprefix(self._tracker.prefix))

    def _remove_targets(self, sources: Sequence[str]) -> None:
        targets = dict.fromkeys(self._targets.pop(source) for source in sources)
        if self._can_change_item_count:
            self._index = remove_entries(self._index, targets)

    def _rename_targets(self, moves: Mapping[str, str]) -> None:
        if self._pattern:
            self._remove_targets(
                [source for source in self._targets if not self._tracker.contains_name(moves.get(source, source))]
            )
        self._targets = {moves.get(source, source): target for source, target in self._targets.items()}
        if self._pattern is None:
            return
        new_targets = {source: self._translate_name(source) for source in self._targets}
        if new_targets != self._targets:
            self._index = rename_entries(
                self._index, {self._targets[source]: new_targets[source] for source in new_targets}
            )
            self._targets = new_targets

    def _reshape_targets(self, change: Modified) -> None:
        values = {}
        steps = {}
        for source, step in change.steps.items():
            target = self._targets.get(source)
            # `map` records a new shape without a way to compute it from other values.
            if target is None or not callable(step) or (self._is_copy and change.shape_edit is None):
                continue
            data = self._index.tensors[target].data
            # The source's name seeds a random fill, so the copy and the source have the same new rows.
            values[target] = (
                change.shape_edit(source, data) if self._is_copy and change.shape_edit else step(target, [data])
            )
            steps[target] = step
        if values:
            self._index = self._index.with_data(values, steps)

    def _copy_targets(self, change: Copied) -> None:
        copies = []
        for names in change.copies:
            internal_copies = {
                old: new for old, new in names.items() if old in self._targets and self._tracker.contains_name(new)
            }
            new_targets = {new: self._translate_name(new) for new in internal_copies.values()}
            copies.append({self._targets[old]: new_targets[new] for old, new in internal_copies.items()})
            self._targets.update(new_targets)
        if any(copies):
            self._index = add_duplicate_entries(self._index, type(change)([names for names in copies if names]))

    def _recombine_targets(self, change: Recombined) -> None:
        plan: RecombinationPlan = {}
        new_targets = {}
        for result, (inputs, step) in change.results.items():
            targets = tuple(self._targets[name] for name in inputs if name in self._targets)
            if len(targets) == len(inputs) and self._can_change_item_count and self._has_weight_shapes:
                new_targets[result] = self._translate_name(result)
                plan.setdefault(targets, {})[new_targets[result]] = step
        consumed = change.inputs
        self._targets = {name: target for name, target in self._targets.items() if name not in consumed} | new_targets
        if plan:
            self._index = recombine_tensors(self._index, plan)
