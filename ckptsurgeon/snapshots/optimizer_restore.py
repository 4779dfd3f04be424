"""Restoring a live optimizer to its record in a snapshot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.optimizers.group_state import TRAIN_MODE, get_group_state_keys, get_train_mode
from ckptsurgeon.model.optimizers.special_cases import fill_missing_momentum_buffers, has_joint_state
from ckptsurgeon.model.optimizers.static_state import reset_static_state
from ckptsurgeon.model.optimizers.wrappers import get_inner_optimizers, iter_parameters_with_groups
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.snapshots import record_keys
from ckptsurgeon.snapshots.in_place import GroupWriter, InPlaceCopier
from ckptsurgeon.snapshots.optimizer_records import (
    OptimizerRecord,
    get_layer_prefix,
    get_layers_innermost_first,
    get_sharding_world_size,
)
from ckptsurgeon.snapshots.optimizer_state_reader import OptimizerStateReader, is_compatible_buffer
from ckptsurgeon.tensors.lazy import LazyTensor

_OMIT_OPTIMIZER_HINT = "Omit the optimizer from the SnapshotManager to restore only the weights."


def create_layer_restorers(
    optimizer: Optimizer,
    optimizer_index: int,
    records: Sequence[OptimizerRecord],
    state_tensors: Mapping[str, LazyTensor],
    names_by_id: Mapping[int, str],
) -> list[OptimizerRestorer]:
    """Return an `OptimizerRestorer` per layer of `optimizer`, for the record that shares the most parameter names.

    Args:
        optimizer: The live optimizer.
        optimizer_index: Its index among the manager's optimizers, which breaks ties between records.
        records: The records of all optimizers in the snapshot.
        state_tensors: The snapshot's optimizer tensors, by stored key.
        names_by_id: The name in the snapshot of each restored parameter, by its `id`.
    """
    record_index = _find_matching_record_index(optimizer, optimizer_index, records, names_by_id)
    record = records[record_index]
    layers = get_layers_innermost_first(optimizer)
    if record_keys.WRAPPER_RECORDS not in record:  # an older record, which describes only the layer that it names
        for layer in layers:
            if type(layer).__name__ == record[record_keys.OPTIMIZER_CLASS]:
                return [OptimizerRestorer(layer, get_layer_prefix(record_index, 0), record, state_tensors, names_by_id)]
    _validate_record_matches(optimizer, record)
    layer_records = [record, *record[record_keys.WRAPPER_RECORDS]]
    return [
        OptimizerRestorer(layer, get_layer_prefix(record_index, layer_index), layer_record, state_tensors, names_by_id)
        for layer_index, (layer, layer_record) in enumerate(zip(layers, layer_records, strict=False))
    ]


def _find_matching_record_index(
    optimizer: Optimizer, optimizer_index: int, records: Sequence[OptimizerRecord], names_by_id: Mapping[int, str]
) -> int:
    names = {
        names_by_id[id(parameter)]
        for parameter, _ in iter_parameters_with_groups(optimizer)
        if id(parameter) in names_by_id
    }

    def score_record(record_index: int) -> tuple[int, bool]:
        common_names = names.intersection(records[record_index][record_keys.PARAMETER_NAMES])
        return len(common_names), record_index == optimizer_index

    return max(range(len(records)), key=score_record)


def _validate_record_matches(optimizer: Optimizer, record: OptimizerRecord) -> None:
    class_name = type(optimizer).__name__
    recorded_class_name = record[record_keys.OPTIMIZER_CLASS]
    if recorded_class_name != class_name:
        raise SurgeryError(
            f"The snapshot contains the state of {recorded_class_name}, not of {class_name}.", _OMIT_OPTIMIZER_HINT
        )
    world_size = get_sharding_world_size(optimizer)
    recorded_world_size = record[record_keys.WORLD_SIZE]
    if recorded_world_size not in (None, world_size):
        raise SurgeryError(
            f"The snapshot contains the state of {class_name} for {recorded_world_size} ranks, not for {world_size}.",
            _OMIT_OPTIMIZER_HINT,
        )


class _RestoredGroup(NamedTuple):
    """A parameter group that contains a restored parameter."""

    group: dict[str, Any]
    recorded_group: Mapping[str, Any]
    is_complete: bool  # whether all its parameters that have state are restored


class OptimizerRestorer:
    """Restores one layer of an optimizer.

    `plan_complete_restore` and `plan_partial_restore` validate immediately, and return a function that performs the
    restore. A parameter's `index` is its index in the live optimizer, and `recorded_index` its index in the record.

    Recorded state is copied into the optimizer's current tensors, since a CUDA graph may have captured them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        key_prefix: str,
        record: OptimizerRecord,
        state_tensors: Mapping[str, LazyTensor],
        names_by_id: Mapping[int, str],
    ) -> None:
        self.optimizer = optimizer
        self.restored_parameters: list[torch.Tensor] = []  # the parameters whose state the planned restore overwrites
        self._record = record
        self._state_dict = record[record_keys.STATE_DICT]
        self._has_state_tensors = bool(state_tensors)
        self._names_by_id = names_by_id
        self._reader = OptimizerStateReader(optimizer, key_prefix, record, state_tensors)
        self._parameters = [parameter for parameter, _ in self._reader.parameters]
        self._recorded_names: Sequence[str | None] = record[record_keys.PARAMETER_NAMES]
        self._recorded_indices_by_name = {
            name: recorded_index for recorded_index, name in enumerate(self._recorded_names) if name is not None
        }

    # Complete restores

    def plan_complete_restore(self, out_of_scope_ids: Collection[int]) -> Callable[[], None]:
        """Plan to restore the state and the parameter groups. The state of `out_of_scope_ids` is unchanged."""
        self._validate_same_groups()
        retained_indices = set()
        recorded_indices = {}
        for index, parameter in enumerate(self._parameters):
            recorded_index = self._recorded_indices_by_name.get(self._names_by_id.get(id(parameter), ""), index)
            if id(parameter) in out_of_scope_ids and not has_joint_state(self.optimizer):
                retained_indices.add(index)
            elif recorded_index in self._state_dict["state"]:
                recorded_indices[index] = recorded_index
        self._prepare_state_restore(recorded_indices)
        is_wrapper = record_keys.WRAPPER_COUNTERS in self._state_dict and get_inner_optimizers(self.optimizer)
        restore = self._restore_wrapper if is_wrapper else self._restore_optimizer
        return partial(restore, recorded_indices, sorted(retained_indices))

    def _restore_wrapper(self, recorded_indices: Mapping[int, int], retained_indices: Sequence[int]) -> None:
        wrapper = self.optimizer
        states = self._reader.read_states(recorded_indices)
        if wrapper.state is not get_inner_optimizers(wrapper)[0].state:
            for index in set(range(len(self._parameters))).difference(retained_indices):
                wrapper.state.pop(self._parameters[index], None)
        wrapper.state.update({self._parameters[index]: state for index, state in states.items()})
        writer = GroupWriter(wrapper.param_groups)
        for group, recorded_group in zip(wrapper.param_groups, self._state_dict["param_groups"], strict=True):
            writer.set_entries(group, recorded_group)
        vars(wrapper).update(self._state_dict[record_keys.WRAPPER_COUNTERS])

    def _restore_optimizer(self, recorded_indices: Mapping[int, int], retained_indices: Sequence[int]) -> None:
        optimizer = self.optimizer
        previous_states = dict(optimizer.state)
        retained_parameters = [self._parameters[index] for index in retained_indices]
        retained_parameters += self._reset_static_states({*recorded_indices, *retained_indices})
        states = self._reader.read_states(recorded_indices)
        optimizer.state.clear()
        self._load_states(states)
        for parameter in retained_parameters:
            if parameter in previous_states:
                optimizer.state[parameter] = previous_states[parameter]
        for index, state in states.items():
            parameter = self._parameters[index]
            _reinstate_original_tensors(previous_states.get(parameter, {}), state, optimizer.state[parameter])
        fill_missing_momentum_buffers(optimizer)

    def _reset_static_states(self, excluded_indices: Collection[int]) -> list[torch.Tensor]:
        """Reset the state of the parameters outside `excluded_indices` in place, and return the reset parameters.

        This applies only to state that a CUDA graph may have captured since the snapshot.
        """
        reset_parameters = []
        for index, (parameter, group) in enumerate(self._reader.parameters):
            if index not in excluded_indices and reset_static_state(self.optimizer, parameter, group):
                reset_parameters.append(parameter)
        return reset_parameters

    def _load_states(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        """Load the recorded groups and `states`, by parameter index, through the optimizer's own `load_state_dict`."""
        optimizer = self.optimizer
        has_torch_loader = type(optimizer).load_state_dict is Optimizer.load_state_dict
        loadable_states = {key: value for key, value in self._state_dict["state"].items() if not isinstance(key, int)}
        uncast_tensors = {}
        for index, state in states.items():
            # torch's loader would cast these to the parameter's dtype, rounding fp32 state of bf16 weights, and warn.
            uncast_tensors[index] = _find_tensors_of_other_dtypes(state, self._parameters[index].dtype)
            withheld_keys = uncast_tensors[index] if has_torch_loader else ()
            loadable_states[index] = {key: value for key, value in state.items() if key not in withheld_keys}
        _load_state_dict_in_place(optimizer, {**self._state_dict, "state": loadable_states})
        for index, tensors in uncast_tensors.items():
            for key, tensor in tensors.items():
                loaded_state = optimizer.state[self._parameters[index]]
                if has_torch_loader or key in loaded_state:
                    loaded_state[key] = tensor

    def _validate_same_groups(self) -> None:
        hint = 'Restore with only="*", which restores the weights and their optimizer state, but not the groups.'
        group_sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        recorded_sizes = [len(group["params"]) for group in self._state_dict["param_groups"]]
        if group_sizes != recorded_sizes:
            raise SurgeryError(
                f"The {type(self.optimizer).__name__} optimizer's groups now have {group_sizes} parameters, "
                f"but {recorded_sizes} in the snapshot.",
                hint,
            )
        regrouped_names = self._find_regrouped_names(group_sizes)
        if regrouped_names:
            raise SurgeryError(
                f"The groups of {type(self.optimizer).__name__} differ from the snapshot: "
                f"{format_name_list(regrouped_names)} is now in a parameter group that did not contain it.",
                hint,
            )

    def _find_regrouped_names(self, group_sizes: Sequence[int]) -> list[str]:
        """Return the restored parameters that have moved to another group, or have replaced a recorded parameter."""
        group_indices = []  # by parameter index
        for group_index, size in enumerate(group_sizes):
            group_indices += [group_index] * size
        regrouped_names = []
        for index, parameter in enumerate(self._parameters):
            name = self._names_by_id.get(id(parameter))
            if not name:
                continue
            recorded_index = self._recorded_indices_by_name.get(name)
            if recorded_index is None:
                is_regrouped = bool(self._recorded_names[index])
            else:
                is_regrouped = group_indices[recorded_index] != group_indices[index]
            if is_regrouped:
                regrouped_names.append(name)
        return regrouped_names

    def find_external_parameters(self) -> list[torch.Tensor]:
        """Return the parameters for which the snapshot has optimizer state, but no values."""
        return [
            parameter
            for parameter, name in zip(self._parameters, self._recorded_names, strict=True)
            if name is None and id(parameter) not in self._names_by_id
        ]

    # Partial restores

    def plan_partial_restore(self) -> Callable[[], None]:
        """Plan to restore the state of the selected parameters only. The groups' hyperparameters are unchanged."""
        recorded_indices = {}
        for index, parameter in enumerate(self._parameters):
            recorded_index = self._find_recorded_index(parameter)
            if recorded_index is not None:
                recorded_indices[index] = recorded_index
        self._prepare_state_restore(recorded_indices)
        restored_groups = self._find_restored_groups()
        for group, recorded_group, is_complete in restored_groups:
            self._validate_train_mode(group, recorded_group, restores_group=is_complete)

        def restore_state() -> None:
            states = self._reader.read_states(recorded_indices)
            self.optimizer.state.update({self._parameters[index]: state for index, state in states.items()})
            for group, recorded_group, is_complete in restored_groups:
                if is_complete:
                    self._restore_group_state(group, recorded_group)
            fill_missing_momentum_buffers(self.optimizer)

        return restore_state

    def validate_train_modes(self) -> None:
        """Raise if a restored group's train mode differs from the record. A `rows` restore cannot change the mode."""
        for group, recorded_group, _ in self._find_restored_groups():
            self._validate_train_mode(group, recorded_group, restores_group=False)

    def get_recorded_tensor(self, parameter: torch.Tensor, key: str) -> LazyTensor | None:
        """Return the recorded state tensor `key` of `parameter`, or the first inner tensor of a tensor subclass."""
        recorded_index = self._find_recorded_index(parameter)
        return None if recorded_index is None else self._reader.get_state_tensor(recorded_index, key)

    def _find_recorded_index(self, parameter: torch.Tensor) -> int | None:
        """Return the `recorded_index` of `parameter`, or None unless it is restored and has its own recorded state."""
        recorded_index = self._recorded_indices_by_name.get(self._names_by_id.get(id(parameter), ""))
        if recorded_index not in self._record[record_keys.STATE_TENSOR_KEYS] or has_joint_state(self.optimizer):
            return None
        return recorded_index

    def _find_restored_groups(self) -> list[_RestoredGroup]:
        recorded_groups = []  # by recorded parameter index
        for recorded_group in self._state_dict["param_groups"]:
            recorded_groups += [recorded_group] * len(recorded_group["params"])
        restored_groups = []
        for group in self.optimizer.param_groups:
            names = (self._names_by_id.get(id(parameter)) for parameter in group["params"])
            first_name = next((name for name in names if name in self._recorded_indices_by_name), None)
            if first_name is None:
                continue
            unrestored = (parameter for parameter in group["params"] if id(parameter) not in self._names_by_id)
            is_complete = not any(map(self.optimizer.state.get, unrestored))
            recorded_group = recorded_groups[self._recorded_indices_by_name[first_name]]
            restored_groups.append(_RestoredGroup(group, recorded_group, is_complete))
        return restored_groups

    def _restore_group_state(self, group: dict[str, Any], recorded_group: Mapping[str, Any]) -> None:
        keys = get_group_state_keys(self.optimizer)
        if not self._has_state_tensors:
            keys.discard(TRAIN_MODE)  # before the first step, both modes have the same weights
        if "step" in keys and "step" not in recorded_group:
            group.pop("step", None)
        GroupWriter([group]).set_entries(group, {key: value for key, value in recorded_group.items() if key in keys})

    def _validate_train_mode(
        self, group: Mapping[str, Any], recorded_group: Mapping[str, Any], *, restores_group: bool
    ) -> None:
        """Raise if `group` and `recorded_group` have different train modes, unless the mode is restored.

        The weights of a schedule-free optimizer are valid only in the mode in which they were recorded.
        """
        recorded_mode = get_train_mode(recorded_group, self._state_dict.get(record_keys.WRAPPER_COUNTERS, {}))
        if recorded_mode is None or not self._has_state_tensors or (restores_group and TRAIN_MODE in group):
            return
        if recorded_mode != get_train_mode(group, vars(self.optimizer)):
            mode = "train" if recorded_mode else "eval"
            raise SurgeryError(
                f"The snapshot was taken with {type(self.optimizer).__name__} in {mode} mode, and it is not in that "
                "mode now. A partial restore would mix the weights of both modes.",
                f"Call optimizer.{mode}() before the restore.",
            )

    def _prepare_state_restore(self, recorded_indices: Mapping[int, int]) -> None:
        """Set `restored_parameters` to the keys of `recorded_indices`, and raise if their state is unreadable."""
        self.restored_parameters = [self._parameters[index] for index in recorded_indices]
        self._reader.validate_states_readable(recorded_indices.values())


def _reinstate_original_tensors(
    previous_state: Mapping[str, Any], restored_state: Mapping[str, Any], loaded_state: dict[str, Any]
) -> None:
    """Replace each copy that `load_state_dict` made in `loaded_state` with the tensor from `previous_state`."""
    for key, tensor in previous_state.items():
        loaded_tensor = loaded_state.get(key)
        if loaded_tensor is tensor or restored_state.get(key) is not tensor or not isinstance(tensor, torch.Tensor):
            continue
        if is_compatible_buffer(loaded_tensor, tensor.shape, tensor.dtype, tensor.device):
            loaded_state[key] = InPlaceCopier({id(tensor)}).copy_value(tensor, loaded_tensor)


def _find_tensors_of_other_dtypes(state: Mapping[str, Any], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tensors = ((key, value) for key, value in state.items() if key != "step" and isinstance(value, torch.Tensor))
    return {key: tensor for key, tensor in tensors if tensor.dtype != dtype}


def _load_state_dict_in_place(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load `state_dict` into `optimizer`, and preserve the identity of its `state` and `param_groups`.

    `load_state_dict` creates new objects for both, but a wrapper or a CUDA graph may refer to the original objects.
    """
    original_state = optimizer.state
    original_groups = optimizer.param_groups
    optimizer.load_state_dict(state_dict)
    if get_inner_optimizers(optimizer):
        return
    original_state.update(optimizer.state)
    writer = GroupWriter(original_groups)
    for group, loaded_group in zip(original_groups, optimizer.param_groups, strict=True):
        for key in group.keys() - loaded_group.keys():
            del group[key]
        writer.set_entries(group, loaded_group)
    optimizer.state = original_state
    optimizer.param_groups = original_groups
