"""Reading an optimizer's recorded state tensors into its current tensors, which a CUDA graph may have captured."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import torch
from torch.optim import Optimizer

from ckptsurgeon.devices.torch_bridge import is_dense_tensor, is_distributed_tensor, to_torch_dtype
from ckptsurgeon.devices.write_executor import write_tensors
from ckptsurgeon.devices.write_planner import Write, list_local_writes
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import bitsandbytes_api, torch_private
from ckptsurgeon.model.optimizers.special_cases import get_step_device
from ckptsurgeon.model.optimizers.wrappers import iter_parameters_with_groups
from ckptsurgeon.snapshots import record_keys
from ckptsurgeon.snapshots.optimizer_records import OptimizerRecord
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor


class OptimizerStateReader:
    """Reads the recorded per-parameter state of one layer of an optimizer.

    A parameter's `index` is its index in the live optimizer, and its `recorded_index` is its index in the record.

    Args:
        optimizer: The live layer.
        key_prefix: The prefix of the layer's keys in `state_tensors`.
        record: The layer's record.
        state_tensors: The snapshot's optimizer tensors, by stored key.
    """

    def __init__(
        self, optimizer: Optimizer, key_prefix: str, record: OptimizerRecord, state_tensors: Mapping[str, LazyTensor]
    ) -> None:
        self.parameters = list(iter_parameters_with_groups(optimizer))  # (parameter, group) pairs
        self._optimizer = optimizer
        self._key_prefix = key_prefix
        self._record = record
        self._state_tensors = state_tensors
        self._subclass_records = record.get(record_keys.TENSOR_SUBCLASSES, {})

    def get_state_tensor(self, recorded_index: int, key: str) -> LazyTensor | None:
        """Return the state tensor `key` of `recorded_index`, or None. For a subclass, return its first inner tensor."""
        inner_tensors = self._get_inner_tensors(f"{self._key_prefix}.{recorded_index}.{key}")
        return next(iter(inner_tensors.values()), None)

    def _get_inner_tensors(self, stored_key: str) -> dict[str, LazyTensor]:
        """Return the inner tensors of a tensor subclass by attribute name, or a plain tensor under the name ""."""
        subclass_record = self._subclass_records.get(stored_key)
        if subclass_record:
            return {name: self._state_tensors[f"{stored_key}.{name}"] for name in subclass_record["parts"]}
        return {"": self._state_tensors[stored_key]} if stored_key in self._state_tensors else {}

    def validate_states_readable(self, recorded_indices: Iterable[int]) -> None:
        stored_keys = []
        for recorded_index in recorded_indices:
            tensor_keys = self._record[record_keys.STATE_TENSOR_KEYS].get(recorded_index, ())
            stored_keys += [f"{self._key_prefix}.{recorded_index}.{key}" for key in tensor_keys]
        validate_readable(data for stored_key in stored_keys for data in self._get_inner_tensors(stored_key).values())
        for stored_key in stored_keys:
            subclass_record = self._subclass_records.get(stored_key)
            if subclass_record:
                validate_subclass_imported(subclass_record, type(self._optimizer).__name__)

    def read_states(self, recorded_indices: Mapping[int, int]) -> dict[int, Any]:
        """Return the recorded state by `index`. `recorded_indices` maps each `index` to its `recorded_index`.

        The values are written into the optimizer's current tensors, if their dtype, shape and layout match.
        """
        writes: list[Write] = []
        shared_ids = _find_shared_ids(self._optimizer)
        states = {
            index: self._plan_parameter_state(index, recorded_index, shared_ids, writes)
            for index, recorded_index in recorded_indices.items()
        }
        write_tensors(writes)
        return states

    def _plan_parameter_state(
        self, index: int, recorded_index: int, shared_ids: Collection[int], writes: list[Write]
    ) -> Any:
        """Return the state of the parameter `index`, and append the operations that fill its tensors to `writes`."""
        parameter, group = self.parameters[index]
        state = bitsandbytes_api.flatten_optimizer_state(self._record[record_keys.STATE_DICT]["state"][recorded_index])
        was_cast = self._record[record_keys.PARAMETER_DTYPES][recorded_index] != str(parameter.dtype)
        current_state = self._optimizer.state.get(parameter, {})
        for key in self._record[record_keys.STATE_TENSOR_KEYS].get(recorded_index, ()):
            stored_key = f"{self._key_prefix}.{recorded_index}.{key}"
            current = current_state.get(key)
            if id(current) in shared_ids:
                current = None
            data = self._state_tensors.get(stored_key)
            if data is None:
                state[key] = self._plan_tensor_subclass(stored_key, current, parameter.device, writes)
                continue
            dtype = to_torch_dtype(data.dtype)
            if key != "step" and was_cast and data.dtype.kind == "float":
                dtype = parameter.dtype
            if key != "step" and data.shape == parameter.shape:
                state[key] = _reuse_or_allocate_tensor_like(current, parameter, dtype)
            else:
                uses_parameter_device = key != "step" or getattr(current, "device", None) == parameter.device
                device = parameter.device if uses_parameter_device else get_step_device(parameter, group)
                state[key] = _reuse_or_allocate_tensor(current, data.shape, dtype, device)
            writes.extend(list_local_writes(state[key], data))
        return state

    def _plan_tensor_subclass(self, stored_key: str, current: Any, device: torch.device, writes: list[Write]) -> Any:
        """Rebuild a tensor subclass that consists of several plain tensors, such as torchao's 8-bit state."""
        inner_tensors = {}
        for name, data in self._get_inner_tensors(stored_key).items():
            tensor = _reuse_or_allocate_tensor(
                getattr(current, name, None), data.shape, to_torch_dtype(data.dtype), device
            )
            writes.extend(list_local_writes(tensor, data))
            inner_tensors[name] = tensor
        return torch_private.unflatten_subclass(inner_tensors, self._subclass_records[stored_key])


def validate_subclass_imported(subclass_record: Mapping[str, Any], optimizer_name: str) -> None:
    if torch_private.find_flattened_class(subclass_record) is None:
        raise SurgeryError(
            f"The recorded state of {optimizer_name} requires the tensor subclass "
            f"{escape_control_characters(subclass_record['class'])}, which is not imported.",
            "Import its module first.",
        )


def _find_shared_ids(optimizer: Optimizer) -> set[int]:
    """Return the `id` of each object that occurs twice in the state and the groups, and so must not be overwritten."""
    dicts = [value for value in (*optimizer.state.values(), *optimizer.param_groups) if isinstance(value, dict)]
    counts = Counter(map(id, chain.from_iterable(map(dict.values, dicts))))
    return {value_id for value_id, count in counts.items() if count > 1}


def is_compatible_buffer(tensor: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `tensor` is a plain tensor that needs no gradient, and has this `shape`, `dtype` and `device`."""
    if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
        return False
    return tensor.dtype is dtype and tensor.shape == shape and tensor.device == device and is_dense_tensor(tensor)


def _reuse_or_allocate_tensor(
    current: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if (
        is_compatible_buffer(current, shape, dtype, device)
        and current.is_contiguous()
        and not is_distributed_tensor(current)
    ):
        return cast(torch.Tensor, current)
    return torch.empty(shape, dtype=dtype, device=device)


def _reuse_or_allocate_tensor_like(current: Any, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor that has the memory format and sharding of `parameter`, but does not alias it."""
    is_compatible = is_compatible_buffer(current, parameter.shape, dtype, parameter.device)
    if is_compatible and current.stride() == parameter.stride():
        if is_distributed_tensor(parameter):
            is_reusable = getattr(current, "placements", None) == getattr(parameter, "placements", None)
        else:
            is_reusable = current.data_ptr() != parameter.data_ptr()
        if is_reusable:
            return cast(torch.Tensor, current)
    return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
