"""Compressing tensors into memory that snapshots own, with the same records and the same choice of bases as a store."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import torch

from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.devices.torch_bridge import TorchTensor
from ckptsurgeon.formats.snapshot.record_reader import CompressedSource
from ckptsurgeon.formats.snapshot.record_writer import (
    MAX_DELTAS_PER_BASE,
    MIN_COMPRESSED_BYTES,
    RecordEncoder,
    iter_record_parts,
)
from ckptsurgeon.snapshots.memory_pool import copy_tensors, get_tensor_keys, replace_tensors
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.checksums import compute_crcs
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape, StoredTensor

type _Lineage = tuple[tuple[str, str], DType, Shape]
"""Identifies one tensor across snapshots: its section and name, its dtype and its shape."""


class _CompressedTensor(StoredTensor):
    is_always_readable = True
    source: CompressedSource

    def __init__(self, lineage: _Lineage, crc: int, source: CompressedSource) -> None:
        _, dtype, shape = lineage
        super().__init__(dtype, shape, source)
        self.lineage = lineage
        self.crc = crc


class CompressedPool:
    """The compressed tensors of one manager's snapshots. A delta refers to its base, which keeps that memory alive."""

    def __init__(self) -> None:
        self._snapshot_counts = Counter[_CompressedTensor]()
        self._tensors_by_crc: dict[tuple[_Lineage, int], _CompressedTensor] = {}
        # These two use dicts as ordered sets. A base is offered to new tensors only while a snapshot contains it.
        self._bases_by_lineage: dict[_Lineage, dict[_CompressedTensor, None]] = defaultdict(dict)
        self._deltas_by_base: dict[CompressedSource, dict[_CompressedTensor, None]] = defaultdict(dict)

    def compress_snapshot(self, snapshot: Snapshot, replaced: Snapshot | None) -> Snapshot:
        """Return `snapshot` with compressed copies of its tensors. The caller is about to release `replaced`."""
        tensor_keys = get_tensor_keys(snapshot)
        lineages: dict[TorchTensor, _Lineage] = {
            source: (key, source.dtype, source.shape)
            for source, key in tensor_keys.items()
            if source.nbytes >= MIN_COMPRESSED_BYTES
        }
        crcs = dict(zip(lineages, compute_crcs(list(lineages)), strict=True))
        compressed = self._find_unchanged_tensors(lineages, crcs)

        replaced_tensors = _list_compressed_tensors(replaced) if replaced else []
        expiring_tensors = {tensor for tensor in replaced_tensors if self._snapshot_counts[tensor] == 1}
        new_sources = [source for source in lineages if source not in compressed]
        encoders = [
            RecordEncoder(source, self._find_base(lineages[source], expiring_tensors)) for source in new_sources
        ]
        for source, record in zip(new_sources, _encode_records(encoders), strict=True):
            compressed[source] = _CompressedTensor(lineages[source], crcs[source], record)
        small_sources = [source for source in tensor_keys if source not in lineages]
        copies = copy_tensors(small_sources, torch.device("cpu"), set())
        for tensor in compressed.values():
            self._add_reference(tensor)
        return replace_tensors(snapshot, {**copies, **compressed})

    def _find_unchanged_tensors(
        self, lineages: Mapping[TorchTensor, _Lineage], crcs: Mapping[TorchTensor, int]
    ) -> dict[TorchTensor, _CompressedTensor]:
        tensor_pairs = [
            (source, self._tensors_by_crc[lineage, crcs[source]])
            for source, lineage in lineages.items()
            if (lineage, crcs[source]) in self._tensors_by_crc
        ]
        unequal_indices = find_unequal_pairs(tensor_pairs)
        return dict(pair for index, pair in enumerate(tensor_pairs) if index not in unequal_indices)

    def _find_base(self, lineage: _Lineage, expiring_tensors: set[_CompressedTensor]) -> CompressedSource | None:
        """Return the newest self-contained record of `lineage`, unless it already has the maximum of deltas."""
        for tensor in reversed(self._bases_by_lineage[lineage]):
            if tensor not in expiring_tensors:
                delta_count = len(self._deltas_by_base.get(tensor.source, ()))
                return tensor.source if delta_count < MAX_DELTAS_PER_BASE else None
        return None

    def _add_reference(self, tensor: _CompressedTensor) -> None:
        self._snapshot_counts[tensor] += 1
        self._tensors_by_crc[tensor.lineage, tensor.crc] = tensor
        if tensor.source.base is None:
            bases = self._bases_by_lineage[tensor.lineage]
            bases.pop(tensor, None)
            bases[tensor] = None  # now the newest
        else:
            self._deltas_by_base[tensor.source.base][tensor] = None

    def release_snapshots(self, snapshots: Iterable[Snapshot]) -> None:
        """Free the tensors that only `snapshots` contain, and each base that only one delta still needs."""
        affected_bases: dict[CompressedSource, _Lineage] = {}
        for snapshot in snapshots:
            for tensor in _list_compressed_tensors(snapshot):
                self._drop_reference(tensor)
                affected_bases[tensor.source.base or tensor.source] = tensor.lineage
        last_deltas: list[_CompressedTensor] = []
        for base, lineage in affected_bases.items():
            deltas = self._deltas_by_base.get(base, {})
            if len(deltas) == 1 and all(tensor.source is not base for tensor in self._bases_by_lineage[lineage]):
                last_deltas += deltas
        self._make_self_contained(last_deltas)

    def _drop_reference(self, tensor: _CompressedTensor) -> None:
        self._snapshot_counts[tensor] -= 1
        if self._snapshot_counts[tensor]:
            return
        del self._snapshot_counts[tensor]
        self._tensors_by_crc.pop((tensor.lineage, tensor.crc), None)
        if tensor.source.base is None:
            del self._bases_by_lineage[tensor.lineage][tensor]
        else:
            self._detach_delta(tensor, tensor.source.base)

    def _detach_delta(self, delta: _CompressedTensor, base: CompressedSource) -> None:
        del self._deltas_by_base[base][delta]
        if not self._deltas_by_base[base]:
            del self._deltas_by_base[base]

    def _make_self_contained(self, deltas: Sequence[_CompressedTensor]) -> None:
        for tensor, record in zip(deltas, _encode_records([RecordEncoder(delta) for delta in deltas]), strict=True):
            assert tensor.source.base is not None
            self._detach_delta(tensor, tensor.source.base)
            tensor.source = record
            tensor.inputs = (record,)
            # It comes from an old snapshot, so any other base is preferred.
            self._bases_by_lineage[tensor.lineage] = {tensor: None, **self._bases_by_lineage[tensor.lineage]}


def _encode_records(encoders: Sequence[RecordEncoder]) -> Iterator[CompressedSource]:
    for encoder, items in groupby(iter_record_parts(encoders), key=itemgetter(0)):
        record = MemoryBytes(b"".join(part for _, part in items), "The memory of a snapshot")
        yield CompressedSource(record, encoder.data.nbytes, encoder.base, "a tensor")


def _list_compressed_tensors(snapshot: Snapshot) -> list[_CompressedTensor]:
    tensors: Iterable[LazyTensor] = get_tensor_keys(snapshot)
    return [tensor for tensor in tensors if isinstance(tensor, _CompressedTensor)]
