"""Validating a save of one weights file against the other files in its directory, which that save cannot update."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.formats.format import SaveRequest
from ckptsurgeon.formats.huggingface.file_names import (
    CONFIG_FILE,
    WeightsName,
    get_weights_family,
    is_optimizer_file,
    is_shard_index,
    is_sharded_state_file,
)
from ckptsurgeon.formats.huggingface.weights_files import open_weights_file
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.names.conventions import is_token_embedding
from ckptsurgeon.storage.local_directories import list_directory
from ckptsurgeon.storage.paths import get_address_path, get_parent_address, is_remote
from ckptsurgeon.storage.planned_save import is_existing_output
from ckptsurgeon.tensors.lazy import Shape
lazy from ckptsurgeon.storage.remote.reading import list_remote_directory

_SHARD_NAME = re.compile(r"(?P<stem>.+)-[0-9]+-of-[0-9]+(?P<suffix>(?:\.\w+)+)")


def validate_sibling_files(index: Index, request: SaveRequest) -> list[str]:
    """Raise if replacing `request.path` would make a config, shard index or training state in its directory stale.

    Returns notes for the report.
    """
    name = os.path.basename(get_address_path(request.path))
    family = get_weights_family(name)
    is_deepspeed_file = name.endswith("model_states.pt")
    if not (family or is_deepspeed_file or _SHARD_NAME.fullmatch(name)) or not is_existing_output(request.path):
        return []
    directory = get_parent_address(request.path)
    siblings = list_remote_directory(directory) if is_remote(directory) else list_directory(directory)
    _validate_sharded_state(index, request, siblings)
    if is_deepspeed_file:
        return []
    old_shapes = _read_shapes(siblings.get(name)) or index.shapes
    if old_shapes.keys() != index.shapes.keys():
        _validate_no_shard_index(request, name, siblings)
    is_restructured = old_shapes != index.shapes or (request.in_place and bool(index.report.renamed))
    if is_restructured or _has_edited_token_rows(index):
        _validate_no_config(request, family, siblings)
    _validate_optimizer_state(index, request, siblings, is_restructured=is_restructured)
    if CONFIG_FILE in siblings and index.was_cast and not request.keep_config:
        return [
            f"the {CONFIG_FILE} in the same directory is unchanged; to update its dtype too, "
            "pass the directory instead of the file"
        ]
    return []


def _has_edited_token_rows(index: Index) -> bool:
    """Whether a shape edit, such as a permutation, may have changed the token ids in the config and the tokenizer."""
    return any(is_token_embedding(name) and any(map(callable, index.lineages[name].steps)) for name in index.tensors)


def _validate_sharded_state(index: Index, request: SaveRequest, siblings: Collection[str]) -> None:
    state_names = list(filter(is_sharded_state_file, siblings))
    if request.optimizer == "keep" or not state_names:
        return
    # Unless the save is in place, the state belongs to other weights.
    if not request.in_place or invalidates_master_weights(index):
        raise SurgeryError(
            f"{escape_control_characters(state_names[0])} contains master copies of the weights in {request.path}. "
            "Resuming would undo the edit.",
            f"Use {format_option('optimizer', 'keep')}, and resume from the weights alone, "
            "as with DeepSpeed's load_checkpoint(..., load_module_only=True).",
        )


def _validate_no_shard_index(request: SaveRequest, name: str, siblings: Collection[str]) -> None:
    shard = _SHARD_NAME.fullmatch(name)
    if shard is None:
        return
    weights_name = WeightsName.from_file_name(shard["stem"] + shard["suffix"])
    if any(is_shard_index(sibling) and WeightsName.from_file_name(sibling) == weights_name for sibling in siblings):
        raise SurgeryError(
            f"{request.path} is one shard, "
            "and the shard index in its directory would no longer match its tensor names.",
            _format_directory_advice(request),
        )


def _validate_no_config(request: SaveRequest, family: str | None, siblings: Collection[str]) -> None:
    config_file = ADAPTER_CONFIG if family == "adapter_model" else CONFIG_FILE
    if config_file in siblings and not request.keep_config:
        raise SurgeryError(
            f"The {config_file} in the same directory as {request.path} must be updated for this edit.",
            f"{_format_directory_advice(request)} If it is still correct, use {format_option('keep_config')}.",
        )


def _validate_optimizer_state(
    index: Index, request: SaveRequest, siblings: Collection[str], *, is_restructured: bool
) -> None:
    optimizer_names = list(filter(is_optimizer_file, siblings))
    if request.optimizer == "keep" or not optimizer_names:
        return
    if not request.in_place or is_restructured or index.invalidates_optimizer_state(includes_blends=False):
        raise SurgeryError(
            f"The {optimizer_names[0]} in the same directory as {request.path} must be updated for this edit.",
            f"{_format_directory_advice(request)} {format_keep_optimizer_advice()}",
        )


def _format_directory_advice(request: SaveRequest) -> str:
    return f"Pass the directory, {get_parent_address(request.path)}, instead of the file."


def format_keep_optimizer_advice() -> str:
    return f"To update it yourself, use {format_option('optimizer', 'keep')}."


def _read_shapes(opener: FileOpener | None) -> dict[str, Shape]:
    with suppress(SurgeryError):  # a corrupt file may be replaced with any tensors
        return open_weights_file(opener).shapes if opener else {}
    return {}


def invalidates_master_weights(index: Index) -> bool:
    """Whether the edits of `index` changed the weights other than by casting them."""
    return bool(index.restore_record or index.report.renamed) or index.invalidates_optimizer_state(includes_blends=True)
