"""Copies of a model's modules that init code may modify while other threads continue to use the model."""

import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.libraries import torch_private, transformers_api
from ckptsurgeon.libraries.torch_private import CHILD_REGISTRY, TENSOR_REGISTRIES
from ckptsurgeon.model.structure.view import ModelView

_REGISTRIES = (*TENSOR_REGISTRIES, CHILD_REGISTRY)
_LEAF_TYPES = (str, int, float, type, ModuleType, torch.Tensor, type(None))
_MAX_SEARCHED_OBJECTS = 100_000  # limits the search of attributes, which may contain a data set

ModuleCopies = Mapping[int, nn.Module]
"""Maps the `id` of each real module to the module that init code receives instead."""


def isolate_modules(view: ModelView, *, for_function: bool) -> AbstractContextManager[ModuleCopies]:
    """Return a context that yields the modules for init code: shallow copies if possible, or else the real modules.

    Copies are unsuitable if the code could distinguish them from the real modules. A user's function (`for_function`)
    can, as in `module is model.head`. So can a method of a module that refers to other modules in plain attributes.
    """
    modules = {id(module): module for module in (*view.modules.values(), *view.wrappers)}
    if for_function or _may_refer_to_modules(modules):
        return _swap_attributes(view)
    return _create_shallow_copies(modules)


def _may_refer_to_modules(modules: ModuleCopies) -> bool:
    """Whether a plain attribute references one of `modules` or its `id`, or the search exceeds its limit.

    Hooks are not searched, because they are not run.
    """
    pending: list[Any] = []
    for module in modules.values():
        pending += _get_plain_attributes(module)
    visited_ids = set()
    budget = len(pending) + _MAX_SEARCHED_OBJECTS
    for value in pending:  # This is a breadth-first search: the loop also visits the values that it appends.
        if id(value) in modules or (type(value) is int and value in modules) or len(pending) > budget:
            return True
        if id(value) not in visited_ids and not issubclass(type(value), _LEAF_TYPES):
            visited_ids.add(id(value))
            pending += _get_referents(value)
    return False


def _get_plain_attributes(module: nn.Module) -> list[Any]:
    return [
        value
        for key, value in vars(module).copy().items()
        if type(value) is not bool and key not in _REGISTRIES and not torch_private.is_hook_dict_attribute(key)
    ]


def _get_referents(value: Any) -> list[Any]:
    if type(value) is FunctionType:  # without its globals, from which almost every object is reachable
        return [value.__closure__, value.__defaults__]
    if type(value) is weakref.ref:
        return [value()]
    referents = gc.get_referents(value)
    if type(value) is dict:
        referents += value
    return referents


@contextmanager
def _create_shallow_copies(real: ModuleCopies) -> Iterator[ModuleCopies]:
    """Yield shallow copies of the `real` modules, linked into the same tree. Other threads cannot access them."""
    copies = {key: object.__new__(type(module)) for key, module in real.items()}
    with pause_gc():
        for key, module in real.items():
            attributes = _copy_attributes(module)
            attributes[CHILD_REGISTRY].update(
                (name, copies.get(id(child), child)) for name, child in list(torch_private.get_children(module).items())
            )
            object.__setattr__(copies[key], "__dict__", attributes)
    try:
        yield copies
    finally:
        for module_copy in copies.values():
            if hasattr(type(module_copy), "__del__"):  # it could close a resource shared with the real module
                with suppress(TypeError):
                    object.__setattr__(module_copy, "__class__", nn.Module)


@contextmanager
def _swap_attributes(view: ModelView) -> Iterator[ModuleCopies]:
    """Yield the real modules, with their attributes replaced by copies until the context ends.

    Other threads still see the real tensors and children.
    """
    real = {id(module): module for module in view.modules.values()}
    originals = [(module, vars(module), type(module)) for module in real.values()]
    try:
        with pause_gc():
            for module, attributes, _ in originals:
                copies = _copy_attributes(module)
                copies.update((key, _ThreadLocalMapping(copies[key], attributes[key])) for key in _REGISTRIES)
                object.__setattr__(module, "__dict__", copies)
        yield real
    finally:
        for module, attributes, module_class in originals:
            object.__setattr__(module, "__dict__", attributes)
            object.__setattr__(module, "__class__", module_class)


def _copy_attributes(module: nn.Module) -> dict[str, Any]:
    """Copy the `__dict__` of `module`, including its plain containers and its registries."""
    attributes = {
        key: value.copy() if type(value) in (dict, OrderedDict, list, set) else value
        for key, value in vars(module).copy().items()
    }
    attributes.pop(transformers_api.INITIALIZED_FLAG, None)  # transformers would skip the module
    attributes.update((key, dict(attributes[key].items())) for key in _REGISTRIES)  # they may be custom mappings
    return attributes


class _ThreadLocalMapping(MutableMapping[str, Any]):
    """A mapping that acts as `local` on the thread that created it, and as `shared` on all other threads."""

    def __init__(self, local: Any, shared: Any) -> None:
        self._thread_id = threading.get_ident()
        self._local = local
        self._shared = shared

    @property
    def _active(self) -> Any:
        return self._local if threading.get_ident() == self._thread_id else self._shared

    def __getitem__(self, key: str) -> Any:
        return self._active[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._active[key] = value

    def __delitem__(self, key: str) -> None:
        del self._active[key]

    def __contains__(self, key: object) -> bool:
        return key in self._active

    def __iter__(self) -> Iterator[str]:
        return iter([key for key, _ in self._active.items()])

    def __len__(self) -> int:
        return len(self._active)

    def copy(self) -> dict[str, Any]:
        return dict(self._active.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)
