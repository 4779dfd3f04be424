"""Checkpoint surgery and parameter restore for PyTorch.

`load`, `reinit` and `SnapshotManager` change a live model. `open` returns a `Checkpoint` to read, edit and save, and
`diff` compares two. An operation that cannot be done correctly raises a `SurgeryError` with a suggested fix.

Example:
    >>> import torch
    >>> from torch import nn
    >>> import ckptsurgeon as cs
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    >>> snapshots = cs.SnapshotManager(model)
    >>> cs.reinit(model, "1", seed=0).written
    ['1.weight', '1.bias']
    >>> cs.diff(snapshots["init"], model).unchanged
    ['0.weight', '0.bias']
    >>> _ = snapshots.restore()
    >>> _ = cs.open(model).cast("bf16").save("model.safetensors")
"""

# These imports are lazy, so that `--help` does not import NumPy and file commands do not import torch.
lazy from ckptsurgeon.api.checkpoint import Checkpoint, open
lazy from ckptsurgeon.api.diff import diff
lazy from ckptsurgeon.api.history import history
lazy from ckptsurgeon.api.load import load
lazy from ckptsurgeon.api.reinit import reinit
lazy from ckptsurgeon.api.select import select
lazy from ckptsurgeon.api.snapshot_manager import SnapshotManager
lazy from ckptsurgeon.contents.report import Report
lazy from ckptsurgeon.errors import SurgeryError, SurgeryWarning
lazy from ckptsurgeon.views.diff import Diff
lazy from ckptsurgeon.views.history.result import History

__all__ = [
    "Checkpoint",
    "Diff",
    "History",
    "Report",
    "SnapshotManager",
    "SurgeryError",
    "SurgeryWarning",
    "diff",
    "history",
    "load",
    "open",
    "reinit",
    "select",
]


def __dir__() -> list[str]:
    return __all__
