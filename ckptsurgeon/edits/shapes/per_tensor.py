"""Applies a shape edit to each selected tensor, and records it for propagation to optimizer state."""

from collections.abc import Callable, Sequence

from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.selection import select_plain_tensors
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.tensors.lazy import LazyTensor

TensorEdit = Callable[[str, LazyTensor], LazyTensor]
"""A function from a tensor's name and values to its new values."""


def apply_edit_to_tensors(
    index: Index, selection: Selection, edit: TensorEdit, state_edit: TensorEdit | None = None
) -> Index:
    """Replace each selected tensor with `edit(name, tensor)`. Optimizer state uses `state_edit`, by default `edit`."""
    values = {name: edit(name, data) for name, data in select_plain_tensors(index, selection).items()}
    dependent_edit = state_edit or edit

    def edit_dependent(name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return dependent_edit(name, inputs[0])

    index = index.with_exclusions(selection, changes_values=False)
    return index.with_data(values, edit_dependent, edit)
