"""Recording a live optimizer in a snapshot.

An optimizer has one layer, or several if it is a wrapper. "State tensors" are all tensors in a parameter's state,
including `step`. They are stored separately from the record, so that snapshots can share them.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ckptsurgeon.devices.torch_bridge import is_dense_tensor, is_distributed_tensor
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import bitsandbytes_api, torch_private
from ckptsurgeon.libraries.class_names import isinstance_by_name
from ckptsurgeon.model.optimizers.special_cases import has_joint_state
from ckptsurgeon.model.optimizers.wrappers import (
    flatten_optimizer,
    get_inner_optimizers,
    get_stateful_optimizers,
    iter_parameters_with_groups,
)
from ckptsurgeon.snapshots import record_keys

OptimizerRecord = dict[str, Any]
"""The `state_dict` of one layer without its state tensors, and each parameter's name and dtype. See `record_keys`."""


def get_layers_innermost_first(optimizer: Optimizer) -> list[Optimizer]:
    return flatten_optimizer(optimizer)[::-1]


def get_sharding_world_size(optimizer: Optimizer) -> int | None:
    """Return the number of ranks across which `optimizer` shards its parameters, or None if it does not."""
    for layer in flatten_optimizer(optimizer):
        if isinstance_by_name(layer, "ZeroRedundancyOptimizer"):
            world_size: int = layer.world_size  # type: ignore[attr-defined]
            return world_size
    return None


def get_layer_prefix(optimizer_index: int, layer_index: int) -> str:
    """Return the prefix of a layer's stored keys, which have the form `prefix.parameter_index.state_key`."""
    return f"{optimizer_index}/{layer_index}" if layer_index else str(optimizer_index)


class OptimizerRecorder:
    """Records optimizers, and collects their live state tensors in `state_tensors`, by stored key.

    Args:
        names_by_id: The name of each parameter in the snapshot, by `id`. These parameters' state is always recorded.
        records_all: Whether to record the state of the other parameters too.
        out_of_scope_ids: The `id` of each parameter that `records_all` does not include.
    """

    def __init__(self, names_by_id: Mapping[int, str], *, records_all: bool, out_of_scope_ids: Collection[int]) -> None:
        self.state_tensors: dict[str, torch.Tensor] = {}
        self._names_by_id = names_by_id
        self._records_all = records_all
        self._out_of_scope_ids = out_of_scope_ids

    def record_optimizer(self, optimizer: Optimizer, optimizer_index: int) -> OptimizerRecord:
        stateful_ids = set(map(id, get_stateful_optimizers([optimizer])))
        layer_records = []
        for layer_index, layer in enumerate(get_layers_innermost_first(optimizer)):
            state_dict = _get_layer_state_dict(layer, has_own_state=id(layer) in stateful_ids)
            layer_records.append(self._record_layer(layer, state_dict, get_layer_prefix(optimizer_index, layer_index)))
        innermost_record, *wrapper_records = layer_records
        return {
            **innermost_record,
            record_keys.OPTIMIZER_CLASS: type(optimizer).__name__,
            record_keys.WRAPPER_RECORDS: wrapper_records,
            record_keys.WORLD_SIZE: get_sharding_world_size(optimizer),
        }

    def _record_layer(self, layer: Optimizer, state_dict: Mapping[str, Any], prefix: str) -> OptimizerRecord:
        parameters = [parameter for parameter, _ in iter_parameters_with_groups(layer)]
        excluded_ids = () if has_joint_state(layer) else self._out_of_scope_ids
        recorded_states: dict[Any, Any] = {}
        tensor_keys_by_index: dict[int, list[str]] = {}
        subclass_records: dict[str, Any] = {}
        for index, state in state_dict["state"].items():
            if not isinstance(index, int) or not isinstance(state, dict):  # not the state of a parameter
                recorded_states[index] = state
                continue
            parameter_id = id(parameters[index])
            if parameter_id in self._names_by_id or (self._records_all and parameter_id not in excluded_ids):
                state = bitsandbytes_api.flatten_optimizer_state(state)
                tensors = {key: value for key, value in state.items() if _is_state_tensor(value)}
                self._add_state_tensors(f"{prefix}.{index}", tensors, subclass_records)
                tensor_keys_by_index[index] = list(tensors)
                recorded_states[index] = {**state, **dict.fromkeys(tensors)}
        return {
            record_keys.STATE_DICT: copy.deepcopy({**state_dict, "state": recorded_states}),
            record_keys.STATE_TENSOR_KEYS: tensor_keys_by_index,
            record_keys.TENSOR_SUBCLASSES: subclass_records,
            record_keys.PARAMETER_NAMES: [self._names_by_id.get(id(parameter)) for parameter in parameters],
            record_keys.PARAMETER_DTYPES: [str(parameter.dtype) for parameter in parameters],
        }

    def _add_state_tensors(
        self, prefix: str, tensors: Mapping[str, torch.Tensor], subclass_records: dict[str, Any]
    ) -> None:
        """Add `tensors` to `state_tensors`, under keys that start with `prefix`.

        A tensor subclass is added as its inner tensors, and `subclass_records` receives the data to rebuild it.
        """
        for key, tensor in tensors.items():
            stored_key = f"{prefix}.{key}"
            if is_dense_tensor(tensor):
                self.state_tensors[stored_key] = tensor
                continue
            inner_tensors, subclass_records[stored_key] = torch_private.flatten_subclass(tensor)
            for name, inner_tensor in inner_tensors.items():
                self.state_tensors[f"{stored_key}.{name}"] = inner_tensor


def _is_state_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    if is_distributed_tensor(value) and not is_dense_tensor(torch_private.get_local_shard(value)):
        shard_type = type(torch_private.get_local_shard(value)).__name__
        raise SurgeryError(
            f"An optimizer state tensor of shape {tuple(value.shape)} is both sharded and quantized ({shard_type}), "
            "which snapshots do not support."
        )
    return is_dense_tensor(value) or torch_private.is_flattenable_subclass(value)


def _get_layer_state_dict(layer: Optimizer, *, has_own_state: bool) -> dict[str, Any]:
    state_dict = _build_wrapper_state_dict(layer, has_own_state) if get_inner_optimizers(layer) else layer.state_dict()
    if not state_dict.keys() >= {"state", "param_groups"}:
        raise SurgeryError(
            f"{type(layer).__name__} is not a standard optimizer: its state_dict has the keys {list(state_dict)}, "
            'but "state" and "param_groups" are required.',
            "Pass it in also=[...] instead.",
        )
    return state_dict


def _build_wrapper_state_dict(wrapper: Optimizer, has_own_state: bool) -> dict[str, Any]:
    """Return a `state_dict` of `wrapper` that excludes its inner optimizers.

    The wrapper's own `state_dict` method is not used, since its result can have any form, or require other ranks.
    """
    states = {}
    if has_own_state:
        for index, (parameter, _) in enumerate(iter_parameters_with_groups(wrapper)):
            if parameter in wrapper.state:
                states[index] = wrapper.state[parameter]
    counters = {key: value for key, value in vars(wrapper).items() if type(value) in (int, bool)}
    return {
        "state": states,
        "param_groups": [{**group, "params": [None] * len(group["params"])} for group in wrapper.param_groups],
        record_keys.WRAPPER_COUNTERS: counters,
    }
