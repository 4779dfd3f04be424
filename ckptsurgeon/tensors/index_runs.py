"""Compresses an array of indices into ranges."""

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array


def split_into_runs(indices: Array) -> list[range]:
    """Return the non-empty `indices` as ranges of consecutive ascending numbers."""
    starts = np.r_[0, np.flatnonzero(np.diff(indices) != 1) + 1]
    stops = indices[starts] + np.diff(starts, append=len(indices))
    return list(map(range, indices[starts].tolist(), stops.tolist(), strict=True))
