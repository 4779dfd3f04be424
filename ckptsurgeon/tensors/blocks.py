"""Lazy tensors that are assembled from blocks."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.geometry import add_indices, subtract_indices, view_block
from ckptsurgeon.tensors.lazy import BlockwiseTensor, LazyTensor, Shape

Blocks = Sequence[tuple[Shape, LazyTensor]]  # the offsets and the values of each block

_MAX_SHARDED_DIMS = 8  # `is_exact_cover` counts 2 ** n vertices per block for n sharded dimensions


class BlockTensor(BlockwiseTensor):
    """A tensor assembled from blocks. Where blocks overlap, the later one takes precedence."""

    def __init__(self, dtype: DType, shape: Shape, blocks: Blocks) -> None:
        super().__init__(dtype, shape, [data for _, data in blocks])
        self.blocks = blocks

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        for data, source_offsets, output_offsets, shape in self._find_intersections(offsets, out.shape):
            data.read_block_into(source_offsets, view_block(out, output_offsets, shape))

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        blocks = [
            (output_offsets, data.slice_block(source_offsets, sizes))
            for data, source_offsets, output_offsets, sizes in self._find_intersections(offsets, shape)
        ]
        return blocks[0][1] if len(blocks) == 1 else BlockTensor(self.dtype, shape, blocks)

    @cached_property
    def _block_index(self) -> _BlockIndex:
        return _BlockIndex(self.blocks)

    def _find_intersections(self, offsets: Shape, shape: Shape) -> list[tuple[LazyTensor, Shape, Shape, Shape]]:
        """Intersect the region of `shape` at `offsets` with each block that is visible in it.

        Each result is (block values, offsets in the block, offsets in the region, intersection shape).
        """
        intersections: list[tuple[LazyTensor, Shape, Shape, Shape]] = []
        ends = add_indices(offsets, shape)
        covered_size = 0
        candidates = (
            self._block_index.find_candidate_blocks(offsets, ends) if shape and len(self.blocks) > 2 else self.blocks
        )
        for block_offsets, data in candidates:
            lower = tuple(map(max, offsets, block_offsets, strict=True))
            upper = tuple(map(min, ends, add_indices(block_offsets, data.shape), strict=True))
            sizes = subtract_indices(upper, lower)
            if min(sizes, default=1) > 0:
                if sizes == shape:  # this block overwrites all earlier blocks
                    intersections.clear()
                source_offsets = subtract_indices(lower, block_offsets)
                intersections.append((data, source_offsets, subtract_indices(lower, offsets), sizes))
                covered_size += math.prod(sizes)
        if covered_size < math.prod(shape):
            raise SurgeryError(
                f"Cannot read the block of shape {shape} at offsets {offsets}: "
                f"this rank stores only its own shard of the distributed tensor of shape {self.shape}.",
                "To read full tensors, create the snapshot with a store that every rank can access.",
            )
        return intersections


class _BlockIndex:
    """Blocks sorted along the dimension with the most distinct offsets, for lookup by bisection."""

    def __init__(self, blocks: Blocks) -> None:
        starts_by_dim = zip(*(offsets for offsets, _ in blocks), strict=True)
        distinct_counts = [len(set(starts)) for starts in starts_by_dim]
        dim = distinct_counts.index(max(distinct_counts))
        self._blocks = blocks
        self._dim = dim
        self._order = sorted(range(len(blocks)), key=lambda index: blocks[index][0][dim])
        sorted_blocks = [blocks[index] for index in self._order]
        self._starts = [offsets[dim] for offsets, _ in sorted_blocks]
        self._running_max_ends = list(
            accumulate((offsets[dim] + data.shape[dim] for offsets, data in sorted_blocks), max)
        )

    def find_candidate_blocks(self, offsets: Shape, ends: Shape) -> Blocks:
        """Return a superset of the blocks that intersect the region from `offsets` to `ends`, in original order."""
        start = bisect_right(self._running_max_ends, offsets[self._dim])
        stop = bisect_left(self._starts, ends[self._dim])
        return [self._blocks[index] for index in sorted(self._order[start:stop])]


class LocalShard(BlockTensor):
    """A distributed tensor of `shape`, of which this process has only the block `local`."""

    def __init__(self, shape: Shape, offsets: Shape, local: LazyTensor) -> None:
        super().__init__(local.dtype, shape, [(offsets, local)])
        self.offsets = offsets
        self.local = local


def is_exact_cover(shape: Shape, blocks: Blocks) -> bool:
    """Return whether `blocks` cover every element of `shape` exactly once.

    Each vertex of a block counts +1 or -1, alternating along every dimension. The blocks cover the shape exactly if and
    only if the summed counts equal the counts of `shape` itself. This test is linear in the number of blocks.
    """
    regions = [(offsets, data.shape) for offsets, data in blocks if data.size]
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in regions):
        return False
    sharded_dims = [dim for dim, size in enumerate(shape) if _is_dimension_sharded(regions, dim, size)]
    if len(sharded_dims) > _MAX_SHARDED_DIMS:
        return False
    counts: dict[Shape, int] = {}
    for offsets, sizes in regions:
        _add_vertex_counts(counts, offsets, sizes, sharded_dims, 1)
    if math.prod(shape):
        _add_vertex_counts(counts, (0,) * len(shape), shape, sharded_dims, -1)
    return not any(counts.values())


def _is_dimension_sharded(regions: Sequence[tuple[Shape, Shape]], dim: int, size: int) -> bool:
    return any((offsets[dim], sizes[dim]) != (0, size) for offsets, sizes in regions)


def _add_vertex_counts(counts: dict[Shape, int], offsets: Shape, sizes: Shape, dims: Sequence[int], sign: int) -> None:
    vertices: list[tuple[Shape, int]] = [((), sign)]
    for dim in dims:
        lower = [((*vertex, offsets[dim]), count) for vertex, count in vertices]
        upper = [((*vertex, offsets[dim] + sizes[dim]), -count) for vertex, count in vertices]
        vertices = lower + upper
    for vertex, count in vertices:
        counts[vertex] = counts.get(vertex, 0) + count
