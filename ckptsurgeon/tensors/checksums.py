"""CRC-32 checksums: computing them on all cores, and validating bytes against a recorded CRC."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from zlib_ng import zlib_ng

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.tensors.byte_sources import Array, ByteSource, RemoteSpan
from ckptsurgeon.tensors.lazy import LazyTensor, as_byte_tensor, walk_graph
from ckptsurgeon.tensors.remote_reads import coalesce_requests, walk_graph_with_remote_spans
from ckptsurgeon.tensors.threads import map_chunks, map_in_threads, read_and_discard_tensors

SMALL_FILE_SIZE = 256 << 20  # bytes; a smaller file is verified before a model is written
CORRUPT_SNAPSHOT_HINT = "Use another snapshot. Run `ckptsurgeon check STORE` to find the corrupt snapshots."
_CRC_CHUNK_BYTES = 1 << 20  # small enough to be checksummed while still in the CPU cache
_SMALL_BLOCK_BYTES = 16 << 10  # reading the headers of a remote block this small fetches most of it anyway
# A partly read source is read to its end, to verify its CRC, if at least this fraction was already read.
_MIN_READ_FRACTION_TO_FINISH = 0.5
# So is a local source up to this size. A larger source may be the flat storage of an entire model.
_MAX_LOCAL_BYTES_TO_FINISH = 256 << 20
_CRC_STATE_LOCK = threading.Lock()

ChunkCrc = tuple[int, int]
"""The CRC of a chunk, and the chunk's size in bytes."""


def compute_chunk_crc(chunk: Array) -> ChunkCrc:
    return zlib_ng.crc32(chunk.view(np.uint8).data), chunk.nbytes


def combine_crcs(chunk_crcs: Iterable[ChunkCrc]) -> int:
    """Return the CRC of the concatenation of consecutive chunks."""
    total = 0
    for crc, size in chunk_crcs:
        total = zlib_ng.crc32_combine(total, crc, size) if total else crc
    return total


def compute_crcs(tensors: Sequence[LazyTensor]) -> list[int]:
    def read_chunk_crc(index: int, start: int, stop: int) -> ChunkCrc:
        return compute_chunk_crc(tensors[index].read(start, stop))

    return [combine_crcs(chunk_crcs) for chunk_crcs in map_chunks([[data] for data in tensors], read_chunk_crc)]


class ChecksummedSource(ByteSource):
    """Bytes with a recorded CRC, which is verified as they are read.

    Reads may come in any order and on any thread. The read that covers the last unread bytes raises if the CRC is
    wrong. With `verify_in_full`, as in snapshots, all bytes are verified even if only a part is needed.
    """

    def __init__(self, raw: ByteSource, crc: int, name: str, *, verify_in_full: bool = False) -> None:
        self.raw = raw
        self.crc = crc
        self.name = name
        self.verify_in_full = verify_in_full
        self.path = raw.path
        self.size = raw.size
        self.read_unit = raw.read_unit
        self.is_verified = False
        self.bytes_read = 0
        self._prefix_crcs = {0: 0}  # offset -> CRC of all bytes before it, once they have all been read
        self._pending_chunks: dict[int, list[ChunkCrc]] = {}  # by offset, until `_prefix_crcs` has that offset

    def read_into(self, out: Array, offset: int) -> None:
        if self.is_verified:
            self.raw.read_into(out, offset)
            return
        crc = 0
        chunk_size = max(_CRC_CHUNK_BYTES, self.read_unit)
        for start in range(0, out.size, chunk_size):
            chunk = out[start : start + chunk_size]
            self.raw.read_into(chunk, offset + start)
            crc = zlib_ng.crc32(chunk.data, crc)
        total_crc = crc if out.size == self.size else self._add_chunk_crc(offset, crc, out.size)
        if total_crc is not None:
            if total_crc != self.crc:
                raise self.build_crc_error()
            self.is_verified = True

    def _add_chunk_crc(self, offset: int, crc: int, size: int) -> int | None:
        """Store the `crc` of the `size` bytes at `offset`. Return the total CRC, or None while bytes are unread."""
        with _CRC_STATE_LOCK:
            self.bytes_read += size
            self._pending_chunks.setdefault(offset, []).append((crc, size))
            # Extending a prefix by a chunk yields a longer prefix, which other pending chunks may extend in turn.
            prefix_ends = [offset] if offset in self._prefix_crcs else []
            while prefix_ends:
                start = prefix_ends.pop()
                for pending_crc, pending_size in self._pending_chunks.pop(start, ()):
                    stop = start + pending_size
                    self._prefix_crcs[stop] = zlib_ng.crc32_combine(self._prefix_crcs[start], pending_crc, pending_size)
                    prefix_ends.append(stop)
            return self._prefix_crcs.get(self.size)

    def iter_unread_ranges(self) -> Iterator[LazyTensor]:
        """Yield the byte ranges that must still be read to complete the CRC."""
        read_end = max(self._prefix_crcs)
        for start in [*sorted(self._pending_chunks), self.size]:
            if start > read_end:
                yield as_byte_tensor(self).slice_flat(read_end, (start - read_end,))
            if start >= read_end:
                read_end = start + max((size for _, size in self._pending_chunks.get(start, ())), default=0)

    def locate_in_local_file(self) -> tuple[ByteSource, int] | None:
        # The caller may copy the bytes without reading them. They are then verified only with `verify_in_full`.
        return self.raw.locate_in_local_file() if self.verify_in_full else None

    def get_range_span(self, offset: int, size: int) -> RemoteSpan | None:
        return self.raw.get_range_span(offset, size)

    def validate_readable(self) -> None:
        self.raw.validate_readable()

    def build_crc_error(self) -> SurgeryError:
        if self.verify_in_full:
            advice = CORRUPT_SNAPSHOT_HINT
        else:
            advice = (
                "Download or copy it again. If it was patched intentionally, load it with torch.load and save it again."
            )
        return SurgeryError(
            f"{self.path} is corrupt: the CRC of {self.name} is wrong (expected {self.crc:#010x}).", advice
        )


def find_corrupt_sources(sources: Iterable[ChecksummedSource]) -> list[ChecksummedSource]:
    """Return the `sources` whose bytes do not match their CRC. Sources that are not yet verified are read in full."""
    pending = [source for source in sources if not source.is_verified]
    for source, crc in zip(pending, compute_crcs([as_byte_tensor(source.raw) for source in pending]), strict=True):
        source.is_verified = crc == source.crc
    return [source for source in pending if not source.is_verified]


def verify_crcs(sources: Iterable[ChecksummedSource]) -> None:
    corrupt_sources = find_corrupt_sources(sources)
    if corrupt_sources:
        raise corrupt_sources[0].build_crc_error()


def find_unverified_sources(tensors: Iterable[LazyTensor]) -> list[ChecksummedSource]:
    """Return the checksummed sources that `tensors` are read from and whose CRC is not yet verified."""
    sources = (node for node in walk_graph(tensors) if type(node) is ChecksummedSource)
    return [source for source in sources if not source.is_verified]


def group_sources_by_file(sources: Iterable[ChecksummedSource]) -> list[list[ChecksummedSource]]:
    sources_by_path: dict[str, list[ChecksummedSource]] = defaultdict(list)
    for source in sources:
        sources_by_path[source.path].append(source)
    return list(sources_by_path.values())


def verify_small_file(sources: Sequence[ChecksummedSource]) -> None:
    """Verify the `sources` of one local file if it is smaller than `SMALL_FILE_SIZE`. Later reads then skip the CRC."""
    location = sources[0].raw.locate_in_local_file()  # None if the source is compressed
    file_size = location[0].size if location else sum(source.size for source in sources)
    if file_size < SMALL_FILE_SIZE:
        verify_crcs(sources)


def validate_readable(tensors: Iterable[LazyTensor], *, undoable: bool = False) -> None:
    """Raise any predictable error that reading `tensors` would raise.

    Pass `undoable` if the result can still be discarded after an error. That saves a pass over the sources with
    `verify_in_full`, since the caller's own reads verify them. A caller that does not read all their bytes must then
    call `finish_crc_verification` at the end.
    """
    sources_to_verify = []
    watched_tensors = []
    remote_nodes = []
    for node, span in walk_graph_with_remote_spans(tensors):
        if span:
            remote_nodes.append((span, node))
            continue
        node.validate_readable()
        if type(node) is ChecksummedSource:
            if node.verify_in_full and not undoable:
                sources_to_verify.append(node)
        elif isinstance(node, LazyTensor) and node.crc_when_opened is not None:
            watched_tensors.append(node)
    _validate_remote_nodes(remote_nodes)
    verify_crcs(sources_to_verify)
    if watched_tensors:
        watched_tensors[0].validate_unmodified(watched_tensors)


def _validate_remote_nodes(nodes: Sequence[tuple[RemoteSpan, LazyTensor | ByteSource]]) -> None:
    """Validate each remote file once, and parse the blocks that have their own headers, all in parallel."""

    def parse_headers(group: tuple[RemoteSpan, list[LazyTensor]]) -> None:
        request, blocks = group
        if request.size <= _SMALL_BLOCK_BYTES * len(blocks):
            request.prefetch()
        for _ in walk_graph(blocks):  # resolving a block's `inputs` parses its header
            pass

    files = list(dict.fromkeys(span.file for span, _ in nodes))
    map_in_threads(lambda file: file.validate_readable(), files, remote=True)
    blocks = [(span, node) for span, node in nodes if isinstance(node, LazyTensor) and node.span]
    map_in_threads(parse_headers, coalesce_requests(blocks), remote=True)


def finish_crc_verification(tensors: Iterable[LazyTensor]) -> None:
    """Read and verify the remaining bytes of the sources of `tensors` that `_should_finish_verification` selects."""
    pending = [source for source in find_unverified_sources(tensors) if _should_finish_verification(source)]
    unread_ranges: list[LazyTensor] = []
    for source in pending:
        unread_ranges += source.iter_unread_ranges()
    read_and_discard_tensors(unread_ranges)
    verify_crcs(pending)  # rereads any source whose CRC is still incomplete, as after overlapping reads


def _should_finish_verification(source: ChecksummedSource) -> bool:
    """Return whether `source` requires full verification, or its unread bytes are cheap to read."""
    if source.verify_in_full or source.bytes_read >= _MIN_READ_FRACTION_TO_FINISH * source.size:
        return True
    return source.bytes_read > 0 and source.size <= _MAX_LOCAL_BYTES_TO_FINISH and not source.span
