"""Listing a local directory, without its mounted volumes, and validating that its files can be replaced."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.location import DirectoryFiles
from ckptsurgeon.storage.paths import resolve_parent_directory
from ckptsurgeon.tensors.byte_sources import ByteSource

# Other processes, of any release, must use the same two names.
STAGING_DIRECTORY = ".ckptsurgeon.tmp"
LOCK_FILE = ".ckptsurgeon.lock"
IGNORED_NAMES = frozenset({STAGING_DIRECTORY, LOCK_FILE, "lost+found"})  # not counted as a directory's content

_MOUNT_TABLE = "/proc/self/mountinfo"
_MOUNT_POINT_COLUMN = 4
_MAX_LINKED_ENTRIES = 100  # a linked directory with more entries is not considered part of the checkpoint


class DirectoryScan(NamedTuple):
    files: DirectoryFiles
    volumes: list[str]  # subdirectories that are mount points or links to large trees; `files` omits their content


def scan_directory(path: str) -> DirectoryScan:
    """List the files under `path` recursively, without opening them.

    Other jobs may be changing the directory, so a subdirectory that disappears is skipped. An unreadable subdirectory
    is listed as "name/", and raises only when that entry is opened.
    """
    files: dict[str, Callable[[], ByteSource]] = {}
    volumes = []
    is_mount_point = _create_mount_point_predicate()
    working_directory = "" if os.path.isabs(path) else os.getcwd()  # the files may be opened after a chdir

    def get_relative_name(entry_path: str) -> str:
        return os.path.relpath(entry_path, path).replace(os.sep, "/")

    def handle_walk_error(error: OSError) -> None:
        if error.filename == path:
            _raise_read_error(error)
        elif not isinstance(error, FileNotFoundError):
            files[get_relative_name(error.filename) + "/"] = partial(_raise_read_error, error)

    for directory, subdirectory_names, file_names in os.walk(path, onerror=handle_walk_error, followlinks=True):
        skipped_names = {".git", ".cache", *IGNORED_NAMES}
        for name in subdirectory_names:
            subdirectory = os.path.join(directory, name)
            if is_mount_point(subdirectory) or _is_link_to_volume(subdirectory):
                volumes.append(get_relative_name(subdirectory))
                skipped_names.add(name)
        subdirectory_names[:] = sorted(set(subdirectory_names) - skipped_names)
        for name in sorted(set(file_names) - IGNORED_NAMES):
            file_path = os.path.join(directory, name)
            absolute_path = os.path.join(working_directory, file_path)
            files[get_relative_name(file_path)] = partial(LocalFile, absolute_path, file_path)
    return DirectoryScan(files, sorted(volumes))


def _is_link_to_volume(path: str) -> bool:
    """Whether `path` links to a mount point, a large tree such as a dataset, or a tree with further links or mounts."""
    if not os.path.islink(path):
        return False
    is_mount_point = _create_mount_point_predicate()
    target = os.path.realpath(path)
    entry_count = 0
    for directory, subdirectory_names, file_names in os.walk(target):
        entry_count += len(subdirectory_names) + len(file_names)
        if entry_count > _MAX_LINKED_ENTRIES:
            return True
        for name in subdirectory_names:
            subdirectory = os.path.join(directory, name)
            if os.path.islink(subdirectory) or is_mount_point(subdirectory):
                return True
    return is_mount_point(target)


def _raise_read_error(error: OSError) -> ByteSource:
    with translate_os_errors(f"read {error.filename}"):
        raise error


def _create_mount_point_predicate() -> Callable[[str], bool]:
    """Return a function that tests whether a path is a mount point.

    It uses Linux's mount table if possible, since `os.path.ismount` misses a bind mount from the same disk.
    """
    try:
        with open(_MOUNT_TABLE, "rb") as mount_table:
            escaped_paths = [line.split(b" ")[_MOUNT_POINT_COLUMN] for line in mount_table]
    except OSError:
        return os.path.ismount
    mount_points = {_decode_octal_escapes(escaped_path) for escaped_path in escaped_paths}
    return lambda path: resolve_parent_directory(path) in mount_points


def _decode_octal_escapes(escaped_path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), escaped_path))


def validate_files_replaceable(directory: str, names: list[str]) -> None:
    """Raise unless each of `names` can be created or replaced as a file that is physically inside `directory`."""
    is_mount_point = _create_mount_point_predicate()
    for name in names:
        components = name.split("/")
        parent = directory
        for depth, component in enumerate(components, 1):
            path = os.path.join(parent, component)
            problem = _find_path_problem(parent, component, is_mount_point, is_file=depth == len(components))
            if problem is not None:
                raise SurgeryError(
                    f"Cannot write {escape_control_characters(os.path.join(directory, name))}: "
                    f"{escape_control_characters(path)} {problem}.",
                    "Write to another path.",
                )
            parent = path


def _find_path_problem(
    parent: str, component: str, is_mount_point: Callable[[str], bool], *, is_file: bool
) -> str | None:
    """Return why `component` cannot be written in `parent` as a file (or else as a directory), or None if it can."""
    path = os.path.join(parent, component)
    is_reserved = component.lower() in ("", os.curdir, os.pardir, ".git")
    if is_reserved:
        return f"is outside its directory's writable files: {component!r} is a reserved name"
    if os.path.basename(path) != component or os.path.splitdrive(component)[0]:
        return "is outside its directory"
    if is_mount_point(path):
        return "is a mount point"
    if os.path.islink(path) and not is_file:
        return "is a link to another directory"
    if os.path.exists(path) and os.path.isdir(path) == is_file:
        return "is a directory" if is_file else "is not a directory"
    if os.path.isdir(parent) and not os.access(parent, os.W_OK | os.X_OK):
        return "is in a directory that is not writable"
    return None


def list_directory(path: str) -> dict[str, FileOpener]:
    """List the directory `path` without recursion. A subdirectory is listed as "name/". Empty if `path` is missing."""
    if not os.path.isdir(path):
        return {}
    files: dict[str, FileOpener] = {}
    for name in sorted(os.listdir(path)):
        entry_path = os.path.join(path, name)
        key = f"{name}/" if os.path.isdir(entry_path) else name
        files[key] = partial(LocalFile, entry_path)
    return files
