"""Checks for likely mistakes in the arguments of `set`. Its `new` argument disables them."""

import difflib
from collections.abc import Collection
from typing import Any

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step, is_command_line


def validate_value_type(name: str, old_value: Any, value: Any) -> None:
    """Raise if `value` replaces a numeric `old_value` with a string, or a string with a number.

    This happens by accident on the command line: `.5` is not JSON and is read as a string, and `1.20` as 1.2.
    """
    if {type(old_value), type(value)} in ({str, int}, {str, float}):
        text = """'"1.20"'""" if is_command_line.get() else '"1.20"'
        kind, example = ("a string", text) if isinstance(old_value, str) else ("a number", "0.5")
        raise SurgeryError(
            f"{escape_control_characters(name)} is {kind}, but the new value {value!r} is not {kind}.",
            f"Write the value like {example}, or change its type with {format_option('new')}.",
        )


def validate_key_spelling(key: str, existing_keys: Collection[str], label: str) -> None:
    """Raise if `key` is not in `existing_keys` but resembles one of them."""
    if key in existing_keys:
        return
    matches = difflib.get_close_matches(key, existing_keys, n=1, cutoff=0.85)
    if matches:
        raise build_typo_error(key, label, escape_control_characters(matches[0]))


def build_typo_error(name: str, label: str, suggestion: str) -> SurgeryError:
    return SurgeryError(
        f"There is no {escape_control_characters(name)} in {label}. Did you mean {suggestion}?",
        f"To add it anyway, use {format_option('new')}.",
    )


def build_tensor_assignment_error(name: str, *, is_selectable: bool) -> SurgeryError:
    """Build the error for an assignment to `name`, which contains tensors.

    `is_selectable` is false for a tensor that a pickled object stores outside its state_dict.
    """
    advice = (
        f"Use reinit, or {format_step('drop', name)} first."
        if is_selectable
        else "Specify the name of a non-tensor value."
    )
    return SurgeryError(f"{name!r} contains tensors, which `set` cannot modify.", advice)
