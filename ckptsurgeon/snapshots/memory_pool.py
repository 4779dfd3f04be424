"""Copying tensors into memory that snapshots own. A tensor with the same bytes as in an earlier snapshot is shared.

A `source` is a `TorchTensor` to copy, and an `owned_copy` is the `OwnedTensor` that a snapshot stores. Both wrap a
`torch.Tensor`, which is their attribute `tensor`.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.snapshot import COMPACTION_THRESHOLD, Snapshot
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.devices.torch_bridge import OwnedTensor, TorchTensor, fetch_subsample_bytes
from ckptsurgeon.devices.write_executor import write_tensors
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.checksums import compute_chunk_crc
from ckptsurgeon.tensors.lazy import LazyTensor

_MAX_SMALL_TENSOR_BYTES = 1 << 16
# Larger CPU tensors are packed into slabs of about this many bytes. NumPy allocates the slabs, because it requests huge
# pages, which halve the cost of the first write.
_SLAB_BYTES = 32 << 20
_SLAB_ALIGNMENT = 64

type _TensorKeys = Mapping[TorchTensor, tuple[str, str]]
"""The section and the first name of each distinct tensor of a snapshot."""


class _Slab:
    """One allocation that several tensors share. It is freed when the last of those tensors is freed.

    Whenever one of `tensors` is freed, the slab adds itself to `fragmented_slabs`.
    """

    def __init__(self, size: int, tensors: Sequence[OwnedTensor], fragmented_slabs: set[_Slab]) -> None:
        self.size = size

        def mark_fragmented(_: object) -> None:
            fragmented_slabs.add(self)

        self.tensor_references = [weakref.ref(tensor, mark_fragmented) for tensor in tensors]

    def get_live_tensors(self) -> list[OwnedTensor]:
        tensors = (reference() for reference in self.tensor_references)
        return [tensor for tensor in tensors if tensor is not None]


class MemoryPool:
    """The memory of one manager's snapshots. The cost of a snapshot does not grow with the number of snapshots."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A fingerprint is a hash of a tensor's name and a sample of its values. An embedding can change while its
        # sample does not, so both the oldest and the newest copy with each fingerprint are indexed.
        self._oldest_by_fingerprint = weakref.WeakValueDictionary[int, OwnedTensor]()
        self._newest_by_fingerprint = weakref.WeakValueDictionary[int, OwnedTensor]()
        self._fragmented_slabs: set[_Slab] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPool, (self.device,)

    def copy_snapshot(self, snapshot: Snapshot, previous: Snapshot | None) -> Snapshot:
        """Return `snapshot` with copies of its live tensors, sharing the copies that earlier snapshots have."""
        tensor_keys = get_tensor_keys(snapshot)
        if previous is None:
            return replace_tensors(snapshot, copy_tensors(list(tensor_keys), self.device, self._fragmented_slabs))
        if not self._oldest_by_fingerprint:  # deferred until now, since many managers take only the snapshot "init"
            for source, fingerprint in _compute_fingerprints(get_tensor_keys(previous)).items():
                self._index_copy(fingerprint, source)

        previous_sections = previous.sections
        previous_copies = {
            source: previous_sections[section].get(name) for source, (section, name) in tensor_keys.items()
        }
        shared = _find_unchanged_tensors(
            [
                (source, _get_local_tensor(previous_copy))
                for source, previous_copy in previous_copies.items()
                if previous_copy
            ]
        )
        fingerprints = _compute_fingerprints(
            {source: key for source, key in tensor_keys.items() if source not in shared}
        )
        shared |= self._find_older_copies(fingerprints, previous_copies)

        new_tensors = [source for source in fingerprints if source not in shared]
        copies = copy_tensors(new_tensors, self.device, self._fragmented_slabs)
        for source, owned_copy in copies.items():
            self._index_copy(fingerprints[source], owned_copy)
        return replace_tensors(snapshot, {**shared, **copies})

    def _find_older_copies(
        self, fingerprints: Mapping[TorchTensor, int], compared_copies: Mapping[TorchTensor, LazyTensor | None]
    ) -> dict[TorchTensor, TorchTensor]:
        """Return an equal copy of each source in `fingerprints` that has one. `compared_copies` are known to differ."""
        equal_copies: dict[TorchTensor, TorchTensor] = {}
        for copies_by_fingerprint in (self._newest_by_fingerprint, self._oldest_by_fingerprint):
            tensor_pairs = []
            for source, fingerprint in fingerprints.items():
                candidate = copies_by_fingerprint.get(fingerprint)
                if candidate and candidate is not compared_copies[source] and source not in equal_copies:
                    tensor_pairs.append((source, candidate))
            equal_copies |= _find_unchanged_tensors(tensor_pairs)
        return equal_copies

    def _index_copy(self, fingerprint: int, owned_copy: Any) -> None:
        if self._oldest_by_fingerprint.setdefault(fingerprint, owned_copy) is not owned_copy:
            self._newest_by_fingerprint[fingerprint] = owned_copy

    def compact_slabs(self) -> None:
        """Free each slab whose used fraction is below `COMPACTION_THRESHOLD`, by moving its tensors into new slabs."""
        while self._fragmented_slabs:
            slab = self._fragmented_slabs.pop()
            live_tensors = slab.get_live_tensors()
            if sum(tensor.nbytes for tensor in live_tensors) < COMPACTION_THRESHOLD * slab.size:
                slab.tensor_references.clear()
                _move_into_slabs(live_tensors, self._fragmented_slabs)


class StagingBuffers:
    """CPU buffers for a snapshot that is being written in the background. Reusing them avoids page faults."""

    def __init__(self) -> None:
        self._buffers: list[OwnedTensor] = []

    def copy_snapshot(self, snapshot: Snapshot) -> Snapshot:
        tensors = list(get_tensor_keys(snapshot))
        required_layout = [(source.dtype, source.shape) for source in tensors]
        if required_layout == [(buffer.dtype, buffer.shape) for buffer in self._buffers]:
            write_tensors((buffer.tensor, source) for source, buffer in zip(tensors, self._buffers, strict=True))
        else:
            self.release_buffers()
            self._buffers = list(copy_tensors(tensors, torch.device("cpu"), set()).values())
        return replace_tensors(snapshot, dict(zip(tensors, self._buffers, strict=True)))

    def release_buffers(self) -> None:
        self._buffers = []


def _get_local_tensor(lazy_tensor: LazyTensor) -> TorchTensor:
    """Return this rank's shard of `lazy_tensor`, or `lazy_tensor` itself if it is not sharded."""
    return lazy_tensor.local if type(lazy_tensor) is LocalShard else lazy_tensor  # type: ignore[return-value]


def get_tensor_keys(snapshot: Snapshot) -> _TensorKeys:
    tensor_keys: dict[TorchTensor, tuple[str, str]] = {}
    for section, tensors in snapshot.sections.items():
        for name, lazy_tensor in tensors.items():
            tensor_keys.setdefault(_get_local_tensor(lazy_tensor), (section, name))
    return tensor_keys


def replace_tensors(snapshot: Snapshot, copies: Mapping[TorchTensor, LazyTensor]) -> Snapshot:
    """Return `snapshot` with each tensor replaced by its value in `copies`."""

    def get_copy(lazy_tensor: LazyTensor) -> LazyTensor:
        if type(lazy_tensor) is LocalShard:
            return LocalShard(lazy_tensor.shape, lazy_tensor.offsets, copies[_get_local_tensor(lazy_tensor)])
        return copies[lazy_tensor]  # type: ignore[index]

    entries = {
        name: TensorEntry(get_copy(entry.data), entry.tie, entry.format_details)
        if type(entry) is TensorEntry
        else entry
        for name, entry in snapshot.weights.entries.items()
    }
    return replace(
        snapshot,
        weights=replace(snapshot.weights, entries=entries),
        non_persistent={name: get_copy(lazy_tensor) for name, lazy_tensor in snapshot.non_persistent.items()},
        optimizer_state={name: get_copy(lazy_tensor) for name, lazy_tensor in snapshot.optimizer_state.items()},
    )


def _compute_fingerprints(tensor_keys: _TensorKeys) -> dict[TorchTensor, int]:
    samples = fetch_subsample_bytes(source.tensor for source in tensor_keys)
    return {
        source: hash((key, compute_chunk_crc(sampled_bytes)))
        for (source, key), sampled_bytes in zip(tensor_keys.items(), samples, strict=True)
    }


def _find_unchanged_tensors(tensor_pairs: Sequence[tuple[TorchTensor, TorchTensor]]) -> dict[TorchTensor, TorchTensor]:
    """Return the `(source, copy)` items of `tensor_pairs` that have equal dtypes, shapes and bytes, as a dict."""
    comparable_pairs = [
        (source, copy) for source, copy in tensor_pairs if source.dtype is copy.dtype and source.shape == copy.shape
    ]
    changed_indices = find_unequal_pairs(comparable_pairs)
    return dict(pair for index, pair in enumerate(comparable_pairs) if index not in changed_indices)


@torch.no_grad()
def copy_tensors(
    tensors: Sequence[TorchTensor], device: torch.device, fragmented_slabs: set[_Slab]
) -> dict[TorchTensor, OwnedTensor]:
    """Return a contiguous copy of each of `tensors` on `device`. On the CPU, large copies are allocated in slabs."""
    copies: dict[TorchTensor, OwnedTensor] = {}
    slab_tensors = []
    device_transfers = []
    is_cpu_destination = device.type == "cpu"
    for source in tensors:
        if is_cpu_destination and source.nbytes > _MAX_SMALL_TENSOR_BYTES:
            copies[source] = OwnedTensor(source.tensor)  # refers to the live tensor until `_move_into_slabs`
            slab_tensors.append(copies[source])
        elif (
            is_cpu_destination and source.tensor.is_cpu
        ):  # one torch call instead of two matters for many small tensors
            copies[source] = OwnedTensor(source.tensor.clone(memory_format=torch.contiguous_format))
        else:
            copies[source] = OwnedTensor(torch.empty(source.shape, dtype=source.tensor.dtype, device=device))
            device_transfers.append((copies[source].tensor, source))
    write_tensors(device_transfers)
    _move_into_slabs(slab_tensors, fragmented_slabs)
    return copies


def _move_into_slabs(pending: list[OwnedTensor], fragmented_slabs: set[_Slab]) -> None:
    """Move the `pending` tensors into new slabs, and empty that list."""
    moves: list[tuple[OwnedTensor, torch.Tensor, _Slab]] = []
    while pending:
        tensors = []
        offsets = []
        slab_size = 0
        while pending and slab_size < _SLAB_BYTES:
            owned_copy = pending.pop()
            tensors.append(owned_copy)
            offsets.append(slab_size)
            padding = -owned_copy.nbytes % _SLAB_ALIGNMENT  # the bytes up to the next aligned offset
            slab_size += owned_copy.nbytes + padding
        memory = torch.from_numpy(np.empty(slab_size, np.uint8))
        slab = _Slab(slab_size, tensors, fragmented_slabs)
        for owned_copy, offset in zip(tensors, offsets, strict=True):
            buffer = memory[offset : offset + owned_copy.nbytes].view(owned_copy.tensor.dtype).view(owned_copy.shape)
            moves.append((owned_copy, buffer, slab))
    write_tensors((buffer, owned_copy) for owned_copy, buffer, _ in moves)
    for owned_copy, buffer, slab in moves:
        owned_copy.tensor = buffer
        owned_copy.slab = slab
