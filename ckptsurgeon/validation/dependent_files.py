"""The Dependents invariant for the other files of a directory, which are copied and not edited."""

import os
from collections.abc import Iterator
from dataclasses import replace

from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.formats.huggingface.file_names import get_weights_family
from ckptsurgeon.formats.huggingface.weights_files import WEIGHTS_SUFFIXES, open_weights_file
from ckptsurgeon.propagation.mirrors.history import EditHistory
from ckptsurgeon.storage.local_directories import list_directory
from ckptsurgeon.storage.paths import get_parent_address
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.validation.violation import PlannedOutput, Violation
lazy from ckptsurgeon.propagation.mirrors.list_order import find_moved_parameters


def iter_retained_file_histories(history: EditHistory, output: PlannedOutput) -> Iterator[tuple[str, EditHistory]]:
    """Yield the name of each tensor file that `output` retains, and `history` extended with its tensors."""
    directory = output.directory
    if directory is None:
        return
    # Known optimizers are propagated. Another weights file of a library is listed in the report as a copy.
    handled = {*directory.optimizer_files, *(path for part in directory.components for path in part.weight_paths)}
    for name, opener in directory.files.items():
        if (
            name in handled
            or get_weights_family(name.rpartition("/")[2])
            or not name.lower().endswith(WEIGHTS_SUFFIXES)
        ):
            continue
        is_retained_in_place = output.request.in_place and "/" not in name and name not in output.files.obsolete_files
        if name not in output.files.outputs and not is_retained_in_place:
            continue
        try:
            file_index = open_weights_file(opener)
        except SurgeryError:  # many .bin files are not checkpoints
            continue
        if any(entry.data.dtype.is_inexact for entry in file_index.tensors.values()):
            yield name, EditHistory(_merge_file_index(history.index, file_index, f"{name}."))


def find_stale_optimizer_file_violations(history: EditHistory, output: PlannedOutput) -> Iterator[Violation]:
    """Yield a violation if `output` overwrites a weights file whose optimizer is in the same directory."""
    path = output.request.path
    if output.format.is_directory or not os.path.isfile(path):
        return
    index = history.index
    # Opening every checkpoint of a run's directory would take too long, so the name must suggest an optimizer.
    for name, opener in list_directory(get_parent_address(path)).items():
        is_candidate = "optim" in name.lower() and name.lower().endswith(WEIGHTS_SUFFIXES)
        if not is_candidate or name == os.path.basename(path) or not _invalidates_optimizer(history):
            continue
        if _has_matching_optimizer_state(opener, set(index.original.shapes.values())):
            yield Violation(
                f"{escape_control_characters(name)}, in the same directory as {path}, "
                "contains optimizer state that matches its weights and would not be updated.",
                "Move that file to another directory, and resume with a new optimizer. "
                "If it belongs to other weights, or to update it manually, "
                f"pass {format_option('optimizer', 'keep')}.",
            )


def _invalidates_optimizer(history: EditHistory) -> bool:
    index = history.index
    if index.invalidates_optimizer_state(includes_blends=False):
        return True
    return bool(find_moved_parameters(history, "", list(index.original.tensors)))


def _has_matching_optimizer_state(opener: FileOpener, weight_shapes: set[Shape]) -> bool:
    """Whether the file of `opener` contains optimizer state with `weight_shapes`, and no other matrices."""
    try:
        file_index = open_weights_file(opener)
    except SurgeryError:
        return False
    state_names = file_index.roles.find_names(Role.OPTIMIZER_STATE)
    matrices = [name for name, shape in file_index.shapes.items() if len(shape) > 1]
    return bool(state_names) and all(
        name in state_names and file_index.shapes[name] in weight_shapes for name in matrices
    )


def _merge_file_index(index: Index, file_index: Index, prefix: str) -> Index:
    """Return `index` as if it had been opened with the entries of `file_index` in a container under `prefix`."""
    entries = {prefix + name: entry for name, entry in file_index.entries.items()}
    file_containers = file_index.layout.containers if file_index.layout else {}
    containers = {
        **(index.original.layout.containers if index.original.layout else {}),
        prefix: Container(None, [], None, None),
        **{prefix + name: container for name, container in file_containers.items()},
    }
    opened = replace(
        index.original,
        entries={**index.original.entries, **entries},
        layout=Layout(containers),
        module_versions={
            **index.original.module_versions,
            **{prefix + name: value for name, value in file_index.module_versions.items()},
        },
        config=None,
    )
    return replace(index, entries={**index.entries, **entries}, unedited=opened)
