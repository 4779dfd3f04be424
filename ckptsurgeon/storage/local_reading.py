"""Reading a local path that other jobs may be writing concurrently."""

import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.storage.atomic_directory import finish_pending_update, has_pending_update
from ckptsurgeon.storage.file_reader import FileStamp, LocalFile, get_file_stamp
from ckptsurgeon.storage.local_directories import scan_directory
from ckptsurgeon.storage.location import Location, LocationReader
from ckptsurgeon.storage.paths import resolve_parent_directory

_MAX_READ_ATTEMPTS = 5


def read_local_path(path: str, read: LocationReader) -> Index:
    """Pass the file or directory `path` to `read`. The result has file stamps, so that a save detects later changes."""
    if os.path.isdir(path):
        return replace(_read_stable_directory(path, read), path=os.path.abspath(path))
    directory, name = os.path.split(path)
    finish_pending_update(directory or os.curdir, file_name=name)
    if not os.path.exists(path):
        raise _build_not_found_error(path)
    file = LocalFile(path)
    index = read(Location(path, file))
    if index.path is not None:  # `read` opened the entire directory, as it does for a shard index file
        return index
    stamps: dict[str, FileStamp | None] = {
        resolve_parent_directory(path): file.stamp,
        os.path.realpath(path): file.stamp,
    }
    return replace(index, path=os.path.abspath(path), input_stamps=[stamps])


def _read_stable_directory(path: str, read: LocationReader) -> Index:
    """Read the directory `path`, and retry if its files change during the read.

    The files are opened one by one, so a concurrent save could otherwise produce a mix of old and new files.
    """
    last_error: SurgeryError | None = None
    for _ in range(_MAX_READ_ATTEMPTS):
        finish_pending_update(path)
        stamps_before = _get_top_level_stamps(path)
        directory_scan = scan_directory(path)
        try:
            index = read(Location(path, files=directory_scan.files))
        except SurgeryError as error:
            if not has_pending_update(path) and _get_top_level_stamps(path) == stamps_before:
                raise
            last_error = error
            continue
        if index.directory is None:
            return index
        is_updating = has_pending_update(path)
        stamps_after = {name: get_file_stamp(os.path.join(path, name)) for name in index.directory.rewritable_files}
        if not is_updating and not _has_changed_inputs(index.directory, stamps_before, stamps_after):
            stamps = {resolve_parent_directory(os.path.join(path, name)): stamp for name, stamp in stamps_after.items()}
            return replace(
                index,
                input_stamps=[stamps],
                directory=replace(index.directory, external_directories=directory_scan.volumes),
            )
        last_error = None
    raise last_error or SurgeryError(
        f"{path} changed during each of {_MAX_READ_ATTEMPTS} attempts to open it.",
        "Wait until it is completely written.",
    )


def _has_changed_inputs(
    directory_info: DirectoryInfo, stamps_before: Mapping[str, FileStamp], stamps_after: Mapping[str, FileStamp | None]
) -> bool:
    """Whether a top-level weights, config or optimizer file differs between `stamps_before` and `stamps_after`."""
    input_names = list(directory_info.optimizer_files)
    for part in directory_info.components:
        input_names += [*part.weight_paths, part.config_file]
    comparable_names = [name for name in input_names if name in stamps_after and "/" not in name]
    return any(stamps_after[name] != stamps_before.get(name) for name in comparable_names)


def _get_top_level_stamps(directory: str) -> dict[str, FileStamp]:
    stamps = {}
    with translate_os_errors(f"read {directory}"), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):
                stamps[entry.name] = FileStamp.from_stat(os.stat(entry.path))
    return stamps


def _build_not_found_error(path: str) -> SurgeryError:
    if os.path.islink(path):
        return SurgeryError(
            f"{path} is a link to {os.readlink(path)}, which does not exist.",
            "Copy the targets of links instead of the links, as `cp -L` does.",
        )
    return SurgeryError(f"{path} does not exist.", _suggest_path(path) or "Check the path.")


def _suggest_path(path: str) -> str | None:
    """Return a hint that names a similar existing path, or the hub address that `path` resembles."""
    directory, name = os.path.split(path.rstrip("/"))
    parent = directory or os.curdir
    if os.path.isdir(parent) and os.access(parent, os.R_OK):
        matches = difflib.get_close_matches(name, os.listdir(parent), 1)
        return f"Did you mean {escape_control_characters(os.path.join(directory, matches[0]))}?" if matches else None
    if path.count("/") == 1 and "." not in directory:
        return f"For a model on the hub, use hf://{path}."
    return None
