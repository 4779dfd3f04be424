"""Determines the real shape and the decoder settings of a packed weight, and validates its tensors against them.

This reads only the small tensors that store settings, and imports neither torch nor a decoder.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckptsurgeon.libraries.decoders import MXFP4_GROUP_SIZE
from ckptsurgeon.limits import MAX_DIMENSIONS
from ckptsurgeon.names.quantization.declarations import read_json_tensor
from ckptsurgeon.names.quantization.packing import PackedFormat, Packing
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, FLOAT32, DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.text import truncate_middle

_BFLOAT16 = DTYPES_BY_NAME["bfloat16"]
_VALUE_DTYPES = ("float16", "bfloat16", "float32")
_INDEX_DTYPES = ("int32", "int64")
_WORD_BITS = 32
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_QUANT_STATE_KEYS = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}


class UnknownPackedLayoutError(Exception):
    """The tensors of a packed weight are not in a supported layout. The message states the reason."""


@dataclass(frozen=True)
class PackedLayout:
    """A packed weight whose tensors are consistent, so that its library can decode it."""

    format: PackedFormat
    tensors: Mapping[str, LazyTensor]  # the codes under "codes", and the others under the keys of the `Packing`
    decoded_shape: Shape  # of the decoder's result
    dtype: DType  # of the decoder's result
    is_transposed: bool = False  # whether the model's weight is the transpose of that result
    quant_state: Mapping[str, Any] = field(default_factory=dict)  # bitsandbytes' settings for 4 bits
    bit_count: int = 0  # of one of compressed-tensors' integers

    @property
    def shape(self) -> Shape:
        """The shape of the weight in the unquantized model."""
        return self.decoded_shape[::-1] if self.is_transposed else self.decoded_shape


def resolve_packed_layout(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    """Return the layout of the weight that consists of `tensors`, which are keyed as in `PackedLayout`.

    Raises:
        UnknownPackedLayoutError: A declaration is not supported, or the tensors are inconsistent.
    """
    if packing.problem:
        raise UnknownPackedLayoutError(packing.problem)
    if any(getattr(data.tensor, "is_meta", False) for data in tensors.values()):
        raise UnknownPackedLayoutError("it is on the meta device")
    return _RESOLVERS[packing.format](packing, tensors)


def _resolve_bitsandbytes_4bit(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    state = _read_quant_state(tensors["quant_state"])
    shape = tuple(state["shape"])
    element_count = math.prod(shape)
    if tensors["codes"].nbytes != _count_groups(element_count, 2):
        raise UnknownPackedLayoutError(f"its {tensors['codes'].nbytes:,} bytes of codes do not match its shape {shape}")
    block_count = _count_groups(element_count, state["blocksize"])
    _validate_tensor(tensors, "quant_map", _VALUE_DTYPES, (16,))
    if "nested_absmax" in tensors or "nested_blocksize" in state:
        _validate_setting(state, "nested_blocksize", _BLOCK_SIZES)
        _validate_setting(state, "nested_dtype", ("float32",))
        if type(state.get("nested_offset")) is not float:
            raise _build_setting_error(state, "nested_offset", "a float")
        _validate_tensor(tensors, "absmax", ("uint8",), (block_count,))
        nested_count = _count_groups(block_count, state["nested_blocksize"])
        _validate_tensor(tensors, "nested_absmax", ("float32",), (nested_count,))
        _validate_tensor(tensors, "nested_quant_map", ("float32",), (256,))
    else:
        _validate_tensor(tensors, "absmax", ("float32",), (block_count,))
    dtype = DTYPES_BY_NAME[state["dtype"]]
    return PackedLayout(packing.format, tensors, shape, dtype, packing.is_transposed, quant_state=state)


def _read_quant_state(data: LazyTensor) -> dict[str, Any]:
    state = read_json_tensor(data)
    if state is None:
        raise UnknownPackedLayoutError("its quant_state is not a JSON object")
    unknown_keys = state.keys() - _QUANT_STATE_KEYS
    if unknown_keys:
        key = truncate_middle(min(unknown_keys), 50)
        raise UnknownPackedLayoutError(f"{key!r} in its quant_state is not supported")
    _validate_setting(state, "quant_type", ("nf4", "fp4"))
    _validate_setting(state, "blocksize", _BLOCK_SIZES)
    _validate_setting(state, "dtype", _VALUE_DTYPES)
    shape = state.get("shape")
    is_list = isinstance(shape, list) and 0 < len(shape) <= MAX_DIMENSIONS
    if not is_list or not all(type(size) is int and 0 < size < 1 << 63 for size in state["shape"]):
        raise _build_setting_error(state, "shape", "a list of positive integers")
    return state


def _resolve_bitsandbytes_8bit(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    shape = _get_matrix_shape(tensors, "codes")
    _validate_tensor(tensors, "codes", ("int8",), shape)
    _validate_tensor(tensors, "SCB", ("float32",), shape[:1])
    if "weight_format" in tensors and _read_integers(tensors, "weight_format", ("uint8",), ()) != 0:
        raise UnknownPackedLayoutError("its weight_format is a GPU's tile order, expected 0 for row order")
    return PackedLayout(packing.format, tensors, shape, FLOAT32, packing.is_transposed)


def _resolve_packed_integers(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    word_count = _get_matrix_shape(tensors, "codes")[1]
    rows, columns = _read_integers(tensors, "weight_shape", _INDEX_DTYPES, (2,)).tolist()
    _validate_tensor(tensors, "codes", ("int32",), (rows, word_count))
    _validate_known_keys(tensors, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    scales = _get_tensor(tensors, "weight_scale")
    is_per_tensor = scales.size == 1
    group_count = 1 if is_per_tensor else _get_matrix_shape(tensors, "weight_scale")[1]
    _validate_tensor(tensors, "weight_scale", _VALUE_DTYPES, scales.shape if is_per_tensor else (rows, group_count))
    if columns <= 0 or columns % group_count:
        raise UnknownPackedLayoutError(f"its {columns} columns cannot be divided into {group_count} groups")

    bit_counts = [bits for bits in range(1, 9) if _count_groups(columns * bits, _WORD_BITS) == word_count]
    if packing.schemes:
        bit_counts = [bits for bits in bit_counts if _is_declared(packing, tensors, bits, columns, group_count)]
    if len(bit_counts) != 1:
        raise UnknownPackedLayoutError(
            f"{'more than one' if bit_counts else 'no'} {'declared ' if packing.schemes else ''}scheme matches "
            f"its shape {(rows, columns)} and its tensors {', '.join(tensors)}"
        )
    zero_points = tensors.get("weight_zero_point")
    if zero_points is not None and zero_points.dtype.name == "int32" and not is_per_tensor:
        packed_shape = (_count_groups(rows * bit_counts[0], _WORD_BITS), group_count)
        _validate_tensor(tensors, "weight_zero_point", ("int32",), packed_shape)
    elif zero_points is not None:
        _validate_tensor(tensors, "weight_zero_point", ("int8",), scales.shape)
    if "weight_g_idx" in tensors:
        group_indices = _read_integers(tensors, "weight_g_idx", _INDEX_DTYPES, (columns,))
        if not np.array_equal(np.sort(group_indices), np.arange(columns) // (columns // group_count)):
            raise UnknownPackedLayoutError(f"its weight_g_idx does not form {group_count} groups of equal size")
    return PackedLayout(packing.format, tensors, (rows, columns), scales.dtype, bit_count=bit_counts[0])


def _is_declared(
    packing: Packing, tensors: Mapping[str, LazyTensor], bit_count: int, columns: int, group_count: int
) -> bool:
    """Whether a scheme of the config describes the weight that consists of `tensors`."""
    for scheme in packing.schemes:
        if scheme.get("type", "int") != "int" or scheme.get("num_bits") != bit_count:
            continue
        if scheme.get("strategy") in ("tensor", "channel"):
            has_same_groups = group_count == 1
        else:
            has_same_groups = scheme.get("group_size") == columns // group_count
        lacks_zero_points = not scheme.get("symmetric", True) and "weight_zero_point" not in tensors
        is_reordered = scheme.get("actorder") in (True, "group", "dynamic")
        if has_same_groups and not lacks_zero_points and (not is_reordered or "weight_g_idx" in tensors):
            return True
    return False


def _resolve_compressed_mxfp4(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    _validate_known_keys(tensors, "weight_scale")
    rows, group_count = _get_matrix_shape(tensors, "weight_scale")
    columns = group_count * MXFP4_GROUP_SIZE
    _validate_tensor(tensors, "weight_scale", ("uint8",), (rows, group_count))
    _validate_tensor(tensors, "codes", ("uint8",), (rows, columns // 2))
    return PackedLayout(packing.format, tensors, (rows, columns), _BFLOAT16)


def _resolve_mxfp4_experts(packing: Packing, tensors: Mapping[str, LazyTensor]) -> PackedLayout:
    scale_shape = tensors["scales"].shape
    if len(scale_shape) != 3 or 0 in scale_shape:
        raise UnknownPackedLayoutError(f"its scales have the shape {scale_shape}, expected (experts, outputs, groups)")
    _validate_tensor(tensors, "scales", ("uint8",), scale_shape)
    _validate_tensor(tensors, "codes", ("uint8",), (*scale_shape, MXFP4_GROUP_SIZE // 2))
    expert_count, output_count, group_count = scale_shape
    shape = (expert_count, group_count * MXFP4_GROUP_SIZE, output_count)
    return PackedLayout(packing.format, tensors, shape, _BFLOAT16)


_RESOLVERS: dict[PackedFormat, Callable[[Packing, Mapping[str, LazyTensor]], PackedLayout]] = {
    PackedFormat.BITSANDBYTES_4BIT: _resolve_bitsandbytes_4bit,
    PackedFormat.BITSANDBYTES_8BIT: _resolve_bitsandbytes_8bit,
    PackedFormat.PACKED_INTEGERS: _resolve_packed_integers,
    PackedFormat.COMPRESSED_MXFP4: _resolve_compressed_mxfp4,
    PackedFormat.MXFP4_EXPERTS: _resolve_mxfp4_experts,
}


def _count_groups(size: int, group_size: int) -> int:
    return -(-size // group_size)


def _get_tensor(tensors: Mapping[str, LazyTensor], key: str) -> LazyTensor:
    if key not in tensors:
        raise UnknownPackedLayoutError(f"its tensor {key} is missing")
    return tensors[key]


def _get_matrix_shape(tensors: Mapping[str, LazyTensor], key: str) -> Shape:
    shape = _get_tensor(tensors, key).shape
    if len(shape) != 2 or 0 in shape:
        raise UnknownPackedLayoutError(f"its tensor {key} has the shape {shape}, expected a matrix")
    return shape


def _validate_tensor(tensors: Mapping[str, LazyTensor], key: str, dtype_names: tuple[str, ...], shape: Shape) -> None:
    data = _get_tensor(tensors, key)
    if data.dtype.name not in dtype_names or data.shape != shape:
        raise UnknownPackedLayoutError(
            f"its tensor {key} is {data.dtype} {data.shape}, expected {' or '.join(dtype_names)} {shape}"
        )


def _validate_known_keys(tensors: Mapping[str, LazyTensor], *known_keys: str) -> None:
    for key in tensors:
        if key not in ("codes", *known_keys):
            raise UnknownPackedLayoutError(f"its tensor {key} is not supported")


def _read_integers(tensors: Mapping[str, LazyTensor], key: str, dtype_names: tuple[str, ...], shape: Shape) -> Array:
    _validate_tensor(tensors, key, dtype_names, shape)
    return tensors[key].to_array()


def _validate_setting(state: Mapping[str, Any], key: str, expected_values: tuple[Any, ...]) -> None:
    if type(state.get(key)) is not type(expected_values[0]) or state[key] not in expected_values:
        raise _build_setting_error(state, key, f"one of {', '.join(map(str, expected_values))}")


def _build_setting_error(state: Mapping[str, Any], key: str, expected: str) -> UnknownPackedLayoutError:
    value = truncate_middle(repr(state.get(key)), 50)
    return UnknownPackedLayoutError(f"the {key} in its quant_state is {value}, expected {expected}")
