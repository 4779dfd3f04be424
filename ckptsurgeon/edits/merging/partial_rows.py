"""The merged rows of the tokens that some input of a merge lacks."""

from collections.abc import Sequence

import numpy as np

from ckptsurgeon.edits.merging.methods import Operands
from ckptsurgeon.edits.vocabulary.alignment import RowMask
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.numerics.weighted_sums import build_weighted_sum
from ckptsurgeon.tensors.lazy import LazyTensor


def average_partial_rows(merged: LazyTensor, operands: Operands, masks: Sequence[RowMask | None]) -> LazyTensor:
    """Replace each row of `merged` that an input lacks with the weighted mean of the models that have it.

    No task vector exists for such a row. A model with a negative weight does not contribute to it.

    Args:
        merged: The result of the merge method.
        operands: The operands of that method.
        masks: For each model but the first and then for the base, the rows that it has, or None if it has all.
    """
    dim = next((mask.dim for mask in masks if mask), None)
    if dim is None:
        return merged
    all_rows = np.ones(merged.shape[dim], bool)
    presence = np.stack([all_rows, *(mask.has_source if mask else all_rows for mask in masks)], axis=1)
    partial_presence = presence[~presence.all(axis=1)]
    first_model = operands.models[0]
    for pattern in np.unique(partial_presence, axis=0):
        weights = np.maximum(operands.weights, 0) * pattern[: len(operands.models)]
        shares = (weights / (weights.sum() or 1)).tolist()
        terms = [(share, model) for share, model in zip(shares[1:], operands.models[1:], strict=True) if share]
        mean = build_weighted_sum(first_model, terms, None, operands.name) if terms else first_model
        merged = SliceReplacementTensor(merged, mean, dim, (presence == pattern).all(axis=1), operands.name)
    return merged
