"""Expressions that rearrange source tensors into one target tensor. Each class corresponds to one edit command."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.lazy import Shape


@dataclass(frozen=True)
class Expression:
    """A tensor of `shape` that is computed from `operands`. Build one with the functions below, which simplify it."""

    operands: tuple[Expression, ...]
    shape: Shape

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Evaluate the expression on the source's `tensors`. The result may be a view of them."""
        raise NotImplementedError

    def iter_source_names(self) -> Iterator[str]:
        for operand in self.operands:
            yield from operand.iter_source_names()


@dataclass(frozen=True)
class SourceReference(Expression):
    name: str

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return tensors[self.name]

    def iter_source_names(self) -> Iterator[str]:
        yield self.name


@dataclass(frozen=True)
class ReshapeExpression(Expression):
    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.operands[0].compute_tensor(tensors).reshape(self.shape)


@dataclass(frozen=True)
class ZerosExpression(Expression):
    """Zeros with the shape and the dtype of the operand."""

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return torch.zeros_like(self.operands[0].compute_tensor(tensors))


@dataclass(frozen=True)
class PermuteExpression(Expression):
    dims: tuple[int, ...]

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.operands[0].compute_tensor(tensors).permute(self.dims)


@dataclass(frozen=True)
class PickExpression(Expression):
    dim: int
    indices: tuple[int, ...]

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.operands[0].compute_tensor(tensors).index_select(self.dim, torch.tensor(self.indices))


@dataclass(frozen=True)
class SplitExpression(Expression):
    """Part `index` of the operand, which is split into `sizes` along `dim`."""

    dim: int
    sizes: tuple[int, ...]
    index: int

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.operands[0].compute_tensor(tensors).split_with_sizes(self.sizes, self.dim)[self.index]


@dataclass(frozen=True)
class ConcatExpression(Expression):
    dim: int

    def compute_tensor(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([operand.compute_tensor(tensors) for operand in self.operands], self.dim)


def build_reference(name: str, shape: Sequence[int]) -> Expression:
    return SourceReference((), tuple(shape), name)


def build_reshape(operand: Expression, shape: Sequence[int]) -> Expression:
    if isinstance(operand, ReshapeExpression):
        operand = operand.operands[0]
    return operand if operand.shape == tuple(shape) else ReshapeExpression((operand,), tuple(shape))


def build_permute(operand: Expression, dims: Sequence[int]) -> Expression:
    if isinstance(operand, PermuteExpression):
        dims = [operand.dims[dim] for dim in dims]
        operand = operand.operands[0]
    if list(dims) == sorted(dims):
        return operand
    return PermuteExpression((operand,), tuple(operand.shape[dim] for dim in dims), tuple(dims))


def build_split(operand: Expression, sizes: Sequence[int], dim: int) -> list[Expression]:
    if len(sizes) == 1:
        return [operand]
    return [
        SplitExpression((operand,), with_size(operand.shape, dim, size), dim, tuple(sizes), index)
        for index, size in enumerate(sizes)
    ]


def build_concat(parts: Sequence[Expression], dim: int) -> Expression:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, SplitExpression) and list(parts) == build_split(first.operands[0], first.sizes, dim):
        return first.operands[0]
    size = sum(part.shape[dim] for part in parts)
    return ConcatExpression(tuple(parts), with_size(first.shape, dim, size), dim)


def split_rows(operand: Expression, sizes: Sequence[int], group_count: int) -> list[Expression]:
    """Split `operand` into parts of `sizes` rows. It has `group_count` groups of rows, each with a share of each part.

    For a fused qkv, one group is the layout in blocks, and a group for each head is the interleaved layout.
    """
    if group_count == 1:
        return build_split(operand, sizes, 0)
    parts = build_split(_group_rows(operand, group_count), [size // group_count for size in sizes], 1)
    return [_ungroup_rows(part) for part in parts]


def fuse_rows(parts: Sequence[Expression], group_count: int) -> Expression:
    """The inverse of `split_rows`."""
    if group_count == 1:
        return build_concat(parts, 0)
    return _ungroup_rows(build_concat([_group_rows(part, group_count) for part in parts], 1))


def reorder_head_rows(operand: Expression, indices: Sequence[int]) -> Expression:
    """Reorder the rows of each head by `indices`, whose length is the size of a head."""
    heads = _group_rows(operand, operand.shape[0] // len(indices))
    return _ungroup_rows(PickExpression((heads,), heads.shape, 1, tuple(indices)))


def _group_rows(operand: Expression, group_count: int) -> Expression:
    row_count, *other_sizes = operand.shape
    return build_reshape(operand, (group_count, row_count // group_count, *other_sizes))


def _ungroup_rows(operand: Expression) -> Expression:
    group_count, group_size, *other_sizes = operand.shape
    return build_reshape(operand, (group_count * group_size, *other_sizes))
