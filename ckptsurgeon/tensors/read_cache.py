"""Lazy tensors that cache values between reads, and releasing a cache after the last chunk that needs it."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.geometry import view_block
from ckptsurgeon.tensors.lazy import LOCAL_GAP_ELEMENTS, ArrayTensor, BlockwiseTensor, LazyTensor, Shape
from ckptsurgeon.tensors.remote_reads import walk_graph_with_remote_spans

type ChunkFunction[Result] = Callable[[int, int, int], Result]
"""Called with the index of a tensor group, and the start and stop of a chunk within it."""

_PENDING_COUNTS_LOCK = threading.Lock()
_pending_counts: Counter[LazyTensor] = Counter()  # per node with a cache: the elements still to be computed from it


@contextmanager
def release_caches_after_use[Result](
    groups: Sequence[Sequence[LazyTensor]], function: ChunkFunction[Result]
) -> Iterator[ChunkFunction[Result]]:
    """Wrap `function` so that each cache in `groups` is released after the last chunk that needs it.

    `groups` and `function` are as in `map_chunks`. Exiting the context releases the remaining caches.
    """
    caches_by_group = _find_caches_by_group(groups)
    remaining_counts = dict.fromkeys(caches_by_group, 0)

    def add_pending_count(index: int, element_count: int) -> None:
        with _PENDING_COUNTS_LOCK:
            remaining_counts[index] += element_count
            for node in caches_by_group[index]:
                _pending_counts[node] += element_count
                if not _pending_counts[node]:
                    del _pending_counts[node]
                    node.release()

    def call_and_release(index: int, start: int, stop: int) -> Result:
        result = function(index, start, stop)
        if index in caches_by_group:
            add_pending_count(index, start - stop)
        return result

    try:
        for index in caches_by_group:
            add_pending_count(index, groups[index][0].size)
        yield call_and_release if caches_by_group else function
    finally:
        for index in caches_by_group:
            add_pending_count(index, -remaining_counts[index])


def _find_caches_by_group(groups: Sequence[Sequence[LazyTensor]]) -> dict[int, list[LazyTensor]]:
    """Return the nodes with a cache, by the index of each group that depends on any."""
    caches_by_group = {}
    for index, group in enumerate(groups):
        if any(map(_may_depend_on_cache, group)):
            caches = [
                node
                for node, _ in walk_graph_with_remote_spans(group)
                if isinstance(node, LazyTensor) and node.has_cache
            ]
            if caches:
                caches_by_group[index] = caches
    return caches_by_group


def _may_depend_on_cache(data: LazyTensor) -> bool:
    """Return whether `data` may depend on a node with a cache, without traversing its graph."""
    return data.has_cache or (not data.is_stored and not data.span and bool(data.inputs))


class CachedTensor(BlockwiseTensor):
    """A tensor whose first read calls `create_copy` for a copy of all its values, which serves the later reads."""

    has_cache = True

    def __init__(
        self, dtype: DType, shape: Shape, inputs: Sequence[LazyTensor], create_copy: Callable[[], LazyTensor]
    ) -> None:
        super().__init__(dtype, shape, inputs)
        self._create_copy = create_copy
        self._lock = threading.Lock()
        self.cached_copy: LazyTensor | None = None

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        with self._lock:
            cached_copy = self.cached_copy or self._create_copy()
            self.cached_copy = cached_copy
        cached_copy.read_block_into(offsets, out)

    def release(self) -> None:
        self.cached_copy = None


class FullyComputedTensor(LazyTensor):
    """A tensor that `compute` can only produce in full. It is cached in memory while it is read in chunks."""

    def __init__(self, dtype: DType, shape: Shape, inputs: Sequence[LazyTensor], compute: Callable[[], Array]) -> None:
        super().__init__(dtype, shape)
        self._compute = compute
        self.read_unit = max(1, self.size)
        self.may_fail = bool(inputs)
        self._cache = None
        if self.size > LOCAL_GAP_ELEMENTS:
            self._cache = CachedTensor(dtype, shape, inputs, lambda: ArrayTensor(dtype, compute().reshape(shape)))
        self.inputs = [self._cache] if self._cache else inputs

    def read(self, start: int, stop: int) -> Array:
        if self._cache and stop - start < self.size:
            return self._cache.read(start, stop)
        return self._compute().ravel().view(self.dtype.numpy)[start:stop]

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        if self._cache:
            self._cache.read_block_into(offsets, out)
        else:
            out[...] = view_block(self.to_array().view(out.dtype), offsets, out.shape)

    def estimate_block_cost(self, shape: Shape) -> int:
        return math.prod(shape)
