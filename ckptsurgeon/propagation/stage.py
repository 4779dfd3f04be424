"""The propagation stage, between the edits and a save: it updates everything that depends on the edited weights.

The code for each kind of dependent is imported lazily, which saves 15 ms at the start of most commands.
"""

from dataclasses import replace
from typing import Literal, get_args

from ckptsurgeon.contents.changes import Copied, Removed, Renamed
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, Role
from ckptsurgeon.edits.names.keep_drop import remove_entries
from ckptsurgeon.edits.selection import find_unknown_optimizers
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.folding import format_name_list
lazy from ckptsurgeon.edits.values.quantization_markers import propagate_quantization_markers
lazy from ckptsurgeon.edits.vocabulary.renumbering import update_token_ids
lazy from ckptsurgeon.propagation.config.adapter import propagate_lora_ranks
lazy from ckptsurgeon.propagation.config.stage import propagate_to_configs
lazy from ckptsurgeon.propagation.mirrors.stage import propagate_to_mirrors
lazy from ckptsurgeon.propagation.optimizer.stage import propagate_to_optimizers
lazy from ckptsurgeon.propagation.routers import propagate_to_routers

OptimizerMode = Literal["follow", "reset", "keep"]


def propagate_edits(
    index: Index, as_directory: bool, *, optimizer: str, weights_only: bool, keep_config: bool
) -> Index:
    """Apply the change records of `index` to its routers, mirrors, tokenizers, configs, markers and optimizers.

    Args:
        index: The edited checkpoint.
        as_directory: Whether the output is a directory, and so includes the config and the optimizer files.
        optimizer: An `OptimizerMode`.
        weights_only: Whether to remove all optimizer state.
        keep_config: Whether to accept a config setting that cannot be updated.
    """
    if optimizer not in get_args(OptimizerMode):
        raise SurgeryError(
            f"Invalid optimizer mode {optimizer!r}.", f"Use one of {', '.join(get_args(OptimizerMode))}."
        )
    if index.changes:
        _validate_no_unmarked_placeholders(index)
    if weights_only:
        index = remove_entries(index, dict.fromkeys(find_unknown_optimizers(index)))
    if index.changes:
        index = _propagate_to_models(index, as_directory, keep_config)
    if index.directory and (weights_only or not as_directory):  # the optimizer files are not written
        index = replace(index, directory=replace(index.directory, optimizer_files={}, edited_optimizers={}))
    if weights_only:
        return remove_entries(index, index.roles.find_names(*OPTIMIZER_ROLES))
    if optimizer == "keep" or (optimizer == "follow" and not index.changes) or not _has_optimizer(index):
        return index
    return propagate_to_optimizers(index, reset=optimizer == "reset")


def _propagate_to_models(index: Index, is_directory: bool, keep_config: bool) -> Index:
    if index.has_change(Renamed, Removed, Copied):
        index = propagate_to_routers(index)
    if not index.is_only_cast:
        index = propagate_to_mirrors(index)
    if index.roles.find_names(Role.LORA_FACTOR):
        index = propagate_lora_ranks(index)
    if is_directory and not index.is_only_cast:
        index = update_token_ids(index, keep_config=keep_config)
    if is_directory and index.config is not None:
        index = propagate_to_configs(index, keep_config=keep_config)
    if index.original.roles.quantized:
        index = propagate_quantization_markers(index)
    return index


def _has_optimizer(index: Index) -> bool:
    return bool(index.roles.find_names(*OPTIMIZER_ROLES) or (index.directory and index.directory.optimizer_files))


def _validate_no_unmarked_placeholders(index: Index) -> None:
    """Raise if the output would have DeepSpeed's empty placeholders without the `param_shapes` that identify them."""
    if not index.report.removed or any("param_shapes" in name for name in index.entries):
        return
    placeholders = index.roles.find_names(Role.PLACEHOLDER)
    if placeholders:
        raise SurgeryError(
            f"{format_name_list(placeholders)} in {index.label} are empty placeholders, "
            "as DeepSpeed ZeRO-3 saves for sharded weights.",
            "Pass the directory that contains the *_optim_states.pt files, which store the weights.",
        )
