"""Planning the storages of a torch file. Views continue to share a storage, and unused bytes are omitted."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckptsurgeon.contents.pickle_nodes import Global, Instance, Storage, StorageView, TensorNode
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.pickles.containers import ORDERED_DICT
from ckptsurgeon.formats.pickles.writer import PersistentId
from ckptsurgeon.tensors.dtypes import UINT8, DType
from ckptsurgeon.tensors.geometry import compute_channels_last_strides, compute_contiguous_strides, compute_extent
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.permutation import permute_lazy_tensor

_REBUILD_TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_TENSOR_V3 = Global("torch._utils", "_rebuild_tensor_v3")  # also takes a dtype


@dataclass(eq=False)
class NewStorage:
    """A storage of the output, which becomes one zip record."""

    content: LazyTensor
    dtype: DType | None
    location: str
    crc: int = 0


class StoragePlan:
    """Assigns each tensor and storage node to a storage of the output."""

    untyped_class = Global("torch.storage", "UntypedStorage")

    def __init__(self, nodes: Iterable[Any]) -> None:
        self.keys: dict[NewStorage, str] = {}  # in the order in which the pickle refers to them
        self._direct_storages: dict[Storage, NewStorage] = {}  # pickled as storages, and so written in full
        self._view_locations: dict[TensorNode, tuple[NewStorage, int]] = {}  # with the offset in elements
        self._dense_storages: dict[object, NewStorage] = {}  # for tensors that are written as a dense copy
        views_by_storage = defaultdict(list)
        for node in nodes:
            if isinstance(node, Storage):
                self._direct_storages[node] = NewStorage(node.content, node.dtype, node.location, node.crc)
            elif isinstance(node, TensorNode) and node.view is not None and node.data.size:
                views_by_storage[node.view.storage].append((node, node.view))
        for storage, views in views_by_storage.items():
            self._assign_views(storage, views)

    def _assign_views(self, storage: Storage, views: list[tuple[TensorNode, StorageView]]) -> None:
        """Retain the byte ranges of `storage` that gapless views cover, and assign `views` to them.

        A view with gaps that is within no such range remains unassigned, and `expand_node` writes it as a dense copy.
        """
        view_ranges = [_get_byte_range(node, view) for node, view in views]
        used_ranges = [(0, storage.nbytes)] if storage in self._direct_storages else []
        for (node, view), byte_range in zip(views, view_ranges, strict=True):
            if _is_gapless(node.data.shape, view.strides):
                used_ranges.append(byte_range)
        ranges = _merge_ranges(used_ranges)
        new_storages = [self._direct_storages.get(storage) or _slice_storage(storage, *bounds) for bounds in ranges]
        starts = [start for start, _ in ranges]
        for (node, _), (start, stop) in zip(views, view_ranges, strict=True):
            range_index = bisect_right(starts, start) - 1
            if range_index >= 0 and stop <= ranges[range_index][1]:
                offset, misalignment = divmod(start - starts[range_index], node.data.dtype.itemsize)
                if not misalignment:
                    self._view_locations[node] = new_storages[range_index], offset

    def expand_node(self, node: Any) -> Any:
        """Convert the tensor or storage `node` to the calls that rebuild it."""
        if isinstance(node, Storage):
            return self.build_storage_reference(self._direct_storages[node])
        if node.data.dtype.bits < 8:
            raise SurgeryError(
                f"torch has no dtype for the {node.data.dtype} tensors, such as one of shape {node.data.shape}.",
                "Save as .safetensors, or drop them.",
            )
        if node in self._view_locations:
            storage, offset = self._view_locations[node]
            call = self._build_rebuild_call(node, storage, offset, node.view.strides, node.view.flags)
        else:
            storage, strides = self._get_dense_storage(node)
            call = self._build_rebuild_call(node, storage, 0, strides, ())
        if node.subclass:
            function, subclass, attributes = node.subclass
            call = Instance("REDUCE", function, (call.constructor, subclass, call.args, attributes))
        if node.parameter:
            function, *other_args = node.parameter
            call = Instance("REDUCE", function, (call, *other_args))
        return call

    def _get_dense_storage(self, node: TensorNode) -> tuple[NewStorage, Shape]:
        """Return a storage with exactly the elements of `node`, and their strides. Tied tensors share it."""
        data = node.data
        if node.channels_last:
            content = permute_lazy_tensor(data, (0, *range(2, len(data.shape)), 1))
            strides = compute_channels_last_strides(data.shape)
        else:
            content = data
            strides = compute_contiguous_strides(data.shape)
        identity = (node.view, data.shape, data.dtype) if node.view else node.identity or node
        storage = NewStorage(content, data.dtype if data.dtype.storage else None, node.location)
        return self._dense_storages.setdefault((identity, node.channels_last), storage), strides

    def _build_rebuild_call(
        self, node: TensorNode, storage: NewStorage, offset: int, strides: Shape, flags: tuple[str, ...]
    ) -> Instance:
        data = node.data
        backward_hooks = Instance("REDUCE", ORDERED_DICT, ())
        args: tuple[Any, ...]
        args = (self.build_storage_reference(storage), offset, data.shape, strides, node.requires_grad, backward_hooks)
        function = _REBUILD_TENSOR_V2
        if storage.dtype is not data.dtype:
            function = _REBUILD_TENSOR_V3
            args += (Global("torch", data.dtype.name),)
        if flags:
            args += (dict.fromkeys(flags, True),)
        return Instance("REDUCE", function, args)

    def build_storage_reference(self, storage: NewStorage) -> Any:
        """Return the node that refers to `storage` in the pickle."""
        key = self.keys.setdefault(storage, str(len(self.keys)))
        class_name = storage.dtype.storage if storage.dtype else None
        storage_class = Global("torch", class_name) if class_name else self.untyped_class
        element_count = storage.content.nbytes // (storage.dtype or UINT8).itemsize
        return PersistentId(("storage", storage_class, key, storage.location, element_count))


def _merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the union of `ranges` as sorted ranges that neither overlap nor touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            previous_start, previous_stop = merged[-1]
            merged[-1] = previous_start, max(previous_stop, stop)
        else:
            merged.append((start, stop))
    return merged


def _slice_storage(storage: Storage, start: int, stop: int) -> NewStorage:
    nbytes = stop - start
    crc = storage.crc if nbytes == storage.nbytes else 0
    return NewStorage(storage.content.slice_flat(start, (nbytes,)), storage.dtype, storage.location, crc)


def _get_byte_range(node: TensorNode, view: StorageView) -> tuple[int, int]:
    itemsize = node.data.dtype.itemsize
    return view.offset * itemsize, (view.offset + compute_extent(node.data.shape, view.strides)) * itemsize


def _is_gapless(shape: Shape, strides: Shape) -> bool:
    """Whether a view with `shape` and `strides` uses every element between its first and its last."""
    covered_count = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride > covered_count:
            return False
        covered_count += (size - 1) * stride
    return True
