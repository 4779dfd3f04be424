"""Parsing and serialising the JSON of headers, indexes, configs and manifests, within the size limits."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.json_limits import validate_json_size
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.tensors.byte_sources import ByteSource


def parse_json_object(content: bytes, path: str) -> dict[str, Any]:
    """Parse `content` as a JSON object. Raises `ValueError` for any other content, and for duplicate keys."""
    validate_json_size(content, path)
    try:
        value = json.loads(content, object_pairs_hook=_build_dict_with_unique_keys)
    except RecursionError:
        raise limits.build_limit_error(limits.MAX_NESTING_DEPTH, "levels of nesting", path) from None
    if not isinstance(value, dict):
        raise ValueError(f"it is not a JSON object, but a value of type {type(value).__name__}")
    return value


def _build_dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {duplicate_key!r} occurs twice")
    return result


def read_json_object(source: ByteSource) -> dict[str, Any]:
    limits.validate_limit(source.size, limits.MAX_HEADER_BYTES, "bytes of JSON", source.path)
    try:
        return parse_json_object(source.read(0, source.size), source.path)
    except ValueError as error:
        raise SurgeryError(
            f"{source.path} is not valid JSON: {error}.", "Repair the file, or download it again."
        ) from error


def dump_json(content: Mapping[str, Any], indent: int | None = 2) -> bytes:
    """Serialise `content` as a JSON file. Raises if the result exceeds the limits for reading it back."""
    encoded = (json.dumps(content, indent=indent) + "\n").encode()
    with limits.translate_output_limit_errors("Save fewer tensors or less metadata in one file."):
        validate_json_size(encoded, "")
    return encoded
