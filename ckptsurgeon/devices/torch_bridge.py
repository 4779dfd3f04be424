"""Conversions between torch tensors, lazy tensors and NumPy arrays. Most file commands never import this module."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.errors import SurgeryError, build_modified_tensor_error
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.checksums import compute_crcs
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, DType
from ckptsurgeon.tensors.geometry import build_block_slices, compute_extent, iter_range_blocks
from ckptsurgeon.tensors.lazy import LazyTensor, Shape, walk_graph

DTYPES_BY_TORCH_DTYPE: dict[torch.dtype, DType] = {
    getattr(torch, name): dtype for name, dtype in DTYPES_BY_NAME.items() if hasattr(torch, name)
}
_TORCH_DTYPES = {dtype: key for key, dtype in DTYPES_BY_TORCH_DTYPE.items()}
BASE_TENSOR_TYPES = (torch.nn.Parameter, torch.Tensor)  # a subclass may intercept any call, such as `copy_`
_MIN_NUMPY_SCRATCH_BYTES = 1 << 17
_SUBSAMPLE_SIZE = 1024


class TorchTensor(LazyTensor):
    """A torch tensor on any device, as a lazy tensor. Nothing is copied, so a read returns the current values."""

    is_live = True
    is_elementwise = True
    tensor: torch.Tensor
    version_when_opened: int | None = None

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.dtype = DTYPES_BY_TORCH_DTYPE[tensor.dtype]
        self.size = tensor.numel()
        self.shape = tuple(tensor.shape)

    def read(self, start: int, stop: int) -> Array:
        self._validate_not_meta()
        if is_flat_in_memory(self.tensor):
            return view_memory(self.tensor).view(self.dtype.numpy)[start:stop]
        if self.tensor.is_contiguous() or start == stop:
            return to_array(self.tensor.detach().flatten()[start:stop])
        blocks = [
            self.read_block(offsets, shape).reshape(-1) for offsets, shape in iter_range_blocks(self.shape, start, stop)
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        out[...] = self.read_block(offsets, out.shape).view(out.dtype)

    def read_block(self, offsets: Shape, shape: Shape) -> Array:
        self._validate_not_meta()
        return to_array(self.tensor.detach()[build_block_slices(offsets, shape)])

    def estimate_block_cost(self, shape: Shape) -> int:
        return math.prod(shape)

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        if shape == self.shape:
            return self
        view = TorchTensor(self.tensor.detach()[build_block_slices(offsets, shape)])
        view.inputs = (self,) if self.crc_when_opened is not None else ()  # so that a modification is still detected
        return view

    def synchronize(self) -> None:
        device_transfer.synchronize_devices(device_transfer.collect_devices([self.tensor]))

    def validate_readable(self) -> None:
        self._validate_not_meta()
        if self.version_when_opened is None:
            return
        if self.version_when_opened != torch_private.get_version_counter(self.tensor) or not self.tensor.data_ptr():
            raise build_modified_tensor_error(_describe_tensor(self))

    @staticmethod
    def validate_unmodified(tensors: Sequence[LazyTensor]) -> None:
        for data, crc in zip(tensors, _compute_current_crcs(tensors), strict=True):
            if crc != data.crc_when_opened:
                raise build_modified_tensor_error(_describe_tensor(data))

    def _validate_not_meta(self) -> None:
        if self.tensor.is_meta:
            raise SurgeryError(
                f"Cannot read the {self.dtype} tensor of shape {self.shape}: it is on the meta device, "
                "so it has no values.",
                "Load or reinitialise it first.",
            )


class OwnedTensor(TorchTensor):
    """A tensor in memory that this package owns, which no other code reads or writes."""

    is_live = False
    is_always_readable = True
    slab: object = None  # the memory pool's record of the larger allocation that this tensor is a view of

    def __deepcopy__(self, memo: dict[int, Any]) -> OwnedTensor:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnedTensor, (self.tensor.clone(),)  # pickling the view would write the whole slab for each tensor


def record_live_tensor_states(tensors: Iterable[LazyTensor]) -> None:
    """Record the state of the live tensors that `tensors` read, so that `validate_readable` detects a later change.

    Version counters miss fused optimizers and writes through `.data`, so the values are checksummed too. For a tensor
    that is not on the CPU only a subsample is checksummed, to avoid copying the whole tensor from its device.
    """
    nodes = (node for node in walk_graph(tensors) if isinstance(node, TorchTensor))
    live_tensors = [data for data in nodes if data.is_live and data.size and not data.tensor.is_meta]
    for data in live_tensors:
        # `model.half()` replaces a parameter's memory. A detached tensor retains the old memory and values.
        data.tensor = data.tensor.detach()
        data.version_when_opened = torch_private.get_version_counter(data.tensor)
    for data, crc in zip(live_tensors, _compute_current_crcs(live_tensors), strict=True):
        data.crc_when_opened = crc


def _describe_tensor(data: LazyTensor) -> str:
    """Identify `data` in an error message. A lazy tensor does not know its name."""
    return f"A {data.dtype.name} tensor of shape {data.shape}"


def _compute_current_crcs(tensors: Sequence[LazyTensor]) -> list[int]:
    host_tensors = device_transfer.fetch_tensors_to_host(
        data.tensor if data.tensor.is_cpu else subsample_tensor(data.tensor) for data in tensors
    )
    return compute_crcs([TorchTensor(tensor) for tensor in host_tensors])


def subsample_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return one to two thousand evenly spaced elements of `tensor`, or all of a smaller one."""
    size = tensor.numel()
    if size <= 2 * _SUBSAMPLE_SIZE:
        return tensor
    tensor = tensor.detach()
    step = size // _SUBSAMPLE_SIZE | 1  # with an even step, all elements might be in one column
    if tensor.is_contiguous():
        return tensor.view(-1)[::step]
    subsamples = []
    start = 0
    for chunk in device_transfer.iter_chunk_slices(tensor.shape, device_transfer.DEVICE_CHUNK_ELEMENTS):
        flat_chunk = tensor[chunk].reshape(-1)  # this copies the chunk
        first_index = -start % step  # the distance from `start` to the next multiple of `step`
        subsamples.append(flat_chunk[first_index::step].clone())
        start += len(flat_chunk)
    return device_transfer.concatenate_flat_tensors(subsamples)


def fetch_subsample_bytes(tensors: Iterable[torch.Tensor]) -> list[Array]:
    """Return the bytes of each tensor's subsample, on the host."""
    return [
        to_byte_array(subsample) for subsample in device_transfer.fetch_tensors_to_host(map(subsample_tensor, tensors))
    ]


def is_distributed_tensor(tensor: torch.Tensor) -> bool:
    # The class is compared by name, since importing torch.distributed.tensor takes a second.
    return type(tensor).__name__ == "DTensor"


def is_dense_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is dense: not sparse, quantized, nested, or a wrapper subclass other than DTensor."""
    if (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.dtype not in DTYPES_BY_TORCH_DTYPE
    ):
        return False
    return (
        type(tensor) is torch.nn.Parameter
        or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        or is_distributed_tensor(tensor)
    )


def get_tensor_identity(tensor: torch.Tensor) -> object:
    """Return a hashable key of the memory that `tensor` views: its address, device, dtype, shape and strides."""
    address = 0 if is_distributed_tensor(tensor) else tensor.data_ptr()
    if not address:
        return id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def compute_byte_extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes that a view spans, from its first element to its last."""
    return compute_extent(tensor.shape, tensor.stride()) * tensor.itemsize


def as_lazy_tensor(tensor: torch.Tensor) -> LazyTensor:
    if type(tensor) in BASE_TENSOR_TYPES or not is_distributed_tensor(tensor):
        return TorchTensor(tensor)
    shard, offsets = get_local_shard(tensor)
    return LocalShard(tuple(tensor.shape), offsets, TorchTensor(shard))


def get_local_shard(tensor: Any) -> tuple[torch.Tensor, Shape]:
    """Return this rank's block of a DTensor, and its offsets in the global tensor."""
    if not torch_private.has_single_block_shards(tensor):
        raise SurgeryError(
            f"The DTensor of shape {tuple(tensor.shape)} has the unsupported placements {tensor.placements}: "
            "a rank must store one block of it."
        )
    return torch_private.get_local_shard(tensor).detach(), torch_private.get_shard_offsets(tensor)


def to_torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise SurgeryError(
            f"torch {torch.__version__} does not support the dtype {dtype}.",
            "Such tensors can still be renamed, dropped and saved.",
        )
    return _TORCH_DTYPES[dtype]


class _TensorBuffer:
    """Exposes a tensor's bytes to NumPy without a copy.

    `Tensor.numpy` would make the storage permanently unresizable, and supports neither bf16 nor fp8.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # NumPy keeps this object alive, and this reference keeps the memory alive
        self.__array_interface__ = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1"}


def is_flat_in_memory(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory is on the CPU and contains exactly its values, in C order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def to_byte_array(tensor: torch.Tensor) -> Array:
    """Return the bytes of the elements in C order: a view if `is_flat_in_memory`, and otherwise a copy."""
    if not is_flat_in_memory(tensor):
        tensor = device_transfer.to_device(tensor.detach().resolve_conj().resolve_neg(), "cpu").contiguous()
    return view_memory(tensor)


def view_memory(tensor: torch.Tensor) -> Array:
    """Return a writable byte view of a `tensor` for which `is_flat_in_memory` is true."""
    return np.asarray(_TensorBuffer(tensor)) if tensor.numel() else np.empty(0, np.uint8)


def to_array(tensor: torch.Tensor) -> Array:
    return to_byte_array(tensor).view(DTYPES_BY_TORCH_DTYPE[tensor.dtype].numpy).reshape(tensor.shape)


def from_array(array: Array, dtype: DType) -> torch.Tensor:
    """Return a flat torch tensor that shares the memory of `array`. A read-only array is copied."""
    return torch.from_numpy(np.require(array.view(np.uint8), requirements="W")).view(to_torch_dtype(dtype))


def allocate_scratch_tensor(dtype: DType, shape: Shape) -> torch.Tensor:
    """Allocate an uninitialized CPU tensor for temporary use.

    A large one is allocated by NumPy, which requests huge pages; these halve the cost of a first write. glibc also
    reuses NumPy's memory once it is freed, whereas torch's aligned blocks fragment the heap.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MIN_NUMPY_SCRATCH_BYTES:
        return torch.empty(shape, dtype=to_torch_dtype(dtype), device="cpu")
    return from_array(np.empty(nbytes, np.uint8), dtype).view(shape)
