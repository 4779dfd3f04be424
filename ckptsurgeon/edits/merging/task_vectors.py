"""Adding task vectors to a base model. A task vector is a fine-tune minus its base, optionally sparsified by a mask."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
lazy import hashlib

import numpy as np

from ckptsurgeon.edits.merging.global_reduction import GlobalReduction
from ckptsurgeon.edits.merging.radix_select import find_array_cutoff, find_top_k_cutoff
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.numerics.weighted_sums import as_floats, build_overflow_error, cast_sum, choose_compute_dtype
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor

type MaskFunction = Callable[[Array, int], Array]
"""Takes a chunk of a task vector and its start index, and returns which of its elements to keep."""

type CombineFunction = Callable[[Sequence[Array]], Array]
"""Reduces the same masked and weighted chunk of all task vectors to one delta."""


class TaskVector(NamedTuple):
    model: LazyTensor
    weight: float
    compute_mask: MaskFunction | None = None


class TaskVectorSum(LazyTensor):
    """`base + combine([weight * mask * (model - base), ...])`, in the dtype of the first model."""

    may_fail = True

    def __init__(self, base: LazyTensor, vectors: Sequence[TaskVector], combine: CombineFunction, name: str) -> None:
        super().__init__(vectors[0].model.dtype, base.shape)
        self.inputs: Sequence[LazyTensor] = [base, *(vector.model for vector in vectors)]
        self.read_unit = max(data.read_unit for data in self.inputs)
        self._vectors = vectors
        self._combine = combine
        self._name = name
        self._compute_dtype = choose_compute_dtype(self.inputs)

    def read(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, self.dtype.numpy)
        with np.errstate(all="ignore"):
            for chunk_start, chunks in self._iter_input_chunks(start, stop):
                out[chunk_start - start :][: chunks[0].size] = self._compute_chunk(chunk_start, chunks)
        return out

    def _iter_input_chunks(self, start: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
        """Yield a start index and that chunk of each input. More models get smaller chunks, to bound the memory."""
        chunk_size = max(1, CHUNK_ELEMENTS // max(2, len(self._vectors)))
        read_size = max(chunk_size, stop - start) if self.read_unit > chunk_size or self.is_remote else chunk_size
        for read_start in range(start, stop, read_size):
            buffers = [data.read(read_start, min(read_start + read_size, stop)) for data in self.inputs]
            for offset in range(0, buffers[0].size, chunk_size):
                yield read_start + offset, [buffer[offset : offset + chunk_size] for buffer in buffers]

    def _compute_chunk(self, start: int, chunks: Sequence[Array]) -> Array:
        base = as_floats(chunks[0], self.inputs[0].dtype, self._compute_dtype)
        deltas = []
        for chunk, (model, weight, compute_mask) in zip(chunks[1:], self._vectors, strict=True):
            delta = _compute_delta(as_floats(chunk, model.dtype, self._compute_dtype), base, self._name)
            if compute_mask:
                delta *= compute_mask(delta, start)
            if weight != 1:
                delta *= weight
            deltas.append(delta)
        total = 0 - self._combine(deltas)
        np.subtract(base, total, out=total)  # subtracting 0.0 preserves -0.0, and adding 0.0 does not

        def copy_non_finite(mask: Array) -> Array:
            """Return the first model's elements at `mask`. They are equal in all inputs unless the sum overflowed."""
            if np.isfinite(base[mask]).any():
                raise build_overflow_error(self._name)
            return chunks[1].compress(mask)

        return cast_sum(total, self._compute_dtype, self.dtype, self._name, copy_non_finite)


def _compute_delta(model: Array, base: Array, name: str) -> Array:
    """Return `model - base`, with 0 where both are NaN or the same infinity, as in an attention mask."""
    with np.errstate(all="ignore"):
        delta: Array = model - base
    if np.isfinite(delta).all():
        return delta
    delta[(model == base) | (np.isnan(model) & np.isnan(base))] = 0
    non_finite_indices = np.flatnonzero(~np.isfinite(delta))
    if non_finite_indices.size:
        index = non_finite_indices[0]
        raise SurgeryError(
            f"{escape_control_characters(name)} contains {model[index]:g} in a fine-tune where the base contains "
            f"{base[index]:g}, so their difference is not finite.",
            f"Exclude it with {format_option('exclude', name)}.",
        )
    return delta


def build_top_k_mask(
    model: LazyTensor, base: LazyTensor, density: float, compute_dtype: DType, name: str
) -> MaskFunction | None:
    """Return a mask function for the `max(1, int(density * size))` largest magnitudes of `model - base`.

    `compute_dtype` must be the compute dtype of the base and all models. Returns None if all elements are kept.
    """
    k = max(1, int(density * base.size))
    if k >= base.size:
        return None

    def read_delta(start: int, stop: int) -> Array:
        model_values = as_floats(model.read(start, stop), model.dtype, compute_dtype)
        base_values = as_floats(base.read(start, stop), base.dtype, compute_dtype)
        return _compute_delta(model_values, base_values, name)

    get_cutoff = GlobalReduction(base.size, partial(find_top_k_cutoff, read_delta, base.size, compute_dtype.bits, k))

    def compute_mask(delta: Array, start: int) -> Array:
        cutoff = find_array_cutoff(delta, k) if delta.size == base.size else get_cutoff()
        return cutoff.compute_mask(delta, start)

    return compute_mask


def build_random_mask(density: float, *key: int | str) -> MaskFunction:
    """Return a mask function that keeps each element with probability `density`, based only on `key` and its index."""
    seed = int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=16).digest())

    def compute_mask(delta: Array, start: int) -> Array:
        # NumPy guarantees that this stream never changes. Each 64-bit number serves two elements.
        word_index, offset = divmod(start, 2)
        words = np.random.PCG64(seed).advance(word_index).random_raw((offset + delta.size + 1) // 2)
        return words.view(np.uint32)[offset : offset + delta.size] < round(density * 2**32)

    return compute_mask
