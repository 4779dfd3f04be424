"""A directory of snapshots. A lock serialises the writers, and readers acquire no lock."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.errors import SurgeryError, translate_os_errors
from ckptsurgeon.formats.snapshot import manifests
from ckptsurgeon.formats.snapshot.entries import RankRecord
from ckptsurgeon.formats.snapshot.manifests import DATA_DIRECTORY, ManifestHeader
from ckptsurgeon.formats.snapshot.reader import read_snapshot
from ckptsurgeon.formats.snapshot.writer import write_rank_files
from ckptsurgeon.snapshots.retention import (
    DeletionRequest,
    build_missing_snapshot_error,
    validate_snapshot_name,
)
from ckptsurgeon.snapshots.store.lookup import StoredTensorLookup
from ckptsurgeon.snapshots.store.maintenance import StoreMaintainer
from ckptsurgeon.storage.file_reader import get_file_stamp
from ckptsurgeon.storage.paths import validate_local_path


class SnapshotStore:
    def __init__(self, directory: str) -> None:
        self.label = validate_local_path(directory, "a snapshot store")
        self._directory = os.path.abspath(directory)
        self._data_directory = os.path.join(self._directory, DATA_DIRECTORY)
        self._maintainer = StoreMaintainer(self._directory)
        if os.path.exists(directory) and not os.path.isdir(directory):
            raise SurgeryError(f"{directory} is a file, but a snapshot store is a directory.", "Choose another path.")

    def _get_manifest_path(self, name: str) -> str:
        return os.path.join(self._directory, manifests.get_manifest_file_name(name))

    # Reading

    def exists(self) -> bool:
        """Whether the directory is a store. It remains a store after its last snapshot is deleted."""
        return bool(self._list_manifest_files()) or self._maintainer.has_catalog()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and os.path.exists(self._get_manifest_path(name))

    def _list_manifest_files(self) -> list[str]:
        with translate_os_errors(f"read {self.label}"):
            return manifests.list_manifest_files(self._directory)

    def read_headers(self) -> list[ManifestHeader]:
        """Return the manifests' headers: corrupt manifests first, then valid manifests from oldest to newest."""
        headers = []
        for file_name in self._list_manifest_files():
            if file_name != manifests.get_manifest_file_name(manifests.get_snapshot_name(file_name)):
                continue  # no snapshot name maps to this file
            path = os.path.join(self._directory, file_name)
            try:
                headers.append(manifests.read_manifest_header(path))
            except SurgeryError:
                if os.path.exists(path):  # otherwise another job has just deleted it
                    raise
        return sorted(headers, key=lambda header: header.sequence)

    def list_names(self) -> list[str]:
        return [header.name for header in self.read_headers()]

    def get_disk_usage(self) -> int:
        paths = [os.path.join(self._directory, file_name) for file_name in self._list_manifest_files()]
        if os.path.isdir(self._data_directory):
            paths += [os.path.join(self._data_directory, file_name) for file_name in os.listdir(self._data_directory)]
        return sum(stamp.size for stamp in map(get_file_stamp, paths) if stamp)

    def read_snapshot(self, name: str, rank: int = 0, world_size: int = 1) -> Snapshot:
        return self._read_manifest_file(name, lambda path: read_snapshot(path, rank, world_size))

    def read_metadata(self, name: str) -> dict[str, Any]:
        """Return the metadata of the snapshot `name`. Unlike `read_headers`, this verifies the manifest's CRC."""
        return self._read_manifest_file(name, manifests.read_manifest).header.metadata

    def _read_manifest_file[Result](self, name: str, read: Callable[[str], Result]) -> Result:
        try:
            if name in self:
                return read(self._get_manifest_path(name))
        except SurgeryError:
            if name in self:  # otherwise another job has just deleted it
                raise
        raise build_missing_snapshot_error(name, self.list_names(), self.label)

    # Writing

    def write_snapshot(self, name: str, snapshot: Snapshot, *, compress: bool) -> None:
        """Write `snapshot` under `name`, from a single process."""
        with self.begin_snapshot(name) as file_prefix:
            rank_record = self.write_rank_data(name, file_prefix, snapshot, compress=compress)
            self.publish_snapshot(name, [rank_record], snapshot.metadata)

    @contextmanager
    def begin_snapshot(self, name: str) -> Iterator[str]:
        """Hold the lock for all ranks, and yield the `file_prefix` for `write_rank_data`.

        If the `with` block raises before `publish_snapshot` has written the manifest, the new data files are deleted.
        """
        with translate_os_errors(f"write {self.label}"), self._maintainer.lock_store():
            validate_snapshot_name(name, self)
            file_name = manifests.get_manifest_file_name(name)
            self._maintainer.prepare_catalog([file_name])
            with self._maintainer.create_data_files(name, file_name) as file_prefix:
                yield file_prefix

    def write_rank_data(
        self,
        name: str,
        file_prefix: str,
        snapshot: Snapshot,
        *,
        compress: bool,
        rank: int = 0,
        rank_zero_record: RankRecord | None = None,
    ) -> RankRecord:
        """Write one rank's data, except the tensors whose bytes are already in the store or in `rank_zero_record`."""
        with translate_os_errors(f"write {self.label}"):
            lookup = StoredTensorLookup(self._maintainer, self._get_manifest_path(name), rank_zero_record)
            return write_rank_files(
                self._data_directory,
                f"{file_prefix}.{rank}",
                snapshot,
                find_duplicates=None if lookup.is_store_empty() else lookup.find_duplicates,
                find_records=lookup.find_records if compress else None,
            )

    def publish_snapshot(self, name: str, rank_records: Sequence[RankRecord], metadata: Mapping[str, Any]) -> None:
        with translate_os_errors(f"write {self.label}"):
            self._maintainer.publish_manifest(name, rank_records, dict(metadata))

    def select_snapshots(self, request: DeletionRequest) -> list[str]:
        """Return the names of the snapshots that `request` would delete."""
        return request.select_names(self.list_names(), self.read_metadata, self.label)

    def delete_snapshots(self, request: DeletionRequest) -> list[str]:
        """Delete the snapshots that `request` selects, and return their names."""
        if not self.select_snapshots(request):
            return []
        with translate_os_errors(f"delete from {self.label}"), self._maintainer.lock_store():
            # Select again, since another job may have changed the store before the lock was acquired.
            names = self.select_snapshots(request)
            file_names = [manifests.get_manifest_file_name(name) for name in names]
            self._maintainer.prepare_catalog(file_names)
            self._maintainer.delete_manifests(file_names)
        return names
