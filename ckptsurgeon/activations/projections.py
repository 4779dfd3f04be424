"""Builds a target's projection from the source's projections of the same input: split, fused or reordered."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckptsurgeon.activations.choices import Chooser
from ckptsurgeon.activations.expressions import (
    Expression,
    ZerosExpression,
    build_permute,
    build_reshape,
    fuse_rows,
    reorder_head_rows,
    split_rows,
)
from ckptsurgeon.activations.source_trace import RecordedProjection, RecordedUse, SourceTrace
from ckptsurgeon.activations.weight_uses import MatrixView
from ckptsurgeon.tensors.lazy import Shape

_MAX_CANDIDATES = 6  # every cross-attention of a decoder projects the same input, and the next unused one is right
_MAX_FUSED_PARTS = 4
_MAX_GROUP_COUNTS = 12
_MIN_ATTENTION_PARTS = 3  # a query, a key and a value
_MIN_ROTARY_SIZE = 4  # the two layouts are equal for one pair of rows
_HEADS_NDIM = 4  # batch, heads, tokens and features


@dataclass(frozen=True, eq=False)
class ProjectionRows:
    """Output features of the source: their rows of a weight, and of its bias."""

    matrix: Expression
    bias: Expression | None
    column_shape: Shape
    use: RecordedUse
    is_part: bool = False  # whether these rows were split from a fused weight

    @property
    def row_count(self) -> int:
        return self.matrix.shape[0]

    def with_edit(self, edit: Callable[[Expression], Expression]) -> ProjectionRows:
        """Return these rows with `edit`, which rearranges rows, applied to both the weight and the bias."""
        return replace(self, matrix=edit(self.matrix), bias=self.bias and edit(self.bias))


class _SplitOption(NamedTuple):
    fused: ProjectionRows
    sizes: tuple[int, ...]


class ProjectionPool:
    """The rows of the source's `projections`, which all have the same input. The target's projections take them.

    Attributes:
        rotary_indices: The order of a head's rows that converts between the rotary layouts, if one was chosen.
        ambiguous_rows: The rows of the last `take_rows`, if it had alternatives.
    """

    def __init__(self, trace: SourceTrace, projections: Sequence[RecordedProjection], chooser: Chooser) -> None:
        self._chooser = chooser
        self._shapes = sum((projection.later_shapes for projection in projections), Counter[Shape]())
        distinct = {(projection.use.name, projection.matrix): projection for projection in projections}
        self._all_rows = [
            ProjectionRows(*trace.build_matrix_and_bias(projection), projection.matrix.column_shape, projection.use)
            for projection in distinct.values()
        ]
        self._taken_rows: list[ProjectionRows] = []
        self._rotated_rows: Sequence[ProjectionRows] = ()
        self.rotary_indices: tuple[int, ...] | None = None
        self.ambiguous_rows: Sequence[ProjectionRows] = ()

    def take_rows(self, view: MatrixView, question: str, *, is_optional: bool) -> ProjectionRows | None:
        """Choose unused rows for the target's matrix `view`, or return None if there are none of its shape.

        If `is_optional`, None is also a choice, since the matrix may be an adapter that the source lacks.
        """
        choice_count = len(self._chooser.choices)
        parts = self._choose_parts(view, question, is_optional=is_optional)
        if parts is None:
            return None
        if not self._taken_rows and len(self._all_rows) >= _MIN_ATTENTION_PARTS:
            self._choose_rotary_layout(question)
        self._taken_rows += parts
        rows = self._fuse_parts([self._convert_rotary_layout(part) for part in parts], question)
        self.ambiguous_rows = parts if len(self._chooser.choices) > choice_count else ()
        return self._choose_column_order(rows, view.column_shape, question)

    def _choose_parts(self, view: MatrixView, question: str, *, is_optional: bool) -> Sequence[ProjectionRows] | None:
        """Choose the rows that together have the shape of `view`. A fused source weight may be split first."""
        unused = [
            rows
            for rows in self._all_rows
            if rows not in self._taken_rows and _are_columns_compatible(rows.column_shape, view.column_shape)
        ]
        unused = unused[:_MAX_CANDIDATES]
        options: list[_SplitOption | list[ProjectionRows] | None] = [
            list(parts)
            for part_count in range(1, _MAX_FUSED_PARTS + 1)
            for parts in itertools.permutations(unused if part_count == 1 else unused[:_MAX_FUSED_PARTS], part_count)
            if sum(part.row_count for part in parts) == view.row_count
        ]
        for rows in unused:
            if not rows.is_part:
                options += [_SplitOption(rows, sizes) for sizes in self._iter_part_sizes(rows, view.row_count)]
        if not options:
            return None
        if is_optional and isinstance(options[0], _SplitOption):
            # An adapter follows the layer that it adapts, which has then taken its rows.
            options.insert(0 if self._taken_rows else len(options), None)
        option = self._chooser.choose_option((question, "parts"), options)
        if isinstance(option, _SplitOption):
            self._split_fused_rows(option, question)
            return self._choose_parts(view, f"{question} after a split", is_optional=False)
        return option

    def _iter_part_sizes(self, fused: ProjectionRows, target_size: int) -> Iterator[tuple[int, ...]]:
        """Yield the sizes of a query, a key and a value, or of a gate and its input, that include `target_size`."""
        total = fused.row_count
        key_sizes = sorted((size for size in self._feature_counts if 3 * size <= total), reverse=True)
        candidates: list[tuple[int, ...]] = [(total - 2 * size, size, size) for size in key_sizes if not total % size]
        candidates.insert(1, (total // 2, total // 2))
        for sizes in candidates:
            subsets = (itertools.combinations(sizes, count) for count in range(1, len(sizes) + 1))
            has_target = target_size in map(sum, itertools.chain.from_iterable(subsets))
            if sum(sizes) == total and has_target and self._feature_counts.issuperset(sizes):
                yield sizes

    @cached_property
    def _feature_counts(self) -> set[int]:
        """The sizes that a part may have: a dimension of a later activation, or its heads times their size."""
        sizes = {size for shape in self._shapes for size in shape}
        head_shapes = (shape for shape in self._shapes if len(shape) >= _HEADS_NDIM)
        return sizes | {math.prod(pair) for shape in head_shapes for pair in itertools.combinations(shape, 2)}

    def _split_fused_rows(self, option: _SplitOption, question: str) -> None:
        fused, sizes = option
        group_count = self._choose_group_count(sizes, (question, "source groups"))
        matrices = split_rows(fused.matrix, sizes, group_count)
        biases = split_rows(fused.bias, sizes, group_count) if fused.bias else [None] * len(sizes)
        index = self._all_rows.index(fused)
        self._all_rows[index : index + 1] = [
            replace(fused, matrix=matrix, bias=bias, is_part=True)
            for matrix, bias in zip(matrices, biases, strict=True)
        ]

    def _fuse_parts(self, parts: Sequence[ProjectionRows], question: str) -> ProjectionRows:
        if len(parts) == 1:
            return parts[0]
        group_count = self._choose_group_count([part.row_count for part in parts], (question, "target groups"))
        # A key often has no bias, since softmax cancels it. Its share of a fused bias is then zero.
        zeros = {part.row_count: ZerosExpression((part.bias,), part.bias.shape) for part in parts if part.bias}
        biases = list(filter(None, (part.bias or zeros.get(part.row_count) for part in parts)))
        return replace(
            parts[0],
            matrix=fuse_rows([part.matrix for part in parts], group_count),
            bias=fuse_rows(biases, group_count) if len(biases) == len(parts) else None,
        )

    def _choose_group_count(self, sizes: Sequence[int], question: tuple[str, str]) -> int:
        """Choose how parts of `sizes` are interleaved: not at all, by a size seen in later activations, or by row."""
        common_size = math.gcd(*sizes)
        head_sizes = self._count_head_sizes(slice(1, -1))
        divisors = [count for count in range(2, common_size + 1) if not common_size % count]
        divisors.sort(key=lambda count: (-head_sizes[count], count != common_size))
        return self._chooser.choose_option(question, [1, *divisors[:_MAX_GROUP_COUNTS]])

    def _count_head_sizes(self, dims: slice) -> Counter[int]:
        """Count the sizes in `dims` of the later activations that are split into heads."""
        return Counter(size for shape in self._shapes.elements() if len(shape) >= _HEADS_NDIM for size in shape[dims])

    def _iter_rotary_orders(self) -> Iterator[tuple[int, ...]]:
        """Yield the orders of a head's rows that convert between rotating halves and rotating adjacent rows."""
        last_sizes = self._count_head_sizes(slice(-1, None))
        sizes = [size for size, _ in last_sizes.most_common() if size >= _MIN_ROTARY_SIZE and not size % 2]
        query_size = self._all_rows[0].row_count
        size_pairs = [(head, rotary) for head in sizes for rotary in sizes if rotary <= head and not query_size % head]
        size_pairs.sort(key=lambda pair: pair[0] != pair[1])  # a partial rotation is rare
        for head_size, rotary_size in size_pairs:
            half = rotary_size // 2
            unrotated = range(rotary_size, head_size)
            yield (*range(0, rotary_size, 2), *range(1, rotary_size, 2), *unrotated)
            yield (*(row + offset for row in range(half) for offset in (0, half)), *unrotated)

    def _choose_rotary_layout(self, question: str) -> None:
        """Choose whether the target has the other rotary layout, and if so, which rows are the query and the key."""
        indices = self._chooser.choose_option((question, "rotary"), [None, *self._iter_rotary_orders()])
        if indices is None:
            return
        candidates = [rows for rows in self._all_rows[:_MAX_FUSED_PARTS] if not rows.row_count % len(indices)]
        pairs = list(itertools.combinations(candidates, 2))
        if pairs:
            self.rotary_indices = indices
            self._rotated_rows = self._chooser.choose_option((question, "query and key"), pairs)

    def _convert_rotary_layout(self, rows: ProjectionRows) -> ProjectionRows:
        indices = self.rotary_indices
        if indices is None or rows not in self._rotated_rows:
            return rows
        return rows.with_edit(lambda expression: reorder_head_rows(expression, indices))

    def _choose_column_order(self, rows: ProjectionRows, column_shape: Shape, question: str) -> ProjectionRows:
        """A linear layer over patches may order its inputs with the channels last, unlike a convolution."""
        source_area = math.prod(rows.column_shape[1:])
        target_area = math.prod(column_shape[1:])
        column_count = rows.matrix.shape[1]
        if source_area == target_area or column_count in (source_area, target_area):
            return rows
        inner_size = source_area if source_area > 1 else column_shape[0]
        blocks = build_reshape(rows.matrix, (rows.row_count, column_count // inner_size, inner_size))
        reordered = replace(rows, matrix=build_reshape(build_permute(blocks, (0, 2, 1)), rows.matrix.shape))
        return self._chooser.choose_option((question, "columns"), [rows, reordered])


def _are_columns_compatible(source: Shape, target: Shape) -> bool:
    """Two kernels of one rank must have the same shape, as 1x7 and 7x1 do not. Otherwise only the size matters."""
    return source == target if len(source) == len(target) else math.prod(source) == math.prod(target)
