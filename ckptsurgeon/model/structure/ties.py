"""Finding the ties among a model's tensors."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    compute_byte_extent,
    get_tensor_identity,
    is_distributed_tensor,
)
from ckptsurgeon.names.ties import Ties

# Tensors are tested individually if there are at most this many, and the model has this many times more.
_MAX_INDIVIDUAL_TESTS = 32


def find_ties(tensors: Mapping[str, torch.Tensor]) -> Ties:
    """Return the groups of `tensors` that refer to the same elements. Views that only share a storage are not ties."""
    addresses = [
        tensor.data_ptr() or id(tensor) if has_valid_data_pointer(tensor) else id(tensor) for tensor in tensors.values()
    ]
    if len(set(addresses)) == len(addresses):  # the usual case, at a fifth of the cost
        return Ties()
    return Ties.from_identities(
        (name, get_tensor_identity(tensor) if has_valid_data_pointer(tensor) else id(tensor))
        for name, tensor in tensors.items()
    )


class TensorAddresses:
    """The addresses of a model's ordinary tensors, for fast tests that rule out ties and overlaps.

    The tests are conservative: a result of False does not imply an overlap.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._starts = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.uint64, len(tensors))

    @cached_property
    def are_all_disjoint(self) -> bool:
        are_dense = all(map(torch.Tensor.is_contiguous, self._tensors))
        sizes = map(attrgetter("nbytes") if are_dense else compute_byte_extent, self._tensors)
        stops = self._starts + np.fromiter(sizes, np.uint64, len(self._tensors))
        # Ranges are disjoint if, with starts and stops sorted separately, each start is at or after the previous stop.
        return bool(self._starts.all() and (np.sort(self._starts)[1:] >= np.sort(stops)[:-1]).all())

    def are_tensors_disjoint(self, tensors: Collection[torch.Tensor]) -> bool:
        """Whether none of `tensors` shares memory with another tensor of the model."""
        are_few = len(tensors) <= min(_MAX_INDIVIDUAL_TESTS, len(self._tensors) // _MAX_INDIVIDUAL_TESTS)
        return (are_few and all(map(self._has_exclusive_storage, tensors))) or self.are_all_disjoint

    def _has_exclusive_storage(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` has a resizable storage in which no other tensor of the model starts.

        A resizable storage is an entire allocation, so any tensor that overlaps it also starts inside it.
        """
        if type(tensor) not in BASE_TENSOR_TYPES:
            return False
        storage = tensor.untyped_storage()
        if not storage.resizable():
            return False
        start = storage.data_ptr()
        return bool(start and np.count_nonzero((start <= self._starts) & (self._starts < start + storage.nbytes())) < 2)


def has_valid_data_pointer(tensor: torch.Tensor) -> bool:
    """Whether `tensor.data_ptr()` is valid: it is not for a DTensor or an uninitialised tensor of a lazy module."""
    return type(tensor) in (nn.Parameter, torch.Tensor) or not (is_lazy(tensor) or is_distributed_tensor(tensor))
