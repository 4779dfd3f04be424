"""The formats of the zip files that `torch.save` has written since 1.6, and of TorchScript archives."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import Instance, Storage, TensorNode, iter_reachable_nodes
from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.format import Format, build_single_file_writer
from ckptsurgeon.formats.pickles.flattening import flatten_graph, get_elements_key
from ckptsurgeon.formats.pickles.nesting import PickleGraph
from ckptsurgeon.formats.torch.graph_writer import dump_graph, plan_file_within_limits
from ckptsurgeon.formats.torch.storage_plan import StoragePlan
from ckptsurgeon.formats.torch.zip_reader import TorchArchive
from ckptsurgeon.formats.zip.writer import NewZipRecord, plan_zip
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.lazy import as_byte_tensor
lazy from ckptsurgeon.formats.pickles.numpy_arrays import list_weight_arrays_as_tensors
lazy from ckptsurgeon.formats.torch.embedded import EmbeddedCheckpointReader

# A safetensors file's metadata is stored in a separate record. torch ignores it, and the state_dict stays loadable.
_METADATA_RECORD = ".data/safetensors_metadata.json"
_PACKED_KIND = "packed quantized"  # the `tensor_kind` of a quantized layer's weights
_TYPED_COLLECTION_PREFIX = "torch.jit._pickle."  # these functions return their first argument


def read_root_node(source: ByteSource) -> Any:
    """Return the root node of the pickle in the torch file `source`, without flattening it into names."""
    root, _ = TorchArchive(source).load_pickle("data")
    return root


@pause_gc()
def read_file(source: ByteSource) -> Index:
    archive = TorchArchive(source)
    root, protocol = archive.load_pickle("data")
    index = list_weight_arrays_as_tensors(
        flatten_graph(root, source.path, protocol, EmbeddedCheckpointReader(source.path).unpack_node)
    )
    index = replace(index, format=FORMAT.name, checksums=list(archive.checksummed_records.values()))
    if "constants.pkl" in archive.records:
        with translate_parse_errors(source.path, "its content"):
            index = _extract_torchscript_tensors(index, archive)
    elif _METADATA_RECORD in archive.records:
        metadata = json_files.read_json_object(archive.records[_METADATA_RECORD])
        index = replace(index, metadata={key: str(text) for key, text in metadata.items()})
    limits.validate_declared_size(index.nbytes, source.size, source.path)
    return index


def _extract_torchscript_tensors(index: Index, archive: TorchArchive) -> Index:
    """Reduce the `index` of a TorchScript archive to its tensors, since its attribute names are compiled into code."""
    entries = _select_tensor_entries(index)
    if not entries:  # in a frozen archive, the tensors are constants
        constants, _ = archive.load_pickle("constants")
        entries = _select_tensor_entries(flatten_graph({"CONSTANTS": constants}, archive.path))
    report = Report(notes=["only the tensors are written; the TorchScript code is not"])
    return replace(index, entries=entries, layout=None, format=TORCHSCRIPT_FORMAT.name, report=report)


def _select_tensor_entries(index: Index) -> dict[str, TensorEntry | ValueEntry]:
    """Return the entries of `index` that are or contain tensors. Packed quantized weights make a later save fail."""
    entries: dict[str, TensorEntry | ValueEntry] = {}
    named_elements = {get_elements_key(entry.format_details) for entry in index.tensors.values()}
    for name, entry in index.entries.items():
        if isinstance(entry, TensorEntry) or entry.tensor_kind:
            entries[name] = entry
        elif isinstance(entry.node, Instance) and entry.node.class_name.startswith(_TYPED_COLLECTION_PREFIX):
            collection = next(iter(entry.node.args), None)
            items = _select_tensor_entries(flatten_graph({name: collection}, index.label))
            # An LSTM also has a list of its parameters, and those aliases are not in its state_dict.
            entries |= {key: item for key, item in items.items() if not _is_alias_entry(item, named_elements)}
        elif any(isinstance(node, (TensorNode, Storage)) for node in iter_reachable_nodes(entry.node, {})):
            entries[name] = ValueEntry(entry.node, _PACKED_KIND)
    return entries


def plan_file(index: Index) -> Output:
    if index.format == TORCHSCRIPT_FORMAT.name:
        _validate_no_packed_weights(index)
    return plan_file_within_limits(index, partial(plan_graph, metadata=index.metadata))


def _validate_no_packed_weights(index: Index) -> None:
    for name, entry in index.entries.items():
        if isinstance(entry, ValueEntry) and entry.tensor_kind == _PACKED_KIND:
            raise SurgeryError(
                f"{escape_control_characters(name)} contains a quantized layer's weights, "
                "packed so that only TorchScript can load them.",
                "Save the state_dict of the model from before it was scripted, or drop that layer.",
            )


def _is_alias_entry(entry: TensorEntry | ValueEntry, named_elements: Collection[Hashable]) -> bool:
    return isinstance(entry, TensorEntry) and get_elements_key(entry.format_details) in named_elements


def plan_graph(graph: PickleGraph, protocol: int = 2, metadata: Mapping[str, str] | None = None) -> Output:
    """Plan a torch file for `graph`.

    It has no `.format_version` record. With one, torch may compute the records' offsets from its own layout instead of
    reading them from the file.
    """
    pickled, storages = dump_graph(graph, protocol, StoragePlan)
    records = [
        NewZipRecord("archive/data.pkl", as_byte_tensor(pickled)),
        NewZipRecord("archive/byteorder", as_byte_tensor(b"little")),
    ]
    # A copied record retains its CRC, so that corrupt input does not receive a valid checksum.
    records += [
        NewZipRecord(f"archive/data/{key}", storage.content, storage.crc) for storage, key in storages.keys.items()
    ]
    records.append(NewZipRecord("archive/version", as_byte_tensor(b"3\n")))
    if metadata and metadata != {"format": "pt"}:
        records.append(
            NewZipRecord(f"archive/{_METADATA_RECORD}", as_byte_tensor(json_files.dump_json(metadata, indent=None)))
        )
    limits.validate_limit(len(records), limits.MAX_ZIP_RECORDS, "zip records", "The output")
    return plan_zip(records)


FORMAT = Format(
    "torch",
    recognizes=lambda location: location.first_bytes.startswith(b"PK\x03\x04"),
    read=lambda location: read_file(location.file),
    write=build_single_file_writer(plan_file),
    suffixes=[".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl"],
)
TORCHSCRIPT_FORMAT = FORMAT.derive_variant(
    "TorchScript", write=None, read_only_as="a TorchScript archive, whose code would be lost"
)
