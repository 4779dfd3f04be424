"""The entry points of optimizer propagation, which cover all optimizers of a checkpoint."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ckptsurgeon.contents.changes import SnapshotRestored
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors import samples
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, Role
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer, find_optimizer_prefix, find_optimizers
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.names.conventions import is_master_weight_name
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.state_keys import is_moment_key, is_weight_copy
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.propagator import OptimizerPropagator, ParameterMappingCache
from ckptsurgeon.tensors.lazy import LazyTensor

_MAX_COMPARED_WEIGHTS = 256  # per state tensor


def propagate_to_optimizers(index: Index, *, reset: bool) -> Index:
    """Apply the edits to the optimizers among the entries of `index` and in the other files of its directory.

    With `reset`, their state is reinitialized.
    """
    mappings = ParameterMappingCache(index)
    result = _propagate_to_file(mappings, index, None, reset)
    directory = index.directory
    if directory is None:
        return result
    edited_files = dict(directory.edited_optimizers)
    for file_name, open_file in directory.optimizer_files.items():
        if not reset and not _may_affect_file(index, file_name):
            continue
        file_index = edited_files.get(file_name) or open_file()
        updated_index = _propagate_to_file(mappings, file_index, file_name, reset)
        if updated_index.entries is not file_index.entries:
            edited_files[file_name] = updated_index
        result = result.with_report(Report(notes=updated_index.report.notes))
    return replace(result, directory=replace(directory, edited_optimizers=edited_files))


def describe_misaligned_optimizers(index: Index) -> list[str]:
    """Describe each optimizer whose state cannot be aligned with the weights, for `check`."""
    indexes_by_file = {"": index}
    if index.directory:
        indexes_by_file |= {file_name: open_file() for file_name, open_file in index.directory.optimizer_files.items()}
        indexes_by_file |= index.directory.edited_optimizers
    mappings = ParameterMappingCache(replace(index, changes=(), unedited=None))
    problems = []
    for file_name, file_index in indexes_by_file.items():
        for optimizer in find_optimizers(file_index.entries):
            propagator = OptimizerPropagator(mappings, file_index, optimizer, file_name or None)
            try:
                propagator.validate_alignment()
            except OptimizerPropagationError as cause:
                problems.append(f"{propagator.display_name} does not match the weights: {cause}")
    return problems


def _propagate_to_file(mappings: ParameterMappingCache, file_index: Index, file_name: str | None, reset: bool) -> Index:
    index = mappings.index
    optimizers = find_optimizers(file_index.entries)
    _validate_no_unrecognized_state(index, file_index, file_name, {optimizer.prefix for optimizer in optimizers}, reset)
    for optimizer in optimizers:
        optimizer = optimizer._replace(weight_copy_keys=_find_weight_copy_keys(optimizer, index.original))
        file_index = OptimizerPropagator(mappings, file_index, optimizer, file_name).propagate_changes(reset=reset)
    return file_index


def _may_affect_file(index: Index, file_name: str) -> bool:
    """Whether an optimizer file must be read. A cast does not affect it, nor does a restore that includes it."""
    changes = [
        change for change in index.changes if not (isinstance(change, SnapshotRestored) and file_name in change.files)
    ]
    return not replace(index, changes=changes).is_only_cast


def _validate_no_unrecognized_state(
    index: Index, file_index: Index, file_name: str | None, optimizer_prefixes: Collection[str], reset: bool
) -> None:
    """Raise if the edits invalidate state that is not in torch's `state_dict` format, such as a pickled optimizer."""
    names = [
        name
        for name in file_index.roles.find_names(*OPTIMIZER_ROLES)
        if find_optimizer_prefix(name, optimizer_prefixes) is None
        and not name.endswith(".step")  # a step count is valid for any shape
    ]
    if not names:
        return
    untied_names = (name for name in names if name in index.tensors and not index.tensors[name].tie)
    if not file_name and any(index.lineages[name].steps for name in untied_names):
        return  # the user edits this state by name
    if reset or index.invalidates_optimizer_state(includes_blends=any(map(is_master_weight_name, names))):
        raise SurgeryError(
            f"Cannot apply this edit to {file_name or format_name_list(names, 1)} in {index.label}: "
            "it is optimizer state that is not in the format of torch's state_dict.",
            f"Remove it with {format_option('weights_only')}. "
            f"To update it manually, pass {format_option('optimizer', 'keep')}.",
        )


def _find_weight_copy_keys(optimizer: SavedOptimizer, original: Index) -> frozenset[str]:
    """Find the unknown state keys whose largest tensor is close to a weight of `original`."""
    tensors_by_key: dict[str, list[LazyTensor]] = defaultdict(list)
    for entries in optimizer.state.values():
        for key, entry in entries.items():
            if isinstance(entry, TensorEntry) and entry.data.dtype.kind == "float" and entry.data.size > 1:
                tensors_by_key[key].append(entry.data)
    unknown_keys = [key for key in tensors_by_key if not is_moment_key(key) and not is_weight_copy(key)]
    largest_tensors = {key: max(tensors_by_key[key], key=lambda data: data.size) for key in unknown_keys}
    return frozenset(key for key, data in largest_tensors.items() if _is_close_to_any_weight(data, original))


def _is_close_to_any_weight(state: LazyTensor, original: Index) -> bool:
    weights = [
        entry.data
        for name, entry in original.tensors.items()
        if entry.data.shape == state.shape
        and entry.data.dtype.kind == "float"
        and original.roles[name] in (Role.WEIGHT, Role.LORA_FACTOR)
    ]
    state_sample = samples.read_sample(state)
    return any(
        samples.are_samples_close(samples.read_sample(weight), state_sample)
        for weight in weights[:_MAX_COMPARED_WEIGHTS]
    )
