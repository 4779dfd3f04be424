"""Parses and validates the arguments of the shape edits: indices, dimensions, sizes and shapes."""

import operator
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class TargetSize(NamedTuple):
    """The target size of a dimension for `resize`."""

    amount: int
    is_relative: bool  # whether `amount` is added to the current size


def normalize_dim(name: str, data: LazyTensor, dim: int) -> int:
    """Return `dim` as a non-negative index. Raises if it is out of range for `data`."""
    if not -len(data.shape) <= dim < len(data.shape):
        raise SurgeryError(
            f"{escape_control_characters(name)} has shape {data.shape}, so it has no dimension {dim}.",
            "Select only tensors that have this dimension.",
        )
    return dim % len(data.shape)


def parse_indices(indices: str | Sequence[int]) -> list[range]:
    """Parse text such as `0,2,5..9`, or a sequence of integers. A range includes both ends, and may be descending."""
    try:
        if not isinstance(indices, str):
            return _parse_index_sequence(indices)
        bounds = [_parse_bounds(item) for item in indices.strip("[](){} ").split(",")]
    except (TypeError, ValueError) as error:
        raise SurgeryError(
            f"{reprlib.repr(indices)} is not a list of indices.", "Pass integers and ranges, as in 0,2,5..9."
        ) from error
    return [_build_inclusive_range(first, last) for first, last in bounds]


def _parse_index_sequence(indices: Sequence[int]) -> list[range]:
    if any(isinstance(index, bool) or "bool" in str(getattr(index, "dtype", "")) for index in indices):
        raise TypeError("expected indices, not a boolean mask")
    return [range(index, index + 1) for index in map(operator.index, indices)]


def _parse_bounds(text: str) -> tuple[int, int]:
    first, separator, last = text.partition("..")
    return int(first), int(last if separator else first)


def _build_inclusive_range(first: int, last: int) -> range:
    if (first < 0) != (last < 0):
        raise SurgeryError(
            f"The range {first}..{last} mixes a negative and a non-negative bound.",
            "Use two non-negative bounds, or two negative bounds.",
        )
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)


def parse_dimensions(dims: str | Sequence[int]) -> list[int]:
    return [dim for dim_range in parse_indices(dims) for dim in dim_range[: limits.MAX_DIMENSIONS + 1]]


def parse_size(size: int | str) -> TargetSize:
    """Parse an integer, or text such as `12`, `+2` or `-2`. Only text with a sign is relative."""
    try:
        if isinstance(size, str):
            return TargetSize(int(size), size.strip().startswith(("+", "-")))
        return TargetSize(operator.index(size), False)
    except (TypeError, ValueError) as error:
        raise SurgeryError(
            f"{reprlib.repr(size)} is not a size.", "Pass an integer such as 12, or +2 to add two rows."
        ) from error


def parse_shape(shape: str | Sequence[int]) -> Shape:
    """Parse text such as `8,-1,64`, or a sequence of integers. One size may be -1."""
    try:
        if isinstance(shape, str):
            text = shape.strip("[]() ").removesuffix(",")
            sizes = tuple(map(int, text.split(","))) if text else ()
        else:
            sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) < -1 or sizes.count(-1) > 1:
            raise ValueError("expected non-negative sizes and at most one -1")
    except (TypeError, ValueError) as error:
        raise SurgeryError(
            f"{reprlib.repr(shape)} is not a shape.", "Pass integers, of which one may be -1, as in 8,-1,64."
        ) from error
    limits.validate_dimension_count([sizes])
    return sizes
