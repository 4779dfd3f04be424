"""Parses the header of a GGUF file.

gguf's own reader needs a local path, takes seconds for a vocabulary, and trusts the counts that a file declares.
"""

import struct
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, build_corruption_error, translate_parse_errors
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.lazy import Shape

_MAGIC_BYTES = 4
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MIN_READ_BYTES = 1 << 16
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorInfo(NamedTuple):
    name: str
    shape: Shape  # in torch's order, which is the reverse of the file's
    type_id: int
    offset: int  # from `GgufHeader.data_start`


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    data_start: int
    source: ByteSource


@pause_gc()
def read_header(source: ByteSource) -> GgufHeader:
    parser = _HeaderParser(source)
    with translate_parse_errors(source.path, "its GGUF header"):
        parser.read_bytes(_MAGIC_BYTES)
        _validate_version(parser.read_bytes(4), source.path)
        tensor_count = parser.read_number("Q")
        key_count = parser.read_number("Q")
        limits.validate_limit(tensor_count + key_count, limits.MAX_ENTRIES, "tensors and metadata keys", source.path)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = parser.read_string()
            if key in metadata:
                raise ValueError(f"the metadata key {key!r} occurs twice")
            metadata[key] = parser.read_values(parser.read_number("I"), 1)[0]
        tensors = [parser.read_tensor_info() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment is {alignment!r}, expected a power of two")
        for info in tensors:
            if info.offset % alignment:
                raise ValueError(f"tensor {info.name!r} has the offset {info.offset}, not a multiple of {alignment}")
    return GgufHeader(metadata, tensors, parser.offset + -parser.offset % alignment, source)


def _validate_version(field: bytes, path: str) -> None:
    if int.from_bytes(field, "big") in _VERSIONS:
        raise SurgeryError(
            f"{path} is a big-endian GGUF file, and only little-endian ones can be read.",
            "Use the little-endian file, or convert a copy with: gguf-convert-endian FILE little",
        )
    version = int.from_bytes(field, "little")
    if version not in _VERSIONS:
        raise SurgeryError(f"{path} has GGUF version {version}, expected 2 or 3.", "Use another copy of the model.")


class _HeaderParser:
    """Reads consecutive fields. Each count is checked against the limits before its items are read."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._buffer = b""
        self._value_count = 0
        self.offset = 0

    def read_bytes(self, size: int) -> bytes:
        stop = self.offset + size
        if stop > len(self._buffer):
            self._extend_buffer(stop)
        content = self._buffer[self.offset : stop]
        self.offset = stop
        return content

    def _extend_buffer(self, min_size: int) -> None:
        """Read at least up to `min_size`. The header's size is not stored, so the buffer grows geometrically."""
        source = self._source
        if min_size > source.size:
            raise build_corruption_error(
                source.path, f"its GGUF header needs {min_size:,} bytes, but the file has {source.size:,}"
            )
        limits.validate_limit(min_size, limits.MAX_HEADER_BYTES, "bytes of header", source.path)
        size = min(max(min_size, 2 * len(self._buffer), _MIN_READ_BYTES), limits.MAX_HEADER_BYTES)
        self._buffer += source.read(len(self._buffer), size - len(self._buffer))

    def read_number(self, code: str) -> int:
        """Read an unsigned integer with the `struct` format character `code`."""
        return int.from_bytes(self.read_bytes(struct.calcsize(code)), "little")

    def read_string(self, errors: str = "strict") -> str:
        return self.read_bytes(self.read_number("Q")).decode(errors=errors)

    def read_values(self, type_id: int, count: int, depth: int = 0) -> list[Any]:
        """Read `count` metadata values of the type `type_id`, inside `depth` arrays."""
        self._value_count += count
        limits.validate_limit(self._value_count, limits.MAX_JSON_VALUES, "metadata values", self._source.path)
        limits.validate_limit(depth, limits.MAX_NESTING_DEPTH, "levels of nested arrays", self._source.path)
        if type_id == _STRING_TYPE:  # a byte-level token may be invalid UTF-8
            return [self.read_string("backslashreplace") for _ in range(count)]
        if type_id == _ARRAY_TYPE:
            return [self.read_values(self.read_number("I"), self.read_number("Q"), depth + 1) for _ in range(count)]
        if type_id not in _STRUCT_CODES:
            raise ValueError(f"a metadata value has the unknown type {type_id}")
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[type_id]}")
        return list(layout.unpack(self.read_bytes(layout.size)))

    def read_tensor_info(self) -> TensorInfo:
        name = self.read_string()
        dim_count = self.read_number("I")
        limits.validate_limit(dim_count, limits.MAX_DIMENSIONS, "dimensions", self._source.path)
        sizes = [self.read_number("Q") for _ in range(dim_count)]
        return TensorInfo(name, tuple(reversed(sizes)), type_id=self.read_number("I"), offset=self.read_number("Q"))
