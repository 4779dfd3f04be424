"""A weight with its LoRA added, as a lazy tensor that is computed block by block in at least float32."""

import math
from collections.abc import Sequence

import numpy as np

from ckptsurgeon.edits.lora.factors import FactorPair, split_expert_factors
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor
from ckptsurgeon.numerics.reductions import sum_along_dim
from ckptsurgeon.numerics.weighted_sums import build_weighted_sum, choose_compute_dtype
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT64
from ckptsurgeon.tensors.geometry import add_indices, iter_tiles, view_block, with_size
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, ComputedTensor, ElementwiseTensor, JoinedTensor, LazyTensor, Shape
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor
from ckptsurgeon.tensors.staging import stage_tensor


def validate_mergeable_dtype(weight: LazyTensor, name: str) -> None:
    if weight.dtype.kind != "float" or weight.dtype.bits < 16:
        raise SurgeryError(
            f"{escape_control_characters(name)} is {weight.dtype}, "
            "but merging needs a float dtype of at least 16 bits.",
            "Merge into the unquantized model.",
        )


def add_lora_product(
    weight: LazyTensor,
    a: LazyTensor,
    b: LazyTensor,
    scaling: float,
    name: str,
    *,
    transposed: bool,
    magnitude: LazyTensor | None = None,
    per_input: bool = False,
) -> LazyTensor:
    """Return `weight + scaling * (b @ a)`.

    Args:
        name: The weight's name, for errors.
        transposed: Whether `weight` has the shape (inputs, outputs), so that `b @ a` is transposed before it is added.
        magnitude: DoRA's norms, to which the sum is rescaled.
        per_input: Whether `magnitude` has a norm for each input rather than for each output.
    """
    validate_mergeable_dtype(weight, name)
    compute_dtype = choose_compute_dtype([weight])
    base, a, b = (
        reshape_lazy_tensor(
            cast_lazy_tensor(data, compute_dtype, name, selector=""), (data.shape[0], math.prod(data.shape[1:]))
        )
        for data in (weight, a, b)
    )
    rank = a.shape[0]
    tile_size = max(1, 2 * CHUNK_ELEMENTS // max(1, rank))  # also bounds the blocks of the factors that a tile reads

    # The factors are read again for each block, so that neither remains in memory.
    def compute_block(offsets: Shape, shape: Shape) -> Array:
        values = np.empty(shape, compute_dtype.numpy)
        for tile_offsets, (height, width) in iter_tiles(shape, (tile_size, tile_size)):
            row, column = add_indices(offsets, tile_offsets)
            if transposed:
                left = a.read_block((0, row), (rank, height)).T
                right = b.read_block((column, 0), (width, rank)).T
            else:
                left = b.read_block((row, 0), (height, rank))
                right = a.read_block((0, column), (rank, width))
            np.matmul(left, right, out=view_block(values, tile_offsets, (height, width)))
        values *= scaling
        values += base.read_block(offsets, shape)
        return values

    total: LazyTensor = ComputedTensor(compute_dtype, base.shape, [base, a, b], compute_block)
    if magnitude is not None:
        norms = cast_lazy_tensor(magnitude, compute_dtype, name, selector="")
        if per_input and not transposed:
            total = _scale_to_input_norms(total, norms)
        else:
            total = _scale_to_target_norms(total, norms, 1 if transposed == per_input else 0)
    return reshape_lazy_tensor(cast_lazy_tensor(total, weight.dtype, name, selector=""), weight.shape)


def _scale_to_input_norms(matrix: LazyTensor, norms: LazyTensor) -> LazyTensor:
    """Return `matrix` scaled to the per-input `norms`. An input of a convolution spans the columns of one kernel."""
    kernel_size = matrix.shape[1] // norms.size
    column_squares = sum_along_dim(ElementwiseTensor(matrix.dtype, [matrix], np.square), 0, FLOAT64)
    input_squares = stage_tensor(
        sum_along_dim(reshape_lazy_tensor(column_squares, (norms.size, kernel_size)), 1, FLOAT64)
    )
    norms = reshape_lazy_tensor(norms, input_squares.shape)

    def compute_block(offsets: Shape, shape: Shape) -> Array:
        inputs = np.arange(offsets[1], offsets[1] + shape[1]) // kernel_size
        block = (int(inputs[0]), 0), (int(inputs[-1] - inputs[0]) + 1, 1)
        factors = (norms.read_block(*block) / np.sqrt(input_squares.read_block(*block))).astype(matrix.dtype.numpy)
        return np.asarray(matrix.read_block(offsets, shape) * factors[inputs - inputs[0], 0])

    return ComputedTensor(matrix.dtype, matrix.shape, [matrix, norms, input_squares], compute_block)


def _scale_to_target_norms(matrix: LazyTensor, target_norms: LazyTensor, dim: int) -> LazyTensor:
    """Return `matrix` scaled so that its norms along `dim` are `target_norms`."""
    target_norms = reshape_lazy_tensor(target_norms, with_size(matrix.shape, dim, 1))
    squares = stage_tensor(sum_along_dim(ElementwiseTensor(matrix.dtype, [matrix], np.square), dim, FLOAT64))

    def compute_block(offsets: Shape, shape: Shape) -> Array:
        values = matrix.read_block(offsets, shape)
        norm_block = with_size(offsets, dim, 0), with_size(shape, dim, 1)
        has_full_rows = dim == 1 and shape[1] == matrix.shape[1]
        norms = (
            np.linalg.norm(values, axis=1, keepdims=True) if has_full_rows else np.sqrt(squares.read_block(*norm_block))
        )
        return np.asarray(values * (target_norms.read_block(*norm_block) / norms).astype(values.dtype))

    return ComputedTensor(matrix.dtype, matrix.shape, [matrix, target_norms, squares], compute_block)


def add_expert_products(
    weight: LazyTensor, a: LazyTensor, b: LazyTensor, scaling: float, name: str, *, transposed: bool
) -> LazyTensor:
    """Apply `add_lora_product` to each expert in the stack `weight`."""
    expert_shape = weight.shape[1:]
    expert_size = math.prod(expert_shape)
    ranges = []
    for expert, (expert_a, expert_b) in enumerate(split_expert_factors(FactorPair(a, b), weight.shape[0])):
        expert_weight = weight.slice_flat(expert * expert_size, expert_shape)
        merged = add_lora_product(expert_weight, expert_a, expert_b, scaling, name, transposed=transposed)
        ranges.append((merged, 0, expert_size))
    return JoinedTensor(weight.shape, ranges)


def add_scaled_delta(base: LazyTensor, delta: LazyTensor, factor: float, name: str) -> LazyTensor:
    """Return `base + factor * delta`."""
    return build_weighted_sum(base, [(factor, delta)], build_constant_tensor(0, delta.dtype, delta.shape, name), name)


def replace_rows(weight: LazyTensor, indices: Sequence[int], values: LazyTensor, name: str) -> LazyTensor:
    """Return `weight` with the rows at `indices` replaced by the rows of `values`."""
    width = weight.shape[1]
    values = cast_lazy_tensor(values, weight.dtype, name, selector="")
    value_rows = {row % weight.shape[0]: value_row for value_row, row in enumerate(indices)}
    ranges = []
    next_row = 0
    for row, value_row in sorted(value_rows.items()):
        ranges.append((weight, next_row * width, row * width))
        ranges.append((values, value_row * width, (value_row + 1) * width))
        next_row = row + 1
    ranges.append((weight, next_row * width, weight.size))
    return JoinedTensor(weight.shape, ranges)
