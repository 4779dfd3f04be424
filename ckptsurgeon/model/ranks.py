"""The processes that share a model. A call on a DDP or DTensor model is collective: every rank must call it."""

import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from ckptsurgeon.devices.torch_bridge import is_distributed_tensor
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.structure.view import ModelView

_TIMEOUT_SECONDS = 3600  # how long a background write waits for another rank
_MIN_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.1
_POLL_BACKOFF_FRACTION = 0.1  # the poll interval grows by this fraction of the elapsed time
_MAX_VALUE_SIZE = 4 << 20  # bytes; TCPStore's server drops a connection that sends a value over 8 MiB


class Ranks:
    """This process's rank among those that share a model, and their collectives. A plain model has one rank."""

    def __init__(self, view: ModelView) -> None:
        self._groups = _find_process_groups(view)
        self._device_index = _find_accelerator_index(view) if self._groups else None
        self.rank = 0
        self.size = 1
        for group in self._groups:
            self.rank = self.rank * group.size() + group.rank()
            self.size *= group.size()

    def gather[Item](self, item: Item) -> list[Item]:
        """Return the `item` of every rank, ordered by rank."""
        items = [item]
        for group in reversed(self._groups):
            gathered: list[Any] = [None] * group.size()
            # NCCL sends objects from the current device, which is cuda:0 on every rank unless `set_device` was called.
            with torch.accelerator.device_index(self._device_index):
                dist.all_gather_object(gathered, items, group)
            items = list(chain.from_iterable(gathered))
        return items

    @contextmanager
    def propagate_failures(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on any, so that no rank blocks in a later collective."""
        try:
            yield
        except Exception as error:
            self.gather((type(error), str(error)) if isinstance(error, SurgeryError) else (SurgeryError, repr(error)))
            raise
        failures: list[Any] = self.gather(None)
        for rank, failure in enumerate(failures):
            if failure is not None:
                error_class, message = failure
                raise error_class(f"On rank {rank}: {message}")

    def validate_partial_update(self, strength: Any, rows: Any, dim: Any) -> PartialUpdate:
        """Build the `PartialUpdate`. Raise if `strength`, `rows` or `dim` differs between ranks.

        The replicas of the model would otherwise diverge.
        """
        with self.propagate_failures():
            partial_update = PartialUpdate(strength, rows, dim)
        if self.size == 1:
            return partial_update
        for rank, comparison_key in enumerate(self.gather(partial_update.comparison_key)):
            if comparison_key != partial_update.comparison_key:
                raise SurgeryError(
                    f"Ranks {self.rank} and {rank} received different rows, dim or strength arguments, "
                    "which must be equal on all ranks.",
                    "Compute them on one rank, and broadcast them.",
                )
        return partial_update

    def run_on_rank_zero[Item](self, function: Callable[[], Item]) -> Item:
        """Run `function` on rank 0 only, and return its result on every rank."""
        with self.propagate_failures():
            result = function() if self.rank == 0 else None
        return self.gather(result)[0]  # type: ignore[return-value]

    def open_background_channel(self) -> AbstractContextManager[Ranks]:
        """Return a context manager that yields the same ranks, for use by one job on a background thread."""
        if self.size == 1:
            return nullcontext(self)
        return _BackgroundRanks(self, torch_private.get_rendezvous_store(), self.gather(os.urandom(8).hex())[0])


def _find_process_groups(view: ModelView) -> list[Any]:
    """Return the process groups of the model in `view`: DDP's group, then the groups of the largest device mesh."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    dtensors: list[Any] = [tensor for tensor in view.tensors.values() if is_distributed_tensor(tensor)]
    groups = []
    if dtensors:
        largest_mesh = max((dtensor.device_mesh for dtensor in dtensors), key=lambda mesh: mesh.size())
        groups = largest_mesh.get_all_groups()
    ddp_group = view.get_data_parallel_group()
    return groups if ddp_group is None else [ddp_group, *groups]


def _find_accelerator_index(view: ModelView) -> int | None:
    """Return the index of the first accelerator that stores a tensor of `view`. None for a model on the CPU."""
    devices = (tensor.device for tensor in view.tensors.values())
    return next((device.index for device in devices if device.type not in ("cpu", "meta")), None)


class _BackgroundRanks(Ranks):
    """Ranks that communicate through torch's rendezvous key-value store instead of collectives.

    A collective on a background thread would interleave with those of the training loop, and would fail after
    `destroy_process_group`.
    """

    def __init__(self, ranks: Ranks, store: Any, job_id: str) -> None:
        self.rank = ranks.rank
        self.size = ranks.size
        self._store = store
        self._job_id = job_id
        self._round = 0

    def _get_round_keys(self, round_number: int) -> list[str]:
        return [f"ckptsurgeon/{self._job_id}/{round_number}/{rank}" for rank in range(self.size)]

    def _publish_rank_payload(self, item: object) -> list[str]:
        """Start the next round by storing this rank's `item`. Return the keys of all ranks for that round."""
        self._round += 1
        keys = self._get_round_keys(self._round)
        own_key = keys[self.rank]
        payload = pickle.dumps(item)
        offsets = range(0, len(payload), _MAX_VALUE_SIZE)
        for index, offset in enumerate(offsets):
            self._store.set(f"{own_key}/{index}", payload[offset : offset + _MAX_VALUE_SIZE])
        self._store.set(own_key, str(len(offsets)))  # last, since it signals that all chunks are stored
        return keys

    def _get_chunk_keys(self, key: str) -> list[str]:
        chunk_count = int(self._store.get(key))
        return [f"{key}/{index}" for index in range(chunk_count)]

    def _read_rank_payload(self, key: str) -> Any:
        return pickle.loads(b"".join(map(self._store.get, self._get_chunk_keys(key))))

    def _wait_for_keys(self, keys: list[str]) -> None:
        """Poll until all `keys` are set. A blocking wait would prevent the training loop from using the connection."""
        start = time.monotonic()
        while not self._store.check(keys):
            elapsed = time.monotonic() - start
            if elapsed > _TIMEOUT_SECONDS:
                pending_ranks = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise SurgeryError(
                    f"Rank {self.rank} timed out after {_TIMEOUT_SECONDS} seconds in a background write, "
                    f"waiting for the ranks {pending_ranks}."
                )
            time.sleep(min(_MAX_POLL_SECONDS, _MIN_POLL_SECONDS + elapsed * _POLL_BACKOFF_FRACTION))

    def gather[Item](self, item: Item) -> list[Item]:
        keys = self._publish_rank_payload(item)
        self._wait_for_keys(keys)
        return [self._read_rank_payload(key) for key in keys]

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        """Signal completion. Rank 0, which may host the store, waits for all ranks and deletes the job's keys."""
        keys = self._publish_rank_payload(None)
        if self.rank == 0:
            self._wait_for_keys(keys)
            for round_number in range(1, self._round + 1):
                for key in self._get_round_keys(round_number):
                    self._delete_rank_payload(key)

    def _delete_rank_payload(self, key: str) -> None:
        for chunk_key in self._get_chunk_keys(key):
            self._store.delete_key(chunk_key)
        self._store.delete_key(key)
