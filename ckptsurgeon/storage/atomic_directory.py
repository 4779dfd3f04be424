"""Updating several files of a directory as one transaction, without replacing the directory or its other files.

The new files are first written to `STAGING_DIRECTORY` inside the directory, and then a journal that lists them. Next,
the old files are deleted and the new files are moved in. That step is never rolled back: if the process is killed, the
next call completes it from the journal. A reader therefore never sees a mix of old and new files.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors, translate_parse_errors
from ckptsurgeon.storage import atomic_file, json_files
from ckptsurgeon.storage.file_reader import FileStamp, LocalFile, get_file_stamp
from ckptsurgeon.storage.local_directories import LOCK_FILE, STAGING_DIRECTORY, validate_files_replaceable
from ckptsurgeon.storage.locks import hold_lock
from ckptsurgeon.storage.writer import Output, ProgressCallback, plan_raw_file

# These names and keys are stored on disk: a later release must be able to complete an interrupted update.
_STAGED_FILES_DIRECTORY = f"{STAGING_DIRECTORY}/new"
_JOURNAL_FILE = f"{STAGING_DIRECTORY}/journal.json"
_OLD_FILES_KEY = "old"
_NEW_FILES_KEY = "new"

# In seconds. A job that holds the lock for longer is writing files, which would invalidate the caller's checks.
_WRITE_LOCK_TIMEOUT = 1.0
_RECOVERY_LOCK_TIMEOUT = 0.1  # seconds before the journal is checked again

type _FileState = list[int]  # [size, modification time]; the inode is omitted, since a restart may change it


class _Journal(NamedTuple):
    old_files: dict[str, _FileState | None]  # each affected file before the update; None if it did not exist
    new_files: dict[str, _FileState]  # each staged file


def write_directory(
    path: str,
    outputs: Mapping[str, Output],
    obsolete_names: Collection[str],
    expected_stamps: Mapping[str, FileStamp | None],
    progress: ProgressCallback,
) -> dict[str, FileStamp | None]:
    """Write `outputs` into the directory `path`, delete `obsolete_names`, and return the new files' stamps.

    The new files appear in the order of `outputs`. Nothing is replaced if a file differs from `expected_stamps`.
    """
    if not os.path.isdir(path):
        return _create_directory(os.path.realpath(path), outputs, progress)
    staging_directory = os.path.join(path, STAGING_DIRECTORY)
    with _lock_directory(path):
        _apply_journal(path)
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)  # it may remain from a killed job
            os.mkdir(staging_directory)
            stamps = _stage_files(os.path.join(path, _STAGED_FILES_DIRECTORY), outputs, progress, path, obsolete_names)
            for name, stamp in expected_stamps.items():
                atomic_file.validate_file_unchanged(os.path.join(path, name), stamp)
            _commit_update(path, stamps, [name for name in obsolete_names if name not in outputs])
        finally:
            if not has_pending_update(path):
                shutil.rmtree(staging_directory, ignore_errors=True)
    return stamps


def has_pending_update(directory: str) -> bool:
    """Whether an update of `directory` is in progress or was interrupted."""
    return os.path.exists(os.path.join(directory, _JOURNAL_FILE))


def finish_pending_update(directory: str, file_name: str | None = None) -> None:
    """Wait until another job has moved its new files into `directory`, or complete its update if it was killed.

    With `file_name`, an update that does not affect that file is ignored.
    """
    while journal := _read_journal(directory):
        if file_name is not None and file_name not in journal.old_files:
            return
        with (
            translate_os_errors(f"finish the interrupted edit of {directory}"),
            suppress(TimeoutError),
            hold_lock(os.path.join(directory, LOCK_FILE), _RECOVERY_LOCK_TIMEOUT),
        ):
            _apply_journal(directory)


@contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    """Hold the lock of `directory`. Raises if another job does not release it within `_WRITE_LOCK_TIMEOUT`."""
    lock_path = os.path.join(directory, LOCK_FILE)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(lock_path, _WRITE_LOCK_TIMEOUT))
        except TimeoutError:
            raise SurgeryError(
                f"Another job is writing {directory}, and holds the lock file {lock_path}.",
                "Wait until that job finishes, then try again.",
            ) from None
        yield


def _create_directory(
    path: str, outputs: Mapping[str, Output], progress: ProgressCallback
) -> dict[str, FileStamp | None]:
    """Write `outputs` into a new directory with a temporary name, then rename the directory to `path`."""
    temporary_path = atomic_file.create_temporary_path(path)
    try:
        stamps = _stage_files(temporary_path, outputs, progress, path, ())
        if os.path.lexists(path):
            raise atomic_file.build_write_conflict_error(path)
        os.rename(temporary_path, path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
    atomic_file.sync_directory(os.path.dirname(path))
    return stamps


def _stage_files(
    staging_directory: str,
    outputs: Mapping[str, Output],
    progress: ProgressCallback,
    destination_directory: str,
    obsolete_names: Collection[str],
) -> dict[str, FileStamp | None]:
    """Write `outputs` into `staging_directory`, sync them, and return their stamps.

    Each file gets the permissions of the file that it replaces in `destination_directory`. A file that replaces none
    gets the permissions of the first of `obsolete_names`, which is an old weights file.
    """
    old_weights_path = next((os.path.join(destination_directory, name) for name in obsolete_names), "")
    for name, output in outputs.items():
        staged_path = os.path.join(staging_directory, name)
        replaced_path = os.path.join(destination_directory, name)
        os.makedirs(os.path.dirname(staged_path), exist_ok=True)
        permissions_from = replaced_path if os.path.exists(replaced_path) else old_weights_path
        atomic_file.create_file(staged_path, output, progress, permissions_from)
    for subdirectory, _, _ in os.walk(staging_directory):
        atomic_file.sync_directory(subdirectory)
    return {name: get_file_stamp(os.path.join(staging_directory, name)) for name in outputs}


def _commit_update(directory: str, new_names: Collection[str], obsolete_names: Collection[str]) -> None:
    """Write the journal, then move the staged files into `directory`.

    After a failure, the update is aborted if no file has changed yet, and completed otherwise.
    """
    old_files = {name: _get_file_state(directory, name) for name in (*obsolete_names, *new_names)}
    new_files = {name: _get_file_state(directory, _get_staged_name(name)) for name in new_names}
    journal_path = os.path.join(directory, _JOURNAL_FILE)
    try:
        content = json_files.dump_json({_OLD_FILES_KEY: old_files, _NEW_FILES_KEY: new_files})
        atomic_file.write_file_atomically(journal_path, plan_raw_file(content))
        atomic_file.sync_directory(directory)
        _apply_journal(directory)
    except BaseException:
        if all(_get_file_state(directory, name) == state for name, state in old_files.items()):
            atomic_file.delete_file_if_exists(journal_path)
        else:  # Ctrl-C must not leave a partial update
            with translate_os_errors(
                f"finish the edit of {directory}, whose new files remain in {_STAGED_FILES_DIRECTORY} for the next call"
            ):
                _apply_journal(directory)
        raise


def _get_staged_name(name: str) -> str:
    return f"{_STAGED_FILES_DIRECTORY}/{name}"


def _get_file_state(directory: str, name: str) -> _FileState | None:
    stamp = get_file_stamp(os.path.join(directory, name))
    return None if stamp is None else [stamp.size, stamp.modified_ns]


def _read_journal(directory: str) -> _Journal | None:
    """Return the journal of the pending update of `directory`, or None if there is no such update."""
    if not has_pending_update(directory):
        return None
    try:
        content = json_files.read_json_object(LocalFile(os.path.join(directory, _JOURNAL_FILE)))
    except SurgeryError:
        if has_pending_update(directory):  # otherwise the read failed because the update has just finished
            raise
        return None
    with translate_parse_errors(directory, _JOURNAL_FILE):
        new_files = {name: [size, modified_ns] for name, (size, modified_ns) in content[_NEW_FILES_KEY].items()}
        return _Journal(dict(content[_OLD_FILES_KEY].items()), new_files)


def _apply_journal(directory: str) -> None:
    """Complete the pending update of `directory`, if any. The caller holds the lock. Every step is idempotent."""
    journal = _read_journal(directory)
    if journal is None:
        return
    _validate_journal_paths(directory, journal)
    staged_names = _find_staged_files(directory, journal)
    moved_names = journal.new_files.keys() - staged_names
    _validate_file_states(directory, journal, moved_names)
    # The first new file replaces its old version in one rename, so that a single weights file is never missing.
    retained_names = {*moved_names, *staged_names[:1]}
    for name in reversed(journal.old_files):
        if name not in retained_names:
            atomic_file.delete_file_if_exists(os.path.join(directory, name))
    for name in staged_names:
        destination_path = os.path.join(directory, name)
        os.makedirs(os.path.dirname(destination_path), exist_ok=True)
        os.replace(os.path.join(directory, _STAGED_FILES_DIRECTORY, name), destination_path)
    for subdirectory in {"", *map(os.path.dirname, journal.old_files)}:
        atomic_file.sync_directory(os.path.join(directory, subdirectory))
    os.unlink(os.path.join(directory, _JOURNAL_FILE))
    shutil.rmtree(os.path.join(directory, STAGING_DIRECTORY), ignore_errors=True)


def _validate_journal_paths(directory: str, journal: _Journal) -> None:
    """Raise unless every path in `journal` is inside `directory`. A downloaded journal may name any path."""
    names = list(journal.old_files)
    for name in journal.new_files:
        names += [name, _get_staged_name(name)]
    validate_files_replaceable(directory, names)


def _find_staged_files(directory: str, journal: _Journal) -> list[str]:
    """Return the new files of `journal` that have not been moved into `directory` yet.

    Only sizes are compared, since copying the directory may have changed the modification times.
    """
    staged_names = []
    for name, (expected_size, _) in journal.new_files.items():
        stamp = get_file_stamp(os.path.join(directory, _get_staged_name(name)))
        if stamp is not None and stamp.size == expected_size:
            staged_names.append(name)
    return staged_names


def _validate_file_states(directory: str, journal: _Journal, moved_names: Collection[str]) -> None:
    """Raise if a file of `journal` is in a state that the update cannot have produced.

    Completing the update would overwrite or delete that file.
    """
    for name in {**journal.old_files, **journal.new_files}:
        expected_states = [journal.new_files.get(name)]
        if name not in moved_names:
            expected_states += [None, journal.old_files.get(name)]
        if _get_file_state(directory, name) not in expected_states:
            raise _build_recovery_error(directory, journal, name)


def _build_recovery_error(directory: str, journal: _Journal, changed_name: str) -> SurgeryError:
    obsolete_names = [name for name in journal.old_files if name not in journal.new_files]
    names_to_delete = [escape_control_characters(name) for name in obsolete_names if _get_file_state(directory, name)]
    return SurgeryError(
        f"An edit of {directory} was interrupted, and {escape_control_characters(changed_name)} has changed since, "
        "or was copied.",
        f"To finish the edit, move the files of {os.path.join(directory, _STAGED_FILES_DIRECTORY)} into {directory}, "
        f"and then delete {', '.join([*names_to_delete, STAGING_DIRECTORY])} there.",
        "Only if a complete checkpoint has been saved there since, discard the edit instead: "
        f"delete {os.path.join(directory, STAGING_DIRECTORY)}.",
    )
