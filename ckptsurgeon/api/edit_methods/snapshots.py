"""The method of a `Checkpoint` that restores a snapshot."""

from __future__ import annotations

import os
from typing import Self

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.names.selectors import Selector
lazy from ckptsurgeon.snapshots import file_snapshots
lazy from ckptsurgeon.snapshots.store.store import SnapshotStore
lazy from ckptsurgeon.storage.paths import as_path


class SnapshotEdits(CheckpointBase):
    @edit_command(HelpSection.SNAPSHOTS)
    def restore(
        self,
        name: str,
        *,
        store: str | os.PathLike[str] | None = None,
        only: Selector | None = None,
        exclude: Selector | None = None,
        strength: float = 1.0,
    ) -> Self:
        """Restore the values of a snapshot, wholly or in part.

        If the snapshot records a whole file, and `only`, `exclude` and `strength` are omitted, this also restores that
        file's names, shapes, dtypes and non-tensor values.

        Args:
            name: The snapshot's name.
            store: The store's directory. By default, the checkpoint's path with `.snapshots` appended.
            only: A selector for the names to restore. By default, all names in the snapshot.
            exclude: A selector for names to leave unchanged.
            strength: A factor from 0 to 1. The result is `(1 - strength) * current + strength * snapshot`.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: The snapshot does not exist, is corrupt, or lacks a selected tensor.

        Example:
            >>> torch.save({"w": torch.ones(2)}, "model.pth")
            >>> _ = cs.open("model.pth").snapshot("before")
            >>> torch.save({"w": torch.zeros(2)}, "model.pth")
            >>> cs.open("model.pth").restore("before", strength=0.5)["w"]
            tensor([0.5000, 0.5000])

        Command line:
            ckptsurgeon restore before --only encoder.layer.-1 model.safetensors --in-place
        """
        snapshot = self._open_store(store).read_snapshot(name)
        return type(self)(file_snapshots.restore_file(self._index, snapshot, only, exclude, strength))

    def _open_store(self, store: str | os.PathLike[str] | None) -> SnapshotStore:
        return file_snapshots.get_store_for_index(self._index, None if store is None else as_path(store))
