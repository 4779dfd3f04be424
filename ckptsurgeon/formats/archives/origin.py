"""The archive that an index was read from, recorded so that a save can repack it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.tensors.byte_sources import ByteSource


class CheckpointMember(NamedTuple):
    path: str  # in the archive; empty for the content of a compressed file
    content: Index


@dataclass(frozen=True)
class ArchiveOrigin:
    kind: Literal["tar", "zip", "file"]
    source: ByteSource  # after decompression
    checkpoints: Mapping[str, CheckpointMember]  # by name prefix; a single checkpoint's names have no prefix
    other_files: list[str] = field(default_factory=list)
    compression: bytes = b""  # the first byte of the compressed file


@dataclass(frozen=True)
class ArchiveIndex(Index):
    archive: ArchiveOrigin | None = None


def attach_archive(index: Index, archive: ArchiveOrigin) -> ArchiveIndex:
    fields = {name: getattr(index, name) for name in Index.__dataclass_fields__}
    return ArchiveIndex(**fields, archive=archive)


def get_archive(index: Index) -> ArchiveOrigin | None:
    return index.archive if isinstance(index, ArchiveIndex) else None
