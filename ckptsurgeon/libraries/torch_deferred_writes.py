"""Deferring the random fills of a constructor until their values are needed. It uses torch's private dispatch modes.

A model can then be built without sampling, or touching the memory of, the tensors that are never read.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_RANDOM_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


@dataclass(frozen=True)
class RecordedWrite:
    """An in-place operation whose other arguments are all numbers."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    view: tuple[int, tuple[int, ...], tuple[int, ...]]  # the offset, shape and strides of the elements that it writes
    index: int = field(compare=False)  # the index in the sequence of all recorded writes


type WriteHistory = tuple[RecordedWrite, ...]
"""A random fill of an entire tensor, and the writes after it. Tensors with equal histories have equal distributions."""


class DeferredWrites(TorchDispatchMode):
    """Records a `WriteHistory` for each tensor, and executes it when that tensor is read, or at `flush_pending_writes`.

    `get_seed(index)` returns the seed of one write, so values do not depend on which tensors are flushed. Writes to
    the `protected` tensors are never executed.
    """

    def __init__(self, get_seed: Callable[[int], int], protected: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._get_seed = get_seed
        self._protected = {tensor.untyped_storage() for tensor in protected}
        self._histories: WeakKeyDictionary[torch.UntypedStorage, WriteHistory] = WeakKeyDictionary()
        self._pending: WeakKeyDictionary[torch.UntypedStorage, WriteHistory] = WeakKeyDictionary()
        self._write_count = 0

    def get_write_history(self, tensor: torch.Tensor) -> WriteHistory | None:
        """Return the history of `tensor`, or None unless it is a random fill and then writes of numbers only."""
        return self._histories.get(tensor.untyped_storage())

    def flush_pending_writes(self, tensor: torch.Tensor) -> None:
        """Execute the pending writes of `tensor`."""
        storage = tensor.untyped_storage()
        for write in self._pending.pop(storage, ()):
            target = torch.empty(0, dtype=write.dtype, device=storage.device).set_(storage, *write.view)
            kwargs = dict(write.kwargs)
            if write.operation in _RANDOM_FILLS:
                kwargs["generator"] = torch.Generator(storage.device).manual_seed(self._get_seed(write.index))
            write.operation(target, *write.args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if _has_storage(leaf)]
        target = kwargs.get("out", args[0]) if func._schema.is_mutable else None
        if _has_storage(target) and len(tensors) == 1 and self._try_defer_write(func, target, args[1:], kwargs):
            return target
        for tensor in tensors:
            self.flush_pending_writes(tensor)
        if _has_storage(target):
            self._histories.pop(target.untyped_storage(), None)
            if target.untyped_storage() in self._protected:
                return target
        return func(*args, **kwargs)

    def _try_defer_write(self, operation: Any, target: torch.Tensor, args: Any, kwargs: Any) -> bool:
        """Record the in-place `operation` on `target`. Return False instead if it must be executed immediately."""
        storage = target.untyped_storage()
        covers_storage = target.is_contiguous() and target.nbytes == storage.nbytes()
        if operation in _RANDOM_FILLS and covers_storage:
            self._histories[storage] = ()
            self._pending[storage] = ()
        elif operation in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default) and covers_storage:
            self._pending.pop(storage, None)
            return False
        elif storage not in self._histories or not _is_deferrable_operation(operation):
            return False
        keywords = {name: value for name, value in kwargs.items() if name != "generator"}
        view = (int(target.storage_offset()), tuple(target.shape), target.stride())
        write = RecordedWrite(operation, tuple(args), keywords, target.dtype, view, self._write_count)
        self._write_count += 1
        self._histories[storage] += (write,)
        if storage not in self._protected:
            self._pending[storage] = (*self._pending.get(storage, ()), write)
        return True


def _has_storage(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _is_deferrable_operation(operation: Any) -> bool:
    """Whether `operation` can be deferred: it changes no shape, and `flush_pending_writes` seeds it if it is random."""
    is_other_random = torch.Tag.nondeterministic_seeded in operation.tags and operation not in _RANDOM_FILLS
    return not is_other_random and torch.Tag.inplace_view not in operation.tags
