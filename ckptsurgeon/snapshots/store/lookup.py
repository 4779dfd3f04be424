"""Finding the stored data that a new snapshot can refer to, instead of writing it again."""

from collections.abc import Callable, Collection, Sequence

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.snapshot import manifests
from ckptsurgeon.formats.snapshot.compressed_packs import RecordCandidates, TensorToCompress
from ckptsurgeon.formats.snapshot.entries import BlockId, PackEntry, RankRecord, collect_entries
from ckptsurgeon.snapshots.store.catalog import Catalog
from ckptsurgeon.snapshots.store.maintenance import StoreMaintainer


class StoredTensorLookup:
    """Finds candidates for the tensors of one rank. The writer verifies each candidate before it uses it.

    Args:
        maintainer: The maintainer of the locked store.
        manifest_path: The path of the new snapshot's manifest, which may replace an existing one.
        rank_zero_record: What rank 0 has just written, and the catalog does not list yet. None on rank 0.
    """

    def __init__(self, maintainer: StoreMaintainer, manifest_path: str, rank_zero_record: RankRecord | None) -> None:
        self._maintainer = maintainer
        self._manifest_path = manifest_path
        self._is_rank_zero = rank_zero_record is None
        blocks, compressed = collect_entries([] if rank_zero_record is None else [rank_zero_record])
        self._rank_zero_blocks = {(entry.nbytes, entry.crc): entry for entry in blocks.values()}
        self._rank_zero_compressed = {(entry.nbytes, entry.crc): entry for entry in compressed.values()}

    def _query_catalog[Result](self, query: Callable[[Catalog], Result], default: Result) -> Result:
        return self._maintainer.query_catalog(query, default, may_rebuild=self._is_rank_zero)

    def is_store_empty(self) -> bool:
        return not self._rank_zero_blocks and self._query_catalog(Catalog.is_empty, default=True)

    def find_duplicates(self, tensors: Sequence[tuple[str, int, int]]) -> list[PackEntry | None]:
        """For each `(key, nbytes, crc)` in `tensors`, return a block that may have the same bytes, or None."""
        no_candidates: list[PackEntry | None] = [None] * len(tensors)
        candidates = self._query_catalog(lambda catalog: catalog.find_duplicate_candidates(tensors), no_candidates)
        return [
            self._rank_zero_blocks.get((nbytes, crc), candidate)
            for (_, nbytes, crc), candidate in zip(tensors, candidates, strict=True)
        ]

    def find_records(self, tensors: Sequence[TensorToCompress]) -> list[RecordCandidates]:
        replaced_blocks = self._read_replaced_blocks()

        def find_candidates(catalog: Catalog, tensor: TensorToCompress) -> RecordCandidates:
            nbytes = tensor.data.nbytes
            rank_zero_entry = self._rank_zero_compressed.get((nbytes, tensor.crc))
            duplicate = rank_zero_entry or catalog.find_compressed_duplicate(nbytes, tensor.crc)
            return RecordCandidates(duplicate, catalog.find_base(tensor.key, nbytes, replaced_blocks))

        no_candidates = [RecordCandidates()] * len(tensors)
        # A rebuild deletes unreferenced blocks, which `find_duplicates` may already have returned.
        return self._maintainer.query_catalog(
            lambda catalog: [find_candidates(catalog, tensor) for tensor in tensors], no_candidates, may_rebuild=False
        )

    def _read_replaced_blocks(self) -> Collection[BlockId]:
        try:
            return manifests.read_manifest(self._manifest_path).compressed_entries
        except SurgeryError:  # there is no such snapshot, or it is corrupt
            return ()
