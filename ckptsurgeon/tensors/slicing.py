"""Reshaping, narrowing and concatenating lazy tensors."""

from collections.abc import Sequence
from itertools import accumulate

from ckptsurgeon.tensors.blocks import BlockTensor
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.lazy import JoinedTensor, LazyTensor, Shape


def reshape_lazy_tensor(data: LazyTensor, shape: Shape) -> LazyTensor:
    return data if data.shape == shape else data.slice_flat(0, shape)


def narrow_lazy_tensor(data: LazyTensor, dim: int, start: int, size: int) -> LazyTensor:
    return data.slice_block(with_size((0,) * len(data.shape), dim, start), with_size(data.shape, dim, size))


def concatenate_lazy_tensors(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    *starts, size = accumulate((data.shape[dim] for data in tensors), initial=0)
    shape = with_size(tensors[0].shape, dim, size)
    if dim == 0:
        return JoinedTensor(shape, [(data, 0, data.size) for data in tensors])
    block_offsets = (with_size((0,) * len(shape), dim, start) for start in starts)
    return BlockTensor(tensors[0].dtype, shape, list(zip(block_offsets, tensors, strict=True)))
