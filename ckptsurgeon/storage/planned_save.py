"""A planned save: validating that it may replace the existing files, and then writing it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.atomic_directory import finish_pending_update, write_directory
from ckptsurgeon.storage.file_reader import FileStamp, get_file_stamp
from ckptsurgeon.storage.local_directories import IGNORED_NAMES, validate_files_replaceable
from ckptsurgeon.storage.paths import is_remote, redact_address, resolve_parent_directory
from ckptsurgeon.storage.writer import Output, verify_output_data
from ckptsurgeon.tensors.checksums import validate_readable
lazy from ckptsurgeon.storage.remote.upload import Upload

type _Upload = Upload  # a dataclass evaluates its annotations, which would trigger the lazy import

type InputStamps = Sequence[dict[str, FileStamp | None]]
"""For each input, the stamp that each of its files had when it was opened, by resolved path."""

_SINGLE_FILE = ""  # the key in `PlannedSave.outputs` when `PlannedSave.path` is a file


@dataclass
class PlannedSave:
    """The files that a save will write, with their layouts.

    The Conservation invariant uses the last three attributes to check that no part of the input is lost.

    Attributes:
        path: The output file or directory.
        outputs: The files to write, by their paths relative to `path`. A single file has the key "".
        obsolete_files: Files in the directory to delete.
        watched_files: Other files in the directory that must not be created or modified during the save.
        notes: Messages for the report.
        stored_entries: The input entries that the output stores. None means all entries.
        stores_metadata: Whether the output stores the input's metadata.
        accounted_files: Input files that are packed into the output, or omitted with a message in `notes`.
    """

    path: str
    outputs: Mapping[str, Output]
    obsolete_files: Collection[str] = ()
    watched_files: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    stored_entries: Collection[str] | None = None
    stores_metadata: bool = True
    accounted_files: Collection[str] = ()
    _expected_stamps: Mapping[str, FileStamp | None] = field(default_factory=dict, init=False)
    _input_stamps: InputStamps = field(default=(), init=False)
    _upload: _Upload | None = field(default=None, init=False)

    def validate_files(self, input_stamps: InputStamps, *, overwrite: bool, in_place: bool) -> None:
        """Raise if the save would overwrite another job's change, or cannot write its files or read its inputs.

        This also records the stamps that `write_files` expects. An input file must be unchanged since it was opened,
        and any other file must not change after this call.
        """
        if is_remote(self.path):
            self._upload = Upload(self.path)
            if self._upload.destination_exists and not overwrite:
                raise atomic_file.build_write_conflict_error(redact_address(self.path))
        else:
            self._validate_outputs_replaceable()
            self._input_stamps = input_stamps
            self._record_expected_stamps()
            self._validate_no_conflicts(overwrite=overwrite, in_place=in_place)
        validate_readable((data for output in self.outputs.values() for _, data in output.segments), undoable=True)

    def _validate_outputs_replaceable(self) -> None:
        changed_names = [*self.outputs, *self.obsolete_files]
        if _SINGLE_FILE not in changed_names:
            validate_files_replaceable(self.path, changed_names)
        elif not os.path.islink(self.path):
            validate_files_replaceable(os.path.dirname(self.path), [os.path.basename(self.path)])

    def _record_expected_stamps(self) -> None:
        names = [*self.outputs, *self.obsolete_files, *self.watched_files]
        self._expected_stamps = {name: get_file_stamp(self._resolve_output_path(name)) for name in names}

    def _validate_no_conflicts(self, *, overwrite: bool, in_place: bool) -> None:
        for name, current_stamp in self._expected_stamps.items():
            if current_stamp is None:
                continue
            path = self._resolve_output_path(name)
            opened_stamps = [stamps[path] for stamps in self._input_stamps if path in stamps]
            # Opening a directory stamps all its weights files, so a file without a stamp was created by another job.
            is_replaced_input = (
                in_place and name != _SINGLE_FILE and (name in self.outputs or name in self.obsolete_files)
            )
            has_changed = (bool(opened_stamps) or is_replaced_input) and current_stamp not in opened_stamps
            if has_changed or not overwrite:
                raise atomic_file.build_write_conflict_error(self._get_output_path(name))

    def verify_data(self) -> None:
        """Read the data of `outputs` that could raise an error, and write nothing."""
        for output in self.outputs.values():
            verify_output_data(output)

    def write_files(self, progress: Callable[[int, int], None] | None) -> None:
        """Write `outputs`, after `validate_files`. `progress` gets the bytes since its last call, and the total."""
        total_bytes = sum(data.nbytes for output in self.outputs.values() for _, data in output.segments)

        def report_progress(byte_count: int) -> None:
            if progress is not None:
                progress(byte_count, total_bytes)

        if self._upload:
            self._upload.send_output(self.outputs[_SINGLE_FILE], report_progress)
        elif _SINGLE_FILE in self.outputs:
            expected_stamp = self._expected_stamps[_SINGLE_FILE]
            stamp = atomic_file.replace_file(self.path, self.outputs[_SINGLE_FILE], expected_stamp, report_progress)
            self._update_input_stamps({_SINGLE_FILE: stamp})
        else:
            stamps = write_directory(
                self.path, self.outputs, self.obsolete_files, self._expected_stamps, report_progress
            )
            self._update_input_stamps(stamps)

    def _update_input_stamps(self, new_stamps: Mapping[str, FileStamp | None]) -> None:
        """Add `new_stamps` to each overwritten input, so that its next save does not report a conflict."""
        stamps_by_path = {self._resolve_output_path(name): stamp for name, stamp in new_stamps.items()}
        checked_paths = {self._resolve_output_path(name) for name in self._expected_stamps}
        for stamps in self._input_stamps:
            if stamps.keys() & checked_paths:
                stamps.update(stamps_by_path)

    def _get_output_path(self, name: str) -> str:
        return self.path if name == _SINGLE_FILE else os.path.join(self.path, name)

    def _resolve_output_path(self, name: str) -> str:
        return resolve_parent_directory(self._get_output_path(name))


def is_existing_output(path: str) -> bool:
    """Whether `path` exists and is not an empty directory. Completes an interrupted update of the directory first."""
    if is_remote(path):
        return Upload(path).destination_exists
    if not os.path.isdir(path):
        return os.path.lexists(path.rstrip("/") or path)
    finish_pending_update(path)
    return not IGNORED_NAMES.issuperset(os.listdir(path))


def validate_writable_path(path: str, *, as_directory: bool, overwrite: bool) -> None:
    """Raise unless a file, or with `as_directory` a directory, can be written at `path`."""
    exists = is_existing_output(path)
    if exists and not overwrite:
        raise SurgeryError(
            f"{redact_address(path)} already exists.",
            f"Replace it with {format_option('overwrite')}, or choose another path.",
        )
    if is_remote(path):  # remote permissions are known only from an attempt to write
        return
    if exists and as_directory and not os.path.isdir(path):
        raise SurgeryError(f"{path} exists, and is not a directory.", "Choose another path.")
    if exists and not as_directory and not (os.path.isfile(path) or os.path.islink(path)):
        raise SurgeryError(f"{path} exists, and is not a regular file.", "Choose another path.")
    _validate_parent_writable(path)


def _validate_parent_writable(path: str) -> None:
    parent = path if os.path.isdir(path) else os.path.dirname(os.path.abspath(path))
    while not os.path.lexists(parent):
        parent = os.path.dirname(parent)
    if not os.path.isdir(parent) or not os.access(parent, os.W_OK | os.X_OK):
        raise SurgeryError(f"Cannot write {path}: {parent} is not a writable directory.", "Choose another path.")
