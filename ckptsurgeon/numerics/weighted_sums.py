"""Weighted sums of lazy tensors, computed in at least float32."""

from collections.abc import Callable, Sequence

import numpy as np

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.numerics.casting import cast_chunk, may_exceed_range, upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import COMPLEX128, FLOAT32, FLOAT64, DType
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor, Shape


def blend_tensors(current: LazyTensor, new: LazyTensor, strength: float, name: str) -> LazyTensor:
    """Return `(1 - strength) * current + strength * new`.

    Integer and bool tensors, such as counters and masks, are not interpolated: the result is `new` if `strength` is at
    least 0.5, and otherwise `current`.
    """
    if current.dtype.is_inexact and strength:
        return BlendTensor(current, new, strength, name)
    return new if strength >= 0.5 else current


class BlendTensor(LazyTensor):
    """A linear interpolation from `current` to `new`. It exposes its operands, so that torch can compute it too."""

    is_composite = True
    is_elementwise = True
    inputs: tuple[LazyTensor, LazyTensor]

    def __init__(self, current: LazyTensor, new: LazyTensor, strength: float, name: str) -> None:
        self.current = current
        self.new = new
        self.strength = strength
        self.name = name
        self.may_fail = may_exceed_range(new.dtype, current.dtype)  # the result is between the two operands
        self.dtype = current.dtype
        self.shape = current.shape
        self.size = current.size
        self.inputs = (current, new)
        self.read_unit = max(current.read_unit, new.read_unit)

    def read(self, start: int, stop: int) -> Array:
        return self._as_weighted_sum().read(start, stop)

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        self._as_weighted_sum().read_block_into(offsets, out)

    def estimate_block_cost(self, shape: Shape) -> int:
        return self._as_weighted_sum().estimate_block_cost(shape)

    def _as_weighted_sum(self) -> LazyTensor:
        return build_weighted_sum(self.current, [(self.strength, self.new)], None, self.name)

    @property
    def compute_dtype(self) -> DType:
        return choose_compute_dtype(self.inputs)

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        return BlendTensor(
            self.current.slice_block(offsets, shape), self.new.slice_block(offsets, shape), self.strength, self.name
        )


def build_weighted_sum(
    start: LazyTensor, terms: Sequence[tuple[float, LazyTensor]], base: LazyTensor | None, name: str
) -> ElementwiseTensor:
    """Return `start + sum(weight * (data - base) for weight, data in terms)`, in the dtype of `start`.

    `base` defaults to `start`. Differences are summed rather than values, so that a tensor that is equal in all inputs
    is returned bit for bit.
    """
    inputs = [start, *(data for _, data in terms)]
    if base:
        inputs.append(base)
    function = _WeightedSumFunction([weight for weight, _ in terms], inputs, bool(base), name)
    return ElementwiseTensor(start.dtype, inputs, function)


class _WeightedSumFunction:
    """Computes `build_weighted_sum` on one chunk of each input: `start`, the terms, and the base if `has_base`."""

    def __init__(self, weights: Sequence[float], inputs: Sequence[LazyTensor], has_base: bool, name: str) -> None:
        self._weights = weights
        self._inputs = inputs
        self._has_base = has_base
        self._base_index = -1 if has_base else 0
        self._name = name
        self._result_dtype = inputs[0].dtype
        self._compute_dtype = choose_compute_dtype(inputs)

    def __call__(self, *chunks: Array) -> Array:
        def compute_non_finite(mask: Array) -> Array:
            return self._sum_non_finite([chunk[mask] for chunk in chunks])

        with np.errstate(all="ignore"):
            total = self._sum_differences(chunks, self._compute_dtype)
            return cast_sum(total, self._compute_dtype, self._result_dtype, self._name, compute_non_finite)

    def _sum_differences(self, chunks: Sequence[Array], dtype: DType) -> Array:
        values = [as_floats(chunk, data.dtype, dtype) for chunk, data in zip(chunks, self._inputs, strict=True)]
        total = values[0]
        base = values[self._base_index]
        for weight, term in zip(self._weights, values[1:], strict=False):
            # The negated term is subtracted, since subtracting 0.0 preserves -0.0 and adding 0.0 does not.
            negated_term = base - term if weight >= 0 else term - base
            negated_term *= abs(weight)
            total = np.subtract(total, negated_term, out=negated_term)
        return total

    def _sum_non_finite(self, chunks: Sequence[Array]) -> Array:
        """Compute, in double precision, the elements that have an infinity, a NaN or an overflow.

        If a mask is -inf in every input, the differences are NaN, but the result must still be -inf.
        """
        double_dtype = COMPLEX128 if self._result_dtype.kind == "complex" else FLOAT64
        values = [chunk.astype(double_dtype.numpy) for chunk in chunks]
        weights = self._weights
        factors = [1, *weights, -sum(weights)] if self._has_base else [1 - sum(weights), *weights]
        direct_sum = sum(factor * value for factor, value in zip(factors, values, strict=True) if factor)
        total = self._sum_differences(chunks, double_dtype)
        total = np.where(np.isfinite(total), total, direct_sum)
        is_unchanged = np.logical_and.reduce([value == values[self._base_index] for value in values[1:]])
        is_unchanged |= np.isnan(values[0]) & np.isnan(total)
        result = cast_chunk(np.where(is_unchanged, 0, total), double_dtype, self._result_dtype, self._name)
        return np.where(is_unchanged, chunks[0], result)


def choose_compute_dtype(inputs: Sequence[LazyTensor]) -> DType:
    """Return the dtype in which to compute a result that has the dtype of `inputs[0]`."""
    if inputs[0].dtype.kind == "complex":
        return COMPLEX128
    return FLOAT64 if any(data.dtype is FLOAT64 for data in inputs) else FLOAT32


def as_floats(chunk: Array, chunk_dtype: DType, compute_dtype: DType) -> Array:
    """Return `chunk` in `compute_dtype`. The result may be `chunk` itself."""
    return upcast_small_floats(chunk, chunk_dtype).astype(compute_dtype.numpy, copy=False)


def cast_sum(
    total: Array, compute_dtype: DType, result_dtype: DType, name: str, compute_non_finite: Callable[[Array], Array]
) -> Array:
    """Cast `total` from `compute_dtype` to `result_dtype`. This may overwrite `total`.

    `compute_non_finite` takes the mask of the non-finite elements, and returns their values in `result_dtype`. The
    other elements are not affected, so that no value depends on the chunk boundaries.
    """
    if np.isfinite(total).all():
        return cast_chunk(total, compute_dtype, result_dtype, name)
    is_non_finite = ~np.isfinite(total)
    total[is_non_finite] = 0
    result = cast_chunk(total, compute_dtype, result_dtype, name)
    result[is_non_finite] = compute_non_finite(is_non_finite)
    return result


def build_overflow_error(name: str) -> SurgeryError:
    return SurgeryError(
        f"Merging {escape_control_characters(name)} overflows: the result is too large for the compute dtype.",
        f"Exclude it with {format_option('exclude', name)}.",
    )
