"""Selects and adds rows of a lazy tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckptsurgeon.edits.axes.selections import NEW
from ckptsurgeon.edits.shapes.arguments import TargetSize
from ckptsurgeon.edits.shapes.resize import RowFiller, create_zero_rows, resize_tensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.index_runs import split_into_runs
from ckptsurgeon.tensors.index_select import IndexSelectTensor
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import narrow_lazy_tensor


class RowSelection:
    """The source index of each output row along one dimension of size `old_size`, or `NEW`."""

    def __init__(self, rows: Array, old_size: int) -> None:
        self.rows = rows
        self.old_size = old_size
        is_new = rows == NEW
        self.added_count = int(is_new.sum())
        # The new rows are first appended, and then moved to their indices.
        indices = np.where(is_new, old_size + np.cumsum(is_new) - 1, rows)
        self._runs = split_into_runs(indices)

    def apply(self, name: str, data: LazyTensor, dim: int, fill: RowFiller | None) -> LazyTensor:
        """Select the rows of `data` along `dim`. New ones are created by `fill`, or are the mean of the old ones."""
        if self.added_count:
            data = resize_tensor(name, data, TargetSize(self.added_count, is_relative=True), dim, fill)
        if len(self._runs) == 1:
            return narrow_lazy_tensor(data, dim, self._runs[0].start, len(self._runs[0]))
        return IndexSelectTensor(data, dim, self._runs)


@dataclass(frozen=True)
class RowEdit:
    """A `RowSelection` for some dimensions of a tensor. As a `Rearrangement`, it fills new rows with zeros."""

    selections: tuple[tuple[int, RowSelection], ...]

    def __call__(self, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self.apply(name, inputs[0], {})

    def apply(self, name: str, data: LazyTensor, fills_by_dim: Mapping[int, RowFiller | None]) -> LazyTensor:
        for dim, selection in self.selections:
            data = selection.apply(name, data, dim, fills_by_dim.get(dim, create_zero_rows))
        return data
