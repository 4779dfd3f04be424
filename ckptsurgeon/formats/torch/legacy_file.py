"""The formats of the files that `torch.save` wrote before 1.6, and of plain pickles."""

import re
from dataclasses import replace

from ckptsurgeon import limits
from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.format import Format, SaveRequest
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.formats.torch.graph_writer import plan_file_within_limits
from ckptsurgeon.formats.torch.legacy_reader import LegacyReader
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.tensors.byte_sources import ByteSource
lazy from ckptsurgeon.formats.pickles.numpy_arrays import list_weight_arrays_as_tensors
lazy from ckptsurgeon.formats.torch.embedded import EmbeddedCheckpointReader
lazy from ckptsurgeon.formats.torch.legacy_writer import plan_legacy_graph, plan_pickle_graph


@pause_gc()
def _read_file(source: ByteSource) -> Index:
    reader = LegacyReader(source)
    root = reader.load_file()
    index = list_weight_arrays_as_tensors(
        flatten_graph(root, source.path, reader.protocol, EmbeddedCheckpointReader(source.path).unpack_node)
    )
    limits.validate_declared_size(index.nbytes, source.size, source.path)
    return replace(index, format=(FORMAT if reader.has_header else PICKLE_FORMAT).name)


def _plan_legacy_file(index: Index, request: SaveRequest) -> PlannedSave:
    return PlannedSave(request.path, {"": plan_file_within_limits(index, plan_legacy_graph)}, stores_metadata=False)


def _plan_pickle_file(index: Index, request: SaveRequest) -> PlannedSave:
    """Plan `index` as a plain pickle if the input is one, or else as a torch zip file, which also uses `.pkl`."""
    if index.format != PICKLE_FORMAT.name:
        return PlannedSave(request.path, {"": zip_file.plan_file(index)})
    return PlannedSave(request.path, {"": plan_file_within_limits(index, plan_pickle_graph)}, stores_metadata=False)


FORMAT = Format(
    "legacy torch",
    recognizes=lambda location: re.match(rb"\x80[\x02-\x05]|L1195", location.first_bytes) is not None,
    read=lambda location: _read_file(location.file),
    write=_plan_legacy_file,
)
PICKLE_FORMAT = FORMAT.derive_variant("pickle", write=_plan_pickle_file)._replace(suffixes=[".pkl"])
