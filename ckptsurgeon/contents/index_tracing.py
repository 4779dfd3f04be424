"""Traces each row or column of an edited tensor to its index in the input tensor."""

import numpy as np

from ckptsurgeon.contents.changes import Lineage
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.index_select import build_index_tensor
from ckptsurgeon.tensors.lazy import Shape

type SourceIndices = list[int | None]
"""For each index along a dimension, its index before the edits, or None if an edit added it."""


def trace_lineage(name: str, lineage: Lineage, source_shape: Shape, shape: Shape, dim: int) -> SourceIndices | None:
    """Return the source indices along `dim` of the tensor `name`, which `lineage` edits from `source_shape` to `shape`.

    Returns None if the edits did not change that dimension, or mixed it with another one.
    """
    if len(source_shape) != len(shape) or dim >= len(shape) or 0 in shape:
        return None
    # The edits are replayed on a tensor whose values are 1 + the index along `dim`. Added elements are zero.
    probe = build_index_tensor(source_shape, dim, start=1)
    try:
        for step in lineage.steps:
            if callable(step):
                probe = step(name, [probe])
    except SurgeryError:
        return None
    line_shape = with_size((1,) * len(shape), dim, shape[dim])
    last_offsets = with_size(tuple(size - 1 for size in shape), dim, 0)
    first_line = probe.read_block((0,) * len(shape), line_shape).ravel()
    last_line = probe.read_block(last_offsets, line_shape).ravel()
    if last_line.any() and not np.array_equal(first_line, last_line):
        return None
    indices = [number - 1 if number else None for number in first_line.tolist()]
    return None if indices == list(range(source_shape[dim])) else indices


def invert_indices(indices: SourceIndices) -> dict[int, int]:
    """Map each source index in `indices` to its first new index."""
    new_indices: dict[int, int] = {}
    for new_index, source_index in enumerate(indices):
        if source_index is not None:
            new_indices.setdefault(source_index, new_index)
    return new_indices
