"""Converting a `Source` argument to an `Index`."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

lazy from torch import nn

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.names.extract import extract_prefix
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.nesting import build_pickle_graph
from ckptsurgeon.formats.table import open_address
from ckptsurgeon.storage.paths import as_path
from ckptsurgeon.tensors.checksums import validate_readable
lazy from ckptsurgeon.devices.torch_bridge import record_live_tensor_states
lazy from ckptsurgeon.devices.write_executor import materialize_tensor
lazy from ckptsurgeon.formats.pickles.python_bridge import decode_nodes, encode_as_nodes
lazy from ckptsurgeon.model.integrations.merged_adapters import get_merge_states
lazy from ckptsurgeon.model.structure.view import ModelView

type Source = str | os.PathLike[str] | Mapping[str, Any] | nn.Module


def as_index(source: Source | CheckpointBase) -> Index:
    if isinstance(source, CheckpointBase):
        return source._index  # noqa: SLF001
    if isinstance(source, (str, os.PathLike)):
        return open_address(as_path(source))
    if is_model(source):
        view = ModelView(source)
        buffers = {name for name, tensor in view.tensors.items() if not isinstance(tensor, nn.Parameter)}
        label = f"the given {type(source).__name__}"
        is_merged = bool(get_merge_states(view))
        return replace(view.to_index(), label=label, buffer_names=buffers, has_merged_adapters=is_merged)
    if isinstance(source, Mapping):
        return flatten_graph(encode_as_nodes(source), "the given dict")
    raise SurgeryError(
        f"A source of type {type(source).__name__} cannot be opened.",
        "Pass a path, an address such as hf://org/repo or s3://bucket/key, a dict, a model or a Checkpoint.",
    )


def is_model(source: object) -> TypeGuard[nn.Module]:
    """Whether `source` is an `nn.Module`. This does not import torch, which takes a second."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def as_watched_index(source: Source | CheckpointBase) -> Index:
    """Convert `source` to an index whose reads raise if the dict's or model's tensors have since been modified."""
    index = as_index(source)
    if index.format == "memory" and not isinstance(source, CheckpointBase):
        record_live_tensor_states(entry.data for entry in index.tensors.values())
    return index


def read_value(index: Index, name: str) -> Any:
    """Return a copy of the tensor, value or container `name` as a Python object."""
    if name in index.tensors:
        validate_readable([index.tensors[name].data])
        return materialize_tensor(index.tensors[name].data)
    subtree = extract_prefix(index, name)
    validate_readable(entry.data for entry in subtree.tensors.values())
    return decode_nodes(build_pickle_graph(subtree).root, f"{name} in {index.label}")
