"""Snapshots of a live model: capturing the model with its training state, and planning a restore."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.devices.torch_bridge import as_lazy_tensor
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.integrations.merged_adapters import get_merge_states
from ckptsurgeon.model.structure.ties import find_ties
from ckptsurgeon.model.structure.view import ModelView, validate_tensors_materialized
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.model.writes.update import ModelUpdate
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Selection, Selector
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.snapshots import record_keys
from ckptsurgeon.snapshots.optimizer_restore import OptimizerRestorer
from ckptsurgeon.snapshots.restore import match_recorded_values
from ckptsurgeon.snapshots.scope import SnapshotScope
from ckptsurgeon.snapshots.tracked_object_state import RestoreAction
from ckptsurgeon.snapshots.training_state import SkippedState, TrainingState, plan_rng_restore
from ckptsurgeon.tensors.lazy import LazyTensor

_MAX_SMALL_SELECTION_FRACTION = 0.5  # a restore of at most this fraction of the tensors skips the others


def capture_snapshot(
    view: ModelView, training: TrainingState, scope: SnapshotScope, only: Selector | None, exclude: Selector | None
) -> Snapshot:
    """Return a snapshot of `view` and `training` that refers to the live tensors. The backend copies the tensors."""
    has_selection = only is not None or exclude is not None
    is_partial = has_selection or scope.is_limited
    state_dict = view.state
    buffers = {**view.non_persistent, **view.unsaved}
    if scope.is_limited:
        scope.once_trainable.update(name for name, tensor in view.tensors.items() if tensor.requires_grad)
    if is_partial:
        selection = scope.select_names(view, {**state_dict, **buffers}, only, exclude)
        state_dict = _filter_by_selection(state_dict, selection)
        buffers = _filter_by_selection(buffers, selection)
    validate_tensors_materialized(buffers)
    weights = view.to_index(state_dict if is_partial else None)
    tensors = {**state_dict, **buffers}
    _validate_not_on_meta_device(tensors)
    training.prepare_for_snapshot(view)
    optimizer_tensors, recorded_state = training.record_state(
        view, tensors, records_all=not has_selection, scoped=scope.is_limited
    )
    return Snapshot(
        weights,
        is_complete=not is_partial,
        non_persistent={name: as_lazy_tensor(tensor) for name, tensor in buffers.items()},
        optimizer_state={key: as_lazy_tensor(tensor) for key, tensor in optimizer_tensors.items()},
        get_training_state=partial(copy.deepcopy, recorded_state),
        is_scoped=scope.is_limited and not has_selection,
    )


def _filter_by_selection(values: Mapping[str, Any], selection: Selection) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in selection.selected}


def _validate_not_on_meta_device(tensors: Mapping[str, Any]) -> None:
    meta_names = [name for name, tensor in tensors.items() if getattr(tensor, "is_meta", False)]
    if meta_names:
        raise SurgeryError(
            f"{format_name_list(meta_names)} is on the meta device, and has no values to record.",
            "Load or reinitialise the tensors before taking a snapshot.",
        )


@dataclass
class RestorePlan:
    """A validated restore, which `apply_changes` executes."""

    report: Report
    update: ModelUpdate
    restore_actions: list[Callable[[], None]]  # restore the training state after the weights are written
    optimizer_restorers: Sequence[OptimizerRestorer]

    def apply_changes(self) -> None:
        restored_ids: set[tuple[int, int]] = set()
        for restorer in self.optimizer_restorers:
            state_id = id(restorer.optimizer.state)
            restored_ids.update((state_id, id(parameter)) for parameter in restorer.restored_parameters)
        self.update.commit(*self.restore_actions, restored_state_keys=restored_ids)


def plan_restore(
    view: ModelView,
    training: TrainingState,
    scope: SnapshotScope,
    snapshot: Snapshot,
    undo: ExitStack,
    *,
    only: Selector | None,
    exclude: Selector | None,
    partial_update: PartialUpdate,
    rng: bool,
    skipped: SkippedState,
) -> RestorePlan:
    """Validate a restore, and return the plan that executes it.

    Args:
        view: The model to restore.
        training: The manager's optimizers and `also` objects.
        scope: The manager's scope.
        snapshot: The snapshot to restore.
        undo: Receives callbacks that revert custom loaders and `also` objects. Those are loaded by their own code,
            which may reject the state, so they are already modified when this function returns.
        only: The call's selector, within `scope`.
        exclude: The call's exclusions.
        partial_update: The call's `strength` and `rows`.
        rng: Whether to restore the global random generators.
        skipped: The training state that must not be restored.
    """
    selection, tensors = _select_model_tensors(view, scope, snapshot, only, exclude)
    pruned_snapshot, tensors = _prune_to_selection(view, snapshot, tensors, selection)
    destination = ModelDestination(view, tensors)
    recorded_state = _read_recorded_state(view, training, snapshot, rng=rng)
    update = _create_model_update(view, destination, training, recorded_state, partial_update, skipped)
    result = match_recorded_values(
        pruned_snapshot,
        destination,
        selection,
        strict=_requires_all_selected_tensors(snapshot, scope, only),
        custom_load=partial(update.add_transfer, undo, exact=True),
    )
    report = result.report
    restores_complete_snapshot = (snapshot.is_complete or snapshot.is_scoped) and only is None and exclude is None
    if restores_complete_snapshot and report.unused:
        report.notes.append(f"the model no longer has {format_name_list(report.unused)}")

    recorded_names = _get_recorded_names(result) if training.optimizers else {}
    names_by_id = _index_names_by_id(destination, recorded_names)
    restorers = []
    if partial_update.strength == 1:
        restorers = training.create_optimizer_restorers(snapshot, recorded_state, names_by_id, skipped)
    actions = [plan_rng_restore(snapshot, recorded_state)] if rng else []
    if restores_complete_snapshot and partial_update.is_full:
        actions += training.plan_complete_optimizer_restore(
            view, restorers, names_by_id, skipped, scoped=snapshot.is_scoped or scope.is_limited
        )
        actions += training.plan_tracked_object_restore(snapshot, recorded_state, skipped, undo)
    elif partial_update.strength == 1 and not partial_update.has_no_rows:
        actions += _plan_partial_optimizer_restores(restorers, partial_update)
        written_names = set(report.written)
        actions += training.also.plan_partial_restore(
            recorded_state, written_names, partial_update, skipped.object_ids, undo
        )

    master_weights = _get_recorded_master_weights(snapshot, recorded_names)
    find_state_tensor = partial(_find_recorded_state_tensor, restorers)
    update.plan_writes(result.values, report, recorded_masters=master_weights, get_recorded_state=find_state_tensor)
    return RestorePlan(report, update, actions, restorers)


def _select_model_tensors(
    view: ModelView, scope: SnapshotScope, snapshot: Snapshot, only: Selector | None, exclude: Selector | None
) -> tuple[Selection, Mapping[str, Any]]:
    """Return the selection to restore, and all tensors of the model that a snapshot can contain."""
    if snapshot.is_scoped:  # after a restart, only the snapshot shows which parameters were trainable earlier
        scope.once_trainable.update(snapshot.weights.tensors)
    buffers = {**view.non_persistent, **view.unsaved}
    tensors = {**view.state, **buffers} if buffers else view.state
    selection = scope.select_names(view, tensors, only, exclude)
    return scope.exclude_unrecorded_buffers(view, snapshot, selection, only), tensors


def _prune_to_selection(
    view: ModelView, snapshot: Snapshot, tensors: Mapping[str, Any], selection: Selection
) -> tuple[Snapshot, Mapping[str, Any]]:
    """Return `snapshot` and the model's `tensors`, reduced to the selected names and their ties if that is safe.

    This speeds up a restore of a few tensors. Both are returned unchanged if unselected tensors could affect the
    result: when names must be matched, shapes adapted or a file's layout converted, and for quantized weights.
    """
    source = snapshot.restorable_index
    is_small_selection = len(selection.selected) <= _MAX_SMALL_SELECTION_FRACTION * len(tensors)
    if not is_small_selection or not _is_direct_copy(view, snapshot, tensors):
        return snapshot, tensors
    ties = Ties() if view.are_tensors_disjoint([tensors[name] for name in selection.selected]) else find_ties(tensors)
    selected_tensors = {}
    for selected_name in selection.selected:
        for name in ties.get_group(selected_name):
            if name not in source.tensors or tensors[name].shape != source.tensors[name].data.shape:
                return snapshot, tensors
            selected_tensors[name] = tensors[name]
    weights = Index({name: source.tensors[name] for name in selected_tensors}, source.label)
    return replace(snapshot, weights=weights, non_persistent={}), selected_tensors


def _is_direct_copy(view: ModelView, snapshot: Snapshot, tensors: Mapping[str, Any]) -> bool:
    """Whether `snapshot` is of a live model, and restoring it only copies plain tensors to the same names."""
    source = snapshot.restorable_index
    if view.custom_loaders or not view.has_only_ordinary_tensors:
        return False
    if view.may_be_quantized or source.roles.quantized:
        return False
    return snapshot.get_training_state is not None and source.tensors.keys() <= tensors.keys()


def _read_recorded_state(view: ModelView, training: TrainingState, snapshot: Snapshot, *, rng: bool) -> dict[str, Any]:
    """Return the training state of `snapshot`, or an empty dict if the restore does not need it."""
    needs_state = training.optimizers or training.also.objects or rng or view.adapter_layers
    return snapshot.get_training_state() if snapshot.get_training_state and needs_state else {}


def _create_model_update(
    view: ModelView,
    destination: ModelDestination,
    training: TrainingState,
    recorded_state: Mapping[str, Any],
    partial_update: PartialUpdate,
    skipped: SkippedState,
) -> ModelUpdate:
    # A snapshot that does not record which adapters were merged is assumed to match the model.
    merged_adapters = recorded_state.get(record_keys.MERGED_ADAPTERS, get_merge_states(view))
    return ModelUpdate(
        destination,
        partial_update,
        training.optimizers,
        masters=training.find_master_weights(view),
        merge_flags=merged_adapters,
        retained_optimizers=[optimizer for optimizer in training.optimizers if id(optimizer) in skipped.object_ids],
    )


def _requires_all_selected_tensors(snapshot: Snapshot, scope: SnapshotScope, only: Selector | None) -> bool:
    """Whether a selected tensor that `snapshot` did not record is an error.

    A tensor that entered the scope after the snapshot may have been trained, so it must not be skipped silently.
    """
    return only is not None or (snapshot.is_scoped and scope.is_limited)


def _get_recorded_names(result: TransferPlan) -> dict[str, str]:
    """Map the name of each restored tensor to its name in the snapshot."""
    return {name: result.matching.sources.get(name, name) for name in result.report.written}


def _index_names_by_id(destination: ModelDestination, recorded_names: Mapping[str, str]) -> dict[int, str]:
    """Map the `id` of each restored tensor to its name in the snapshot. A tied tensor gets its first name."""
    names_by_id: dict[int, str] = {}
    for name, recorded_name in recorded_names.items():
        names_by_id.setdefault(id(destination.state[name]), recorded_name)
    return names_by_id


def _plan_partial_optimizer_restores(
    restorers: Sequence[OptimizerRestorer], partial_update: PartialUpdate
) -> list[RestoreAction]:
    """Return the actions that restore the optimizer state of the selected parameters.

    If `partial_update` selects rows, only validate `restorers`: `ModelUpdate` restores those rows of the state.
    """
    if partial_update.is_full:
        return [restorer.plan_partial_restore() for restorer in restorers]
    for restorer in restorers:
        restorer.validate_train_modes()
    return []


def _get_recorded_master_weights(snapshot: Snapshot, recorded_names: Mapping[str, str]) -> dict[str, LazyTensor]:
    master_weights = {}
    for name, recorded_name in recorded_names.items():
        data = snapshot.optimizer_state.get(record_keys.MASTER_WEIGHT_PREFIX + recorded_name)
        if data is not None:
            master_weights[name] = data
    return master_weights


def _find_recorded_state_tensor(
    restorers: Sequence[OptimizerRestorer], optimizer: Optimizer, parameter: torch.Tensor, key: str
) -> LazyTensor | None:
    for restorer in restorers:
        if restorer.optimizer is optimizer:
            return restorer.get_recorded_tensor(parameter, key)
    return None
