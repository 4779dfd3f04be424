"""Lazy tensors. A `LazyTensor` has a dtype and a shape, and reads or computes its elements on demand.

A read requests either a flat range or a block. A subclass implements one of the two, and inherits the other. A read
needs memory for its result and a few chunks, whatever the shape of the tensor.
"""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array, ByteSource, MemoryBytes, RemoteSpan
from ckptsurgeon.tensors.dtypes import UINT8, DType
from ckptsurgeon.tensors.geometry import (
    add_indices,
    compute_contiguous_strides,
    compute_extent,
    copy_elements,
    find_largest_tile,
    iter_range_blocks,
    iter_tiles,
    to_flat_index,
    view_block,
)

Shape = tuple[int, ...]

CHUNK_ELEMENTS = 1 << 18  # 1 MiB of float32, so that a chunk is smaller than the CPU cache
LOCAL_GAP_ELEMENTS = 1 << 14  # reading this many elements from a local file takes about as long as one more read call
_MAX_READ_UNIT_BYTES = 1 << 22  # a larger `read_unit` indicates a tensor that is computed at once and then cached


class LazyTensor:  # not an ABC, which would make each `isinstance` five times as slow
    """A node of the lazy graph. Callers use the attributes below instead of testing a node's class."""

    dtype: DType
    shape: Shape
    size: int  # the number of elements; for dtypes of fewer than 8 bits, the number of bytes
    inputs: Sequence[LazyTensor | ByteSource] = ()  # the nodes that it is read or computed from

    # Hints for scheduling reads.
    read_unit = 1  # reads are cheapest in multiples of this many elements
    is_stored = False  # whether a read only copies bytes from a `ByteSource`
    is_serial = False  # whether each element depends on all earlier ones, so that only one thread can compute them
    has_cache = False  # whether a read may cache values until `release`
    span: RemoteSpan | None = None  # set if even resolving `inputs` needs a request to a remote file

    # Properties for validating and planning a write into a torch tensor.
    may_fail = False  # whether computing it can raise for some values, as when a sum overflows
    is_always_readable = False  # whether it depends on no file and no user's tensor, so that it needs no validation
    is_elementwise = False  # whether each element depends only on the elements of its inputs at the same index
    is_composite = False  # whether torch can compute it in place from its `inputs`; see `iter_operands`

    # Set for a node whose values are in a torch tensor.
    tensor: Any = None
    is_live = False  # whether `tensor` belongs to the user, who may modify it
    cached_min_max: tuple[Any, Any] | None = None  # set by `compute_min_max`, unless `is_live`
    crc_when_opened: int | None = None  # set by `record_live_tensor_states`: the CRC of the elements, or of a sample

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape) if dtype.bits >= 8 else math.prod(shape) * dtype.bits // 8

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def depth(self) -> int:
        """The number of nested reads between this node and the bytes."""
        return 1 + max((node.depth for node in self.inputs), default=0)

    @cached_property
    def is_remote(self) -> bool:
        return any(node.span for node in walk_graph([self]))

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return elements `start:stop` in C order, as a flat contiguous array that the caller must not modify."""

    def read_into(self, out: Array, start: int) -> None:
        """Fill the byte array `out` with the elements starting at index `start`."""
        out[:] = self.read(start, start + out.size // self.dtype.itemsize).view(np.uint8)

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        """Fill `out` with the block of its shape at `offsets`.

        `out` has the dtype `self.dtype.copy_dtype` and any strides, and is not empty.
        """
        strides = compute_contiguous_strides(self.shape)
        start = to_flat_index(offsets, strides)
        if compute_extent(out.shape, strides) != out.size:
            gather_strided_view(self, start, strides, out)
        elif out.flags.c_contiguous:
            self.read_into(out.reshape(-1).view(np.uint8), start)
        else:
            copy_elements(out, self.read(start, start + out.size).view(out.dtype).reshape(out.shape))

    def read_block(self, offsets: Shape, shape: Shape) -> Array:
        """Return the block of `shape` at `offsets`, as a contiguous array that the caller must not modify."""
        out = np.empty(shape, self.dtype.copy_dtype)
        self.read_block_into(offsets, out)
        return out.view(self.dtype.numpy)

    def estimate_block_cost(self, shape: Shape) -> int:
        """Return the time to read a block of `shape`, as a number of consecutive elements read in the same time."""
        return estimate_gather_cost(self, shape, compute_contiguous_strides(self.shape))

    def to_array(self) -> Array:
        values = self.read(0, self.size) if self.size else np.empty(0, self.dtype.numpy)
        return values.reshape(self.shape)

    def iter_chunk_ranges(self, *peers: LazyTensor, chunk_size: int = CHUNK_ELEMENTS) -> Iterator[tuple[int, int]]:
        """Yield the `(start, stop)` of each chunk of this tensor. `peers` are tensors to read in the same chunks."""
        read_unit = max(self.read_unit, *(peer.read_unit for peer in peers)) if peers else self.read_unit
        if self.dtype.itemsize == 1:
            chunk_size *= 4
        stride = max(1, chunk_size // read_unit) * read_unit
        return ((start, min(start + stride, self.size)) for start in range(0, self.size, stride))

    def slice_flat(self, start: int, shape: Shape) -> LazyTensor:
        """Return the elements starting at index `start`, as a lazy tensor of `shape`."""
        return JoinedTensor(shape, [(self, start, start + math.prod(shape))])

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        """Return the block of `shape` at `offsets`, as a lazy tensor."""
        if shape == self.shape:
            return self
        if shape[1:] == self.shape[1:]:
            return self.slice_flat(offsets[0] * math.prod(shape[1:]), shape)
        return _BlockView(self, offsets, shape)

    def split_permutation(self) -> tuple[LazyTensor, Sequence[int] | None]:
        """Return `(source, order)` if this node permutes the dimensions of `source`, and otherwise `(self, None)`."""
        return self, None

    def get_remote_span(self) -> RemoteSpan | None:
        """Return the remote bytes that this node itself reads, not counting its `inputs`."""
        return self.span

    def release(self) -> None:
        """Free the cached values. The tensor remains readable."""

    def synchronize(self) -> None:
        """Wait until the device of `tensor` has finished the work that this thread has queued."""

    def validate_readable(self) -> None:
        """Raise any predictable error that reading this node would raise. This does not validate `inputs`."""

    @staticmethod
    def validate_unmodified(tensors: Sequence[LazyTensor]) -> None:
        """Raise if the CRC of any of `tensors` differs from its `crc_when_opened`. One call batches device copies."""


def walk_graph(tensors: Iterable[LazyTensor]) -> Iterator[LazyTensor | ByteSource]:
    """Yield `tensors` and their transitive inputs, each once."""
    pending: list[LazyTensor | ByteSource] = list(dict.fromkeys(tensors))
    visited = set(pending)
    for node in pending:  # breadth-first: the loop also visits the nodes that it appends
        yield node
        for input_node in node.inputs:
            if input_node not in visited:
                visited.add(input_node)
                pending.append(input_node)


def list_tensor_nodes(data: LazyTensor) -> list[LazyTensor]:
    """Return `data` and its transitive inputs, without the byte sources."""
    return [node for node in walk_graph([data]) if isinstance(node, LazyTensor)] if data.inputs else [data]


def iter_operands(data: LazyTensor) -> Iterator[LazyTensor]:
    """Yield `data` and, if it `is_composite`, the operands of each of its inputs, in pre-order."""
    yield data
    if data.is_composite:
        for operand in data.inputs:
            yield from iter_operands(operand)  # type: ignore[arg-type]  # a composite has no byte source as an input


def is_mostly_serial(data: LazyTensor) -> bool:
    """Return whether several threads that read `data` would mostly wait for each other."""
    return data.size > CHUNK_ELEMENTS and any(
        node.is_serial and 2 * node.size > data.size for node in list_tensor_nodes(data)
    )


def get_max_gap(data: LazyTensor) -> int:
    """Return the largest number of unneeded elements of `data` that is faster to read than to skip."""
    return max(CHUNK_ELEMENTS if data.is_remote else LOCAL_GAP_ELEMENTS, data.read_unit)


def _find_read_tile(data: LazyTensor, shape: Shape, strides: Shape) -> Shape:
    return find_largest_tile(shape, strides, max(CHUNK_ELEMENTS, data.read_unit), get_max_gap(data))


def gather_strided_view(data: LazyTensor, start: int, strides: Shape, out: Array) -> None:
    """Fill `out` with a strided view of `data`, starting at the flat index `start`. `strides` must descend."""
    byte_strides = [stride * out.itemsize for stride in strides]
    for offsets, shape in iter_tiles(out.shape, _find_read_tile(data, out.shape, strides)):
        tile_start = start + to_flat_index(offsets, strides)
        buffer = data.read(tile_start, tile_start + compute_extent(shape, strides)).view(np.uint8)
        copy_elements(view_block(out, offsets, shape), np.ndarray(shape, out.dtype, buffer, 0, byte_strides))


def estimate_gather_cost(data: LazyTensor, shape: Shape, strides: Shape) -> int:
    """Return the cost of `gather_strided_view`, in the unit of `estimate_block_cost`."""
    tile = _find_read_tile(data, shape, strides)
    read_count = math.prod((size + step - 1) // step for size, step in zip(shape, tile, strict=True))
    return read_count * (compute_extent(tile, strides) + get_max_gap(data))


def read_through_buffer(data: LazyTensor, start: int, stop: int) -> Array:
    """Implement `read` for a tensor that overrides `read_into`."""
    out = np.empty((stop - start) * data.dtype.itemsize, np.uint8)
    data.read_into(out, start)
    return out.view(data.dtype.numpy)


class StoredTensor(LazyTensor):
    """A tensor whose elements are stored contiguously in `source`, starting at byte `offset`."""

    is_stored = True

    def __init__(self, dtype: DType, shape: Shape, source: ByteSource, offset: int = 0) -> None:
        super().__init__(dtype, shape)
        self.source = source
        self.offset = offset
        self.inputs = (source,)
        if source.read_unit > 1:  # the source is compressed
            self.read_unit = max(1, source.read_unit // dtype.itemsize)
            self.is_serial = not source.has_independent_chunks

    def read(self, start: int, stop: int) -> Array:
        return read_through_buffer(self, start, stop)

    def read_into(self, out: Array, start: int) -> None:
        self.source.read_into(out, self.offset + start * self.dtype.itemsize)

    def slice_flat(self, start: int, shape: Shape) -> LazyTensor:
        return StoredTensor(self.dtype, shape, self.source, self.offset + start * self.dtype.itemsize)

    def get_remote_span(self) -> RemoteSpan | None:
        return self.source.get_range_span(self.offset, self.size * self.dtype.itemsize)


def as_byte_tensor(content: bytes | ByteSource) -> LazyTensor:
    """Wrap `content` in a flat lazy tensor of uint8."""
    source = MemoryBytes(content, "memory") if isinstance(content, bytes) else content
    return StoredTensor(UINT8, (source.size,), source)


class ElementwiseTensor(LazyTensor):
    """The result of an elementwise `function` of `inputs`, which all have the same shape."""

    is_elementwise = True

    def __init__(
        self, dtype: DType, inputs: Sequence[LazyTensor], function: Callable[..., Array], *, may_fail: bool = True
    ) -> None:
        super().__init__(dtype, inputs[0].shape)
        self.inputs: Sequence[LazyTensor] = inputs
        self.function = function
        self.may_fail = may_fail
        self.read_unit = max(data.read_unit for data in inputs)

    def read(self, start: int, stop: int) -> Array:
        return self.function(*(data.read(start, stop) for data in self.inputs))

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        copy_elements(out, self.read_block(offsets, out.shape).view(out.dtype))

    def read_block(self, offsets: Shape, shape: Shape) -> Array:
        return self.function(*(data.read_block(offsets, shape).reshape(-1) for data in self.inputs)).reshape(shape)

    def estimate_block_cost(self, shape: Shape) -> int:
        return max(data.estimate_block_cost(shape) for data in self.inputs)

    def slice_block(self, offsets: Shape, shape: Shape) -> LazyTensor:
        blocks = [data.slice_block(offsets, shape) for data in self.inputs]
        return ElementwiseTensor(self.dtype, blocks, self.function, may_fail=self.may_fail)


class JoinedTensor(LazyTensor):
    """The concatenation of flat ranges of other tensors. Each item of `ranges` is `(tensor, start, stop)`."""

    def __init__(self, shape: Shape, ranges: Sequence[tuple[LazyTensor, int, int]]) -> None:
        super().__init__(ranges[0][0].dtype, shape)
        self._ranges = ranges
        self._output_starts = [0, *accumulate(stop - start for _, start, stop in ranges)]
        sources = list(dict.fromkeys(source for source, _, _ in ranges))
        self.inputs = sources
        self.read_unit = max(source.read_unit for source in sources)

    def read(self, start: int, stop: int) -> Array:
        return read_through_buffer(self, start, stop)

    def read_into(self, out: Array, start: int) -> None:
        index = bisect_right(self._output_starts, start) - 1
        while out.size:
            source, source_start, source_stop = self._ranges[index]
            source_start += max(0, start - self._output_starts[index])
            nbytes = min(out.size, (source_stop - source_start) * self.dtype.itemsize)
            if nbytes:
                source.read_into(out[:nbytes], source_start)
            out = out[nbytes:]
            index += 1


class BlockwiseTensor(LazyTensor):
    """The base class of tensors that implement `read_block_into`. A flat range is read as a few blocks."""

    def __init__(self, dtype: DType, shape: Shape, inputs: Sequence[LazyTensor]) -> None:
        super().__init__(dtype, shape)
        self.inputs = inputs
        if self.size > LOCAL_GAP_ELEMENTS:
            # Round the read unit to whole rows, so that a chunk is a single block.
            units = (data.read_unit for data in inputs if data.read_unit * data.dtype.itemsize <= _MAX_READ_UNIT_BYTES)
            input_unit = max(units, default=1)
            row_size = next(
                stride for stride in compute_contiguous_strides(shape) if stride <= max(CHUNK_ELEMENTS, input_unit)
            )
            self.read_unit = max(1, input_unit // row_size) * row_size

    @abstractmethod
    def read_block_into(self, offsets: Shape, out: Array) -> None: ...

    def read(self, start: int, stop: int) -> Array:
        blocks = list(iter_range_blocks(self.shape, start, stop))
        return self.read_block(*blocks[0]).reshape(-1) if len(blocks) == 1 else read_through_buffer(self, start, stop)

    def read_into(self, out: Array, start: int) -> None:
        elements = out.view(self.dtype.copy_dtype)
        for offsets, shape in iter_range_blocks(self.shape, start, start + elements.size):
            size = math.prod(shape)
            self.read_block_into(offsets, elements[:size].reshape(shape))
            elements = elements[size:]


class _BlockView(BlockwiseTensor):
    """The block of `source` that has `shape` and starts at `offsets`."""

    def __init__(self, source: LazyTensor, offsets: Shape, shape: Shape) -> None:
        super().__init__(source.dtype, shape, [source])
        self._source = source
        self._offsets = offsets

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        self._source.read_block_into(add_indices(self._offsets, offsets), out)

    def estimate_block_cost(self, shape: Shape) -> int:
        return self._source.estimate_block_cost(shape)


class ComputedTensor(BlockwiseTensor):
    """A tensor defined by `compute(offsets, shape)`, which returns that block or an array that broadcasts to it."""

    def __init__(
        self, dtype: DType, shape: Shape, inputs: Sequence[LazyTensor], compute: Callable[[Shape, Shape], Array]
    ) -> None:
        super().__init__(dtype, shape, inputs)
        self._compute = compute
        self.may_fail = bool(inputs)

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        copy_elements(out, self._compute(offsets, out.shape).view(out.dtype))

    def read_block(self, offsets: Shape, shape: Shape) -> Array:
        values = self._compute(offsets, shape).view(self.dtype.copy_dtype)
        if values.shape == shape and values.flags.c_contiguous:
            return values.view(self.dtype.numpy)
        out = np.empty(shape, values.dtype)
        copy_elements(out, values)
        return out.view(self.dtype.numpy)


class ArrayTensor(BlockwiseTensor):
    """A NumPy array with any strides, as a lazy tensor."""

    def __init__(self, dtype: DType, array: Array) -> None:
        super().__init__(dtype, array.shape, ())
        self._array = array.view(dtype.copy_dtype)

    def read_block_into(self, offsets: Shape, out: Array) -> None:
        copy_elements(out, view_block(self._array, offsets, out.shape))

    def estimate_block_cost(self, shape: Shape) -> int:
        return math.prod(shape)
