"""The storage backends of a `SnapshotManager`: memory, compressed memory, or a store that all ranks share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.pickles.python_bridge import decode_nodes
from ckptsurgeon.model.ranks import Ranks
from ckptsurgeon.snapshots.background import BackgroundWorker
from ckptsurgeon.snapshots.compressed_pool import CompressedPool
from ckptsurgeon.snapshots.memory_pool import MemoryPool, StagingBuffers
from ckptsurgeon.snapshots.retention import DeletionRequest, build_missing_snapshot_error
from ckptsurgeon.snapshots.store.store import SnapshotStore


class SnapshotBackend(ABC):
    label: str

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the snapshots' names, oldest first."""

    @abstractmethod
    def __contains__(self, name: object) -> bool: ...

    @abstractmethod
    def get_snapshot(self, name: str, ranks: Ranks) -> Snapshot: ...

    @abstractmethod
    def get_metadata(self, name: str) -> dict[str, Any]:
        """Return a copy of the metadata of the snapshot `name`."""

    @abstractmethod
    def put_snapshot(self, name: str, snapshot: Snapshot, ranks: Ranks, *, wait: bool = True) -> None: ...

    @abstractmethod
    def delete_snapshots(self, request: DeletionRequest, ranks: Ranks) -> list[str]: ...

    def wait_for_writes(self, *, release: bool = False) -> None:  # noqa: B027
        """Wait for the last `put_snapshot`, and raise its error, if any. With `release`, free the staging buffers."""


class _InProcessBackend(SnapshotBackend):
    """A backend whose snapshots are objects in this process."""

    label = "this SnapshotManager"

    def __init__(self) -> None:
        self._snapshots: dict[str, Snapshot] = {}

    def list_names(self) -> list[str]:
        return list(self._snapshots)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._snapshots

    def get_snapshot(self, name: str, ranks: Ranks) -> Snapshot:
        return self._get_existing_snapshot(name)

    def get_metadata(self, name: str) -> dict[str, Any]:
        return copy.deepcopy(dict(self._get_existing_snapshot(name).metadata))

    def _get_existing_snapshot(self, name: str) -> Snapshot:
        if name not in self:
            raise build_missing_snapshot_error(name, self.list_names(), self.label)
        return self._snapshots[name]

    def _insert_snapshot(self, name: str, snapshot: Snapshot) -> None:
        self._snapshots.pop(name, None)
        self._snapshots[name] = replace(snapshot, weights=replace(snapshot.weights, label=f'snapshot "{name}"'))


class MemoryBackend(_InProcessBackend):
    def __init__(self, pool: MemoryPool, base_snapshot: Snapshot | None = None) -> None:
        super().__init__()
        self._pool = pool
        self._base_snapshot = base_snapshot  # the first snapshot shares its unchanged tensors with this one

    @classmethod
    def from_device(cls, device: str | torch.device) -> MemoryBackend:
        """Return an empty backend that stores its snapshots on `device`."""
        try:
            resolved_device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise SurgeryError(f"Snapshots cannot be stored on device={device!r}: {error}") from error
        if resolved_device.type == "meta":
            raise SurgeryError(f"Snapshots cannot be stored on device={device!r}: the meta device stores no values.")
        return cls(MemoryPool(resolved_device))

    def with_shared_pool(self) -> MemoryBackend:
        """Return a new, empty backend whose snapshots share their unchanged tensors with this backend's."""
        return MemoryBackend(self._pool, self._get_newest_snapshot())

    def _get_newest_snapshot(self) -> Snapshot | None:
        return next(reversed(self._snapshots.values()), self._base_snapshot)

    def put_snapshot(self, name: str, snapshot: Snapshot, ranks: Ranks, *, wait: bool = True) -> None:
        with ranks.propagate_failures():
            copied = self._pool.copy_snapshot(snapshot, self._get_newest_snapshot())
        self._insert_snapshot(name, copied)
        self._pool.compact_slabs()

    def delete_snapshots(self, request: DeletionRequest, ranks: Ranks) -> list[str]:
        names = request.select_names(self.list_names(), self.get_metadata, self.label)
        for name in names:
            del self._snapshots[name]
        self._pool.compact_slabs()
        return names


class _BackgroundWrites:
    """The thread and the staging buffers of `put_snapshot(wait=False)`."""

    def __init__(self) -> None:
        self.buffers = StagingBuffers()
        self._worker = BackgroundWorker()

    def start_write(self, name: str, write: Callable[[], None]) -> None:
        self._worker.start_job(write, f'The snapshot "{name}", taken with wait=False, was not stored.')

    def wait_for_write(self, *, release: bool) -> None:
        if release:
            self.buffers.release_buffers()
        self._worker.wait_for_job()


class CompressedMemoryBackend(_InProcessBackend):
    def __init__(self) -> None:
        super().__init__()
        self._pool = CompressedPool()
        self._background = _BackgroundWrites()

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait_for_writes()
        return CompressedMemoryBackend, (), {"_pool": self._pool, "_snapshots": self._snapshots}

    def put_snapshot(self, name: str, snapshot: Snapshot, ranks: Ranks, *, wait: bool = True) -> None:
        with ranks.propagate_failures():
            if wait:
                self._compress_snapshot(name, snapshot)
            else:
                staged = self._background.buffers.copy_snapshot(snapshot)
                self._background.start_write(name, partial(self._compress_snapshot, name, staged))

    def _compress_snapshot(self, name: str, snapshot: Snapshot) -> None:
        replaced = self._snapshots.get(name)
        self._insert_snapshot(name, self._pool.compress_snapshot(snapshot, replaced))
        if replaced is not None:
            self._pool.release_snapshots([replaced])

    def wait_for_writes(self, *, release: bool = False) -> None:
        self._background.wait_for_write(release=release)

    def delete_snapshots(self, request: DeletionRequest, ranks: Ranks) -> list[str]:
        names = request.select_names(self.list_names(), self.get_metadata, self.label)
        self._pool.release_snapshots([self._snapshots.pop(name) for name in names])
        return names


class StoreBackend(SnapshotBackend):
    def __init__(self, store: SnapshotStore, compress: bool) -> None:
        self.label = store.label
        self._store = store
        self._compress = compress
        self._background = _BackgroundWrites()

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait_for_writes()
        return StoreBackend, (self._store, self._compress)

    def list_names(self) -> list[str]:
        return self._store.list_names()

    def __contains__(self, name: object) -> bool:
        return name in self._store

    def get_snapshot(self, name: str, ranks: Ranks) -> Snapshot:
        return self._store.read_snapshot(name, ranks.rank, ranks.size)

    def get_metadata(self, name: str) -> dict[str, Any]:
        return self._store.read_metadata(name)

    def put_snapshot(self, name: str, snapshot: Snapshot, ranks: Ranks, *, wait: bool = True) -> None:
        with ranks.propagate_failures():
            for key, entry in snapshot.weights.entries.items():
                if isinstance(entry, ValueEntry):
                    decode_nodes(entry.node, f"{key}, which a store must be able to read back,", trust_originals=False)
            if not wait:
                snapshot = self._background.buffers.copy_snapshot(snapshot)
        # The job must hold no reference to `self`.
        write_from_ranks = partial(_write_from_all_ranks, self._store, name, snapshot, compress=self._compress)
        if wait:
            write_from_ranks(ranks)
            return
        background_context = ranks.open_background_channel()

        def write_snapshot() -> None:
            with background_context as background_ranks:
                write_from_ranks(background_ranks)

        self._background.start_write(name, write_snapshot)

    def wait_for_writes(self, *, release: bool = False) -> None:
        self._background.wait_for_write(release=release)

    def delete_snapshots(self, request: DeletionRequest, ranks: Ranks) -> list[str]:
        ranks.gather(None)  # a barrier: no rank may still be reading a snapshot that is about to be deleted
        return ranks.run_on_rank_zero(lambda: self._store.delete_snapshots(request))


def _write_from_all_ranks(store: SnapshotStore, name: str, snapshot: Snapshot, ranks: Ranks, *, compress: bool) -> None:
    """Write each rank's `snapshot` to `store` while rank 0 holds the lock, then publish the manifest `name`."""
    with ExitStack() as stack:
        file_prefix = ranks.run_on_rank_zero(lambda: stack.enter_context(store.begin_snapshot(name)))
        write_rank_data = partial(store.write_rank_data, name, file_prefix, snapshot, compress=compress)
        # Rank 0 writes first, so that tensors that are equal on all ranks are written once.
        rank_zero_record = ranks.run_on_rank_zero(write_rank_data)
        rank_record = rank_zero_record
        with ranks.propagate_failures():
            if ranks.rank != 0:
                rank_record = write_rank_data(rank=ranks.rank, rank_zero_record=rank_zero_record)
        rank_records = ranks.gather(rank_record)
        ranks.run_on_rank_zero(lambda: store.publish_snapshot(name, rank_records, snapshot.metadata))
