"""The set command for the keys of a config, of another JSON file, or of a file's metadata."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.components import with_component_config
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.assignment.targets import expand_selector
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Names
from ckptsurgeon.tensors.dtypes import parse_float_dtype
lazy from ckptsurgeon.contents.assignments import get_assignment_record
lazy from ckptsurgeon.edits.assignment.checks import build_typo_error, validate_key_spelling, validate_value_type


def set_config(index: Index, selector: str, value: Any, *, new: bool) -> tuple[Index, list[str]]:
    """Set the `config.KEY` that `selector` selects. Returns the edited index, and the names that were set."""
    if index.config is None:
        raise SurgeryError(
            f"{index.label} has no config.", "Pass the model's directory, which contains config.json, as the input."
        )
    config, names = set_json_keys(index.config, "config.", selector, value, new=new, label=index.label)
    return index.with_changes(ConfigSet([name.removeprefix("config.") for name in names]), config=config), names


def set_json_keys(
    content: Mapping[str, Any], prefix: str, selector: str, value: Any, *, new: bool, label: str
) -> tuple[dict[str, Any], list[str]]:
    """Set the keys that `selector` selects in a copy of a JSON object.

    Args:
        content: The JSON object.
        prefix: The prefix of its keys in `selector`, such as "config.".
        selector: A name or a pattern.
        value: The value to set.
        new: Whether to allow new keys and changes of type.
        label: The checkpoint's name in messages.

    Returns:
        The edited copy, and the names that were set.
    """
    paths = list(_iter_json_paths(content, prefix))
    names = expand_selector(selector, Names(paths, label), new)
    edited = copy.deepcopy(dict(content))
    for name in names:
        if not new:
            _validate_dtype_name(name, value)
            _validate_key_location(name, paths, label)
        json_value = json.loads(json.dumps(value))
        _set_json_key(edited, name.removeprefix(prefix), json_value, new, f"the {prefix[:-1]} of {label}")
    return edited, names


def set_metadata(index: Index, selector: str, value: Any, *, new: bool) -> tuple[Index, list[str]]:
    """Set the `metadata.KEY` that `selector` selects. Returns the edited index, and the names that were set."""
    names = expand_selector(selector, Names([f"metadata.{key}" for key in index.metadata], index.label), new)
    text = value if isinstance(value, str) else json.dumps(value)
    metadata = {name.removeprefix("metadata."): text for name in names}
    record = get_assignment_record(index)
    record = replace(record, metadata={**record.metadata, **metadata})
    return index.with_changes(record, metadata={**index.metadata, **metadata}), names


def with_config(index: Index, config: Mapping[str, Any]) -> Index:
    """Return `index` with its config replaced. Components retain their configs unless `config` has their sections."""
    if index.has_change(ConfigSet):
        raise SurgeryError(
            f"Replacing the config of {index.label} would discard the steps that set its keys.",
            "Add those values to the new config, and remove the steps.",
        )
    try:
        content = json.loads(json.dumps(dict(config)))
    except (TypeError, ValueError) as error:
        raise SurgeryError(
            f"The config must be a path, or a JSON-serializable dict. Got a {type(config).__name__}: {error}."
        ) from error
    return index.with_changes(
        ConfigSet(), config={**(with_component_config(index, "", content).config or {}), **content}
    )


def _iter_json_paths(content: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Yield `prefix` plus the dotted name of each leaf of the nested dict `content`."""
    for key, child in content.items():
        if child and isinstance(child, dict):
            yield from _iter_json_paths(child, f"{prefix}{key}.")
        else:
            yield prefix + key


def _validate_dtype_name(name: str, value: Any) -> None:
    """Raise if `name` is the config's dtype and `value` is an abbreviation such as "bf16", which libraries reject."""
    if name in ("config.dtype", "config.torch_dtype") and isinstance(value, str):
        full_name = parse_float_dtype(value).name
        if value != full_name:
            raise SurgeryError(
                f"{name} cannot be {value!r}: a config requires the full name {full_name}.",
                "To change the tensors too, use cast.",
            )


def _validate_key_location(name: str, keys: Sequence[str], label: str) -> None:
    """Raise if a loader would ignore the new key `name`, because `keys` has it in a section or under a newer name."""
    parent, _, leaf = name.rpartition(".")
    if name in keys or leaf in ("dtype", "tie_word_embeddings"):  # these two are read at the top level
        return
    suffix = ".dtype" if leaf == "torch_dtype" else f".{leaf}"
    matches = [key for key in keys if key.startswith(f"{parent}.") and key.endswith(suffix)]
    if matches:
        raise build_typo_error(name, label, format_name_list(matches))


def _set_json_key(content: dict[str, Any], path: str, value: Any, new: bool, label: str) -> None:
    *sections, leaf = path.split(".")
    for section in sections:
        if not isinstance(content.get(section), dict):
            raise SurgeryError(f"{label[0].upper()}{label[1:]} has no section {escape_control_characters(section)}.")
        content = content[section]
    if not new:
        validate_key_spelling(leaf, content, label)
        validate_value_type(leaf, content.get(leaf), value)
    content[leaf] = value
