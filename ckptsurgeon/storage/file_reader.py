"""Reading a local file, and detecting that it has changed."""

import os
import stat
import weakref
from typing import Any, NamedTuple

from ckptsurgeon.errors import SurgeryError, build_corruption_error, translate_os_errors
from ckptsurgeon.tensors.byte_sources import Array, ByteSource

MAX_SYSCALL_BYTES = 1 << 30  # per read or write; operating systems limit one call to about 2 GiB


class FileStamp(NamedTuple):
    """Identifies one version of a file. It changes when the file is modified or replaced."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> FileStamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def get_file_stamp(path: str) -> FileStamp | None:
    """Return the stamp of the file at `path`, or None if it is missing or a broken link."""
    try:
        return FileStamp.from_stat(os.stat(path))
    except FileNotFoundError, NotADirectoryError:
        return None


def build_truncation_error(source: ByteSource, read_stop: int) -> SurgeryError:
    """Return the error for a read of `source` that ends at the offset `read_stop`, after the end of the file."""
    cause = f"it is truncated at {source.size:,} bytes, expected at least {read_stop:,}"
    return build_corruption_error(source.path, cause)


_open_files: weakref.WeakSet[LocalFile] = weakref.WeakSet()


def _has_spare_descriptor() -> bool:
    """Whether one more file may remain open. `LocalFile` objects use at most half of the process's descriptors."""
    if not hasattr(os, "preadv"):  # Windows has no positional reads, and cannot replace an open file
        return False
    max_open_files = os.sysconf("SC_OPEN_MAX") // 2
    return max_open_files <= 0 or len(_open_files) < max_open_files


class LocalFile(ByteSource):
    """An open file, which remains readable after it is replaced. A read raises if the file was modified.

    If no descriptor is available, as with the files of a thousand ranks, each read reopens the file.
    """

    def __init__(self, path: str, label: str | None = None) -> None:
        self.path = label or path
        with translate_os_errors(f"read {self.path}"):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise SurgeryError(
                    f"{self.path} is not a regular file: its mode is {stat.filemode(status.st_mode)}.",
                    "Save a pipe's content to a file first.",
                )
            if _has_spare_descriptor():
                self.descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self.descriptor)
                _open_files.add(self)
                status = os.fstat(self.descriptor)
        self.size = status.st_size
        self.stamp = FileStamp.from_stat(status)
        self.absolute_path = os.path.abspath(path)

    def read_into(self, out: Array, offset: int) -> None:
        try:
            bytes_read = self._read_chunk(out, offset)
            while bytes_read < out.size:
                byte_count = self._read_chunk(out[bytes_read:], offset + bytes_read)
                if not byte_count:
                    break
                bytes_read += byte_count
        except OSError as error:
            raise SurgeryError(f"Cannot read {self.path}: {error.strerror}.") from error
        self.validate_readable()
        if bytes_read < out.size:
            raise build_truncation_error(self, offset + out.size)

    def _read_chunk(self, out: Array, offset: int) -> int:
        """Read into `out` with one system call, and return the number of bytes read."""
        if self.descriptor is not None:
            return os.preadv(self.descriptor, [out[:MAX_SYSCALL_BYTES].data], offset)
        with open(self.absolute_path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.readinto(out.data)

    def locate_in_local_file(self) -> tuple[LocalFile, int]:
        return self, 0

    def validate_readable(self) -> None:
        if self.descriptor is None:
            is_unchanged = get_file_stamp(self.absolute_path) == self.stamp
        else:  # the descriptor identifies the file, so the inode is not compared
            status = os.stat(self.descriptor)
            is_unchanged = status.st_size == self.stamp.size and status.st_mtime_ns == self.stamp.modified_ns
        if not is_unchanged:
            raise SurgeryError(
                f"{self.path} changed after it was opened.", "Wait until it is completely written, then open it again."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"the open checkpoint {self.path} cannot be pickled or deep-copied; pass its path instead")
