"""The last step of `load` and `reinit`."""

from contextlib import ExitStack
from functools import partial

from ckptsurgeon.contents.report import Report
from ckptsurgeon.model.structure.uninitialized_buffers import mark_buffers_computed
from ckptsurgeon.model.writes.allocation import report_unallocated_tensors
from ckptsurgeon.model.writes.update import ModelUpdate


def commit_update(update: ModelUpdate, report: Report, undo: ExitStack) -> Report:
    """Write `update` into the model and discard the callbacks in `undo`, unless `report` is that of a dry run."""
    report_unallocated_tensors(update.destination.view, report)
    if not report.dry_run:
        update.commit(partial(mark_buffers_computed, update.destination.view, report.written))
        undo.pop_all()
    return report
