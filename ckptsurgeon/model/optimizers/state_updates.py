"""Propagating a change of parameter values to the state and gradients of live optimizers."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, as_lazy_tensor, is_dense_tensor
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import bitsandbytes_api
from ckptsurgeon.model.optimizers import special_cases
from ckptsurgeon.model.optimizers.static_state import drop_gradient, reset_static_state
from ckptsurgeon.model.optimizers.wrappers import (
    get_inner_optimizers,
    get_stateful_optimizers,
    iter_parameters_with_groups,
)
from ckptsurgeon.names.state_keys import is_weight_copy
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.lazy import LazyTensor

SnapshotStateGetter = Callable[[Optimizer, torch.Tensor, str], LazyTensor | None]
"""Returns a snapshot's values for `(optimizer, parameter, state key)`, or None if they are not recorded."""


class LiveStateTensor(NamedTuple):
    """One tensor of a parameter's optimizer state, such as Adam's `exp_avg`."""

    optimizer: Optimizer
    parameter: torch.Tensor
    group: Mapping[str, Any]
    key: str
    tensor: torch.Tensor


def plan_state_writes(
    optimizers: Sequence[Optimizer],
    changed: Mapping[int, tuple[str, LazyTensor]],
    partial_update: PartialUpdate,
    get_snapshot_values: SnapshotStateGetter | None = None,
    retained: Sequence[Optimizer] = (),
) -> dict[str, tuple[torch.Tensor, LazyTensor]]:
    """Plan the writes to the state tensors of `optimizers` that are updated rather than dropped.

    Args:
        changed: The name and the complete new values of each changed parameter, by its `id`.
        retained: Optimizers whose state is retained. Only their copies of the weights are written, since those would
            undo the change.

    Returns:
        `(state tensor, new values)` by a label for error messages.
    """
    writes = {}
    retained_ids = set(map(id, get_stateful_optimizers(retained)))
    for optimizer_index, optimizer in enumerate(get_stateful_optimizers(optimizers)):
        is_retained = id(optimizer) in retained_ids
        if _should_drop_state(optimizer, partial_update) and not is_retained:
            continue
        retains_state = is_retained or partial_update.strength < 1
        for state in _iter_state_tensors(optimizer, changed):
            name, values = changed[id(state.parameter)]
            label = f"{state.key} of {name} in optimizer {optimizer_index}"
            if retains_state and partial_update.strength:
                _validate_weights_are_not_derived(optimizer, name)
            recorded = get_snapshot_values(optimizer, state.parameter, state.key) if get_snapshot_values else None
            if _is_weight_copy(state):
                writes[label] = (
                    state.tensor,
                    partial_update.apply_update(as_lazy_tensor(state.tensor), recorded or values, label),
                )
            elif not retains_state:
                write = _plan_slice_reset(state, name, partial_update, recorded)
                if write is not None:
                    writes[label] = write
    return writes


def _is_weight_copy(state: LiveStateTensor) -> bool:
    return is_weight_copy(state.key) and state.tensor.shape == state.parameter.shape and is_dense_tensor(state.tensor)


def _validate_weights_are_not_derived(optimizer: Optimizer, name: str) -> None:
    """Raise if `optimizer` is FTRL, which recomputes the parameter `name` from its gradient sums at every step."""
    if any("ftrl" in base.__name__.lower() for base in type(optimizer).__mro__):
        raise SurgeryError(
            f"{type(optimizer).__name__} recomputes {escape_control_characters(name)} from its state, "
            "so the next step would undo this call, which retains that state.",
            "Repeat the call without optimizer=, and then run optimizer.state.clear().",
        )


def _should_drop_state(optimizer: Optimizer, partial_update: PartialUpdate) -> bool:
    """Whether `partial_update` drops the state of `optimizer` instead of writing it.

    A wrapper's state is written, since only its constructor creates it.
    """
    return special_cases.has_joint_state(optimizer) or (partial_update.is_full and not get_inner_optimizers(optimizer))


def _iter_state_tensors(optimizer: Optimizer, parameter_ids: Container[int]) -> Iterator[LiveStateTensor]:
    """Yield the state tensors in `optimizer` for `parameter_ids`, except for scalars such as `step`."""
    for parameter, group in iter_parameters_with_groups(optimizer):
        if id(parameter) not in parameter_ids:
            continue
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor) and (value.numel() > 1 or value.shape == parameter.shape):
                yield LiveStateTensor(optimizer, parameter, group, key, value)


def _plan_slice_reset(
    state: LiveStateTensor, name: str, partial_update: PartialUpdate, recorded: LazyTensor | None
) -> tuple[torch.Tensor, LazyTensor] | None:
    """Plan the write that sets the selected slices of `state` to `recorded`, or else to their initial value.

    Returns None if the tensor has no elements that belong only to those slices. `name` names the parameter.
    """
    if bitsandbytes_api.is_block_statistic(str(state.key)) or state.key == "step":
        return None
    initial_value = special_cases.get_initial_state_value(state.optimizer, state.key, state.group)
    if initial_value is None and partial_update.is_full:
        return None  # `reset_optimizer_states` drops it
    if initial_value is None and recorded is None:
        raise _build_reset_error(state, name, "its initial value is unknown")
    tensor, code_table = _get_elements_and_code_table(state)
    if recorded is not None and (code_table is not None or not is_dense_tensor(state.tensor)):
        raise _build_reset_error(state, name, "its 8-bit blocks share their scales across slices")
    if _is_shared_by_slices(tensor, state.parameter, partial_update):
        return None
    if not _is_resettable_state_tensor(tensor, code_table, state.parameter, partial_update):
        raise _build_reset_error(
            state,
            name,
            f"its elements of shape {tuple(tensor.shape)} do not map to parameter shape {tuple(state.parameter.shape)}",
        )
    if code_table is not None:
        initial_value = int(code_table.abs().argmin())  # the code for zero
    values = recorded or build_constant_tensor(
        initial_value, DTYPES_BY_TORCH_DTYPE[tensor.dtype], tuple(tensor.shape), name
    )
    return tensor, partial_update.replace_rows(as_lazy_tensor(tensor), values, name)


def _get_elements_and_code_table(state: LiveStateTensor) -> tuple[torch.Tensor, Any]:
    """Return the tensor that stores the elements of `state` and, for 8-bit state, its dequantization table."""
    if not is_dense_tensor(state.tensor):  # a tensor subclass of torchao
        return getattr(state.tensor, "codes", state.tensor), getattr(state.tensor, "qmap", None)
    return state.tensor, bitsandbytes_api.get_dequantization_table(state.optimizer.state[state.parameter], state.key)


def _is_shared_by_slices(tensor: torch.Tensor, parameter: torch.Tensor, partial_update: PartialUpdate) -> bool:
    """Whether `tensor` is broadcast along the sliced dimension, as one factor of Adafactor's second moment is."""
    if partial_update.rows is None or tensor.ndim != parameter.ndim:
        return False
    return tensor.shape[partial_update.dim] == 1 < parameter.shape[partial_update.dim]


def _is_resettable_state_tensor(
    tensor: torch.Tensor, code_table: Any, parameter: torch.Tensor, partial_update: PartialUpdate
) -> bool:
    """Whether `tensor` is plain, can represent zero, and broadcasts to `parameter` if only some slices are selected."""
    is_broadcastable = tensor.ndim == parameter.ndim and all(
        size in (1, parameter_size) for size, parameter_size in zip(tensor.shape, parameter.shape, strict=True)
    )
    if not is_dense_tensor(tensor) or (partial_update.rows is not None and not is_broadcastable):
        return False
    return code_table is None or not code_table.all()


def _build_reset_error(state: LiveStateTensor, name: str, reason: str) -> SurgeryError:
    return SurgeryError(
        f"Cannot update {type(state.optimizer).__name__}'s {escape_control_characters(str(state.key))} of "
        f"{escape_control_characters(name)} for the selected slices: {reason}.",
        "Omit rows=, or omit optimizer= to retain the current state.",
    )


def reset_optimizer_states(
    optimizers: Sequence[Optimizer],
    changed: Collection[int],
    partial_update: PartialUpdate,
    restored: Container[tuple[int, int]] = (),
) -> None:
    """Reset the state of each parameter whose `id` is in `changed`.

    `restored` contains `(id(optimizer.state), id(parameter))` for each state that a restore overwrites afterwards.
    """
    if not partial_update.strength:
        return
    for optimizer in get_stateful_optimizers(optimizers):
        if _should_drop_state(optimizer, partial_update):
            _reset_parameter_states(optimizer, changed, restored)
        elif partial_update.is_full:
            _drop_unknown_state_tensors(optimizer, changed)
        special_cases.fill_missing_momentum_buffers(optimizer)


def _reset_parameter_states(
    optimizer: Optimizer, changed: Container[int], restored: Container[tuple[int, int]]
) -> None:
    for parameter, group in iter_parameters_with_groups(optimizer):
        needs_reset = id(parameter) in changed and (id(optimizer.state), id(parameter)) not in restored
        if needs_reset and not reset_static_state(optimizer, parameter, group):
            special_cases.reset_parameter_state(optimizer, parameter, group)


def _drop_unknown_state_tensors(optimizer: Optimizer, changed: Container[int]) -> None:
    """Delete the state tensors of the `changed` parameters that have no known initial value to write."""
    for state in list(_iter_state_tensors(optimizer, changed)):
        if (
            not is_weight_copy(state.key)
            and special_cases.get_initial_state_value(optimizer, state.key, state.group) is None
        ):
            del optimizer.state[state.parameter][state.key]


def drop_gradients(optimizers: Sequence[Optimizer], changed: Container[int]) -> None:
    """Drop the gradients of the trained parameters whose `id` is in `changed`: they belong to the old values."""
    for optimizer in get_stateful_optimizers(optimizers):
        for parameter, group in iter_parameters_with_groups(optimizer):
            if id(parameter) in changed:
                drop_gradient(parameter, group)
