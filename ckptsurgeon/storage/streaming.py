"""Producing the bytes of an `Output` sequentially, for a destination that does not support positional writes."""

from collections.abc import Iterator, Sequence

import numpy as np

from ckptsurgeon.errors import build_modified_tensor_error
from ckptsurgeon.storage.writer import Output, OutputSegment, ProgressCallback
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.checksums import (
    ChunkCrc,
    combine_crcs,
    compute_chunk_crc,
    compute_crcs,
    finish_crc_verification,
)
from ckptsurgeon.tensors.lazy import as_byte_tensor
from ckptsurgeon.tensors.read_cache import release_caches_after_use
from ckptsurgeon.tensors.threads import ChunkRange, iter_batches, map_listed_chunks

_BATCH_BYTES = 8 << 20  # read in parallel, and then yielded
_MAX_YIELD_BYTES = 1 << 20  # a chunk may be an entire tensor, and the destination copies each buffer that it receives


def iter_output_bytes(output: Output, progress: ProgressCallback) -> Iterator[bytes | memoryview]:
    """Yield the bytes of `output` in order. If a checksum does not match, this raises before the iteration ends.

    A zip record's CRC precedes its data, so the segments that need a new CRC are read twice.
    """
    crc_segment_indices = sorted(output.crc_indices)
    crc_tensors = [output.segments[index][1] for index in crc_segment_indices]
    expected_crcs = dict(zip(crc_segment_indices, compute_crcs(crc_tensors), strict=True))
    framing_segments = [(offset, as_byte_tensor(content)) for offset, content in output.build_framing(expected_crcs)]
    segments = [*output.segments, *framing_segments]
    stream_offset = 0
    sent_crcs: dict[int, list[ChunkCrc]] = {index: [] for index in crc_segment_indices}
    for batch, chunks in _read_chunk_batches(segments):
        for (index, start, _), chunk in zip(batch, chunks, strict=True):
            offset, data = segments[index]
            offset += start * data.dtype.itemsize
            yield bytes(offset - stream_offset)  # zeros for a gap in the layout, if there is one
            for slice_start in range(0, chunk.nbytes, _MAX_YIELD_BYTES):
                yield chunk.view(np.uint8)[slice_start : slice_start + _MAX_YIELD_BYTES].data
            stream_offset = offset + chunk.nbytes
            if index in sent_crcs:
                sent_crcs[index].append(compute_chunk_crc(chunk))
            if index < len(output.segments):
                progress(chunk.nbytes)
        chunks.clear()  # free this batch before the next one is read
    finish_crc_verification(data for _, data in output.segments)
    for index, chunk_crcs in sent_crcs.items():
        if combine_crcs(chunk_crcs) != expected_crcs[index]:
            _, data = segments[index]
            raise build_modified_tensor_error(f"A tensor of {data.nbytes:,} bytes")


def _read_chunk_batches(segments: Sequence[OutputSegment]) -> Iterator[tuple[list[ChunkRange], list[Array]]]:
    tensors = [[data] for _, data in segments]
    with release_caches_after_use(
        tensors, lambda index, start, stop: segments[index][1].read(start, stop)
    ) as read_chunk:
        for batch in _iter_chunk_batches(segments):
            yield batch, map_listed_chunks(tensors, batch, read_chunk)


def _iter_chunk_batches(segments: Sequence[OutputSegment]) -> Iterator[list[ChunkRange]]:
    """Yield the chunks of all `segments` in file order, in batches of about `_BATCH_BYTES`."""

    def get_chunk_bytes(chunk: ChunkRange) -> int:
        index, start, stop = chunk
        return (stop - start) * segments[index][1].dtype.itemsize

    file_order = sorted(range(len(segments)), key=lambda index: segments[index][0])
    chunks = ((index, start, stop) for index in file_order for start, stop in segments[index][1].iter_chunk_ranges())
    return iter_batches(chunks, get_chunk_bytes, _BATCH_BYTES)
