"""The input and the output of an invariant."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.format import Format, SaveRequest
from ckptsurgeon.storage.planned_save import PlannedSave
lazy from ckptsurgeon.formats.huggingface.file_kinds import FileKinds, classify_files
lazy from ckptsurgeon.formats.huggingface.other_files import find_merged_adapter_files


@dataclass(frozen=True)
class PlannedOutput:
    """A planned save, before any file is written."""

    request: SaveRequest
    format: Format
    files: PlannedSave
    source: Index  # the edited checkpoint with its directory, even if `format` cannot store that

    @property
    def directory(self) -> DirectoryInfo | None:
        return self.source.directory

    @cached_property
    def omitted_files(self) -> FileKinds:
        """The files of the input directory that the output lacks, and that no step has removed."""
        directory = self.directory or DirectoryInfo([], {})
        input_files = {**directory.external_files, **directory.files}
        accounted_names = {*self.files.outputs, *self.files.accounted_files}
        accounted_names.update(path for part in directory.components for path in part.weight_paths)
        accounted_names.update(find_merged_adapter_files(self.source))
        if self.request.in_place:
            accounted_names.update(input_files.keys() - self.files.obsolete_files)
        omitted = {name: opener for name, opener in input_files.items() if name not in accounted_names}
        return classify_files(self.source.original, directory, omitted)


class Violation(NamedTuple):
    """A reason why a checkpoint is not correct. A save raises it, and `check` lists its `problem`."""

    problem: str
    advice: str = ""


type Invariant = Callable[[Index, PlannedOutput | None], Iterable[Violation]]
"""Receives the index with its dependents propagated, and the planned output, which is None for `check`.

For a save, it yields the violations that the edits or the output introduce. For `check`, it also yields those that the
input already has.
"""
