"""Encoding tensors as compressed records, on all cores and in bounded memory. `record_reader` describes a record."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ckptsurgeon.formats.snapshot import codec
from ckptsurgeon.formats.snapshot.record_reader import (
    CHUNK_BYTES,
    MAX_COMPRESSION_RATIO,
    TABLE_DTYPE,
    CompressedSource,
    get_chunk_count,
)
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.read_cache import release_caches_after_use
from ckptsurgeon.tensors.threads import iter_batches, map_chunks

MIN_COMPRESSED_BYTES = 1 << 10  # a smaller tensor is stored as it is, since a record's overhead would exceed the gain
# Deltas grow as training moves away from their base, and all of them are lost if the base is corrupt.
MAX_DELTAS_PER_BASE = 32
_MAX_DELTA_FRACTION = 0.9  # of the size of its base; a larger delta does not justify the dependency
_BATCH_BYTES = 64 << 20  # decoded bytes whose records are in memory at once


class _EncodedChunk(NamedTuple):
    content: bytes
    table_row: list[int]


class RecordEncoder:
    """The state of encoding the tensor `data`. `base` is reset to None if a delta would save too little."""

    def __init__(self, data: LazyTensor, base: CompressedSource | None = None) -> None:
        self.data = data
        self.base = base
        # The first rows of an embedding are the most frequent tokens, so the middle is more representative.
        self.sample_index = get_chunk_count(data.nbytes) // 2
        self._word_size = min(data.dtype.itemsize, max(codec.WORD_SIZES))
        self._sample: _EncodedChunk | None = None
        self._table_rows: list[list[int]] = []
        self._chunk_bytes = 0

    def evaluate_base(self, content: Array) -> None:
        """Encode `content`, the chunk at `sample_index`, as a delta, and discard `base` unless that is small enough."""
        assert self.base is not None
        sample = self.encode_chunk(self.sample_index, content)
        if len(sample.content) < _MAX_DELTA_FRACTION * self.base.get_encoded_size(self.sample_index):
            self._sample = sample
        else:
            self.base = None

    def encode_chunk(self, chunk_index: int, content: Array) -> _EncodedChunk:
        """Encode the bytes `content`. Several threads may encode different chunks at once."""
        if chunk_index == self.sample_index and self._sample is not None:
            return self._sample
        base_content = None
        if self.base is not None:
            base_content = np.empty_like(content)
            self.base.read_unverified_chunk(chunk_index, base_content)
        planes = codec.encode_chunk(content, self._word_size, base_content)
        return _EncodedChunk(b"".join(planes), [zlib_ng.crc32(content.data), *map(len, planes)])

    def append_chunk(self, chunk: _EncodedChunk) -> None:
        self._table_rows.append(chunk.table_row)
        self._chunk_bytes += len(chunk.content)

    def finish_record(self) -> bytes:
        """Return the bytes that follow the last chunk."""
        self._sample = None
        trailer = np.array(self._table_rows, TABLE_DTYPE).tobytes() + bytes([self._word_size])
        min_size = self.data.nbytes // MAX_COMPRESSION_RATIO + 1 if self.base is None else 0
        return trailer.rjust(min_size - self._chunk_bytes, b"\0")


class _ChunkSpan(LazyTensor):
    """The bytes of up to `chunk_count` consecutive chunks of an encoder's tensor, starting at `first_index`."""

    read_unit = CHUNK_BYTES

    def __init__(self, encoder: RecordEncoder, first_index: int, chunk_count: int) -> None:
        self.offset = first_index * CHUNK_BYTES
        super().__init__(UINT8, (min(chunk_count * CHUNK_BYTES, encoder.data.nbytes - self.offset),))
        self.encoder = encoder
        self.inputs = (encoder.data,)

    def read(self, start: int, stop: int) -> Array:
        data = self.encoder.data
        itemsize = data.dtype.itemsize
        return data.read((self.offset + start) // itemsize, (self.offset + stop) // itemsize).view(np.uint8)


def iter_record_parts(encoders: Sequence[RecordEncoder]) -> Iterator[tuple[RecordEncoder, bytes]]:
    """Yield the record of each of `encoders` in order, in consecutive parts. No tensor may be empty."""
    for group in iter_batches(encoders, lambda encoder: encoder.data.nbytes, _BATCH_BYTES):
        # A large tensor spans several batches. What it caches, such as a transposed copy, must outlive them.
        with release_caches_after_use([[encoder.data] for encoder in group], lambda *_: None):
            _evaluate_bases(group)
            for spans in iter_batches(_iter_spans(group), lambda span: span.size, _BATCH_BYTES):
                yield from _encode_spans(spans)


def _evaluate_bases(encoders: Sequence[RecordEncoder]) -> None:
    samples = [_ChunkSpan(encoder, encoder.sample_index, 1) for encoder in encoders if encoder.base is not None]

    def evaluate_sample(index: int, start: int, stop: int) -> None:
        samples[index].encoder.evaluate_base(samples[index].read(start, stop))

    map_chunks([[sample] for sample in samples], evaluate_sample, chunk_size=1)


def _iter_spans(encoders: Sequence[RecordEncoder]) -> Iterator[_ChunkSpan]:
    chunks_per_span = _BATCH_BYTES // CHUNK_BYTES
    for encoder in encoders:
        for first_index in range(0, get_chunk_count(encoder.data.nbytes), chunks_per_span):
            yield _ChunkSpan(encoder, first_index, chunks_per_span)


def _encode_spans(spans: Sequence[_ChunkSpan]) -> Iterator[tuple[RecordEncoder, bytes]]:
    def encode_chunk(index: int, start: int, stop: int) -> _EncodedChunk:
        span = spans[index]
        return span.encoder.encode_chunk((span.offset + start) // CHUNK_BYTES, span.read(start, stop))

    # `chunk_size` is rounded up to the `read_unit` of a span, which is one chunk.
    chunks_by_span = map_chunks([[span] for span in spans], encode_chunk, chunk_size=1)
    for span, chunks in zip(spans, chunks_by_span, strict=True):
        for chunk in chunks:
            span.encoder.append_chunk(chunk)
            yield span.encoder, chunk.content
        if span.offset + span.size == span.encoder.data.nbytes:
            yield span.encoder, span.encoder.finish_record()
