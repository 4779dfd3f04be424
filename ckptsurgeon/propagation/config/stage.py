"""Propagates the edits to the config of each model. `validation.loadability` then checks the result."""

import copy
from collections import Counter
from typing import Any

from ckptsurgeon.contents.changes import LayersRepeated
from ckptsurgeon.contents.components import iter_config_sections, list_components, with_component_config
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.propagation.config.labels import propagate_labels
from ckptsurgeon.propagation.config.model_edit import ModelEdit
lazy from ckptsurgeon.propagation.config.adapter import propagate_to_adapter_config
lazy from ckptsurgeon.propagation.config.layer_lists import propagate_layer_settings
lazy from ckptsurgeon.propagation.config.submodels import propagate_extraction
lazy from ckptsurgeon.propagation.config.ties import propagate_ties


def propagate_to_configs(index: Index, *, keep_config: bool) -> Index:
    """Return `index` with the configs to write. With `keep_config`, a setting that cannot be updated is no error."""
    for component in list_components(index):
        edit = ModelEdit(index, component)
        if edit.after.config is None or not edit.after.entries:
            continue
        config = copy.deepcopy(dict(edit.after.config))
        if "peft_type" in config:
            notes = _update_adapter_config(edit, config)
        else:
            notes = _update_model_config(edit, config, keep_config)
        if index.was_cast:
            _update_dtype(edit, config, keep_config)
        index = with_component_config(index, component.prefix, config).with_report(Report(notes=notes))
    return index


def _update_adapter_config(edit: ModelEdit, config: dict[str, Any]) -> list[str]:
    if not edit.changes_structure:
        return []
    notes = propagate_to_adapter_config(edit, config)
    if edit.checkpoint.has_change(LayersRepeated):
        notes.append("the adapter now requires a base model with the same layer edits, not the one named in its config")
    return notes


def _update_model_config(edit: ModelEdit, config: dict[str, Any], keep_config: bool) -> list[str]:
    if edit.has_new_config:
        return []
    notes = []
    if edit.changes_tensors:
        notes += propagate_layer_settings(edit, config)
        notes += propagate_ties(edit, config, keep_config=keep_config)
    notes += propagate_labels(edit, config)
    if edit.changes_tensors:  # last, since the other updates refer to the sections of the old config
        notes += propagate_extraction(edit, config)
    return notes


def _update_dtype(edit: ModelEdit, config: dict[str, Any], keep_config: bool) -> None:
    """Set the most common dtype in `config`. `from_pretrained` casts to the config's dtype, which could undo a cast."""
    element_counts = _count_elements_by_dtype(edit, keep_config)
    if not element_counts or "dtype" in edit.set_keys:
        return
    dtype_name = element_counts.most_common(1)[0][0]
    if "model_type" in config and "torch_dtype" not in config:
        config["dtype"] = dtype_name
    for path, section in iter_config_sections(config):
        if not path or "model_type" in section:
            section.update({key: dtype_name for key in ("dtype", "torch_dtype") if key in section})


def _count_elements_by_dtype(edit: ModelEdit, keep_config: bool) -> Counter[str]:
    """Count the unquantized floats of 16 bits or more. Without `keep_config`, a cast to fewer bits is an error."""
    quantized = edit.checkpoint.roles.quantized
    element_counts = Counter[str]()
    for name, entry in edit.after.tensors.items():
        dtype = entry.data.dtype
        if dtype.kind != "float" or edit.prefix + name in quantized:
            continue
        if dtype.bits >= 16:
            element_counts[dtype.name] += entry.data.size
            continue
        if keep_config:
            continue
        if any(edit.before.tensors[source].data.dtype is not dtype for source in edit.source_names[name]):
            raise SurgeryError(
                f"{escape_control_characters(name)} would be {dtype} without scales, which loses its small values, "
                "and which the config cannot describe.",
                "Quantize the model with its library. To cast without scales, write a single file, "
                f"or use {format_option('keep_config')}.",
            )
    return element_counts
