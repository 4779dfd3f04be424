"""Writing one file atomically: it is written under a temporary name in the same directory, synced, and renamed."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.file_reader import FileStamp, get_file_stamp
from ckptsurgeon.storage.locks import hold_lock
from ckptsurgeon.storage.writer import UNSUPPORTED_ERRNOS, Output, ProgressCallback, write_output

_LOCK_SUFFIX = "ckptsurgeon.lock"  # other processes, of any release, must derive the same lock file name
_ACL_ATTRIBUTE = "system.posix_acl_access"
_MAX_NAME_PREFIX_LENGTH = 50  # characters of a file's name in its temporary and lock names; the limit is 255 bytes
_TEMPORARY_RANDOM_BYTES = 4


def write_file_atomically(path: str, output: Output, temporary_path: str | None = None) -> None:
    """Write `output` to `path` atomically, replacing any existing file."""
    temporary_path = temporary_path or create_temporary_path(path)
    with _stage_file(temporary_path, path, output, lambda _: None):
        os.replace(temporary_path, path)


def replace_file(
    path: str, output: Output, expected_stamp: FileStamp | None, progress: ProgressCallback
) -> FileStamp | None:
    """Write `output` to `path` atomically, and return the new file's stamp.

    Raises if `path` exists with a stamp other than `expected_stamp`. A symbolic link at `path` is replaced, not
    followed, since several links share one target in the hub's cache.
    """
    temporary_path = create_temporary_path(path)
    with _stage_file(temporary_path, path, output, progress):
        stamp = get_file_stamp(temporary_path)
        if expected_stamp is None:
            with suppress(OSError):  # unlike a rename, a hard link fails if another process has created `path`
                os.link(temporary_path, path)
                return stamp
        with hold_lock(_get_lock_path(path)):
            validate_file_unchanged(path, expected_stamp)
            os.replace(temporary_path, path)
    return stamp


def validate_file_unchanged(path: str, expected_stamp: FileStamp | None) -> None:
    """Raise if `path` exists with a stamp other than `expected_stamp`. A missing file is accepted."""
    if get_file_stamp(path) not in (expected_stamp, None):
        raise build_write_conflict_error(path)


def build_write_conflict_error(path: str) -> SurgeryError:
    return SurgeryError(
        f"{path} has changed since it was opened or checked, and replacing it would lose that change.",
        "Repeat the edit on the current file, or write to another path.",
    )


def _get_lock_path(path: str) -> str:
    directory, name = os.path.split(os.path.abspath(path))
    return os.path.join(directory, f".{name[:_MAX_NAME_PREFIX_LENGTH]}.{_LOCK_SUFFIX}")


def create_temporary_name(file_name: str) -> str:
    """Return a random hidden name for a temporary version of `file_name`."""
    return f".{file_name[:_MAX_NAME_PREFIX_LENGTH]}.{os.urandom(_TEMPORARY_RANDOM_BYTES).hex()}.tmp"


def create_temporary_path(path: str) -> str:
    """Return a random temporary path in the parent directory of `path`, and create that directory if it is missing."""
    directory, name = os.path.split(os.path.abspath(path))
    os.makedirs(directory, exist_ok=True)
    return os.path.join(directory, create_temporary_name(name))


@contextmanager
def _stage_file(temporary_path: str, path: str, output: Output, progress: ProgressCallback) -> Iterator[None]:
    """Write `temporary_path` for the caller to move to `path`. On exit, delete it and sync its directory."""
    try:
        create_file(temporary_path, output, progress, permissions_from=path)
        yield
        delete_file_if_exists(temporary_path)
    except BaseException:  # unlike `finally`, this also covers an interrupt during the deletion above
        delete_file_if_exists(temporary_path)
        raise
    sync_directory(os.path.dirname(temporary_path))


def delete_file_if_exists(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def create_file(
    path: str, output: Output, progress: ProgressCallback = lambda _: None, permissions_from: str = ""
) -> dict[int, int]:
    """Create `path`, write `output` to it, and sync it. Returns the result of `write_output`.

    If `permissions_from` is the path of an existing file, the new file gets its permissions.
    """
    copies_permissions = os.path.isfile(permissions_from)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, 0o600 if copies_permissions else 0o666)
    try:
        crcs = write_output(descriptor, output, progress)
        if copies_permissions:
            _copy_permissions(permissions_from, path)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise
    finally:
        os.close(descriptor)
    return crcs


def _copy_permissions(source_path: str, destination_path: str) -> None:
    """Copy the owner, group, ACL and mode of `source_path` to `destination_path`, where that is permitted."""
    with suppress(OSError):
        status = os.stat(source_path)
        if hasattr(os, "chown"):
            # Two calls, since a user who may not change the owner can often change the group.
            with suppress(OSError):
                os.chown(destination_path, -1, status.st_gid)
            with suppress(OSError):
                os.chown(destination_path, status.st_uid, -1)
        if hasattr(os, "getxattr"):
            with suppress(OSError):
                os.setxattr(destination_path, _ACL_ATTRIBUTE, os.getxattr(source_path, _ACL_ATTRIBUTE))
        os.chmod(destination_path, stat.S_IMODE(status.st_mode))


def sync_directory(path: str) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
