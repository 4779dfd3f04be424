"""One call's update of a model, and of what depends on it: master weights, optimizer state and peft's merge flags."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch.optim import Optimizer

from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.device_transfer import copy_tensor_blocking, to_device
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, as_lazy_tensor, is_dense_tensor
from ckptsurgeon.devices.write_planner import Write
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError, escape_control_characters, issue_warning
from ckptsurgeon.model.integrations.merged_adapters import MergeStates, plan_merge_state_updates
from ckptsurgeon.model.optimizers import state_updates
from ckptsurgeon.model.optimizers.master_weights import MasterWeights, find_master_weights
from ckptsurgeon.model.optimizers.wrappers import iter_parameters_with_groups, validate_state_accessible
from ckptsurgeon.model.structure.computed_weights import iter_computed_weights, reestimate_spectral_vectors
from ckptsurgeon.model.structure.view import validate_tensors_materialized
from ckptsurgeon.model.writes.commit import ValidatedWrites, report_partial_writes
from ckptsurgeon.model.writes.custom_loading import load_custom_modules, simulate_custom_loading
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.lazy import LazyTensor

type _UpdatesById = dict[int, tuple[str, LazyTensor]]  # by the `id` of a tensor: its name and its complete new value


class ModelUpdate:
    """An update of `destination`. Call `add_transfer` or `add_values`, then `plan_writes`, and then `commit`.

    All validation is complete when `plan_writes` returns.

    Args:
        partial_update: The call's `strength`, `rows` and `dim`.
        masters: The master weights of `optimizers`, if the caller has already found them.
        merge_flags: The merged-adapter flags of the snapshot that is the source of the values.
        retained_optimizers: The `optimizers` whose state is retained. Only their master weights are updated.
    """

    def __init__(
        self,
        destination: ModelDestination,
        partial_update: PartialUpdate,
        optimizers: Sequence[Optimizer],
        *,
        masters: MasterWeights | None = None,
        merge_flags: MergeStates | None = None,
        retained_optimizers: Sequence[Optimizer] = (),
    ) -> None:
        self.destination = destination
        self._partial_update = partial_update
        self._optimizers = optimizers
        self._retained_optimizers = retained_optimizers
        validate_state_accessible(optimizers)
        self._masters = masters or find_master_weights(destination.view, optimizers)
        self._merge_flags = merge_flags
        self._new_values: dict[str, LazyTensor] = {}  # before `strength` and `rows` are applied
        self._post_commit_actions: list[Callable[[], None]] = []

    def add_transfer(self, rollback: ExitStack, transfer: TransferPlan, *, exact: bool = False) -> None:
        """Add the values of `transfer`. Custom loaders run immediately, and `rollback` reverts them.

        `exact` means that the values are the tensors' final ones, as in a snapshot, and not the input of a load hook.
        """
        is_full_update = self._partial_update.is_full
        if not (exact or is_full_update):
            transfer.values = simulate_custom_loading(self.destination, transfer)
        if not is_full_update:
            self._skip_opaque_tensors(transfer)
        transfer.values = self.add_values(transfer.values, transfer.report)
        loaded_names = load_custom_modules(self.destination, rollback, transfer, exact=exact or not is_full_update)
        if is_full_update:
            self._new_values |= {name: as_lazy_tensor(self.destination.state[name]) for name in loaded_names}

    def _skip_opaque_tensors(self, transfer: TransferPlan) -> None:
        names = [
            name for name in (*transfer.report.written, *transfer.missing_names) if name in self.destination.opaque
        ]
        transfer.report.skipped.update(dict.fromkeys(names, "not a plain tensor, so strength and rows do not apply"))
        transfer.missing_names = [name for name in transfer.missing_names if name not in names]

    def add_values(self, values: Mapping[str, LazyTensor], report: Report) -> dict[str, LazyTensor]:
        """Add `values`, and return them with `strength` and `rows` applied.

        Tensors to which `rows` does not apply are moved to `report.skipped`.
        """
        destination = self.destination
        is_full_update = self._partial_update.is_full
        self._new_values = dict(values) if is_full_update else self._select_partial_values(values, report)
        unresolved_names = self._new_values if self._masters.unresolved_ids else ()
        self._masters.validate_masters_resolved({name: destination.state[name] for name in unresolved_names})
        self._post_commit_actions += plan_merge_state_updates(
            destination.view, self._new_values, self._merge_flags, is_full_update=is_full_update
        )
        if is_full_update:
            return dict(values)
        return {
            name: self._partial_update.apply_update(destination.tensors[name], data, name)
            for name, data in self._new_values.items()
        }

    def _select_partial_values(self, values: Mapping[str, LazyTensor], report: Report) -> dict[str, LazyTensor]:
        """Validate a partial update, and return the subset of `values` to which it applies."""
        destination = self.destination
        partial_update = self._partial_update
        ties = destination.get_ties()
        destination.quantized.validate_unquantized_names(values, destination.names.label)
        validate_tensors_materialized({name: destination.state[name] for name in values})
        estimate_names = self._schedule_buffer_reestimation(values)
        selected = {}
        for name, data in values.items():
            if name in estimate_names or (partial_update.rows is not None and name in destination.non_persistent):
                continue
            shape = destination.tensors[name].shape
            if not partial_update.applies_to_shape(shape):
                report.skipped.update(dict.fromkeys(ties.get_group(name), f"it has no dimension {partial_update.dim}"))
            elif data.shape != shape:
                raise SurgeryError(
                    f"{escape_control_characters(name)} has shape {data.shape} in the source and {shape} in the model, "
                    "but strength and rows require equal shapes."
                )
            else:
                selected[name] = data
        partial_update.validate_shapes({name: data.shape for name, data in selected.items()})
        report.written = [
            name for name in report.written if ties.get_first_name(name) in selected or name in estimate_names
        ]
        return selected

    def _schedule_buffer_reestimation(self, names: Collection[str]) -> set[str]:
        """Schedule recomputing the buffers that are estimated from the weights in `names`, and return their names."""
        view = self.destination.view
        estimate_names: set[str] = set()
        for weight in iter_computed_weights(view):
            if weight.main_name not in names:
                continue
            updated_names = [
                name for name in weight.stored_names if name in names and name not in weight.estimated_names
            ]
            buffer_names = [name for name in updated_names if not self._is_parameter_or_mask(name)]
            if buffer_names:
                raise SurgeryError(
                    f"{escape_control_characters(weight.name)} is computed with {format_name_list(buffer_names)}, "
                    "so it cannot be updated with strength or rows."
                )
            estimate_names.update(weight.estimated_names)
            if weight.estimated_names and self._partial_update.strength and not self._partial_update.has_no_rows:
                self._post_commit_actions.append(partial(reestimate_spectral_vectors, weight, view))
        return estimate_names

    def _is_parameter_or_mask(self, name: str) -> bool:
        return self.destination.is_parameter(name) or name.endswith("_mask")

    def plan_writes(
        self,
        values: Mapping[str, LazyTensor],
        report: Report,
        *,
        additional_writes: Mapping[str, Write] | None = None,
        overlaps_may_differ: bool = False,
        recorded_masters: Mapping[str, LazyTensor] | None = None,
        get_recorded_state: state_updates.SnapshotStateGetter | None = None,
    ) -> None:
        """Plan and validate all writes: `values`, master weights, optimizer state and gradients.

        Args:
            values: The result of `add_values`, or the values of the transfer after `add_transfer`.
            additional_writes: Writes into other tensors, by label.
            overlaps_may_differ: True for newly initialized values, which need not agree where tensors overlap.
            recorded_masters: A snapshot's master weights, by parameter name.
            get_recorded_state: Looks up a snapshot's optimizer state.
        """
        master_weights = self._masters.index_by_parameter_id()
        if self._partial_update.has_no_rows:
            report.skipped.update(dict.fromkeys(report.written, "rows is empty"))
            report.written = []
            values = {}
            self._new_values = {}
        updates: _UpdatesById = {}
        if self._optimizers:
            state = self.destination.state
            updates = {id(state[name]): (name, data) for name, data in self._new_values.items()}
        extra_writes = dict(additional_writes or {})
        extra_writes |= self._plan_master_writes(updates, master_weights, recorded_masters or {})
        extra_writes |= state_updates.plan_state_writes(
            self._optimizers, updates, self._partial_update, get_recorded_state, self._retained_optimizers
        )
        extra_writes |= self._plan_gradient_writes(updates)
        self._updated_ids = updates.keys()
        self._writes = ValidatedWrites(self.destination, values, extra_writes, overlaps_may_differ=overlaps_may_differ)
        if self._partial_update.strength < 1:
            self._warn_about_rounding(master_weights, report)

    def _plan_master_writes(
        self,
        updates: _UpdatesById,
        master_weights: Mapping[int, torch.Tensor],
        recorded_masters: Mapping[str, LazyTensor],
    ) -> dict[str, Write]:
        """Return the writes into the master weights of the updated parameters, and add those weights to `updates`."""
        writes: dict[str, Write] = {}
        parameter_updates = [(key, update) for key, update in updates.items() if key in master_weights]
        for parameter_id, (name, parameter_data) in parameter_updates:
            master = master_weights[parameter_id]
            data = recorded_masters.get(name, parameter_data)
            updates[id(master)] = name, data
            writes[f"the master weight of {name}"] = (
                master,
                self._partial_update.apply_update(as_lazy_tensor(master), data, name),
            )
        return writes

    def _warn_about_rounding(self, ids_with_masters: Container[int], report: Report) -> None:
        destination = self.destination
        pairs = {
            name: (destination.tensors[name], data)
            for name, data in self._new_values.items()
            if id(destination.state[name]) not in ids_with_masters
        }
        message = self._partial_update.describe_rounding_loss(pairs)
        if message:
            report.notes.append(message)
            issue_warning(message)

    def _plan_gradient_writes(self, updates: _UpdatesById) -> dict[str, Write]:
        """Return writes that zero the gradients of the slices that `updates` replaces: they are for the old values."""
        if self._partial_update.rows is None or self._partial_update.strength < 1:
            return {}
        parameters: list[torch.Tensor] = []
        for optimizer in self._optimizers:
            parameters += [parameter for parameter, _ in iter_parameters_with_groups(optimizer)]
        parameters += [parameter for parameter, _ in self._masters.pairs]
        writes: dict[str, Write] = {}
        for index, parameter in enumerate(parameters):
            gradient = parameter.grad if id(parameter) in updates else None
            if gradient is None:
                continue
            if gradient.is_sparse:
                self._post_commit_actions.append(partial(self._zero_sparse_gradient, parameter, gradient))
            elif is_dense_tensor(gradient):
                label = f"gradient {index}, of {updates[id(parameter)][0]}"
                zeros = build_constant_tensor(0, DTYPES_BY_TORCH_DTYPE[gradient.dtype], tuple(gradient.shape), label)
                writes[label] = gradient, self._partial_update.replace_rows(as_lazy_tensor(gradient), zeros, label)
        return writes

    def _zero_sparse_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        dim = self._partial_update.dim % gradient.ndim
        mask = torch.ones(gradient.shape[dim], dtype=gradient.dtype, device="cpu")
        mask[self._partial_update.rows] = 0
        mask = to_device(mask, gradient.device)
        parameter.grad = gradient * mask.view(-1, *[1] * (gradient.ndim - 1 - dim)).expand(gradient.shape)

    def commit(self, *actions: Callable[[], None], restored_state_keys: Container[tuple[int, int]] = ()) -> None:
        """Execute the planned writes, reset the optimizer state, and then call `actions`.

        `restored_state_keys` identifies the optimizer state that `actions` overwrite; see `reset_optimizer_states`.
        """
        optimizers = [optimizer for optimizer in self._optimizers if optimizer not in self._retained_optimizers]
        self._writes.commit()
        with report_partial_writes(), torch.inference_mode(False):
            state_updates.reset_optimizer_states(
                optimizers, self._updated_ids, self._partial_update, restored_state_keys
            )
            if self._partial_update.is_full:
                state_updates.drop_gradients(self._optimizers, self._updated_ids)
            self._sync_parameters_with_masters()
            for action in (*self._post_commit_actions, *actions):
                action()

    def _sync_parameters_with_masters(self) -> None:
        for parameter, master in self._masters.pairs:
            if id(master) not in self._updated_ids:
                continue
            if self._partial_update.is_full:
                parameter.grad = None
            elif self._partial_update.strength < 1:  # the blend of the master weight is more precise
                copy_tensor_blocking(parameter.detach(), master.detach())
