"""Comparing lazy tensors bit for bit. Torch tensors are compared on their device."""

from collections.abc import Sequence

import numpy as np

from ckptsurgeon.devices.statistics import detect_byte_differences
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.threads import map_chunks


def has_same_bytes(first: LazyTensor, second: LazyTensor) -> bool:
    if first is second:
        return True
    if first.dtype is not second.dtype or first.shape != second.shape:
        return False
    differences = detect_byte_differences([(first, second)])
    if differences:
        return not differences[0]
    return all(_are_chunks_equal(first.read(*chunk), second.read(*chunk)) for chunk in first.iter_chunk_ranges(second))


def _are_chunks_equal(first: Array, second: Array) -> bool:
    """Return whether `first` and `second` have the same bits, so that NaN equals itself and -0.0 differs from 0.0."""
    word_dtype = np.uint8 if first.nbytes % 8 else np.uint64
    return bool((first.view(word_dtype) == second.view(word_dtype)).all())


def find_unequal_pairs(pairs: Sequence[tuple[LazyTensor, LazyTensor]], *, unreadable_differs: bool = False) -> set[int]:
    """Return the indices of the `pairs` whose bytes differ.

    The two tensors of a pair must have the same dtype and shape. Reading a pair stops at its first difference. With
    `unreadable_differs`, a read error counts as a difference instead of being raised.
    """
    torch_results = detect_byte_differences(pairs)
    unequal_indices = {index for index, differs in torch_results.items() if differs}
    indices_to_read = [
        index for index, (first, second) in enumerate(pairs) if index not in torch_results and first is not second
    ]

    def compare_chunk(group_index: int, start: int, stop: int) -> None:
        index = indices_to_read[group_index]
        first, second = pairs[index]
        try:
            if index in unequal_indices or _are_chunks_equal(first.read(start, stop), second.read(start, stop)):
                return
        except SurgeryError:
            if not unreadable_differs:
                raise
        unequal_indices.add(index)

    map_chunks([pairs[index] for index in indices_to_read], compare_chunk)
    return unequal_indices
