"""Reductions over a whole tensor that its chunks depend on. All threads that need the result share the work."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, Protocol

from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, is_mostly_serial
from ckptsurgeon.tensors.staging import stage_tensor


class ReducePass(Protocol):
    """Runs one pass over a tensor, and returns the sum of `function(start, stop)` over its chunks.

    The terms are added with `+=`, in any order. So they should be integers or lists, but not floats.
    """

    def __call__[Total](self, function: Callable[[int, int], Total], /) -> Total: ...


class GlobalReduction[Value]:
    """The value of `compute(run_pass)` for a tensor of `size` elements, at least one. The first call computes it.

    Each thread that calls meanwhile also runs `compute`, and they share the chunks of each pass. So `compute` must
    run the same passes every time. An error or Ctrl-C in a pass stops all threads, and a later call restarts.
    """

    def __init__(self, size: int, compute: Callable[[ReducePass], Value]) -> None:
        self._size = size
        self._compute = compute
        self._passes: dict[int, _SharedPass] = {}
        self._value: Value | None = None

    def __call__(self) -> Value:
        passes = self._passes  # read before `_value`, since another thread replaces it once the value is computed
        pass_indices = count()

        def run_pass(function: Callable[[int, int], Any]) -> Any:
            return passes.setdefault(next(pass_indices), _SharedPass(self._size)).reduce_chunks(function)

        if self._value is None:
            try:
                self._value = self._compute(run_pass)
            finally:
                if self._passes is passes:
                    self._passes = {}
        return self._value


class _SharedPass:
    """One pass that any number of threads can join. It uses only bare locks, which Ctrl-C cannot leave acquired."""

    def __init__(self, size: int) -> None:
        self._size = size
        # The chunk size is halved, since each thread that joins already has a chunk in memory.
        self._chunk_size = max(1, CHUNK_ELEMENTS // 2)
        self._pending_starts = deque(range(0, size, self._chunk_size))
        self._worker_locks: list[threading.Lock] = []  # one per thread, acquired while it processes chunks
        self._total_lock = threading.Lock()
        self._total: Any = None
        self._error: BaseException | None = None

    def reduce_chunks(self, function: Callable[[int, int], Any]) -> Any:
        """Process chunks until none is pending, wait for the other threads' chunks, and return the total."""
        worker_lock = threading.Lock()
        with worker_lock:
            self._worker_locks.append(worker_lock)
            try:
                for start in self._iter_pending_starts():
                    self._add_term(function(start, min(start + self._chunk_size, self._size)))
            except BaseException as error:
                self._error = error
                self._pending_starts.clear()
                raise
        for lock in self._worker_locks:
            with lock:
                pass
        if self._error:
            raise self._error
        return self._total

    def _add_term(self, term: Any) -> None:
        with self._total_lock:
            if self._total is None:
                self._total = term
            else:
                self._total += term

    def _iter_pending_starts(self) -> Iterator[int]:
        while True:
            try:
                yield self._pending_starts.popleft()
            except IndexError:
                return


def stage_expensive_tensor(data: LazyTensor) -> LazyTensor:
    """Return a staged copy of `data` if each pass would download, decompress or sample it again, else `data`."""
    return stage_tensor(data) if data.size and (data.is_remote or is_mostly_serial(data)) else data
