"""Detects edits that loading could undo through a tie that the input format does not record (Conservation)."""

from collections.abc import Iterator

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tie_inference import TieFinder
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.errors import escape_control_characters, format_option
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.validation.violation import Violation


def find_violations(index: Index) -> Iterator[Violation]:
    """Yield a violation for each edited weight that was bit-identical to a weight that is saved unedited."""
    edited_names, unedited_names = _partition_names_by_edit(index)
    if not edited_names or not unedited_names:
        return
    opened = index.original
    for origins in TieFinder(opened, includes_ambiguous=True).find_tie_groups(edited_names, unedited_names):
        edited_origin = next(origin for origin in origins if origin in edited_names)
        edited = opened.tensors[edited_origin]
        identical_names = [
            unedited_names[origin]
            for origin in origins
            if origin in unedited_names
            and origin != edited_origin
            and opened.tensors[origin].identity is not edited.identity  # the edits have handled a known tie
            and has_same_bytes(opened.tensors[origin].data, edited.data)
        ]
        if identical_names:
            yield _build_tie_violation(index, edited_names[edited_origin], identical_names)


def _partition_names_by_edit(index: Index) -> tuple[dict[str, str], dict[str, str]]:
    """Return the current names of the edited and of the unedited tensors, each by original name."""
    independent_names = index.independent_names
    edited_names = {}
    unedited_names = {}
    for name in index.tensors:
        lineage = index.lineages[name]
        if lineage.original_name is None or lineage.is_duplicate or lineage.original_name in independent_names:
            continue
        if lineage.steps:
            edited_names[lineage.original_name] = name
        else:
            unedited_names[lineage.original_name] = name
    return edited_names, unedited_names


def _build_tie_violation(index: Index, edited_name: str, identical_names: list[str]) -> Violation:
    selector = suggest_selector(identical_names, index.entries)
    return Violation(
        f"{escape_control_characters(edited_name)} is edited and {escape_control_characters(identical_names[0])} is "
        "not, "
        "but they are bit-identical in "
        f"{index.label}, whose format does not record ties. If the model ties them, loading may undo the edit.",
        f"Select {escape_control_characters(selector)} in the same step. If they are not tied, use "
        f"{format_option('independent', selector)}.",
    )
