"""A lazy tensor in which selected slices along one dimension are replaced."""

import math

import numpy as np

from ckptsurgeon.numerics.casting import cast_chunk, may_exceed_range
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class SliceReplacementTensor(LazyTensor):
    """`current`, with the values of `new` in the slices along `dim` where `mask` is true."""

    is_composite = True
    is_elementwise = True

    def __init__(self, current: LazyTensor, new: LazyTensor, dim: int, mask: Array, name: str) -> None:
        super().__init__(current.dtype, current.shape)
        self.current = current
        self.new = new
        self.dim = dim
        self.mask = mask
        self.name = name
        self.inputs = (current, new)
        self.read_unit = max(current.read_unit, new.read_unit)
        self.may_fail = may_exceed_range(new.dtype, current.dtype)
        self._run_length = max(1, math.prod(self.shape[dim + 1 :]))  # consecutive elements that belong to one slice

    def _get_run_mask(self, start: int, stop: int) -> Array:
        """Return whether each run that intersects the flat range `start:stop` is replaced."""
        first_run = start // self._run_length
        stop_run = (stop + self._run_length - 1) // self._run_length
        return np.resize(np.roll(self.mask, -first_run), stop_run - first_run)

    def read(self, start: int, stop: int) -> Array:
        current = self.current.read(start, stop)
        run_mask = self._get_run_mask(start, stop)
        if not run_mask.any():
            return current
        lengths = np.full(len(run_mask), self._run_length)
        lengths[0] -= start % self._run_length
        lengths[-1] -= -stop % self._run_length  # the elements of the last run after `stop`
        element_mask = np.repeat(run_mask, lengths)
        out = current.view(self.dtype.copy_dtype).copy()
        new = self.new.read(start, stop)
        selected = new.view(self.new.dtype.copy_dtype)[element_mask].view(new.dtype)
        out[element_mask] = cast_chunk(selected, self.new.dtype, self.dtype, self.name).view(out.dtype)
        return out.view(self.dtype.numpy)

    def slice_mask(self, offsets: Shape, shape: Shape) -> Array:
        """Return the part of `mask` for the block of `shape` at `offsets`."""
        return self.mask[offsets[self.dim] :][: shape[self.dim]]

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        current = self.current.slice_block(offsets, shape)
        new = self.new.slice_block(offsets, shape)
        return SliceReplacementTensor(current, new, self.dim, self.slice_mask(offsets, shape), self.name)
