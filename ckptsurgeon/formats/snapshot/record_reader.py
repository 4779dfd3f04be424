"""Reading a compressed record, which stores one tensor, in a store or in memory.

A record is either self-contained, or a delta: the difference from a self-contained record, which is its base. It
consists of the planes of each chunk, optional padding, a table with a row for each chunk, and one byte for the word
size. A row has the CRC of the chunk's decoded bytes, and then the size of each of its planes.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.snapshot import codec
from ckptsurgeon.tensors.byte_sources import Array, ByteSource
from ckptsurgeon.tensors.checksums import CORRUPT_SNAPSHOT_HINT, validate_readable
from ckptsurgeon.tensors.lazy import as_byte_tensor

# These three are part of the store format.
CHUNK_BYTES = 1 << 19  # decoded bytes; a chunk and its temporaries fit into the CPU cache
TABLE_DTYPE = np.dtype("<u4")
MAX_COMPRESSION_RATIO = 100  # of a self-contained record, so that a small file cannot declare a huge tensor


class _ChunkTable(NamedTuple):
    crcs: Array
    plane_sizes: Array  # one row for each chunk
    offsets: Array  # the start of each chunk in the record, and then the end of the last one


class _ChunkCache(threading.local):
    """The chunk that a thread last read a part of. Parsing a header or gathering rows makes many small reads."""

    key: tuple[object, int] | None = None
    content: Array


_chunk_cache = _ChunkCache()
_shared_chunks: ContextVar[dict[tuple[Hashable, int], Array] | None] = ContextVar("shared_chunks", default=None)


@contextmanager
def share_base_chunks() -> Iterator[None]:
    """Decode each chunk of a self-contained record only once in the block, however many deltas it is the base of.

    The chunks are retained until the block ends, so it should read only a few from each tensor.
    """
    with _shared_chunks.set({}):
        yield


class CompressedSource(ByteSource):
    """The `size` decoded bytes of `record`. A read decodes only the chunks that it overlaps, and verifies their CRCs.

    Args:
        record: The bytes of the record.
        size: The number of decoded bytes.
        base: The base of a delta, or None.
        description: Names the tensor in error messages.
        record_id: Identifies `record`, if other sources may be opened from the same one.
    """

    read_unit = CHUNK_BYTES
    has_independent_chunks = True

    def __init__(
        self, record: ByteSource, size: int, base: CompressedSource | None, description: str, record_id: Hashable = None
    ) -> None:
        self.path = record.path
        self.size = size
        self.inputs = (record,) if base is None else (record, base)
        self.base = base
        self._record = record
        self._description = description
        self._cache_token = object()  # identifies this source in `_chunk_cache`, without retaining its memory
        self._record_id = record_id or self._cache_token
        if base is None and size > MAX_COMPRESSION_RATIO * record.size:
            raise self._build_corruption_error(
                f"{record.size:,} bytes cannot contain {size:,}, which is over {MAX_COMPRESSION_RATIO} times as many"
            )

    def read_into(self, out: Array, offset: int) -> None:
        while out.size:
            chunk_index, start = divmod(offset, CHUNK_BYTES)
            chunk_size = self._get_chunk_size(chunk_index)
            part = out[: chunk_size - start]
            if part.size == chunk_size:
                self._read_verified_chunk(chunk_index, part)
            else:
                part[:] = self._read_cached_chunk(chunk_index)[start : start + part.size]
            out = out[part.size :]
            offset += part.size

    def read_unverified_chunk(self, chunk_index: int, out: Array) -> None:
        """Fill `out` with one chunk. That suffices for a base, since the CRC of its delta's chunk covers it."""
        shared_chunks = _shared_chunks.get()
        key = (self._record_id, chunk_index)
        if shared_chunks is None or self.base is not None:
            self._decode_planes(chunk_index, out)
        elif key in shared_chunks:
            out[:] = shared_chunks[key]
        else:
            self._decode_planes(chunk_index, out)
            shared_chunks[key] = out.copy()

    @property
    def word_size(self) -> int:
        return int(self._table.plane_sizes.shape[1])

    def get_encoded_size(self, chunk_index: int) -> int:
        return int(self._table.plane_sizes[chunk_index].sum())

    def _get_chunk_size(self, chunk_index: int) -> int:
        return min(CHUNK_BYTES, self.size - chunk_index * CHUNK_BYTES)

    def _read_cached_chunk(self, chunk_index: int) -> Array:
        if _chunk_cache.key != (self._cache_token, chunk_index):
            content = np.empty(self._get_chunk_size(chunk_index), np.uint8)
            self._read_verified_chunk(chunk_index, content)
            _chunk_cache.key = None  # so that an interrupt cannot leave the old key with the new content
            _chunk_cache.content = content
            _chunk_cache.key = (self._cache_token, chunk_index)
        return _chunk_cache.content

    def _read_verified_chunk(self, chunk_index: int, out: Array) -> None:
        self.read_unverified_chunk(chunk_index, out)
        if zlib_ng.crc32(out.data) != self._table.crcs[chunk_index]:
            raise self._build_corruption_error(f"the CRC of its chunk {chunk_index} is wrong")

    def _decode_planes(self, chunk_index: int, out: Array) -> None:
        if self.base is not None:
            self.base.read_unverified_chunk(chunk_index, out)
        boundaries = list(accumulate(self._table.plane_sizes[chunk_index].tolist(), initial=0))
        encoded = self._record.read_array(int(self._table.offsets[chunk_index]), boundaries[-1])
        planes = [encoded[start:stop] for start, stop in pairwise(boundaries)]
        try:
            codec.decode_chunk(planes, out, is_delta=self.base is not None)
        except ValueError as error:
            raise self._build_corruption_error(f"in its chunk {chunk_index}, {error}") from error

    @cached_property
    def _table(self) -> _ChunkTable:
        """The record's table, validated so that each chunk is within the record and at most as large as decoded."""
        word_size = int.from_bytes(self._record.read(max(0, self._record.size - 1), 1))
        if word_size not in codec.WORD_SIZES or self.size % word_size:
            raise self._build_corruption_error(
                f"its word size is {word_size}, which is invalid for {self.size:,} bytes"
            )
        chunk_count = get_chunk_count(self.size)
        table_size = chunk_count * (1 + word_size) * TABLE_DTYPE.itemsize
        table_offset = self._record.size - 1 - table_size
        if table_offset < 0:
            raise self._build_corruption_error(f"it is too short for a table of {chunk_count:,} chunks")
        rows = self._record.read_array(table_offset, table_size).view(TABLE_DTYPE).reshape(chunk_count, 1 + word_size)
        plane_sizes = rows[:, 1:]
        offsets = np.cumulative_sum(plane_sizes.sum(axis=1, dtype=np.int64), include_initial=True)
        if offsets[-1] > table_offset or plane_sizes.max(initial=0) > CHUNK_BYTES // word_size:
            raise self._build_corruption_error("its table declares planes that are larger than the record or a chunk")
        return _ChunkTable(rows[:, 0], plane_sizes, offsets)

    def _build_corruption_error(self, cause: str) -> SurgeryError:
        """Return the error for `cause`. If the stored bytes have a wrong CRC, raise that more precise error instead."""
        validate_readable([as_byte_tensor(self)])
        return SurgeryError(
            f"{self.path} is corrupt: {self._description} cannot be decompressed: {cause}.", CORRUPT_SNAPSHOT_HINT
        )


def get_chunk_count(size: int) -> int:
    return (size + CHUNK_BYTES - 1) // CHUNK_BYTES
