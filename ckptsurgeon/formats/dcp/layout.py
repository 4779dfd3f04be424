"""Planning one DCP checkpoint: its .distcp files, and the .metadata with which any number of ranks can load them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Global, Instance, TensorNode, format_key
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.concatenation import compute_file_size, join_files
from ckptsurgeon.formats.dcp.file_names import DCP_METADATA
from ckptsurgeon.formats.pickles.containers import ORDERED_DICT, get_mapping_items
from ckptsurgeon.formats.pickles.flattening import get_elements_key
from ckptsurgeon.formats.pickles.nesting import PickleGraph
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.formats.pickles.writer import dump_nodes
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.storage.writer import Output, plan_raw_file
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.geometry import BlockRegion, iter_chunk_blocks
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_CHUNK_BYTES = 16 << 20  # a rank loads a whole chunk even if it needs only a slice of it
_MAX_CHUNK_COUNT = 30_000  # chunks are enlarged to stay below this count, which keeps .metadata small
_DEFAULT_FILE_BYTES = 5_000_000_000
_METADATA_PROTOCOL = 4  # the pickle protocol of .metadata
_METADATA_MODULE = "torch.distributed.checkpoint.metadata"
_MAPPING_CLASSES = (str(ORDERED_DICT), "collections.defaultdict")

type _Path = tuple[str | int, ...]


def plan_dcp_files(
    graph: PickleGraph, was_flattened: Mapping[str, bool], max_file_bytes: int | None, nbytes: int
) -> dict[str, Output]:
    """Plan the files for `graph`, by their names.

    Args:
        was_flattened: For the names that the input had, whether each was stored as separate items or as one value.
        max_file_bytes: The size at which to start a new .distcp file.
        nbytes: The approximate total size of the tensors.
    """
    planner = _DcpPlanner(graph, max_file_bytes or _DEFAULT_FILE_BYTES, nbytes)
    return planner.plan_files(_iter_flattened_items(graph.root, (), was_flattened))


def _iter_flattened_items(node: Any, path: _Path, was_flattened: Mapping[str, bool]) -> Iterator[tuple[_Path, Any]]:
    """Yield the path and node of each tensor and value under `node`, as torch flattens a state_dict for loading.

    A name in `was_flattened` is flattened if and only if the input stored it flattened.
    """
    limits.validate_limit(len(path), limits.MAX_NESTING_DEPTH, "levels of nesting", "")
    children = _get_flattenable_children(node)
    is_flattened = was_flattened.get(_join_path(path))
    if children is None and isinstance(node, list) and (is_flattened or not path):
        children = list(enumerate(node))
    if children is None or is_flattened is False:
        yield path or ("value",), node
        return
    for key, child in children:
        child_path = (*path, key if path else str(key))
        # DCP stores nothing for an empty dict, which leaves a gap in its list.
        is_gap = child is None and type(key) is int and is_flattened and _join_path(child_path) not in was_flattened
        if not is_gap:
            yield from _iter_flattened_items(child, child_path, was_flattened)


def _get_flattenable_children(node: Any, depth: int = 0) -> Sequence[tuple[str | int, Any]] | None:
    """Return the items of `node` if it is a mapping, or a list that contains a mapping or a tensor, or else None."""
    limits.validate_limit(depth, limits.MAX_NESTING_DEPTH, "levels of nesting", "")
    if getattr(node, "class_name", "") == "collections.Counter":
        node = node.args[0]
    if isinstance(node, dict) or getattr(node, "class_name", "") in _MAPPING_CLASSES or get_mapping_items(node):
        return [(format_key(key), child) for key, child in get_mapping_items(node)]
    if isinstance(node, list) and any(
        type(child) is TensorNode or _get_flattenable_children(child, depth + 1) is not None for child in node
    ):
        return list(enumerate(node))
    return None


class _StoredChunk(NamedTuple):
    """A chunk of a tensor, or a non-tensor value, in a .distcp file."""

    offsets: Shape | None  # in the global tensor; None for a value
    sizes: Shape
    storage_info: Instance


class _DcpPlanner:
    """Packs tensors and values into .distcp files, and describes them in .metadata."""

    def __init__(self, graph: PickleGraph, max_file_bytes: int, nbytes: int) -> None:
        self._graph = graph
        self._max_file_bytes = max_file_bytes
        self._max_chunk_bytes = min(max_file_bytes, max(_CHUNK_BYTES, nbytes // _MAX_CHUNK_COUNT))
        self._files: list[list[tuple[int, Output]]] = [[]]  # the items of each .distcp file, with their byte offsets
        self._last_file_bytes = 0
        self._total_bytes = 0
        self._chunks_by_tensor: dict[object, list[_StoredChunk]] = {}  # the names of a tie refer to the same chunks

    def plan_files(self, items: Iterator[tuple[_Path, Any]]) -> dict[str, Output]:
        pickled = dump_nodes(self._append_state_dict_items(items), _METADATA_PROTOCOL, {}, lambda node: node)
        outputs = {_get_file_name(file_index): join_files(file) for file_index, file in enumerate(self._files)}
        scale = limits.compute_dcp_scale(self._total_bytes)
        if 2 * len(pickled) > scale * limits.MAX_PICKLE_OBJECTS:  # a shorter pickle cannot exceed any limit
            PickleReader(MemoryBytes(pickled, ""), scale).load()
        return outputs | {DCP_METADATA: plan_raw_file(pickled)}

    def _append_state_dict_items(self, items: Iterator[tuple[_Path, Any]]) -> Instance:
        """Add `items` to the .distcp files, and return the node of torch's `Metadata` for them."""
        state_dict_metadata: dict[str, Instance] = {}
        planner_data: dict[str, _Path] = {}
        storage_data: dict[Instance, Instance] = {}
        for path, node in items:
            name = _join_path(path)
            if name in planner_data:
                raise SurgeryError(
                    f"DCP would store two entries under the name {escape_control_characters(name)}.",
                    "Rename one of them.",
                )
            planner_data[name] = path
            if type(node) is TensorNode:
                chunks = self._add_tensor(node)
                state_dict_metadata[name] = _build_tensor_metadata(node.data, chunks)
            else:
                chunks = [_StoredChunk(None, (), self._add_graph(PickleGraph(node, self._graph.replacements)))]
                state_dict_metadata[name] = _build_object_node(_METADATA_MODULE, "BytesStorageMetadata")
            for chunk_index, (offsets, _, storage_info) in enumerate(chunks):
                fields = (
                    {"index": None} if offsets is None else {"index": chunk_index, "offset": _build_size_node(offsets)}
                )
                storage_data[_build_object_node(_METADATA_MODULE, "MetadataIndex", fqn=name, **fields)] = storage_info
        return _build_object_node(
            _METADATA_MODULE,
            "Metadata",
            state_dict_metadata=state_dict_metadata,
            planner_data=planner_data,
            storage_data=storage_data,
            version="1.0.0",
        )

    def _add_tensor(self, node: TensorNode) -> list[_StoredChunk]:
        key = get_elements_key(node)
        if key not in self._chunks_by_tensor:
            chunks = []
            for offsets, sizes in _split_into_chunks(node.data, self._max_chunk_bytes):
                storage_info = self._add_graph(PickleGraph(TensorNode(node.data.slice_block(offsets, sizes))))
                chunks.append(_StoredChunk(offsets, sizes, storage_info))
            self._chunks_by_tensor[key] = chunks
        return self._chunks_by_tensor[key]

    def _add_graph(self, graph: PickleGraph) -> Instance:
        """Append `graph` to the last .distcp file as a complete torch file. Returns the node of its `_StorageInfo`."""
        output = zip_file.plan_graph(graph)
        length = compute_file_size(output)
        if self._last_file_bytes and self._last_file_bytes + length > self._max_file_bytes:
            self._files.append([])
            self._last_file_bytes = 0
        offset = self._last_file_bytes
        self._files[-1].append((offset, output))
        self._last_file_bytes += length
        self._total_bytes += length
        return _build_object_node(
            "torch.distributed.checkpoint.filesystem",
            "_StorageInfo",
            relative_path=_get_file_name(len(self._files) - 1),
            offset=offset,
            length=length,
        )


def _join_path(path: _Path) -> str:
    return ".".join(map(str, path))


def _get_file_name(file_index: int) -> str:
    return f"__0_{file_index}.distcp"


def _split_into_chunks(data: LazyTensor, max_bytes: int) -> Iterable[BlockRegion]:
    """Return the offsets and sizes of the chunks of `data`. An empty tensor has one chunk, as in torch."""
    if not data.size:
        return [((0,) * len(data.shape), data.shape)]
    return iter_chunk_blocks(data.shape, max(1, max_bytes // data.dtype.itemsize))


def _build_tensor_metadata(data: LazyTensor, chunks: Sequence[_StoredChunk]) -> Instance:
    strided = Instance("REDUCE", Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance("REDUCE", Global(_METADATA_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    # These are dtype, layout, requires_grad, memory format and pinning, which every version of torch accepts.
    state = (Global("torch", data.dtype.name), strided, False, contiguous, False)
    return _build_object_node(
        _METADATA_MODULE,
        "TensorStorageMetadata",
        properties=Instance("NEWOBJ", Global(_METADATA_MODULE, "TensorProperties"), (), [("BUILD", state)]),
        size=_build_size_node(data.shape),
        chunks=[
            _build_object_node(
                _METADATA_MODULE,
                "ChunkStorageMetadata",
                offsets=_build_size_node(offsets or ()),
                sizes=_build_size_node(sizes),
            )
            for offsets, sizes, _ in chunks
        ],
    )


def _build_object_node(module: str, name: str, **fields: Any) -> Instance:
    return Instance("NEWOBJ", Global(module, name), (), [("BUILD", fields)] if fields else ())


def _build_size_node(shape: Shape) -> Instance:
    return Instance("REDUCE", Global("torch", "Size"), (shape,))
