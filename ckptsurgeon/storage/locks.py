"""An inter-process file lock.

The kernel releases an `flock` when its holder dies. On a file system without `flock`, such as some Lustre mounts,
filelock falls back to a soft lock: a marker file, which remains if its holder dies on another host.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

lazy from filelock import BaseFileLock, FileLock  # the import costs 20 ms, and only replacing files needs it

from ckptsurgeon.errors import SurgeryError

_MAX_MARKER_AGE = 5 * 60  # seconds after which the holder of a soft lock may be dead
_POLL_INTERVAL = 0.01  # seconds
_MARKER_CHECK_INTERVAL = 1.0  # seconds


@contextmanager
def hold_lock(path: str, timeout: float | None = None, *, keep_file: bool = False) -> Iterator[None]:
    """Hold the lock file `path`, and delete it afterwards unless `keep_file` is set.

    Raises:
        TimeoutError: Another process still holds the lock after `timeout` seconds.
        SurgeryError: The lock is soft, and its marker is older than `_MAX_MARKER_AGE`.
    """
    try:
        with _hold_file_lock(path, timeout, keep_file=keep_file):
            yield
    except KeyboardInterrupt:
        # The interrupt may have come after the file was created but before it was locked, or just before its deletion.
        with suppress(OSError, SurgeryError), _hold_file_lock(path, 0, keep_file=keep_file):
            pass
        raise


@contextmanager
def _hold_file_lock(path: str, timeout: float | None, *, keep_file: bool) -> Iterator[None]:
    # Anyone who may write to the directory must be able to lock it, even if another user's dead job left the file.
    lock = FileLock(path, mode=0o666, poll_interval=_POLL_INTERVAL)
    try:
        _acquire_lock(lock, timeout)
        yield
    finally:
        try:
            # A soft lock deletes its own marker on release.
            if lock.is_locked and not keep_file and not _is_soft_lock(lock):
                with suppress(OSError):  # deleting is safe: filelock makes any waiter retry on a new file
                    os.unlink(path)
        finally:
            lock.release()


def _acquire_lock(lock: BaseFileLock, timeout: float | None) -> None:
    while not lock.is_locked:
        try:
            lock.acquire(_MARKER_CHECK_INTERVAL if timeout is None else timeout)
        except TimeoutError:
            if _is_soft_lock(lock):
                _validate_lock_file_age(lock.lock_file)
            if timeout is not None:
                raise


def _is_soft_lock(lock: BaseFileLock) -> bool:
    return hasattr(lock, "pid")  # only a marker file records its holder


def _validate_lock_file_age(path: str) -> None:
    try:
        age = time.time() - os.path.getmtime(path)
    except FileNotFoundError:  # released just now
        return
    if age > _MAX_MARKER_AGE:
        raise SurgeryError(
            f"Timed out on the lock file {path}, which is {age // 60:,.0f} minutes old. "
            "This file system has no flock, so the lock file of a killed job is not deleted.",
            f"If no job is writing there, delete {path}. Otherwise try again when that job has finished.",
        )
