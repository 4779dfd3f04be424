"""The training state in a snapshot: the optimizers, the objects in `also`, and the random generators."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.devices.device_transfer import to_device_with_strides
from ckptsurgeon.errors import SurgeryError, issue_warning
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.libraries.execution_devices import find_execution_devices
from ckptsurgeon.model import random_generators
from ckptsurgeon.model.integrations.merged_adapters import get_merge_states
from ckptsurgeon.model.optimizers.master_weights import MasterWeights, find_master_weights
from ckptsurgeon.model.optimizers.wrappers import unwrap_optimizer, validate_state_accessible
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.snapshots import record_keys, schedulers
from ckptsurgeon.snapshots.optimizer_records import OptimizerRecorder
from ckptsurgeon.snapshots.optimizer_restore import OptimizerRestorer, create_layer_restorers
from ckptsurgeon.snapshots.tracked_members import get_type_name, pair_members_with_records, walk_members
from ckptsurgeon.snapshots.tracked_object_state import RestoreAction, TrackedObjectState
from ckptsurgeon.text import format_count


@dataclass(frozen=True)
class SkippedState:
    """The training state that a restore leaves unchanged."""

    object_ids: Collection[int] = ()  # the `id` of each skipped optimizer and member of `also`
    scheduled_optimizers: Sequence[Optimizer] = ()  # optimizers that are restored except for their learning rates


class TrainingState:
    """The live optimizers and `also` objects that a manager records and restores along with the model."""

    def __init__(self, optimizers: Sequence[Optimizer], also: Sequence[Any]) -> None:
        self.optimizers = optimizers
        self.also = TrackedObjectState(also)
        self._masters = MasterWeights()
        members = self.also.list_members().values()
        self._all_optimizers = [*optimizers, *map(unwrap_optimizer, filter(schedulers.is_optimizer, members))]
        schedulers.validate_optimizers_tracked(members, self._all_optimizers)
        self._scheduler_validators = [schedulers.SchedulerValidator(optimizer) for optimizer in self._all_optimizers]

    def prepare_for_snapshot(self, view: ModelView) -> None:
        """Raise if a later restore would be inconsistent, and find the copies of the weights in `also`."""
        self.validate_schedulers(SkippedState())
        self.also.scan_members(view)

    def validate_schedulers(self, skipped: SkippedState) -> None:
        members = self.also.list_members().values()
        for validator in self._scheduler_validators:
            if id(validator.optimizer) not in skipped.object_ids:
                validator.validate_schedulers(members)

    def resolve_skipped_state(self, skip: Any) -> SkippedState:
        """Return the objects in `skip`, and the schedulers that control the same learning rates as those objects."""
        requested = list(skip) if isinstance(skip, (list, tuple)) else [skip]
        if skip is None or not requested:
            return SkippedState()
        members = self.also.list_members()
        known_ids = {*map(id, self._all_optimizers), *map(id, members.values())}
        object_ids: set[int] = set()
        for item in requested:
            if id(unwrap_optimizer(item)) not in known_ids:
                raise SurgeryError(
                    f"The {type(item).__name__} in skip= is neither an optimizer of this SnapshotManager nor in its "
                    "also=[...].",
                    "Pass the objects themselves. To omit a part of the model, use exclude=.",
                )
            object_ids.add(id(unwrap_optimizer(item)))
            object_ids.update(id(member) for _, member in walk_members({0: item}))
        scheduled_optimizers = []
        for optimizer in self._all_optimizers:
            scheduler_ids = {
                id(member) for member in members.values() if schedulers.has_scheduler_of(member, optimizer)
            }
            if id(optimizer) in object_ids:
                object_ids |= scheduler_ids
            elif scheduler_ids & object_ids:
                object_ids |= scheduler_ids
                scheduled_optimizers.append(optimizer)
        return SkippedState(object_ids, scheduled_optimizers)

    def find_master_weights(self, view: ModelView) -> MasterWeights:
        """Return the master weights. Earlier results are reused, since a modified parameter cannot be matched again."""
        self._masters = find_master_weights(view, self.optimizers, self._masters, self.also.get_tensor_ids())
        return self._masters

    def _add_master_names(self, names_by_id: Mapping[int, str]) -> dict[int, str]:
        """Return `names_by_id` with each master weight added under the name of its parameter."""
        extended_names = dict(names_by_id)
        for parameter_id, master in self._masters.index_by_parameter_id().items():
            if parameter_id in names_by_id:
                extended_names[id(master)] = names_by_id[parameter_id]
        return extended_names

    def _find_out_of_scope_ids(self, view: ModelView, names_by_id: Mapping[int, str]) -> set[int]:
        """Return the `id` of each model tensor that is not in `names_by_id`, and of its master weight."""
        if not self.optimizers:
            return set()
        tensor_ids = {id(tensor) for tensor in view.tensors.values() if id(tensor) not in names_by_id}
        masters = self._masters.index_by_parameter_id()
        return tensor_ids | {id(master) for parameter_id, master in masters.items() if parameter_id in tensor_ids}

    def record_state(
        self, view: ModelView, model_tensors: Mapping[str, Any], *, records_all: bool, scoped: bool
    ) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the optimizers' live tensors by stored key, and a copy of all other training state.

        Args:
            view: The model.
            model_tensors: The model's tensors that the snapshot contains.
            records_all: Whether to record all training state, because the call had neither `only` nor `exclude`.
            scoped: Whether the manager has a scope.
        """
        validate_state_accessible(self.optimizers)
        names_by_id = _index_first_names_by_id(model_tensors) if self.optimizers else {}
        master_weights = {
            record_keys.MASTER_WEIGHT_PREFIX + names_by_id[parameter_id]: master
            for parameter_id, master in self.find_master_weights(view).index_by_parameter_id().items()
            if parameter_id in names_by_id
        }
        out_of_scope_ids = self._find_out_of_scope_ids(view, names_by_id) if scoped else set()
        recorder = OptimizerRecorder(
            self._add_master_names(names_by_id), records_all=records_all, out_of_scope_ids=out_of_scope_ids
        )
        records = [recorder.record_optimizer(optimizer, index) for index, optimizer in enumerate(self.optimizers)]
        recorded_state = {
            record_keys.OPTIMIZER_RECORDS: records,
            record_keys.MEMBER_RECORDS: self.also.record_members() if records_all else [],
            record_keys.WEIGHT_COPIES: {} if records_all else self.also.record_weight_copies(model_tensors),
            record_keys.RANDOM_GENERATORS: random_generators.capture_rng_state(_find_devices(view)),
            record_keys.MERGED_ADAPTERS: get_merge_states(view),
        }
        return recorder.state_tensors | master_weights, recorded_state

    def create_optimizer_restorers(
        self,
        snapshot: Snapshot,
        recorded_state: Mapping[str, Any],
        names_by_id: Mapping[int, str],
        skipped: SkippedState,
    ) -> list[OptimizerRestorer]:
        """Return an `OptimizerRestorer` for each layer of each optimizer that is not in `skipped`.

        `names_by_id` maps the `id` of each restored tensor to its name in `snapshot`.
        """
        records = recorded_state.get(record_keys.OPTIMIZER_RECORDS, ())
        indices = [index for index, optimizer in enumerate(self.optimizers) if id(optimizer) not in skipped.object_ids]
        if len(records) < len(indices):
            raise _build_missing_state_error(snapshot, "optimizer")
        names_by_id = self._add_master_names(names_by_id)
        restorers = []
        for index in indices:
            optimizer = self.optimizers[index]
            restorers += create_layer_restorers(optimizer, index, records, snapshot.optimizer_state, names_by_id)
        return restorers

    def plan_complete_optimizer_restore(
        self,
        view: ModelView,
        restorers: Sequence[OptimizerRestorer],
        names_by_id: Mapping[int, str],
        skipped: SkippedState,
        *,
        scoped: bool,
    ) -> list[RestoreAction]:
        """Plan to restore the optimizers. It must precede `plan_tracked_object_restore`, which may load one too."""
        out_of_scope_ids = self._find_out_of_scope_ids(view, names_by_id) if scoped else set()
        actions = [restorer.plan_complete_restore(out_of_scope_ids) for restorer in restorers]
        actions += map(schedulers.plan_learning_rate_retention, skipped.scheduled_optimizers)
        actions += [validator.discard_removed_keys for validator in self._scheduler_validators]
        external_ids = {id(parameter) for restorer in restorers for parameter in restorer.find_external_parameters()}
        unrecorded_ids = external_ids - self.also.get_tensor_ids() - out_of_scope_ids
        if unrecorded_ids:
            issue_warning(
                f"The optimizer trains {format_count(len(unrecorded_ids), 'parameter')} outside the model, "
                "which the snapshot does not contain. To restore them too, pass them or their module in also=[...]."
            )
        return actions

    def plan_tracked_object_restore(
        self, snapshot: Snapshot, recorded_state: Mapping[str, Any], skipped: SkippedState, undo: ExitStack
    ) -> list[RestoreAction]:
        records = recorded_state.get(record_keys.MEMBER_RECORDS, ())
        recorded_members = pair_members_with_records(self.also.objects, records, skipped.object_ids)
        if recorded_members is None:
            raise _build_missing_state_error(snapshot, ", ".join(map(get_type_name, self.also.objects)))
        return self.also.plan_complete_restore(recorded_members, skipped.object_ids, undo)


def plan_rng_restore(snapshot: Snapshot, recorded_state: Mapping[str, Any]) -> Callable[[], None]:
    generator_states = recorded_state.get(record_keys.RANDOM_GENERATORS)
    if generator_states is None:
        raise _build_missing_state_error(snapshot, "run's random generators")
    return partial(random_generators.restore_rng_state, generator_states)


def _build_missing_state_error(snapshot: Snapshot, description: str) -> SurgeryError:
    return SurgeryError(
        f"The {snapshot.weights.label} was not taken with this {description}, so it cannot restore that state.",
        "Use a SnapshotManager with the same optimizer and also=[...] as when it was taken, or with neither.",
        "Or pass the objects that the snapshot lacks as skip=.",
    )


@contextmanager
def preserve_modes_and_gradients(view: ModelView) -> Iterator[None]:
    """On exit, restore each module's train mode and adapters, and each parameter's gradient and `requires_grad`."""
    modes = [
        (module, module.training, peft_api.get_activation_state(module))
        for module in (*view.wrappers, *view.modules.values())
    ]
    parameters = [tensor for tensor in view.tensors.values() if isinstance(tensor, nn.Parameter)]
    gradients = [
        (tensor, tensor.requires_grad, None if tensor.grad is None else tensor.grad.clone()) for tensor in parameters
    ]
    try:
        yield
    finally:
        for module, is_training, adapter_flags in modes:
            module.training = is_training
            vars(module).update(adapter_flags)
        for tensor, requires_grad, gradient in gradients:
            tensor.requires_grad_(requires_grad)
            tensor.grad = None if gradient is None else to_device_with_strides(gradient, tensor.device, tensor.dtype)


def _index_first_names_by_id(tensors: Mapping[str, Any]) -> dict[int, str]:
    """Return the first name of each tensor, by its `id`."""
    return {id(tensor): name for name, tensor in reversed(list(tensors.items()))}


def _find_devices(view: ModelView) -> set[torch.device]:
    """Return the devices of the model's tensors, and the execution devices of its offloading hooks."""
    devices = {tensor.device for tensor in view.tensors.values() if not tensor.is_cpu}
    for module in view.dispatched:
        devices.update(find_execution_devices(module))
    return devices
