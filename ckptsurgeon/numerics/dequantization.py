"""Dequantizing FP8 codes with one scale per tensor, per row or per block."""

import math
from contextlib import suppress

import numpy as np

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.numerics.casting import cast_chunk, cast_lazy_tensor, upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.lazy import ComputedTensor, ElementwiseTensor, LazyTensor, Shape
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor

EXPONENT_DTYPES = ("uint8", "float8_e8m0fnu")  # scales in these are powers of two, stored as biased exponents
_EXPONENT_BIAS = 127
_CODE_COUNT = 256
_MIN_LOOKUPS_PER_ENTRY = 4  # with fewer, building a lookup table costs more than it saves


def count_blocks(matrix_shape: Shape, block_shape: Shape) -> Shape:
    """Return the number of blocks along each dimension of a matrix. The last block may be partial."""
    return tuple(max(1, (size + side - 1) // side) for size, side in zip(matrix_shape, block_shape, strict=True))


def dequantize_fp8(codes: LazyTensor, scales: LazyTensor, block_shape: Shape, dtype: DType, name: str) -> LazyTensor:
    """Return `codes * scales`, multiplied in float32 and rounded to `dtype`.

    `scales` has one element, or one for each block of each matrix of `codes`, in row-major order.
    """
    row_count, column_count = (1, 1, *codes.shape)[-2:]
    block_height, block_width = block_shape
    grid_height, grid_width = count_blocks((row_count, column_count), block_shape)
    scale_matrix = reshape_lazy_tensor(_as_float32(scales, name), (scales.size // grid_width, grid_width))
    scale_rows_per_matrix = 0 if scales.size == 1 else grid_height
    code_matrix = reshape_lazy_tensor(codes, (math.prod(codes.shape[:-2]) * row_count, column_count))
    code_values = upcast_small_floats(np.arange(_CODE_COUNT, dtype=np.uint8).view(codes.dtype.numpy), codes.dtype)

    def compute_block(offsets: Shape, shape: Shape) -> Array:
        chunk = code_matrix.read_block(offsets, shape)
        matrix_indices, row_indices = np.divmod(np.arange(offsets[0], offsets[0] + shape[0]), row_count)
        scale_rows = matrix_indices * scale_rows_per_matrix + row_indices // block_height  # one per row of `chunk`
        scale_columns = np.arange(offsets[1], offsets[1] + shape[1]) // block_width
        scale_offsets = int(scale_rows[0]), int(scale_columns[0])
        scale_rows -= scale_offsets[0]
        scale_columns -= scale_offsets[1]
        chunk_scales = scale_matrix.read_block(scale_offsets, (int(scale_rows[-1]) + 1, int(scale_columns[-1]) + 1))
        if _MIN_LOOKUPS_PER_ENTRY * _CODE_COUNT * chunk_scales.size <= chunk.size:
            # A lookup table of all codes per scale is three times as fast. If an entry is out of range, fall back to
            # multiplying the codes that actually occur.
            with suppress(SurgeryError), np.errstate(all="ignore"):
                table = cast_chunk((chunk_scales[..., None] * code_values).reshape(-1), FLOAT32, dtype, name)
                key_dtype = np.min_scalar_type(table.size)
                keys = chunk.view(np.uint8) + (_CODE_COUNT * scale_columns).astype(key_dtype)
                keys += (_CODE_COUNT * chunk_scales.shape[1] * scale_rows).astype(key_dtype)[:, None]
                return np.asarray(table.view(dtype.copy_dtype).take(keys, mode="wrap"))
        values = upcast_small_floats(chunk, codes.dtype) * chunk_scales[scale_rows].take(scale_columns, 1)
        return cast_chunk(values.reshape(-1), FLOAT32, dtype, name).reshape(shape)

    return reshape_lazy_tensor(
        ComputedTensor(dtype, code_matrix.shape, [code_matrix, scale_matrix], compute_block), codes.shape
    )


def _as_float32(scales: LazyTensor, name: str) -> LazyTensor:
    if scales.dtype.name not in EXPONENT_DTYPES:
        return cast_lazy_tensor(scales, FLOAT32, name)
    return ElementwiseTensor(
        FLOAT32, [scales], lambda codes: np.ldexp(np.float32(1), codes.astype(np.int32) - _EXPONENT_BIAS)
    )
