"""Random-access sources of bytes: files, memory, and ranges of either."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptsurgeon.errors import build_corruption_error

Array = NDArray[Any]

_READ_AHEAD_BYTES = 1 << 19  # per thread; the total for all threads is within the capacity of the remote page cache


class RemoteSpan(NamedTuple):
    """A range of bytes in a remote file. It is used only to plan requests, so an inexact span affects only speed."""

    file: ByteSource
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def prefetch(self) -> None:
        self.file.prefetch(self.start, self.stop)


class ByteSource(ABC):
    """Bytes that any thread may read at any offset."""

    path: str
    size: int
    read_unit = 1  # reads are cheapest in multiples of this many bytes
    has_independent_chunks = False  # whether each `read_unit` bytes can be decompressed without the earlier bytes
    inputs: Sequence[ByteSource] = ()
    descriptor: int | None = None  # the file descriptor, if this is an open local file
    depth = 0  # `depth`, `inputs` and `get_remote_span` are the graph node interface, shared with `LazyTensor`

    @property
    def span(self) -> RemoteSpan | None:
        return self.get_range_span(0, self.size)

    def get_remote_span(self) -> RemoteSpan | None:
        return self.get_range_span(0, self.size)

    @abstractmethod
    def read_into(self, out: Array, offset: int) -> None:
        """Fill the byte array `out`, starting at `offset`."""

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes starting at `offset`. Intended for headers; tensors use `read_into`."""
        return self.read_array(offset, size).tobytes()

    def read_array(self, offset: int, size: int) -> Array:
        """Return up to `size` bytes starting at `offset`, as an array that the caller must not modify."""
        out = np.empty(max(0, min(size, self.size - offset)), np.uint8)
        if out.size:
            self.read_into(out, offset)
        return out

    def locate_in_local_file(self) -> tuple[ByteSource, int] | None:
        """Return the local file that contains exactly these bytes and their offset in it, or None."""
        return None

    def get_range_span(self, offset: int, size: int) -> RemoteSpan | None:
        """Return the span to fetch in order to read `size` bytes starting at `offset`, or None if they are local."""
        return None

    def prefetch(self, start: int, stop: int) -> None:  # noqa: B027
        """Fetch bytes `start:stop` of a remote file in one request, to serve subsequent small reads."""

    def validate_readable(self) -> None:  # noqa: B027
        """Raise any predictable error that reading this source would raise."""


class MemoryBytes(ByteSource):
    def __init__(self, content: bytes | Array, path: str) -> None:
        self._content = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
        self.path = path
        self.size = self._content.size

    def read_into(self, out: Array, offset: int) -> None:
        out[:] = self._content[offset : offset + out.size]

    def read_array(self, offset: int, size: int) -> Array:
        return self._content[offset : offset + size]


class ByteRange(ByteSource):
    """The `size` bytes of `parent` starting at offset `start`."""

    def __init__(self, parent: ByteSource, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > parent.size:
            raise build_corruption_error(
                parent.path,
                f"it is truncated: expected {size} bytes at offset {start}, but its size is {parent.size} bytes",
            )
        self.parent = parent
        self.start = start
        self.size = size
        self.path = parent.path
        self.read_unit = parent.read_unit

    def read_into(self, out: Array, offset: int) -> None:
        self.parent.read_into(out, self.start + offset)

    def read(self, offset: int, size: int) -> bytes:
        return self.parent.read(self.start + offset, min(size, self.size - offset))

    def locate_in_local_file(self) -> tuple[ByteSource, int] | None:
        location = self.parent.locate_in_local_file()
        if location is None:
            return None
        file, offset = location
        return file, offset + self.start

    def get_range_span(self, offset: int, size: int) -> RemoteSpan | None:
        return self.parent.get_range_span(self.start + offset, size)

    def validate_readable(self) -> None:
        self.parent.validate_readable()


def read_with_readahead(source: ByteSource, offset: int, size: int, stop: int) -> bytes:
    """Read `size` bytes at `offset` of `source`, prefetching remote bytes up to `stop` for a decompressor's reads."""
    end = min(offset + size, stop)
    aligned_end = end + -end % _READ_AHEAD_BYTES  # rounded up to a multiple
    read_ahead_end = min(aligned_end, stop)
    span = source.get_range_span(offset, read_ahead_end - offset)
    if span:
        span.prefetch()
    return source.read(offset, end - offset)


class SourceReader:
    """A file-like view of a `ByteSource`, as `zipfile` and `pickletools` need."""

    def __init__(self, source: ByteSource, offset: int = 0) -> None:
        self.source = source
        self.offset = offset

    def read(self, size: int = -1) -> bytes:
        content = self.source.read(self.offset, self.source.size if size < 0 else size)
        self.offset += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        new_offset = offset + (0, self.offset, self.source.size)[whence]
        if new_offset < 0:
            raise OSError(f"cannot seek to the negative offset {new_offset}")
        self.offset = new_offset
        return new_offset

    def tell(self) -> int:
        return self.offset
