"""Pickled DTensors: computing from the placements, as torch does, which blocks of the global tensor a rank has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import TensorNode, describe_node
from ckptsurgeon.formats.pickles.known_types import as_shape, as_size
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class ShardPlacement(NamedTuple):
    """torch's `Shard` or `_StridedShard`: the mesh dimension `mesh_dim` shards the tensor dimension `dim`."""

    mesh_dim: int
    dim: int
    split_factor: int  # `dim` is first split into this many chunks, and each rank gets a shard of every chunk


class ShardingSpec(NamedTuple):
    shape: Shape  # the shape of the global tensor
    placements: tuple[ShardPlacement, ...]  # in the order of application; the other mesh dimensions replicate
    is_partial: bool  # each rank has one term of a sum


class DTensorShard(NamedTuple):
    """The part of a DTensor that one rank saved."""

    spec: ShardingSpec
    coordinate: Shape | None  # in the mesh; None for a rank outside it
    local_tensor: TensorNode
    min_world_size: int  # the size of the mesh


def decode_dtensor(node: Any) -> DTensorShard:
    while node.constructor.name.startswith("_rebuild_parameter"):
        node = node.args[0]
    _, _, wrapper_args, state = node.args
    attributes = state[1] if isinstance(state, tuple) else state
    spec_fields = attributes["_spec"].state
    spec = _decode_spec(spec_fields, as_shape(wrapper_args[2]))
    local_tensor = attributes["_local_tensor"]
    mesh = spec_fields["mesh"].state
    coordinate = None if mesh["_coordinate_on_dim"] is None else as_shape(mesh["_coordinate_on_dim"])
    if type(local_tensor) is not TensorNode:
        raise ValueError(f"a DTensor whose local tensor is {describe_node(local_tensor)}, expected a plain tensor")
    if coordinate is not None and len(coordinate) != len(spec_fields["placements"]):
        raise ValueError(
            f"a DTensor with {len(spec_fields['placements'])} placements, expected {len(coordinate)}, "
            "one for each mesh dimension"
        )
    # A mesh has one tensor attribute, with its ranks. The attribute's name differs between versions of torch.
    mesh_size = max((field.data.size for field in mesh.values() if type(field) is TensorNode), default=1)
    return DTensorShard(spec, coordinate, local_tensor, mesh_size)


def _decode_spec(fields: Mapping[str, Any], shape: Shape) -> ShardingSpec:
    """Decode the `fields` of torch's `DTensorSpec`, for a tensor of `shape`."""
    placements = []
    is_partial = False
    for mesh_dim, placement in enumerate(fields["placements"]):
        class_name = placement.class_name.rpartition(".")[2]
        if class_name in ("Shard", "_StridedShard"):
            dim = range(len(shape))[placement.state["dim"]]  # normalises a negative dim, and checks its range
            placements.append(ShardPlacement(mesh_dim, dim, as_size(placement.state.get("split_factor", 1))))
        elif "Partial" in class_name:
            is_partial = True
        elif class_name != "Replicate":
            raise ValueError(f"the unknown placement {class_name!r}")
    shard_order = [mesh_dim for entry in fields.get("shard_order") or () for mesh_dim in entry.args[1]]
    if shard_order:
        placements.sort(key=lambda shard: shard_order.index(shard.mesh_dim) if shard.split_factor == 1 else -1)
    return ShardingSpec(shape, tuple(placements), is_partial)


def split_local_tensor(
    spec: ShardingSpec, mesh_shape: Shape, coordinate: Shape, local_tensor: LazyTensor
) -> list[tuple[Shape, LazyTensor]] | None:
    """Split the `local_tensor` of the rank at `coordinate` into blocks, each with its offsets in the global tensor.

    Returns None if `local_tensor` does not have the shape that `spec` implies.
    """
    ranges_by_dim = _compute_global_ranges(spec, mesh_shape, coordinate)
    if local_tensor.shape != tuple(sum(map(len, ranges)) for ranges in ranges_by_dim):
        return None
    limits.validate_limit(math.prod(map(len, ranges_by_dim)), limits.MAX_ENTRIES, "blocks", "A DTensor")
    local_starts_by_dim = [list(accumulate(map(len, ranges), initial=0))[:-1] for ranges in ranges_by_dim]
    blocks = []
    for block_ranges, local_offsets in zip(product(*ranges_by_dim), product(*local_starts_by_dim), strict=True):
        offsets = tuple(indices.start for indices in block_ranges)
        sizes = tuple(map(len, block_ranges))
        blocks.append((offsets, local_tensor.slice_block(local_offsets, sizes)))
    return blocks


def _compute_global_ranges(spec: ShardingSpec, mesh_shape: Shape, coordinate: Shape) -> list[list[range]]:
    """Return, for each dimension of the global tensor, the ranges of indices that the rank at `coordinate` has."""
    ranges_by_dim = [[range(size)] for size in spec.shape]
    for mesh_dim, dim, split_factor in spec.placements:
        limits.validate_limit(split_factor, limits.MAX_ENTRIES, "strides", "A DTensor")
        local_indices = range(sum(map(len, ranges_by_dim[dim])))
        selections = []
        for split_index in range(min(split_factor, len(local_indices))):
            split = _get_chunk(local_indices, split_factor, split_index)
            selections.append(_get_chunk(split, mesh_shape[mesh_dim], coordinate[mesh_dim]))
        ranges_by_dim[dim] = list(_iter_selected_ranges(ranges_by_dim[dim], selections))
    return ranges_by_dim


def _get_chunk(indices: range, chunk_count: int, chunk_index: int) -> range:
    """Return one chunk of `indices` as `torch.chunk` splits them: the last chunks may be short or empty."""
    chunk_size = -(-len(indices) // chunk_count)  # ceiling division
    return indices[chunk_index * chunk_size : (chunk_index + 1) * chunk_size]


def _iter_selected_ranges(ranges: Sequence[range], selections: Sequence[range]) -> Iterator[range]:
    """Index the concatenation of `ranges` with the ascending `selections`, and yield the result as ranges."""
    range_index = 0
    range_start = 0  # the offset of `ranges[range_index]` in the concatenation
    for selection in selections:
        while selection:
            while selection.start >= range_start + len(ranges[range_index]):
                range_start += len(ranges[range_index])
                range_index += 1
            selected = ranges[range_index][selection.start - range_start : selection.stop - range_start]
            yield selected
            selection = selection[len(selected) :]
