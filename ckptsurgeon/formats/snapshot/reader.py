"""Reading a manifest as a `Snapshot` of lazy, checksummed tensors."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptsurgeon.contents.entries import TensorEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.format import Format
from ckptsurgeon.formats.pickles.known_types import as_shape
from ckptsurgeon.formats.safetensors import SafetensorsOrigin
from ckptsurgeon.formats.snapshot import manifest_keys
from ckptsurgeon.formats.snapshot.entries import PackEntry, get_block_id
from ckptsurgeon.formats.snapshot.manifests import DATA_DIRECTORY, MANIFEST_SUFFIX, Manifest, read_manifest
from ckptsurgeon.formats.snapshot.packs import PackReader
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.storage.file_reader import LocalFile, get_file_stamp
from ckptsurgeon.storage.location import Location
from ckptsurgeon.storage.paths import is_remote
from ckptsurgeon.tensors.blocks import BlockTensor, is_exact_cover
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.checksums import ChecksummedSource, verify_crcs
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.lazy import LazyTensor, StoredTensor
lazy from ckptsurgeon.formats.pickles.python_bridge import decode_nodes
lazy from ckptsurgeon.formats.snapshot.record_reader import CompressedSource


@pause_gc()
def read_snapshot(manifest_path: str, rank: int = 0, world_size: int = 1) -> Snapshot:
    """Read the snapshot at `manifest_path` for `rank`.

    If `world_size` is the number of ranks that wrote the snapshot, `rank` gets its own buffers and random generators.
    Otherwise it gets the buffers and generators of rank 0.
    """
    data_directory = os.path.join(os.path.dirname(os.path.abspath(manifest_path)), DATA_DIRECTORY)
    while True:
        manifest = read_manifest(manifest_path)
        try:
            with translate_parse_errors(manifest_path, "the manifest"):
                return _SnapshotReader(manifest, data_directory, rank, world_size).build_snapshot()
        except SurgeryError:
            # Retry if another job has replaced the manifest, and so deleted its data files.
            if get_file_stamp(manifest_path) == manifest.stamp:
                raise


class _SnapshotReader:
    def __init__(self, manifest: Manifest, data_directory: str, rank: int, world_size: int) -> None:
        self._manifest = manifest
        self._data_directory = data_directory
        self._pack_reader = PackReader(data_directory)
        self._rank_record = manifest.rank_records[rank if len(manifest.rank_records) == world_size else 0]
        self._label = f'snapshot "{escape_control_characters(manifest.header.name)}"'
        self._checksummed_sources: list[ChecksummedSource] = []

    def build_snapshot(self) -> Snapshot:
        rank_record = self._rank_record
        weights = self._open_section(manifest_keys.WEIGHTS)
        non_persistent = self._open_section(manifest_keys.NON_PERSISTENT_BUFFERS)
        optimizer_state = self._open_section(manifest_keys.OPTIMIZER_STATE)
        read_state = None
        if rank_record[manifest_keys.TRAINING_STATE_FILE] is not None:
            read_state = partial(_read_training_state, self._open_auxiliary_file(manifest_keys.TRAINING_STATE_FILE))
        index = replace(
            self._build_index(weights),
            metadata=dict(rank_record[manifest_keys.FILE_METADATA]),
            config=rank_record[manifest_keys.CONFIG],
            checksums=self._checksummed_sources,
        )
        return Snapshot(
            index,
            is_complete=bool(rank_record[manifest_keys.IS_COMPLETE]),
            non_persistent=non_persistent,
            optimizer_state=optimizer_state,
            get_training_state=read_state,
            file_name=rank_record[manifest_keys.SOURCE_FILE_NAME],
            is_scoped=bool(rank_record.get(manifest_keys.IS_SCOPED)),
            metadata=self._manifest.header.metadata,
        )

    def _open_section(self, section: str) -> dict[str, LazyTensor]:
        tensors = {}
        for name, tensor_record in self._rank_record[section].items():
            if manifest_keys.SHARD_OFFSETS in tensor_record:
                tensors[name] = self._assemble_shards(section, name)
            else:
                tensors[name] = self._open_tensor(tensor_record, name)
        return tensors

    def _assemble_shards(self, section: str, name: str) -> LazyTensor:
        """Return the global tensor `name` of `section`, which consists of the shards of all ranks."""
        shard_records = {}  # by offsets, since replicated shards occur on several ranks
        for rank_record in self._manifest.rank_records:
            shard_record = rank_record[section][name]
            if 0 not in shard_record[manifest_keys.SHAPE]:
                shard_records[tuple(shard_record[manifest_keys.SHARD_OFFSETS])] = shard_record
        blocks = [(as_shape(offsets), self._open_tensor(record, name)) for offsets, record in shard_records.items()]
        own_record = self._rank_record[section][name]
        global_shape = as_shape(own_record[manifest_keys.GLOBAL_SHAPE])
        if not is_exact_cover(global_shape, blocks):
            raise ValueError(
                f"the shards of {escape_control_characters(name)} do not cover its shape {global_shape} exactly"
            )
        return BlockTensor(DTYPES_BY_NAME[own_record[manifest_keys.DTYPE]], global_shape, blocks)

    def _open_tensor(self, tensor_record: Mapping[str, Any], name: str) -> LazyTensor:
        block_id = get_block_id(tensor_record)
        description = escape_control_characters(name)
        source: ByteSource
        if manifest_keys.RECORD_BYTES in tensor_record:
            entry = self._manifest.compressed_entries[block_id]
            source = self._open_record(entry.record, entry.base, entry.nbytes, description)
        else:
            source = self._open_block(self._manifest.entries[block_id], description)
        dtype = DTYPES_BY_NAME[tensor_record[manifest_keys.DTYPE]]
        data = StoredTensor(dtype, as_shape(tensor_record[manifest_keys.SHAPE]), source)
        if data.nbytes != source.size:
            raise ValueError(f"{description} has {source.size} bytes, but its shape and dtype require {data.nbytes}")
        return data

    def _open_block(self, entry: PackEntry, description: str) -> ByteSource:
        return self._wrap_with_checksum(self._pack_reader.open_entry(entry), entry.crc, description)

    def _open_record(
        self, record: PackEntry, base: PackEntry | None, nbytes: int, description: str
    ) -> CompressedSource:
        base_source = None if base is None else self._open_record(base, None, nbytes, f"the base of {description}")
        record_source = self._open_block(record, description)
        record_id = (self._data_directory, record.block_id, nbytes)
        return CompressedSource(record_source, nbytes, base_source, f"{description} in {self._label}", record_id)

    def _open_auxiliary_file(self, file_key: str) -> ByteSource:
        """Open the auxiliary file `file_key`, which is one of `manifest_keys.AUXILIARY_FILES`."""
        file = LocalFile(os.path.join(self._data_directory, self._rank_record[file_key]))
        crc = self._rank_record.get(manifest_keys.AUXILIARY_CRCS, {}).get(file_key)
        return self._wrap_with_checksum(file, crc, f"the {file_key}")

    def _wrap_with_checksum(self, source: ByteSource, crc: int | None, description: str) -> ByteSource:
        if crc is None:  # store format 1
            return source
        checksummed_source = ChecksummedSource(source, crc, f"{description} in {self._label}", verify_in_full=True)
        self._checksummed_sources.append(checksummed_source)
        return checksummed_source

    def _build_index(self, tensors: dict[str, LazyTensor]) -> Index:
        """Return the index of the weights `tensors`, with their ties."""
        ties = Ties.from_groups(self._rank_record[manifest_keys.TIE_GROUPS])
        tensors |= {name: tensors[ties.get_first_name(name)] for name in ties}
        if self._rank_record[manifest_keys.STRUCTURE_FILE] is None:
            return self._build_flat_index(tensors, ties)
        return self._build_nested_index(tensors, ties)

    def _build_flat_index(self, tensors: Mapping[str, LazyTensor], ties: Ties) -> Index:
        markers = create_tie_markers(ties)
        implied_names = set(self._rank_record[manifest_keys.IMPLIED_NAMES])
        entries = {
            name: TensorEntry(data, markers.get(name), SafetensorsOrigin(tensor_index, name in implied_names))
            for tensor_index, (name, data) in enumerate(tensors.items())
        }
        return Index(entries, self._label, module_versions=dict(self._rank_record[manifest_keys.MODULE_VERSIONS]))

    def _build_nested_index(self, tensors: Mapping[str, LazyTensor], ties: Ties) -> Index:
        """Read the containers from the structure file, and replace its placeholders with `tensors`."""
        markers = create_tie_markers(ties)
        structure_file = self._open_auxiliary_file(manifest_keys.STRUCTURE_FILE)
        _verify_checksum(structure_file)
        structure = zip_file.read_file(structure_file)
        entries = dict(structure.entries)
        for name, placeholder in structure.tensors.items():
            if name in tensors and not structure.is_embedded(name):
                entries[name] = TensorEntry(tensors[name], markers.get(name), placeholder.format_details)
        return Index(
            entries,
            self._label,
            layout=structure.layout,
            has_saved_order=True,
            module_versions=structure.module_versions,
        )


def _verify_checksum(source: ByteSource) -> None:
    if isinstance(source, ChecksummedSource):
        verify_crcs([source])


def _read_training_state(file: ByteSource) -> Any:
    _verify_checksum(file)
    return decode_nodes(zip_file.read_root_node(file), file.path)


def _find_manifest_names(location: Location) -> list[str]:
    return [name for name in location.files if name.endswith(MANIFEST_SUFFIX) and "/" not in name]


def _is_manifest_or_store(location: Location) -> bool:
    return location.file_name.endswith(MANIFEST_SUFFIX) or bool(_find_manifest_names(location))


def _read_snapshot_weights(location: Location) -> Index:
    """Open the snapshot whose manifest is at `location` as a checkpoint of its weights."""
    address = location.address
    if is_remote(address):
        raise SurgeryError(f"{address} belongs to a snapshot store, which must be local.", "Download the store first.")
    if location.is_directory:
        example = os.path.join(address, _find_manifest_names(location)[0])
        raise SurgeryError(
            f"{address} is a snapshot store.", f"Pass the path of one manifest in it, such as {example}."
        )
    return replace(read_snapshot(address).weights, format=FORMAT.name)


FORMAT = Format(
    "snapshot", recognizes=_is_manifest_or_store, read=_read_snapshot_weights, read_only_as="a snapshot's manifest"
)
