"""Converting Python objects to inert pickle nodes and back. Only a short list of data types is built from nodes."""

import argparse
import collections
import copy
import io
import pathlib
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Global, Instance, Storage, TensorNode, Unpicklable
from ckptsurgeon.devices.device_transfer import to_device
from ckptsurgeon.devices.torch_bridge import (
    DTYPES_BY_TORCH_DTYPE,
    as_lazy_tensor,
    get_tensor_identity,
    is_dense_tensor,
    to_array,
    to_torch_dtype,
)
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.pickles.containers import build_ordered_dict
from ckptsurgeon.formats.pickles.known_types import REBUILD_PARAMETER, as_array, as_bytes, is_numpy_node
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.lazy import LazyTensor


def encode_as_nodes(value: Any) -> Any:
    """Convert `value` to a graph of nodes, which refers to its tensors without copying them."""
    return _NodeEncoder().encode_value(value, 0)


class _NodeEncoder:
    def __init__(self) -> None:
        # By object id: the object, which is retained so that its id is not reused, and its node.
        self._memo: dict[int, tuple[Any, Any]] = {}

    def encode_value(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) not in self._memo:
            limits.validate_limit(depth, limits.MAX_NESTING_DEPTH, "levels of nesting", "The input object")
            self._memo[id(value)] = value, self._encode_object(value, depth + 1)
        return self._memo[id(value)][1]

    def _encode_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, LazyTensor):
            return TensorNode(value)
        if isinstance(value, torch.Tensor) and is_dense_tensor(value):
            return _encode_tensor(value)
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
            self._memo[id(value)] = value, None
        if type(value) in (list, tuple):
            return type(value)(self.encode_value(child, depth) for child in value)
        # Other subclasses of dict are pickled, so that they retain their class.
        is_other_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
        if is_other_mapping or type(value) in (dict, collections.OrderedDict):
            return self._encode_mapping(value, depth)
        return self._encode_by_pickling(value, depth)

    def _encode_mapping(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        items = [(self.encode_value(key, depth), self.encode_value(child, depth)) for key, child in mapping.items()]
        if not isinstance(mapping, collections.OrderedDict):
            return dict(items)
        versions = torch_private.get_state_versions(mapping)
        return build_ordered_dict(items, self.encode_value(dict(versions), depth) if versions else None)

    def _encode_by_pickling(self, value: Any, depth: int) -> Any:
        """Pickle `value` and read the pickle as nodes. Tensors and storages bypass the pickle as persistent ids."""
        persistent_nodes: list[Any] = []
        encoder = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, member: Any) -> int | None:
                if isinstance(member, torch.Tensor) and is_dense_tensor(member):
                    persistent_nodes.append(encoder.encode_value(member, depth))
                elif isinstance(member, (torch.TypedStorage, torch.UntypedStorage)):
                    persistent_nodes.append(_encode_storage(member))
                else:
                    return None
                return len(persistent_nodes) - 1

        class Reader(PickleReader):
            def load_persistent_id(self, identifier: Any) -> Any:
                return persistent_nodes[identifier]

        buffer = io.BytesIO()
        try:
            Pickler(buffer, 2).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            return Unpicklable(value, str(error))
        node = Reader(MemoryBytes(buffer.getvalue(), "The input object")).load()
        if isinstance(node, Instance):
            node.original = value
        return node


def _encode_tensor(tensor: torch.Tensor) -> TensorNode:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return TensorNode(
        as_lazy_tensor(tensor),
        requires_grad=tensor.requires_grad and not is_parameter,
        identity=get_tensor_identity(tensor),
        parameter=(REBUILD_PARAMETER, tensor.requires_grad, build_ordered_dict([])) if is_parameter else (),
    )


def _encode_storage(storage: Any) -> Storage:
    untyped = torch_private.to_untyped_storage(storage)
    byte_view = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    content = to_device(byte_view, "cpu")
    dtype = DTYPES_BY_TORCH_DTYPE[storage.dtype] if isinstance(storage, torch.TypedStorage) else None
    return Storage(dtype, content.numel(), "cpu", MemoryBytes(to_array(content), "memory"))


def _rebuild_sparse_tensor(layout: torch.layout, arguments: tuple[Any, ...]) -> torch.Tensor:
    if layout is torch.sparse_coo:
        coalesced = arguments[3] if len(arguments) > 3 else None
        return torch.sparse_coo_tensor(*arguments[:3], check_invariants=True, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)


_TYPES_WITH_ATTRIBUTES = (argparse.Namespace, types.SimpleNamespace, collections.OrderedDict)
_BUILTINS = {
    builtin_type.__name__: builtin_type
    for builtin_type in (set, frozenset, complex, slice, list, dict, int, float, tuple)
}
_SAFE_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{
        f"{module}.{name}": builtin_type
        for module in ("builtins", "__builtin__")
        for name, builtin_type in _BUILTINS.items()
    },
    **{
        f"collections.{name}": getattr(collections, name) for name in ("OrderedDict", "Counter", "defaultdict", "deque")
    },
    **{
        f"pathlib{submodule}.{name}": pathlib.Path
        for submodule in ("", "._local")
        for name in ("PosixPath", "WindowsPath")
    },
    "__builtin__.long": int,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.serialization._get_layout": lambda name: (
        getattr(torch, name.removeprefix("torch.")) if name.startswith(("torch.sparse_", "torch.strided")) else None
    ),
    "torch._utils._rebuild_qtensor": torch_private.rebuild_quantized,
    "torch._utils._rebuild_sparse_tensor": _rebuild_sparse_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, shape, strides, _: torch.empty_strided(
        shape, strides, dtype=dtype, device="meta"
    ),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
}


def decode_nodes(node: Any, label: str, *, trust_originals: bool = True) -> Any:
    """Build a new Python object from `node`. `label` names it in error messages.

    With `trust_originals`, a node encoded from an object of this process is decoded as a deep copy, for any class.
    """
    try:
        return _NodeDecoder(label, trust_originals).decode_node(node)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise SurgeryError(f"{label} cannot be rebuilt: {error}.") from error


class _NodeDecoder:
    def __init__(self, label: str, trust_originals: bool) -> None:
        self._label = label
        self._trust_originals = trust_originals
        self._memo: dict[int, Any] = {}  # by node id

    def decode_node(self, node: Any) -> Any:
        if id(node) not in self._memo:
            self._memo[id(node)] = self._build_object(node)
        return self._memo[id(node)]

    def _build_object(self, node: Any) -> Any:
        if isinstance(node, (list, tuple)):
            return type(node)(map(self.decode_node, node))
        if isinstance(node, dict):
            return {self.decode_node(key): self.decode_node(child) for key, child in node.items()}
        if isinstance(node, TensorNode):
            return materialize_tensor(node.data)
        if isinstance(node, Storage):
            untyped = materialize_tensor(node.content).untyped_storage()
            return torch_private.to_typed_storage(untyped, to_torch_dtype(node.dtype)) if node.dtype else untyped
        if isinstance(node, Global):
            return self._decode_global(node)
        if isinstance(node, (Instance, Unpicklable)) and node.original is not None and self._trust_originals:
            return copy.deepcopy(node.original)
        if isinstance(node, Unpicklable):
            self._raise_unsafe_class_error(type(node.original).__name__)
        return self._decode_instance(node) if isinstance(node, Instance) else node

    def _decode_global(self, node: Global) -> Any:
        constant = vars(torch).get(node.name) if node.module == "torch" else None
        if isinstance(constant, (torch.dtype, torch.qscheme)):
            return constant
        if node.name not in _BUILTINS or str(node) not in _SAFE_CONSTRUCTORS:
            self._raise_unsafe_class_error(str(node))
        return _SAFE_CONSTRUCTORS[str(node)]

    def _decode_instance(self, node: Instance) -> Any:
        if is_numpy_node(node):
            return as_array(node)[()] if node.constructor.name == "scalar" else as_array(node)
        if node.class_name.endswith(".bytearray"):
            return bytearray(as_bytes(node))
        if node.class_name == "_codecs.encode" or node.class_name.endswith(".bytes"):
            return bytes(as_bytes(node))
        instance = self._construct_instance(node)
        for opcode, payload in node.mutations:
            self._apply_mutation(instance, opcode, self.decode_node(payload), node.class_name)
        return instance

    def _construct_instance(self, node: Instance) -> Any:
        args = self.decode_node(node.args)
        if node.opcode == "EMPTY_SET":
            return set()
        if node.opcode == "FROZENSET":
            return frozenset(args)
        if not isinstance(node.constructor, Global) or str(node.constructor) not in _SAFE_CONSTRUCTORS:
            self._raise_unsafe_class_error(node.class_name)
        return _SAFE_CONSTRUCTORS[str(node.constructor)](*args)

    def _apply_mutation(self, instance: Any, opcode: str, payload: Any, class_name: str) -> None:
        if opcode == "BUILD" and isinstance(instance, _TYPES_WITH_ATTRIBUTES):
            vars(instance).update(payload)
        elif opcode == "SETITEMS" and isinstance(instance, dict):
            # The base class's `update` is called, since that of Counter would add the values.
            dict_class: Any = collections.OrderedDict if isinstance(instance, collections.OrderedDict) else dict
            dict_class.update(instance, zip(payload[::2], payload[1::2], strict=True))
        elif opcode in ("APPENDS", "ADDITEMS") and isinstance(instance, set):
            instance.update(payload)
        elif opcode in ("APPENDS", "ADDITEMS") and isinstance(instance, (list, collections.deque)):
            instance.extend(payload)
        else:
            self._raise_unsafe_class_error(class_name)

    def _raise_unsafe_class_error(self, class_name: str) -> NoReturn:
        raise SurgeryError(
            f"{self._label} contains a {escape_control_characters(class_name)}, "
            "and rebuilding one would run pickled code.",
            "Only tensors, numbers, text, NumPy values and the standard containers are rebuilt. Omit that value, "
            "or replace it with those types.",
        )
