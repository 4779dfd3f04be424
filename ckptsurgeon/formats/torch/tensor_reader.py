"""Reading the tensors in a torch pickle: calls to the rebuild functions of any torch version become lazy tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import (
    ConstructionOpcode,
    Global,
    Instance,
    Storage,
    StorageView,
    TensorNode,
    describe_node,
)
from ckptsurgeon.formats.pickles.known_types import REBUILD_PARAMETER, as_array, as_dtype, as_shape
from ckptsurgeon.formats.pickles.reader import PickleReader
from ckptsurgeon.tensors.byte_sources import Array, ByteSource, MemoryBytes
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, DTYPES_BY_STORAGE, UINT8, DType
from ckptsurgeon.tensors.geometry import compute_extent
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor, Shape, StoredTensor
from ckptsurgeon.tensors.permutation import build_strided_tensor

_PLAIN_REBUILD_FUNCTIONS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_LEGACY_WRAPPER_CLASSES = (("torch.nn.parameter", "Parameter"), ("torch.autograd.variable", "Variable"))


class TorchReader(PickleReader, ABC):
    """A pickle reader that decodes torch's tensors. Subclasses locate the bytes of each storage."""

    def __init__(self, source: ByteSource) -> None:
        super().__init__(source)
        self._storages: dict[tuple[str, DType | None], Storage] = {}
        self._tensor_count = 0

    @abstractmethod
    def open_storage(self, key: str, dtype: DType | None, nbytes: int, location: str) -> Storage: ...

    def load_persistent_id(self, identifier: Any) -> Any:
        self._tensor_count += 1
        limits.validate_limit(
            self._tensor_count, limits.MAX_PICKLE_TENSORS, "tensors in one torch file", self.source.path
        )
        kind, storage_class, key, location, size = identifier[:5]
        if kind != "storage" or type(key) is not str or type(location) is not str or type(size) is not int or size < 0:
            raise ValueError(f"the persistent id {describe_node(identifier)}, expected a storage")
        dtype = None if storage_class.name == "UntypedStorage" else DTYPES_BY_STORAGE[storage_class.name]
        if (key, dtype) not in self._storages:
            self._storages[key, dtype] = self.open_storage(key, dtype, size * (dtype or UINT8).itemsize, location)
        return self._storages[key, dtype]

    def build_call_node(self, opcode: ConstructionOpcode, constructor: Any, args: tuple[Any, ...]) -> Any:
        if type(constructor) is Global and constructor.module.startswith("torch"):
            node = self._decode_torch_call(constructor, args)
            if node is not None:
                return node
        return Instance(opcode, constructor, args)

    def _decode_torch_call(self, function: Global, args: tuple[Any, ...]) -> TensorNode | Storage | None:
        """Return the node for `function(*args)` if that call builds a plain tensor or a storage, or else None."""
        if function.module == "torch._utils":
            if function.name in _PLAIN_REBUILD_FUNCTIONS:
                return _decode_plain_tensor(function.name, args)
            return self._decode_utils_call(function, args)
        if function.name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            rebuild, subclass, rebuild_args, attributes = args
            if type(rebuild) is not Global or rebuild.name not in _PLAIN_REBUILD_FUNCTIONS:
                return None
            return replace(_decode_plain_tensor(rebuild.name, rebuild_args), subclass=(function, subclass, attributes))
        return _decode_legacy_constructor(function, args)

    def _decode_utils_call(self, function: Global, args: tuple[Any, ...]) -> TensorNode | None:
        name = function.name
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state") and type(args[0]) is TensorNode:
            return replace(args[0], parameter=(function, *args[1:]))
        if name == "_rebuild_device_tensor_from_cpu_tensor" and args[0].data.dtype is as_dtype(args[1]):
            cpu_tensor: TensorNode = args[0]
            return replace(cpu_tensor, requires_grad=args[3] is True)
        if name == "_rebuild_device_tensor_from_numpy":
            return TensorNode(
                self._convert_array_to_tensor(as_array(args[0]), as_dtype(args[1])), requires_grad=args[3] is True
            )
        return None

    def _convert_array_to_tensor(self, array: Array, dtype: DType) -> LazyTensor:
        content = np.ascontiguousarray(array.astype(dtype.numpy)).reshape(-1).view(np.uint8)
        return StoredTensor(dtype, array.shape, MemoryBytes(content, self.source.path))

    def apply_state(self, target: Any, state: Any) -> None:
        if type(target) is not TensorNode:
            super().apply_state(target, state)
            return
        if len(state) == 3:  # only flags, without data
            requires_grad = state[0]
        else:
            tensor = state[0] if type(state[0]) is TensorNode else _decode_plain_tensor("_rebuild_tensor", state)
            target.data = tensor.data
            target.view = tensor.view
            target.location = tensor.location
            requires_grad = len(state) == 5 and state[3]
        if target.parameter:
            target.parameter = (REBUILD_PARAMETER, requires_grad is True, {})


def _decode_legacy_constructor(tensor_class: Global, args: tuple[Any, ...]) -> TensorNode | None:
    """Return the node for `tensor_class(*args)`, or None if `tensor_class` is not a tensor class.

    Until 2018, pickles called the tensor's class itself, and a later BUILD could supply the data.
    """
    if (tensor_class.module, tensor_class.name) in _LEGACY_WRAPPER_CLASSES:
        node = replace(args[0]) if args else _build_empty_tensor(UINT8)
        requires_grad = args[1] if len(args) > 1 else True
        node.parameter = (REBUILD_PARAMETER, requires_grad, {}) if tensor_class.name == "Parameter" else ()
        return node
    if tensor_class.module in ("torch", "torch.cuda") and not args and "Tensor" in tensor_class.name:
        storage_name = tensor_class.name.replace("Tensor", "Storage")
        if storage_name in DTYPES_BY_STORAGE:
            return _build_empty_tensor(DTYPES_BY_STORAGE[storage_name])
    return None


def _build_empty_tensor(dtype: DType) -> TensorNode:
    return TensorNode(StoredTensor(dtype, (0,), MemoryBytes(b"", "")))


def _decode_plain_tensor(function_name: str, args: tuple[Any, ...]) -> TensorNode:
    """Validate the `args` of a call to one of `_PLAIN_REBUILD_FUNCTIONS`, and return its node."""
    storage, offset, shape, strides = args[:4]
    shape = as_shape(shape)
    strides = as_shape(strides)
    _validate_view(storage, offset, shape, strides)
    if function_name == "_rebuild_tensor_v3":
        dtype = as_dtype(args[6])
        metadata_index = 7
    else:
        dtype = storage.dtype or UINT8
        metadata_index = 6
    length = compute_extent(shape, strides)
    if length and (offset + length) * dtype.itemsize > storage.nbytes:
        raise ValueError(
            f"a tensor of shape {shape} that extends past the end of its storage of {storage.nbytes:,} bytes"
        )
    data = build_strided_tensor(dtype, shape, strides, storage.source, offset * dtype.itemsize)
    flags: tuple[str, ...] = ()
    if len(args) > metadata_index and args[metadata_index]:
        data, flags = _apply_conj_and_neg_flags(data, args[metadata_index])
    requires_grad = len(args) > 4 and args[4] is True
    return TensorNode(data, StorageView(storage, offset, strides, flags), requires_grad, storage.location)


def _validate_view(storage: Any, offset: Any, shape: Shape, strides: Shape) -> None:
    if type(storage) is not Storage:
        raise ValueError(f"a tensor whose storage is {describe_node(storage)}, expected a storage")
    if type(offset) is not int or not 0 <= offset < 1 << 59:
        raise ValueError(f"the storage offset {describe_node(offset)}, expected an integer in range(2**59)")
    if len(shape) != len(strides):
        raise ValueError(f"a tensor of shape {shape} with the strides {strides}, expected one for each dimension")


def _apply_conj_and_neg_flags(data: LazyTensor, metadata: Mapping[str, Any]) -> tuple[LazyTensor, tuple[str, ...]]:
    """Apply the lazy conjugation and negation that `metadata` records. Returns the values and the flags."""
    dtype = data.dtype
    flags = tuple(flag for flag in ("conj", "neg") if metadata.get(flag))
    for flag in flags:
        if dtype.kind in ("opaque", "bool") or (flag == "conj" and dtype.kind != "complex"):
            raise ValueError(f"the {flag} flag on a tensor of dtype {dtype}, which does not support it")
        data = ElementwiseTensor(dtype, [data], np.conjugate if flag == "conj" else np.negative)
    return data, flags


class ByteSwappedSource(ByteSource):
    """A storage from a big-endian file, read as little-endian bytes."""

    def __init__(self, source: ByteSource, dtype: DType) -> None:
        self._source = source
        self.inputs = (source,)
        self.path = source.path
        self.size = source.size
        is_complex = dtype.kind == "complex" or dtype is DTYPES_BY_NAME["complex32"]
        self._word_size = dtype.itemsize // 2 if is_complex else dtype.itemsize

    def read_into(self, out: Array, offset: int) -> None:
        start = offset - offset % self._word_size
        word_count = -(-(offset + out.size - start) // self._word_size)  # ceiling division
        words = np.empty(word_count, f"u{self._word_size}")
        self._source.read_into(words.view(np.uint8), start)
        out[:] = words.byteswap().view(np.uint8)[offset - start :][: out.size]
