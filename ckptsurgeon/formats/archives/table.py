"""The archive formats, recognised by their first bytes. Their reader and writer are imported on first use."""

import re
from collections.abc import Callable
from dataclasses import replace

from ckptsurgeon.formats.format import Format
from ckptsurgeon.formats.huggingface.weights_files import SHARD_FORMATS
from ckptsurgeon.formats.zip.reader import read_zip_directory
from ckptsurgeon.storage.location import Location, LocationReader
lazy from ckptsurgeon.formats.archives import reader, writer

# The records of a torch file, and of torch.export and torch.package archives, which contain no checkpoint file.
_TORCH_RECORD = re.compile(r"([^/]*/)?(data\.pkl|archive_format|\.data/version|model\.json)")


def _is_zip(location: Location) -> bool:
    header = location.first_bytes
    if not header.startswith(b"PK\x03\x04"):
        return False
    name_size = int.from_bytes(header[26:28], "little")
    first_name = header[30 : 30 + name_size].decode("latin-1")
    # A torch file usually starts with its pickle, so this test avoids reading its zip directory twice.
    if _TORCH_RECORD.fullmatch(first_name):
        return False
    return not any(_TORCH_RECORD.fullmatch(name) or name.endswith(".npy") for name in read_zip_directory(location.file))


def _is_tar(location: Location) -> bool:
    return location.first_bytes[257:262] == b"ustar"


def _build_archive_format(
    name: str, recognizes: Callable[[Location], bool], read: LocationReader, *suffixes: str
) -> Format:
    return Format(
        name,
        recognizes,
        lambda location: replace(read(location), format=name),
        write=lambda index, request: writer.plan_archive(index, request),
        suffixes=suffixes,
    )


_UNCOMPRESSED_FORMATS = [
    _build_archive_format("zip archive", _is_zip, lambda location: reader.read_zip(location), ".zip"),
    _build_archive_format("tar archive", _is_tar, lambda location: reader.read_tar(location), ".nemo"),
]
# In the order of the main table: safetensors, then archives, then torch files.
_COMPRESSIBLE_FORMATS = [SHARD_FORMATS[0], *_UNCOMPRESSED_FORMATS, *SHARD_FORMATS[1:]]
FORMATS = [
    *_UNCOMPRESSED_FORMATS,
    _build_archive_format(
        "compressed file",
        lambda location: re.match(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd", location.first_bytes) is not None,
        lambda location: reader.read_compressed_file(location, _COMPRESSIBLE_FORMATS),
    ),
]
