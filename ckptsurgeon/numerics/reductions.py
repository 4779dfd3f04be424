"""Sums of a lazy tensor along one dimension."""

import numpy as np

from ckptsurgeon.numerics.casting import upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.geometry import add_indices, iter_chunk_blocks, view_block, with_size
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, ComputedTensor, LazyTensor, Shape

_MAX_UNROLLED_TERMS = 4  # up to this many terms are faster to add one by one than with `sum`


def sum_along_dim(data: LazyTensor, dim: int, dtype: DType) -> LazyTensor:
    """Return the lazy equivalent of `data.sum(dim, keepdim=True, dtype=dtype)`."""

    def compute_block(offsets: Shape, shape: Shape) -> Array:
        total = np.zeros(shape, dtype.numpy)
        for chunk_offsets, sizes in iter_chunk_blocks(
            with_size(shape, dim, data.shape[dim]), max(CHUNK_ELEMENTS, data.read_unit)
        ):
            accumulator = view_block(total, with_size(chunk_offsets, dim, 0), with_size(sizes, dim, 1))
            values = upcast_small_floats(data.read_block(add_indices(offsets, chunk_offsets), sizes), data.dtype)
            if sizes[dim] > _MAX_UNROLLED_TERMS:
                accumulator += values.sum(dim, dtype.numpy, keepdims=True)
            else:
                for term in np.split(values, sizes[dim], dim):
                    accumulator += term
        return total

    return ComputedTensor(dtype, with_size(data.shape, dim, 1), [data], compute_block)
