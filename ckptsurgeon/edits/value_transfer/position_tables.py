"""Resizes a position table, for `on_mismatch="interpolate"`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

lazy import torch
lazy from torch.nn import functional

from ckptsurgeon.edits.value_transfer.shape_adaptation import MAX_IMAGE_CHANNELS, PolicyNotApplicableError, upcast_float
from ckptsurgeon.names.patch_grid import PatchGrid
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
from ckptsurgeon.text import format_count
lazy from ckptsurgeon.devices.torch_bridge import to_array
lazy from ckptsurgeon.devices.write_executor import materialize_tensor

_POSITION_TABLE = re.compile(r"pos|wpe", re.IGNORECASE)
_IMAGE_MODULE = re.compile(r"vis(ion|ual)|image|patch", re.IGNORECASE)
_TEXT_MODULE = re.compile(r"text|wpe|language", re.IGNORECASE)
_RELATIVE_TABLE = re.compile(r"relative_pos\w*table|rel_pos_bias")
_MAX_CLASS_TOKENS = 8


class DeclaredGrids(NamedTuple):
    """The patch grids that the source and the destination declare for a position table."""

    source: PatchGrid | None
    destination: PatchGrid | None

    @property
    def has_different_sizes(self) -> bool:
        return self.source is not None and self.destination is not None and self.source.size != self.destination.size


def choose_grid(candidates: Iterable[PatchGrid], table_shape: Shape) -> PatchGrid | None:
    """Return the first of `candidates` whose patch count matches `table_shape`, excluding any class tokens."""
    for grid in candidates:
        if len(table_shape) == 4 and grid.size in (table_shape[1:3], table_shape[2:]):
            return grid
        if len(table_shape) in (2, 3) and 0 <= table_shape[-2] - math.prod(grid.size) <= _MAX_CLASS_TOKENS:
            return grid
    return None


def has_position_table_name(name: str) -> bool:
    return bool(_POSITION_TABLE.search(name))


def is_patch_embedding(name: str, model_tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether the 4-D kernel `name` embeds patches: by its name, or as it maps an image to a position table's width."""
    if "patch" in name.lower():
        return True
    width, channel_count, *_ = model_tensors[name].shape
    return channel_count <= MAX_IMAGE_CHANNELS and any(
        has_position_table_name(table_name) and data.shape[-1:] == (width,)
        for table_name, data in model_tensors.items()
    )


class _Resampling(NamedTuple):
    """How to interpolate a position table."""

    old_grid: Shape  # 2-D for image patches, 1-D for text
    new_grid: Shape
    leading_rows: int = 0  # class tokens before the positions, which are copied unchanged
    trailing_rows: int = 0  # class-token rows after the positions, which are copied unchanged


def interpolate_positions(
    source: LazyTensor,
    destination: LazyTensor,
    name: str,
    *,
    is_explicit: bool,
    model_tensors: Mapping[str, LazyTensor],
    grids: DeclaredGrids,
) -> tuple[LazyTensor, str]:
    """Resize a position table: a grid of patches bicubically, as its library does, or text positions linearly.

    Args:
        source: The table to resize.
        destination: The tensor that defines the result's shape.
        name: The table's name in the destination.
        is_explicit: Whether a rule selected this tensor, so that `name` need not match a position table's name.
        model_tensors: All tensors of the destination. Without `grids`, they indicate whether it is an image model.
        grids: The declared patch grids. An undeclared grid is assumed to be square.
    """
    if not is_explicit and not has_position_table_name(name):
        raise PolicyNotApplicableError(
            "its name contains neither 'pos' nor 'wpe' (if it is a position table, select it with an explicit rule)"
        )
    grid_dims = _find_grid_dims(source.shape, destination.shape, grids.destination)
    table = upcast_float(source, name)
    if grid_dims:
        old_grid = tuple(source.shape[dim] for dim in grid_dims)
        new_grid = tuple(destination.shape[dim] for dim in grid_dims)
        plan = _Resampling(old_grid, new_grid)
    else:
        plan = _plan_row_table_resampling(source.shape, destination.shape[-2], name, model_tensors, grids)
    declares_antialias = grids.destination is not None and grids.destination.antialias
    antialias = declares_antialias and len(plan.new_grid) == 2 and not plan.trailing_rows

    def compute_table() -> Array:
        tensor = materialize_tensor(table)
        if grid_dims:
            return to_array(_resize_grid(tensor, grid_dims, plan.new_grid, "bicubic", antialias))
        return to_array(_resize_row_table(tensor, plan, antialias))

    return FullyComputedTensor(table.dtype, destination.shape, [table], compute_table), _describe_resampling(plan)


def _describe_resampling(plan: _Resampling) -> str:
    old_size = "x".join(map(str, plan.old_grid))
    new_size = "x".join(map(str, plan.new_grid))
    note = f"positions are interpolated from {old_size} to {new_size}"
    if plan.leading_rows:
        return f"{note}, keeping {format_count(plan.leading_rows, 'leading token')}"
    if plan.trailing_rows:
        return f"{note}, keeping {format_count(plan.trailing_rows, 'last row')}"
    return note


def _find_grid_dims(old_shape: Shape, new_shape: Shape, grid: PatchGrid | None) -> list[int]:
    """Return the height and width dimensions of a 4-D table, or an empty list for a table with one row per position."""
    ndim = len(old_shape)
    if ndim == len(new_shape):
        differing_dims = {dim for dim, size in enumerate(old_shape) if size != new_shape[dim]}
        if ndim == 4 and old_shape[0] == 1:
            for dims in ([1, 2], [2, 3]):
                is_declared = grid is not None and grid.size == (new_shape[dims[0]], new_shape[dims[1]])
                if differing_dims == set(dims) or (is_declared and differing_dims <= set(dims)):
                    return dims
        if ndim > 1 and differing_dims <= {ndim - 2} and math.prod(old_shape[:-2]) == 1:
            return []
    raise PolicyNotApplicableError("it is not a position table that differs only in the number of positions")


def _plan_row_table_resampling(
    old_shape: Shape, new_length: int, name: str, model_tensors: Mapping[str, LazyTensor], grids: DeclaredGrids
) -> _Resampling:
    """Plan the interpolation of a table with one row per position to `new_length` rows."""
    if _RELATIVE_TABLE.search(name):
        return _plan_relative_bias_resampling(old_shape[-2], new_length)
    if (grids.source or grids.destination) and not _TEXT_MODULE.search(name):
        return _plan_resampling_from_declared_grids(old_shape[-2], new_length, grids)
    return _plan_resampling_from_names(old_shape, new_length, name, model_tensors)


def _plan_relative_bias_resampling(old_length: int, new_length: int) -> _Resampling:
    """Plan the interpolation of a relative position bias table. BEiT's ends with 3 rows for the class token."""
    for trailing_rows in (3, 0):
        old_side = _find_square_side(old_length - trailing_rows)
        new_side = _find_square_side(new_length - trailing_rows)
        if old_side and new_side and old_side % 2 and new_side % 2:
            return _Resampling((old_side, old_side), (new_side, new_side), trailing_rows=trailing_rows)
    raise PolicyNotApplicableError(
        f"its name indicates relative positions, but {old_length} and {new_length} rows are not both square windows"
    )


def _plan_resampling_from_declared_grids(old_length: int, new_length: int, grids: DeclaredGrids) -> _Resampling:
    """Plan the interpolation from `old_length` to `new_length` rows, using the declared `grids`.

    At least one grid must be declared. An undeclared grid is assumed to be square.
    """
    if grids.destination:
        token_count = new_length - math.prod(grids.destination.size)
    else:
        assert grids.source is not None
        token_count = old_length - math.prod(grids.source.size)
    old_grid = _resolve_grid_size(grids.source, old_length - token_count)
    new_grid = _resolve_grid_size(grids.destination, new_length - token_count)
    return _Resampling(old_grid, new_grid, leading_rows=token_count)


def _resolve_grid_size(grid: PatchGrid | None, patch_count: int) -> Shape:
    if grid:
        if math.prod(grid.size) != patch_count:
            raise PolicyNotApplicableError("the two tables differ in their number of class tokens")
        return grid.size
    side = _find_square_side(patch_count)
    if side is None:
        raise PolicyNotApplicableError(
            f"{patch_count} patches do not form a square, and no module or config declares their grid"
        )
    return side, side


def _plan_resampling_from_names(
    old_shape: Shape, new_length: int, name: str, model_tensors: Mapping[str, LazyTensor]
) -> _Resampling:
    """Plan the interpolation, inferring from `name` and `model_tensors` whether it is for text or a square grid.

    The lengths alone are ambiguous: common text lengths such as 256 and 1024 are squares too.
    """
    old_length = old_shape[-2]
    text_plan = _Resampling((old_length,), (new_length,))
    is_image = _IMAGE_MODULE.search(name) or _has_patch_embedding(old_shape, name, model_tensors)
    if not is_image and (len(old_shape) == 2 or _TEXT_MODULE.search(name)):
        return text_plan
    for token_count in range(_MAX_CLASS_TOKENS + 1):
        old_side = _find_square_side(old_length - token_count)
        new_side = _find_square_side(new_length - token_count)
        if old_side is None or new_side is None:
            continue
        if is_image or token_count == 1:
            return _Resampling((old_side, old_side), (new_side, new_side), leading_rows=token_count)
        raise PolicyNotApplicableError(
            "its rows could be text positions or a square grid of patches, and no name or layer identifies which"
        )
    if is_image and any(_find_square_side(old_length - token_count) for token_count in range(3)):
        raise PolicyNotApplicableError(
            f"the source is a square grid of patches, but the destination's {new_length} positions do not form a square"
        )
    return text_plan


def _find_square_side(position_count: int) -> int | None:
    """Return the square root of `position_count`, or None if it is not a positive square number."""
    if position_count <= 0:
        return None
    side = math.isqrt(position_count)
    return side if side * side == position_count else None


def _has_patch_embedding(table_shape: Shape, name: str, model_tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether the module of the table `name` has a layer that embeds patches at the table's width."""
    if _TEXT_MODULE.search(name):
        return False
    module = name.removesuffix(".weight").rpartition(".")[0]
    for tensor_name, data in model_tensors.items():
        has_table_width = tensor_name.startswith(module) and data.shape[:1] == table_shape[-1:]
        if has_table_width and (len(data.shape) == 4 or "patch" in tensor_name[len(module) :]):
            return True
    return False


def _resize_row_table(table: torch.Tensor, plan: _Resampling, antialias: bool) -> torch.Tensor:
    rows = table.flatten(0, -2)
    leading, positions, trailing = rows.tensor_split([plan.leading_rows, len(rows) - plan.trailing_rows])
    # These are the modes that transformers uses for each kind of table.
    if len(plan.old_grid) == 1:
        mode = "linear"
    elif plan.trailing_rows:
        mode = "bilinear"
    else:
        mode = "bicubic"
    grid_dims = list(range(1, len(plan.old_grid) + 1))
    grid = _resize_grid(positions.reshape(1, *plan.old_grid, -1), grid_dims, plan.new_grid, mode, antialias)
    return torch.cat([leading, grid.flatten(0, -2), trailing])


def _resize_grid(grid: torch.Tensor, dims: list[int], size: Shape, mode: str, antialias: bool) -> torch.Tensor:
    channel_dim = 1 if dims[0] == 2 else -1
    resized = functional.interpolate(grid.movedim(channel_dim, 1), size, mode=mode, antialias=antialias)
    return resized.movedim(1, channel_dim)
