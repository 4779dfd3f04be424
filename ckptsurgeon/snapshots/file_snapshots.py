"""Snapshots of checkpoint files: finding a file's store, recording a snapshot, and restoring one."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.changes import RestoredValues, SnapshotContent, SnapshotRestored, ValueChange
from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.contents.tokenizer import find_surplus_tokenizer_files, has_token_ids
from ckptsurgeon.edits.names.keep_drop import keep_selection
from ckptsurgeon.edits.selection import without_training_state
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.formats.huggingface.file_names import is_sharded_state_file, is_training_file
from ckptsurgeon.formats.huggingface.weights_files import attach_training_files
from ckptsurgeon.formats.snapshot.manifests import list_manifest_files
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import get_natural_sort_key
from ckptsurgeon.names.selectors import Selection, Selector
from ckptsurgeon.snapshots.metadata import normalize_metadata
from ckptsurgeon.snapshots.restore import match_recorded_values
from ckptsurgeon.snapshots.retention import validate_snapshot_name
from ckptsurgeon.storage.paths import validate_local_path
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor, as_byte_tensor
lazy from ckptsurgeon.snapshots.store.store import SnapshotStore

_STORE_SUFFIX = ".snapshots"


def get_store_for_index(index: Index, store_directory: str | None) -> SnapshotStore:
    """Return the store in `store_directory`, which defaults to the path of `index` plus `_STORE_SUFFIX`."""
    if store_directory is not None:
        return SnapshotStore(store_directory)
    if index.path is None:
        raise SurgeryError(
            f"{index.label} is not a local file, so it has no default store.",
            f"Specify a store with {format_option('store', 'DIR')}.",
        )
    return SnapshotStore(f"{index.path}{_STORE_SUFFIX}")


def find_store(path: str) -> SnapshotStore:
    """Return the store in the directory `path`, or else the default store of the file `path`, which need not exist."""
    default_directory = os.path.abspath(validate_local_path(path, "a snapshot store")) + _STORE_SUFFIX
    if not list_manifest_paths(path) and os.path.isdir(default_directory):
        return SnapshotStore(default_directory if os.path.isabs(path) else os.path.relpath(default_directory))
    if os.path.isdir(path):
        store = SnapshotStore(path)
        if store.exists():
            return store
    if not os.path.exists(path):
        raise SurgeryError(f"{path} does not exist.", "Check the path.")
    raise SurgeryError(
        f"{path} is not a snapshot store, and its default store, with the suffix {_STORE_SUFFIX}, does not exist.",
        "If it was recorded with --store DIR, pass DIR.",
    )


def list_manifest_paths(path: str) -> list[str]:
    """Return the paths of the manifests in `path`, in natural order. Empty if it is not a readable directory."""
    try:
        file_names = list_manifest_files(path)
    except OSError:
        return []
    return [os.path.join(path, file_name) for file_name in sorted(file_names, key=get_natural_sort_key)]


def create_file_snapshot(
    index: Index,
    name: str,
    store: SnapshotStore,
    *,
    only: Selector | None,
    exclude: Selector | None,
    metadata: Mapping[str, Any] | None,
    compress: bool,
    dry_run: bool,
) -> Report:
    """Record the selected entries of `index` in `store`, as the snapshot `name`."""
    validate_snapshot_name(name, store)
    metadata = normalize_metadata(metadata)
    notes = [f'it replaces an earlier snapshot named "{name}"'] if name in store else []
    selected = keep_selection(index, index.names.select_names(only, exclude))
    if dry_run:
        validate_readable(entry.data for entry in selected.tensors.values())
    else:
        is_complete = only is None and exclude is None
        training_files = _open_training_files(index) if is_complete else {}
        snapshot = Snapshot(
            selected, is_complete, optimizer_state=training_files, file_name=index.file_name, metadata=metadata
        )
        store.write_snapshot(name, snapshot, compress=compress)
    title = f'{index.label} -> snapshot "{name}" in {store.label}'
    return Report(title, list(selected.tensors), notes=notes, dry_run=dry_run)


def restore_file(
    index: Index, snapshot: Snapshot, only: Selector | None, exclude: Selector | None, strength: float
) -> Index:
    """Return a new index in which the selected entries have the values from `snapshot`."""
    is_complete_file_snapshot = snapshot.is_complete and snapshot.get_training_state is None
    if is_complete_file_snapshot and only is None and exclude is None and strength == 1:
        return _restore_complete_file(index, snapshot)
    selection = without_training_state(index, index.names.select_names(only, exclude), with_counters=True)
    non_tensor_values = _find_non_tensor_values(index, snapshot, selection) if strength == 1 else {}
    if non_tensor_values:
        report = Report(notes=[f"{format_name_list(non_tensor_values)} restored too"])
        index = index.with_changes(entries={**index.entries, **non_tensor_values}).with_report(report)
        requested_names: Collection[str] = selection.selected
        if not snapshot.is_complete and only is None:
            requested_names = selection.selected.keys() & snapshot.weights.entries.keys()
        if index.tensors.keys().isdisjoint(requested_names):
            return index
    return _restore_tensors(index, snapshot, selection, strength, strict=only is not None)


def _find_non_tensor_values(index: Index, snapshot: Snapshot, selection: Selection) -> dict[str, ValueEntry]:
    """Return the entries of `snapshot` in `selection` that are tensors neither there nor in `index`."""
    return {
        name: entry
        for name, entry in snapshot.weights.entries.items()
        if isinstance(entry, ValueEntry) and name in selection.selected and name not in index.tensors
    }


def _restore_tensors(index: Index, snapshot: Snapshot, selection: Selection, strength: float, *, strict: bool) -> Index:
    partial_update = PartialUpdate(strength)
    destination = index.as_destination()
    result = match_recorded_values(snapshot, destination, selection, strict=strict)
    if not partial_update.is_full:
        destination.quantized.validate_unquantized_names(result.values, index.label)
        tensor_pairs = {name: (destination.tensors[name], data) for name, data in result.values.items()}
        rounding_note = partial_update.describe_rounding_loss(tensor_pairs)
        if rounding_note:
            result.report.notes.append(rounding_note)
        result.values = {name: partial_update.apply_update(*pair, name) for name, pair in tensor_pairs.items()}
    optimizers = attach_training_files(DirectoryInfo([], {}), _get_recorded_files(snapshot)).optimizer_files
    values = result.convert_value_dtypes()
    source = SnapshotContent(snapshot.weights, optimizers)
    changes = {name: RestoredValues(source, result.matching.sources.get(name, name)) for name in values}
    index = index.with_exclusions(selection, changes_values=True)
    index = index.with_data(values, changes if strength == 1 else ValueChange.BLENDED)
    return index.with_report(replace(result.report, unused=[]))


def _open_training_files(index: Index) -> dict[str, LazyTensor]:
    """Return the bytes of the optimizer, scheduler and tokenizer files of `index`, for `Snapshot.optimizer_state`."""
    if index.directory is None:
        return {}
    if index.directory.edited_optimizers:
        raise SurgeryError(
            f"The edits of {index.label} also change {', '.join(index.directory.edited_optimizers)}.",
            "Save the directory first, and take the snapshot of the saved directory.",
        )
    return {
        name: as_byte_tensor(opener()) for name, opener in index.directory.files.items() if _is_recordable_file(name)
    }


def _is_recordable_file(file_name: str) -> bool:
    """Whether `file_name` depends on the weights: it is training state, or has token ids."""
    return has_token_ids(file_name) or (is_training_file(file_name) and not is_sharded_state_file(file_name))


def _get_recorded_files(snapshot: Snapshot) -> dict[str, ByteSource]:
    """Return the files that `_open_training_files` added to `snapshot`. Empty for a live model's snapshot."""
    if snapshot.get_training_state is not None:
        return {}
    return {
        name: data.source
        for name, data in snapshot.optimizer_state.items()
        if isinstance(data, StoredTensor) and _is_recordable_file(name)
    }


def _restore_complete_file(index: Index, snapshot: Snapshot) -> Index:
    """Return `index` with the names, shapes, dtypes and values that `snapshot` recorded.

    A component that `snapshot` lacks is unchanged. So is the config, if only one of the two is an adapter config.
    """
    recorded = snapshot.weights
    _validate_same_checkpoint(index, snapshot)
    unrecorded_prefixes = _find_unrecorded_prefixes(index, recorded)
    retained_entries = {name: entry for name, entry in index.entries.items() if name.startswith(unrecorded_prefixes)}
    entries = {**recorded.entries, **retained_entries}

    recorded_files = _get_recorded_files(snapshot)
    restored_file_names = list(recorded_files)
    config = _merge_recorded_config(index, recorded, unrecorded_prefixes)
    if config is not None:
        restored_file_names += [part.config_file for part in list_components(index)]
    directory_info = index.directory
    if directory_info:
        parts = [replace(part, original_prefix=part.prefix) for part in directory_info.components]
        directory_info = replace(attach_training_files(directory_info, recorded_files), components=parts)
        directory_info = directory_info.without_files(
            find_surplus_tokenizer_files(directory_info.files, recorded_files)
        )

    restored = replace(
        index,
        entries=entries,
        layout=recorded.layout,
        has_saved_order=recorded.has_saved_order,
        module_versions=recorded.module_versions,
        metadata=recorded.metadata,
        config=index.config if config is None else config,
        directory=directory_info,
        changes=(),
        unedited=None,
    )
    replaced_index = index.restore_record.replaced_index if index.restore_record else index.original
    report = Report(written=list(recorded.tensors), removed=[name for name in index.entries if name not in entries])
    return restored.with_changes(SnapshotRestored(replaced_index, restored_file_names)).with_report(report)


def _validate_same_checkpoint(index: Index, snapshot: Snapshot) -> None:
    recorded = snapshot.weights
    if snapshot.file_name != index.file_name and recorded.entries.keys().isdisjoint(index.entries):
        raise SurgeryError(
            f"The {recorded.label} was taken of {snapshot.file_name}, and has no name in common with {index.label}.",
            f"Check {format_option('store', 'DIR')}. To recover the recorded file, convert its manifest in the store.",
        )


def _find_unrecorded_prefixes(index: Index, recorded: Index) -> tuple[str, ...]:
    """Return the name prefix, with its trailing dot, of each model in `index` that `recorded` lacks."""
    prefixes = [part.prefix for part in list_components(index) if part.prefix]
    return tuple(prefix for prefix in prefixes if prefix[:-1] not in recorded.names.paths)


def _merge_recorded_config(
    index: Index, recorded: Index, unrecorded_prefixes: Collection[str]
) -> dict[str, Any] | None:
    """Return the recorded config, plus the current configs of the models under `unrecorded_prefixes`.

    Returns None unless both indexes have a config, and both configs or neither are adapter configs.
    """
    if index.config is None or recorded.config is None:
        return None
    if ("peft_type" in index.config) != ("peft_type" in recorded.config):
        return None
    retained_configs = {key: value for key, value in index.config.items() if f"{key}." in unrecorded_prefixes}
    return {**recorded.config, **retained_configs}
