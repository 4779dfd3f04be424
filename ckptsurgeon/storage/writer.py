"""Writing a file whose layout is known in advance, with positional writes from several threads.

If the file system supports reflinks, unchanged data share disk blocks with their source instead of being copied.
"""

import errno
import os
import struct
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckptsurgeon.storage.file_reader import MAX_SYSCALL_BYTES
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.checksums import (
    ChecksummedSource,
    ChunkCrc,
    combine_crcs,
    compute_chunk_crc,
    finish_crc_verification,
)
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor, as_byte_tensor
from ckptsurgeon.tensors.threads import map_chunks

DISK_BLOCK_SIZE = 4096
UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # the file system lacks the call
_FICLONERANGE = 0x4020940D  # the Linux ioctl that reflinks a byte range
_MIN_LARGE_RANGE_BYTES = 1 << 16  # below this, a reflink, preallocation or write-back hint costs more than it saves

ProgressCallback = Callable[[int], None]
"""Called from any thread with the number of bytes written since the previous call."""

OutputSegment = tuple[int, LazyTensor]
"""An offset in the output file, and the data to write at that offset."""


@dataclass(frozen=True)
class Output:
    """The layout of one file to write.

    Attributes:
        size: The end offset of the last data segment.
        segments: The data segments.
        build_framing: Receives the CRCs by segment index, and returns the headers and trailers with their offsets.
            Each is written as it is yielded, so this can also stream content whose size is not known in advance.
        crc_indices: The indices of the segments whose CRCs `build_framing` needs.
    """

    size: int
    segments: Sequence[OutputSegment]
    build_framing: Callable[[Mapping[int, int]], Iterable[tuple[int, bytes]]]
    crc_indices: Collection[int] = ()


def plan_raw_file(content: bytes | ByteSource) -> Output:
    """Return the layout of a file that consists of `content` only."""
    data = as_byte_tensor(content)
    return Output(data.nbytes, [(0, data)], lambda _: ())


def verify_output_data(output: Output) -> None:
    """Read every segment of `output` that could raise an error, for a dry run.

    Only reading detects a wrong checksum, or a value that is out of range for its dtype.
    """
    tensors = [
        data
        for _, data in output.segments
        if not isinstance(data, StoredTensor) or isinstance(data.source, ChecksummedSource)
    ]
    map_chunks([[data] for data in tensors], lambda index, start, stop: tensors[index].read(start, stop).size)
    finish_crc_verification(tensors)


def write_output(descriptor: int, output: Output, progress: ProgressCallback) -> dict[int, int]:
    """Write `output` to the open file `descriptor`. Returns the CRCs that `output` requests, by segment index."""
    write_bytes = _create_positional_writer(descriptor)
    crc_segment_indices = sorted(output.crc_indices)
    other_segments = [segment for index, segment in enumerate(output.segments) if index not in output.crc_indices]
    unshared_segments = _reflink_segments(descriptor, other_segments, progress)
    if unshared_segments is None:
        _preallocate_file(descriptor, output.size)
        unshared_segments = other_segments
    segments = [output.segments[index] for index in crc_segment_indices] + unshared_segments

    def write_chunk(index: int, start: int, stop: int) -> ChunkCrc:
        offset, data = segments[index]
        chunk = data.read(start, stop).view(np.uint8)
        offset += start * data.dtype.itemsize
        write_bytes(chunk.data, offset)
        if chunk.size >= _MIN_LARGE_RANGE_BYTES and hasattr(os, "posix_fadvise"):
            # On dirty pages this starts the write-back, so that the final sync has little left to write.
            with suppress(OSError):
                os.posix_fadvise(descriptor, offset, chunk.size, os.POSIX_FADV_DONTNEED)
        progress(chunk.size)
        return compute_chunk_crc(chunk) if index < len(crc_segment_indices) else (0, 0)

    crcs_by_segment = map_chunks([[data] for _, data in segments], write_chunk)
    finish_crc_verification(data for _, data in output.segments)
    crcs = dict(zip(crc_segment_indices, map(combine_crcs, crcs_by_segment), strict=False))
    for offset, content in output.build_framing(crcs):
        write_bytes(memoryview(content), offset)
    return crcs


def _create_positional_writer(descriptor: int) -> Callable[[memoryview, int], None]:
    """Return a thread-safe function that writes an entire buffer to `descriptor` at an offset."""
    lock = threading.Lock()

    def emulate_pwrite(descriptor: int, content: memoryview, offset: int) -> int:
        with lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, content)

    pwrite = getattr(os, "pwrite", emulate_pwrite)

    def write_bytes(content: memoryview, offset: int) -> None:
        bytes_written = 0
        while bytes_written < len(content):
            buffer = content[bytes_written : bytes_written + MAX_SYSCALL_BYTES]
            bytes_written += pwrite(descriptor, buffer, offset + bytes_written)

    return write_bytes


def _preallocate_file(descriptor: int, size: int) -> None:
    """Allocate `size` bytes if possible. Writing is then faster, and a full disk is reported immediately."""
    if size > _MIN_LARGE_RANGE_BYTES and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise


def find_local_file_offset(data: LazyTensor) -> tuple[ByteSource, int] | None:
    """Return the local file and the offset at which `data` is stored byte for byte, or None."""
    if not isinstance(data, StoredTensor):
        return None
    file_and_offset = data.source.locate_in_local_file()
    if file_and_offset is None:
        return None
    file, source_offset = file_and_offset
    return file, source_offset + data.offset


@dataclass(slots=True)
class _Extent:
    """The byte range `start:stop` of the output, which is a copy of a contiguous range of `source`."""

    source: ByteSource
    shift: int  # the offset in `source` minus the offset in the output
    start: int
    stop: int

    def to_segment(self, start: int, stop: int) -> OutputSegment:
        """Return the segment that copies the output range `start:stop` from `source`."""
        return start, StoredTensor(UINT8, (stop - start,), self.source, start + self.shift)


def _reflink_segments(
    descriptor: int, segments: Sequence[OutputSegment], progress: ProgressCallback
) -> list[OutputSegment] | None:
    """On XFS and Btrfs, share disk blocks between the output and the sources of `segments`.

    Returns the segments that must still be written, or None if no block was shared.
    """
    if sys.platform != "linux" or not any(data.nbytes >= _MIN_LARGE_RANGE_BYTES for _, data in segments):
        return None
    extents, unshared_segments = _find_aligned_extents(segments)
    has_shared_blocks = False
    for extent in extents:
        aligned_start = extent.start + -extent.start % DISK_BLOCK_SIZE  # rounded up to a block boundary
        aligned_stop = extent.stop - extent.stop % DISK_BLOCK_SIZE  # rounded down
        size = aligned_stop - aligned_start
        source_offset = aligned_start + extent.shift
        is_large = size >= _MIN_LARGE_RANGE_BYTES
        if is_large and _reflink_range(extent.source, source_offset, size, descriptor, aligned_start):
            has_shared_blocks = True
            progress(size)
            unshared_segments.append(extent.to_segment(extent.start, aligned_start))
            unshared_segments.append(extent.to_segment(aligned_stop, extent.stop))
        else:
            unshared_segments.append(extent.to_segment(extent.start, extent.stop))
    return unshared_segments if has_shared_blocks else None


def _find_aligned_extents(segments: Sequence[OutputSegment]) -> tuple[list[_Extent], list[OutputSegment]]:
    """Split `segments` into extents that have the same block alignment in a local source file, and other segments.

    Segments that are adjacent in both files are merged into one extent.
    """
    extents: list[_Extent] = []
    other_segments: list[OutputSegment] = []
    for offset, data in segments:
        file_and_offset = find_local_file_offset(data)
        if file_and_offset is None:
            other_segments.append((offset, data))
            continue
        source, source_offset = file_and_offset
        shift = source_offset - offset
        if shift % DISK_BLOCK_SIZE:
            other_segments.append((offset, data))
        elif extents and (extents[-1].source, extents[-1].shift, extents[-1].stop) == (source, shift, offset):
            extents[-1].stop += data.nbytes
        else:
            extents.append(_Extent(source, shift, offset, offset + data.nbytes))
    return extents, other_segments


def _reflink_range(source: ByteSource, source_offset: int, size: int, descriptor: int, output_offset: int) -> bool:
    """Reflink `size` bytes of `source` into the output file `descriptor`. Returns whether that succeeded."""
    import fcntl

    if source.descriptor is None:
        return False
    clone_range = struct.pack("qQQQ", source.descriptor, source_offset, size, output_offset)
    try:
        fcntl.ioctl(descriptor, _FICLONERANGE, clone_range)
    except OSError:
        return False
    source.validate_readable()
    return True
