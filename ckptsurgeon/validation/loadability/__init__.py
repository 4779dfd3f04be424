"""Loadability: the model's library loads the output without missing, ignored or misshapen tensors.

`from_pretrained` only logs a warning when it randomly initializes a missing tensor or discards a stored one. So the
config's model is built and compared with the checkpoint. That takes seconds, and edits of values skip it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.propagation.stage import propagate_edits
from ckptsurgeon.validation.violation import PlannedOutput, Violation
lazy from ckptsurgeon.contents.json_encoding import detect_encoding, find_library_json_files
lazy from ckptsurgeon.contents.json_limits import read_json_bytes
lazy from ckptsurgeon.propagation.config.model_edit import ModelEdit
lazy from ckptsurgeon.validation.loadability.adapters import find_adapter_violations, find_stale_adapter_violations
lazy from ckptsurgeon.validation.loadability.model import (
    find_introduced_violations,
    find_model_problems,
    find_restored_snapshot_violations,
)
lazy from ckptsurgeon.validation.loadability.tokenizer import find_ids_without_rows, find_tokenizer_violations


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    if output is None:
        yield from _find_json_violations(index)
        violations = list(_find_all_violations(index))
        yield from violations or _find_edit_violations(index)
    elif output.format.is_directory and not output.request.keep_config:
        yield from _find_edit_violations(index)


def validate_edits(index: Index) -> None:
    """Raise if the edits make a directory unloadable. `index` has its configs propagated."""
    for violation in _find_edit_violations(index):
        raise SurgeryError(violation.problem, violation.advice)


@contextmanager
def prefer_config_error(index: Index, *, checks_config: bool) -> Iterator[None]:
    """If the block raises and the config does not match the edits in `index`, raise the config error instead.

    An optimizer's state is matched to the config's model, so a wrong config first shows as state that does not match.
    """
    try:
        yield
    except SurgeryError:
        if checks_config and index.changes and index.config is not None:
            validate_edits(propagate_edits(index, True, optimizer="keep", weights_only=True, keep_config=False))
        raise


def _find_json_violations(index: Index) -> Iterator[Violation]:
    """Yield a violation for each library JSON file in the directory of `index` that is invalid or not plain UTF-8."""
    if index.directory is None:
        return
    for name in find_library_json_files(index.directory):
        source = index.directory.files[name]()
        try:
            json.loads(read_json_bytes(source))
        except (ValueError, RecursionError) as error:
            yield Violation(f"{escape_control_characters(name)} is not valid JSON: {error}")
            continue
        encoding = detect_encoding(source)
        if encoding != "utf-8":
            description = "starts with a byte order mark (BOM)" if encoding == "utf-8-sig" else f"is {encoding.upper()}"
            yield Violation(
                f"{escape_control_characters(name)} {description}, "
                "but its library reads only plain UTF-8; `convert` rewrites it"
            )


def _find_all_violations(index: Index) -> Iterator[Violation]:
    """Yield the violations of each model in `index`, whether or not an edit caused them."""
    for part in list_components(index):
        model = get_component_index(index, part.prefix)
        if model.config is None or "peft_type" in model.config:
            continue
        location = f"{part.prefix[:-1]}: " if part.prefix else ""
        problems = find_model_problems(model)
        problems += find_ids_without_rows(model, index.directory.files if index.directory else {}, part.directory)
        yield from (Violation(location + problem) for problem in problems)


def _find_edit_violations(index: Index) -> Iterator[Violation]:
    """Yield the violations that the edits of `index` introduced."""
    if not index.changes or index.config is None:
        return
    for part in list_components(index):
        edit = ModelEdit(index, part)
        if edit.after.config is None or not edit.after.entries:
            continue
        if "peft_type" in edit.after.config:
            yield from find_adapter_violations(edit) if edit.changes_structure else ()
            continue
        if index.restore_record:
            yield from find_restored_snapshot_violations(edit)
        if edit.changes_structure:
            yield from find_introduced_violations(edit)
            yield from find_stale_adapter_violations(edit)
        # This runs last, because its advice (`keep_config`) disables the other checks.
        yield from find_tokenizer_violations(edit)
