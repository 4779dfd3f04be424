"""Compressed packs: safetensors files in which each tensor is the bytes of one compressed record."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from zlib_ng import zlib_ng

from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.snapshot.entries import BlockId, CompressedEntry, PackEntry
from ckptsurgeon.formats.snapshot.packs import PackReader, create_unique_keys
from ckptsurgeon.formats.snapshot.record_reader import CHUNK_BYTES, CompressedSource
from ckptsurgeon.formats.snapshot.record_writer import RecordEncoder, iter_record_parts
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.checksums import finish_crc_verification
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor
from ckptsurgeon.tensors.threads import map_in_threads

COMPRESSED_PACK_SUFFIX = ".compressed.safetensors"
_MAX_RECORD_BYTES = 10**15  # only to reserve enough digits in the header


class TensorToCompress(NamedTuple):
    key: str  # the preferred key in the pack, by which later snapshots find their base
    data: LazyTensor
    crc: int


class RecordCandidates(NamedTuple):
    """The records in a store that may be useful for one new tensor. Neither has been verified."""

    duplicate: CompressedEntry | None = None  # it may have the same bytes
    base: PackEntry | None = None


type RecordLookup = Callable[[Sequence[TensorToCompress]], Sequence[RecordCandidates]]


class _IntactRecords:
    """Opens those of `entries` that are readable and match their CRCs, so that no new snapshot inherits corruption."""

    def __init__(self, data_directory: str, entries: Iterable[PackEntry]) -> None:
        # After a full disk, the error's traceback would keep open packs, and deleting them would free no space.
        pack_reader = PackReader(data_directory, max_open_packs=0)
        self._sources: dict[BlockId, ByteSource] = {}
        self._current_entries: dict[BlockId, PackEntry] = {}
        for entry in dict.fromkeys(entries):
            with suppress(SurgeryError):
                self._current_entries[entry.block_id] = pack_reader.refresh_entry(entry)
                self._sources[entry.block_id] = pack_reader.open_entry(self._current_entries[entry.block_id])
        block_ids = list(self._sources)
        for block_id, is_intact in zip(block_ids, map_in_threads(self._has_expected_crc, block_ids), strict=True):
            if not is_intact:
                del self._sources[block_id]

    def _has_expected_crc(self, block_id: BlockId) -> bool:
        source = self._sources[block_id]
        crc = 0
        try:
            for offset in range(0, source.size, CHUNK_BYTES):
                crc = zlib_ng.crc32(source.read_array(offset, CHUNK_BYTES).data, crc)
        except SurgeryError:
            return False
        return crc == self._current_entries[block_id].crc

    def get_current_entry(self, entry: PackEntry) -> PackEntry:
        """Return `entry` with its current offset, which changes when its pack is compacted."""
        return self._current_entries[entry.block_id]

    def open_record(self, record: PackEntry, base: PackEntry | None, nbytes: int) -> CompressedSource | None:
        """Return the `nbytes` decoded bytes of `record`, or None if it or its `base` is corrupt."""
        base_source = None if base is None else self.open_record(base, None, nbytes)
        if record.block_id not in self._sources or (base is not None and base_source is None):
            return None
        return CompressedSource(self._sources[record.block_id], nbytes, base_source, f"its record {record.key!r}")


def store_compressed_tensors(
    data_directory: str, file_prefix: str, tensors: Sequence[TensorToCompress], find_candidates: RecordLookup
) -> list[CompressedEntry]:
    """Return an entry for each of `tensors`, and write those that the store lacks to a new pack."""
    candidates = find_candidates(tensors)
    entries = _find_identical_records(data_directory, tensors, [candidate.duplicate for candidate in candidates])
    new_indices = [index for index in range(len(tensors)) if index not in entries]
    new_tensors = [tensors[index] for index in new_indices]
    bases = [candidates[index].base for index in new_indices]
    entries.update(zip(new_indices, _write_pack(data_directory, file_prefix, new_tensors, bases), strict=True))
    return [entries[index] for index in range(len(tensors))]


def write_self_contained_copies(
    data_directory: str, file_prefix: str, deltas: Sequence[CompressedEntry]
) -> dict[BlockId, CompressedEntry]:
    """Write the tensors of `deltas` to a new pack, without a base. Returns the new entry of each that is intact."""
    records = _IntactRecords(data_directory, (block for delta in deltas for block in delta.blocks))
    tensors = {}
    for delta in deltas:
        source = records.open_record(delta.record, delta.base, delta.nbytes)
        if source is not None:
            data = StoredTensor(
                DTYPES_BY_NAME[f"uint{8 * source.word_size}"], (source.size // source.word_size,), source
            )
            tensors[delta.record.block_id] = TensorToCompress(delta.record.key, data, delta.crc)
    entries = _write_pack(data_directory, file_prefix, list(tensors.values()), [None] * len(tensors))
    return dict(zip(tensors, entries, strict=True))


def _find_identical_records(
    data_directory: str, tensors: Sequence[TensorToCompress], candidates: Sequence[CompressedEntry | None]
) -> dict[int, CompressedEntry]:
    """Return, by index, the `candidates` that decode to the bytes of their tensor, with their current offsets."""
    records = _IntactRecords(data_directory, (block for entry in candidates if entry for block in entry.blocks))
    entries = {}
    tensor_pairs = []
    for index, (tensor, entry) in enumerate(zip(tensors, candidates, strict=True)):
        source = None if entry is None else records.open_record(entry.record, entry.base, entry.nbytes)
        if entry is not None and source is not None:
            base = None if entry.base is None else records.get_current_entry(entry.base)
            entries[index] = entry._replace(record=records.get_current_entry(entry.record), base=base)
            tensor_pairs.append((tensor.data, StoredTensor(tensor.data.dtype, tensor.data.shape, source)))
    unequal_indices = find_unequal_pairs(tensor_pairs, unreadable_differs=True)
    return dict(item for pair_index, item in enumerate(entries.items()) if pair_index not in unequal_indices)


def _write_pack(
    data_directory: str, file_prefix: str, tensors: Sequence[TensorToCompress], bases: Sequence[PackEntry | None]
) -> list[CompressedEntry]:
    """Write a record for each of `tensors`, as a delta from its item of `bases` if that is intact and useful."""
    if not tensors:
        return []
    records = _IntactRecords(data_directory, filter(None, bases))
    encoders = [
        RecordEncoder(tensor.data, None if base is None else records.open_record(base, None, tensor.data.nbytes))
        for tensor, base in zip(tensors, bases, strict=True)
    ]
    keys = create_unique_keys(tensor.key for tensor in tensors)
    record_entries = _stream_records(data_directory, file_prefix + COMPRESSED_PACK_SUFFIX, keys, encoders)
    finish_crc_verification(tensor.data for tensor in tensors)
    entries = []
    for tensor, base, encoder, record in zip(tensors, bases, encoders, record_entries, strict=True):
        used_base = None if base is None or encoder.base is None else records.get_current_entry(base)
        entries.append(CompressedEntry(record, used_base, tensor.data.nbytes, tensor.crc))
    return entries


def _stream_records(
    data_directory: str, file_name: str, keys: Sequence[str], encoders: Sequence[RecordEncoder]
) -> list[PackEntry]:
    """Create the pack `file_name`. The records' sizes are known only at the end, so its header is written last."""
    data_start = len(safetensors.encode_byte_tensor_header(dict.fromkeys(keys, _MAX_RECORD_BYTES)))
    sizes = dict.fromkeys(encoders, 0)
    crcs = dict.fromkeys(encoders, 0)

    def iter_file_parts(_: object) -> Iterator[tuple[int, bytes]]:
        offset = data_start
        for encoder, part in iter_record_parts(encoders):
            yield offset, part
            offset += len(part)
            sizes[encoder] += len(part)
            crcs[encoder] = zlib_ng.crc32(part, crcs[encoder])
        yield 0, safetensors.encode_byte_tensor_header(dict(zip(keys, sizes.values(), strict=True)), data_start)

    atomic_file.create_file(os.path.join(data_directory, file_name), Output(0, [], iter_file_parts))
    *offsets, pack_size = accumulate(sizes.values(), initial=data_start)
    return [
        PackEntry(file_name, key, sizes[encoder], crcs[encoder], offset, pack_size)
        for key, encoder, offset in zip(keys, encoders, offsets, strict=True)
    ]
