"""Reading the files that `torch.save` wrote before 1.6: five pickles, then the storages. Also plain pickles."""

from collections.abc import Iterable
from typing import Any

from ckptsurgeon.contents.pickle_nodes import Global, Storage, TensorNode, describe_node
from ckptsurgeon.errors import build_corruption_error, translate_parse_errors
from ckptsurgeon.formats.pickles.known_types import as_bytes
from ckptsurgeon.formats.torch.tensor_reader import TorchReader
from ckptsurgeon.tensors.byte_sources import ByteRange, ByteSource, MemoryBytes
from ckptsurgeon.tensors.dtypes import UINT8, DType
from ckptsurgeon.tensors.threads import iter_prefetched_sources

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8  # each storage is preceded by its element count


class LegacyReader(TorchReader):
    def __init__(self, source: ByteSource, is_embedded: bool = False) -> None:
        super().__init__(source)
        self.has_header = False  # remains False for a plain pickle
        self._is_embedded = is_embedded
        self._storage_ranges: dict[str, tuple[ByteRange, int]] = {}  # by key, with the item size
        self._storage_views: dict[tuple[Any, ...], Storage] = {}
        self._inline_storages: dict[int, tuple[Any, Storage]] = {}  # by the id of the bytes node, with that node

    def open_storage(self, key: str, dtype: DType | None, nbytes: int, location: str) -> Storage:
        # The storage's offset is known only after the last pickle, so `_locate_storages` sets it.
        itemsize = (dtype or UINT8).itemsize
        byte_range, _ = self._storage_ranges.setdefault(key, (ByteRange(self.source, 0, nbytes), itemsize))
        return Storage(dtype, min(nbytes, byte_range.size), location, byte_range)

    def load_persistent_id(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # a class, saved along with its source code
            return identifier[1]
        storage = super().load_persistent_id(identifier)
        if len(identifier) < 6 or identifier[5] is None:
            return storage
        _, offset, size = identifier[5]  # the storage is a view of another, in elements
        if type(offset) is not int or type(size) is not int:
            raise ValueError(
                f"a storage view with the offset {describe_node(offset)} and the size {describe_node(size)}, "
                "expected integers"
            )
        itemsize = (storage.dtype or UINT8).itemsize
        byte_range = ByteRange(storage.source, offset * itemsize, size * itemsize)
        view = Storage(storage.dtype, size * itemsize, storage.location, byte_range)
        return self._storage_views.setdefault((storage, offset, size), view)

    def _decode_torch_call(self, function: Global, args: tuple[Any, ...]) -> TensorNode | Storage | None:
        if function.name != "_load_from_bytes" or self._is_embedded:
            return super()._decode_torch_call(function, args)
        # `pickle.dump` stores each storage as the bytes of a complete legacy file.
        bytes_node = args[0]
        if id(bytes_node) not in self._inline_storages:
            storage = LegacyReader(MemoryBytes(as_bytes(bytes_node), self.source.path), is_embedded=True).load_file()
            if not isinstance(storage, Storage):
                raise ValueError(f"embedded bytes that contain {describe_node(storage)}, expected a storage")
            self._inline_storages[id(bytes_node)] = bytes_node, storage
        return self._inline_storages[id(bytes_node)][1]

    def load_file(self) -> Any:
        """Read the pickles, locate the storages after them, and return the root node."""
        root = self.load()
        storage_keys = []
        if type(root) is int and root == MAGIC_NUMBER:
            self.has_header = True
            self.load()  # the format version
            self.load()  # the system information
            root = self.load()
            storage_keys = self.load()
        with translate_parse_errors(self.source.path, "its list of storages"):
            self._locate_storages(storage_keys)
        return root

    def _locate_storages(self, storage_keys: Iterable[Any]) -> None:
        """Set the offset of each storage, and validate its size. They are stored in the order of `storage_keys`."""
        offset = self.stream.offset
        unlocated_ranges = dict(self._storage_ranges)
        count_fields = []
        expected_counts = []
        for key in storage_keys:
            byte_range, itemsize = unlocated_ranges.pop(key if isinstance(key, str) else "")
            byte_range.start = offset + _COUNT_BYTES
            end = byte_range.start + byte_range.size
            if end > self.source.size:
                raise build_corruption_error(
                    self.source.path, f"it is truncated, at {self.source.size:,} of at least {end:,} bytes"
                )
            count_fields.append(ByteRange(self.source, offset, _COUNT_BYTES))
            expected_counts.append(byte_range.size // itemsize)
            offset = end
        counts = [
            int.from_bytes(field.read(0, _COUNT_BYTES), "little") for field in iter_prefetched_sources(count_fields)
        ]
        for count, expected_count in zip(counts, expected_counts, strict=True):
            if count != expected_count:
                raise ValueError(f"a storage of {count:,} elements, where the pickle declares {expected_count:,}")
        if unlocated_ranges:
            raise ValueError(f"the storage {next(iter(unlocated_ranges))!r} is missing")
