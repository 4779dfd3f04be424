"""`SnapshotManager`: named records of a model and its training state."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import nn

from ckptsurgeon.api.checkpoint import Checkpoint
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError, issue_warning
from ckptsurgeon.formats.table import select_output_format
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.model.integrations.merged_adapters import get_merge_states, revert_merges
from ckptsurgeon.model.optimizers.wrappers import Optimizers, to_optimizer_list
from ckptsurgeon.model.ranks import Ranks
from ckptsurgeon.model.structure.view import ModelView, combine_modules
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.snapshots.backends import CompressedMemoryBackend, MemoryBackend, SnapshotBackend, StoreBackend
from ckptsurgeon.snapshots.export import build_training_checkpoint
from ckptsurgeon.snapshots.metadata import normalize_metadata
from ckptsurgeon.snapshots.model_snapshots import capture_snapshot, plan_restore
from ckptsurgeon.snapshots.retention import (
    INITIAL_SNAPSHOT_NAME,
    DeletionRequest,
    InitialSnapshotExistsError,
    validate_snapshot_name,
)
from ckptsurgeon.snapshots.scope import SnapshotScope
from ckptsurgeon.snapshots.store.store import SnapshotStore
from ckptsurgeon.snapshots.training_state import SkippedState, TrainingState, preserve_modes_and_gradients
from ckptsurgeon.storage.paths import as_path, redact_address

_TEMPORARY_NAME = "temporary"


class SnapshotManager(Mapping[str, Checkpoint]):
    """Keep named snapshots of a model and its training state, and restore them.

    Unless it resumes a store, a new manager records the snapshot `"init"`. A snapshot contains the parameters, all
    buffers, the state of `optimizer` and `also`, and the random generators. Tensors that have not changed are shared
    between snapshots. On a DDP or FSDP2 model, every rank must make each call.

    Args:
        model: The model to record, or a dict of modules whose keys become prefixes.
        only: A selector that limits every call to a part of the model, such as `"is:trainable"`, which here
            includes buffers.
        exclude: A selector for tensors that no call records or restores.
        optimizer: An optimizer, or a list of them, whose state is recorded too.
        also: Other state to record: objects with `state_dict` and `load_state_dict`, tensors, dicts, and random
            generators of torch, NumPy or Python. It must include the schedulers of `optimizer`.
        device: The device on which snapshots are stored if there is no `store`.
        store: A directory in which to store the snapshots, instead of memory.
        resume: Continue with a store that already contains snapshots, and keep its `"init"`. This restores nothing.
        compress: Compress the snapshots losslessly, in CPU memory or in `store`. A tensor is recorded as its
            difference from an earlier snapshot where that is smaller.

    Returns:
        The manager, which is also a mapping of each snapshot's name to its weights as a `Checkpoint`, and supports
        `del`.

    Raises:
        SurgeryError: The store contains snapshots and `resume` is not set, a selector matches nothing, a tensor has no
            values yet, or only one of a scheduler and its optimizer is given.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> snapshots = cs.SnapshotManager(model, optimizer=torch.optim.Adam(model.parameters()))
        >>> _ = cs.reinit(model, init=0)
        >>> cs.diff(snapshots["init"], model).changed
        ['weight', 'bias']
        >>> _ = snapshots.restore()
        >>> cs.diff(snapshots["init"], model).changed
        []
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        *,
        only: Selector | None = None,
        exclude: Selector | None = None,
        optimizer: Optimizers = None,
        also: Sequence[Any] | dict[Any, Any] = (),
        device: str | torch.device = "cpu",
        store: str | os.PathLike[str] | None = None,
        resume: bool = False,
        compress: bool = False,
    ) -> None:
        self._model = combine_modules(model)
        view = self._build_view()
        with self._ranks.propagate_failures():
            self._is_optimizer_list = isinstance(optimizer, (list, tuple))
            self._is_also_list = isinstance(also, (list, tuple))
            extra_objects = list(also) if self._is_also_list else [also]
            self._training = TrainingState(to_optimizer_list(optimizer), extra_objects)
            self._training.prepare_for_snapshot(view)
            self._scope = SnapshotScope(only, exclude)
            self._memory = MemoryBackend.from_device(device)
            self._backend = self._create_backend(store, device, compress)
            if resume and store is None:
                raise SurgeryError("resume=True requires a store, but store is None.", 'Pass store="DIRECTORY".')
        existing_names = self._ranks.run_on_rank_zero(self._backend.list_names)
        if not existing_names:
            try:
                self._take_snapshot(view, self._backend, INITIAL_SNAPSHOT_NAME, None, None)
            except InitialSnapshotExistsError:  # another job has started at the same moment
                existing_names = [INITIAL_SNAPSHOT_NAME]
        if existing_names and not resume:
            raise SurgeryError(
                f"{self._backend.label} already contains snapshots ({', '.join(existing_names[:5])}).",
                f'Pass resume=True to continue with these snapshots and their "{INITIAL_SNAPSHOT_NAME}", '
                "or specify an empty directory.",
            )

    def _create_backend(
        self, store: str | os.PathLike[str] | None, device: str | torch.device, compress: bool
    ) -> SnapshotBackend:
        if store is not None:
            return StoreBackend(SnapshotStore(as_path(store)), compress)
        if not compress:
            return self._memory
        if torch.device(device).type != "cpu":
            raise SurgeryError(
                f"compress=True stores snapshots in CPU memory, but device is {device!r}.", "Omit device or compress."
            )
        return CompressedMemoryBackend()

    def take(
        self,
        name: str,
        *,
        only: Selector | None = None,
        exclude: Selector | None = None,
        metadata: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Report:
        """Record the current state under a name.

        Args:
            name: The snapshot's name. An earlier snapshot of that name is replaced, except `"init"`.
            only: A selector for the tensors to record. By default, the manager's whole scope.
            exclude: A selector for names to exclude.
            metadata: JSON data to record with the snapshot, such as `{"step": 100, "loss": loss}`. Tensors and NumPy
                values become numbers or lists. All ranks record the metadata of rank 0.
            wait: With False, return once the values are copied, and compress them or write them to the store on a
                thread. The next call on the manager waits for that thread, and raises if it failed.

        Returns:
            A `Report` of the recorded tensors.

        Raises:
            SurgeryError: The name cannot be used, a selector matches nothing, `metadata` is not JSON data, or the
                store cannot represent or write the state.

        Example:
            >>> model = nn.Linear(4, 2)
            >>> snapshots = cs.SnapshotManager(model)
            >>> _ = snapshots.take("best")
            >>> list(snapshots)
            ['init', 'best']
        """
        return self._take_snapshot(self._build_view(), self._backend, name, only, exclude, metadata, wait)

    def get_metadata(self, name: str) -> dict[str, Any]:
        """Return the metadata that was recorded with a snapshot.

        Args:
            name: The snapshot's name.

        Returns:
            A copy of the `metadata` that `take` received, or an empty dict.

        Raises:
            SurgeryError: There is no such snapshot, or its manifest is corrupt.

        Example:
            >>> snapshots = cs.SnapshotManager(nn.Linear(4, 2))
            >>> _ = snapshots.take("best", metadata={"step": 100, "loss": torch.tensor(0.5)})
            >>> snapshots.get_metadata("best")
            {'step': 100, 'loss': 0.5}
        """
        return self._idle_backend.get_metadata(name)

    def wait(self) -> None:
        """Wait until the last `take(wait=False)` is stored, and free the copy of the values that it made.

        Returns:
            None.

        Raises:
            SurgeryError: That snapshot could not be stored.

        Example:
            >>> snapshots = cs.SnapshotManager(nn.Linear(4, 2), store="snapshots")
            >>> _ = snapshots.take("last", wait=False)
            >>> snapshots.wait()
            >>> list(cs.open("snapshots/last.snapshot.json"))
            ['weight', 'bias']
        """
        self._backend.wait_for_writes(release=True)

    def delete(self, pattern: str, keep: int = 0, *, by: str | None = None) -> list[str]:
        """Delete the snapshots that match a name or a pattern.

        Args:
            pattern: A name, or a pattern with `*`, `?` or `[...]`. A pattern never matches `"init"`, and may match
                nothing.
            keep: The number of matches to retain: the newest, or the best according to `by`.
            by: A metadata key. `"loss"` retains the lowest values, and `"-accuracy"` the highest. NaN ranks last, and
                the older snapshot wins a tie. A snapshot without that key is neither counted nor deleted.

        Returns:
            The names that were deleted, oldest first.

        Raises:
            SurgeryError: A plain name does not exist, `keep` is negative, or `by` is given with `keep=0` or does not
                name a number in the matches' metadata.

        Example:
            >>> model = nn.Linear(4, 2)
            >>> snapshots = cs.SnapshotManager(model)
            >>> for step in range(3):
            ...     _ = snapshots.take(f"step-{step}")
            >>> snapshots.delete("step-*", keep=1)
            ['step-0', 'step-1']
        """
        return self._delete_snapshots(DeletionRequest(pattern, keep, by))

    def export(self, name: str, path: str | os.PathLike[str], *, overwrite: bool = False) -> Report:
        """Write a snapshot as a torch file, from which a run can resume without this package.

        The file contains a dict. `"model"`, `"optimizer"` and `"also"` are for the `load_state_dict` methods, and the
        last two are lists if the manager's arguments were. `"rng"` has the states of the global random generators,
        and `"metadata"` the snapshot's metadata.

        Args:
            name: The snapshot's name.
            path: The output path, with a suffix such as `.pt` or `.ckpt`.
            overwrite: Replace an output that exists.

        Returns:
            A `Report` of the written tensors.

        Raises:
            SurgeryError: There is no such snapshot, it is corrupt or was taken with `only` or `exclude`, its optimizer
                wraps another one, or the output exists or cannot be written.

        Example:
            >>> model = nn.Linear(4, 2)
            >>> optimizer = torch.optim.Adam(model.parameters())
            >>> _ = cs.SnapshotManager(model, optimizer=optimizer).export("init", "init.pt")
            >>> checkpoint = torch.load("init.pt")
            >>> optimizer.load_state_dict(checkpoint["optimizer"])
            >>> model.load_state_dict(checkpoint["model"])
            <All keys matched successfully>
        """
        with self._ranks.propagate_failures():
            output_path = as_path(path)
            if select_output_format(output_path) is not zip_file.FORMAT:
                raise SurgeryError(
                    f"export writes a torch file, but the path {redact_address(output_path)} selects another format.",
                    "End the path in .pt. To write only the weights, in any format, call snapshots[name].save(path).",
                )
            snapshot = self._idle_backend.get_snapshot(name, self._ranks)
            index = build_training_checkpoint(
                snapshot, is_optimizer_list=self._is_optimizer_list, is_also_list=self._is_also_list
            )
        return self._ranks.run_on_rank_zero(lambda: Checkpoint(index).save(output_path, overwrite=overwrite))

    def restore(
        self,
        name: str = INITIAL_SNAPSHOT_NAME,
        *,
        only: Selector | None = None,
        exclude: Selector | None = None,
        skip: object = None,
        strength: float = 1.0,
        rows: Any = None,
        dim: int = 0,
        rng: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """Write a snapshot's values back into the model.

        This also restores `optimizer` and `also`, and drops the gradients of the optimizer's restored parameters. If
        this call or the `take` has `only`, `exclude` or `rows`, the learning rates and `also` are unchanged. Only the
        selected tensors' optimizer state is restored, and their copies in `also`, such as an EMA's.

        Args:
            name: The snapshot's name.
            only: A selector for the tensors to restore. By default, all tensors in the snapshot.
            exclude: A selector for names to exclude.
            skip: An optimizer or a member of `also` not to restore, or a list of them. Skipping a scheduler preserves
                the learning rates, and skipping an optimizer also skips its schedulers.
            strength: From 0 to 1: the result is `(1 - strength) * current + strength * snapshot`. Below 1, the
                optimizer state, the learning rates and `also` are unchanged.
            rows: Indices or a mask: only those slices of each selected tensor change, and only their optimizer state.
            dim: The dimension that `rows` indexes. A tensor that lacks it is skipped.
            rng: Also restore the random generators of torch, NumPy and Python.
            dry_run: Run every check and return the report, but change nothing.

        Returns:
            A `Report` of the written and skipped tensors.

        Raises:
            SurgeryError: There is no such snapshot, it is corrupt, or it does not match the model or the optimizer.
                The model is then unchanged, unless the error says otherwise.

        Example:
            >>> model = nn.Linear(4, 2)
            >>> snapshots = cs.SnapshotManager(model)
            >>> _ = cs.reinit(model, init=0)
            >>> snapshots.restore(only="bias").written
            ['bias']
        """
        partial_update = self._ranks.validate_partial_update(strength, rows, dim)
        with self._ranks.propagate_failures():
            skipped = self._training.resolve_skipped_state(skip)
            if only is None and exclude is None and partial_update.is_full:
                self._training.validate_schedulers(skipped)
        return self._restore_snapshot(self._backend, name, only, exclude, partial_update, skipped, rng, dry_run)

    @contextmanager
    def temporary(self, *, rng: bool = False) -> Iterator[None]:
        """Undo, at the end of a `with` block, what the block did to the model and its training state.

        That covers the tensors, `optimizer`, `also`, gradients, `requires_grad`, train mode, and which of peft's
        adapters are active or merged.

        Args:
            rng: Also restore the random generators. By default they are not restored, so that a loop of random trials
                does not repeat one trial.

        Returns:
            A context manager.

        Raises:
            SurgeryError: The block changed the structure of the model or the optimizer. The error names a snapshot that
                contains the earlier state.

        Example:
            >>> model = nn.Linear(4, 2)
            >>> snapshots = cs.SnapshotManager(model)
            >>> with snapshots.temporary():
            ...     _ = cs.reinit(model, init=0)
            >>> cs.diff(snapshots["init"], model).changed
            []
        """
        backend = self._memory.with_shared_pool()
        view = self._build_view()
        recorded_names = set(self._take_snapshot(view, backend, _TEMPORARY_NAME, None, None).written)
        recorded_tensors = {name: tensor for name, tensor in view.tensors.items() if name in recorded_names}
        self._training.find_master_weights(view).validate_masters_resolved(recorded_tensors)
        merge_states = get_merge_states(view)
        candidates = view.tensors.items() if self._scope.is_limited else ()
        frozen = {
            name: tensor for name, tensor in candidates if name not in recorded_names and not tensor.requires_grad
        }
        with preserve_modes_and_gradients(view):
            try:
                yield
            finally:
                unfrozen = [name for name, tensor in frozen.items() if tensor.requires_grad]
                for name in unfrozen:
                    frozen[name].requires_grad_(False)  # the restore would otherwise expect it in the snapshot
                with revert_merges(view, merge_states, recorded_names):
                    self._restore_temporary_snapshot(backend, rng)
        if unfrozen:
            issue_warning(
                f"{format_name_list(unfrozen)} was unfrozen, but is outside the scope of the manager, "
                "so its values are not restored."
            )

    def _restore_temporary_snapshot(self, backend: SnapshotBackend, rng: bool) -> None:
        try:
            self._restore_snapshot(backend, _TEMPORARY_NAME, None, None, PartialUpdate(), SkippedState(), rng, False)
        except SurgeryError as error:
            candidate_names = (f"{_TEMPORARY_NAME}-{number}" for number in count(1))
            name = next(candidate for candidate in candidate_names if candidate not in self)
            self._backend.put_snapshot(name, backend.get_snapshot(_TEMPORARY_NAME, self._ranks), self._ranks)
            raise SurgeryError(
                f'temporary() cannot restore the state on exit. The prior state is saved as the snapshot "{name}".',
                str(error),
            ) from error

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(ModelView(self._model))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_ranks"}  # process groups cannot be copied

    @property
    def _idle_backend(self) -> SnapshotBackend:
        """The backend, after waiting for its background write."""
        self._backend.wait_for_writes()
        return self._backend

    def _delete_snapshots(self, request: DeletionRequest) -> list[str]:
        with self._ranks.propagate_failures():
            backend = self._idle_backend
        return backend.delete_snapshots(request, self._ranks)

    def _build_view(self) -> ModelView:
        view = ModelView(self._model)
        self._ranks = Ranks(view)  # the model may have been sharded since
        return view

    def _take_snapshot(
        self,
        view: ModelView,
        backend: SnapshotBackend,
        name: str,
        only: Selector | None,
        exclude: Selector | None,
        metadata: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Report:
        with self._ranks.propagate_failures():
            self._backend.wait_for_writes()
            validate_snapshot_name(name, backend)
            metadata = normalize_metadata(metadata)
            snapshot = capture_snapshot(view, self._training, self._scope, only, exclude)
        # A loss differs between ranks, but `delete` must select the same snapshots on all of them.
        snapshot = replace(snapshot, metadata=self._ranks.gather(metadata)[0])
        backend.put_snapshot(name, snapshot, self._ranks, wait=wait)
        return Report(f'snapshot "{name}"', [*snapshot.weights.tensors, *snapshot.non_persistent])

    def _restore_snapshot(
        self,
        backend: SnapshotBackend,
        name: str,
        only: Selector | None,
        exclude: Selector | None,
        partial_update: PartialUpdate,
        skipped: SkippedState,
        rng: bool,
        dry_run: bool,
    ) -> Report:
        view = self._build_view()
        with ExitStack() as undo:
            with self._ranks.propagate_failures():
                if backend is self._backend:  # a failed write must not prevent undoing a temporary block
                    backend.wait_for_writes()
                snapshot = backend.get_snapshot(name, self._ranks)
                restore = plan_restore(
                    view,
                    self._training,
                    self._scope,
                    snapshot,
                    undo,
                    only=only,
                    exclude=exclude,
                    partial_update=partial_update,
                    rng=rng,
                    skipped=skipped,
                )
            if not dry_run:
                restore.apply_changes()
                undo.pop_all()
        return replace(restore.report, title=f'restore "{name}"', dry_run=dry_run)

    def __getitem__(self, name: str) -> Checkpoint:
        snapshot = self._idle_backend.get_snapshot(name, self._ranks)
        has_adapters = any(peft_api.BASE_LAYER in key for key in snapshot.weights.entries)
        is_merged = bool(has_adapters and snapshot.get_training_state and snapshot.get_training_state().get("merged"))
        return Checkpoint(replace(snapshot.weights, has_merged_adapters=is_merged))

    def __delitem__(self, name: str) -> None:
        self._delete_snapshots(DeletionRequest(name, is_literal=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._idle_backend.list_names())

    def __len__(self) -> int:
        return len(self._idle_backend.list_names())

    def __contains__(self, name: object) -> bool:
        return name in self._idle_backend

    def __repr__(self) -> str:
        return f"SnapshotManager({type(self._model).__name__}, snapshots={self._backend.list_names()})"
