"""The entries of an `Index`: tensors, the ties between them, and other values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

DISTRIBUTED_KIND = "distributed"  # the `tensor_kind` of a DTensor, of which a file stores one rank's shard


class TieMarker:
    """A marker shared by the entries that are one tensor.

    A safetensors file can only declare a tie in its metadata, and may still store bytes for each name. `unverified`
    then lists the lazy tensor of each name, and only names with equal bytes are tied. The bytes are compared on
    first use, so that opening a file reads no tensor.
    """

    def __init__(self, unverified: Sequence[LazyTensor] = ()) -> None:
        self.unverified = unverified

    @cached_property
    def representatives(self) -> dict[LazyTensor, LazyTensor]:
        """Maps each tensor of `unverified` to the first one that has the same bytes."""
        representatives: dict[LazyTensor, LazyTensor] = {}
        distinct: list[LazyTensor] = []
        for data in self.unverified:
            representatives[data] = next((candidate for candidate in distinct if has_same_bytes(candidate, data)), data)
            if representatives[data] is data:
                distinct.append(data)
        return representatives


def create_tie_markers(ties: Ties) -> dict[str, TieMarker]:
    """Create one `TieMarker` per group of `ties`, and return the marker of each name."""
    markers: dict[str, TieMarker] = {}
    for group in ties.groups:
        markers |= dict.fromkeys(group, TieMarker())
    return markers


@dataclass(eq=False, slots=True)
class TensorEntry:
    """A plain tensor under one name."""

    data: LazyTensor
    tie: TieMarker | None = None
    format_details: Any = None  # format-specific details from the reader to the writer; edits preserve them

    @property
    def identity(self) -> object:
        """An object that is identical for all names of one tensor."""
        if self.tie is None:
            return self
        return self.tie.representatives[self.data] if self.tie.unverified else self.tie


@dataclass(eq=False, slots=True)
class ValueEntry:
    """An entry that is not a plain tensor. `node` represents it with the classes of `pickle_nodes`."""

    node: Any
    tensor_kind: str | None = None  # set for tensors that are copied but not computed on: "quantized", "sparse", ...
    shape: Shape | None = None
