"""The merge state of peft layers: peft's record of which adapters are included in a layer's base weight."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from ckptsurgeon.devices.device_transfer import to_device_with_strides, to_host_with_strides
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.devices.torch_bridge import as_lazy_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.tensors.lazy import LazyTensor

MergeStates = Mapping[str, Mapping[str, Any]]
"""The merge state of each merged layer, by prefix."""


def get_merge_states(view: ModelView) -> MergeStates:
    states = {
        prefix: peft_api.get_merge_state(layer, to_host_with_strides) for prefix, layer in view.adapter_layers.items()
    }
    return {prefix: state for prefix, state in states.items() if state}


def plan_merge_state_updates(
    view: ModelView, values: Mapping[str, LazyTensor], snapshot_states: MergeStates | None, *, is_full_update: bool
) -> list[Callable[[], None]]:
    """Return the actions that make the merge states consistent with `values`. Raise if that is impossible.

    Args:
        snapshot_states: The merge states that were recorded with `values`, or None if the source is no snapshot.
        is_full_update: Whether `values` replace entire tensors, without `strength` or `rows`.
    """
    if not view.adapter_layers:
        return []
    current_states = get_merge_states(view)
    target_states = snapshot_states or {}
    can_restore_states = snapshot_states is not None and is_full_update
    values_by_id = {id(view.tensors[name]): data for name, data in values.items() if name in view.tensors}
    actions: list[Callable[[], None]] = []
    for prefix in {**current_states, **target_states}.keys() & view.adapter_layers.keys():
        layer = view.adapter_layers[prefix]
        base_parameters = _index_parameters(layer.get_base_layer())
        all_parameters = _index_parameters(layer)
        target_state = target_states.get(prefix)
        is_merged = prefix in current_states
        required = base_parameters if target_state is None else all_parameters
        if can_restore_states and values_by_id.keys() >= required.keys():
            actions.append(partial(peft_api.set_merge_state, layer, target_state, to_device_with_strides))
        elif _has_parameter_changes(all_parameters if is_merged else base_parameters, values_by_id):
            raise _build_merged_layer_error(prefix[:-1], is_merged)
    return actions


def _index_parameters(module: nn.Module) -> dict[int, nn.Parameter]:
    return {id(parameter): parameter for parameter in module.parameters()}


def _has_parameter_changes(parameters: Mapping[int, nn.Parameter], values: Mapping[int, LazyTensor]) -> bool:
    return any(
        not has_same_bytes(as_lazy_tensor(parameter), values[key])
        for key, parameter in parameters.items()
        if key in values
    )


def _build_merged_layer_error(layer_name: str, is_merged_in_model: bool) -> SurgeryError:
    problem = f"The adapter of {escape_control_characters(layer_name)} is merged into its weight"
    if is_merged_in_model:
        return SurgeryError(
            f"{problem}, so the adapter and the weight cannot be updated separately.",
            "Call model.unmerge_adapter() first, or that layer's unmerge().",
        )
    return SurgeryError(
        f"{problem} in the snapshot, so the adapter and the weight cannot be restored separately.",
        "Restore all tensors of that layer.",
    )


@contextmanager
def revert_merges(view: ModelView, target_states: MergeStates, restored_names: Collection[str]) -> Iterator[None]:
    """Around a restore, apply `target_states` to the layers whose base weight is not in `restored_names`.

    Those layers are unmerged before the block, and merged with the target adapters after it.
    """
    current_states = get_merge_states(view)
    stale_layers = []
    for prefix, layer in view.adapter_layers.items():
        target_adapters = peft_api.get_merged_adapters(target_states.get(prefix))
        if peft_api.get_merged_adapters(current_states.get(prefix)) == target_adapters:
            continue
        if not any(name.startswith(prefix + peft_api.BASE_LAYER) for name in restored_names):
            stale_layers.append((layer, target_adapters))
    for layer, _ in stale_layers:
        if layer.merged:
            layer.unmerge()
    yield
    for layer, target_adapters in stale_layers:
        if target_adapters:
            layer.merge(adapter_names=target_adapters)
