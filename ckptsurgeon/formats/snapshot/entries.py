"""The locations of a snapshot's tensors in a store, and their JSON form in a manifest."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.formats.pickles.known_types import as_shape, as_size
from ckptsurgeon.formats.snapshot import manifest_keys
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME

RankRecord = dict[str, Any]
"""One rank's part of a manifest. `manifest_keys` lists its keys."""

type BlockId = tuple[str, str]
"""The `file` and `key` of a `PackEntry`."""


class PackEntry(NamedTuple):
    """The location of a block: one tensor's bytes or compressed record in a pack. An empty `key` is an auxiliary file.

    Store format 1 has no `crc`, `offset` or `pack_size`. The catalog's `blocks` table has the same column order.
    """

    file: str
    key: str
    nbytes: int
    crc: int | None = None
    offset: int | None = None
    pack_size: int | None = None  # `offset` is valid while the pack has this size, since compaction always shrinks it

    @property
    def block_id(self) -> BlockId:
        return self.file, self.key


class CompressedEntry(NamedTuple):
    """The location of a compressed tensor. `nbytes` and `crc` describe its decoded bytes."""

    record: PackEntry
    base: PackEntry | None  # None unless `record` is a delta
    nbytes: int
    crc: int

    @property
    def blocks(self) -> list[PackEntry]:
        return [self.record] if self.base is None else [self.record, self.base]


class SnapshotEntries(NamedTuple):
    blocks: dict[BlockId, PackEntry]  # everything that the snapshot needs, including bases and auxiliary files
    compressed: dict[BlockId, CompressedEntry]  # by the block of each `record`


def is_valid_data_file_name(file_name: object) -> bool:
    """Whether `file_name` is a plain file name, which cannot refer to a path outside the data directory."""
    return isinstance(file_name, str) and re.fullmatch(r"[\w%-][\w%.-]*", file_name) is not None


def get_block_id(tensor_record: Mapping[str, Any]) -> BlockId:
    return tensor_record[manifest_keys.PACK_FILE], tensor_record[manifest_keys.PACK_KEY]


def _iter_tensor_records(rank_record: RankRecord) -> Iterator[dict[str, Any]]:
    return chain.from_iterable(rank_record[section].values() for section in manifest_keys.SECTIONS)


def collect_entries(rank_records: Sequence[RankRecord]) -> SnapshotEntries:
    """Parse and validate the location of each tensor and each auxiliary file that `rank_records` refer to."""
    blocks: list[PackEntry] = []
    compressed_entries = {}
    for rank_record in rank_records:
        pack_sizes = {name: as_size(size) for name, size in rank_record.get(manifest_keys.PACK_SIZES, {}).items()}
        for tensor_record in _iter_tensor_records(rank_record):
            if manifest_keys.RECORD_BYTES in tensor_record:
                entry = _parse_compressed_entry(tensor_record, pack_sizes)
                compressed_entries[entry.record.block_id] = entry
                blocks += entry.blocks
            else:
                blocks.append(_parse_pack_entry(tensor_record, _compute_tensor_size(tensor_record), pack_sizes))
        for file_key in manifest_keys.AUXILIARY_FILES:
            if rank_record[file_key] is not None:
                blocks.append(PackEntry(rank_record[file_key], "", 0))
    for file_name in {block.file for block in blocks}:
        if not is_valid_data_file_name(file_name):
            raise ValueError(
                f"it refers to the file {escape_control_characters(file_name)}, which is outside the store"
            )
    return SnapshotEntries({(block.file, block.key): block for block in blocks}, compressed_entries)


def _compute_tensor_size(tensor_record: Mapping[str, Any]) -> int:
    dtype = DTYPES_BY_NAME[tensor_record[manifest_keys.DTYPE]]
    return math.prod(as_shape(tensor_record[manifest_keys.SHAPE])) * dtype.bits // 8


def _parse_pack_entry(location: Mapping[str, Any], nbytes: int, pack_sizes: Mapping[str, int]) -> PackEntry:
    file_name = location[manifest_keys.PACK_FILE]
    key = location[manifest_keys.PACK_KEY]
    if not isinstance(key, str):
        raise TypeError(f"expected a string as a tensor's key, got {type(key).__name__}")
    if manifest_keys.TENSOR_CRC not in location:  # store format 1
        return PackEntry(file_name, key, nbytes)
    crc = as_size(location[manifest_keys.TENSOR_CRC])
    offset = as_size(location[manifest_keys.PACK_OFFSET])
    return PackEntry(file_name, key, nbytes, crc, offset, pack_sizes[file_name])


def _parse_compressed_entry(tensor_record: Mapping[str, Any], pack_sizes: Mapping[str, int]) -> CompressedEntry:
    def parse_record(location: Mapping[str, Any]) -> PackEntry:
        return _parse_pack_entry(location, as_size(location[manifest_keys.RECORD_BYTES]), pack_sizes)

    base = parse_record(tensor_record[manifest_keys.BASE]) if manifest_keys.BASE in tensor_record else None
    decoded_crc = as_size(tensor_record[manifest_keys.DECODED_CRC])
    return CompressedEntry(parse_record(tensor_record), base, _compute_tensor_size(tensor_record), decoded_crc)


def encode_location(entry: PackEntry | CompressedEntry) -> dict[str, Any]:
    """Return the fields of a tensor record that locate its bytes."""
    if isinstance(entry, PackEntry):
        return {
            manifest_keys.PACK_FILE: entry.file,
            manifest_keys.PACK_KEY: entry.key,
            manifest_keys.PACK_OFFSET: entry.offset,
            manifest_keys.TENSOR_CRC: entry.crc,
        }
    fields = _encode_record_location(entry.record)
    fields[manifest_keys.DECODED_CRC] = entry.crc
    if entry.base is not None:
        fields[manifest_keys.BASE] = _encode_record_location(entry.base)
    return fields


def _encode_record_location(record: PackEntry) -> dict[str, Any]:
    return {**encode_location(record), manifest_keys.RECORD_BYTES: record.nbytes}


def replace_deltas(rank_record: RankRecord, replacements: Mapping[BlockId, CompressedEntry]) -> None:
    """Point each tensor of `rank_record` whose block is in `replacements` to that self-contained record, in place."""
    for tensor_record in _iter_tensor_records(rank_record):
        entry = replacements.get(get_block_id(tensor_record))
        if entry is not None:
            tensor_record.pop(manifest_keys.BASE, None)
            tensor_record.update(encode_location(entry))
            rank_record[manifest_keys.PACK_SIZES][entry.record.file] = entry.record.pack_size
