"""All copies between the host and a device, and all synchronization. It uses only what torch offers on every device.

A copy runs on the current stream of the calling thread, and a new thread starts on the default stream. So a caller
synchronizes its own stream before worker threads use a device, and each worker synchronizes its own before it exits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from ckptsurgeon.tensors.geometry import build_block_slices, iter_chunk_blocks

DEVICE_CHUNK_ELEMENTS = 1 << 23  # enough to amortize a kernel launch, and few enough to bound the temporaries


def collect_devices(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """Return the devices of `tensors`, other than the host and the meta device."""
    return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


def synchronize_devices(devices: Iterable[torch.device]) -> None:
    """Wait until this thread's current stream on each of `devices` has finished its work."""
    for device in devices:
        # `.item()` is a blocking copy to the host, so it waits for all earlier work on the stream.
        # Unlike `torch.cuda.synchronize`, it works on every device type and does not wait for other streams.
        torch.zeros((), device=device).item()


def copy_tensor_blocking(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy `source` into `target`, and return `target`. On return, `source` may be reused and `target` may be read."""
    return target.copy_(source)


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy `source` into `target`, with any devices, dtypes and strides.

    The copy may still be running on return. Do not modify `source` or read `target` before `synchronize_devices`.
    """
    if (target.is_cpu and source.is_cpu) or target.device == source.device:
        target.copy_(source)
    elif target.dtype is source.dtype and target.is_contiguous() and source.is_contiguous():
        target.copy_(source, non_blocking=not (source.is_conj() or source.is_neg() or target.is_conj()))
    else:
        _start_chunked_copy(target, source)


def start_copies(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each of `sources` into the target at the same index, as `start_copy` does."""
    for target, source in zip(targets, sources, strict=True):
        start_copy(target, source)


def _start_chunked_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between devices with a cast or a change of strides, in chunks that bound the temporary tensor."""
    # The device converts the temporary faster than the host does.
    converts_on_device = not target.is_cpu and source.is_contiguous() and not (source.is_conj() or source.is_neg())
    for chunk in iter_chunk_slices(target.shape, DEVICE_CHUNK_ELEMENTS):
        values = source[chunk]  # this also frees the previous temporary before the next is allocated
        if converts_on_device:
            values = to_device(values, target.device, non_blocking=True)
        target[chunk].copy_(values)


@cache
def get_supported_dtype(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """Return `dtype`, or its single-precision counterpart if `device` has no double precision, as with MPS."""
    try:
        return torch.empty(0, dtype=dtype, device=device).dtype
    except TypeError:
        return {torch.float64: torch.float32, torch.complex128: torch.complex64}[dtype]


def to_device(tensor: torch.Tensor, device: torch.device | str, *, non_blocking: bool = False) -> torch.Tensor:
    """Return `tensor` itself if it is on `device`, and otherwise a contiguous copy there, in a supported dtype.

    With `non_blocking`, the copy may still be running on return, as with `start_copy`.
    """
    if (tensor.is_cpu and device == "cpu") or tensor.device == device:
        return tensor
    buffer = torch.empty(tensor.shape, dtype=get_supported_dtype(tensor.dtype, device), device=device)
    if non_blocking and buffer.dtype is tensor.dtype:
        start_copy(buffer, tensor.detach())
        return buffer
    return copy_tensor_blocking(buffer, tensor.detach())


def to_device_with_strides(
    tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Return `tensor` on `device` with `dtype`. Unlike with `to_device`, a copy has the strides of `Tensor.to`."""
    is_strided = tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
    # Other layouts and tensor subclasses implement their own transfer.
    if tensor.device == device or not is_strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor.to(device, dtype)
    return copy_tensor_blocking(torch.empty_like(tensor, device=device, dtype=dtype), tensor)


def to_host_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    return to_device_with_strides(tensor, torch.device("cpu"))


def fetch_tensors_to_host(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return small `tensors` on the host, with one copy per device and dtype. Copied tensors are flattened."""
    results = [tensor if tensor.is_cpu else _clone_as_flat_tensor(tensor) for tensor in tensors]
    device_indices = [index for index, tensor in enumerate(results) if not tensor.is_cpu]
    for indices in _group_by_device_and_dtype(results, device_indices):
        host_bytes = to_device(concatenate_flat_tensors([results[index].view(torch.uint8) for index in indices]), "cpu")
        sizes = [results[index].nbytes for index in indices]
        for index, content in zip(indices, host_bytes.split(sizes), strict=True):
            results[index] = content.view(results[index].dtype)
    return results


def _clone_as_flat_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)


def fetch_scalars(scalars: Sequence[torch.Tensor]) -> list[Any]:
    """Return 0-d tensors as Python numbers, with one copy per device and dtype."""
    numbers: list[Any] = [scalar.item() if scalar.is_cpu else None for scalar in scalars]
    device_indices = [index for index, number in enumerate(numbers) if number is None]
    for indices in _group_by_device_and_dtype(scalars, device_indices):
        values = concatenate_flat_tensors([scalars[index].view(1) for index in indices]).tolist()
        for index, value in zip(indices, values, strict=True):
            numbers[index] = value
    return numbers


def concatenate_flat_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate flat `tensors` of one dtype. Without `out=`, autocast would reject or convert them."""
    return torch.cat(list(tensors), out=tensors[0].new_empty(sum(map(len, tensors))))


def _group_by_device_and_dtype(tensors: Sequence[torch.Tensor], indices: Iterable[int]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[tensors[index].device, tensors[index].dtype].append(index)
    return groups.values()


def iter_chunk_slices(shape: Sequence[int], max_size: int) -> Iterator[tuple[slice, ...]]:
    """Yield, in order, the slices of views that cover a tensor of `shape` with at most `max_size` elements each."""
    return (build_block_slices(offsets, sizes) for offsets, sizes in iter_chunk_blocks(tuple(shape), max_size))
