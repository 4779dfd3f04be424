"""Change records: what each edit did to each name.

Reports, roles and lineages are derived from these records, and a save replays them on the optimizers and the config.
"Original" refers to the checkpoint as it was opened, before any edit.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.report import Report
from ckptsurgeon.tensors.lazy import LazyTensor

if TYPE_CHECKING:  # `Index` is a recursive type: the record of a restore contains another index
    from ckptsurgeon.contents.index import Index

Rearrangement = Callable[[str, Sequence[LazyTensor]], LazyTensor]
"""A shape edit to replay on a weight's dependents, such as its optimizer state.

Its arguments are a name for error messages and the input tensors. It fills new elements with zeros.
"""


@dataclass(frozen=True, eq=False)
class ConvertedRearrangement:
    """The edit of a stored tensor that transformers fuses or splits on loading. An optimizer has the model's layout.

    Attributes:
        stored_step: The edit of the stored tensor. None if only its name changes, as that of a single expert does.
        model_steps: The same edit of each of the conversion's results.
        old_index: The tensor's index among the conversion's inputs before the edit.
        new_index: That index after the edit.
    """

    stored_step: Rearrangement | None
    model_steps: Sequence[Rearrangement]
    old_index: int
    new_index: int

    def __call__(self, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0] if self.stored_step is None else self.stored_step(name, inputs)


class ValueChange(Enum):
    """How a tensor's new values relate to its old ones."""

    CAST = auto()  # the same values in another dtype
    BLENDED = auto()  # derived from the old values, so training can continue with the same optimizer state
    REPLACED = auto()  # unrelated to the old values


@dataclass(eq=False, repr=False)
class SnapshotContent:
    """A checkpoint as stored in a snapshot."""

    weights: Index
    optimizers: Mapping[str, Callable[[], Index]]  # as in `DirectoryInfo`


class RestoredValues(NamedTuple):
    """The tensor was restored from the entry `name` of `snapshot`."""

    snapshot: SnapshotContent
    name: str


type TensorChange = ValueChange | RestoredValues | Rearrangement
"""One step in the history of a tensor."""


class Lineage(NamedTuple):
    """The derivation of a current entry from the original entries."""

    original_name: str | None  # None if an edit added the entry, or joined it from several entries
    steps: tuple[TensorChange, ...] = ()  # in order of application, without casts
    inputs: tuple[Lineage, ...] = ()  # the inputs of its first step, if there are several
    is_duplicate: bool = False  # whether the entry is an additional copy of its origin

    @property
    def is_new(self) -> bool:
        """Whether the entry derives only from inserted or duplicated tensors."""
        return self.is_duplicate or (self.original_name is None and all(lineage.is_new for lineage in self.inputs))

    @property
    def original_names(self) -> list[str]:
        """The original names of all entries from which this one derives."""
        return (
            [name for lineage in self.inputs for name in lineage.original_names]
            if self.original_name is None
            else [self.original_name]
        )

    @property
    def has_new_values(self) -> bool:
        if any(isinstance(step, ValueChange) for step in self.steps):
            return True
        return any(lineage.has_new_values for lineage in self.inputs)

    def with_step(self, step: TensorChange) -> Lineage:
        """Return this lineage with `step` appended, unless `step` is a cast or repeats the last change of values."""
        if step is ValueChange.CAST or (isinstance(step, ValueChange) and self.steps[-1:] == (step,)):
            return self
        return self._replace(steps=(*self.steps, step))


class Change:
    """The record of one edit. By default, it affects no entry."""

    def to_report(self) -> Report:
        return Report()

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        """Apply this change to `lineages`, which maps each name to its lineage, in place."""


@dataclass(eq=False, repr=False)
class Renamed(Change):
    """Entries were renamed."""

    new_names: Mapping[str, str]  # old name -> new name

    def to_report(self) -> Report:
        return Report(renamed=dict(self.new_names))

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        lineages.update({new: lineages.pop(old) for old, new in self.new_names.items()})


@dataclass(eq=False, repr=False)
class Removed(Change):
    """Entries were removed."""

    names: Collection[str]

    def to_report(self) -> Report:
        return Report(removed=list(self.names))

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        for name in self.names:
            del lineages[name]


@dataclass(eq=False, repr=False)
class Added(Change):
    """Entries were added that derive from no original entry."""

    names: Collection[str]

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        lineages.update(dict.fromkeys(self.names, Lineage(None)))


@dataclass(eq=False, repr=False)
class Inserted(Added):
    """The user inserted tensors. The entries are recorded so that their roles can be inferred."""

    names: Mapping[str, TensorEntry]

    def to_report(self) -> Report:
        return Report(written=list(self.names))


@dataclass(eq=False, repr=False)
class Copied(Change):
    """Entries were copied to new names. A copy may replace an entry that was tied to its source."""

    copies: Sequence[Mapping[str, str]]  # for each copy: old name -> new name

    @property
    def source_names(self) -> dict[str, str]:
        """Maps the name of each copy to the name that it was copied from."""
        return {new: old for names in self.copies for old, new in names.items()}

    def to_report(self) -> Report:
        return Report(written=list(self.source_names))

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        lineages.update({new: lineages[old]._replace(is_duplicate=True) for new, old in self.source_names.items()})


class LayersRepeated(Copied):
    """Layers were repeated while reordering a layer list. These copies are not marked as duplicates."""

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        lineages.update({new: lineages[old] for new, old in self.source_names.items()})


@dataclass(eq=False, repr=False)
class Modified(Change):
    """The values or shapes of tensors changed. Each result is computed from the same tensor's old values only."""

    steps: Mapping[str, TensorChange]
    # For a shape edit: the function as applied to the weights, including its fill, to replay on copies of the weights
    shape_edit: Callable[[str, LazyTensor], LazyTensor] | None = None

    def to_report(self) -> Report:
        return Report(written=list(self.steps))

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        for name, step in self.steps.items():
            lineages[name] = lineages[name].with_step(step)


@dataclass(eq=False, repr=False)
class Recombined(Change):
    """Tensors were split or joined, and replaced by the results."""

    results: Mapping[str, tuple[Sequence[str], Rearrangement]]  # result name -> (input names, function)

    @property
    def inputs(self) -> dict[str, None]:
        return dict.fromkeys(name for names, _ in self.results.values() for name in names)

    def to_report(self) -> Report:
        return Report(written=list(self.results), removed=list(self.inputs))

    def update_lineages(self, lineages: dict[str, Lineage]) -> None:
        input_lineages = {name: lineages.pop(name) for name in self.inputs}
        for result, (names, step) in self.results.items():
            parts = tuple(input_lineages[name] for name in names)
            lineages[result] = parts[0].with_step(step) if len(parts) == 1 else Lineage(None, (step,), parts)


@dataclass(eq=False, repr=False)
class Excluded(Change):
    """An edit excluded some entries, so it is not propagated to `excluded_names`. All names are original names."""

    edited_names: Collection[str]
    excluded_names: Collection[str]
    changes_values: bool  # false for an edit of names or shapes only


@dataclass(eq=False, repr=False)
class DeclaredIndependent(Change):
    """The user declared that the entries with the original `names` depend on no edited weight."""

    names: Collection[str]


@dataclass(eq=False, repr=False)
class ConfigSet(Change):
    """The user set the dotted `keys` of the config. Empty `keys` means that the entire config was replaced."""

    keys: Collection[str] = ()


@dataclass(eq=False, repr=False)
class SnapshotRestored(Change):
    """A snapshot replaced the entire checkpoint. The snapshot becomes the original, so this is the first record."""

    replaced_index: Index  # the checkpoint before the restore; files that the snapshot lacks still belong to it
    files: Collection[str]  # the directory's files that the snapshot provides, including the config


@dataclass(eq=False, repr=False)
class AdapterMerged(Change):
    """The adapter in `directory` was merged into the weights."""

    directory: DirectoryInfo
