"""Casting lazy tensors. Values in range convert as in torch, bit for bit. A value out of range is an error."""

import numbers
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, FLOAT32, FLOAT64, DType
from ckptsurgeon.tensors.lazy import BlockwiseTensor, ElementwiseTensor, LazyTensor, Shape


def cast_lazy_tensor(data: LazyTensor, dtype: DType, name: str, *, selector: str | None = None) -> LazyTensor:
    """Return `data` as a lazy tensor of `dtype`. Reading a value that is out of range raises.

    Args:
        name: The tensor's name, for error messages.
        selector: The selector that the error advises excluding. None means `name`, and "" omits that advice.
    """
    if data.dtype is dtype:
        return data
    validate_cast_dtypes(data.dtype, dtype, name)
    return ElementwiseTensor(
        dtype,
        [data],
        lambda values: cast_chunk(values, data.dtype, dtype, name, selector),
        may_fail=may_exceed_range(data.dtype, dtype),
    )


def validate_cast_dtypes(source: DType, target: DType, name: str) -> None:
    if "opaque" in (source.kind, target.kind) or (source.kind == "complex" and target.kind != "complex"):
        raise SurgeryError(
            f"{escape_control_characters(name)} is {source}, which cannot be cast to {target}.",
            f"Exclude it with {format_option('exclude', name)}.",
        )


def cast_chunk(values: Array, source: DType, target: DType, name: str, selector: str | None = None) -> Array:
    """Cast `values` from `source` to `target`. `name` and `selector` are as in `cast_lazy_tensor`."""
    if source is target:
        return values
    values = upcast_small_floats(values, source)
    if may_exceed_range(source, target):
        outlier = find_first_out_of_range_value(values, target)
        if outlier is not None:
            raise build_range_error(outlier, target, name, name if selector is None else selector, is_model=False)
    with np.errstate(all="ignore"):
        if target.kind == "float" and target.bits < 32:
            values = values.astype(np.float32, copy=False)  # as torch does, also for float64
            if target.bits == 8:
                return _cast_to_float8(values, target)
        return values.astype(target.numpy, copy=False)


def _cast_to_float8(values: Array, target: DType) -> Array:
    # The key is a float32's high 16 bits, with the last one set if any of the low 16 bits is.
    # Rounding only depends on whether those low bits are all zero.
    bits = values.view(np.uint32)
    keys = ((bits & 0xFFFF) + 0xFFFF | bits) >> 16
    return _get_downcast_table(target).take(keys, mode="wrap").view(target.numpy)


def upcast_small_floats(values: Array, dtype: DType) -> Array:
    """Return `values` in float32 if `dtype` is a narrower float, else unchanged. NumPy is much faster on float32."""
    if dtype.kind != "float" or dtype.bits >= 32:
        return values
    if dtype.name == "bfloat16":
        return values.astype(np.float32)
    result: Array = _get_upcast_table(dtype).take(values.view(dtype.copy_dtype), mode="wrap")
    return result


# NumPy and ml_dtypes convert float16 and float8 one value at a time. A lookup table is three to ten times faster.
@cache
def _get_upcast_table(dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.arange(1 << dtype.bits).astype(dtype.copy_dtype).view(dtype.numpy).astype(np.float32)


@cache
def _get_downcast_table(dtype: DType) -> Array:
    return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(dtype.numpy).view(np.uint8)


@cache
def may_exceed_range(source: DType, target: DType) -> bool:
    """Return whether `source` has values that `target` cannot represent: too large, infinite or fractional ones."""
    if source.is_inexact and not target.is_inexact:
        return True
    return (
        source.range[0] < target.range[0]
        or source.range[1] > target.range[1]
        or (not _has_infinity(target) and _has_infinity(source))
    )


@cache
def _has_infinity(dtype: DType) -> bool:
    return dtype.is_inexact and bool(np.isinf(np.array(np.inf, FLOAT32.numpy).astype(dtype.numpy)))


def is_range_representable(min_and_max: Iterable[Any], is_float: bool, target: DType) -> bool:
    """Return whether a tensor's minimum and maximum prove that `target` can represent all of its values."""
    low, high = target.range
    return (target.is_inexact or not is_float) and all(low <= value <= high for value in min_and_max)


def find_first_out_of_range_value(values: Array, target: DType) -> Any:
    """Return the first of `values` that `target` cannot represent, or None."""
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if not values.size or _has_small_norm(values, target):
        return None
    is_float = values.dtype.kind == "f"
    min_and_max = (reduction().item() for reduction in (values.min, values.max))  # computed only if needed
    if is_range_representable(min_and_max, is_float, target):
        return None
    mask = _compute_out_of_range_mask(values, is_float, target)
    return values[mask][0] if mask.any() else None


def _compute_out_of_range_mask(values: Array, is_float: bool, target: DType) -> Array:
    low, high = target.range
    exact = values.astype(np.float64) if is_float or target.is_inexact else values
    mask: Array
    if is_float and not target.is_inexact:
        mask = ~((exact >= low) & (exact < high + 1.0) & (exact == np.trunc(exact)))
    else:
        mask = (exact < low) | (exact > high)
        if _has_infinity(target):
            mask &= np.isfinite(exact)
    return mask


def _has_small_norm(values: Array, target: DType) -> bool:
    """Return whether the norm of float32 `values` proves that they are in range of a 16-bit float `target`.

    The norm takes one pass, whereas the minimum and the maximum take two.
    """
    if values.dtype != np.float32 or target.kind != "float" or target.bits != 16 or values.ndim != 1:
        return False
    with np.errstate(all="ignore"):
        return float(values.dot(values)) < target.range[1] ** 2 / 2


def build_range_error(value: Any, target: DType, name: str, selector: str, *, is_model: bool) -> SurgeryError:
    """Create the error for a `value` that `target` cannot represent. It advises excluding `selector`, unless empty."""
    remedies = [f"exclude it with {format_option('exclude', selector)}"] if selector else []
    if target.kind == "float" and abs(float(value)) <= DTYPES_BY_NAME["bfloat16"].range[1]:
        cast_step = format_step("cast", "bf16") + ("" if selector else " first")
        example = "model.bfloat16()" if is_model else cast_step
        remedies.append(f"use a wider dtype, as with {example}")
    advice = ", or ".join(remedies)
    integer_note = "" if target.is_inexact else ", integers only"
    return SurgeryError(
        f"{escape_control_characters(name)} contains {value:.7g}, which {target} cannot represent: "
        f"its range is {target.range[0]:g} to {target.range[1]:g}{integer_note}.",
        advice and f"{advice[0].upper()}{advice[1:]}.",
    )


class ConstantTensor(BlockwiseTensor):
    """A tensor filled with `element`, which is a 0-d array."""

    is_always_readable = True

    def __init__(self, dtype: DType, shape: Shape, element: Array) -> None:
        super().__init__(dtype, shape, ())
        self._element = element

    @property
    def value(self) -> Any:
        return self._element.item()

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        out[...] = self._element.view(out.dtype)

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        return ConstantTensor(self.dtype, shape, self._element)


def build_constant_tensor(value: Any, dtype: DType, shape: Shape, name: str) -> LazyTensor:
    """Return a tensor filled with the number `value`, which `dtype` must be able to represent."""
    is_int64 = isinstance(value, numbers.Integral) and abs(int(value)) < 1 << 63
    value_dtype = DTYPES_BY_NAME["int64"] if is_int64 else FLOAT64
    validate_cast_dtypes(value_dtype, dtype, name)
    element = cast_chunk(np.array([value], value_dtype.numpy), value_dtype, dtype, name)
    return ConstantTensor(dtype, shape, element.reshape(()))
