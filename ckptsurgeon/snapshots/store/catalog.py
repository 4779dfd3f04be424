"""A store's catalog: an SQLite database of the stored blocks and their reference counts.

A block is one tensor's bytes or compressed record in a pack, or an entire auxiliary file. With the catalog, a writer
need not read all manifests. It can always be rebuilt from the manifests, and readers never use it.

The names of the tables and columns are part of the store format. The column `users` is a reference count: the number
of manifests that need a block, or that contain a compressed tensor. So a base whose own snapshots are all deleted
remains in `blocks`, but leaves `compressed_tensors`. A catalog of store format 2 lacks that table, and is rebuilt.
"""

import os
import pathlib
import sqlite3
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from ckptsurgeon.formats.snapshot.entries import BlockId, CompressedEntry, PackEntry, is_valid_data_file_name
from ckptsurgeon.formats.snapshot.record_writer import MAX_DELTAS_PER_BASE

CATALOG_ERRORS = (sqlite3.Error, TypeError, ValueError, OverflowError)
"""The errors that a catalog raises when it is missing or corrupt, or when the disk is full."""

_CRC_INDEX_TABLE = "twins"  # maps a CRC to the blocks that have it

# The CRC index is a separate file that is never synced. Each snapshot writes to scattered pages of it, so syncing would
# cost more as the store grows. If a power failure loses rows, the only effect is that some tensors are stored twice.
_SETTINGS = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = MEMORY;
PRAGMA by_crc.synchronous = OFF;
"""
_SCHEMA = f"""
PRAGMA main.synchronous = OFF;
PRAGMA main.page_size = 1024;
PRAGMA main.auto_vacuum = FULL;
PRAGMA by_crc.page_size = 1024;
PRAGMA by_crc.auto_vacuum = FULL;
CREATE TABLE manifests (file BLOB PRIMARY KEY, size, modified, sequence) WITHOUT ROWID;
CREATE INDEX manifests_in_order ON manifests (sequence);
CREATE TABLE blocks (id INTEGER PRIMARY KEY, file, key, nbytes, crc, offset, pack_size, users, UNIQUE (file, key));
CREATE INDEX blocks_without_crc ON blocks (key) WHERE crc IS NULL;
CREATE TABLE compressed_tensors (block_id INTEGER PRIMARY KEY, base_id, key, nbytes, crc, sequence, users);
CREATE INDEX compressed_tensors_by_crc ON compressed_tensors (crc);
CREATE INDEX bases_by_key ON compressed_tensors (key, nbytes, sequence) WHERE base_id IS NULL;
CREATE INDEX deltas_by_base ON compressed_tensors (base_id) WHERE base_id NOT NULL;
CREATE TABLE by_crc.{_CRC_INDEX_TABLE} (crc, id, PRIMARY KEY (crc, id)) WITHOUT ROWID;
PRAGMA main.synchronous = FULL;
"""
_TRIGGERS = f"""
CREATE TEMP TRIGGER block_inserted AFTER INSERT ON blocks WHEN new.crc NOT NULL
    BEGIN REPLACE INTO {_CRC_INDEX_TABLE} VALUES (new.crc, new.id); END;
CREATE TEMP TRIGGER crc_assigned AFTER UPDATE ON blocks WHEN old.crc IS NULL AND new.crc NOT NULL
    BEGIN REPLACE INTO {_CRC_INDEX_TABLE} VALUES (new.crc, new.id); END;
CREATE TEMP TRIGGER block_deleted AFTER DELETE ON blocks
    BEGIN DELETE FROM {_CRC_INDEX_TABLE} WHERE crc = old.crc AND id = old.id; END;
"""
_SELECT_BY_CRC = f"""
SELECT file, key, nbytes, crc, offset, pack_size FROM {_CRC_INDEX_TABLE} AS crc_index CROSS JOIN blocks USING (crc, id)
WHERE crc_index.crc = ? AND nbytes = ? ORDER BY crc_index.id DESC
"""
_SELECT_BY_KEY = "SELECT file, key, nbytes FROM blocks WHERE crc IS NULL AND key = ? AND nbytes = ? ORDER BY id DESC"
_SELECT_BLOCK = "SELECT file, key, nbytes, crc, offset, pack_size FROM blocks WHERE id = ?"
_BLOCK_ID = "(SELECT id FROM blocks WHERE file = ? AND key = ?)"
_SELECT_COMPRESSED_BY_CRC = """
SELECT block_id, base_id FROM compressed_tensors WHERE crc = ? AND nbytes = ? ORDER BY block_id DESC
"""
_SELECT_BASES = """
SELECT block_id, users, (SELECT count(*) FROM compressed_tensors WHERE base_id = bases.block_id)
FROM compressed_tensors AS bases WHERE base_id IS NULL AND key = ? AND nbytes = ? ORDER BY sequence DESC
"""
_SELECT_LAST_DELTAS = """
SELECT file, key FROM blocks WHERE id IN (
    SELECT min(block_id) FROM compressed_tensors WHERE base_id NOT NULL GROUP BY base_id
    HAVING count(*) = 1 AND base_id NOT IN (SELECT block_id FROM compressed_tensors)
)
"""
_ADD_COMPRESSED_REFERENCE = f"""
INSERT INTO compressed_tensors VALUES ({_BLOCK_ID}, {_BLOCK_ID}, ?, ?, ?, ?, 1)
ON CONFLICT DO UPDATE SET users = users + 1, sequence = max(sequence, excluded.sequence)
"""


class ManifestStamp(NamedTuple):
    """Identifies one version of a manifest file."""

    file_name: bytes
    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, file_name: bytes, status: os.stat_result) -> ManifestStamp:
        return cls(file_name, status.st_size, status.st_mtime_ns)


@contextmanager
def open_catalog(path: str, crc_index_path: str, *, create: bool = False) -> Iterator[Catalog]:
    """Open the catalog, and commit unless the `with` block raises.

    SQLite's locks and journal are disabled, since the store's lock serialises writers and a corrupt catalog is rebuilt.
    """
    if create:  # SQLite would create the files without write permission for the group
        pathlib.Path(path).touch()
        pathlib.Path(crc_index_path).touch()
    with closing(sqlite3.connect(_to_sqlite_uri(path), uri=True)) as connection:
        connection.execute("ATTACH ? AS by_crc", (_to_sqlite_uri(crc_index_path),))
        connection.executescript(_SETTINGS + (_SCHEMA if create else "") + _TRIGGERS)
        yield Catalog(connection)
        connection.commit()


def _to_sqlite_uri(path: str) -> str:
    return f"{pathlib.Path(path).as_uri()}?nolock=1&mode=rw"


class Catalog:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._execute_many = connection.executemany

    def has_manifest(self, file_name: str) -> bool:
        return self._execute("SELECT 1 FROM manifests WHERE file = ?", (os.fsencode(file_name),)).fetchone() is not None

    def is_up_to_date(self, stamps: set[ManifestStamp]) -> bool:
        """Whether the catalog lists exactly `stamps`, so that no manifest was added, changed or deleted manually."""
        return set(self._execute("SELECT file, size, modified FROM manifests")) == stamps

    def get_last_sequence_number(self) -> int:
        return int(self._execute("SELECT max(sequence) FROM manifests").fetchone()[0] or 0)

    def is_empty(self) -> bool:
        return self._execute("SELECT 1 FROM blocks").fetchone() is None

    def find_duplicate_candidates(self, tensors: Sequence[tuple[str, int, int]]) -> list[PackEntry | None]:
        """For each `(key, nbytes, crc)` in `tensors`, return the newest block that may have equal bytes, or None.

        Blocks of store format 1 have no CRC, so they are matched by key and size.
        """
        has_format_1_blocks = self._execute("SELECT 1 FROM blocks WHERE crc IS NULL AND key > ''").fetchone()
        candidates = []
        for key, nbytes, crc in tensors:
            row = self._execute(_SELECT_BY_CRC, (crc, nbytes)).fetchone()
            if row is None and has_format_1_blocks and key.isprintable():
                row = self._execute(_SELECT_BY_KEY, (key, nbytes)).fetchone()
            candidates.append(PackEntry(*row) if row and is_valid_data_file_name(row[0]) else None)
        return candidates

    def find_compressed_duplicate(self, nbytes: int, crc: int) -> CompressedEntry | None:
        """Return the newest compressed tensor whose decoded bytes have `nbytes` and `crc`, or None."""
        row = self._execute(_SELECT_COMPRESSED_BY_CRC, (crc, nbytes)).fetchone()
        if row is None:
            return None
        block_id, base_id = row
        base = None if base_id is None else self._get_block(base_id)
        return CompressedEntry(self._get_block(block_id), base, nbytes, crc)

    def find_base(self, key: str, nbytes: int, replaced_blocks: Container[BlockId]) -> PackEntry | None:
        """Return the newest self-contained record of the tensor `key`, unless it already has the maximum of deltas.

        `replaced_blocks` belong to the snapshot that is about to be replaced. A delta would prevent freeing them.
        """
        for block_id, snapshot_count, delta_count in self._execute(_SELECT_BASES, (key, nbytes)):
            base = self._get_block(block_id)
            if snapshot_count > 1 or base.block_id not in replaced_blocks:
                return base if delta_count < MAX_DELTAS_PER_BASE else None
        return None

    def find_last_deltas(self) -> set[BlockId]:
        """Return each delta that is the only remaining use of its base."""
        return set(self._execute(_SELECT_LAST_DELTAS))

    def _get_block(self, block_id: int) -> PackEntry:
        entry = PackEntry(*self._execute(_SELECT_BLOCK, (block_id,)).fetchone())
        if not is_valid_data_file_name(entry.file):
            raise sqlite3.IntegrityError(f"the block {block_id} has the invalid file name {entry.file!r}")
        return entry

    def add_manifest(self, stamp: ManifestStamp, sequence: int) -> None:
        self._execute("REPLACE INTO manifests VALUES (?, ?, ?, ?)", (*stamp, sequence))

    def remove_manifest(self, file_name: str) -> None:
        self._execute("DELETE FROM manifests WHERE file = ?", (os.fsencode(file_name),))

    def add_references(self, reference_counts: Iterable[tuple[PackEntry, int]]) -> None:
        """Add `reference_counts` to the blocks' reference counts, and insert the blocks that are new."""
        self._execute_many(
            "INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (file, key) DO UPDATE SET "
            "users = users + excluded.users, crc = excluded.crc, "
            "offset = excluded.offset, pack_size = excluded.pack_size",
            ((*entry, reference_count) for entry, reference_count in reference_counts),
        )

    def add_compressed_reference(self, entry: CompressedEntry, sequence: int) -> None:
        """Count a reference to `entry` from the manifest `sequence`. Its blocks must be in the catalog."""
        base_id = (None, None) if entry.base is None else entry.base.block_id
        values = (entry.record.key, entry.nbytes, entry.crc, sequence)
        self._execute(_ADD_COMPRESSED_REFERENCE, (*entry.record.block_id, *base_id, *values))

    def drop_compressed_references(self, block_ids: Sequence[BlockId]) -> None:
        """Decrement the reference counts of compressed tensors. This must precede `drop_references`."""
        for block_id in block_ids:
            self._execute(f"UPDATE compressed_tensors SET users = users - 1 WHERE block_id = {_BLOCK_ID}", block_id)
            self._execute(f"DELETE FROM compressed_tensors WHERE block_id = {_BLOCK_ID} AND users = 0", block_id)

    def drop_references(self, block_ids: Iterable[BlockId]) -> dict[str, dict[str, int]]:
        """Decrement the reference counts of `block_ids`, and delete the blocks whose count reaches zero.

        Returns the sizes of the remaining blocks, by file name and key, for each file that had a block deleted.
        """
        affected_files = set()
        for block_id in block_ids:
            if self._execute("DELETE FROM blocks WHERE file = ? AND key = ? AND users = 1", block_id).rowcount:
                affected_files.add(block_id[0])
            elif not self._execute("UPDATE blocks SET users = users - 1 WHERE file = ? AND key = ?", block_id).rowcount:
                raise sqlite3.IntegrityError(f"a manifest refers to the block {block_id}, which is not in the catalog")
        return {
            file_name: dict(self._execute("SELECT key, nbytes FROM blocks WHERE file = ?", (file_name,)))
            for file_name in affected_files
        }
