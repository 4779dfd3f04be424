"""Tensors that share memory without being tied, such as an autoencoder's weight and its transpose."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from ckptsurgeon.devices.torch_bridge import compute_byte_extent, get_tensor_identity, is_dense_tensor
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.devices.write_planner import Write
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.model.structure.ties import has_valid_data_pointer
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.tensors.byte_sources import Array


def validate_overlapping_writes(view: ModelView, writes: Mapping[str, Write], *, must_agree: bool) -> set[str]:
    """Raise if `writes` would modify an unselected tensor. Return the names of the writes that overlap each other.

    With `must_agree`, also raise if two writes store different values in the same memory.
    """
    if view.are_tensors_disjoint([target for target, _ in writes.values()]):
        return set()
    pairs = list(_iter_overlapping_pairs(view))
    if not pairs:
        return set()
    names_by_identity = {
        get_tensor_identity(target): name for name, (target, _) in writes.items() if has_valid_data_pointer(target)
    }
    overlapping_names: set[str] = set()
    for pair in pairs:
        identities = [get_tensor_identity(view.tensors[name]) for name in pair]
        written_names = [names_by_identity[identity] for identity in identities if identity in names_by_identity]
        _validate_overlapping_pair(pair, [writes[name] for name in written_names], must_agree)
        overlapping_names.update(written_names)
    return overlapping_names


def _validate_overlapping_pair(names: tuple[str, str], writes: Sequence[Write], must_agree: bool) -> None:
    problem = f"{escape_control_characters(names[0])} and {escape_control_characters(names[1])} share memory"
    if len(writes) == 1:
        raise SurgeryError(f"{problem}, so writing one would also modify the other.", "Select both or neither.")
    if len(writes) == 2 and must_agree and not _are_writes_consistent(writes):
        raise SurgeryError(
            f"{problem}, but the source has different values for them.",
            "Clone one of the tensors first, so that they use separate memory.",
        )


def _iter_overlapping_pairs(view: ModelView) -> Iterator[tuple[str, str]]:
    """Yield the name pairs of untied tensors in `view` that overlap in memory, in one sweep over the addresses."""
    open_ranges: list[tuple[int, str]] = []  # the stop address and the name
    for start, stop, name in sorted(_iter_address_ranges(view)):
        open_ranges = [open_range for open_range in open_ranges if open_range[0] > start]
        tensor = view.tensors[name]
        for _, earlier_name in open_ranges:
            earlier_tensor = view.tensors[earlier_name]
            if get_tensor_identity(earlier_tensor) == get_tensor_identity(tensor):
                break
            if earlier_tensor.device == tensor.device and np.shares_memory(
                _create_array_at_address(earlier_tensor, earlier_tensor.data_ptr()),
                _create_array_at_address(tensor, start),
            ):
                yield earlier_name, name
        else:
            open_ranges.append((stop, name))


def _iter_address_ranges(view: ModelView) -> Iterator[tuple[int, int, str]]:
    """Yield the start address, the stop address and the name of each tensor of `view` that has memory."""
    for name, tensor in view.tensors.items():
        if (view.custom_loaders and not is_dense_tensor(tensor)) or not has_valid_data_pointer(tensor):
            continue
        start = tensor.data_ptr()
        if start:
            yield start, start + (tensor.nbytes if tensor.is_contiguous() else compute_byte_extent(tensor)), name


def _create_array_at_address(tensor: torch.Tensor, address: int) -> Array:
    """Return an array at `address` with the shape and strides of `tensor`.

    Access its elements only if `address` is valid CPU memory. Otherwise it serves only to test for overlap.
    """
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    interface = {
        "data": (address, False),
        "shape": tuple(tensor.shape),
        "strides": strides,
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _are_writes_consistent(writes: Sequence[Write]) -> bool:
    """Replay the two overlapping `writes` in a scratch buffer, and return whether the second preserves the first."""
    start = min(target.data_ptr() for target, _ in writes)
    stop = max(target.data_ptr() + compute_byte_extent(target) for target, _ in writes)
    buffer = np.empty(stop - start, np.uint8)
    views = [_create_array_at_address(target, buffer.ctypes.data + target.data_ptr() - start) for target, _ in writes]
    values = [materialize_tensor(data).to(target.dtype) for target, data in writes]
    for view, value in zip(views, values, strict=True):
        view[...] = _create_array_at_address(value, value.data_ptr())
    return views[0].tobytes() == _create_array_at_address(values[0], values[0].data_ptr()).tobytes()
