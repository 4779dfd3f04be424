"""safetensors files. The library exposes no offsets and cannot stream, so this module reads and writes the header."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

lazy from safetensors import SafetensorError, safe_open

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry, TieMarker
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.json_limits import validate_json_size
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.format import Format
from ckptsurgeon.formats.pickles.known_types import as_shape, as_size
from ckptsurgeon.formats.saved_offsets import update_saved_offsets
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.file_reader import LocalFile, get_file_stamp
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.storage.writer import DISK_BLOCK_SIZE, Output, find_local_file_offset
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.dtypes import DTYPES_BY_CODE, DTYPES_BY_NAME, UINT8
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor
from ckptsurgeon.text import format_byte_size, format_count

_LENGTH_BYTES = 8  # the file starts with the length of its header
_MIN_SHARED_BYTES = 1 << 20  # sharing fewer bytes with the source does not justify padding the header
_F4_PAIRS = DTYPES_BY_NAME["float4_e2m1fn_x2"]  # torch counts pairs of elements where safetensors counts nibbles


class SafetensorsOrigin(NamedTuple):
    """The `TensorEntry.format_details` of a tensor that was read from a safetensors file."""

    sort_key: int  # sort key for the order of the file's data, which a save retains so that disk blocks can be shared
    implied: bool = False  # the file has no tensor of this name, only metadata that ties it to another tensor


class SafetensorsHeader(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    source: ByteSource


def _read_file(source: ByteSource) -> Index:
    index = build_index([read_header(source)], source.path)
    limits.validate_declared_size(index.nbytes, source.size, source.path)
    return index


@pause_gc()
def read_header(source: ByteSource) -> SafetensorsHeader:
    header_size = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    limits.validate_limit(header_size, limits.MAX_HEADER_BYTES, "bytes of header", source.path)
    data_start = _LENGTH_BYTES + header_size
    if data_start > source.size:
        raise build_corruption_error(
            source.path, f"it is truncated within its header, at {source.size:,} of {data_start:,} bytes"
        )
    with translate_parse_errors(source.path, "its header"):
        header = json_files.parse_json_object(source.read(_LENGTH_BYTES, header_size), source.path)
        metadata = header.pop("__metadata__", None) or {}
        for key, text in metadata.items():
            if not isinstance(text, str):
                raise ValueError(f"the metadata key {key!r} has a value of type {type(text).__name__}, expected str")
        tensors = {name: _parse_tensor(name, fields, source, data_start) for name, fields in header.items()}
    _validate_data_layout(tensors, data_start, source)
    return SafetensorsHeader(tensors, metadata, source)


def _parse_tensor(name: str, fields: Mapping[str, Any], source: ByteSource, data_start: int) -> StoredTensor:
    if fields["dtype"] not in DTYPES_BY_CODE:
        raise ValueError(f"tensor {name!r} has the unknown dtype {fields['dtype']!r}")
    dtype = DTYPES_BY_CODE[fields["dtype"]]
    shape = as_shape(fields["shape"])
    start, stop = map(as_size, fields["data_offsets"])
    if dtype.code == "F4" and shape and shape[-1] % 2 == 0:
        dtype = _F4_PAIRS
        shape = (*shape[:-1], shape[-1] // 2)
    data = StoredTensor(dtype, shape, source, data_start + start)
    if data.nbytes != stop - start or data.nbytes >= 1 << 63:
        raise ValueError(f"tensor {name!r} has {stop - start:,} bytes, but its shape {shape} requires {data.nbytes:,}")
    return data


def _validate_data_layout(tensors: Mapping[str, StoredTensor], data_start: int, source: ByteSource) -> None:
    """Raise unless `tensors` cover the bytes from `data_start` to the end of `source` exactly once."""
    end = data_start
    for start, nbytes in sorted((data.offset, data.nbytes) for data in tensors.values()):
        if start != end:
            raise build_corruption_error(
                source.path, f"its tensors overlap or have gaps: one starts at byte {start:,}, expected {end:,}"
            )
        end += nbytes
    if end > source.size:
        raise build_corruption_error(
            source.path, f"it is truncated, at {format_byte_size(source.size)} of {format_byte_size(end)}"
        )
    if end < source.size:
        raise build_corruption_error(
            source.path, f"it has {format_count(source.size - end, 'extra byte')} after its last tensor"
        )


@pause_gc()
def build_index(headers: Sequence[SafetensorsHeader], label: str) -> Index:
    """Build one index from the `headers` of a file or of all shards of a directory, since a tie may span shards."""
    tensors: dict[str, LazyTensor] = {}
    metadata: dict[str, str] = {}
    data_order: list[str] = []
    for header in headers:
        tensors.update(header.tensors)
        metadata.update(header.metadata)
        data_order += _sort_names_by_offset(header.tensors)
    data_indices = {name: data_index for data_index, name in enumerate(data_order)}
    aliases = _find_aliases(metadata, tensors)
    ties = _build_tie_markers(aliases, tensors)
    entries = {
        name: TensorEntry(data, ties.get(name), SafetensorsOrigin(data_indices[name])) for name, data in tensors.items()
    }
    for alias, target in aliases.items():
        if alias not in tensors:
            entries[alias] = TensorEntry(
                tensors[target], ties[target], SafetensorsOrigin(data_indices[target], implied=True)
            )
    return Index(
        entries,
        label,
        FORMAT.name,
        metadata={key: text for key, text in metadata.items() if key not in aliases},
        file_checks=[partial(_get_library_error, header.source) for header in headers],
    )


def _sort_names_by_offset(tensors: Mapping[str, StoredTensor]) -> list[str]:
    return sorted(tensors, key=lambda name: tensors[name].offset)


def _find_aliases(metadata: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Return the items of `metadata` that record a tie, as `metadata[alias] = target`.

    The library's `save_model` writes such an item and omits the alias's tensor. This module writes the same item, but
    stores the tensor under both names.
    """
    return {
        alias: target
        for alias, target in metadata.items()
        if target in tensors and alias != target and (alias in tensors or "." in alias)
    }


def _build_tie_markers(aliases: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> dict[str, TieMarker]:
    """Return the marker of each alias and target in `aliases`. A name that is both has its marker as a target."""
    copies_by_target: dict[str, list[LazyTensor]] = {}
    for alias, target in aliases.items():
        copies = copies_by_target.setdefault(target, [])
        if alias in tensors and alias not in copies_by_target:
            copies.append(tensors[alias])
    markers = {
        target: TieMarker([tensors[target], *copies] if copies else ()) for target, copies in copies_by_target.items()
    }
    return {alias: markers[target] for alias, target in aliases.items()} | markers


def _get_library_error(source: ByteSource) -> str | None:
    """Return the error that the safetensors library raises for `source`, or None.

    Users load with the library, which is stricter than `read_header` about the header's JSON.
    """
    file, _ = source.locate_in_local_file() or (None, 0)
    # The library opens by path, so the path must still refer to the file that was read.
    if not isinstance(file, LocalFile) or get_file_stamp(file.absolute_path) != file.stamp:
        return None
    try:
        with safe_open(file.absolute_path, framework="numpy"):
            return None
    except (SafetensorError, OSError) as error:
        return f"the safetensors library cannot load {source.path}: {error}"


def get_tensors_and_aliases(index: Index) -> tuple[dict[str, TensorEntry], dict[str, str]]:
    """Return the tensors of `index` to write, and the metadata that maps each alias to its target.

    An alias whose tensor the input omitted is omitted again.
    """
    _validate_storable_tensors(index)
    # Ties are grouped by their `TieMarker` without comparing bytes. The reader of the metadata verifies them.
    ties = Ties.from_identities((name, entry.tie) for name, entry in index.tensors.items() if entry.tie is not None)
    aliases = {}
    omitted_names = set()
    for names in ties.groups:
        implied_names = [name for name in names if _is_implied_alias(name, index.tensors[name])]
        target = next((name for name in names if name not in implied_names), names[0])
        for name in names:
            if name in (target, "format") or name in index.metadata:
                continue
            aliases[name] = target
            if name in implied_names and index.tensors[name].data is index.tensors[target].data:
                omitted_names.add(name)
    return {name: entry for name, entry in index.tensors.items() if name not in omitted_names}, aliases


def _is_implied_alias(name: str, entry: TensorEntry) -> bool:
    return "." in name and isinstance(entry.format_details, SafetensorsOrigin) and entry.format_details.implied


def _validate_storable_tensors(index: Index) -> None:
    """Raise for a tensor of `index` whose dtype or name safetensors cannot store."""
    for name, entry in index.tensors.items():
        if (
            entry.data.dtype.code is None
            or (entry.data.dtype is _F4_PAIRS and not entry.data.shape)
            or name == "__metadata__"
        ):
            raise SurgeryError(
                f"safetensors cannot store {escape_control_characters(name)} as {entry.data.dtype}.",
                "Drop it, or save as .pth.",
            )


def plan_file(index: Index) -> Output:
    tensors, aliases = get_tensors_and_aliases(index)
    output = plan_tensors(tensors, {**update_saved_offsets(index, tensors), **aliases})
    with limits.translate_output_limit_errors("Drop some names of its ties."):
        limits.validate_declared_size(index.nbytes, output.size, "")
    return output


@pause_gc()
def plan_tensors(tensors: Mapping[str, TensorEntry], metadata: Mapping[str, str]) -> Output:
    """Plan a file of `tensors` and `metadata`. Wider dtypes come first, as in the library, to align each tensor."""
    retains_order = all(isinstance(entry.format_details, SafetensorsOrigin) for entry in tensors.values())
    data_order = sorted(
        tensors,
        key=lambda name: (-tensors[name].data.dtype.itemsize, retains_order and tensors[name].format_details.sort_key),
    )
    offsets = {}  # relative to the start of the data
    data_size = 0
    for name in data_order:
        offsets[name] = data_size
        data_size += tensors[name].data.nbytes
    header = _encode_header(tensors, offsets, metadata)
    header += b" " * _compute_header_padding(_LENGTH_BYTES + len(header), tensors, offsets)
    with limits.translate_output_limit_errors("Save it as a directory with shards, or save fewer tensors."):
        validate_json_size(header, "")
    limits.validate_dimension_count(entry.data.shape for entry in tensors.values())
    data_start = _LENGTH_BYTES + len(header)
    segments = [(data_start + offset, tensors[name].data) for name, offset in offsets.items()]
    length_field = len(header).to_bytes(_LENGTH_BYTES, "little")
    return Output(data_start + data_size, segments, lambda _: [(0, length_field + header)])


def encode_byte_tensor_header(sizes: Mapping[str, int], min_length: int = 0) -> bytes:
    """Return the start of a file of consecutive uint8 tensors with `sizes`, padded to at least `min_length` bytes."""
    tensors = {name: TensorEntry(LazyTensor(UINT8, (size,))) for name, size in sizes.items()}  # type: ignore[abstract]
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    header = _encode_header(tensors, offsets, {}).ljust(min_length - _LENGTH_BYTES)
    with limits.translate_output_limit_errors("Save fewer tensors."):
        validate_json_size(header, "")
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def _encode_header(
    tensors: Mapping[str, TensorEntry], offsets: Mapping[str, int], metadata: Mapping[str, str]
) -> bytes:
    fields: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}  # accelerate requires a format
    for name, entry in tensors.items():
        data = entry.data
        shape = (*data.shape[:-1], data.shape[-1] * 2) if data.dtype is _F4_PAIRS else data.shape
        fields[name] = {
            "dtype": data.dtype.code,
            "shape": shape,
            "data_offsets": (offsets[name], offsets[name] + data.nbytes),
        }
    try:
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        context = error.object[max(0, error.start - 20) : error.end + 20]
        raise SurgeryError(
            f"A tensor name or metadata string is not valid Unicode, which safetensors requires, near {context!a}.",
            "Rename it, or save as .pth.",
        ) from error


def _compute_header_padding(header_end: int, tensors: Mapping[str, TensorEntry], offsets: Mapping[str, int]) -> int:
    """Return the number of spaces to append to a header that ends at the offset `header_end`.

    The data must start at a multiple of 8, which aligns every tensor. The preferred start retains the offset within a
    disk block of the most bytes, so that those blocks can be shared with the source file.
    """
    nbytes_by_shift = Counter[int]()
    for name, entry in tensors.items():
        location = find_local_file_offset(entry.data) if isinstance(entry.format_details, SafetensorsOrigin) else None
        if location:
            _, source_offset = location
            nbytes_by_shift[(source_offset - offsets[name]) % DISK_BLOCK_SIZE] += entry.data.nbytes
    for shift, nbytes in nbytes_by_shift.most_common():
        if nbytes >= _MIN_SHARED_BYTES and shift % 8 == 0:
            return (shift - header_end) % DISK_BLOCK_SIZE
    return -header_end % 8  # the distance to the next multiple of 8


FORMAT = Format(
    "safetensors",
    recognizes=lambda location: re.match(rb"(?s).{5}\0\0\0\s*\{", location.first_bytes) is not None,
    read=lambda location: _read_file(location.file),
    write=lambda index, request: PlannedSave(request.path, {"": plan_file(index)}, stored_entries=index.tensors),
    suffixes=[".safetensors"],
    records_ties=False,  # only some writers record them in the metadata
)
