"""Reading `torch.distributed.checkpoint` directories. The chunks of each tensor are joined as they are read."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.directory import Component, DcpDirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import TensorNode
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.tie_inference import mark_inferred_ties
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.dcp.file_names import DCP_METADATA, LIGHTNING_VALUES_FILE, RANK_METADATA, is_dcp_file
from ckptsurgeon.formats.pickles.containers import get_mapping_items
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.known_types import as_dtype, as_shape
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.formats.rank_files import build_missing_rank_error, find_rank_files, validate_ranks
from ckptsurgeon.formats.saved_offsets import parse_saved_offsets
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.storage.location import DirectoryFiles, Location, select_subdirectory_files
from ckptsurgeon.tensors.blocks import BlockTensor, is_exact_cover
from ckptsurgeon.tensors.byte_sources import Array, ByteRange, ByteSource
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.threads import iter_prefetched_sources

_MAX_LIST_GAP = 1000  # bounds the None items that one list index in .metadata can allocate
_RANK_SHARD_FILE = re.compile(r"__(?P<rank>[0-9]{1,9})_[0-9]+\.distcp")


class _ChunkTensor(LazyTensor):
    """One chunk of a tensor. It is stored as a complete torch file, which is parsed only when the chunk is read."""

    depth = 2

    def __init__(self, dtype: DType, shape: Shape, source: ByteSource) -> None:
        super().__init__(dtype, shape)
        self._source = source
        self.span = source.span

    @cached_property
    def _data(self) -> LazyTensor:
        node = zip_file.read_root_node(self._source)
        if not isinstance(node, TensorNode) or node.data.dtype is not self.dtype or node.data.shape != self.shape:
            raise build_corruption_error(
                self._source.path,
                f"one of its chunks is not a {self.dtype} tensor of shape {self.shape}, as .metadata declares",
            )
        return node.data

    def read(self, start: int, stop: int) -> Array:
        return self._data.read(start, stop)

    def read_into(self, out: Array, start: int) -> None:
        self._data.read_into(out, start)

    @property
    def inputs(self) -> Sequence[LazyTensor]:  # type: ignore[override]
        return (self._data,)


@pause_gc()
def read_directory(location: Location, directories: Sequence[str]) -> Index:
    """Read the DCP checkpoints in `directories` as one index. Each directory is "" or "subdirectory/"."""
    files = location.files
    label = location.address
    checkpoints = {
        directory: _DcpCheckpoint(
            select_subdirectory_files(files, directory[:-1]), posixpath.join(label, directory).rstrip("/")
        )
        for directory in directories
    }
    state_dicts = {directory[:-1]: checkpoint.read_state_dict() for directory, checkpoint in checkpoints.items()}
    root = state_dicts.get("", state_dicts)
    lightning_values = _read_lightning_values(files, root) if "" in state_dicts else None
    index = replace(flatten_graph({**root, **(lightning_values or {})}, label), has_saved_order=False)
    limits.validate_declared_size(
        index.nbytes, sum(checkpoint.stored_bytes for checkpoint in checkpoints.values()), label
    )
    mark_inferred_ties(index)
    directory_info = _build_directory_info(files, checkpoints, lightning_values)
    has_rank_metadata = any(DCP_METADATA not in checkpoint.files for checkpoint in checkpoints.values())
    notes = ["for entries that each rank saved separately, only rank 0's copy is written"] if has_rank_metadata else []
    return replace(index, directory=directory_info, report=Report(notes=notes))


def _build_directory_info(
    files: DirectoryFiles, checkpoints: Mapping[str, _DcpCheckpoint], lightning_values: Mapping[Any, Any] | None
) -> DcpDirectoryInfo:
    weights_files = [name for name in files if any(is_dcp_file(name, directory) for directory in checkpoints)]
    if lightning_values is not None:
        weights_files.append(LIGHTNING_VALUES_FILE)
    return DcpDirectoryInfo(
        [Component(weight_files=weights_files)],
        files,
        is_pretrained=False,
        directories=list(checkpoints),
        lightning_keys=None if lightning_values is None else list(lightning_values),
        is_flattened={directory: checkpoint.was_flattened for directory, checkpoint in checkpoints.items()},
    )


def _read_lightning_values(files: DirectoryFiles, dcp_keys: Collection[str]) -> dict[Any, Any] | None:
    """Read from `files` the values that Lightning saves outside DCP, such as the epoch and the schedulers.

    Returns None unless its file exists, and has a dict without any of `dcp_keys`.
    """
    if LIGHTNING_VALUES_FILE not in files:
        return None
    with translate_parse_errors(LIGHTNING_VALUES_FILE, "its content"):
        node = zip_file.read_root_node(files[LIGHTNING_VALUES_FILE]())
        values = dict(get_mapping_items(node))
    is_mapping = bool(values) or node == {}
    return values if is_mapping and values.keys().isdisjoint(dcp_keys) else None


@dataclass
class _TensorMetadata:
    """A tensor, as the metadata of one or more ranks describes it."""

    dtype: DType
    shape: Shape
    chunks: dict[tuple[Shape, Shape], None] = field(default_factory=dict)  # an ordered set of (offsets, sizes)


class _StorageInfo(NamedTuple):
    """The byte range of a chunk or a value."""

    file_name: str
    offset: int
    length: int


class _DcpCheckpoint:
    """One DCP checkpoint. The attributes that describe it are named as in torch's `Metadata`."""

    def __init__(self, files: DirectoryFiles, label: str) -> None:
        self.files = files
        self._label = label
        self._state_dict_metadata: dict[str, _TensorMetadata | None] = {}  # None for a non-tensor value
        self._storage_data: dict[tuple[str, Shape | None], _StorageInfo] = {}  # by name and chunk offsets
        self._planner_data: dict[str, Any] = {}  # the path of each name in the nested state_dict
        self._sources: dict[str, ByteSource] = {}
        self._safetensors_headers: dict[tuple[str, int], tuple[safetensors.SafetensorsHeader, dict[str, Shape]]] = {}
        # `dcp.layout` stores a tie once. These caches map all its names to the same node.
        self._chunks: dict[tuple[object, ...], LazyTensor] = {}
        self._nodes: dict[tuple[object, ...], TensorNode] = {}

    @property
    def stored_bytes(self) -> int:
        return sum(source.size for source in self._sources.values())

    @property
    def was_flattened(self) -> dict[str, bool]:
        """For each name and each of its ancestors, whether it is stored as separate items."""
        return {name: name not in self._state_dict_metadata for name in with_ancestors(self._state_dict_metadata)}

    @cached_property
    def _metadata_files(self) -> list[str]:
        if DCP_METADATA in self.files:
            return [DCP_METADATA]
        names_by_rank = find_rank_files(self.files, RANK_METADATA)
        if not names_by_rank:
            raise SurgeryError(
                f"{self._label} has DCP shards but no .metadata, which is written last.",
                "The save did not finish, or the hidden file was not copied.",
            )
        world_size = max([*names_by_rank, *find_rank_files(self.files, _RANK_SHARD_FILE)]) + 1
        return validate_ranks(names_by_rank, world_size, self._label)

    def read_state_dict(self) -> dict[Any, Any]:
        """Return the nested state_dict that was saved, as nodes."""
        state_dict: dict[Any, Any] = {}
        with translate_parse_errors(self._label, "its .metadata"):
            shard_bytes = sum(self._open_shard(name).size for name in self.files if _is_shard_file_name(name))
            scale = limits.compute_dcp_scale(shard_bytes // len(self._metadata_files))
            for name in self._metadata_files:
                self._add_metadata(PickleReader(self.files[name](), scale).load().state)
            value_names = [name for name, metadata in self._state_dict_metadata.items() if metadata is None]
            value_sources = iter_prefetched_sources(
                self._open_range(*self._storage_data[name, None]) for name in value_names
            )
            for name, metadata in self._state_dict_metadata.items():
                if metadata is None:
                    node = zip_file.read_root_node(next(value_sources))
                else:
                    node = self._build_tensor_node(name, metadata)
                _insert_node(state_dict, self._planner_data.get(name) or (name,), node)
        return state_dict

    def _add_metadata(self, fields: dict[str, Any]) -> None:
        """Add the `fields` of one metadata file. If several ranks saved the same item, the first copy is used."""
        for metadata_index, storage_info in get_mapping_items(fields["storage_data"]):
            self._add_storage_info(metadata_index.state, storage_info.state)
        self._planner_data.update(get_mapping_items(fields.get("planner_data")))
        for name, node in get_mapping_items(fields["state_dict_metadata"]):
            if node.class_name.endswith("BytesStorageMetadata"):
                self._state_dict_metadata.setdefault(name, None)
            else:
                self._add_tensor_metadata(name, node.state)
        limits.validate_limit(len(self._state_dict_metadata), limits.MAX_ENTRIES, "entries", self._label)

    def _add_storage_info(self, index_fields: dict[str, Any], storage_fields: dict[str, Any]) -> None:
        name = index_fields["fqn"]
        offsets = index_fields.get("offset")
        file_name = storage_fields["relative_path"]
        if type(name) is not str or type(file_name) is not str:
            raise ValueError(
                f"an fqn of type {type(name).__name__} and a relative_path of type {type(file_name).__name__}, "
                "expected str"
            )
        if storage_fields.get("transform_descriptors"):
            raise SurgeryError(
                f"{escape_control_characters(name)} in {self._label} was written through a DCP extension, "
                "such as compression: its transform_descriptors must be empty.",
                "Save the checkpoint again without extensions.",
            )
        offset, length = as_shape((storage_fields["offset"], storage_fields["length"]))
        key = name, None if offsets is None else as_shape(offsets)
        self._storage_data.setdefault(key, _StorageInfo(file_name, offset, length))

    def _add_tensor_metadata(self, name: str, fields: dict[str, Any]) -> None:
        properties = fields["properties"].state
        dtype = as_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape = as_shape(fields["size"])
        metadata = self._state_dict_metadata.setdefault(name, _TensorMetadata(dtype, shape))
        if metadata is None or (metadata.dtype, metadata.shape) != (dtype, shape):
            previous = "a non-tensor value" if metadata is None else f"{metadata.dtype} {metadata.shape}"
            raise build_corruption_error(
                self._label,
                f"one rank saved {escape_control_characters(name)} as {dtype} {shape}, and another as {previous}",
            )
        for chunk in fields["chunks"]:
            metadata.chunks[as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"])] = None

    def _open_shard(self, file_name: str) -> ByteSource:
        if file_name not in self._sources:
            if file_name not in self.files:
                raise SurgeryError(
                    f"{self._label} is missing the shard {escape_control_characters(file_name)}.",
                    "Copy the files of all ranks into the directory.",
                )
            self._sources[file_name] = self.files[file_name]()
        return self._sources[file_name]

    def _open_range(self, file_name: str, offset: int, length: int) -> ByteSource:
        return ByteRange(self._open_shard(file_name), offset, length)

    def _build_tensor_node(self, name: str, metadata: _TensorMetadata) -> TensorNode:
        chunks = [
            (offsets, self._open_chunk(name, metadata.dtype, offsets, sizes))
            for offsets, sizes in metadata.chunks
            if 0 not in sizes
        ]
        if not is_exact_cover(metadata.shape, chunks):
            if DCP_METADATA not in self.files:
                raise build_missing_rank_error(self._label, len(self._metadata_files), 0, self._metadata_files[0])
            raise build_corruption_error(
                self._label, f"the chunks of {escape_control_characters(name)} do not cover its shape {metadata.shape}"
            )
        node = TensorNode(chunks[0][1] if len(chunks) == 1 else BlockTensor(metadata.dtype, metadata.shape, chunks))
        return self._nodes.setdefault((metadata.shape, *chunks), node) if chunks else node

    def _open_chunk(self, name: str, dtype: DType, offsets: Shape, sizes: Shape) -> LazyTensor:
        storage_info = self._storage_data[name, offsets]
        chunk = _ChunkTensor(dtype, sizes, self._open_range(*storage_info))
        if storage_info.length != chunk.nbytes:
            return self._chunks.setdefault((storage_info, dtype, sizes), chunk)
        # A length equal to the data size excludes zip headers. All chunks of this shard are then in one safetensors
        # file, which starts at their common offset.
        header, saved_offsets = self._read_safetensors_header(storage_info.file_name, storage_info.offset)
        data = header.tensors[name]
        if (data.dtype, data.shape, saved_offsets[name]) != (dtype, sizes, offsets):
            raise build_corruption_error(
                header.source.path,
                f"its chunk of {escape_control_characters(name)} does not match .metadata, "
                f"which declares {dtype} {sizes} at the offsets {offsets}",
            )
        return data

    def _read_safetensors_header(
        self, file_name: str, offset: int
    ) -> tuple[safetensors.SafetensorsHeader, dict[str, Shape]]:
        """Return the header at the byte `offset` of a shard, and the chunk offsets that it records by name."""
        if (file_name, offset) not in self._safetensors_headers:
            length = self._open_shard(file_name).size - offset
            header = safetensors.read_header(self._open_range(file_name, offset, length))
            saved_offsets = parse_saved_offsets(header.metadata, header.source.path)
            self._safetensors_headers[file_name, offset] = header, saved_offsets
        return self._safetensors_headers[file_name, offset]


def _insert_node(container: Any, path: tuple[Any, ...], node: Any) -> None:
    """Insert `node` at `path`, creating missing containers. In `path`, a str is a dict key and an int a list index."""
    limits.validate_limit(len(path), limits.MAX_NESTING_DEPTH, "levels of nesting", "A path in .metadata")
    for key, next_key in zip(path, [*path[1:], None], strict=True):
        if type(key) not in (str, int):
            raise ValueError(f"a key of type {type(key).__name__}, expected str or int")
        if isinstance(container, list):
            if not 0 <= key <= len(container) + _MAX_LIST_GAP:
                raise ValueError(f"the list index {key}, expected 0 to {len(container) + _MAX_LIST_GAP}")
            container.extend([None] * (key + 1 - len(container)))
        if next_key is None:
            container[key] = node
        elif (container[key] if isinstance(container, list) else container.get(key)) is None:
            container[key] = [] if type(next_key) is int else {}
        container = container[key]


def _is_shard_file_name(name: str) -> bool:
    return name.endswith(".distcp") and "/" not in name
