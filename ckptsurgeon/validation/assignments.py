"""Verifies that each value assigned with `set` is present in the planned output, as part of Conservation."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptsurgeon.contents.assignments import get_assignment_record, locate_assignments
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.object_paths import has_expected_value, resolve_path_prefix
from ckptsurgeon.errors import escape_control_characters, format_option
from ckptsurgeon.formats.huggingface.weights_files import open_weights_file
from ckptsurgeon.formats.pickles.nesting import PickleGraph, build_pickle_graph, convert_to_state_dict
from ckptsurgeon.formats.pickles.rendering import render_bytes
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.validation.violation import PlannedOutput, Violation

_COLLISION_SUFFIX = re.compile(r"~[0-9]+(?=\.|$)")  # distinguishes entries that have the same dotted name


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    """Yield a violation for the assigned paths that would not resolve to their values in `output`."""
    if output is None:
        return
    record = get_assignment_record(index)
    assignments = locate_assignments(index)
    if assignments:
        graph = build_pickle_graph(index if _can_store_objects(output) else convert_to_state_dict(index))
        names = _find_unassigned_paths(graph, assignments, is_bare=_is_single_value_checkpoint(index))
        if names:
            yield Violation(
                f"The value that was set for {format_name_list(names)} would not be in {output.request.path}.",
                "Only a torch file stores the attributes of a pickled model: save as .pth, or remove the `set` step.",
            )
    if record.metadata and not output.files.stores_metadata:
        yield Violation(
            f"{output.request.path} has no storage for the metadata {format_name_list(record.metadata)} that was set.",
            "Save as a new .safetensors or .pth file.",
        )
    for file_name, file_assignments in record.files.items():
        yield from _find_file_violations(index, output, file_name, file_assignments)


def _can_store_objects(output: PlannedOutput) -> bool:
    return output.format.option != "dcp" and not output.format.name.startswith("safetensors")


def _is_single_value_checkpoint(index: Index) -> bool:
    return index.layout is not None and index.layout.is_bare and index.entries.keys() == {"value"}


def _find_file_violations(
    index: Index, output: PlannedOutput, file_name: str, assignments: Mapping[str, Any]
) -> Iterator[Violation]:
    planned_file = output.files.outputs.get(file_name)
    if planned_file is None:
        yield Violation(
            f"{format_name_list(assignments)} was set in {escape_control_characters(file_name)}, "
            f"which {output.request.path} would not contain.",
            f"Save the whole directory to a path that ends with a /, without {format_option('weights_only')}.",
        )
        return
    paths = _find_unassigned_paths(_read_object_graph(index, file_name, planned_file), assignments)
    if paths:
        yield Violation(
            f"Another edit overrides the value that was set for {format_name_list(paths)} in "
            f"{escape_control_characters(file_name)}.",
            "Save the other edits first, and then set the value in their output.",
        )


def _read_object_graph(index: Index, file_name: str, planned_file: Output) -> PickleGraph:
    """Return the object graph of `file_name`. It is parsed from `planned_file`, unless it is an edited optimizer."""
    if index.directory and file_name in index.directory.edited_optimizers:
        return build_pickle_graph(index.directory.edited_optimizers[file_name])
    source = MemoryBytes(render_bytes(planned_file), file_name)
    if file_name.endswith(".json"):
        return PickleGraph(json_files.read_json_object(source))
    return build_pickle_graph(open_weights_file(lambda: source))


def _find_unassigned_paths(graph: PickleGraph, assignments: Mapping[str, Any], *, is_bare: bool = False) -> list[str]:
    root = {"value": graph.root} if is_bare else graph.root
    return [
        path
        for path, value in assignments.items()
        if not _path_resolves_to_value(PickleGraph(root, graph.replacements), path, value)
    ]


def _path_resolves_to_value(graph: PickleGraph, path: str, expected: Any) -> bool:
    """Whether `path` resolves to `expected` in `graph`. A key that is both item and attribute must match in both."""
    path_variants = {path, _COLLISION_SUFFIX.sub("", path)}
    results = [
        result for variant in path_variants for result in resolve_path_prefix(graph.root, variant, graph.replacements)
    ]
    matches_by_keys: dict[tuple[Any, ...], bool] = {}
    for members, unresolved in results:
        if unresolved:
            continue
        keys = tuple(member.key for member in members)
        matches_by_keys[keys] = matches_by_keys.get(keys, True) and has_expected_value(members[-1], expected)
    return any(matches_by_keys.values())
