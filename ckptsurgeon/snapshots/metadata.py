"""The JSON data that a user records with a snapshot, such as its step and its loss."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError

_MAX_METADATA_BYTES = 1 << 20  # as JSON; a listing reads the metadata of every snapshot
_MAX_ARRAY_ELEMENTS = _MAX_METADATA_BYTES // 2  # an element takes at least one digit and a separator
_SIZE_HINT = "Record large values in the snapshot itself, as with a dict in also=[...]."


def normalize_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of `metadata` as a store would read it back. Tensors and NumPy values become numbers or lists."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise SurgeryError(
            f"metadata must be a dict, got {type(metadata).__name__}.", 'Pass a dict such as {"step": 10, "loss": 0.5}.'
        )
    content = json.dumps(_to_json_value(metadata, "metadata", 0))
    if len(content) > _MAX_METADATA_BYTES:
        raise SurgeryError(
            f"metadata has {len(content):,} bytes as JSON, expected at most {_MAX_METADATA_BYTES:,}.", _SIZE_HINT
        )
    normalized: dict[str, Any] = json.loads(content)
    return normalized


def _to_json_value(value: Any, path: str, depth: int) -> Any:
    """Convert `value` to JSON types. `path` is the expression that names it in an error message."""
    if depth > limits.MAX_NESTING_DEPTH:
        raise SurgeryError(f"metadata has more than {limits.MAX_NESTING_DEPTH} levels of nesting, or contains itself.")
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise SurgeryError(
                    f"{path} has the key {key!r}, but JSON keys must be strings.", "Convert it with str()."
                )
        return {key: _to_json_value(child, f"{path}[{key!r}]", depth + 1) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_value(child, f"{path}[{index}]", depth + 1) for index, child in enumerate(value)]
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return _to_json_value(_convert_array(value, path), path, depth + 1)
    raise SurgeryError(
        f"{path} has the type {type(value).__name__}, which is not JSON data.",
        "Use strings, numbers, booleans, None, tensors, lists and dicts.",
    )


def _convert_array(array: Any, path: str) -> Any:
    """Return the tensor or NumPy value `array` as a number or as nested lists."""
    if math.prod(array.shape) > _MAX_ARRAY_ELEMENTS:
        raise SurgeryError(
            f"{path} has the shape {tuple(array.shape)}, expected at most {_MAX_ARRAY_ELEMENTS:,} elements.", _SIZE_HINT
        )
    try:
        return array.tolist()
    except RuntimeError as error:  # a sparse, sharded or meta tensor
        raise SurgeryError(f"{path} cannot be converted to JSON data: {error}", "Pass a Python number.") from error
