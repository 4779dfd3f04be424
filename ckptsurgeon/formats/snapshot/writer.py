"""Writing one rank's data files for a snapshot, and building its record for the manifest."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.pickles.nesting import PickleGraph
from ckptsurgeon.formats.snapshot import manifest_keys
from ckptsurgeon.formats.snapshot.compressed_packs import RecordLookup, TensorToCompress, store_compressed_tensors
from ckptsurgeon.formats.snapshot.entries import CompressedEntry, PackEntry, RankRecord, encode_location
from ckptsurgeon.formats.snapshot.packs import PackReader, create_unique_keys, to_packable_tensor
from ckptsurgeon.formats.snapshot.record_writer import MIN_COMPRESSED_BYTES
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.storage import atomic_file
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.checksums import compute_crcs, validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor, Shape, StoredTensor, as_byte_tensor
lazy from ckptsurgeon.formats.pickles.python_bridge import decode_nodes, encode_as_nodes

DuplicateLookup = Callable[[Sequence[tuple[str, int, int]]], Sequence[PackEntry | None]]
"""For each tensor's `(key, nbytes, crc)`, returns a pack entry that may contain the same bytes, or None."""

type _Sections = Mapping[str, Mapping[str, LazyTensor]]
type _Locations = dict[_LocalTensor, PackEntry | CompressedEntry]


class _LocalTensor(NamedTuple):
    section: str
    name: str
    data: LazyTensor  # for a sharded tensor, the shard of this rank
    shard_offsets: Shape = ()

    @property
    def key(self) -> str:
        """The preferred key in a pack."""
        return self.name if self.section == manifest_keys.WEIGHTS else f"{self.section}/{self.name}"

    @property
    def compressed_key(self) -> str:
        """The preferred key in a compressed pack. It identifies the shard, since a base is looked up by its key."""
        return f"{self.key}@{','.join(map(str, self.shard_offsets))}" if self.shard_offsets else self.key


def write_rank_files(
    data_directory: str,
    file_prefix: str,
    snapshot: Snapshot,
    find_duplicates: DuplicateLookup | None,
    find_records: RecordLookup | None,
) -> RankRecord:
    """Write one rank's data files, and return its record for the manifest.

    Args:
        data_directory: The store's data directory.
        file_prefix: The start of each new file's name.
        snapshot: The snapshot of this rank.
        find_duplicates: Finds tensors that the store already contains, which are not written again. None skips the
            search.
        find_records: Finds the compressed records that a tensor can reuse. None writes the tensors uncompressed.
    """
    sections = snapshot.sections
    ties = snapshot.weights.find_ties()
    auxiliary_outputs = _plan_auxiliary_files(snapshot)
    tensors = _list_local_tensors(sections, ties)
    locations = _store_tensors(data_directory, file_prefix, tensors, snapshot.weights, find_duplicates, find_records)

    rank_record = _build_rank_fields(snapshot, ties)
    for file_key in manifest_keys.AUXILIARY_FILES:
        rank_record[file_key] = f"{file_prefix}.{file_key}.pt" if file_key in auxiliary_outputs else None
    rank_record[manifest_keys.PACK_SIZES] = _collect_pack_sizes(locations)
    rank_record[manifest_keys.AUXILIARY_CRCS] = {
        file_key: _write_auxiliary_file(os.path.join(data_directory, rank_record[file_key]), output)
        for file_key, output in auxiliary_outputs.items()
    }
    return rank_record | _build_section_records(sections, ties, locations)


def _list_local_tensors(sections: _Sections, ties: Ties) -> list[_LocalTensor]:
    """Return the tensors to store. Tied weights are listed once, under their first name."""
    tensors = []
    for section, section_tensors in sections.items():
        for name, data in section_tensors.items():
            if section == manifest_keys.WEIGHTS and name != ties.get_first_name(name):
                continue
            if isinstance(data, LocalShard):
                tensors.append(_LocalTensor(section, name, data.local, data.offsets))
            else:
                tensors.append(_LocalTensor(section, name, data))
    return tensors


def _store_tensors(
    data_directory: str,
    file_prefix: str,
    tensors: Sequence[_LocalTensor],
    weights: Index,
    find_duplicates: DuplicateLookup | None,
    find_records: RecordLookup | None,
) -> _Locations:
    """Write the `tensors` that the store lacks to new packs, and return the locations of all `tensors`."""
    limits.validate_dimension_count(tensor.data.shape for tensor in tensors)
    validate_readable(tensor.data for tensor in tensors)
    # A CRC is normally computed during the write. It is needed earlier to find duplicates, and for a tensor from a
    # file, whose disk blocks may be reflinked without being read.
    needs_all_crcs = find_duplicates or find_records
    early_crc_tensors = [tensor for tensor in tensors if needs_all_crcs or isinstance(tensor.data, StoredTensor)]
    known_crcs = dict(zip(early_crc_tensors, compute_crcs([tensor.data for tensor in early_crc_tensors]), strict=True))
    locations: _Locations = {}
    if find_duplicates:
        locations.update(_find_stored_tensors(data_directory, known_crcs, find_duplicates))
    if find_records:
        to_compress = {
            tensor: TensorToCompress(tensor.compressed_key, tensor.data, known_crcs[tensor])
            for tensor in tensors
            if tensor not in locations and tensor.data.nbytes >= MIN_COMPRESSED_BYTES
        }
        entries = store_compressed_tensors(data_directory, file_prefix, list(to_compress.values()), find_records)
        locations.update(zip(to_compress, entries, strict=True))
    new_tensors = [tensor for tensor in tensors if tensor not in locations]
    if new_tensors:
        locations.update(_write_pack(data_directory, f"{file_prefix}.safetensors", new_tensors, known_crcs, weights))
    return locations


def _collect_pack_sizes(locations: _Locations) -> dict[str, int | None]:
    sizes = {}
    for entry in locations.values():
        for block in entry.blocks if isinstance(entry, CompressedEntry) else [entry]:
            sizes[block.file] = block.pack_size
    return sizes


def _build_rank_fields(snapshot: Snapshot, ties: Ties) -> RankRecord:
    """Return the fields of a rank record that do not refer to data files."""
    weights = snapshot.weights
    implied_names = [name for name, entry in weights.tensors.items() if getattr(entry.format_details, "implied", False)]
    return {
        manifest_keys.IS_COMPLETE: snapshot.is_complete,
        manifest_keys.IS_SCOPED: snapshot.is_scoped,
        manifest_keys.SOURCE_FILE_NAME: snapshot.file_name,
        manifest_keys.FILE_METADATA: dict(weights.metadata),
        manifest_keys.CONFIG: weights.config,
        manifest_keys.TIE_GROUPS: ties.groups,
        manifest_keys.IMPLIED_NAMES: implied_names,
        manifest_keys.MODULE_VERSIONS: {} if weights.layout else dict(weights.module_versions),
    }


def _build_section_records(sections: _Sections, ties: Ties, locations: _Locations) -> dict[str, dict[str, Any]]:
    entries_by_name = {(tensor.section, tensor.name): entry for tensor, entry in locations.items()}
    section_records = {}
    for section, tensors in sections.items():
        section_ties = ties if section == manifest_keys.WEIGHTS else Ties()
        section_records[section] = {
            name: _build_tensor_record(data, entries_by_name[section, section_ties.get_first_name(name)])
            for name, data in tensors.items()
        }
    return section_records


def _build_tensor_record(data: LazyTensor, entry: PackEntry | CompressedEntry) -> dict[str, Any]:
    record = encode_location(entry)
    record[manifest_keys.DTYPE] = data.dtype.name
    if isinstance(data, LocalShard):
        record[manifest_keys.SHAPE] = data.local.shape
        record[manifest_keys.SHARD_OFFSETS] = data.offsets
        record[manifest_keys.GLOBAL_SHAPE] = data.shape
    else:
        record[manifest_keys.SHAPE] = data.shape
    return record


def _find_stored_tensors(
    data_directory: str, tensor_crcs: Mapping[_LocalTensor, int], find_duplicates: DuplicateLookup
) -> dict[_LocalTensor, PackEntry]:
    """Return the pack entry of each tensor in `tensor_crcs` whose bytes the store already contains."""
    candidates = find_duplicates([(tensor.key, tensor.data.nbytes, crc) for tensor, crc in tensor_crcs.items()])
    candidates_by_pack: dict[str, dict[_LocalTensor, PackEntry]] = defaultdict(dict)
    for (tensor, crc), entry in zip(tensor_crcs.items(), candidates, strict=True):
        if entry is not None:
            # An entry of store format 1 has no CRC, so the tensor's CRC is used.
            candidate = PackEntry(entry.file, entry.key, entry.nbytes, crc, entry.offset, entry.pack_size)
            candidates_by_pack[entry.file][tensor] = candidate
    stored_entries: dict[_LocalTensor, PackEntry] = {}
    for pack_candidates in candidates_by_pack.values():  # only one pack is open at a time
        stored_entries |= _select_byte_identical_entries(PackReader(data_directory), pack_candidates)
    return stored_entries


def _select_byte_identical_entries(
    pack_reader: PackReader, candidates: Mapping[_LocalTensor, PackEntry]
) -> dict[_LocalTensor, PackEntry]:
    """Return the `candidates` whose stored bytes equal the tensor's bytes, with their current offsets.

    An equal CRC is not sufficient: different tensors can have the same CRC, and a stored tensor may be corrupt.
    """
    located_entries = []
    tensor_pairs = []
    for tensor, entry in candidates.items():
        with suppress(SurgeryError):
            byte_range = pack_reader.locate_entry(entry)
            pack = byte_range.parent
            stored_data = StoredTensor(tensor.data.dtype, tensor.data.shape, pack, byte_range.start)
            current_entry = PackEntry(entry.file, entry.key, entry.nbytes, entry.crc, byte_range.start, pack.size)
            located_entries.append((tensor, current_entry))
            tensor_pairs.append((tensor.data, stored_data))
    unequal_indices = find_unequal_pairs(tensor_pairs, unreadable_differs=True)
    return {tensor: entry for index, (tensor, entry) in enumerate(located_entries) if index not in unequal_indices}


def _write_pack(
    data_directory: str,
    file_name: str,
    tensors: Sequence[_LocalTensor],
    known_crcs: Mapping[_LocalTensor, int],
    weights: Index,
) -> dict[_LocalTensor, PackEntry]:
    entries: dict[str, TensorEntry] = {}
    for tensor, key in zip(tensors, create_unique_keys([tensor.key for tensor in tensors]), strict=True):
        origin = weights.tensors[tensor.name].format_details if tensor.section == manifest_keys.WEIGHTS else None
        entries[key] = TensorEntry(to_packable_tensor(tensor.data), None, origin)
    output = safetensors.plan_tensors(entries, {})
    indices_by_data = {data: index for index, (_, data) in enumerate(output.segments)}
    segment_indices = [indices_by_data[entry.data] for entry in entries.values()]
    indices_without_crc = {
        index
        for tensor, index in zip(tensors, segment_indices, strict=True)
        if not isinstance(tensor.data, StoredTensor)
    }
    path = os.path.join(data_directory, file_name)
    written_crcs = atomic_file.create_file(path, replace(output, crc_indices=indices_without_crc))

    pack_entries = {}
    for tensor, key, index in zip(tensors, entries, segment_indices, strict=True):
        crc = written_crcs[index] if index in written_crcs else known_crcs[tensor]
        offset, _ = output.segments[index]
        pack_entries[tensor] = PackEntry(file_name, key, tensor.data.nbytes, crc, offset, output.size)
    return pack_entries


def _plan_auxiliary_files(snapshot: Snapshot) -> dict[str, Output]:
    """Return the layouts of the auxiliary files of `snapshot`, by their keys in `manifest_keys.AUXILIARY_FILES`."""
    weights = snapshot.weights
    outputs = {}
    if weights.layout:
        placeholders = {
            name: TensorEntry(_create_placeholder(entry), None, entry.format_details)
            for name, entry in weights.tensors.items()
            if not weights.is_embedded(name)
        }
        structure = replace(weights, entries={**weights.entries, **placeholders}, metadata={})
        outputs[manifest_keys.STRUCTURE_FILE] = zip_file.plan_file(structure)
    if snapshot.get_training_state:
        node = encode_as_nodes(snapshot.get_training_state())
        with limits.translate_output_limit_errors(
            "Pass fewer objects in also=[...], or register their tensors in the model."
        ):
            outputs[manifest_keys.TRAINING_STATE_FILE] = zip_file.plan_graph(PickleGraph(node))
        decode_nodes(node, "The training state, which a store must be able to read back,", trust_originals=False)
    return outputs


def _create_placeholder(entry: TensorEntry) -> LazyTensor:
    """Return an empty placeholder for `entry`. It has dimensions only to record the channels-last format."""
    empty = as_byte_tensor(b"")
    if getattr(entry.format_details, "is_channels_last", False):
        return empty.slice_flat(0, (0, *[2] * len(entry.data.shape[1:])))
    return empty


def _write_auxiliary_file(path: str, output: Output) -> int:
    """Write `output` to `path`, and return the CRC of the file."""
    atomic_file.create_file(path, output)
    return compute_crcs([as_byte_tensor(LocalFile(path))])[0]
