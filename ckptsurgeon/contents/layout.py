"""The nesting of a pickled file: its containers, and the container and key of each entry."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon.contents.entries import TensorEntry


@dataclass(frozen=True)
class Container:
    """A dict, list, tuple or object of a nested file, whose items are listed as entries or as further containers."""

    node: Any  # None for a dict that an edit created
    items: Sequence[tuple[Hashable, Any]]  # its keys and values, before any edit
    parent: str | None  # the prefix of the enclosing container
    key: Hashable  # its key in that container
    is_list: bool = False  # also true for a tuple
    is_module: bool = False
    is_embedded: bool = False  # `node` is a byte string that contains an entire checkpoint
    buffer_names: Collection[str] = ()  # a module's keys that are not parameters
    # A module's buffers that its state_dict omits, including the buffers of submodules that have no other tensors
    non_persistent_buffers: Mapping[str, TensorEntry] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """Maps a nested file's names to its containers. A prefix is a name plus a dot, or "" for the root."""

    containers: Mapping[str, Container] = field(default_factory=dict)  # by prefix
    locations: Mapping[str, tuple[str, Hashable]] = field(default_factory=dict)  # name -> (prefix, key)
    is_bare: bool = False  # whether the file is a single tensor or value, without a container
    pickle_protocol: int = 2
