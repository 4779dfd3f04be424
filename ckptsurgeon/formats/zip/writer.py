"""Planning a zip archive in advance, so that its records can be written in parallel or share disk blocks."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.lazy import LazyTensor

_ALIGNMENT = 64  # as torch does, so that `mmap=True` loads aligned tensors
_ZIP64 = 0xFFFFFFFF  # in a 32-bit field, means that the value is in the zip64 field
_DATE = 0x21  # always 1980-01-01, so that the same input produces the same bytes


class NewZipRecord(NamedTuple):
    name: str
    content: LazyTensor
    crc: int = 0  # 0 if it has to be computed


def plan_zip(records: Sequence[NewZipRecord]) -> Output:
    """Plan an archive of uncompressed `records`. A deflated record would load wrong values with `mmap=True`."""
    header_offsets = []
    segments = []
    offset = 0
    for record in records:
        header_offsets.append(offset)
        offset += len(_encode_local_header(record, offset, 0))
        segments.append((offset, record.content))
        offset += record.content.nbytes
    directory_offset = offset

    def iter_headers(computed_crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        crcs = [computed_crcs.get(record_index, record.crc) for record_index, record in enumerate(records)]
        local_headers = map(_encode_local_header, records, header_offsets, crcs, strict=True)
        yield from zip(header_offsets, local_headers, strict=True)
        directory = b"".join(map(_encode_directory_entry, records, header_offsets, crcs, strict=True))
        yield directory_offset, directory + _encode_end_records(len(records), directory_offset, len(directory))

    needs_crc = {record_index for record_index, record in enumerate(records) if not record.crc}
    return Output(directory_offset, segments, iter_headers, needs_crc)


def _encode_common_fields(record: NewZipRecord, crc: int, extra: bytes) -> bytes:
    """Encode the fields that a local header and a directory entry have in common."""
    size = min(record.content.nbytes, _ZIP64)
    return struct.pack("<HHHHHIIIHH", 45, 0, 0, 0, _DATE, crc, size, size, len(record.name), len(extra))


def _encode_zip64_field(*values: int) -> bytes:
    large_values = [value for value in values if value >= _ZIP64]
    return struct.pack(f"<HH{len(large_values)}Q", 1, 8 * len(large_values), *large_values) if large_values else b""


def _encode_local_header(record: NewZipRecord, header_offset: int, crc: int) -> bytes:
    extra = _encode_zip64_field(record.content.nbytes, record.content.nbytes)
    padding = -(header_offset + 30 + len(record.name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    return b"PK\x03\x04" + _encode_common_fields(record, crc, extra) + record.name.encode() + extra


def _encode_directory_entry(record: NewZipRecord, header_offset: int, crc: int) -> bytes:
    extra = _encode_zip64_field(record.content.nbytes, record.content.nbytes, header_offset)
    directory_fields = struct.pack("<HHHII", 0, 0, 0, 0, min(header_offset, _ZIP64))
    signature_and_version = b"PK\x01\x02" + struct.pack("<H", 45)
    return (
        signature_and_version
        + _encode_common_fields(record, crc, extra)
        + directory_fields
        + record.name.encode()
        + extra
    )


def _encode_end_records(record_count: int, directory_offset: int, directory_size: int) -> bytes:
    """Encode the zip64 end-of-directory record, its locator, and the classic end-of-directory record."""
    zip64_fields = (record_count, record_count, directory_size, directory_offset)
    short_count = min(record_count, 0xFFFF)
    classic_fields = (short_count, short_count, min(directory_size, _ZIP64), min(directory_offset, _ZIP64))
    return (
        struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, *zip64_fields)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, directory_offset + directory_size, 1)
        + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *classic_fields, 0)
    )
