"""The records of a zip archive as byte sources. `zipfile` parses the directory, and records are read by offset."""

import struct
import threading
import zipfile
from collections import Counter
from typing import IO, Any, cast

import numpy as np
from zlib_ng import zlib_ng

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, build_corruption_error
from ckptsurgeon.tensors.byte_sources import Array, ByteSource, RemoteSpan, SourceReader, read_with_readahead

_INFLATE_STEP = 4 << 20
_RAW_DEFLATE_WBITS = -15  # a negative window size selects a stream without a zlib header
_COMPRESSED_READ_BYTES = 1 << 16
_LOCAL_HEADER_BYTES = 30  # the fixed-size fields
_MAX_LOCAL_HEADER_BYTES = 128  # without the name, and with torch's padding


class _DirectoryCursor(SourceReader):
    """The file object for `zipfile`. It applies the limits before `zipfile` parses the directory."""

    def read(self, size: int = -1) -> bytes:
        limits.validate_limit(
            min(size, self.source.size), limits.MAX_HEADER_BYTES, "bytes of zip directory", self.source.path
        )
        content = super().read(size)
        limits.validate_limit(content.count(b"PK\x01\x02"), limits.MAX_ZIP_RECORDS, "zip records", self.source.path)
        return content


def read_zip_directory(source: ByteSource) -> dict[str, ZipRecord]:
    try:
        infos = zipfile.ZipFile(cast(IO[bytes], _DirectoryCursor(source))).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise build_corruption_error(
            source.path, "its zip directory, at the end of the file, is truncated or unreadable"
        ) from error
    stored_size = sum(info.compress_size for info in infos)
    if stored_size > source.size:
        raise build_corruption_error(
            source.path, f"its records declare {stored_size:,} bytes, but the file has {source.size:,}"
        )
    limits.validate_declared_size(sum(info.file_size for info in infos), source.size, source.path)
    records = {info.filename: ZipRecord(source, info) for info in infos}
    if len(records) < len(infos):
        [(name, count)] = Counter(info.filename for info in infos).most_common(1)
        raise build_corruption_error(source.path, f"{count} of its records have the same name, {name!r}")
    return records


class ZipRecord(ByteSource):
    """The uncompressed bytes of one record. Its local header, which locates them, is read on first use."""

    def __init__(self, archive: ByteSource, info: zipfile.ZipInfo) -> None:
        self.path = archive.path
        self.size = info.file_size
        self.crc = info.CRC
        self._archive = archive
        self._info = info
        self._data_offset = -1  # until the local header is read
        self._inflater: _Inflater | None = None
        if info.compress_type != zipfile.ZIP_STORED:
            self.read_unit = _INFLATE_STEP

    def _get_data_offset(self) -> int:
        """Return the offset of the record's data in the archive. The first call reads the local header."""
        if self._data_offset < 0:
            info = self._info
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                cause = "is encrypted" if info.flag_bits & 1 else f"uses the compression method {info.compress_type}"
                raise SurgeryError(
                    f"The record {info.filename!r} of {self.path} {cause}, which torch cannot read.",
                    "Unzip it, and zip it again without encryption or compression.",
                )
            header = self._archive.read(info.header_offset, _LOCAL_HEADER_BYTES) if info.header_offset >= 0 else b""
            if len(header) < _LOCAL_HEADER_BYTES or not header.startswith(b"PK\x03\x04"):
                raise build_corruption_error(
                    self.path, f"its record {info.filename!r} has no header at byte {info.header_offset:,}"
                )
            name_size, extra_size = struct.unpack_from("<HH", header, 26)
            start = info.header_offset + _LOCAL_HEADER_BYTES + name_size + extra_size
            is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
            if start + info.compress_size > self._archive.size or (not is_deflated and info.compress_size != self.size):
                raise build_corruption_error(self.path, f"its record {info.filename!r} is truncated")
            if is_deflated:
                self._inflater = _Inflater(self._archive, info.filename, start, start + info.compress_size)
            self._data_offset = start
        return self._data_offset

    def read_into(self, out: Array, offset: int) -> None:
        start = self._get_data_offset()
        if self._inflater is None:
            self._archive.read_into(out, start + offset)
        else:
            self._inflater.read_into(out, offset)

    def read(self, offset: int, size: int) -> bytes:
        start = self._get_data_offset()
        if self._inflater:
            return super().read(offset, size)
        return self._archive.read(start + offset, min(size, self.size - offset))

    def locate_in_local_file(self) -> tuple[ByteSource, int] | None:
        start = self._get_data_offset()
        location = None if self._inflater else self._archive.locate_in_local_file()
        if location is None:
            return None
        file, archive_offset = location
        return file, archive_offset + start

    def get_range_span(self, offset: int, size: int) -> RemoteSpan | None:
        info = self._info
        if info.compress_type != zipfile.ZIP_STORED:
            offset = 0
            size = info.compress_size
        return self._archive.get_range_span(
            info.header_offset + offset, _MAX_LOCAL_HEADER_BYTES + len(info.filename) + size
        )

    def validate_readable(self) -> None:
        self._archive.validate_readable()
        self._get_data_offset()


class _Inflater:
    """Random access to a deflated stream. The decompressor's state is saved every `_INFLATE_STEP` bytes of output."""

    def __init__(self, archive: ByteSource, name: str, start: int, stop: int) -> None:
        self._name = name
        self._archive = archive
        self._stop = stop
        # For each step: the decompressor's state at its start, and the offset of the next compressed byte.
        self._seek_points: list[tuple[Any, int]] = [(None, start)]
        self._lock = threading.Lock()

    def read_into(self, out: Array, offset: int) -> None:
        with self._lock:
            step = min(offset // _INFLATE_STEP, len(self._seek_points) - 1)
            while out.size:
                skip_size = offset - step * _INFLATE_STEP
                inflate_size = min(_INFLATE_STEP, skip_size + out.size)
                chunk = np.frombuffer(self._inflate_step(step, inflate_size), np.uint8)[skip_size:]
                out[: chunk.size] = chunk
                out = out[chunk.size :]
                offset += chunk.size
                step += 1

    def _inflate_step(self, step: int, size: int) -> bytearray:
        """Return the first `size` bytes of step `step`. Completing a new step saves the state for the next one."""
        saved_state, input_offset = self._seek_points[step]
        state = zlib_ng.decompressobj(_RAW_DEFLATE_WBITS) if saved_state is None else saved_state.copy()
        content = bytearray()
        while len(content) < size:
            compressed = state.unconsumed_tail
            if not compressed:
                compressed = read_with_readahead(self._archive, input_offset, _COMPRESSED_READ_BYTES, self._stop)
                input_offset += len(compressed)
            try:
                chunk = state.decompress(compressed, size - len(content))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise build_corruption_error(
                    self._archive.path, f"the deflated record {self._name!r} cannot be decompressed ({error})"
                ) from error
            if not chunk and (state.eof or not compressed):
                raise build_corruption_error(self._archive.path, f"the deflated record {self._name!r} is truncated")
            content += chunk
        if size == _INFLATE_STEP and step + 1 == len(self._seek_points):
            self._seek_points.append((state, input_offset))
        return content
