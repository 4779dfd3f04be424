"""The steps that all pickle-based formats share when they write an index."""

from collections.abc import Callable
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import TensorNode, iter_reachable_nodes
from ckptsurgeon.formats.pickles.flattening import scan_containers
from ckptsurgeon.formats.pickles.nesting import PickleGraph, build_pickle_graph
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.formats.pickles.writer import dump_nodes
from ckptsurgeon.formats.torch.storage_plan import StoragePlan
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.byte_sources import MemoryBytes

type GraphPlanner = Callable[[PickleGraph, int], Output]
"""Plans the file for a graph, given the pickle protocol."""

_OUTPUT_LIMIT_ADVICE = "Save it as .safetensors or as a directory with shards, or save fewer entries."


class _LimitValidator(PickleReader):
    """Reads back a pickle that is about to be written, only to check it against the reader's limits."""

    def load_persistent_id(self, identifier: Any) -> None:
        return None


@pause_gc()
def plan_file_within_limits(index: Index, plan_graph: GraphPlanner) -> Output:
    """Plan the file for `index`. Raise if it would exceed the limits that apply when it is read."""
    with limits.translate_output_limit_errors(_OUTPUT_LIMIT_ADVICE):
        graph = build_pickle_graph(index, keeps_arrays=True)
        output = plan_graph(graph, index.layout.pickle_protocol if index.layout else 2)
        scan_containers(graph.root, index.label)
        limits.validate_declared_size(index.nbytes, output.size, index.label)
    return output


def dump_graph(graph: PickleGraph, protocol: int, plan_class: type[StoragePlan]) -> tuple[bytes, StoragePlan]:
    """Return the pickle of `graph`, and the storages that it refers to."""
    nodes = list(iter_reachable_nodes(graph.root, graph.replacements))
    tensors = [node.data for node in nodes if type(node) is TensorNode]
    limits.validate_limit(len(tensors), limits.MAX_PICKLE_TENSORS, "tensors in one torch file", "The output")
    limits.validate_dimension_count(data.shape for data in tensors)
    storages = plan_class(nodes)
    pickled = dump_nodes(graph.root, protocol, graph.replacements, storages.expand_node)
    if 2 * len(pickled) > limits.MAX_PICKLE_OBJECTS:  # a shorter pickle cannot exceed any limit
        _LimitValidator(MemoryBytes(pickled, "The output")).load()
    return pickled, storages
