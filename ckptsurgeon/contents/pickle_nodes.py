"""Inert placeholders, called nodes, for the objects in a pickle. They record calls and never execute them.

Numbers, strings, bytes, lists, tuples and dicts represent themselves. The nodes for objects, storages and tensors are
hashed by identity.
"""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.dtypes import UINT8, DType
from ckptsurgeon.tensors.geometry import compute_channels_last_strides, compute_contiguous_strides
from ckptsurgeon.tensors.lazy import LazyTensor, Shape, StoredTensor

ConstructionOpcode = Literal["REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "EMPTY_SET", "FROZENSET"]
Mutation = tuple[Literal["BUILD", "SETITEMS", "APPENDS", "ADDITEMS"], Any]

_MAX_PRINTED_INTEGER_BITS = 1000
_MAX_PRINTED_NAME_LENGTH = 100


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True)
class Instance:
    """An object: the call that constructs it, and the ordered steps that then set its state and items."""

    opcode: ConstructionOpcode
    constructor: Any  # the class or function to call
    args: tuple[Any, ...]
    mutations: tuple[Mutation, ...] | list[Mutation] = ()
    original: Any = None  # the object itself, if it was created in this process instead of read from a file
    cyclic_argument_indices: tuple[
        int, ...
    ] = ()  # indices of the `args` that refer back to the object that stores them
    predecessor: Instance | None = None  # for a pickled model whose attributes were set: the node as it was read

    @property
    def class_name(self) -> str:
        constructor = self.constructor
        if isinstance(constructor, Global) and constructor.name == "_reconstructor" and self.args:
            constructor = self.args[0]
        if isinstance(constructor, Global):
            return str(constructor)
        return {"EMPTY_SET": "set", "FROZENSET": "frozenset"}.get(self.opcode, "object")

    @property
    def state(self) -> Any:
        """The last argument that unpickling would pass to `__setstate__`, or None."""
        return next((payload for kind, payload in reversed(self.mutations) if kind == "BUILD"), None)


class Python2String(str):
    """A non-ASCII Python 2 `str`. It may be text or raw bytes, so it is written back unchanged."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Unpicklable:
    """An object of this process that cannot be pickled. It causes an error only when it has to be saved."""

    original: Any
    reason: str


@dataclass(eq=False, slots=True)
class Storage:
    """A torch storage: the bytes that one or more tensors are views of."""

    dtype: DType | None  # None for an untyped storage
    nbytes: int
    location: str
    source: ByteSource
    crc: int = 0  # as recorded in the file; 0 if the file has none

    @property
    def content(self) -> LazyTensor:
        return StoredTensor(UINT8, (self.nbytes,), self.source)


@dataclass(frozen=True, slots=True)
class StorageView:
    """The offset and strides of a tensor's elements in a `Storage`."""

    storage: Storage
    offset: int  # in elements
    strides: Shape
    flags: tuple[str, ...] = ()  # "conj", "neg": the stored elements must be conjugated or negated to give the values


@dataclass(eq=False, slots=True)
class TensorNode:
    """A tensor in a pickle, with what torch needs to rebuild it."""

    data: LazyTensor
    view: StorageView | None = None  # None for values that have no storage yet
    requires_grad: bool = False
    location: str = "cpu"
    identity: object = None  # nodes without a view are one tensor when they share this
    subclass: tuple[Any, ...] = ()  # the function that rebuilds the subclass, then the class and its attributes
    parameter: tuple[Any, ...] = ()  # the function that rebuilds a Parameter, then that function's other arguments
    channels_last: bool = False  # for a node without a view: whether to write it in that memory format

    @property
    def is_channels_last(self) -> bool:
        if self.view is None or len(self.data.shape) not in (4, 5):
            return self.channels_last
        return (
            self.view.strides
            == compute_channels_last_strides(self.data.shape)
            != compute_contiguous_strides(self.data.shape)
        )


def list_child_nodes(node: Any) -> Iterable[Any]:
    """Return the nodes that `node` refers to directly."""
    if isinstance(node, (list, tuple)):
        return node
    if isinstance(node, dict):
        return [part for pair in node.items() for part in pair]
    if isinstance(node, Instance):
        return (node.constructor, node.args, *(payload for _, payload in node.mutations))
    return (*node.subclass, *node.parameter) if isinstance(node, TensorNode) else ()


COMPOUND_TYPES = (list, tuple, dict, Instance, TensorNode, Storage, Unpicklable)


def iter_reachable_nodes(root: Any, replacements: dict[int, Any]) -> Iterator[Any]:
    """Yield each compound node reachable from `root` once, in a fixed order.

    `replacements` maps the `id` of a node to the node to use instead.
    """
    visited: set[int] = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, COMPOUND_TYPES):
            node = replacements.get(id(node), node)
            if id(node) not in visited:
                visited.add(id(node))
                yield node
                pending.extend(reversed(list(list_child_nodes(node))))


def are_graphs_equivalent(first: Any, second: Any) -> bool:
    """Whether the graphs `first` and `second` describe equal objects. Cycles and shared nodes are compared once."""
    visited: set[tuple[int, int]] = set()
    pending = [(first, second)]
    while pending:
        left, right = pending.pop()
        if left is right or (id(left), id(right)) in visited:
            continue
        if type(left) is not type(right) and not (isinstance(left, str) and isinstance(right, str)):
            return False
        if not isinstance(left, COMPOUND_TYPES):
            if left != right and (left == left or right == right):  # two NaNs are treated as equal
                return False
            continue
        visited.add((id(left), id(right)))
        left_children = list(list_child_nodes(left))
        right_children = list(list_child_nodes(right))
        if len(left_children) != len(right_children) or not _has_same_payload(left, right):
            return False
        pending.extend(zip(left_children, right_children, strict=True))
    return True


def _has_same_payload(left: Any, right: Any) -> bool:
    """Whether `left` and `right`, of the same type, have equal bytes or the same original object."""
    if isinstance(left, TensorNode):
        return has_same_bytes(left.data, right.data)
    if isinstance(left, Storage):
        return has_same_bytes(left.content, right.content)
    return not isinstance(left, Unpicklable) or left.original is right.original


class _NodeRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2
        self.maxstring = 60

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < _MAX_PRINTED_INTEGER_BITS else "<huge integer>"

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        return "{...}" if x else "{}"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, Instance):
            return f"<{x.class_name[:_MAX_PRINTED_NAME_LENGTH]}>"
        if isinstance(x, Global):
            return str(x)[:_MAX_PRINTED_NAME_LENGTH]
        return f"<{type(x).__name__}>" if isinstance(x, COMPOUND_TYPES) else super().repr_instance(x, level)


describe_node = _NodeRepr().repr
"""Format any node as a short string, even if it is large, deep or cyclic."""


def is_scalar(node: Any) -> bool:
    """Whether `node` is None, a string, or a number that is short enough to print."""
    return (
        node is None
        or isinstance(node, (str, float))
        or (isinstance(node, int) and node.bit_length() < _MAX_PRINTED_INTEGER_BITS)
    )


def format_key(key: Any) -> str:
    """Format `key` as a segment of a dotted name."""
    if type(key) is str:
        return key
    return str(key) if is_scalar(key) else describe_node(key)
