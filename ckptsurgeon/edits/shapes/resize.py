"""The resize command, which truncates or extends a tensor along one dimension."""

import math
from collections.abc import Callable

import numpy as np

from ckptsurgeon.edits.shapes.arguments import TargetSize, normalize_dim
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_chunk, cast_lazy_tensor
from ckptsurgeon.numerics.reductions import sum_along_dim
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT64, DType
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, ArrayTensor, ComputedTensor, ElementwiseTensor, LazyTensor, Shape
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, narrow_lazy_tensor
from ckptsurgeon.tensors.staging import MAX_SOURCE_PASSES, stage_tensor

RowFiller = Callable[[str, DType, Shape, Shape], LazyTensor]
"""Creates the rows that a resize adds, from the tensor's name, its dtype, its new shape and the shape of those rows."""


def resize_tensor(name: str, data: LazyTensor, new_size: TargetSize, dim: int, fill: RowFiller | None) -> LazyTensor:
    """Truncate or extend `data` along `dim`. New rows are created by `fill`, or are the mean of the old rows."""
    dim = normalize_dim(name, data, dim)
    old_size = data.shape[dim]
    size = old_size + new_size.amount if new_size.is_relative else new_size.amount
    if size < 1:
        raise SurgeryError(f"The new size of {escape_control_characters(name)} must be at least 1, not {size}.")
    if size <= old_size:
        return narrow_lazy_tensor(data, dim, 0, size)
    fill = fill or _get_lora_rank_fill_function(name, data, dim)
    if fill is not None:
        new_rows = fill(name, data.dtype, with_size(data.shape, dim, size), with_size(data.shape, dim, size - old_size))
    elif data.dtype.kind == "float" and data.size:
        new_rows = _repeat_mean(name, data, dim, size - old_size)
    else:
        raise SurgeryError(
            f"{escape_control_characters(name)} is {data.dtype} {data.shape}, but the default fill, "
            "the mean of the old rows, requires a non-empty floating-point tensor.",
            f"Use {format_option('fill', '0')}.",
        )
    return concatenate_lazy_tensors([data, new_rows], dim)


def create_zero_rows(name: str, dtype: DType, full_shape: Shape, added_shape: Shape) -> LazyTensor:
    return build_constant_tensor(0, dtype, added_shape, name)


def _get_lora_rank_fill_function(name: str, data: LazyTensor, dim: int) -> RowFiller | None:
    """Return the default fill for a LoRA's rank. As in peft, B is zero, so the output is unchanged, and A is random."""
    factor = parse_lora_factor_name(name)
    if factor is None or len(data.shape) < 2 or dim != "AB".index(factor.letter):
        return None
    return create_zero_rows if factor.letter == "B" else _sample_rank_rows


def _sample_rank_rows(name: str, dtype: DType, full_shape: Shape, added_shape: Shape) -> LazyTensor:
    """Sample rows seeded by `name`. Equal rows would have equal gradients, and add only 1 to the effective rank."""
    bound = 1 / math.sqrt(math.prod(full_shape[1:]))
    generator = np.random.default_rng([full_shape[0], *name.encode(errors="surrogatepass")])
    return cast_lazy_tensor(ArrayTensor(FLOAT64, generator.uniform(-bound, bound, added_shape)), dtype, name)


def _repeat_mean(name: str, data: LazyTensor, dim: int, repeat_count: int) -> LazyTensor:
    """Return the mean of `data` along `dim`, repeated `repeat_count` times along that dimension."""
    row_count = data.shape[dim]
    shape = with_size(data.shape, dim, repeat_count)

    def divide_sum(total: Array) -> Array:
        return cast_chunk(total / row_count, FLOAT64, data.dtype, name)

    mean: LazyTensor = ElementwiseTensor(data.dtype, [sum_along_dim(data, dim, FLOAT64)], divide_sum)
    # Each chunk that contains a repeat recomputes the mean. That is cheap only if the old and new rows fit in one
    # chunk, or if there are few repeats. Otherwise the mean is computed once and staged.
    fits_in_chunk = (row_count + repeat_count) * math.prod(shape[dim + 1 :]) <= CHUNK_ELEMENTS
    if not fits_in_chunk and (repeat_count > MAX_SOURCE_PASSES or mean.size <= CHUNK_ELEMENTS):
        mean = stage_tensor(mean)

    def read_block(offsets: Shape, sizes: Shape) -> Array:
        return mean.read_block(with_size(offsets, dim, 0), with_size(sizes, dim, 1))

    return ComputedTensor(data.dtype, shape, [mean], read_block)
