"""Lazy LoRA factors that are computed one matrix at a time, and then stored in a temporary file."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ckptsurgeon.edits.lora.factors import FactorPair
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.numerics.low_rank import (
    MAX_SINGLE_THREAD_ELEMENTS,
    LowRankFactors,
    approximate_matrix,
    approximate_product,
)
from ckptsurgeon.numerics.weighted_sums import choose_compute_dtype
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import ArrayTensor, LazyTensor, Shape
from ckptsurgeon.tensors.read_cache import CachedTensor
from ckptsurgeon.tensors.staging import TemporaryFile
from ckptsurgeon.tensors.threads import map_chunks, map_in_threads


class _Result(NamedTuple):
    factors: FactorPair
    retained_energy: float
    total_energy: float


class _Task:
    """The approximation of one matrix of `layer`, which runs at most once."""

    def __init__(self, layer: str, element_count: int, compute: Callable[[], _Result]) -> None:
        self.layer = layer
        self.element_count = element_count
        self._compute = compute
        self._lock = threading.Lock()
        self._result: _Result | None = None

    def get_result(self) -> _Result:
        with self._lock:
            if self._result is None:
                self._result = self._compute()
            return self._result


class Factorizer:
    """Plans the low-rank approximations of one edit. A layer may have several, one for each expert."""

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._file_lock = threading.Lock()

    def factorize_difference(
        self, layer: str, tuned: LazyTensor, base: LazyTensor, rank: int, *, transposed: bool
    ) -> FactorPair:
        """Return the factors of `tuned - base` as a matrix with the same row count, or of its transpose."""
        dtype = choose_compute_dtype([tuned, base])
        shape = (tuned.shape[0], math.prod(tuned.shape[1:]))

        def approximate() -> LowRankFactors:
            difference = _read_difference(tuned, base, dtype, layer).reshape(shape)
            return approximate_matrix(difference.T if transposed else difference, rank)

        return self._add_task(layer, [tuned, base], shape[::-1] if transposed else shape, rank, approximate)

    def factorize_product(self, layer: str, factors: FactorPair, rank: int) -> FactorPair:
        """Return the factors of the best approximation of `factors.b @ factors.a`."""
        dtype = choose_compute_dtype(factors)

        def approximate() -> LowRankFactors:
            a, b = (cast_lazy_tensor(data, dtype, layer).to_array() for data in factors)
            return approximate_product(a, b, rank)

        return self._add_task(layer, factors, (factors.b.shape[0], factors.a.shape[1]), rank, approximate)

    def compute_shares(self) -> dict[str, float]:
        """Compute all factors, and return the share of each layer's squared Frobenius norm that they retain."""
        # Small matrices are computed concurrently. A large one uses all threads, so that only one is in memory.
        map_in_threads(
            _Task.get_result, [task for task in self._tasks if task.element_count <= MAX_SINGLE_THREAD_ELEMENTS]
        )
        results_by_layer = defaultdict(list)
        for task in self._tasks:
            results_by_layer[task.layer].append(task.get_result())
        shares = {}
        for layer, results in results_by_layer.items():
            total_energy = sum(result.total_energy for result in results)
            shares[layer] = sum(result.retained_energy for result in results) / total_energy if total_energy else 1.0
        return shares

    def _add_task(
        self,
        layer: str,
        inputs: Sequence[LazyTensor],
        shape: Shape,
        rank: int,
        approximate: Callable[[], LowRankFactors],
    ) -> FactorPair:
        """Return the lazy factors that `approximate` computes from `inputs`, for a matrix of `shape`."""
        dtype = choose_compute_dtype(inputs)
        task = _Task(layer, inputs[0].size, partial(self._compute_result, layer, dtype, approximate))
        self._tasks.append(task)
        return FactorPair(
            CachedTensor(dtype, (rank, shape[1]), inputs, lambda: task.get_result().factors.a),
            CachedTensor(dtype, (shape[0], rank), inputs, lambda: task.get_result().factors.b),
        )

    def _compute_result(self, layer: str, dtype: DType, approximate: Callable[[], LowRankFactors]) -> _Result:
        try:
            result = approximate()
        except FloatingPointError as error:
            raise SurgeryError(
                f"The update of {escape_control_characters(layer)} cannot be approximated: {error}.",
                "Run check on the inputs, to find their NaN and inf values.",
            ) from None
        with self._file_lock:
            factors = FactorPair(*(self._file.append(ArrayTensor(dtype, values)) for values in (result.a, result.b)))
        return _Result(factors, result.retained_energy, result.total_energy)

    @cached_property
    def _file(self) -> TemporaryFile:
        return TemporaryFile()


def _read_difference(tuned: LazyTensor, base: LazyTensor, dtype: DType, name: str) -> Array:
    """Return `tuned - base` as a flat array of `dtype`, without reading either of them in full."""
    difference = np.empty(tuned.size, dtype.numpy)
    operands = [cast_lazy_tensor(data, dtype, name) for data in (tuned, base)]

    def subtract_chunk(_: int, start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            np.subtract(operands[0].read(start, stop), operands[1].read(start, stop), out=difference[start:stop])

    map_chunks([operands], subtract_chunk)
    return difference
