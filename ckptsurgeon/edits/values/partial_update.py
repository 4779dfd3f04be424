"""Partial updates: a call replaces all of each selected tensor, a fraction (`strength`), or some slices (`rows`)."""

import numbers
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from ckptsurgeon.devices.statistics import read_leading_elements
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.numerics.weighted_sums import blend_tensors
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_SAMPLED_TENSORS = 8
_SAMPLED_ELEMENTS = 1024
_MAX_LOW_PRECISION_BITS = 16


class PartialUpdate:
    """The validated `strength`, `rows` and `dim` arguments of a call."""

    def __init__(self, strength: Any = 1.0, rows: Any = None, dim: Any = 0) -> None:
        strength = _to_python_value(strength)
        if not isinstance(strength, numbers.Real) or not 0 <= float(strength) <= 1:
            raise SurgeryError(f"The strength must be between 0 and 1, not {strength!r}.")
        if not isinstance(dim, numbers.Integral):
            raise SurgeryError(f"dim must be an integer, not {dim!r}.")
        if rows is None and dim:
            raise SurgeryError(f"dim={dim} is the dimension that rows= indexes, but rows= was not passed.")
        self.strength = float(strength)
        self.dim = int(dim)
        self.rows = None if rows is None else _as_indices_or_mask(rows)

    @property
    def is_full(self) -> bool:
        return self.strength == 1 and self.rows is None

    @property
    def has_no_rows(self) -> bool:
        """Whether `rows` was passed but selects no slice."""
        if self.rows is None:
            return False
        return not (self.rows.any() if self.rows.dtype == bool else self.rows.size)

    @property
    def comparison_key(self) -> object:
        """The arguments as built-in values that can be compared across ranks."""
        return self.strength, self.dim, None if self.rows is None else self.rows.tolist()

    def applies_to_shape(self, shape: Shape) -> bool:
        return self.rows is None or -len(shape) <= self.dim < len(shape)

    def validate_shapes(self, shapes: Mapping[str, Shape]) -> None:
        """Validate `rows` against `shapes`. All need equal sizes along `dim`, so that their indices correspond."""
        if self.rows is None:
            return
        if not shapes:
            raise SurgeryError(f"None of the selected tensors has a dimension {self.dim}.", "Pass a smaller dim.")
        reference_name, *other_names = sorted(shapes, key=lambda name: shapes[name][self.dim] == 1)
        size = shapes[reference_name][self.dim]
        description = f"{escape_control_characters(reference_name)} has {size} slices along dimension {self.dim}"
        for name in other_names:
            if shapes[name][self.dim] != size:
                raise SurgeryError(
                    f"{description}, but {escape_control_characters(name)} has {shapes[name][self.dim]}.",
                    f"Use a separate call for each size, as with {format_option('only', reference_name)}.",
                )
        _validate_rows(self.rows, size, description)

    def apply_update(self, current: LazyTensor, new: LazyTensor, name: str) -> LazyTensor:
        """Return `current` updated with `new`, according to `strength` and `rows`."""
        if self.strength < 1 and name.endswith("_mask"):  # an interpolated pruning mask would restore pruned weights
            new = new if self.strength >= 0.5 else current
        elif self.strength < 1:
            new = blend_tensors(current, new, self.strength, name)
        return self.replace_rows(current, new, name)

    def replace_rows(self, current: LazyTensor, new: LazyTensor, name: str) -> LazyTensor:
        """Return `current` with the slices in `rows` replaced by those of `new`. This ignores `strength`."""
        if self.rows is None:
            return new
        mask = np.zeros(current.shape[self.dim], bool)
        mask[self.rows] = True
        return SliceReplacementTensor(current, new, self.dim % len(current.shape), mask, name)

    def describe_rounding_loss(self, pairs: Mapping[str, tuple[LazyTensor, LazyTensor]]) -> str | None:
        """Return a warning if rounding cancels most of a blend, estimated from a sample of `(current, new)` pairs."""
        if not 0 < self.strength < 0.5:  # a larger step is lost only between adjacent floating-point values
            return None
        candidates = _select_low_precision_pairs(pairs)
        lost_step, total_step = _measure_rounding_loss(candidates, self.strength)
        if lost_step <= total_step / 2:
            return None
        return (
            f"Rounding to {candidates[0][0].dtype} discards {'all' if lost_step == total_step else 'most'} of a step "
            f"of strength {self.strength:g}. Store these weights in float32, or use a larger strength less often."
        )


def _validate_rows(rows: Array, size: int, size_description: str) -> None:
    if rows.dtype == bool:
        if len(rows) != size:
            raise SurgeryError(f"The mask in rows has {len(rows)} elements, but {size_description}.")
        return
    out_of_bounds = rows[(rows < -size) | (rows >= size)]
    if out_of_bounds.size:
        raise SurgeryError(f"rows contains the index {out_of_bounds[0]}, but {size_description}.")
    if len(rows) == size > 2 and np.isin(rows, (0, 1)).all():
        raise SurgeryError(
            f"rows looks like a mask ({size} values, all 0 or 1), but its dtype is {rows.dtype}, "
            "so it is read as indices.",
            "Convert rows to bool.",
        )


def _select_low_precision_pairs(
    pairs: Mapping[str, tuple[LazyTensor, LazyTensor]],
) -> list[tuple[LazyTensor, LazyTensor]]:
    """Return the `pairs` whose current value is a float of at most 16 bits. Matrices take precedence over vectors."""
    low_precision = [
        pair
        for pair in pairs.values()
        if pair[0].dtype.kind == "float" and pair[0].dtype.bits <= _MAX_LOW_PRECISION_BITS
    ]
    return [pair for pair in low_precision if len(pair[0].shape) > 1] or low_precision


def _measure_rounding_loss(pairs: Sequence[tuple[LazyTensor, LazyTensor]], strength: float) -> tuple[float, float]:
    """Return the summed magnitudes of the steps that rounding cancels and of all steps, in a sample of `pairs`."""
    sampled_tensors: list[LazyTensor] = []
    for pair in pairs[:: max(1, len(pairs) // _SAMPLED_TENSORS)]:
        local_pair = _slice_to_local_shard(*pair)
        if local_pair[0].size:
            sampled_tensors += local_pair
    lost_step = 0.0
    total_step = 0.0
    for current, new in batched(read_leading_elements(sampled_tensors, _SAMPLED_ELEMENTS), 2, strict=True):
        with np.errstate(all="ignore"):
            exact = current.astype(np.float64)
            step = strength * (new.astype(np.float64) - exact)
            step[~np.isfinite(step)] = 0
            is_unchanged = (exact + step).astype(current.dtype) == exact
        lost_step += abs(step[is_unchanged]).sum()
        total_step += abs(step).sum()
    return lost_step, total_step


def _slice_to_local_shard(current: LazyTensor, new: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    if not isinstance(current, LocalShard):
        return current, new
    return current.local, new.slice_block(current.offsets, current.local.shape) if current.local.size else new


def _to_python_value(value: Any) -> Any:
    """Convert a tensor or a NumPy value to a list or a number. Other values are returned as is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_indices_or_mask(rows: Any) -> Array:
    try:
        if isinstance(rows, (set, frozenset, range, list, tuple)):
            array = np.array([_to_python_value(row) for row in rows])
        else:
            array = np.array(_to_python_value(rows))
    except (ValueError, TypeError, RuntimeError) as error:
        raise SurgeryError(f"rows must be indices or a mask, not {rows!r:.80}: {error}") from error
    if sum(size > 1 for size in array.shape) > 1:
        raise SurgeryError(f"rows must be indices or a mask along one dimension, but its shape is {array.shape}.")
    if array.size and array.dtype.kind not in "bi":
        raise SurgeryError(
            f"rows must be integers or a boolean mask, such as [0, 5] or scores < 0.1, but its dtype is {array.dtype}."
        )
    return array.reshape(-1) if array.size else np.empty(0, int)
