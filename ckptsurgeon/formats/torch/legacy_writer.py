"""Planning the files that `torch.save` wrote before 1.6, and plain pickles, whose storages are such files."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Global, Instance
from ckptsurgeon.formats.pickles.known_types import build_bytes_node
from ckptsurgeon.formats.pickles.nesting import PickleGraph
from ckptsurgeon.formats.pickles.rendering import render_bytes
from ckptsurgeon.formats.pickles.writer import PersistentId, dump_nodes
from ckptsurgeon.formats.torch.graph_writer import dump_graph
from ckptsurgeon.formats.torch.legacy_reader import MAGIC_NUMBER
from ckptsurgeon.formats.torch.storage_plan import NewStorage, StoragePlan
from ckptsurgeon.storage.writer import Output, plan_raw_file
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import as_byte_tensor

_FORMAT_VERSION = 1001
_SYSTEM_INFO = {
    "protocol_version": _FORMAT_VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_LOAD_FROM_BYTES = Global("torch.storage", "_load_from_bytes")


class _LegacyStoragePlan(StoragePlan):
    untyped_class = Global("torch", "ByteStorage")  # torch's legacy loader needs a storage class that has a dtype

    def build_storage_reference(self, storage: NewStorage) -> Any:
        view_metadata = None
        return PersistentId((*super().build_storage_reference(storage).identifier, view_metadata))


class _InlineStoragePlan(StoragePlan):
    """Stores each storage as the bytes of a legacy file, as `pickle.dump` does. Elements are computed in memory."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        super().__init__(nodes)
        self._calls: dict[NewStorage, Instance] = {}
        self._total_bytes = 0

    def build_storage_reference(self, storage: NewStorage) -> Any:
        if storage not in self._calls:
            self._total_bytes += storage.content.nbytes
            limits.validate_limit(self._total_bytes, limits.MAX_PICKLE_BYTES, "bytes of pickle", "The output")
            inner_plan = _LegacyStoragePlan([])
            pickled = dump_nodes(inner_plan.build_storage_reference(storage), 2, {}, inner_plan.expand_node)
            content = render_bytes(_plan_legacy_layout(pickled, inner_plan.keys))
            self._calls[storage] = Instance("REDUCE", _LOAD_FROM_BYTES, (build_bytes_node(content, protocol=3),))
        return self._calls[storage]


def plan_legacy_graph(graph: PickleGraph, protocol: int) -> Output:
    pickled, storages = dump_graph(graph, protocol, _LegacyStoragePlan)
    return _plan_legacy_layout(pickled, storages.keys)


def plan_pickle_graph(graph: PickleGraph, protocol: int) -> Output:
    pickled, _ = dump_graph(graph, protocol, _InlineStoragePlan)
    return plan_raw_file(pickled)


def _plan_legacy_layout(pickled: bytes, storage_keys: Mapping[NewStorage, str]) -> Output:
    """Plan three header pickles, `pickled`, the list of keys, and then each storage after its element count."""
    header = b"".join(pickle.dumps(value, 2) for value in (MAGIC_NUMBER, _FORMAT_VERSION, _SYSTEM_INFO))
    contents = [as_byte_tensor(header + pickled + pickle.dumps(list(storage_keys.values()), 2))]
    for storage in storage_keys:
        element_count = storage.content.nbytes // (storage.dtype or UINT8).itemsize
        contents += [as_byte_tensor(element_count.to_bytes(8, "little")), storage.content]
    segments = []
    offset = 0
    for content in contents:
        segments.append((offset, content))
        offset += content.nbytes
    return Output(offset, segments, lambda _: ())
