"""A snapshot's manifest: its name, its sequence number, and the location of each tensor of each rank."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from zlib_ng import zlib_ng

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.formats.pickles.known_types import as_size
from ckptsurgeon.formats.snapshot import manifest_keys
from ckptsurgeon.formats.snapshot.entries import BlockId, CompressedEntry, PackEntry, RankRecord, collect_entries
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.file_reader import FileStamp, LocalFile

VERSION = 3
MANIFEST_SUFFIX = ".snapshot.json"
DATA_DIRECTORY = "data"  # the store's subdirectory for packs and auxiliary files

_RANK_RECORDS_MARKER = f', "{manifest_keys.RANK_RECORDS}": '.encode()
_CRC_MARKER = f', "{manifest_keys.MANIFEST_CRC}": '.encode()
_MAX_TIMESTAMP = 1e11  # seconds since the epoch; `datetime` can represent any smaller value
_MAX_HEADER_BYTES = 4096  # a listing reads this many bytes, which usually contain all fields of the header


class CorruptManifestError(SurgeryError):
    """A manifest's content is invalid. An I/O error, which may be transient, raises a plain `SurgeryError` instead."""


class ManifestHeader(NamedTuple):
    """The fields of a manifest that a listing shows."""

    name: str
    sequence: int  # 0 if the manifest is corrupt
    time: float
    nbytes: int | None  # the stored size of its data, including shared tensors but not the bases of its deltas
    metadata: dict[str, Any]


class Manifest(NamedTuple):
    header: ManifestHeader
    rank_records: Sequence[RankRecord]
    entries: Mapping[BlockId, PackEntry]
    compressed_entries: Mapping[BlockId, CompressedEntry]
    stamp: FileStamp


def escape_snapshot_name(name: str) -> str:
    """Percent-encode `name`, so that it is a safe file name even on a case-insensitive file system."""

    def escape_character(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02x}" for byte in match[0].encode(errors="surrogatepass"))

    return re.sub(r"^\.|[^a-z0-9_.-]", escape_character, name)


def get_manifest_file_name(snapshot_name: str) -> str:
    return escape_snapshot_name(snapshot_name) + MANIFEST_SUFFIX


def get_snapshot_name(manifest_file_name: str) -> str:
    escaped_name = manifest_file_name.removesuffix(MANIFEST_SUFFIX)
    try:
        return unquote(escaped_name, errors="surrogatepass")
    except UnicodeError:
        return escaped_name


def list_manifest_files(directory: str) -> list[str]:
    """Return the sorted file names of the manifests in `directory`, which need not exist."""
    file_names = os.listdir(directory) if os.path.isdir(directory) else []
    return sorted(name for name in file_names if name.endswith(MANIFEST_SUFFIX) and not name.startswith("."))


def encode_manifest(header: ManifestHeader, rank_records: Sequence[RankRecord]) -> bytes:
    """Serialise a manifest. Its last field is the CRC of all preceding bytes."""
    fields = {
        manifest_keys.FORMAT_VERSION: VERSION,
        manifest_keys.NAME: header.name,
        manifest_keys.SEQUENCE: header.sequence,
        manifest_keys.TIME: header.time,
        manifest_keys.TOTAL_BYTES: header.nbytes,
        manifest_keys.USER_METADATA: header.metadata,
        manifest_keys.RANK_RECORDS: rank_records,
        manifest_keys.MANIFEST_CRC: "0" * 8,  # a placeholder, so that the limits are checked on the full length
    }
    content = _strip_crc(json_files.dump_json(fields, indent=None))
    return content + _CRC_MARKER + b'"%08x"}\n' % zlib_ng.crc32(content)


def _strip_crc(content: bytes) -> bytes:
    return content.rpartition(_CRC_MARKER)[0]


def _validate_crc(content: bytes, expected_crc: int) -> None:
    actual_crc = zlib_ng.crc32(_strip_crc(content))
    if actual_crc != expected_crc:
        raise ValueError(f"its CRC is {actual_crc:08x}, expected {expected_crc:08x}")


def read_manifest(path: str) -> Manifest:
    file = LocalFile(path)
    content = file.read(0, limits.MAX_HEADER_BYTES + 1)
    with _wrap_parse_errors(path):
        fields = json_files.parse_json_object(content, path)
    _validate_format_version(fields, path)
    with _wrap_parse_errors(path):
        if fields[manifest_keys.FORMAT_VERSION] != 1:  # store format 1 has no CRC
            _validate_crc(content, int(fields[manifest_keys.MANIFEST_CRC], 16))
        rank_records = fields[manifest_keys.RANK_RECORDS]
        entries, compressed_entries = collect_entries(rank_records)
        format_1_defaults = {
            manifest_keys.TIME: file.stamp.modified_ns / 1e9,
            manifest_keys.TOTAL_BYTES: sum(entry.nbytes for entry in entries.values()),
        }
        header = _parse_header(path, format_1_defaults | fields)
        return Manifest(header, rank_records, entries, compressed_entries, file.stamp)


def read_manifest_header(path: str) -> ManifestHeader:
    """Read the header from the first bytes of `path` if possible. Only `read_manifest` detects later corruption."""
    file = LocalFile(path)
    header_json = file.read(0, _MAX_HEADER_BYTES).partition(_RANK_RECORDS_MARKER)[0] + b"}"
    with suppress(ValueError, KeyError, TypeError, limits.LimitExceededError):
        fields = json_files.parse_json_object(header_json, path)
        if fields[manifest_keys.FORMAT_VERSION] in range(2, VERSION + 1):  # the header of format 1 is incomplete
            return _parse_header(path, fields)
    try:
        return read_manifest(path).header
    except CorruptManifestError:
        return ManifestHeader(get_snapshot_name(os.path.basename(path)), 0, file.stamp.modified_ns / 1e9, None, {})


def _parse_header(path: str, fields: Mapping[str, Any]) -> ManifestHeader:
    sequence = as_size(fields[manifest_keys.SEQUENCE])
    nbytes = as_size(fields[manifest_keys.TOTAL_BYTES])
    timestamp = fields[manifest_keys.TIME]
    if not 0 <= timestamp < _MAX_TIMESTAMP:
        raise ValueError(f"its time is out of range: expected 0 to {_MAX_TIMESTAMP:.0e} seconds, got {timestamp}")
    metadata = fields.get(manifest_keys.USER_METADATA, {})
    if not isinstance(metadata, dict):
        raise TypeError(f"expected a JSON object as its metadata, got {type(metadata).__name__}")
    return ManifestHeader(get_snapshot_name(os.path.basename(path)), sequence, timestamp, nbytes, metadata)


def _validate_format_version(fields: Mapping[str, Any], path: str) -> None:
    version = fields.get(manifest_keys.FORMAT_VERSION)
    if isinstance(version, int) and version > VERSION:
        raise SurgeryError(
            f"{path} has store format {version}, and this ckptsurgeon reads up to format {VERSION}.",
            "Upgrade ckptsurgeon.",
        )


@contextmanager
def _wrap_parse_errors(path: str) -> Iterator[None]:
    """Re-raise any error from parsing the manifest `path` as `CorruptManifestError`."""
    try:
        with translate_parse_errors(path, "the manifest"):
            yield
    except SurgeryError as error:
        raise CorruptManifestError(
            str(error).partition("\n")[0], "Only this snapshot is affected. Delete it, and use another snapshot."
        ) from error
