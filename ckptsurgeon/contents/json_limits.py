"""The limits on JSON text, which are checked before it is parsed."""

from ckptsurgeon import limits
from ckptsurgeon.tensors.byte_sources import ByteSource


def validate_json_size(content: bytes, path: str) -> None:
    limits.validate_limit(len(content), limits.MAX_HEADER_BYTES, "bytes of JSON", path)
    # Counted before parsing, since `[],[],...` uses 30 times its size in memory once parsed.
    value_count = content.count(b",") + 2 * (content.count(b"[") + content.count(b"{"))
    limits.validate_limit(value_count, limits.MAX_JSON_VALUES, "JSON values", path)


def read_json_bytes(source: ByteSource) -> bytes:
    """Read the JSON file `source`, and raise if it exceeds the limits."""
    limits.validate_limit(source.size, limits.MAX_HEADER_BYTES, "bytes of JSON", source.path)
    content = source.read(0, source.size)
    validate_json_size(content, source.path)
    return content
