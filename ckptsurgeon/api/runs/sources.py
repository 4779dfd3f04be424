"""Converting a store, a run's directory or a list of checkpoints to a `Run`."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.runs.directory import list_run_files
from ckptsurgeon.api.runs.names import is_alias, is_final_alias, parse_counters
from ckptsurgeon.api.runs.ordering import COUNTER_KEYS, Candidate, StepOrder, order_by_counters, order_by_names
from ckptsurgeon.api.sources import Source, as_index, as_watched_index, is_model
from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.run import Run, RunCheckpoint
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.snapshot.manifests import get_manifest_file_name
from ckptsurgeon.names.segments import get_natural_sort_key
from ckptsurgeon.snapshots.file_snapshots import list_manifest_paths
from ckptsurgeon.snapshots.retention import INITIAL_SNAPSHOT_NAME
from ckptsurgeon.storage.paths import as_path, get_address_path, is_remote, redact_address
lazy from ckptsurgeon.snapshots.store.store import SnapshotStore

type RunSources = Source | Iterable[Source]
"""A store's path or a `SnapshotManager`, a run's directory, or several checkpoints."""

_LIST_LABEL = "the given list"


def find_run(sources: RunSources | CheckpointBase | Sequence[CheckpointBase]) -> Run:
    """Return the checkpoints of `sources` in step order. Raise if there are fewer than two, or the order is unclear."""
    is_collection = isinstance(sources, Iterable) and not isinstance(sources, (str, Mapping)) and not is_model(sources)
    source_list: list[Any] = list(sources) if is_collection else [sources]  # type: ignore[arg-type]
    if not source_list:
        raise _build_short_run_error(_LIST_LABEL)
    run = expand_run(source_list[0]) if len(source_list) == 1 else _order_list(source_list)
    if run is None:
        path = get_source_path(source_list[0])
        raise _build_short_run_error(path if path and os.path.isdir(path) else as_index(source_list[0]).label)
    if len(run.checkpoints) < 2:
        raise _build_short_run_error(run.label)
    return run


def _build_short_run_error(label: str) -> SurgeryError:
    return SurgeryError(
        f"A run needs at least two checkpoints, but {label} has fewer.",
        "Pass a snapshot store, a local directory of numbered checkpoints, or several checkpoints.",
    )


def expand_run(source: object) -> Run | None:
    """Return the run in a manager, a store or a directory of checkpoints, or None if `source` is none of those."""
    # The manager's module imports torch. If that has not happened, `source` is no manager.
    manager_module = sys.modules.get("ckptsurgeon.api.snapshot_manager")
    if manager_module is not None and isinstance(source, manager_module.SnapshotManager):
        return _order_manager(source)
    if not isinstance(source, (str, os.PathLike)) or not os.path.isdir(as_path(source)):
        return None
    path = as_path(source)
    return _order_store(path) if list_manifest_paths(path) else _order_directory(path)


def get_source_path(source: object) -> str | None:
    """Return the path or address of `source`, or None if it is in memory."""
    if isinstance(source, CheckpointBase):
        return as_index(source).path
    return as_path(source) if isinstance(source, (str, os.PathLike)) else None


def _order_manager(manager: Any) -> Run:
    checkpoints = [RunCheckpoint(name, partial(lambda name: as_index(manager[name]), name)) for name in manager]
    return _order_snapshots("the given SnapshotManager", checkpoints, manager.get_metadata)


def _order_store(directory: str) -> Run:
    metadata_by_name = {header.name: header.metadata for header in SnapshotStore(directory).read_headers()}
    checkpoints = []
    for name in metadata_by_name:
        path = os.path.join(directory, get_manifest_file_name(name))
        checkpoints.append(RunCheckpoint(name, partial(as_index, path), path))
    return _order_snapshots(directory, checkpoints, metadata_by_name.__getitem__)


def _order_snapshots(
    label: str, checkpoints: Sequence[RunCheckpoint], get_metadata: Callable[[str], Mapping[str, Any]]
) -> Run:
    """Sort by the steps in the metadata or in the names. Without steps, `checkpoints` stay in the order taken."""
    initial = []
    candidates = []
    for checkpoint in checkpoints:
        if checkpoint.label == INITIAL_SNAPSHOT_NAME:
            initial.append(checkpoint._replace(is_initial=True))
        else:
            counters = partial(_select_counters, get_metadata(checkpoint.label))
            candidates.append(Candidate(checkpoint.label, checkpoint, counters, is_snapshot=True))
    order = order_by_counters(candidates) or order_by_names(candidates) or _keep_order(candidates)
    return _build_run(label, order._replace(checkpoints=initial + order.checkpoints))


def _order_directory(path: str) -> Run | None:
    files = list_run_files(path)
    if len(files.names) < 2:
        return None
    candidates = [_build_candidate(name, os.path.join(files.directory, name), name) for name in files.names]
    order = order_by_names(candidates) or order_by_counters(candidates)
    if order is None:
        raise SurgeryError(
            f"The order of the checkpoints in {path} is ambiguous: neither their names, such as {files.names[0]} and "
            f"{files.names[1]}, nor their contents give each one a step.",
            "Pass them as a list, oldest first.",
        )
    return _build_run(path, order, files.other_names)


def _order_list(sources: Sequence[Source]) -> Run:
    paths = list(map(get_source_path, sources))
    candidates = [
        _build_candidate(name, source, f"#{index}")
        for index, (name, source) in enumerate(zip(_get_list_names(paths), sources, strict=True))
    ]
    order = order_by_names(candidates) or _order_after_base(candidates) or order_by_counters(candidates)
    if order is None:
        _validate_given_order(candidates)
        order = _keep_order(candidates)
    order = _append_final_alias(order, candidates[-1])
    label = f"{order.checkpoints[0].label} .. {order.checkpoints[-1].label}" if all(paths) else _LIST_LABEL
    return _build_run(label, order)


def _order_after_base(candidates: Sequence[Candidate]) -> StepOrder | None:
    """Sort a list whose first checkpoint has no step, such as the pretrained model."""
    base, *others = candidates
    order = None if is_alias(base.name) else order_by_names(others)
    return order and order._replace(checkpoints=[base.checkpoint, *order.checkpoints])


def _append_final_alias(order: StepOrder, last_candidate: Candidate) -> StepOrder:
    """Add the `unordered` alias of a list to its end. A list's checkpoints are never skipped for an unknown step."""
    for alias in order.unordered:
        if alias is not last_candidate or not is_final_alias(alias.name):
            raise SurgeryError(
                f"The position of {alias.checkpoint.label} in the run is ambiguous: it has no step.",
                "Omit it, or put the step in its name, as the other names have it.",
            )
    return StepOrder(order.checkpoints + [alias.checkpoint for alias in order.unordered], order.unit, order.duplicates)


def _validate_given_order(candidates: Sequence[Candidate]) -> None:
    """Raise if numbered names are in alphabetical order only, as when a shell puts `10_b` before `9_a`."""
    names = [candidate.name for candidate in candidates if parse_counters(candidate.name)]
    if names == sorted(names) and names != sorted(names, key=get_natural_sort_key):
        raise SurgeryError(
            f"The order of {names[0]} .. {names[-1]} is ambiguous: their names do not show which number is the step.",
            "Pass them oldest first, or put the step in each name, as in step-100.",
        )


def _keep_order(candidates: Sequence[Candidate]) -> StepOrder:
    return StepOrder([candidate.checkpoint for candidate in candidates])


def _build_run(label: str, order: StepOrder, other_names: Sequence[str] = ()) -> Run:
    skipped = [f"{alias.name} (its {order.unit} is already in the run)" for alias in order.duplicates]
    skipped += [f"{alias.name} (its {order.unit} is unknown)" for alias in order.unordered]
    skipped += [f"{name} (not in the numbered series)" for name in other_names]
    return Run(label, order.checkpoints, order.unit, skipped)


def _get_list_names(paths: Sequence[str | None]) -> list[str]:
    """Return `paths` relative to their common directory. A model or a dict after the files is the run's last state."""
    absolute_paths = {
        path: os.path.abspath(os.sep + get_address_path(path) if is_remote(path) else path) for path in paths if path
    }
    if not absolute_paths:
        return [""] * len(paths)
    root = os.path.commonpath(map(os.path.dirname, absolute_paths.values()))
    names = [os.path.relpath(absolute_paths[path], root) if path else "" for path in paths]
    return [*names[:-1], names[-1] or "last"]


def _build_candidate(name: str, source: Source, default_label: str) -> Candidate:
    path = get_source_path(source)
    label = default_label if path is None else redact_address(path)
    checkpoint = RunCheckpoint(label, partial(as_watched_index, source), path)
    return Candidate(name, checkpoint, partial(_read_counters, source))


def _read_counters(source: Source) -> dict[str, int]:
    entries = as_index(source).original.entries
    return _select_counters({name: entry.node for name, entry in entries.items() if isinstance(entry, ValueEntry)})


def _select_counters(values: Mapping[str, Any]) -> dict[str, int]:
    return {key: values[key] for key in COUNTER_KEYS if type(values.get(key)) is int}
