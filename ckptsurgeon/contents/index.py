"""The index: a checkpoint's names, ties and non-tensor values, without the tensors' bytes."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from ckptsurgeon.contents.changes import (
    Change,
    DeclaredIndependent,
    Excluded,
    Lineage,
    Modified,
    SnapshotRestored,
    TensorChange,
    ValueChange,
)
from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.entries import TensorEntry, TieMarker, ValueEntry
from ckptsurgeon.contents.layout import Layout
from ckptsurgeon.contents.report import Report, combine_reports
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, Role, Roles
from ckptsurgeon.contents.selectors import CheckpointNames
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.quantization.weights import QuantizedWeights, find_quantized_weights
from ckptsurgeon.names.segments import iter_prefixes
from ckptsurgeon.names.selectors import Names, Selection
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.checksums import ChecksummedSource
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.threads import with_bounded_depth

_SHARD_NAME = re.compile(r"-[0-9]+-of-[0-9]+\.\w+$")


@dataclass(frozen=True)
class Index:
    """A checkpoint's entries by name, the information needed to save them, and the records of the edits so far.

    An index is immutable: an edit returns a new one, built by `with_changes` or `with_data`. "Original" refers to the
    checkpoint as it was opened, before any edit, and "current" to this index.
    """

    entries: Mapping[str, TensorEntry | ValueEntry]
    label: str  # the checkpoint's name in messages
    format: str = "memory"
    path: str | None = None
    layout: Layout | None = None
    has_saved_order: bool = False  # whether the names are in the order in which they were saved
    module_versions: Mapping[str, Any] = field(default_factory=dict)  # a state_dict's `_metadata`, by module prefix
    metadata: Mapping[str, str] = field(default_factory=dict)
    directory: DirectoryInfo | None = None  # None unless the source is a directory
    config: Mapping[str, Any] | None = None
    buffer_names: Collection[str] | None = None  # the names that are not parameters, if the source is a model
    has_merged_adapters: bool = False  # known only for a live peft model and its snapshots
    checksums: Sequence[ChecksummedSource] = ()
    # For the `check` command: each function returns a problem with an input file, or None.
    file_checks: Sequence[Callable[[], str | None]] = ()
    # For each input, the `FileStamp` of each file when it was opened. A save over a file updates its stamp.
    input_stamps: Sequence[dict[str, Any]] = ()

    # The edits applied so far
    report: Report = field(default_factory=Report)
    changes: Sequence[Change] = ()
    unedited: Index | None = None  # None until there is a change

    @property
    def original(self) -> Index:
        """The original index, before any edit."""
        return self.unedited or self

    @cached_property
    def roles(self) -> Roles:
        opened = self.original
        return Roles(
            opened.entries, opened.layout, opened.buffer_names, lambda: opened.original_quantized_weights, self.changes
        )

    @cached_property
    def original_quantized_weights(self) -> QuantizedWeights:
        """The original quantized weights. Cached across edits, because detection may read markers and samples."""
        return _find_quantized_weights(self.original)

    @cached_property
    def lineages(self) -> Mapping[str, Lineage]:
        """Maps each current name to its derivation from the original entries."""
        lineages = {name: Lineage(name) for name in self.original.entries}
        for change in self.changes:
            change.update_lineages(lineages)
        return lineages

    def get_analysis[Analysis](self, analysis: Callable[[Index], Analysis]) -> Analysis:
        """Return the result of calling `analysis` on the original index. It is cached across edits."""
        results = self.original._analyses  # noqa: SLF001
        if analysis not in results:
            results[analysis] = analysis(self.original)
        result: Analysis = results[analysis]
        return result

    @cached_property
    def _analyses(self) -> dict[object, Any]:
        return {}

    def are_tied(self, first: str, second: str) -> bool:
        """Whether `first` and `second` share a tie marker. This reads no tensor."""
        ties = [self.tensors[name].tie if name in self.tensors else None for name in (first, second)]
        return ties[0] is not None and ties[0] is ties[1]

    @cached_property
    def _derived_names_by_origin(self) -> Mapping[str, list[str]]:
        outputs: dict[str, list[str]] = {}
        for name, lineage in self.lineages.items():
            for origin in lineage.original_names:
                outputs.setdefault(origin, []).append(name)
        return outputs

    def get_derived_names(self, origin: str) -> list[str]:
        """Return the current names of the entries derived from the original entry `origin`."""
        return self._derived_names_by_origin.get(origin, [])

    def get_original_names(self, names: Iterable[str]) -> set[str]:
        """Return the original names of the entries from which the current `names` are derived."""
        return {origin for name in names if name in self.lineages for origin in self.lineages[name].original_names}

    @property
    def non_persistent_buffers(self) -> dict[str, TensorEntry]:
        """The buffers of pickled models that their state_dicts omit. They are not in `entries`."""
        containers = self.layout.containers if self.layout else {}
        return {
            prefix + name: entry
            for prefix, container in containers.items()
            for name, entry in container.non_persistent_buffers.items()
        }

    @property
    def file_name(self) -> str | None:
        return self.path and os.path.basename(self.path)

    @cached_property
    def tensors(self) -> dict[str, TensorEntry]:
        """The entries that are plain tensors."""
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, TensorEntry)}

    @property
    def nbytes(self) -> int:
        """The size of all tensors, counting a tie once for each of its names."""
        return sum(entry.data.nbytes for entry in self.tensors.values())

    @cached_property
    def names(self) -> Names:
        """The names of all entries, searchable with selectors."""
        return CheckpointNames(
            self.entries, self.label, self.roles, self.directory.optimizer_files if self.directory else ()
        )

    def find_ties(self, names: Iterable[str] | None = None) -> Ties:
        """Return the ties that include one of `names`, or all ties if `names` is None.

        Pass only the names that you need: verifying a tie that a safetensors file declares reads its tensors.
        """
        tensors = self.tensors
        markers = {tensors[name].tie for name in (tensors if names is None else names) if name in tensors} - {None}
        return Ties.from_identities((name, entry.identity) for name, entry in tensors.items() if entry.tie in markers)

    def as_destination(self) -> Destination:
        """Wrap this index as the destination of a transfer."""
        return _IndexDestination(self)

    @property
    def restore_record(self) -> SnapshotRestored | None:
        """The record of the snapshot that replaced the entire checkpoint, or None."""
        return self.changes[0] if self.changes and isinstance(self.changes[0], SnapshotRestored) else None

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: entry.data.shape for name, entry in self.tensors.items()}

    def has_change(self, *kinds: type[Change]) -> bool:
        return any(isinstance(change, kinds) for change in self.changes)

    @property
    def was_cast(self) -> bool:
        return any(
            isinstance(change, Modified) and ValueChange.CAST in change.steps.values() for change in self.changes
        )

    @cached_property
    def independent_names(self) -> set[str]:
        """The original names of the entries that the user has declared independent of the edits."""
        return {name for change in self.changes if isinstance(change, DeclaredIndependent) for name in change.names}

    @property
    def is_only_cast(self) -> bool:
        """Whether the edits have changed only dtypes."""
        return all(
            isinstance(change, (Excluded, DeclaredIndependent))
            or (isinstance(change, Modified) and set(change.steps.values()) <= {ValueChange.CAST})
            for change in self.changes
        )

    def invalidates_optimizer_state(self, *, includes_blends: bool) -> bool:
        """Whether the edits added, removed or changed a weight, so that saved optimizer state no longer matches.

        A blend of old and new values is treated as a change only if `includes_blends` is true.
        """
        ignored_steps = () if includes_blends else (ValueChange.BLENDED,)
        lineages = [self.lineages[name] for name in _list_trainable_names(self)]
        if not lineages:
            return False
        original_names = _list_trainable_names(self.original)
        if len(lineages) > len(original_names) or any(lineage.is_duplicate for lineage in lineages):
            return True
        unchanged = {
            lineage.original_name for lineage in lineages if all(step in ignored_steps for step in lineage.steps)
        }
        return not unchanged.issuperset(original_names)

    def is_embedded(self, name: str) -> bool:
        """Whether the entry `name` belongs to a checkpoint that the file embeds as a byte string."""
        containers = self.layout.containers if self.layout else {}
        return any(prefix in containers and containers[prefix].is_embedded for prefix in iter_prefixes(name))

    def with_report(self, report: Report) -> Index:
        """Return a copy with `report` appended to its accumulated report."""
        return replace(self, report=combine_reports(self.report, report))

    def with_inputs(self, *sources: Index) -> Index:
        """Return a copy that also tracks the input files of `sources`."""
        return replace(self, input_stamps=[stamps for index in (self, *sources) for stamps in index.input_stamps])

    def with_changes(self, *changes: Change, **fields: Any) -> Index:
        """Return a copy with `fields` replaced and `changes` recorded. Every edit must call this to be propagated."""
        report = reduce(combine_reports, (change.to_report() for change in changes), self.report)
        return replace(self, report=report, changes=(*self.changes, *changes), unedited=self.original, **fields)

    def with_exclusions(self, selection: Selection, *, changes_values: bool) -> Index:
        """Return a copy that records the names excluded by `selection`, so that the edit is not propagated to them."""
        if not selection.excluded:
            return self
        edited = self.get_original_names(selection.selected)
        return self.with_changes(Excluded(edited, self.get_original_names(selection.excluded), changes_values))

    def with_data(
        self,
        values: Mapping[str, LazyTensor],
        step: TensorChange | Mapping[str, TensorChange],
        shape_edit: Callable[[str, LazyTensor], LazyTensor] | None = None,
    ) -> Index:
        """Return a copy in which some tensors have new values.

        Args:
            values: The new values by name. All names of a tie are assigned the values of its first name in `values`.
            step: How the new values relate to the old ones, either for all names or by name.
            shape_edit: The function that produced `values`, if it changes shapes. See `Modified`.
        """
        ties = self.find_ties(values)
        new_entries: dict[str, TensorEntry] = {}
        steps: dict[str, TensorChange] = {}
        for name, data in values.items():
            if name in new_entries:
                continue
            tie = TieMarker() if name in ties else None
            bounded = with_bounded_depth(data)
            for alias in ties.get_group(name):
                new_entries[alias] = TensorEntry(bounded, tie, self.tensors[alias].format_details)
                steps[alias] = step[name] if isinstance(step, Mapping) else step
        ordered_steps = {name: steps[name] for name in self.entries if name in steps}
        shapes = {name: (self.tensors[name].data.shape, new_entries[name].data.shape) for name in ordered_steps}
        reshaped = {name: (old, new) for name, (old, new) in shapes.items() if old != new}
        edited = self.with_changes(Modified(ordered_steps, shape_edit), entries={**self.entries, **new_entries})
        return edited.with_report(Report(reshaped=reshaped)) if reshaped else edited


def _list_trainable_names(index: Index) -> list[str]:
    return [name for name in index.tensors if index.roles[name] in (Role.WEIGHT, Role.LORA_FACTOR)]


def _find_quantized_weights(index: Index) -> QuantizedWeights:
    """Detect the quantized weights. 8-bit optimizer state is omitted, since it changes only with its parameter."""
    optimizer_state = index.roles.find_names(*OPTIMIZER_ROLES)
    tensors = {name: entry.data for name, entry in index.tensors.items() if name not in optimizer_state}
    scalars = (
        name
        for name, entry in index.entries.items()
        if isinstance(entry, ValueEntry) and type(entry.node) is float and name not in optimizer_state
    )
    return find_quantized_weights(
        tensors,
        index.config,
        metadata=index.metadata,
        files=index.directory.files if index.directory else None,
        scalars=scalars,
        is_shard=_SHARD_NAME.search(index.file_name or "") is not None,
    )


class _IndexDestination(Destination):
    def __init__(self, index: Index) -> None:
        super().__init__({name: entry.data for name, entry in index.tensors.items()}, index.names, index.find_ties)
        self.file = index
        self._roles = index.roles

    @property
    def quantized(self) -> QuantizedWeights:
        return self._roles.quantized

    def is_parameter(self, name: str) -> bool:
        return self.tensors[name].dtype.is_inexact and self._roles[name] in (
            Role.WEIGHT,
            Role.LORA_FACTOR,
            Role.PLACEHOLDER,
        )
