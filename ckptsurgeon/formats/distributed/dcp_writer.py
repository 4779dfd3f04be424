"""Validating and planning a save as a `torch.distributed.checkpoint` directory."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.directory import DcpDirectoryInfo
from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import TensorNode
from ckptsurgeon.errors import SurgeryError, format_option, format_step
from ckptsurgeon.formats.dcp.file_names import DCP_METADATA, LIGHTNING_VALUES_FILE, is_dcp_file
from ckptsurgeon.formats.dcp.layout import plan_dcp_files
from ckptsurgeon.formats.distributed.file_names import find_dcp_directories, is_dcp_subdirectory
from ckptsurgeon.formats.format import SaveRequest
from ckptsurgeon.formats.huggingface.file_names import CONFIG_FILE, has_weights_files, is_optimizer_file
from ckptsurgeon.formats.huggingface.other_files import OtherFilesPlan
from ckptsurgeon.formats.huggingface.single_file import format_keep_optimizer_advice
from ckptsurgeon.formats.pickles.containers import get_mapping_items
from ckptsurgeon.formats.pickles.nesting import PickleGraph, build_pickle_graph, convert_to_state_dict
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage.local_directories import list_directory, scan_directory
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.storage.writer import Output


def remove_config(index: Index) -> Index:
    """Return `index` without its config, which DCP cannot store.

    The input's other files are retained only if it is a DCP directory whose subdirectories are still in use.
    """
    if index.has_change(ConfigSet):
        raise SurgeryError(
            f"A DCP directory has no config, but the edits change the config of {index.label}.",
            f"Omit {format_option('format', 'dcp')} to save the config.",
        )
    dcp_input = index.directory if isinstance(index.directory, DcpDirectoryInfo) else None
    if dcp_input and "" not in dcp_input.directories and not any(map(_is_in_subdirectory, index.entries)):
        dcp_input = None
    return replace(index, directory=dcp_input, config=None)


def _is_in_subdirectory(name: str) -> bool:
    return is_dcp_subdirectory(name.partition(".")[0])


def plan_directory(index: Index, request: SaveRequest) -> PlannedSave:
    existing_files = scan_directory(request.path).files if os.path.isdir(request.path) else {}
    dcp_input = index.directory if isinstance(index.directory, DcpDirectoryInfo) else None
    _validate_storable_entries(index, dcp_input)
    _validate_destination(index, request, existing_files)
    graph = build_pickle_graph(convert_to_state_dict(index))
    roots = _split_root_by_directory(graph.root, dcp_input)
    with limits.translate_output_limit_errors("Save fewer entries in one checkpoint."):
        dcp_outputs = _plan_checkpoints(index, request, dcp_input, roots, graph.replacements)
    other_files = OtherFilesPlan(index, request)
    outputs = other_files.outputs | dcp_outputs
    directories = {*roots, *find_dcp_directories(existing_files)}
    old_files = [name for name in existing_files if any(is_dcp_file(name, directory) for directory in directories)]
    notes = [f"{note}: {', '.join(names)}" for note, names in other_files.files_by_note.items() if names]
    # Each .metadata is written last, as in torch, so that a partly written checkpoint does not load.
    write_order = sorted(outputs, key=lambda name: name.endswith(DCP_METADATA))
    return PlannedSave(
        request.path,
        {name: outputs[name] for name in write_order},
        [*old_files, *other_files.obsolete],
        notes=notes,
        stores_metadata=False,
        accounted_files=other_files.accounted_files,
    )


def _split_root_by_directory(root: Any, dcp_input: DcpDirectoryInfo | None) -> dict[str, Any]:
    """Split `root` into the root node of each checkpoint, by its directory: "" or "subdirectory/"."""
    if dcp_input and "" not in dcp_input.directories:
        return {f"{key}/": node for key, node in get_mapping_items(root)}
    return {"": {"tensor": root} if isinstance(root, TensorNode) else root}


def _plan_checkpoints(
    index: Index,
    request: SaveRequest,
    dcp_input: DcpDirectoryInfo | None,
    roots: dict[str, Any],
    replacements: dict[int, Any],
) -> dict[str, Output]:
    outputs = {}
    if dcp_input and dcp_input.lightning_keys is not None:
        lightning_values = _select_lightning_values(index, dcp_input, roots[""])
        roots = {"": {key: node for key, node in get_mapping_items(roots[""]) if key not in lightning_values}}
        outputs[LIGHTNING_VALUES_FILE] = zip_file.plan_graph(PickleGraph(lightning_values, replacements))
    for directory, root in roots.items():
        was_flattened = dcp_input.is_flattened.get(directory, {}) if dcp_input else {}
        files = plan_dcp_files(PickleGraph(root, replacements), was_flattened, request.shard_size, index.nbytes)
        outputs |= {directory + name: output for name, output in files.items()}
    return outputs


def _select_lightning_values(index: Index, dcp_input: DcpDirectoryInfo, root: Any) -> dict[Any, Any]:
    """Return the items of `root` for Lightning's file: its keys in the input, and any new non-tensor values."""
    dcp_keys = {*dcp_input.is_flattened[""], *(name.partition(".")[0] for name in index.tensors)}
    lightning_keys = dcp_input.lightning_keys or ()
    return {key: node for key, node in get_mapping_items(root) if key in lightning_keys or key not in dcp_keys}


def _validate_storable_entries(index: Index, dcp_input: DcpDirectoryInfo | None) -> None:
    special_names = [
        name for name, entry in index.entries.items() if isinstance(entry, ValueEntry) and entry.tensor_kind
    ]
    if special_names:
        raise SurgeryError(
            f"DCP stores only plain tensors, which {format_name_list(special_names)} are not.",
            f"Use {format_step('drop', special_names[0])} first, or save as .pth.",
        )
    limits.validate_dimension_count(index.shapes.values())
    if dcp_input is None or "" in dcp_input.directories:
        return
    unassigned_names = [name for name in index.entries if not _is_in_subdirectory(name)]
    if unassigned_names:
        raise SurgeryError(
            f"None of the directory's checkpoints would contain {format_name_list(unassigned_names)}.",
            f"Start each name with one of {', '.join(name[:-1] for name in dcp_input.directories)}.",
        )


def _validate_destination(index: Index, request: SaveRequest, existing_files: Collection[str]) -> None:
    """Raise if the output would have weights that a loader prefers to the new ones, or a stale config or optimizer."""
    path = request.path
    if has_weights_files(existing_files) and not find_dcp_directories(existing_files):
        raise SurgeryError(
            f"{path} contains weights of another format, but the output format is DCP.", "Write to a new directory."
        )
    if request.in_place and index.directory is None:
        raise SurgeryError(
            f"Cannot save {path} in place as DCP: the output does not have the input's DCP directory layout.",
            "Write to a new directory.",
        )
    is_restructured = index.shapes != index.original.shapes or bool(index.report.renamed)
    if index.directory and CONFIG_FILE in index.directory.files and is_restructured and not request.keep_config:
        raise SurgeryError(
            f"The {CONFIG_FILE} in {index.label} may no longer be correct, "
            "and cannot be checked against a DCP directory.",
            f"Use {format_option('keep_config')}, and update it yourself if necessary.",
        )
    invalidates_optimizer = (
        not request.in_place or is_restructured or index.invalidates_optimizer_state(includes_blends=False)
    )
    if existing_files and invalidates_optimizer:
        _validate_no_sibling_optimizer(request)


def _validate_no_sibling_optimizer(request: SaveRequest) -> None:
    """Raise if `request.path` is a model's DCP directory whose parent also contains an optimizer.

    accelerate saves this layout. Editing only the model would make the optimizer state stale.
    """
    parent, directory_name = os.path.split(os.path.abspath(request.path))
    is_model_directory = is_dcp_subdirectory(directory_name) and not directory_name.startswith("optim")
    if request.optimizer == "keep" or not is_model_directory:
        return
    siblings = list_directory(parent)
    optimizers = [
        name for name in siblings if name.startswith("optim") and name[-1] == "/" and is_dcp_subdirectory(name[:-1])
    ]
    optimizers += filter(is_optimizer_file, siblings)
    if optimizers:
        precondition = ", after moving the other copy of the weights out of it" if has_weights_files(siblings) else ""
        raise SurgeryError(
            f"The {optimizers[0]} in the same directory as {request.path} must be updated for this edit.",
            f"Pass the parent directory, {parent}{precondition}. {format_keep_optimizer_advice()}",
        )
