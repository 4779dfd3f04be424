"""Spherical linear interpolation (SLERP) between two tensors, each treated as one flat vector."""

import math
from typing import NamedTuple

import numpy as np

from ckptsurgeon.edits.merging.global_reduction import GlobalReduction
from ckptsurgeon.numerics.weighted_sums import (
    as_floats,
    build_overflow_error,
    build_weighted_sum,
    cast_sum,
    choose_compute_dtype,
)
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor

_COLLINEAR_COSINE = 0.9995  # beyond this, dividing the weights by the sine is numerically unstable
_DOT_ROW_SIZE = 1024  # small enough for a float32 dot product to be accurate, and for BLAS to use one thread
_MIN_SAFE_NORM = 1e-12  # between these norms, no significant square underflows or overflows float32
_MAX_SAFE_NORM = 1e18
_NORM_SCALE = 2.0**32  # norms are divided by it, so that even the norm of the largest float64 values is finite


class _Angle(NamedTuple):
    """The norms of two vectors, divided by `_NORM_SCALE`, and their cosine, which is 0 if either is a zero vector."""

    first_norm: float
    second_norm: float
    cosine: float


def interpolate_spherically(first: LazyTensor, second: LazyTensor, fraction: float, name: str) -> LazyTensor:
    """Return the tensor at `fraction` of the angle from `first` to `second`, in the dtype of `first`.

    Nearly parallel or opposite tensors are interpolated linearly. So is an element that is infinite or NaN in either
    tensor; it does not contribute to the angle.
    """
    linear = build_weighted_sum(first, [(fraction, second)], None, name)
    compute_dtype = choose_compute_dtype([first, second])
    if not first.size:
        return linear

    def upcast_pair(a: Array, b: Array) -> tuple[Array, Array]:
        return as_floats(a, first.dtype, compute_dtype), as_floats(b, second.dtype, compute_dtype)

    def compute_chunk_angle(start: int, stop: int) -> list[_Angle]:
        return [_compute_angle(*upcast_pair(first.read(start, stop), second.read(start, stop)))]

    get_cosine = GlobalReduction(first.size, lambda run_pass: _combine_angles(run_pass(compute_chunk_angle)).cosine)

    def interpolate_non_finite(a: Array, b: Array) -> Array:
        if (np.isfinite(a) & np.isfinite(b)).any():
            raise build_overflow_error(name)
        return linear.function(a, b)

    def interpolate_chunk(a: Array, b: Array) -> Array:
        cosine = get_cosine()
        if abs(cosine) > _COLLINEAR_COSINE:
            return linear.function(a, b)
        angle = math.acos(cosine)
        float_a, float_b = upcast_pair(a, b)
        with np.errstate(all="ignore"):
            total = float_a * (math.sin((1 - fraction) * angle) / math.sin(angle))
            total += float_b * (math.sin(fraction * angle) / math.sin(angle))
        return cast_sum(total, compute_dtype, first.dtype, name, lambda mask: interpolate_non_finite(a[mask], b[mask]))

    return ElementwiseTensor(first.dtype, [first, second], interpolate_chunk)


def _compute_angle(a: Array, b: Array) -> _Angle:
    """Return the norms of `a` and `b`, and their cosine.

    If a norm is outside the safe range, the non-finite elements are dropped and the rest are rescaled.
    """
    with np.errstate(all="ignore"):
        angle = _compute_unscaled_angle(a, b)
        if all(_MIN_SAFE_NORM < norm * _NORM_SCALE < _MAX_SAFE_NORM for norm in (angle.first_norm, angle.second_norm)):
            return angle
        is_finite = np.isfinite(a) & np.isfinite(b)
        a = a[is_finite]
        b = b[is_finite]
        scale_a = float(np.abs(a).max(initial=0)) or 1.0
        scale_b = float(np.abs(b).max(initial=0)) or 1.0
        angle = _compute_unscaled_angle(a / scale_a, b / scale_b)
    return _Angle(angle.first_norm * scale_a, angle.second_norm * scale_b, angle.cosine)


def _compute_unscaled_angle(a: Array, b: Array) -> _Angle:
    norm_a = math.sqrt(_compute_dot_product(a, a))
    norm_b = math.sqrt(_compute_dot_product(b, b))
    return _Angle(norm_a / _NORM_SCALE, norm_b / _NORM_SCALE, _compute_dot_product(a, b) / (norm_a * norm_b or 1))


def _compute_dot_product(a: Array, b: Array) -> float:
    split = a.size - a.size % _DOT_ROW_SIZE
    row_dots = np.vecdot(a[:split].reshape(-1, _DOT_ROW_SIZE), b[:split].reshape(-1, _DOT_ROW_SIZE))
    return float(row_dots.sum(dtype=np.float64) + np.vecdot(a[split:], b[split:]))


def _combine_angles(chunk_angles: list[_Angle]) -> _Angle:
    """Return the angle between two vectors from the angles of their chunks. The result is independent of the order."""
    first_norms, second_norms, _ = zip(*sorted(chunk_angles), strict=True)
    first_norm = math.hypot(*first_norms)
    second_norm = math.hypot(*second_norms)
    terms = (a / first_norm * (b / second_norm) * cosine for a, b, cosine in chunk_angles if a and b)
    return _Angle(first_norm, second_norm, math.fsum(terms))
