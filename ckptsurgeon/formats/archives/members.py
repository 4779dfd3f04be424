"""The files in an archive as byte sources. They are read in place, or from a temporary file if compressed."""

import bz2
import gzip
import lzma
import os
import posixpath
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_os_errors
from ckptsurgeon.formats.zip.reader import ZipRecord, read_zip_directory
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.location import DirectoryFiles, is_safe_relative_path
from ckptsurgeon.tensors.byte_sources import ByteRange, ByteSource, SourceReader, read_with_readahead
from ckptsurgeon.tensors.checksums import ChecksummedSource

_CODECS: dict[bytes, Callable[..., Any]] = {  # by the first byte of the compressed file
    b"\x1f": gzip.open,
    b"B": bz2.open,
    b"\xfd": lzma.open,
    b"\x28": zstd.open,
}
_CHUNK_BYTES = 4 << 20
_GZIP_LEVEL = 1  # weights hardly compress, and higher levels take several times as long


def list_zip_members(source: ByteSource) -> DirectoryFiles:
    def open_member(name: str, record: ZipRecord) -> ByteSource:
        record.path = f"{source.path}/{name}"
        content = ChecksummedSource(record, record.crc, "its content") if record.crc else record
        if record.read_unit == 1:  # not compressed
            return content
        # A checkpoint needs random access, and a deflated stream is sequential.
        return _copy_to_temporary_file(SourceReader(content), record.path, source.size)

    files = {
        name: cache(partial(open_member, name, record))
        for name, record in read_zip_directory(source).items()
        if not name.endswith("/")
    }
    return _normalize_and_filter_members(files, source.path)


class _HeaderCursor(SourceReader):
    """The file object for `tarfile`, which would otherwise read any size that an extended header declares."""

    _total_bytes = 0

    def read(self, size: int = -1) -> bytes:
        self._total_bytes += size if size >= 0 else self.source.size
        limits.validate_limit(self._total_bytes, limits.MAX_HEADER_BYTES, "bytes of tar headers", self.source.path)
        return super().read(size)


def list_tar_members(source: ByteSource) -> DirectoryFiles:
    def open_member(info: tarfile.TarInfo) -> ByteSource:
        if info.issparse():
            raise SurgeryError(
                f"{source.path} stores {escape_control_characters(info.name)} as a sparse file, "
                "which is not supported.",
                "Unpack it first.",
            )
        content = ByteRange(source, info.offset_data, info.size)
        content.path = f"{source.path}/{posixpath.normpath(info.name)}"
        return content

    def raise_dangling_link_error(name: str) -> ByteSource:
        raise SurgeryError(
            f"{source.path} stores {escape_control_characters(name)} as a link whose target is not in the archive.",
            "Pack it again with `tar -h`.",
        )

    files: dict[str, Callable[[], ByteSource]] = {}
    links: dict[str, str] = {}
    try:
        with tarfile.open(fileobj=_HeaderCursor(source), mode="r:") as archive:  # type: ignore[call-overload]
            for file_count, info in enumerate(archive, 1):
                limits.validate_limit(file_count, limits.MAX_ZIP_RECORDS, "files in an archive", source.path)
                name = posixpath.normpath(info.name)
                if info.isreg():
                    files[name] = partial(open_member, info)
                elif info.islnk() or info.issym():
                    base_directory = posixpath.dirname(name) if info.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(base_directory, info.linkname))
            end = archive.offset
    except (tarfile.TarError, OSError, ValueError, LookupError, RecursionError) as error:
        raise build_corruption_error(source.path, f"its tar headers are truncated or unreadable ({error})") from error
    # `tarfile` treats any unreadable header as the end of the archive, which would silently drop the later files.
    if source.read(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise build_corruption_error(source.path, f"its tar headers are truncated or unreadable at byte {end:,}")
    linked_files = {name: files.get(target, partial(raise_dangling_link_error, name)) for name, target in links.items()}
    return _normalize_and_filter_members(files | linked_files, source.path)


def _normalize_and_filter_members(files: DirectoryFiles, label: str) -> DirectoryFiles:
    """Normalise the names of `files`, and omit macOS attribute files and paths outside the archive's root."""
    max_name_length = max((len(segment) for name in files for segment in name.split("/")), default=0)
    limits.validate_limit(max_name_length, limits.MAX_FILE_NAME_LENGTH, "characters in a file's name", label)
    normalized_files = {normalize_path(name): opener for name, opener in files.items()}
    return {
        name: opener
        for name, opener in normalized_files.items()
        if is_safe_relative_path(name) and "/._" not in f"/{name}"
    }


def normalize_path(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


class _StreamCursor(SourceReader):
    def read(self, size: int = -1) -> bytes:
        end = self.source.size
        content = read_with_readahead(self.source, self.offset, end if size < 0 else size, end)
        self.offset += len(content)
        return content


def decompress_file(source: ByteSource) -> ByteSource:
    """Return the decompressed content of `source`, a gzip, bzip2, xz or Zstandard file."""
    with _CODECS[source.read(0, 1)](_StreamCursor(source)) as stream:
        return _copy_to_temporary_file(stream, source.path, source.size)


def open_compressor(first_byte: bytes, file: IO[bytes]) -> Any:
    """Open a stream that writes to `file` in the compression format whose files start with `first_byte`."""
    if _CODECS[first_byte] is gzip.open:  # without a name and a time, the same input produces the same bytes
        return gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
    return _CODECS[first_byte](file, "wb")


def _copy_to_temporary_file(stream: Any, label: str, compressed_size: int) -> ByteSource:
    """Copy `stream` to a temporary file. `compressed_size` bounds the size that is plausible for it."""

    def read_chunk() -> bytes:
        try:
            return bytes(stream.read(_CHUNK_BYTES))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise build_corruption_error(label, f"it cannot be decompressed ({error})") from error

    def write_content(file: IO[bytes]) -> None:
        for chunk in iter(read_chunk, b""):
            file.write(chunk)
            limits.validate_declared_size(file.tell(), compressed_size, label)

    return write_temporary_file(write_content, label, "unpack")


def write_temporary_file(write_content: Callable[[IO[bytes]], None], label: str, action: str) -> ByteSource:
    """Call `write_content` on a temporary file, which is deleted when the returned source is garbage-collected.

    Error messages name `action` and `label`.
    """
    with translate_os_errors(f"{action} {label} into {tempfile.gettempdir()}, which TMPDIR sets"):
        descriptor, path = tempfile.mkstemp(prefix="ckptsurgeon-")
        try:
            with open(descriptor, "wb") as file:
                write_content(file)
            source = LocalFile(path, label)
        except BaseException:
            os.unlink(path)
            raise
    if source.descriptor is None:
        weakref.finalize(source, _delete_file, path)
    else:  # an unlinked file is readable through its descriptor, and is freed even if the process is killed
        os.unlink(path)
    return source


def _delete_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
