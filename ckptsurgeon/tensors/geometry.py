"""Index arithmetic on blocks. A block is the part of a tensor that starts at `offsets` and has a `shape`."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import product

from ckptsurgeon.tensors.byte_sources import Array

type Indices = tuple[int, ...]  # one number per dimension
type BlockRegion = tuple[Indices, Indices]  # offsets and shape

_CACHE_LINE_BYTES = 64
_MIN_STRIP_ELEMENTS = 1 << 14  # per step of a transposing copy
_MIN_STRIP_WIDTH = 64
_MAX_SHORT_ROW_LENGTH = 4  # NumPy is slow on rows this short, so they are copied one column at a time


def add_indices(first: Sequence[int], second: Sequence[int]) -> Indices:
    return tuple(map(operator.add, first, second, strict=True))


def subtract_indices(first: Sequence[int], second: Sequence[int]) -> Indices:
    return tuple(map(operator.sub, first, second, strict=True))


def with_size(shape: Indices, dim: int, size: int) -> Indices:
    return (*shape[:dim], size, *shape[dim + 1 :])


def permute_indices(indices: Sequence[int], order: Sequence[int]) -> Indices:
    return tuple([indices[dim] for dim in order])


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def build_block_slices(offsets: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, offsets, add_indices(offsets, shape), strict=True))


def view_block(array: Array, offsets: Sequence[int], shape: Sequence[int]) -> Array:
    """Return a view of a block of `array`. Unlike plain indexing, this also gives a view of a 0-d array."""
    return array[build_block_slices(offsets, shape) or ...]


def compute_contiguous_strides(shape: Indices) -> Indices:
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


def compute_channels_last_strides(shape: Indices) -> Indices:
    batch_stride, *spatial_strides, channel_stride = compute_contiguous_strides((shape[0], *shape[2:], shape[1]))
    return batch_stride, channel_stride, *spatial_strides


def compute_extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements that a view spans, from its first element to its last."""
    return 0 if 0 in shape else 1 + math.sumprod(shape, strides) - sum(strides)  # type: ignore[return-value]


def to_flat_index(offsets: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, offsets, strides, strict=True))


def iter_range_blocks(shape: Indices, start: int, stop: int) -> Iterator[BlockRegion]:
    """Yield, in order, the blocks that cover the flat range `start:stop` of a tensor of `shape`."""
    strides = compute_contiguous_strides(shape)
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        aligned_dims = (dim for dim, stride in enumerate(strides) if not start % stride and stride <= stop - start)
        dim = next(aligned_dims, None)
        if dim is None:  # a scalar
            yield (), ()
            return
        length = min(shape[dim] - offsets[dim], (stop - start) // strides[dim])
        yield offsets, (*[1] * dim, length, *shape[dim + 1 :])
        start += length * strides[dim]


def find_largest_tile(shape: Indices, strides: Indices, max_extent: int, max_gap: int) -> Indices:
    """Return the shape of the largest leading block of a strided view that one read can cover.

    Args:
        strides: Must descend, except for strides that are 0 or belong to a dimension of size 1.
        max_extent: The maximum number of storage elements that the block may span.
        max_gap: The maximum number of consecutive storage elements that the block may skip.
    """
    tile = list(shape)
    tile_extent = 1
    for dim in reversed(range(len(shape))):
        stride = strides[dim]
        if shape[dim] > 1 and stride:
            if stride - tile_extent > max_gap:
                tile[dim] = 1
            else:
                tile[dim] = min(shape[dim], (max_extent - tile_extent) // stride + 1)
            if tile[dim] < shape[dim]:
                return (*[1] * dim, *tile[dim:])
            tile_extent += (shape[dim] - 1) * stride
    return shape


def iter_tiles(shape: Indices, tile: Indices) -> Iterator[BlockRegion]:
    """Yield blocks of the shape `tile` that cover `shape`, in C order. The last along a dimension may be smaller."""
    starts_by_dim = (range(0, size, step or 1) for size, step in zip(shape, tile, strict=True))
    for offsets in product(*starts_by_dim):
        yield offsets, tuple(map(min, tile, subtract_indices(shape, offsets), strict=True))


def iter_chunk_blocks(shape: Indices, max_size: int) -> Iterator[BlockRegion]:
    """Split `shape` into blocks of at most `max_size` elements, which are consecutive flat ranges."""
    return iter_tiles(shape, find_largest_tile(shape, compute_contiguous_strides(shape), max_size, 0))


def copy_elements(out: Array, values: Array) -> None:
    """Assign `out[...] = values`. A transposing copy runs in cache-sized strips, which NumPy does not do."""
    if out.size > _MIN_STRIP_ELEMENTS and out.shape == values.shape:
        _, inner_dim = min((abs(stride), dim) for dim, stride in enumerate(out.strides) if out.shape[dim] > 1)
        if abs(values.strides[inner_dim]) > _CACHE_LINE_BYTES:
            _copy_in_strips(out.swapaxes(inner_dim, -1), values.swapaxes(inner_dim, -1))
            return
    out[...] = values


def _copy_in_strips(out: Array, values: Array) -> None:
    length = out.shape[-1]
    width = 1 if length <= _MAX_SHORT_ROW_LENGTH else max(_MIN_STRIP_WIDTH, _MIN_STRIP_ELEMENTS * length // out.size)
    for start in range(0, length, width):
        out[..., start : start + width] = values[..., start : start + width]
