"""A training run: its checkpoints in step order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptsurgeon.contents.index import Index


class RunCheckpoint(NamedTuple):
    """A checkpoint that is opened on demand, so that a long run never has all its indexes in memory."""

    label: str  # a path, or a snapshot's name
    open_index: Callable[[], Index]
    path: str | None = None
    step: int | None = None  # in the run's `unit`; None if only its position in the run is known
    is_initial: bool = False  # whether it is a manager's snapshot "init", from before training


class Run(NamedTuple):
    label: str
    checkpoints: Sequence[RunCheckpoint]
    unit: str = "step"  # or "epoch"
    skipped: Sequence[str] = ()  # the names of checkpoints that repeat a step, or have no known step
