"""Matching a snapshot's values to a destination. This step is shared by restoring a file and restoring a model."""

from collections.abc import Callable

from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.edits.value_transfer.planning import TransferPlan, plan_transfer
from ckptsurgeon.errors import SurgeryError, format_option, issue_warning
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.selectors import Selection


def match_recorded_values(
    snapshot: Snapshot,
    destination: Destination,
    selection: Selection,
    *,
    strict: bool,
    custom_load: Callable[[TransferPlan], None] | None = None,
) -> TransferPlan:
    """Return the transfer of the values in `snapshot` to the selected tensors of `destination`.

    A selected tensor that a partial snapshot did not record raises an error if `strict`, and is skipped otherwise.
    """

    def narrow_selection(pending_transfer: TransferPlan, selection: Selection) -> Selection:
        selection = _exclude_changed_buffers(pending_transfer, selection)
        return selection if snapshot.is_complete else _select_recorded_names(pending_transfer, selection, strict)

    result = plan_transfer(
        snapshot.restorable_index,
        destination,
        selection,
        swap_prefix=False,
        narrow=narrow_selection,
        custom_load=custom_load,
    )
    result.report.unused = list(result.get_unmatched_shapes())
    return result


def _exclude_changed_buffers(pending_transfer: TransferPlan, selection: Selection) -> Selection:
    """Remove from `selection` the non-persistent buffers that the model has added or resized since the snapshot."""
    source_names = pending_transfer.matching.sources
    destination = pending_transfer.destination
    selected = dict(selection.selected)
    for name in destination.non_persistent:
        if name not in selected:
            continue
        if name not in source_names:
            del selected[name]
            continue
        recorded_shape = pending_transfer.source.tensors[source_names[name]].data.shape
        current_shape = destination.tensors[name].shape
        if recorded_shape != current_shape:
            del selected[name]
            pending_transfer.report.skipped[name] = "a non-persistent buffer that has changed its shape"
            issue_warning(
                f"{name} is a non-persistent buffer that has changed its shape from {tuple(recorded_shape)} to "
                f"{tuple(current_shape)}, so it is not restored."
            )
    return Selection(selected, selection.excluded)


def _select_recorded_names(pending_transfer: TransferPlan, selection: Selection, strict: bool) -> Selection:
    """Return the part of `selection` that a partial snapshot recorded.

    Raises if that part is empty, or if `strict` is set and a required tensor was not recorded.
    """
    source = pending_transfer.source
    destination = pending_transfer.destination
    source_names = pending_transfer.matching.sources
    ties = destination.get_ties(selection.selected)
    recorded = {}
    missing_names = []
    for name, match_kind in selection.selected.items():
        if name in source.names.paths or any(tied_name in source_names for tied_name in ties.get_group(name)):
            recorded[name] = match_kind
        elif name in destination.tensors and not destination.get_skip_reason(name):
            missing_names.append(name)
    if not recorded or (strict and missing_names):
        missing_names = missing_names or list(selection.selected)
        raise SurgeryError(
            f"The {source.label} did not record {format_name_list(missing_names)}.",
            f"It contains {format_name_list(source.entries)}. Select only those entries, "
            f"or add {format_option('exclude', suggest_selector(missing_names, destination.names.all))}.",
        )
    return Selection(recorded, selection.excluded)
