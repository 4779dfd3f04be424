"""A lazy `index_select`: the slices of a tensor at given indices along one dimension."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.geometry import add_indices, iter_chunk_blocks, view_block, with_size
from ckptsurgeon.tensors.lazy import (
    CHUNK_ELEMENTS,
    LOCAL_GAP_ELEMENTS,
    BlockwiseTensor,
    ComputedTensor,
    LazyTensor,
    Shape,
    get_max_gap,
)
from ckptsurgeon.tensors.staging import MAX_SOURCE_PASSES, stage_tensor


class IndexSelectTensor(BlockwiseTensor):
    """The slices of `source` along `dim` at the indices in `runs`, which have a step of 1 or -1 and may be negative.

    The indices are expanded only for the block that is read, since there may be as many as there are elements.
    """

    def __init__(self, source: LazyTensor, dim: int, runs: Sequence[range]) -> None:
        self._source_starts, self._steps, lengths = np.array([(run.start, run.step, len(run)) for run in runs]).T
        self._output_starts = np.r_[0, np.cumsum(lengths)]
        shape = with_size(source.shape, dim, int(self._output_starts[-1]))
        max_gap = get_max_gap(source)
        # A shuffle seeks back and forth. If a read costs more than a local one, a copy in a local file is faster.
        if max_gap > LOCAL_GAP_ELEMENTS and math.prod(source.shape[dim:]) > CHUNK_ELEMENTS:
            backward_seeks = int(np.count_nonzero(np.diff(self._source_starts) < 0))
            if (
                backward_seeks * max_gap > MAX_SOURCE_PASSES * source.size > 0
                and math.prod(shape) > MAX_SOURCE_PASSES * CHUNK_ELEMENTS
            ):
                source = stage_tensor(source)
                max_gap = LOCAL_GAP_ELEMENTS
        self._source = source
        self._dim = dim
        self._max_gap_slices = max_gap // max(1, math.prod(shape[dim + 1 :]))
        super().__init__(source.dtype, shape, [source])

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        dim = self._dim
        indices = self._get_source_indices(offsets[dim], offsets[dim] + out.shape[dim])
        if isinstance(indices, range):
            ascending_out = out if indices.step > 0 else np.flip(out, dim)
            self._source.read_block_into(with_size(offsets, dim, min(indices[0], indices[-1])), ascending_out)
            return
        output_indices = np.argsort(indices, kind="stable")
        indices = indices[output_indices]
        cluster_starts = np.flatnonzero(np.diff(indices) > self._max_gap_slices + 1) + 1
        for start, stop in pairwise([0, *cluster_starts.tolist(), len(indices)]):
            if stop - start == 1:
                output_index = int(output_indices[start])
                output_slice = out[_build_indexer(dim, slice(output_index, output_index + 1))]
                self._source.read_block_into(with_size(offsets, dim, int(indices[start])), output_slice)
            else:
                self._read_cluster(offsets, out, indices[start:stop], output_indices[start:stop])

    def _get_source_indices(self, start: int, stop: int) -> range | Array:
        """Return the source index of each output slice in `start:stop`, as a range if they belong to one run."""
        size = self._source.shape[self._dim]
        first_run, last_run = np.searchsorted(self._output_starts, [start, stop - 1], "right") - 1
        if first_run == last_run:
            step = int(self._steps[first_run])
            first_index = int(self._source_starts[first_run] + step * (start - self._output_starts[first_run])) % size
            run = range(first_index, first_index + step * (stop - start), step)
            if 0 <= run[-1] < size:
                return run
        runs = slice(first_run, last_run + 1)
        counts = np.diff(self._output_starts[first_run : last_run + 2].clip(start, stop))
        indices = np.arange(start, stop)
        indices *= np.repeat(self._steps[runs], counts)
        indices += np.repeat(self._source_starts[runs] - self._steps[runs] * self._output_starts[runs], counts)
        indices %= size
        return indices

    def _read_cluster(self, offsets: Shape, out: Array, indices: Array, output_indices: Array) -> None:
        """Read the range that covers the ascending `indices`, and store those slices at `output_indices` of `out`."""
        dim = self._dim
        cluster_offsets = with_size(offsets, dim, int(indices[0]))
        cluster_shape = with_size(out.shape, dim, int(indices[-1] - indices[0]) + 1)
        for chunk_offsets, shape in iter_chunk_blocks(cluster_shape, max(CHUNK_ELEMENTS, self._source.read_unit)):
            source_offsets = add_indices(cluster_offsets, chunk_offsets)
            start = source_offsets[dim]
            in_chunk = slice(*indices.searchsorted([start, start + shape[dim]]))
            values = self._source.read_block(source_offsets, shape).view(out.dtype).take(indices[in_chunk] - start, dim)
            target = view_block(out, with_size(chunk_offsets, dim, 0), with_size(shape, dim, out.shape[dim]))
            target[_build_indexer(dim, _as_slice(output_indices[in_chunk]))] = values


def build_index_tensor(shape: Shape, dim: int, start: int = 0) -> LazyTensor:
    """Return an int64 tensor in which each element is `start` plus its index along `dim`."""

    def compute_block(offsets: Shape, sizes: Shape) -> Array:
        numbers = np.arange(sizes[dim], dtype=np.int64) + offsets[dim] + start
        return numbers.reshape(with_size((1,) * len(shape), dim, sizes[dim]))

    return ComputedTensor(DTYPES_BY_NAME["int64"], shape, [], compute_block)


def _build_indexer(dim: int, index: slice | Array) -> tuple[slice | Array, ...]:
    return (*[slice(None)] * dim, index)


def _as_slice(indices: Array) -> slice | Array:
    """Return `indices` as a slice if they are consecutive, since NumPy assigns to a slice several times as fast."""
    return slice(indices[0], indices[-1] + 1) if len(indices) and (np.diff(indices) == 1).all() else indices
