"""`set`: determine which part of a checkpoint a name refers to, and edit that part."""

import json
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.assignments import get_assignment_record, merge_assignments
from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.assignment.set_config import set_config, set_json_keys, set_metadata
from ckptsurgeon.edits.assignment.set_entries import has_top_level_name, set_entries
from ckptsurgeon.edits.names.extract import extract_prefix
from ckptsurgeon.edits.names.nest import nest_entries
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.huggingface.file_names import is_training_file
from ckptsurgeon.formats.huggingface.weights_files import open_weights_file
from ckptsurgeon.formats.pickles.rendering import render_bytes
from ckptsurgeon.formats.torch import writers
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage import json_files

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl")


def set_value(index: Index, selector: str, value: Any, *, new: bool) -> Index:
    """Set what `selector` selects to `value`, which must be plain data.

    Unless `new` is true, likely mistakes are rejected: a new name that resembles an existing one, or a change of type.
    """
    try:
        json_text = json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise SurgeryError(
            f"The value for {escape_control_characters(selector)} must consist of numbers, strings, lists and dicts: "
            f"{error}."
        ) from error
    edited, names = _dispatch_assignment(index, selector, value, new)
    return edited.with_report(Report(notes=[f"{format_name_list(names)} is set to {json_text}"]))


def _dispatch_assignment(index: Index, selector: str, value: Any, new: bool) -> tuple[Index, list[str]]:
    section, _, key = selector.partition(".")
    # The file's own entries may be called `metadata` or `config`. They take precedence, except over a config.json.
    is_entry = has_top_level_name(index, section) and not (section == "config" and index.config is not None)
    if is_entry or not key:
        return set_entries(index, selector, value, new=new)
    if section == "metadata":
        return set_metadata(index, selector, value, new=new)
    if index.directory:
        for prefix, file_name in _map_file_prefixes(index.directory, index.config or {}).items():
            if selector.startswith(prefix):
                return _set_value_in_file(index, index.directory, file_name, prefix, selector, value, new)
    if section == "config":
        return set_config(index, selector, value, new=new)
    if section == "generation_config" and index.config is not None:
        raise SurgeryError(
            f"{index.label} has no generation_config.json.",
            "Create it with transformers' GenerationConfig.from_model_config(config).save_pretrained(directory).",
        )
    return set_entries(index, selector, value, new=new)


def _map_file_prefixes(directory: DirectoryInfo, config: Mapping[str, Any]) -> dict[str, str]:
    """Return the files that `set` can edit, keyed by their selector prefix.

    The prefix is the stem for a top-level JSON or training file, and `config.COMPONENT` for the config of a component
    without weights.
    """
    model_files = {
        part.directory + name for part in directory.components for name in (part.config_file, *part.weight_files)
    }
    file_names: dict[str, str] = {}
    for file_name in sorted(directory.files.keys() - model_files):
        component, base_name = posixpath.split(file_name)
        stem, suffix = posixpath.splitext(base_name)
        if component:
            if base_name.endswith("config.json") and "/" not in component and component not in config:
                file_names.setdefault(f"config.{component}.", file_name)
        elif (suffix == ".json" and stem != "config") or (suffix in _PICKLE_SUFFIXES and is_training_file(file_name)):
            file_names.setdefault(f"{stem}.", file_name)
    return file_names


def _set_value_in_file(
    index: Index, directory: DirectoryInfo, file_name: str, prefix: str, selector: str, value: Any, new: bool
) -> tuple[Index, list[str]]:
    if file_name.endswith(".json"):
        content = json_files.read_json_object(directory.files[file_name]())
        content, names = set_json_keys(content, prefix, selector, value, new=new, label=index.label)
        directory = directory.with_file(file_name, json_files.dump_json(content))
    else:
        file_index = directory.edited_optimizers.get(file_name) or open_weights_file(directory.files[file_name])
        file_index, names = _set_value_in_pickle(file_index, prefix, selector, value, new)
        if file_name in directory.optimizer_files:  # too large for memory, and later edits may be propagated to it
            directory = replace(directory, edited_optimizers={**directory.edited_optimizers, file_name: file_index})
        else:
            directory = directory.with_file(file_name, render_bytes(writers.plan_file_in_input_format(file_index)))
    record = get_assignment_record(index)
    paths = [name.removeprefix(prefix) for name in names]
    assignments = merge_assignments(record.files.get(file_name, {}), paths, value)
    edited = index.with_changes(replace(record, files={**record.files, file_name: assignments}), directory=directory)
    return edited.with_report(_build_scheduler_report(directory, prefix, paths)), names


def _set_value_in_pickle(
    file_index: Index, prefix: str, selector: str, value: Any, new: bool
) -> tuple[Index, list[str]]:
    """Set `selector` to `value` in `file_index`, and return the edited index and the assigned names.

    The file is nested under `prefix` for the edit, so that errors show the names that the user types.
    """
    edited, names = set_entries(nest_entries(file_index, prefix), selector, value, new=new)
    edited = extract_prefix(edited, prefix[:-1])
    layout = (
        edited.layout
        and file_index.layout
        and replace(edited.layout, pickle_protocol=file_index.layout.pickle_protocol)
    )
    return replace(edited, layout=layout, changes=(), unedited=None, report=Report()), names


def _build_scheduler_report(directory: DirectoryInfo, prefix: str, paths: list[str]) -> Report:
    has_scheduler = not {"scheduler.pt", "scheduler.bin"}.isdisjoint(directory.files)
    if has_scheduler and prefix == "optimizer." and any(path.endswith(".lr") for path in paths):
        return Report(notes=["a scheduler may recompute lr at the next step; set scheduler.base_lrs.* to change that"])
    return Report()
