"""Packs: the safetensors files that contain a store's tensors. Each snapshot writes its new tensors to a new pack."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import numpy as np

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.snapshot import COMPACTION_THRESHOLD
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.safetensors import SafetensorsOrigin
from ckptsurgeon.formats.snapshot.entries import PackEntry
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import Array, ByteRange, ByteSource
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor

TEMPORARY_FILE = ".ckptsurgeon.unfinished"
_MAX_OPEN_PACKS = 32
_RESERVED_PACK_KEYS = ("", "__metadata__")  # for an entire auxiliary file, and for safetensors' metadata

type _PackLayout = dict[str, tuple[int, int]]  # the offset and the size of each key


class PackReader:
    """Locates the bytes of pack entries. The first `max_open_packs` packs remain open, even if deleted."""

    def __init__(self, data_directory: str, max_open_packs: int = _MAX_OPEN_PACKS) -> None:
        self._data_directory = data_directory
        self._max_open_packs = max_open_packs
        self._open_packs: dict[str, LocalFile] = {}
        self._layouts: dict[tuple[str, int], _PackLayout] = {}  # by file name and pack size

    def open_entry(self, entry: PackEntry) -> ByteSource:
        """Return the bytes of `entry`, for reading later. Unless its pack remains open, each read reopens the pack."""
        byte_range = self.locate_entry(entry)
        if entry.file in self._open_packs:
            return byte_range
        return _ReopeningSource(self, entry, byte_range.path)

    def refresh_entry(self, entry: PackEntry) -> PackEntry:
        """Return `entry` with its current offset and pack size, which change when the pack is compacted."""
        byte_range = self.locate_entry(entry)
        return entry._replace(offset=byte_range.start, pack_size=byte_range.parent.size)

    def locate_entry(self, entry: PackEntry) -> ByteRange:
        """Return the current range of `entry`. The pack's header is read if `entry.offset` is missing or stale."""
        pack = self._open_packs.get(entry.file) or LocalFile(os.path.join(self._data_directory, entry.file))
        if len(self._open_packs) < self._max_open_packs:
            self._open_packs[entry.file] = pack
        if entry.offset is not None and entry.pack_size == pack.size:
            return ByteRange(pack, entry.offset, entry.nbytes)
        if (entry.file, pack.size) not in self._layouts:
            tensors = safetensors.read_header(pack).tensors
            self._layouts[entry.file, pack.size] = {key: (data.offset, data.nbytes) for key, data in tensors.items()}
        offset, nbytes = self._layouts[entry.file, pack.size].get(entry.key, (0, None))
        if nbytes != entry.nbytes:
            problem = "is missing" if nbytes is None else f"has {nbytes:,} bytes, expected {entry.nbytes:,}"
            raise build_corruption_error(pack.path, f"its tensor {escape_control_characters(entry.key)} {problem}")
        return ByteRange(pack, offset, entry.nbytes)


class _ReopeningSource(ByteSource):
    """The bytes of an entry whose pack is reopened for each read, and may be compacted between reads."""

    def __init__(self, pack_reader: PackReader, entry: PackEntry, path: str) -> None:
        self.path = path
        self.size = entry.nbytes
        self._pack_reader = pack_reader
        self._entry = entry

    def read_into(self, out: Array, offset: int) -> None:
        self._pack_reader.locate_entry(self._entry).read_into(out, offset)

    def validate_readable(self) -> None:
        self._pack_reader.locate_entry(self._entry)


def create_unique_keys(preferred_keys: Iterable[str]) -> list[str]:
    """Return distinct keys for the tensors of a new pack, by appending `~` where necessary."""
    keys: dict[str, None] = {}
    for key in preferred_keys:
        while key in keys or key in _RESERVED_PACK_KEYS:
            key += "~"
        keys[key] = None
    return list(keys)


def to_packable_tensor(data: LazyTensor) -> LazyTensor:
    """Return `data`, or a view of its raw bytes if its dtype is 4-bit or is not supported by safetensors."""
    return data if data.dtype.code and data.dtype.code != "F4" else _RawBytes(data)


class _RawBytes(LazyTensor):
    def __init__(self, data: LazyTensor) -> None:
        super().__init__(UINT8, (data.nbytes,))
        self.inputs = (data,)
        self.read_unit = data.read_unit * data.dtype.itemsize
        self._data = data

    def read(self, start: int, stop: int) -> Array:
        itemsize = self._data.dtype.itemsize
        element_stop = (stop + itemsize - 1) // itemsize  # rounded up
        elements = self._data.read(start // itemsize, element_stop)
        return elements.view(np.uint8)[start % itemsize :][: stop - start]


def delete_or_compact_data_file(data_directory: str, file_name: str, live_sizes: Mapping[str, int]) -> None:
    """Delete `file_name` if it is unused, or compact it if its used fraction is below `COMPACTION_THRESHOLD`.

    `live_sizes` has the size of each key that is still in use. Compaction preserves the file name and the keys, so no
    manifest changes. A pack is not modified if it is corrupt or the disk is full.
    """
    path = os.path.join(data_directory, file_name)
    with suppress(OSError, SurgeryError):
        if not live_sizes:
            os.unlink(path)
        elif file_name.endswith(".safetensors"):
            live_bytes = sum(live_sizes.values())
            if live_bytes < COMPACTION_THRESHOLD * os.path.getsize(path):
                _compact_pack(LocalFile(path), live_sizes)


def _compact_pack(pack: LocalFile, live_keys: Collection[str]) -> None:
    tensors: Mapping[str, StoredTensor] = safetensors.read_header(pack).tensors
    if any(key not in tensors for key in live_keys):
        return
    live_entries = {key: TensorEntry(tensors[key], None, SafetensorsOrigin(tensors[key].offset)) for key in live_keys}
    output = safetensors.plan_tensors(live_entries, {})
    if output.size < COMPACTION_THRESHOLD * pack.size:
        write_store_file(pack.path, output)


def write_store_file(path: str, output: Output) -> None:
    """Write `output` to `path` atomically. The caller must hold the store's lock.

    Under the lock, one fixed temporary name suffices. It also makes a killed job's temporary file easy to identify.
    """
    atomic_file.write_file_atomically(path, output, os.path.join(os.path.dirname(path), TEMPORARY_FILE))
