"""The snapshots of a store, as the `snapshots` command prints them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.formats.snapshot.manifests import ManifestHeader
from ckptsurgeon.snapshots.retention import DeletionRequest
from ckptsurgeon.text import format_byte_size, format_count, format_section, format_table, truncate_middle
lazy from ckptsurgeon.snapshots.store.store import SnapshotStore

_IS_CORRUPT_KEY = "damaged"  # a key of the JSON output
_MAX_METADATA_WIDTH = 80  # characters in the table


@dataclass(repr=False)
class StoreListing:
    """The snapshots of a store, and the names that the call `deleted`. It prints as a table."""

    _label: str
    _snapshots: Sequence[ManifestHeader]
    _bytes_on_disk: int
    deleted: list[str]
    dry_run: bool

    @property
    def names(self) -> list[str]:
        """The snapshots' names, oldest first."""
        return [head.name for head in self._snapshots]

    def to_dict(self) -> dict[str, Any]:
        """Return the listing as plain data.

        Returns:
            A dict of `store`, `snapshots`, `bytes_on_disk`, `deleted` and `dry_run`. Each snapshot is a dict of `name`,
            `time`, `bytes`, `metadata` and `damaged`.

        Raises:
            Nothing.

        Example:
            >>> torch.save({"w": torch.ones(2)}, "model.pth")
            >>> _ = cs.open("model.pth").snapshot("before")
            >>> cs.open("model.pth").snapshots().to_dict()["snapshots"][0]["name"]
            'before'
        """
        snapshots = [
            {
                "name": head.name,
                "time": _get_local_time(head).isoformat(),
                "bytes": head.nbytes,
                "metadata": head.metadata,
                _IS_CORRUPT_KEY: head.nbytes is None,
            }
            for head in self._snapshots
        ]
        return {
            "store": self._label,
            "snapshots": snapshots,
            "bytes_on_disk": self._bytes_on_disk,
            "deleted": self.deleted,
            "dry_run": self.dry_run,
        }

    def __str__(self) -> str:
        facts = [format_count(len(self._snapshots), "snapshot"), f"{format_byte_size(self._bytes_on_disk)} on disk"]
        if self.deleted:
            facts.append(f"{len(self.deleted):,} {'would be deleted' if self.dry_run else 'deleted'}")
        title = f"{self._label} (dry run)" if self.dry_run else self._label
        lines = [f"{title}: {', '.join(facts)}", *format_section("deleted", self.deleted)]
        if self._snapshots:
            metadata_title = "metadata" if any(head.metadata for head in self._snapshots) else ""
            rows = [["name", "taken", "size", metadata_title], *map(_format_snapshot_row, self._snapshots)]
            lines += ["", *format_table(rows, "<<><")]
        return "\n".join(map(escape_control_characters, lines))

    __repr__ = __str__


def list_and_delete_snapshots(
    store: SnapshotStore, delete: str | None, keep: int, by: str | None, dry_run: bool
) -> StoreListing:
    deleted: list[str] = []
    if delete is not None:
        request = DeletionRequest(delete, keep, by)
        deleted = store.select_snapshots(request) if dry_run else store.delete_snapshots(request)
    deleted_names = set(deleted)
    remaining = [head for head in store.read_headers() if head.name not in deleted_names]
    return StoreListing(store.label, remaining, store.get_disk_usage(), deleted, dry_run)


def _format_snapshot_row(head: ManifestHeader) -> list[str]:
    size = "corrupt" if head.nbytes is None else format_byte_size(head.nbytes)
    return [head.name, f"{_get_local_time(head):%Y-%m-%d %H:%M:%S}", size, _format_metadata(head.metadata)]


def _format_metadata(metadata: Mapping[str, Any]) -> str:
    pairs = [f"{key}={_format_metadata_value(value)}" for key, value in metadata.items()]
    return truncate_middle(" ".join(pairs), _MAX_METADATA_WIDTH)


def _format_metadata_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _get_local_time(head: ManifestHeader) -> datetime:
    return datetime.fromtimestamp(int(head.time)).astimezone()
