"""Reads a GGUF file, or all parts of a split one. A quantized tensor is presented as its float32 values."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.gguf_layouts import FORMAT_NAME, describe_unknown_layout, get_interleaved_head_count
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.gguf.header import GgufHeader, TensorInfo, read_header
from ckptsurgeon.formats.pickles.known_types import as_shape
from ckptsurgeon.libraries.decoders import GgmlType, get_ggml_type
from ckptsurgeon.numerics.decoded_tensors import GgmlTensor
from ckptsurgeon.storage.location import Location
from ckptsurgeon.storage.paths import get_parent_address
from ckptsurgeon.storage.reading import read_address
from ckptsurgeon.tensors.dtypes import DTYPES_BY_CODE, UINT8
from ckptsurgeon.tensors.lazy import LazyTensor, Shape, StoredTensor
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor
from ckptsurgeon.text import format_byte_size

_PART_NAME = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")
_ORIGINAL_SHAPE_PREFIX = "comfy.gguf.orig_shape."  # followed by a tensor's name
_LAYOUT_PREFIXES = ("split.", _ORIGINAL_SHAPE_PREFIX)  # of the metadata keys that only describe the file


def read_file(location: Location) -> Index:
    header = read_header(location.file)
    part_count = header.metadata.get("split.count", 1)
    if part_count in (0, 1):
        return _build_index([header], location.file.path)
    match = _PART_NAME.fullmatch(location.file_name)
    if match is None or int(match["count"]) != part_count:
        raise SurgeryError(
            f"{location.address} is one part of a split GGUF file, but its name does not identify the other parts.",
            "Restore the names of all parts, such as model-00001-of-00002.gguf.",
        )
    numbers = range(1, int(match["count"]) + 1)
    names = [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]
    return read_address(get_parent_address(location.raw_address), partial(_read_parts, names, location.file.path))


def _read_parts(names: Sequence[str], label: str, directory: Location) -> Index:
    """Read the files `names` in `directory` as the consecutive parts of one split file."""
    headers = []
    for part_index, name in enumerate(names):
        if name not in directory.files:
            raise SurgeryError(
                f"{label} is one of {len(names)} parts of a split GGUF file, "
                f"but {escape_control_characters(name)} is missing.",
                "Download or copy all parts into one directory.",
            )
        header = read_header(directory.files[name]())
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (part_index, len(names)):
            raise build_corruption_error(header.source.path, f"it is not part {part_index + 1} of {len(names)}")
        headers.append(header)
    tensor_count = sum(len(header.tensors) for header in headers)
    if any(header.metadata.get("split.tensors.count") != tensor_count for header in headers):
        raise build_corruption_error(label, f"its parts have {tensor_count:,} tensors, but declare another count")
    return _build_index(headers, label)


def _build_index(headers: Sequence[GgufHeader], label: str) -> Index:
    """Build one index from the `headers` of all parts. Only the first part has the model's metadata."""
    settings = headers[0].metadata
    metadata = {key: _format_value(value) for key, value in settings.items() if not key.startswith(_LAYOUT_PREFIXES)}
    entries: dict[str, TensorEntry] = {}
    for header in headers:
        for name, data in _read_tensors(header, settings, metadata):
            if name in entries:
                raise build_corruption_error(label, f"the tensor name {name!r} occurs twice")
            entries[name] = TensorEntry(data)
    if not entries and not metadata:
        raise build_corruption_error(label, "its GGUF header lists no tensors and no metadata")
    unknown_layout = describe_unknown_layout(metadata, entries)
    report = Report(notes=[unknown_layout] if unknown_layout else [])
    return Index(entries, label, FORMAT_NAME, metadata=metadata, report=report)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_tensors(
    header: GgufHeader, settings: Mapping[str, Any], metadata: Mapping[str, str]
) -> list[tuple[str, LazyTensor]]:
    """Return the tensors of one part. `settings` is the model's parsed metadata, and `metadata` its text."""
    path = header.source.path
    tensors = []
    stored_tensors = []
    for info in header.tensors:
        ggml_type = get_ggml_type(info.type_id)
        if ggml_type is None:
            raise SurgeryError(
                f"{escape_control_characters(info.name)} in {path} has the GGUF type {info.type_id}, "
                "which the installed gguf does not know.",
                "Upgrade gguf, or use a file with another quantization type.",
            )
        with translate_parse_errors(path, f"its tensor {info.name!r}"):
            stored = _locate_tensor(header, info, ggml_type)
            data = _deinterleave_rows(stored, get_interleaved_head_count(metadata, info.name))
            shape = _get_original_shape(info, settings)
        if ggml_type.name in DTYPES_BY_CODE:
            tensors.append((info.name, reshape_lazy_tensor(data, shape)))
        else:
            tensors.append((info.name, GgmlTensor(info.name, shape, data, ggml_type)))
        stored_tensors.append(stored)
    _validate_data_layout(stored_tensors, header)
    return tensors


def _get_original_shape(info: TensorInfo, settings: Mapping[str, Any]) -> Shape:
    """Return the tensor's shape in the model. ComfyUI's converter reshapes tensors, so that rows are whole blocks."""
    shape = as_shape(settings.get(_ORIGINAL_SHAPE_PREFIX + info.name, info.shape))
    if math.prod(shape) != math.prod(info.shape):
        raise ValueError(f"the original shape {shape} has another size than the stored shape {info.shape}")
    return shape


def _locate_tensor(header: GgufHeader, info: TensorInfo, ggml_type: GgmlType) -> StoredTensor:
    """Return the stored elements of a plain tensor, or the bytes of each row of a quantized one."""
    shape = as_shape(info.shape)
    offset = header.data_start + info.offset
    if ggml_type.name in DTYPES_BY_CODE:  # safetensors has the same names for the plain types
        return StoredTensor(DTYPES_BY_CODE[ggml_type.name], shape, header.source, offset)
    if not shape or shape[-1] % ggml_type.block_size:
        raise ValueError(f"the rows of the shape {shape} are not whole {ggml_type.name} blocks")
    row_bytes = shape[-1] // ggml_type.block_size * ggml_type.block_bytes
    return StoredTensor(UINT8, (*shape[:-1], row_bytes), header.source, offset)


def _deinterleave_rows(data: LazyTensor, head_count: int | None) -> LazyTensor:
    """Return `data` with the even rows of each head before its odd rows, which is transformers' order."""
    if head_count is None or not data.size:
        return data
    if not data.shape or data.shape[0] % (2 * head_count):
        raise ValueError(f"the rows of the shape {data.shape} cannot be divided into {head_count} heads")
    if data.dtype is UINT8 and len(data.shape) == 1:
        raise ValueError("a bias is quantized")
    pairs = reshape_lazy_tensor(data, (head_count, data.shape[0] // (2 * head_count), 2, math.prod(data.shape[1:])))
    return reshape_lazy_tensor(permute_lazy_tensor(pairs, (0, 2, 1, 3)), data.shape)


def _validate_data_layout(tensors: Sequence[StoredTensor], header: GgufHeader) -> None:
    """Raise if `tensors` overlap or extend past the end of the file. Padding between them is allowed."""
    source = header.source
    end = 0
    for start, nbytes in sorted((data.offset, data.nbytes) for data in tensors if data.size):
        if start < end:
            raise build_corruption_error(source.path, f"its tensors overlap at byte {start:,}")
        end = start + nbytes
    if end > source.size:
        raise build_corruption_error(
            source.path, f"it is truncated, at {format_byte_size(source.size)} of {format_byte_size(end)}"
        )
