"""Computing blends and replaced slices with torch, in place on the device of the target tensor.

For files, their own `read` methods compute the same values with NumPy.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.devices.random_tensors import RandomTensor
from ckptsurgeon.devices.statistics import COMPUTABLE_DTYPES, as_integer_view, compute_min_max
from ckptsurgeon.devices.torch_bridge import BASE_TENSOR_TYPES, DTYPES_BY_TORCH_DTYPE, from_array, to_torch_dtype
from ckptsurgeon.numerics.casting import ConstantTensor
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.numerics.weighted_sums import BlendTensor
from ckptsurgeon.tensors.geometry import (
    build_block_slices,
    compute_contiguous_strides,
    iter_chunk_blocks,
    to_flat_index,
    with_size,
)
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, Shape, iter_operands

_HOST_CHUNK_ELEMENTS = 4 * CHUNK_ELEMENTS  # per torch operation on a CPU target
_MAX_LERP_MAGNITUDE = 1e30  # adding it to the largest float32 does not overflow


class _SliceSelection(NamedTuple):
    """The arguments of `index_select`."""

    dim: int
    indices: torch.Tensor


class TorchEvaluator:
    """Evaluates lazy tensors with torch, in blocks that are flat ranges.

    Args:
        composites: All values with `is_composite` that will be evaluated. Operand ranges are computed in one batch.
    """

    def __init__(self, composites: Iterable[LazyTensor]) -> None:
        self._lerp_safe_blends = _find_lerp_safe_blends(composites)
        self._index_cache: dict[tuple[bytes, torch.device], torch.Tensor] = {}  # most tensors share one mask

    def write_computed_tensors(self, writes: Iterable[tuple[torch.Tensor, LazyTensor]]) -> None:
        """Execute `writes` whose operands are all torch tensors or constants."""
        lerps = []  # blends that need no temporary, and so no chunks
        for target, data in writes:
            if isinstance(data, BlendTensor) and self._is_single_lerp(target, data):
                lerps.append((target, data.new.tensor, data.strength))
            else:
                self._write_in_chunks(
                    target, data, _HOST_CHUNK_ELEMENTS if target.is_cpu else device_transfer.DEVICE_CHUNK_ELEMENTS
                )
        for target, new, strength in lerps:  # a separate loop, since each call evicts our objects from the CPU cache
            target.lerp_(new, strength)

    def write_sampled_tensor(self, target: torch.Tensor, data: LazyTensor, random_tensor: RandomTensor) -> None:
        """Write `data` into `target`. `data` is `random_tensor` or is computed from it."""
        can_fill = random_tensor.can_fill(target)
        match data:
            case RandomTensor() if can_fill:
                random_tensor.fill_tensor(target)
            case SliceReplacementTensor(new=ConstantTensor()) if can_fill and data.current is random_tensor:
                # An example is an embedding with a padding row.
                random_tensor.fill_tensor(target)
                self._replace_slices(target, data, (0,) * target.ndim)
            case _:
                self._write_in_chunks(target, data, random_tensor.read_unit)

    def write_block(self, out: torch.Tensor, data: LazyTensor, offsets: Shape) -> None:
        """Fill `out` with the block of `data` that has its shape and starts at `offsets`."""
        match data:
            case SliceReplacementTensor() if (
                type(out) in BASE_TENSOR_TYPES and DTYPES_BY_TORCH_DTYPE[out.dtype] is data.dtype
            ):
                self._write_block_unless_aliased(out, data.current, offsets)
                self._replace_slices(out, data, offsets)
            case BlendTensor() if self._can_lerp_in_place(out, data):
                self._write_block_unless_aliased(out, data.current, offsets)
                out.lerp_(self._evaluate_block(data.new, offsets, tuple(out.shape), out.device), data.strength)
            case _:
                values = self._evaluate_block(data, offsets, tuple(out.shape), out.device)
                if values.dtype is out.dtype:
                    out = _as_indexable_tensor(out)
                    values = _as_indexable_tensor(values)
                out.copy_(values)  # on one device; torch skips this if both are the same memory

    def _write_in_chunks(self, target: torch.Tensor, data: LazyTensor, chunk_size: int) -> None:
        if data.size > chunk_size:
            for offsets, shape in iter_chunk_blocks(data.shape, chunk_size):
                self.write_block(target[build_block_slices(offsets, shape)], data, offsets)
        elif data.size:
            self.write_block(target, data, (0,) * target.ndim)

    def _write_block_unless_aliased(self, out: torch.Tensor, data: LazyTensor, offsets: Shape) -> None:
        if data.tensor is not out:
            self.write_block(out, data, offsets)

    def _is_single_lerp(self, target: torch.Tensor, blend: BlendTensor) -> bool:
        """Return whether `target.lerp_(blend.new.tensor, ...)` computes all of `blend`."""
        new = blend.new.tensor
        is_on_same_device = new is not None and new.device == target.device
        return is_on_same_device and blend.current.tensor is target and self._can_lerp_in_place(target, blend)

    def _can_lerp_in_place(self, out: torch.Tensor, blend: BlendTensor) -> bool:
        has_one_dtype = (
            DTYPES_BY_TORCH_DTYPE[out.dtype] is blend.dtype is blend.new.dtype and blend.dtype in COMPUTABLE_DTYPES
        )
        return has_one_dtype and blend in self._lerp_safe_blends and type(out) in BASE_TENSOR_TYPES

    def _replace_slices(self, out: torch.Tensor, data: SliceReplacementTensor, offsets: Shape) -> None:
        shape = tuple(out.shape)
        mask = data.slice_mask(offsets, shape)
        if not mask.any():
            return
        key = mask.tobytes(), out.device
        if key not in self._index_cache:
            self._index_cache[key] = device_transfer.to_device(torch.from_numpy(np.flatnonzero(mask)), out.device)
        selection = _SliceSelection(data.dim, self._index_cache[key])
        new = self._evaluate_block(data.new, offsets, shape, out.device, selection).to(out.dtype)
        _as_indexable_tensor(out).index_copy_(data.dim, selection.indices, _as_indexable_tensor(new))

    def _evaluate_block(
        self,
        data: LazyTensor,
        offsets: Shape,
        shape: Shape,
        device: torch.device,
        selection: _SliceSelection | None = None,
    ) -> torch.Tensor:
        """Return a block of `data` on `device`, or only its slices in `selection`. The caller must not modify it."""
        match data:
            case _ if data.tensor is not None:
                block = data.tensor if shape == data.shape else data.tensor[build_block_slices(offsets, shape)]
                block = device_transfer.to_device(block, device, non_blocking=device.type != "cpu")
            case BlendTensor():
                operands = (self._evaluate_block(operand, offsets, shape, device, selection) for operand in data.inputs)
                return self._compute_blend(data, *operands)
            case ConstantTensor():
                sizes = shape if selection is None else with_size(shape, selection.dim, len(selection.indices))
                dtype = device_transfer.get_supported_dtype(to_torch_dtype(data.dtype), device)
                return torch.full((), data.value, dtype=dtype, device=device).expand(sizes)
            case SliceReplacementTensor():
                block = torch.empty(shape, dtype=to_torch_dtype(data.dtype), device=device)
                self.write_block(block, data, offsets)
            case RandomTensor():
                start = to_flat_index(offsets, compute_contiguous_strides(data.shape))
                block = device_transfer.to_device(
                    data.read_on_device(start, start + math.prod(shape)).view(shape), device
                )
            case _:
                block = from_array(data.read_block(offsets, shape).reshape(-1), data.dtype).view(shape)
                block = device_transfer.to_device(block, device)
        return block if selection is None else _as_indexable_tensor(block).index_select(*selection).view(block.dtype)

    def _compute_blend(self, blend: BlendTensor, current: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        compute_dtype = device_transfer.get_supported_dtype(to_torch_dtype(blend.compute_dtype), current.device)
        current = current.to(compute_dtype)
        new = new.to(compute_dtype)
        result = torch.lerp(current, new, blend.strength)
        if blend not in self._lerp_safe_blends:
            weight = max(blend.strength, 1 / _MAX_LERP_MAGNITUDE)  # if it rounded to 0, an infinity would give NaN
            result = torch.where(result.isfinite(), result, (1 - weight) * current + weight * new)
        return result.to(to_torch_dtype(blend.dtype))


def _find_lerp_safe_blends(composites: Iterable[LazyTensor]) -> set[BlendTensor]:
    """Return the blends in `composites` for which `torch.lerp` is known to be correct.

    `lerp` computes `nearer + weight * (farther - nearer)`, where `nearer` is the operand with the larger share. That
    is NaN where `nearer` is infinite, as in an attention mask.
    """
    nearer_operands = {}
    for data in composites:
        for node in iter_operands(data):
            if isinstance(node, BlendTensor):
                operand_index = _get_nearer_operand_index(node.strength)
                if operand_index is not None:
                    nearer_operands[node] = node.inputs[operand_index]
    if not nearer_operands:
        return set()
    blends = list(nearer_operands)
    ranges = compute_min_max(list(nearer_operands.values()))
    return {
        blends[index]
        for index, (low, high) in ranges.items()
        if low >= -_MAX_LERP_MAGNITUDE and high <= _MAX_LERP_MAGNITUDE
    }


@lru_cache
def _get_nearer_operand_index(strength: float) -> int | None:
    """Return the index, 0 or 1, of the operand with the larger weight in a blend of `strength`.

    Returns None if rounding `strength` to float32 would change that index or make `strength` 0 or 1.
    """
    rounded = float(np.float32(strength))
    return int(rounded >= 0.5) if 0 < rounded < 1 and (rounded < 0.5) == (strength < 0.5) else None


def _as_indexable_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of `tensor` in a dtype that torch can index and transpose."""
    dtype = DTYPES_BY_TORCH_DTYPE[tensor.dtype]
    return tensor if dtype in COMPUTABLE_DTYPES or dtype.kind == "complex" else as_integer_view(tensor)
