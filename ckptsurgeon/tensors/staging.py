"""Staged copies, in memory or in a temporary file, of tensors that would otherwise be read or computed repeatedly.

The source is read once and in order, one band (a flat range that is a block) at a time. Each band is stored with its
dimensions in the requested order, so that a chunk of a transposed tensor takes one read per band, not one per row.
"""

import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
lazy import tempfile

import numpy as np

from ckptsurgeon.errors import SurgeryError, issue_warning
from ckptsurgeon.tensors.blocks import BlockTensor
from ckptsurgeon.tensors.byte_sources import Array, ByteSource
from ckptsurgeon.tensors.geometry import (
    BlockRegion,
    add_indices,
    compute_contiguous_strides,
    iter_chunk_blocks,
    permute_indices,
    to_flat_index,
    view_block,
)
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, ArrayTensor, LazyTensor, Shape, StoredTensor, is_mostly_serial
from ckptsurgeon.tensors.read_cache import CachedTensor
from ckptsurgeon.tensors.threads import map_in_threads

MAX_SOURCE_PASSES = 4  # a tensor that would read its source more often than this uses a staged copy
_MEMORY_BUDGET_BYTES = 32 << 20  # for all in-memory copies together, and also the maximum size of a band
_MIN_BAND_BYTES = 8 << 20
_BANDS_PER_FILE = 32  # a target, subject to the minimum and maximum band size

_BUDGET_LOCK = threading.Lock()
_memory_buffers: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def stage_tensor(source: LazyTensor, order: Sequence[int] | None = None) -> CachedTensor:
    """Return `source` with its dimensions in `order`. The first read copies all of it."""
    order = range(len(source.shape)) if order is None else order
    shape = permute_indices(source.shape, order)
    return CachedTensor(source.dtype, shape, [source], partial(_create_staged_copy, source, order))


def _create_staged_copy(source: LazyTensor, order: Sequence[int]) -> LazyTensor:
    buffer = _allocate_budgeted_buffer(source.nbytes)
    if buffer is None:
        try:
            return _copy_to_file(source, order)
        except OSError as error:
            issue_warning(
                f"A tensor of shape {source.shape} is staged in memory, since a temporary file failed: "
                f"{error.strerror}. "
                f"To avoid that, set TMPDIR to a directory with {source.nbytes / 1e9:.2g} GB of free space."
            )
        buffer = _allocate_mmap(source.nbytes)
    return _read_permuted_block(source, (0,) * len(source.shape), source.shape, order, buffer)


def _allocate_budgeted_buffer(nbytes: int) -> mmap.mmap | None:
    with _BUDGET_LOCK:
        if nbytes + sum(map(len, _memory_buffers)) > _MEMORY_BUDGET_BYTES:
            return None
        buffer = _allocate_mmap(nbytes)
        _memory_buffers.add(buffer)
        return buffer


def _copy_to_file(source: LazyTensor, order: Sequence[int]) -> LazyTensor:
    band_bytes = min(_MEMORY_BUDGET_BYTES, max(_MIN_BAND_BYTES, source.nbytes // _BANDS_PER_FILE))
    file = TemporaryFile()
    buffer = _allocate_mmap(band_bytes)
    blocks = []
    for offsets, shape in iter_chunk_blocks(source.shape, band_bytes // source.dtype.itemsize):
        band = _read_permuted_block(source, offsets, shape, order, buffer)
        blocks.append((permute_indices(offsets, order), file.append(band)))
    return BlockTensor(source.dtype, permute_indices(source.shape, order), blocks)


def _allocate_mmap(nbytes: int) -> mmap.mmap:
    """Allocate `nbytes` that are returned to the system when freed. The heap would retain them for each thread."""
    buffer = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def _read_permuted_block(
    source: LazyTensor, offsets: Shape, shape: Shape, order: Sequence[int], buffer: mmap.mmap
) -> LazyTensor:
    """Read a block of `source` into `buffer`, and return it with its dimensions in `order`."""
    band = np.frombuffer(buffer, source.dtype.copy_dtype, math.prod(shape)).reshape(shape)

    def read_chunks(job: Sequence[BlockRegion]) -> None:
        for chunk_offsets, chunk_shape in job:
            source.read_block_into(add_indices(offsets, chunk_offsets), view_block(band, chunk_offsets, chunk_shape))

    chunks = list(iter_chunk_blocks(shape, max(CHUNK_ELEMENTS, source.read_unit)))
    jobs = [chunks] if is_mostly_serial(source) else [[chunk] for chunk in chunks]
    map_in_threads(read_chunks, jobs, remote=source.is_remote)
    return ArrayTensor(source.dtype, band.transpose(order))


class TemporaryFile(ByteSource):
    """An anonymous file, which is deleted when this object is collected or the process exits."""

    def __init__(self) -> None:
        # /tmp is often a tmpfs, which would use memory.
        directory = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
        self._file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.path = "a temporary file"
        self.size = 0
        self._seek_lock = threading.Lock()

    def append(self, data: LazyTensor) -> LazyTensor:
        """Write `data` at the end of the file, and return a tensor that reads it from there."""
        file_offset = self.size
        strides = compute_contiguous_strides(data.shape)

        def write_chunk(chunk: BlockRegion) -> None:
            offsets, shape = chunk
            content = data.read_block(offsets, shape).reshape(-1).view(np.uint8).data
            with self._seek_lock:
                self._file.seek(file_offset + to_flat_index(offsets, strides) * data.dtype.itemsize)
                while content:
                    content = content[self._file.write(content) :]

        map_in_threads(write_chunk, list(iter_chunk_blocks(data.shape, CHUNK_ELEMENTS)))
        self.size += data.nbytes
        return StoredTensor(data.dtype, data.shape, self, file_offset)

    def read_into(self, out: Array, offset: int) -> None:
        with self._seek_lock:
            self._file.seek(offset)
            while out.size:
                bytes_read = self._file.readinto(out.data)
                if not bytes_read:
                    raise SurgeryError(
                        "A temporary copy of a tensor is truncated: "
                        f"{out.size} bytes are missing from the read at offset {offset}."
                    )
                out = out[bytes_read:]
