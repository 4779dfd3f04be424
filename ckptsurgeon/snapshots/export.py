"""Converting a snapshot to a training checkpoint, whose parts torch's own `load_state_dict` methods accept."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.nesting import build_pickle_graph
from ckptsurgeon.formats.pickles.python_bridge import encode_as_nodes
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.snapshots import record_keys
from ckptsurgeon.snapshots.optimizer_records import OptimizerRecord, get_layer_prefix
from ckptsurgeon.snapshots.optimizer_state_reader import validate_subclass_imported
from ckptsurgeon.snapshots.tracked_members import PLAIN_DICT_TYPE_NAME, MemberRecord
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor

_WEIGHTS_ONLY_HINT = "To write only its weights, call snapshots[name].save(path)."


def build_training_checkpoint(snapshot: Snapshot, *, is_optimizer_list: bool, is_also_list: bool) -> Index:
    """Return the content of the file that `SnapshotManager.export` writes. Its large tensors remain lazy.

    With `is_optimizer_list` or `is_also_list`, that entry is a list even if it has one item, as the argument was.
    """
    label = snapshot.weights.label
    if snapshot.get_training_state is None:
        raise SurgeryError(f"The {label} records a file, not the state of a training run.", _WEIGHTS_ONLY_HINT)
    if not snapshot.is_complete and not snapshot.is_scoped:
        raise SurgeryError(
            f"The {label} was taken with only= or exclude=, so a run cannot resume from it.", _WEIGHTS_ONLY_HINT
        )
    state = snapshot.get_training_state()
    optimizers = [
        _build_optimizer_state_dict(record, get_layer_prefix(index, 0), snapshot.optimizer_state)
        for index, record in enumerate(state[record_keys.OPTIMIZER_RECORDS])
    ]
    members = [_build_member_state(record) for record in state[record_keys.MEMBER_RECORDS]]
    master_weights = {
        key.removeprefix(record_keys.MASTER_WEIGHT_PREFIX): data
        for key, data in snapshot.optimizer_state.items()
        if key.startswith(record_keys.MASTER_WEIGHT_PREFIX)
    }

    content: dict[str, Any] = {}
    if optimizers:
        content["optimizer"] = optimizers if is_optimizer_list or len(optimizers) > 1 else optimizers[0]
    if members:
        content["also"] = members if is_also_list or len(members) > 1 else members[0]
    if master_weights:
        content["master_weights"] = master_weights
    content["rng"] = _build_rng_states(state[record_keys.RANDOM_GENERATORS])
    content["metadata"] = snapshot.metadata
    model_node = build_pickle_graph(snapshot.weights).root
    return flatten_graph({"model": model_node, **encode_as_nodes(_replace_numpy_values(content))}, label)


def _build_optimizer_state_dict(
    record: OptimizerRecord, key_prefix: str, state_tensors: Mapping[str, LazyTensor]
) -> dict[str, Any]:
    """Return the `state_dict` in `record`, with the `state_tensors` whose keys start with `key_prefix` inserted."""
    if record.get(record_keys.WRAPPER_RECORDS):
        raise SurgeryError(
            f"{escape_control_characters(record[record_keys.OPTIMIZER_CLASS])} wraps another optimizer, so the "
            "snapshot does not contain its state_dict.",
            "Restore the snapshot, and save optimizer.state_dict() with torch.save.",
        )
    state_dict: dict[str, Any] = record[record_keys.STATE_DICT]
    subclass_records = record.get(record_keys.TENSOR_SUBCLASSES, {})
    for parameter_index, keys in record[record_keys.STATE_TENSOR_KEYS].items():
        parameter_state = state_dict["state"][parameter_index]
        for key in keys:
            stored_key = f"{key_prefix}.{parameter_index}.{key}"
            if stored_key in subclass_records:
                parameter_state[key] = _rebuild_tensor_subclass(subclass_records[stored_key], stored_key, state_tensors)
            else:
                parameter_state[key] = state_tensors[stored_key]
    return state_dict


def _rebuild_tensor_subclass(
    subclass_record: Mapping[str, Any], stored_key: str, state_tensors: Mapping[str, LazyTensor]
) -> Any:
    validate_subclass_imported(subclass_record, "the optimizer")
    inner_tensors = {name: state_tensors[f"{stored_key}.{name}"] for name in subclass_record["parts"]}
    validate_readable(inner_tensors.values())
    parts = {name: materialize_tensor(data) for name, data in inner_tensors.items()}
    return torch_private.unflatten_subclass(parts, subclass_record)


def _build_member_state(record: MemberRecord) -> Any:
    """Return the recorded state of a member of `also`. In a dict, each stateful value is replaced by its state."""
    type_name, state = record
    if type_name != PLAIN_DICT_TYPE_NAME:
        return state
    nested_states = {key: _build_member_state(nested) for key, nested in state[record_keys.NESTED_MEMBERS].items()}
    return {**state[record_keys.DICT_VALUES], **nested_states}


def _build_rng_states(recorded_states: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of the global generators, each in the form that its library's setter accepts."""
    version, words, gauss = recorded_states["python"]
    return {**recorded_states, "python": (version, tuple(words.tolist()), gauss)}


def _replace_numpy_values(value: Any) -> Any:
    """Return `value` with numbers for NumPy scalars and tensors for arrays, which `weights_only=True` would reject."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc"
        return torch.from_numpy(value.copy()) if is_numeric else value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_replace_numpy_values, value))
    if isinstance(value, dict):
        converted = copy.copy(value)  # retains the class, and the `_metadata` of a module's state_dict
        for key, child in value.items():
            converted[key] = _replace_numpy_values(child)
        return converted
    return value
