"""Lazy tensors whose elements are stored in another order: permutations and strided views."""

from collections.abc import Sequence

from ckptsurgeon.tensors.byte_sources import Array, ByteSource
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.geometry import (
    compute_contiguous_strides,
    compute_extent,
    invert_permutation,
    permute_indices,
    to_flat_index,
)
from ckptsurgeon.tensors.lazy import (
    CHUNK_ELEMENTS,
    BlockwiseTensor,
    LazyTensor,
    Shape,
    StoredTensor,
    estimate_gather_cost,
    gather_strided_view,
    get_max_gap,
)
from ckptsurgeon.tensors.staging import MAX_SOURCE_PASSES, stage_tensor


def permute_lazy_tensor(data: LazyTensor, order: Sequence[int]) -> LazyTensor:
    """Return `data` with its dimensions in `order`. Consecutive permutations are fused."""
    source, source_order = data.split_permutation()
    return PermutedTensor(source, order if source_order is None else permute_indices(source_order, order))


class PermutedTensor(BlockwiseTensor):
    """`source` with its dimensions in `order`. A block that is scattered in `source` is read from a staged copy."""

    def __init__(self, source: LazyTensor, order: Sequence[int]) -> None:
        self._source = source
        self._order = order
        self._inverse_order = invert_permutation(order)
        self._staged = stage_tensor(source, order)
        super().__init__(source.dtype, self._staged.shape, [self._staged])

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        max_cost = MAX_SOURCE_PASSES * out.size + CHUNK_ELEMENTS + get_max_gap(self._source)
        if self._staged.cached_copy or self.estimate_block_cost(out.shape) > max_cost:
            self._staged.read_block_into(offsets, out)
        else:
            self._source.read_block_into(self._to_source_order(offsets), out.transpose(self._inverse_order))

    def estimate_block_cost(self, shape: Shape) -> int:
        return self._source.estimate_block_cost(self._to_source_order(shape))

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        return permute_lazy_tensor(
            self._source.slice_block(self._to_source_order(offsets), self._to_source_order(shape)), self._order
        )

    def split_permutation(self) -> tuple[LazyTensor, Sequence[int] | None]:
        return self._source, self._order

    def _to_source_order(self, indices: Shape) -> Shape:
        return permute_indices(indices, self._inverse_order)


def build_strided_tensor(dtype: DType, shape: Shape, strides: Shape, source: ByteSource, offset: int) -> LazyTensor:
    """Return a strided view of `source` that starts at byte `offset`. `strides` are in elements."""
    if _is_contiguous(shape, strides):
        return StoredTensor(dtype, shape, source, offset)
    order = _find_storage_order(shape, strides)
    if order != sorted(order):
        stored = build_strided_tensor(
            dtype, permute_indices(shape, order), permute_indices(strides, order), source, offset
        )
        return permute_lazy_tensor(stored, invert_permutation(order))
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return _StridedTensor(StoredTensor(dtype, (compute_extent(shape, strides),), source, offset), shape, strides)


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    dims = zip(shape, strides, compute_contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == expected for size, stride, expected in dims)


def _find_storage_order(shape: Shape, strides: Shape) -> list[int]:
    """Return the dimensions by descending stride. Dimensions of size 1 or stride 0 are not reordered."""
    strided_dims = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    sorted_dims = dict(zip(strided_dims, sorted(strided_dims, key=lambda dim: -strides[dim]), strict=True))
    return [sorted_dims.get(dim, dim) for dim in range(len(shape))]


class _StridedTensor(BlockwiseTensor):
    """A view that skips or repeats elements of `storage`. Its strides descend."""

    def __init__(self, storage: LazyTensor, shape: Shape, strides: Shape) -> None:
        super().__init__(storage.dtype, shape, [storage])
        self._storage = storage
        self._strides = strides

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        gather_strided_view(self._storage, to_flat_index(offsets, self._strides), self._strides, out)

    def estimate_block_cost(self, shape: Shape) -> int:
        return estimate_gather_cost(self._storage, shape, self._strides)
