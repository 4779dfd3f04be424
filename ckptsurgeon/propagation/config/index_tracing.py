"""Traces each row or column of an edited tensor of a model to its index in the input tensor."""

from ckptsurgeon.contents.index_tracing import SourceIndices, trace_lineage
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.tensors.lazy import Shape


def get_source_shape(edit: ModelEdit, name: str) -> Shape | None:
    """Return the shape of `name` before the edits, or None unless shape edits derived it from one tensor."""
    lineage = edit.checkpoint.lineages[edit.prefix + name]
    if lineage.original_name is None or not any(map(callable, lineage.steps)):
        return None
    return edit.before.shapes.get(edit.source_names[name][0])


def trace_indices(edit: ModelEdit, name: str, dim: int = 0) -> SourceIndices | None:
    """Return the source indices of the tensor `name` along `dim`.

    Returns None if the edits did not change that dimension, or mixed it with another one.
    """
    source_shape = get_source_shape(edit, name)
    if source_shape is None:
        return None
    return trace_lineage(name, edit.checkpoint.lineages[edit.prefix + name], source_shape, edit.after.shapes[name], dim)
