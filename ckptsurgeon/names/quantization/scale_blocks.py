"""Determines the block of an FP8 weight that each scale applies to, from the shapes and the declaration."""

from ckptsurgeon.names.quantization.declarations import Declaration
from ckptsurgeon.numerics.dequantization import EXPONENT_DTYPES, count_blocks
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_SWIZZLE_TILE = (128, 4)  # cuBLAS permutes microscaling exponents in tiles of this shape


class UnknownBlockLayoutError(Exception):
    """The scales cannot be assigned to blocks. The message states the reason."""


def find_block_shape(codes: LazyTensor, scales: LazyTensor, scale_name: str, declaration: Declaration) -> Shape:
    """Return the number of rows and columns of each matrix of `codes` that share one element of `scales`.

    Raises:
        UnknownBlockLayoutError: No block shape is consistent with the shapes and `declaration`, or several are.
    """
    if scales.dtype.kind != "float" and scales.dtype.name not in EXPONENT_DTYPES:
        raise UnknownBlockLayoutError(f"its scales are {scales.dtype}, not floats or exponents")
    batch_shape = codes.shape[:-2]
    rows, columns = _get_matrix_shape(codes)
    if scales.size == 1:
        return rows, columns
    if batch_shape and scales.shape == batch_shape:
        if scales.size in (rows, columns) and declaration.method is None:
            raise _build_shape_error(codes, scales, "could belong to more than one axis")
        return rows, columns
    if scales.shape == codes.shape[:-1]:
        if rows == columns and not declaration.is_per_row:
            raise _build_shape_error(codes, scales, "could belong to its rows or to its columns")
        return 1, columns
    if len(scales.shape) != len(codes.shape) or len(codes.shape) < 2 or scales.shape[:-2] != batch_shape:
        raise _build_shape_error(codes, scales, "do not divide it into blocks")
    is_block_grid = scale_name.endswith("_scale_inv")  # DeepSeek's layout: a row-major grid of blocks
    return _find_grid_block_shape(codes, scales, declaration, is_block_grid)


def _find_grid_block_shape(
    codes: LazyTensor, scales: LazyTensor, declaration: Declaration, is_block_grid: bool
) -> Shape:
    """Return the block shape where `scales` has a two-dimensional grid for each matrix of `codes`."""
    rows, columns = _get_matrix_shape(codes)
    is_batched = len(codes.shape) > 2
    grid = scales.shape[-2:]
    if declaration.block and count_blocks((rows, columns), declaration.block) == grid:
        return declaration.block
    if grid == (columns, 1):
        if is_batched and declaration.method == "fbgemm_fp8":
            return rows, 1  # fbgemm stores the column scales of its experts in the shape of row scales
        if not is_block_grid and not declaration.is_per_row and (is_batched or rows != columns):
            raise _build_shape_error(codes, scales, "could belong to its rows or to its columns")
    if declaration.method is None and _may_be_swizzled(scales, rows):
        raise _build_shape_error(codes, scales, "could be in row-major or in swizzled order")
    is_per_axis = grid[0] in (1, rows) and grid[1] in (1, columns)
    if declaration.block and not is_per_axis:
        raise _build_shape_error(codes, scales, f"do not match the declared block shape {declaration.block}")
    return _infer_block_shape(codes, scales, is_block_grid)


def _infer_block_shape(codes: LazyTensor, scales: LazyTensor, is_block_grid: bool) -> Shape:
    """Return the block shape that the shapes imply.

    Of several candidates, a DeepSeek grid (`is_block_grid`) uses the first, and other scales the only square one.
    """
    blocks = _list_candidate_block_shapes(_get_matrix_shape(codes), scales.shape[-2:])
    if not blocks:
        raise _build_shape_error(codes, scales, "do not divide it into blocks")
    if len(blocks) == 1 or is_block_grid:
        return blocks[0]
    square_blocks = [block for block in blocks if block[0] == block[1]]
    if len(square_blocks) != 1:
        raise _build_shape_error(codes, scales, "match blocks of more than one size")
    return square_blocks[0]


def _get_matrix_shape(codes: LazyTensor) -> tuple[int, int]:
    """Return the last two sizes of `codes`, with 1 for a missing or empty axis."""
    rows, columns = (1, 1, *codes.shape)[-2:]
    return max(1, rows), max(1, columns)


def _build_shape_error(codes: LazyTensor, scales: LazyTensor, problem: str) -> UnknownBlockLayoutError:
    return UnknownBlockLayoutError(f"the scales {scales.shape} of the weight {codes.shape} {problem}")


def _may_be_swizzled(scales: LazyTensor, rows: int) -> bool:
    grid_rows, grid_columns = scales.shape[-2:]
    is_microscaled = scales.dtype.name in EXPONENT_DTYPES and grid_rows == rows
    return is_microscaled and grid_rows % _SWIZZLE_TILE[0] == 0 and grid_columns % _SWIZZLE_TILE[1] == 0


def _list_candidate_block_shapes(matrix: Shape, grid: Shape) -> list[Shape]:
    heights = _list_candidate_block_sizes(matrix[0], grid[0])
    widths = _list_candidate_block_sizes(matrix[1], grid[1])
    return [(height, width) for height in heights for width in widths]


def _list_candidate_block_sizes(size: int, block_count: int) -> list[int]:
    """Return the block sizes that split `size` into `block_count` blocks: a power of two first, then a divisor."""
    if block_count <= 1:
        return [size] * block_count
    min_side = -(-size // block_count)  # ceiling division
    sides = [1 << (min_side - 1).bit_length()]  # the smallest power of two that is at least `min_side`
    if size % block_count == 0 and min_side not in sides:
        sides.append(min_side)
    return [side for side in sides if -(-size // side) == block_count]
