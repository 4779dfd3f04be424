"""The safetensors metadata in which torch's `HuggingFaceStorageWriter` records the offsets of each block."""

import json
from collections.abc import Iterable, Mapping

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.pickles.known_types import as_shape
from ckptsurgeon.storage import json_files
from ckptsurgeon.tensors.lazy import Shape

SHARDING_INFO = "DCP_SHARDING_INFO"
_SAVED_OFFSETS = "saved_offsets"


def parse_saved_offsets(metadata: Mapping[str, str], path: str) -> dict[str, Shape]:
    """Return the offsets by tensor name, from the `metadata` of the file `path`."""
    with translate_parse_errors(path, f"its metadata {SHARDING_INFO}"):
        records = json_files.parse_json_object(metadata[SHARDING_INFO].encode(), path)
        return {name: as_shape(record[_SAVED_OFFSETS]) for name, record in records.items()}


def update_saved_offsets(index: Index, names: Iterable[str]) -> Mapping[str, str]:
    """Return the metadata for a file with the tensors `names`. torch needs offsets for each name and dimension."""
    if not index.metadata.get(SHARDING_INFO):
        return index.metadata
    input_offsets = parse_saved_offsets(index.metadata, index.label)
    records = {name: {_SAVED_OFFSETS: _derive_tensor_offsets(index, name, input_offsets)} for name in names}
    return {**index.metadata, SHARDING_INFO: json.dumps(records)}


def _derive_tensor_offsets(index: Index, name: str, input_offsets: Mapping[str, Shape]) -> Shape:
    shape = index.shapes[name]
    lineage = index.lineages[name]
    block_names = [origin for origin in lineage.original_names if any(input_offsets.get(origin, ()))]
    if not block_names:
        return (0,) * len(shape)
    if lineage.original_name is None or index.original.shapes[lineage.original_name] != shape:
        raise SurgeryError(
            f"Cannot change the shape of {escape_control_characters(block_names[0])}: "
            f"{index.label} contains only one rank's block of that tensor.",
            "Pass the directory with the files of all ranks.",
        )
    return input_offsets[lineage.original_name]
