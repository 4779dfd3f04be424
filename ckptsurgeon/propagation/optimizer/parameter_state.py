"""The optimizer state of one parameter, and the operations that apply its weight's edits to it.

A weight copy is a state tensor that stores the weight's own values, such as a float32 master weight.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.changes import Rearrangement
from ckptsurgeon.contents.directory import DcpDirectoryInfo
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Layout
from ckptsurgeon.contents.pickle_nodes import are_graphs_equivalent
from ckptsurgeon.contents.saved_optimizers import ParameterGroup, SavedOptimizer, StateKey
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.state_keys import is_weight_copy
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor, Shape
from ckptsurgeon.tensors.threads import with_bounded_depth

_FACTORED_KEY = re.compile(r"(^|_)(row|col)(_|$)")
_STEP_COUNT_KEY = "step"
_FTRL_KEYS = {"z", "n"}


@dataclass(frozen=True)
class ParameterState:
    """The optimizer state of one parameter.

    Attributes:
        entries: The state by key, such as `exp_avg`.
        source_layout: The layout of the file that `entries` were read from.
        source_prefix: The prefix of `entries` in that file.
        weight_copy_keys: The keys that were identified by their values as weight copies.
    """

    entries: Mapping[str, TensorEntry | ValueEntry]
    source_layout: Layout | None = None
    source_prefix: str = ""
    weight_copy_keys: Collection[str] = ()

    def is_weight_copy(self, key: str) -> bool:
        return key in self.weight_copy_keys or is_weight_copy(key)

    def with_entries(self, entries: Mapping[str, TensorEntry | ValueEntry]) -> ParameterState:
        return replace(self, entries={**self.entries, **entries})


class GroupSettings(NamedTuple):
    """The settings of a parameter group that determine the initial state of its parameters.

    Attributes:
        initial_values: The initial value of each state key that is not initialized to zero.
        requires_state: Whether `load_state_dict` or `optimizer.step()` fails for a parameter without state.
    """

    initial_values: Mapping[str, float]
    requires_state: bool


def get_parameter_state(file_index: Index, optimizer: SavedOptimizer, key: StateKey) -> ParameterState:
    prefix = optimizer.get_state_prefix(key)
    return ParameterState(optimizer.state[key], file_index.layout, prefix, optimizer.weight_copy_keys)


def has_weight_copies(optimizer: SavedOptimizer) -> bool:
    keys = {key for entries in optimizer.state.values() for key in entries}
    return bool(optimizer.weight_copy_keys) or any(map(is_weight_copy, keys))


def is_loaded_by_key(file_index: Index, group: ParameterGroup) -> bool:
    """Whether loading looks up each state key of each parameter, as `set_state_dict` and `dcp.load` do."""
    return isinstance(file_index.directory, DcpDirectoryInfo) or any(isinstance(key, str) for key in group.keys[:1])


def read_group_settings(file_index: Index, group: ParameterGroup) -> GroupSettings:
    def get_setting(key: str) -> object:
        return getattr(file_index.entries.get(group.prefix + key), "node", None)

    learning_rate = get_setting("lr")
    initial_sum = get_setting("initial_accumulator_value")
    candidates = {
        "sum": initial_sum,  # Adagrad
        "step_size": learning_rate,  # Rprop
        "eta": learning_rate,  # ASGD
        "mu": 1,  # ASGD
        "mu_product": 1,  # NAdam
    }
    initial_values = {key: value for key, value in candidates.items() if isinstance(value, (int, float))}
    # Adagrad creates its state in its constructor, and fused SGD needs state for all parameters or for none.
    is_fused_sgd = bool(get_setting("fused")) and f"{group.prefix}dampening" in file_index.entries
    requires_state = initial_sum is not None or is_fused_sgd or is_loaded_by_key(file_index, group)
    return GroupSettings(initial_values, requires_state)


def infer_weight_shape(entries: Mapping[str, TensorEntry | ValueEntry]) -> Shape | None:
    """Infer a weight's shape from its state. Returns None if the state does not show it, as when it is factored."""
    shapes = set()
    quantized_shapes = set()
    for key, entry in entries.items():
        if _FACTORED_KEY.search(key):
            return None
        if isinstance(entry, ValueEntry):
            if entry.shape:
                shapes.add(entry.shape)
        elif entry.data.shape:
            if key != _STEP_COUNT_KEY:
                shapes.add(entry.data.shape)
            if entry.data.dtype.bits == 8:
                quantized_shapes.add(entry.data.shape)
    candidates = quantized_shapes or shapes
    return candidates.pop() if len(candidates) == 1 else None


def reset_state(state: ParameterState, settings: GroupSettings, name: str) -> ParameterState:
    """Return the state before the first step: empty, or the initial values if the optimizer requires state."""
    if not settings.requires_state:
        return ParameterState({})
    if _is_quantized_or_factored(state.entries) and infer_weight_shape(state.entries) is not None:
        raise OptimizerPropagationError(
            f"the optimizer state of {escape_control_characters(name)} is quantized, and cannot be set to zero"
        )
    initial_entries: dict[str, TensorEntry | ValueEntry] = {}
    for key, entry in state.entries.items():
        if isinstance(entry, TensorEntry) and not state.is_weight_copy(key):
            data = build_constant_tensor(settings.initial_values.get(key, 0), entry.data.dtype, entry.data.shape, name)
            initial_entries[key] = _replace_data(entry, data)
        elif key == _STEP_COUNT_KEY:
            initial_entries[key] = ValueEntry(0)
    return state.with_entries(initial_entries)


def create_initial_state(
    template: ParameterState, settings: GroupSettings, weight: LazyTensor, name: str
) -> ParameterState:
    """Create the state of the new `weight` before its first step, with the state keys of `template`."""
    state = reset_state(template, settings, name)
    resized_entries = {}
    for key, entry in _select_per_element_entries(state.entries).items():
        data = build_constant_tensor(settings.initial_values.get(key, 0), entry.data.dtype, weight.shape, name)
        resized_entries[key] = _replace_data(entry, data)
    return clone_state(update_weight_copies(state.with_entries(resized_entries), weight, name))


def rearrange_state(
    states: Sequence[ParameterState],
    shape_edit: Rearrangement,
    settings: GroupSettings,
    name: str,
    new_weight: LazyTensor | None,
) -> ParameterState:
    """Apply `shape_edit` to the per-element tensors in `states`. Other entries, such as the step count, are copied.

    Args:
        states: The state of each input of `shape_edit`.
        shape_edit: The edit that was applied to the weights.
        settings: Provides the value of added elements, if it is not zero.
        name: The weight's name, for messages.
        new_weight: Provides the added elements of a weight copy. None if another shape edit follows `shape_edit`.
    """
    _validate_state_shapes(states, name)
    first_state = states[0]
    per_element_entries = _select_per_element_entries(first_state.entries)
    new_entries = {}
    for key in first_state.entries:
        input_entries = [state.entries[key] for state in states]
        if key not in per_element_entries:
            _validate_equal_entries(input_entries, key, name)
            continue
        inputs = [entry.data for entry in input_entries if isinstance(entry, TensorEntry)]
        data = shape_edit(name, inputs)
        initial_value = settings.initial_values.get(key)
        if initial_value:
            fill = build_constant_tensor(initial_value, data.dtype, data.shape, name)
            data = _fill_added_elements(data, shape_edit, inputs, fill, name)
        elif first_state.is_weight_copy(key) and data.size > sum(tensor.size for tensor in inputs):
            if new_weight is None:
                raise OptimizerPropagationError(
                    f"the optimizer's copy of {escape_control_characters(name)} can be enlarged only if `resize` is "
                    "the "
                    "last shape edit"
                )
            data = _fill_added_elements(data, shape_edit, inputs, cast_lazy_tensor(new_weight, data.dtype, name), name)
        new_entries[key] = _replace_data(per_element_entries[key], data)
    return first_state.with_entries(new_entries)


def update_weight_copies(state: ParameterState, weight: LazyTensor, name: str) -> ParameterState:
    """Store `weight` in the weight copies of `state`. Otherwise `optimizer.step()` would restore the old values."""
    if state.entries.keys() >= _FTRL_KEYS:
        raise OptimizerPropagationError(
            f"FTRL recomputes {escape_control_characters(name)} from its state at each step, which undoes the edit"
        )
    weight_copies = {}
    for key, entry in state.entries.items():
        if isinstance(entry, TensorEntry) and state.is_weight_copy(key) and entry.data.shape == weight.shape:
            weight_copies[key] = _replace_data(entry, cast_lazy_tensor(weight, entry.data.dtype, name))
    return state.with_entries(weight_copies)


def clone_state(state: ParameterState) -> ParameterState:
    """Copy `state` so that it shares no tensor. Parameters that shared a step count would each increment it."""
    clones = {
        key: _replace_data(entry, entry.data.slice_flat(0, entry.data.shape))
        for key, entry in state.entries.items()
        if isinstance(entry, TensorEntry)
    }
    return state.with_entries(clones)


def _validate_state_shapes(states: Sequence[ParameterState], name: str) -> None:
    entries = states[0].entries
    if any(state.entries.keys() != entries.keys() for state in states):
        raise OptimizerPropagationError(
            f"the concatenated inputs of {escape_control_characters(name)} have different optimizer state keys: "
            f"{[list(state.entries) for state in states]!r:.200}"
        )
    if any(_is_quantized_or_factored(state.entries) for state in states):
        raise OptimizerPropagationError(
            f"the optimizer state of {escape_control_characters(name)} is factored or quantized, and cannot be reshaped"
        )
    has_tensors = any(isinstance(entry, TensorEntry) and key != _STEP_COUNT_KEY for key, entry in entries.items())
    if has_tensors and not _select_per_element_entries(entries):
        raise OptimizerPropagationError(
            f"{escape_control_characters(name)} was a scalar, "
            "so its per-element optimizer state cannot be distinguished from counters"
        )


def _validate_equal_entries(entries: Sequence[TensorEntry | ValueEntry], key: str, name: str) -> None:
    if not all(_are_entries_equal(entries[0], entry) for entry in entries[1:]):
        raise OptimizerPropagationError(
            f"the concatenated inputs of {escape_control_characters(name)} have different values for the optimizer "
            f"state key {key!r}"
        )


def _are_entries_equal(first: TensorEntry | ValueEntry, second: TensorEntry | ValueEntry) -> bool:
    if isinstance(first, TensorEntry) and isinstance(second, TensorEntry):
        return has_same_bytes(first.data, second.data)
    return (
        isinstance(first, ValueEntry)
        and isinstance(second, ValueEntry)
        and are_graphs_equivalent(first.node, second.node)
    )


def _select_per_element_entries(entries: Mapping[str, TensorEntry | ValueEntry]) -> dict[str, TensorEntry]:
    """Select the tensors that are neither scalars nor the step count."""
    return {
        key: entry
        for key, entry in entries.items()
        if isinstance(entry, TensorEntry) and entry.data.shape and key != _STEP_COUNT_KEY
    }


def _is_quantized_or_factored(entries: Mapping[str, TensorEntry | ValueEntry]) -> bool:
    if any(isinstance(entry, ValueEntry) and entry.tensor_kind for entry in entries.values()):
        return True
    dtypes = [entry.data.dtype for entry in _select_per_element_entries(entries).values()]
    if any(not dtype.is_inexact or dtype.bits < 16 for dtype in dtypes):
        return True
    return bool(dtypes) and infer_weight_shape(entries) is None


def _fill_added_elements(
    data: LazyTensor, shape_edit: Rearrangement, inputs: Sequence[LazyTensor], fill: LazyTensor, name: str
) -> LazyTensor:
    """Return `data`, the result of `shape_edit` on `inputs`, with the values of `fill` in the added elements."""
    is_original = shape_edit(name, [build_constant_tensor(1, UINT8, tensor.shape, name) for tensor in inputs])
    return ElementwiseTensor(data.dtype, [is_original, data, fill], np.where)


def _replace_data(entry: TensorEntry, data: LazyTensor) -> TensorEntry:
    return TensorEntry(with_bounded_depth(data), None, entry.format_details)
