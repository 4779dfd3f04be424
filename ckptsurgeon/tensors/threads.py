"""Processing tensors in chunks on all cores. NumPy, torch and file I/O release the GIL."""

import _thread
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import cache
from itertools import chain
from queue import SimpleQueue

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array, ByteSource, RemoteSpan
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, is_mostly_serial
from ckptsurgeon.tensors.read_cache import ChunkFunction, release_caches_after_use
from ckptsurgeon.tensors.remote_reads import (
    COALESCED_REQUEST_BYTES,
    PAGE_BYTES,
    PAGE_CACHE_BYTES,
    coalesce_requests,
    coalesce_small_spans,
    list_remote_spans,
    walk_graph_with_remote_spans,
)

REQUESTS_IN_FLIGHT = 16  # threads that read remote files; they mostly wait, so the core count does not matter
_MAX_LOCAL_THREADS = 8  # beyond this, memory and disk bandwidth are the limit, and each thread needs a few chunks
_BATCH_BYTES = 8 << 20  # a thread receives chunks in batches of about this size
_SMALL_TENSOR_BYTES = 32 << 10  # tensors up to this size are processed on the calling thread
_MALLOC_THRESHOLD_BYTES = 16 << 20  # see `_raise_malloc_threshold`
_MAX_READ_DEPTH = 64  # nested reads on one stack; each takes up to ten of Python's 1,000 frames

type ChunkRange = tuple[int, int, int]  # the index of a tensor group, and the start and stop within it


def get_core_count() -> int:
    return os.process_cpu_count() or 1


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], *, remote: bool = False
) -> list[Result]:
    """Map `function` over `jobs` in parallel. When this returns or raises, no job is still running.

    Pass `remote` for jobs that wait for the network, to run more threads than there are cores.

    This uses bare threads and locks rather than `ThreadPoolExecutor`. Ctrl-C can leave an executor's locks acquired
    forever, and an executor accepts no work once the interpreter is about to exit.
    """
    thread_count = min(REQUESTS_IN_FLIGHT if remote else min(get_core_count(), _MAX_LOCAL_THREADS), len(jobs))
    if thread_count <= 1:
        return [function(job) for job in jobs]
    pending = deque(enumerate(jobs))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def run_pending_jobs(running_lock: _thread.LockType, caught_type: type[BaseException]) -> None:
        """Run jobs until `pending` is empty. The caller joins this thread by acquiring `running_lock`."""
        with running_lock, suppress(IndexError):
            while True:
                index, job = pending.popleft()
                try:
                    results[index] = function(job)
                except caught_type as error:
                    errors[index] = error
                    pending.clear()

    caller_lock, *worker_locks = [_thread.allocate_lock() for _ in range(thread_count)]
    try:
        with suppress(RuntimeError):  # if no thread can be started, the calling thread runs all jobs
            for lock in worker_locks:
                _thread.start_new_thread(copy_context().run, (run_pending_jobs, lock, BaseException))
        run_pending_jobs(caller_lock, Exception)
    finally:
        pending.clear()
        for lock in worker_locks:
            with lock:
                pass
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(jobs))]


def iter_batches[Item](items: Iterable[Item], get_size: Callable[[Item], int], threshold: int) -> Iterator[list[Item]]:
    """Yield `items` in order, in batches that end as soon as their total size reaches `threshold`."""
    batch = []
    batch_size = 0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= threshold:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def iter_prefetched_sources(sources: Iterable[ByteSource]) -> Iterator[ByteSource]:
    """Yield `sources` to a loop that reads them sequentially. Small remote ones are prefetched in parallel."""
    for batch in iter_batches(sources, lambda source: source.size + PAGE_BYTES, PAGE_CACHE_BYTES // 2):
        map_in_threads(RemoteSpan.prefetch, coalesce_small_spans(list_remote_spans(batch)), remote=True)
        yield from batch


class _NewStackTensor(LazyTensor):
    """Reads a tensor on a new thread, where Python's recursion depth starts at zero."""

    depth = 0

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.dtype, source.shape)
        self.inputs = (source,)
        self.read_unit = source.read_unit
        self._source = source

    def read(self, start: int, stop: int) -> Array:
        queue: SimpleQueue[Array | BaseException] = SimpleQueue()

        def read_source() -> None:
            try:
                queue.put(self._source.read(start, stop))
            except BaseException as error:
                queue.put(error)

        _thread.start_new_thread(copy_context().run, (read_source,))
        result = queue.get()
        if isinstance(result, BaseException):
            raise result
        return result


def with_bounded_depth(data: LazyTensor) -> LazyTensor:
    """Return a tensor with the values of `data` that more edits can wrap without reaching the recursion limit."""
    return data if data.depth < _MAX_READ_DEPTH else _NewStackTensor(data)


def map_chunks[Result](
    groups: Sequence[Sequence[LazyTensor]], function: ChunkFunction[Result], *, chunk_size: int = CHUNK_ELEMENTS
) -> list[list[Result]]:
    """Call `function(index, start, stop)` for each chunk of each `groups[index]`. Returns the results of each group.

    A group is one or more tensors that are read together, in the same chunks.
    """
    if not groups:
        return []
    nodes, spans = zip(*walk_graph_with_remote_spans(chain(*groups)), strict=True)
    tensors = [node for node in nodes if isinstance(node, LazyTensor)]
    _synchronize_devices(tensors)
    has_caches = any(data.has_cache for data in tensors)
    with release_caches_after_use(groups, function) if has_caches else nullcontext(function) as wrapped_function:
        if any(spans):
            return _map_remote_chunks(groups, wrapped_function, chunk_size)
        return _map_local_chunks(groups, wrapped_function, chunk_size)


def read_and_discard_tensors(tensors: Sequence[LazyTensor]) -> None:
    """Read all of `tensors`, only to raise the errors that reading raises."""
    map_chunks([[data] for data in tensors], lambda index, start, stop: tensors[index].read(start, stop).size)


def _synchronize_devices(tensors: Sequence[LazyTensor]) -> None:
    """Wait once per device for the caller's stream, since worker threads read on the default stream."""
    tensors_by_device = {
        data.tensor.device: data for data in tensors if data.tensor is not None and not data.tensor.is_cpu
    }
    for data in tensors_by_device.values():
        data.synchronize()


def _map_remote_chunks[Result](
    groups: Sequence[Sequence[LazyTensor]], function: ChunkFunction[Result], chunk_size: int
) -> list[list[Result]]:
    chunks: list[ChunkRange] = []
    for index, (data, *peers) in enumerate(groups):
        chunks += [(index, start, stop) for start, stop in data.iter_chunk_ranges(*peers, chunk_size=chunk_size)]
    results: list[list[Result]] = [[] for _ in groups]
    for (index, _, _), result in zip(chunks, map_listed_chunks(groups, chunks, function), strict=True):
        results[index].append(result)
    return results


def _map_local_chunks[Result](
    groups: Sequence[Sequence[LazyTensor]], function: ChunkFunction[Result], chunk_size: int
) -> list[list[Result]]:
    results: list[list[Result]] = [[] for _ in groups]
    large_indices = []
    for index, group in enumerate(groups):
        data = group[0]
        if data.nbytes > _SMALL_TENSOR_BYTES or data.read_unit > CHUNK_ELEMENTS:
            large_indices.append(index)
        elif data.size:  # on a small tensor, threads would only contend for the GIL
            results[index].append(function(index, 0, data.size))
    batches = _batch_local_chunks(groups, large_indices, chunk_size)
    if batches:
        _raise_malloc_threshold()
    results_by_batch = map_in_threads(lambda batch: [function(*chunk) for chunk in batch], batches)
    for batch, batch_results in zip(batches, results_by_batch, strict=True):
        for (index, _, _), result in zip(batch, batch_results, strict=True):
            results[index].append(result)
    return results


def _batch_local_chunks(
    groups: Sequence[Sequence[LazyTensor]], indices: Iterable[int], chunk_size: int
) -> list[list[ChunkRange]]:
    """Split the groups at `indices` into batches of about `_BATCH_BYTES`. A serial tensor is never split."""
    batches: list[list[ChunkRange]] = []
    free_bytes = 0
    for index in indices:
        data, *peers = groups[index]
        is_serial = is_mostly_serial(data)
        for start, stop in data.iter_chunk_ranges(*peers, chunk_size=chunk_size):
            if free_bytes <= 0 and not (start and is_serial):
                batches.append([])
                free_bytes = _BATCH_BYTES
            batches[-1].append((index, start, stop))
            free_bytes -= (stop - start) * data.dtype.itemsize
    return batches


def map_listed_chunks[Result](
    groups: Sequence[Sequence[LazyTensor]], chunks: Sequence[ChunkRange], function: ChunkFunction[Result]
) -> list[Result]:
    """Call `function` for each of `chunks`, one per job. Small remote tensors that can share a request share a job."""
    indices = {index for index, _, _ in chunks}
    spans_by_group = {index: list_remote_spans(groups[index]) for index in indices}
    small_sizes = _find_small_remote_groups(groups, spans_by_group)

    def run_batch(batch: Sequence[ChunkRange]) -> dict[ChunkRange, Result]:
        spans = chain.from_iterable(spans_by_group[index] for index, _, _ in batch if index in small_sizes)
        for request in coalesce_small_spans(spans):
            request.prefetch()
        return {chunk: function(*chunk) for chunk in batch}

    batches = _batch_remote_chunks(chunks, spans_by_group, small_sizes)
    results: dict[ChunkRange, Result] = {}
    for batch_results in map_in_threads(run_batch, batches, remote=any(spans_by_group.values())):
        results |= batch_results
    return [results[chunk] for chunk in chunks]


def _find_small_remote_groups(
    groups: Sequence[Sequence[LazyTensor]], spans_by_group: dict[int, list[RemoteSpan]]
) -> dict[int, int]:
    """Return the remote byte count of each group that is small enough to share a request, by its index."""
    sizes = {}
    for index, spans in spans_by_group.items():
        nbytes = sum(span.size for span in spans)
        if 0 < nbytes <= COALESCED_REQUEST_BYTES and groups[index][0].size <= CHUNK_ELEMENTS:
            sizes[index] = nbytes
    return sizes


def _batch_remote_chunks(
    chunks: Sequence[ChunkRange], spans_by_group: dict[int, list[RemoteSpan]], small_sizes: dict[int, int]
) -> list[Sequence[ChunkRange]]:
    batches: list[Sequence[ChunkRange]] = [[chunk] for chunk in chunks if chunk[0] not in small_sizes]
    small_chunks = ((spans_by_group[chunk[0]][0], chunk) for chunk in chunks if chunk[0] in small_sizes)
    for _, adjacent_chunks in coalesce_requests(small_chunks):
        # These chunks may also read other files, and prefetched bytes must remain in the page cache until read.
        batches += iter_batches(
            adjacent_chunks, lambda chunk: small_sizes[chunk[0]], PAGE_CACHE_BYTES // REQUESTS_IN_FLIGHT
        )
    return batches


@cache
def _raise_malloc_threshold() -> None:
    """Make glibc reuse the memory of freed chunks.

    Above a threshold, glibc returns freed memory to the kernel. Each chunk would then cause new page faults, at
    several times the cost of reading it. Allocating and freeing one large block, without touching it, raises that
    threshold permanently.
    """
    np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)
