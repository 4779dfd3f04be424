"""Adding and deleting a store's manifests, and reclaiming the space that no snapshot uses."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.snapshot import manifests, packs
from ckptsurgeon.formats.snapshot.compressed_packs import write_self_contained_copies
from ckptsurgeon.formats.snapshot.entries import (
    BlockId,
    CompressedEntry,
    PackEntry,
    RankRecord,
    SnapshotEntries,
    collect_entries,
    replace_deltas,
)
from ckptsurgeon.formats.snapshot.manifests import (
    DATA_DIRECTORY,
    MANIFEST_SUFFIX,
    CorruptManifestError,
    Manifest,
    ManifestHeader,
)
from ckptsurgeon.snapshots.store.catalog import CATALOG_ERRORS, Catalog, ManifestStamp, open_catalog
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.file_reader import get_file_stamp
from ckptsurgeon.storage.local_directories import LOCK_FILE
from ckptsurgeon.storage.locks import hold_lock
from ckptsurgeon.storage.writer import plan_raw_file

# A writer renames `_IDLE_CATALOG_FILE` to `_ACTIVE_CATALOG_FILE` while it holds the lock. If the next writer finds no
# idle catalog, the previous one may have been killed, so the catalog is rebuilt.
_IDLE_CATALOG_FILE = ".ckptsurgeon.catalog"
_ACTIVE_CATALOG_FILE = ".ckptsurgeon.catalog-in-use"
_CRC_INDEX_FILE = ".ckptsurgeon.catalog-by-crc"

_MAX_PREFIX_NAME_LENGTH = 40  # characters of the snapshot's name in the names of its data files
_PREFIX_RANDOM_BYTES = 5  # the 10 hexadecimal digits in `_DATA_FILE_PATTERN`

# Only files with these names are deleted, since the data directory may contain the user's files too.
_DATA_FILE_SUFFIX = r"\.(?:safetensors|compressed\.safetensors|state\.pt|skeleton\.pt)"
_DATA_FILE_PATTERN = re.compile(rf".+\.cs[0-9a-f]{{10}}\.[0-9]+{_DATA_FILE_SUFFIX}")
_FORMAT_1_DATA_FILE_PATTERN = re.compile(rf"(?P<escaped_name>.+)\.[0-9a-f]{{8}}{_DATA_FILE_SUFFIX}")


def _create_file_prefix(snapshot_name: str) -> str:
    """Return a unique prefix for the names of one snapshot's data files. Each rank appends its rank number."""
    escaped_name = manifests.escape_snapshot_name(snapshot_name)[:_MAX_PREFIX_NAME_LENGTH]
    return f"{escaped_name}.cs{os.urandom(_PREFIX_RANDOM_BYTES).hex()}"


class StoreMaintainer:
    """Maintains consistency between a store's manifests, catalog and data files.

    Only the process that holds the lock may call a method that writes. The other ranks of its job may call
    `query_catalog` with `may_rebuild=False`.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._data_directory = os.path.join(directory, DATA_DIRECTORY)
        self._catalog_path = os.path.join(self._data_directory, _ACTIVE_CATALOG_FILE)
        self._crc_index_path = os.path.join(self._data_directory, _CRC_INDEX_FILE)

    def has_catalog(self) -> bool:
        return os.path.exists(self._crc_index_path)

    @contextmanager
    def lock_store(self) -> Iterator[None]:
        os.makedirs(self._data_directory, exist_ok=True)
        idle_catalog_path = os.path.join(self._data_directory, _IDLE_CATALOG_FILE)
        # The lock file is never deleted, so that snapshots can still be deleted when the disk is full.
        with hold_lock(os.path.join(self._data_directory, LOCK_FILE), keep_file=True):
            try:
                os.replace(idle_catalog_path, self._catalog_path)
            except FileNotFoundError:
                self._rebuild_catalog()
            try:
                yield
            finally:
                with suppress(OSError):
                    os.replace(self._catalog_path, idle_catalog_path)

    def query_catalog[Result](
        self, query: Callable[[Catalog], Result], default: Result, *, may_rebuild: bool = True
    ) -> Result:
        """Return `query(catalog)`, or `default` if the catalog is unusable.

        With `may_rebuild`, an unusable catalog is rebuilt and queried once more.
        """
        with suppress(*CATALOG_ERRORS), open_catalog(self._catalog_path, self._crc_index_path) as catalog:
            return query(catalog)
        if not may_rebuild:
            return default
        self._rebuild_catalog()
        return self.query_catalog(query, default, may_rebuild=False)

    def prepare_catalog(self, file_names: Collection[str]) -> None:
        """Make the catalog safe to use before the manifests `file_names` are written or deleted.

        It is rebuilt if it is unusable, or if it is stale and the change would free blocks. A catalog that lacks a
        manifest would free blocks that are still in use.
        """

        def is_valid(catalog: Catalog) -> bool:
            frees_blocks = any(
                os.path.exists(self._get_store_file_path(file_name)) or catalog.has_manifest(file_name)
                for file_name in file_names
            )
            return not frees_blocks or catalog.is_up_to_date(self._get_manifest_stamps())

        if not self.query_catalog(is_valid, default=False, may_rebuild=False):
            self._rebuild_catalog()

    @contextmanager
    def create_data_files(self, snapshot_name: str, manifest_file_name: str) -> Iterator[str]:
        """Yield a prefix for new data files, which are deleted if the block raises before it writes the manifest."""
        file_prefix = _create_file_prefix(snapshot_name)
        manifest_path = self._get_store_file_path(manifest_file_name)
        initial_stamp = get_file_stamp(manifest_path)
        try:
            yield file_prefix
        except BaseException:
            with suppress(OSError):
                if get_file_stamp(manifest_path) == initial_stamp:
                    self._discard_data_files(file_prefix)
            raise

    def publish_manifest(
        self, snapshot_name: str, rank_records: Sequence[RankRecord], metadata: dict[str, Any]
    ) -> None:
        """Write the manifest of a snapshot whose data files are complete. This commits the snapshot atomically."""
        file_name = manifests.get_manifest_file_name(snapshot_name)
        header = ManifestHeader(snapshot_name, self._get_last_sequence_number() + 1, time.time(), None, metadata)
        may_free_bases = self._write_manifest(file_name, header, rank_records)
        if may_free_bases:
            self._free_unshared_bases()

    def _write_manifest(self, file_name: str, header: ManifestHeader, rank_records: Sequence[RankRecord]) -> bool:
        """Write or replace the manifest `file_name`, and return the result of `_apply_manifest_change`."""
        path = self._get_store_file_path(file_name)
        entries = collect_entries(rank_records)
        content = manifests.encode_manifest(header._replace(nbytes=self._sum_entry_bytes(entries)), rank_records)

        def write_manifest() -> None:
            packs.write_store_file(path, plan_raw_file(content))

        def update_catalog(catalog: Catalog) -> None:
            catalog.add_manifest(ManifestStamp.from_stat(os.fsencode(file_name), os.stat(path)), header.sequence)
            catalog.add_references((entry, 1) for entry in entries.blocks.values())
            for entry in entries.compressed.values():
                catalog.add_compressed_reference(entry, header.sequence)

        replaced_file_names = [file_name] if os.path.exists(path) else []
        return self._apply_manifest_change(replaced_file_names, write_manifest, update_catalog)

    def _get_last_sequence_number(self) -> int:
        sequence = self.query_catalog(Catalog.get_last_sequence_number, default=None, may_rebuild=False)
        if sequence is not None:
            return sequence
        paths = map(self._get_store_file_path, manifests.list_manifest_files(self._directory))
        return max((manifests.read_manifest_header(path).sequence for path in paths), default=0)

    def _sum_entry_bytes(self, entries: SnapshotEntries) -> int:
        """Return the stored bytes of `entries`, without bases. An auxiliary file has no `key` and no recorded size."""
        base_ids = {entry.base.block_id for entry in entries.compressed.values() if entry.base is not None}
        base_ids -= entries.compressed.keys()
        return sum(
            entry.nbytes if entry.key else os.path.getsize(os.path.join(self._data_directory, entry.file))
            for block_id, entry in entries.blocks.items()
            if block_id not in base_ids
        )

    def delete_manifests(self, file_names: Sequence[str]) -> None:
        def delete_files() -> None:
            for file_name in file_names:
                os.unlink(self._get_store_file_path(file_name))
            atomic_file.sync_directory(self._directory)

        def update_catalog(catalog: Catalog) -> None:
            for file_name in file_names:
                catalog.remove_manifest(file_name)

        may_free_bases = self._apply_manifest_change(file_names, delete_files, update_catalog)
        if may_free_bases:
            self._free_unshared_bases()

    def _free_unshared_bases(self) -> None:
        """Free each base that only one delta still needs, by rewriting that delta as a self-contained record.

        That is smaller than the two together. If it fails, as on a full disk, the next deletion tries again.
        """
        last_deltas: set[BlockId] = self.query_catalog(Catalog.find_last_deltas, default=set())
        if not last_deltas:
            return
        replacements: dict[BlockId, CompressedEntry] = {}  # several snapshots may share a delta
        for file_name in manifests.list_manifest_files(self._directory):
            with suppress(OSError, SurgeryError):
                manifest = manifests.read_manifest(self._get_store_file_path(file_name))
                if not last_deltas.isdisjoint(manifest.compressed_entries):
                    replacements |= self._rewrite_deltas(file_name, manifest, last_deltas, replacements)

    def _rewrite_deltas(
        self,
        file_name: str,
        manifest: Manifest,
        block_ids: Collection[BlockId],
        earlier_replacements: dict[BlockId, CompressedEntry],
    ) -> dict[BlockId, CompressedEntry]:
        """Replace the deltas `block_ids` in `manifest` with self-contained records, and return the new records."""
        deltas = [
            entry
            for block_id, entry in manifest.compressed_entries.items()
            if block_id in block_ids and block_id not in earlier_replacements
        ]
        with self.create_data_files(manifest.header.name, file_name) as file_prefix:
            new_replacements = write_self_contained_copies(self._data_directory, f"{file_prefix}.0", deltas)
            replacements = earlier_replacements | new_replacements
            if not replacements.keys().isdisjoint(manifest.compressed_entries):  # otherwise the deltas are corrupt
                for rank_record in manifest.rank_records:
                    replace_deltas(rank_record, replacements)
                self._write_manifest(file_name, manifest.header, manifest.rank_records)
        return new_replacements

    def _apply_manifest_change(
        self,
        removed_file_names: Sequence[str],
        change_manifests: Callable[[], None],
        update_catalog: Callable[[Catalog], None],
    ) -> bool:
        """Call `change_manifests` and `update_catalog`, then free the blocks that only the removed manifests used.

        The catalog is rebuilt if a step fails, or if one of the manifests `removed_file_names` is corrupt. Returns
        whether one of them may have contained a compressed tensor.
        """
        released_blocks: list[BlockId] = []
        released_tensors: list[BlockId] = []
        corrupt_names = []
        for file_name in removed_file_names:
            try:
                manifest = manifests.read_manifest(self._get_store_file_path(file_name))
                released_blocks += manifest.entries
                released_tensors += manifest.compressed_entries
            except CorruptManifestError:
                corrupt_names.append(file_name.removesuffix(MANIFEST_SUFFIX))
        atomic_file.sync_directory(self._data_directory)  # new data files and the catalog's rename must be durable
        try:
            change_manifests()
            is_updated = self._try_update_catalog(update_catalog, released_blocks, released_tensors)
            if corrupt_names or not is_updated:
                self._rebuild_catalog(corrupt_names)
        except BaseException:
            with suppress(OSError, SurgeryError):
                self._rebuild_catalog(corrupt_names)
            raise
        return bool(released_tensors or corrupt_names)

    def _try_update_catalog(
        self,
        update_catalog: Callable[[Catalog], None],
        released_blocks: Iterable[BlockId],
        released_tensors: Sequence[BlockId],
    ) -> bool:
        """Call `update_catalog`, and drop the references of the removed manifests. False if the catalog is unusable."""
        try:
            with open_catalog(self._catalog_path, self._crc_index_path) as catalog:
                update_catalog(catalog)
                catalog.drop_compressed_references(released_tensors)
                live_sizes_by_file = catalog.drop_references(released_blocks)
            for file_name, live_sizes in live_sizes_by_file.items():
                packs.delete_or_compact_data_file(self._data_directory, file_name, live_sizes)
        except CATALOG_ERRORS:
            return False
        return True

    def _discard_data_files(self, file_prefix: str) -> None:
        """Delete the data files with `file_prefix`, which belong to a snapshot that was not published."""
        for file_name in os.listdir(self._data_directory):
            if file_name.startswith(file_prefix + "."):
                packs.delete_or_compact_data_file(self._data_directory, file_name, {})

    def _rebuild_catalog(self, corrupt_names: Collection[str] = ()) -> None:
        """Rebuild the catalog from the manifests, and delete the data that no snapshot uses.

        Unused data remains after a job is killed, and after a snapshot with a corrupt manifest is removed.
        `corrupt_names` contains the escaped names of such snapshots.
        """
        temporary_path = os.path.join(self._data_directory, packs.TEMPORARY_FILE)
        for path in (
            self._catalog_path,
            self._crc_index_path,
            temporary_path,
            self._get_store_file_path(packs.TEMPORARY_FILE),
        ):
            atomic_file.delete_file_if_exists(path)
        stamps = self._get_manifest_stamps()
        sequences: dict[ManifestStamp, int] = {}
        reference_counts: Counter[BlockId] = Counter()
        entries: dict[BlockId, PackEntry] = {}
        compressed_references: list[tuple[CompressedEntry, int]] = []  # each with the sequence number of its manifest
        for stamp in sorted(stamps, key=lambda stamp: stamp.modified_ns):
            with suppress(CorruptManifestError):
                manifest = manifests.read_manifest(self._get_store_file_path(os.fsdecode(stamp.file_name)))
                sequences[stamp] = manifest.header.sequence
                reference_counts.update(manifest.entries.keys())
                entries.update(manifest.entries)
                compressed_references += [(entry, sequences[stamp]) for entry in manifest.compressed_entries.values()]
        if len(sequences) == len(stamps):  # otherwise the data files of a corrupt manifest would appear unused
            self._collect_garbage(entries.values(), corrupt_names)
        try:
            with suppress(OSError, *CATALOG_ERRORS):
                with open_catalog(temporary_path, self._crc_index_path, create=True) as catalog:
                    for stamp in stamps:
                        catalog.add_manifest(stamp, sequences.get(stamp, 0))
                    catalog.add_references((entry, reference_counts[block_id]) for block_id, entry in entries.items())
                    for entry, sequence in compressed_references:
                        catalog.add_compressed_reference(entry, sequence)
                os.replace(temporary_path, self._catalog_path)
        finally:
            atomic_file.delete_file_if_exists(temporary_path)

    def _collect_garbage(self, live_entries: Iterable[PackEntry], corrupt_names: Collection[str]) -> None:
        """Delete or compact the store's data files, retaining the blocks in `live_entries`.

        An unreferenced file of store format 1 is deleted only if it belongs to a snapshot in `corrupt_names`.
        """
        live_sizes_by_file: dict[str, dict[str, int]] = defaultdict(dict)
        for entry in live_entries:
            live_sizes_by_file[entry.file][entry.key] = entry.nbytes
        for file_name in os.listdir(self._data_directory):
            format_1_match = _FORMAT_1_DATA_FILE_PATTERN.fullmatch(file_name)
            is_format_1_orphan = format_1_match is not None and format_1_match["escaped_name"] in corrupt_names
            if file_name in live_sizes_by_file or _DATA_FILE_PATTERN.fullmatch(file_name) or is_format_1_orphan:
                packs.delete_or_compact_data_file(self._data_directory, file_name, live_sizes_by_file[file_name])

    def _get_manifest_stamps(self) -> set[ManifestStamp]:
        suffix = MANIFEST_SUFFIX.encode()
        with os.scandir(os.fsencode(self._directory)) as entries:
            return {
                ManifestStamp.from_stat(entry.name, entry.stat())
                for entry in entries
                if entry.name.endswith(suffix) and not entry.name.startswith(b".")
            }

    def _get_store_file_path(self, file_name: str) -> str:
        return os.path.join(self._directory, file_name)
