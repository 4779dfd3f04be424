"""Statistics of torch tensors, computed on their own device in bounded chunks, with batched synchronization.

The functions accept lazy tensors of any kind. A function that returns a dict has results, by index, only for the
tensors that torch stores and can compute on. Its caller reads the other tensors in chunks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
lazy import torch

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.geometry import build_block_slices, iter_chunk_blocks
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, list_tensor_nodes
lazy from ckptsurgeon.devices import device_transfer
lazy from ckptsurgeon.devices.torch_bridge import to_array

# Torch stores the other dtypes, such as float8 and uint16, but has few operations on them.
COMPUTABLE_DTYPES = frozenset(
    DTYPES_BY_NAME[name]
    for name in ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
)
_PREFIX_ELEMENTS = 1 << 12  # compared first, since training nearly always changes the leading elements


def compute_chunk_statistics(
    groups: Sequence[Sequence[LazyTensor]], formula: Callable[..., Sequence[Any]], *, has_temporaries: bool = True
) -> dict[int, list[list[Any]]]:
    """Return the results of `formula` for each chunk of each group, by the group's index.

    Args:
        groups: Each has one or more tensors of the same shape.
        formula: Takes the same flat chunk of each tensor of a group, and returns 0-d tensors.
        has_temporaries: If false, a `formula` of one tensor may receive the whole tensor, in its original shape.
    """
    torch_groups = {
        index: [data.tensor for data in group]
        for index, group in enumerate(groups)
        if _can_compute_group_in_torch(group)
    }
    if not torch_groups:
        return {}
    results = {}
    scalars: list[torch.Tensor] = []
    with torch.inference_mode():
        for index, tensors in torch_groups.items():
            results[index] = [formula(*chunks) for chunks in _iter_aligned_chunks(tensors, has_temporaries)]
            scalars += chain.from_iterable(results[index])
        numbers = iter(device_transfer.fetch_scalars(scalars))
    return {
        index: [list(islice(numbers, len(result))) for result in chunk_results]
        for index, chunk_results in results.items()
    }


def compute_min_max(tensors: Sequence[LazyTensor]) -> dict[int, tuple[Any, Any]]:
    """Return the minimum and the maximum of each tensor, by index. Both are NaN if the tensor contains a NaN."""
    ranges = {index: data.cached_min_max for index, data in enumerate(tensors) if data.cached_min_max is not None}
    uncached_indices = [index for index in range(len(tensors)) if index not in ranges]
    groups = [[tensors[index]] for index in uncached_indices]
    for group_index, chunk_ranges in compute_chunk_statistics(
        groups, lambda values: values.aminmax(), has_temporaries=False
    ).items():
        if len(chunk_ranges) == 1:
            low, high = chunk_ranges[0]
        else:
            low = np.min(chunk_ranges).item()
            high = np.max(chunk_ranges).item()
        index = uncached_indices[group_index]
        ranges[index] = low, high
        if not tensors[index].is_live:
            tensors[index].cached_min_max = low, high
    return ranges


def detect_byte_differences(pairs: Sequence[tuple[LazyTensor, LazyTensor]]) -> dict[int, bool]:
    """Return whether the bytes of each pair differ, by index. The tensors of a pair have the same dtype and shape."""
    torch_pairs = {
        index: (first.tensor, second.tensor)
        for index, (first, second) in enumerate(pairs)
        if _has_torch_values(first) and _has_torch_values(second) and first.size and first.dtype.itemsize <= 8
    }
    if not torch_pairs:
        return {}
    differences = {}
    device_pairs = {}
    with torch.inference_mode():
        for index, (first, second) in torch_pairs.items():
            if first.is_cpu and second.is_cpu:  # no synchronization is needed, and `equal` stops at a difference
                differences[index] = not torch.equal(*_view_as_integers(first, second))
            else:
                device_pairs[index] = first, second
        return differences | _compare_prefixes_first(device_pairs)


def _compare_prefixes_first(pairs: Mapping[int, Sequence[torch.Tensor]]) -> dict[int, bool]:
    """Return whether the bytes of each of `pairs` differ. A pair is compared in full only if its prefixes are equal."""
    prefixes = {}
    for index, (first, second) in pairs.items():
        prefix = next(device_transfer.iter_chunk_slices(first.shape, _PREFIX_ELEMENTS))
        prefixes[index] = first[prefix], second[prefix]
    differences = _compare_pairs_on_device(prefixes)
    undecided_pairs = {
        index: pair for index, pair in pairs.items() if not differences[index] and pair[0].numel() > _PREFIX_ELEMENTS
    }
    return differences | _compare_pairs_on_device(undecided_pairs)


def _compare_pairs_on_device(pairs: Mapping[int, Sequence[torch.Tensor]]) -> dict[int, bool]:
    """Return whether the bytes of each pair differ, with one synchronization per device."""
    pair_indices = []
    flags = []
    for index, pair in pairs.items():
        for chunks in _iter_aligned_chunks(pair, has_temporaries=True):
            pair_indices.append(index)
            flags.append(torch.ne(*_view_as_integers(*chunks)).any())
    differences = dict.fromkeys(pairs, False)
    for index, differs in zip(pair_indices, device_transfer.fetch_scalars(flags), strict=True):
        differences[index] |= differs
    return differences


def read_leading_elements(tensors: Sequence[LazyTensor], max_size: int) -> list[Array]:
    """Return up to `max_size` leading elements of each of `tensors`. The element count depends only on the shape."""
    leading_blocks = [next(iter_chunk_blocks(data.shape, max_size)) for data in tensors]
    device_blocks = {
        index: data.tensor[build_block_slices(*leading_blocks[index])]
        for index, data in enumerate(tensors)
        if _has_torch_values(data) and not data.tensor.is_cpu
    }
    fetched = {}
    if device_blocks:
        fetched = dict(
            zip(
                device_blocks, map(to_array, device_transfer.fetch_tensors_to_host(device_blocks.values())), strict=True
            )
        )
    return [
        fetched[index] if index in fetched else _read_prefix(data, math.prod(leading_blocks[index][1]))
        for index, data in enumerate(tensors)
    ]


def _read_prefix(data: LazyTensor, size: int) -> Array:
    values = data.read(0, size).copy()
    for node in list_tensor_nodes(data):
        node.release()  # the read may have cached a full chunk, as a random tensor does
    return values


def _view_as_integers(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return views in which NaN equals itself and -0.0 differs from 0.0. Wide integers compare fastest."""
    if first.numel() > _PREFIX_ELEMENTS and _can_view_as_int64(first) and _can_view_as_int64(second):
        return first.view(-1).view(torch.int64), second.view(-1).view(torch.int64)
    return as_integer_view(first), as_integer_view(second)


def _can_view_as_int64(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8)


def as_integer_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of `tensor` as integers of the same width, which must be at most 8 bytes."""
    return tensor.view((torch.uint8, torch.int16, torch.int32, torch.int64)[tensor.itemsize.bit_length() - 1])


def _has_torch_values(data: LazyTensor) -> bool:
    """Return whether the memory of a torch tensor contains exactly the values of `data`."""
    tensor = data.tensor
    return tensor is not None and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg())


def _can_compute_group_in_torch(group: Sequence[LazyTensor]) -> bool:
    return group[0].size > 0 and all(_has_torch_values(data) and data.dtype in COMPUTABLE_DTYPES for data in group)


def _iter_aligned_chunks(tensors: Sequence[torch.Tensor], has_temporaries: bool) -> Iterator[list[torch.Tensor]]:
    """Yield the same flat chunk of each of `tensors`, on the first of their devices that is not the host."""
    reference = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    if not has_temporaries and reference.is_contiguous():
        yield list(tensors)
        return
    # On the CPU, temporaries should be smaller than the cache.
    max_size = CHUNK_ELEMENTS if reference.is_cpu else device_transfer.DEVICE_CHUNK_ELEMENTS
    device = reference.device
    if reference.numel() <= max_size:
        yield [device_transfer.to_device(tensor, device, non_blocking=True).reshape(-1) for tensor in tensors]
        return
    for chunk in device_transfer.iter_chunk_slices(reference.shape, max_size):
        yield [device_transfer.to_device(tensor[chunk], device, non_blocking=True).reshape(-1) for tensor in tensors]
