"""Runs init code on proxies, so that the model's own tensors are unchanged whatever the code does.

The code receives copies of the modules, in which every tensor is a proxy on the CPU. A proxy's memory is untouched
until the code uses it, and is replaced after each call. So memory use grows with the selection, not with the model.
Simple fills are only recorded, and need no memory, until the code does something else.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.devices.torch_bridge import OwnedTensor, TorchTensor, allocate_scratch_tensor
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.init.sandbox.deferred_fills import DeferredFills, FillRecorder, is_metadata_call
from ckptsurgeon.init.sandbox.module_copies import ModuleCopies
from ckptsurgeon.init.sandbox.proxies import TensorProxy
from ckptsurgeon.libraries import bitsandbytes_api, torch_private
from ckptsurgeon.model.random_generators import GeneratorGetter, add_device_generator
from ckptsurgeon.model.structure.computed_weights import ComputedWeight
from ckptsurgeon.model.structure.view import ModelView, get_tensor_owner
from ckptsurgeon.tensors.blocks import LocalShard

_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Sandbox(TorchFunctionMode):
    """Intercepts the torch calls of init code, to fill each proxy on first use and to record which are written."""

    def __init__(self, view: ModelView, proxies: Collection[TensorProxy], computed: Collection[ComputedWeight]) -> None:
        super().__init__()
        self._view = view
        self._proxies = proxies
        self._computed = computed
        proxies_by_name = {name: proxy for proxy in proxies for name in proxy.names}
        real_tensors = {**view.tensors, **view.non_persistent}
        self._proxies_by_real_id = {
            id(tensor): proxies_by_name[name] for name, tensor in real_tensors.items() if name in proxies_by_name
        }
        self._real_names_by_address = {_get_storage_address(tensor): name for name, tensor in real_tensors.items()}
        self._real_names_by_address.pop(0, None)
        self._real_ids = set(map(id, real_tensors.values()))
        self._proxies_by_address: dict[int, TensorProxy] = {}
        self._proxies_by_id: dict[int, TensorProxy] = {}
        self._used: dict[TensorProxy, bool] = {}  # the proxies that the current call has used; True if it wrote them
        self.discarded_proxies: list[TensorProxy] = []  # the unselected proxies that the last call wrote

    @pause_gc()
    def install_proxies(self, copies: ModuleCopies) -> nn.Module:
        """Register the proxies in `copies`, and return the copy of the root module."""
        self.copies = {prefix: copies[id(module)] for prefix, module in self._view.modules.items()}
        for weight in self._computed:  # init code expects a plain parameter here, as in the constructor
            module = copies[id(weight.module)]
            vars(module).pop(weight.attribute, None)
            if torch_private.get_children(module).pop("parametrizations", None) is not None:
                module.__class__ = type(module).__bases__[0]
        for proxy in self._proxies:
            self._register_proxy(proxy)
        return self.copies[""]

    def _register_proxy(self, proxy: TensorProxy, memory: torch.Tensor | None = None) -> None:
        """Register a new tensor for `proxy` under all its names. It reuses `memory`, which must be untouched."""
        if memory is None:
            memory = allocate_scratch_tensor(proxy.current.dtype, proxy.current.shape)
        proxy.memory = memory
        proxy.tensor = nn.Parameter(memory, proxy.requires_grad) if proxy.is_parameter else memory.detach()
        vars(proxy.tensor).update(proxy.attributes)
        self._proxies_by_address[_get_storage_address(memory)] = proxy
        self._proxies_by_id[id(proxy.tensor)] = proxy
        for name in proxy.names:
            module, attribute = get_tensor_owner(name, self.copies)
            registry = (
                torch_private.get_own_parameters(module)
                if proxy.is_parameter
                else torch_private.get_own_buffers(module)
            )
            registry[attribute] = proxy.tensor

    def run_call(
        self,
        call: Callable[[], object],
        get_generator: GeneratorGetter,
        candidates: Collection[TensorProxy],
        accepts_result: Callable[[TensorProxy], bool],
        *,
        record_fills: bool,
    ) -> list[TensorProxy] | None:
        """Run `call`, and set the `result` of each selected proxy that it writes.

        Args:
            call: The init code.
            get_generator: Returns the seeded generator that the code uses.
            candidates: The proxies that the code may replace by a new parameter without using them first.
            accepts_result: Whether this call's values apply to a proxy.
            record_fills: Whether to record simple fills instead of running them.

        Returns:
            The proxies that received a result. None if recording missed a write, in which case no result is stored.
        """
        fills = DeferredFills(get_generator().initial_seed(), self._find_base_proxy_and_memory)
        self._recorder = FillRecorder(fills, get_generator, is_recording=record_fills)
        with torch.no_grad(), self:
            call()
        self._recorder.detect_missed_writes()
        values = {proxy: self._get_assigned_value(proxy) for proxy in dict.fromkeys([*candidates, *self._used])}
        if any(value is not proxy.tensor for proxy, value in values.items()):
            self._recorder.flush()  # a new parameter may be a view of a proxy
        written = self._store_accepted_values(values, accepts_result)
        self._used.clear()
        return None if self._recorder.has_missed_write else written

    def _store_accepted_values(
        self, values: Mapping[TensorProxy, Any], accepts_result: Callable[[TensorProxy], bool]
    ) -> list[TensorProxy]:
        """Store the accepted `values` as results, and reset each proxy that the call used or replaced."""
        is_valid = not self._recorder.has_missed_write
        is_memory_untouched = is_valid and self._recorder.is_recording
        written = []
        self.discarded_proxies = []
        for proxy, value in values.items():
            is_replaced = value is not proxy.tensor
            if not is_replaced and proxy not in self._used:
                continue
            if not proxy.is_selected:
                if is_replaced or self._used[proxy]:
                    self.discarded_proxies.append(proxy)
            elif is_valid and accepts_result(proxy) and self._store_result(proxy, value):
                written.append(proxy)
            self._proxies_by_id.pop(id(proxy.tensor))
            self._proxies_by_address.pop(_get_storage_address(proxy.memory), None)
            self._register_proxy(proxy, proxy.memory if is_memory_untouched else None)
        return written

    def _get_assigned_value(self, proxy: TensorProxy) -> Any:
        """Return the value that the code assigned to a name of `proxy`, or else `proxy.tensor`."""
        for name in proxy.names:
            module, attribute = get_tensor_owner(name, self.copies)
            value = getattr(module, attribute, None)
            if id(value) not in self._proxies_by_id:
                return value
        return proxy.tensor

    def _store_result(self, proxy: TensorProxy, value: Any) -> bool:
        """Store this rank's shard of `value` as the result of `proxy`. Return False if the code only read it."""
        current = proxy.current
        if not isinstance(value, torch.Tensor) or value.shape != current.shape:
            actual = tuple(value.shape) if isinstance(value, torch.Tensor) else value
            raise SurgeryError(
                f"{escape_control_characters(proxy.names[0])} has the shape {current.shape}, "
                f"but the init code assigns {actual}.",
                "Only values can be reinitialised, not shapes.",
            )
        recorded = self._recorder.fills.values.get(proxy) if value is proxy.tensor else None
        if recorded:
            if isinstance(current, LocalShard):
                recorded = recorded.slice_block(current.offsets, current.local.shape)
            proxy.result = recorded
            return True
        shard = value.detach()[proxy.shard_slices]
        if value is proxy.tensor and not self._used[proxy]:  # no torch operation wrote it, but NumPy may have
            original = torch.empty_like(value, requires_grad=False)
            proxy.copy_values_to(original)
            if has_same_bytes(TorchTensor(shard), TorchTensor(original[proxy.shard_slices])):
                return False
        owns_memory = _get_storage_address(value) == _get_storage_address(proxy.memory) and not proxy.shard_slices
        proxy.result = OwnedTensor(shard if owns_memory else materialize_tensor(TorchTensor(shard)))
        return True

    def _find_base_proxy_and_memory(self, view: torch.Tensor) -> tuple[TensorProxy, torch.Tensor] | None:
        address = _get_storage_address(view)
        proxy = self._proxies_by_address.get(address) if address else None
        return (proxy, proxy.memory) if proxy else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__set__" and getattr(func.__self__, "__name__", "") != "data":
            name = "requires_grad_"  # setting any attribute except `.data` counts as a change of metadata
        uses_elements = not is_metadata_call(name, args)
        if uses_elements:
            result = self._recorder.record_call(func, args, kwargs)
            if result is not None:
                proxy = self._proxies_by_address[_get_storage_address(result)]
                self._used[proxy] = True
                self._recorder.track_view(proxy.tensor)
                return result
            self._recorder.flush()
        is_in_place = uses_elements and self._is_in_place_function(name, args)
        args = [
            self._prepare_argument(value, uses_elements, is_in_place and index == 0) for index, value in enumerate(args)
        ]
        kwargs = {
            key: self._prepare_argument(value, uses_elements, key == "out" or (is_in_place and key == "tensor"))
            for key, value in kwargs.items()
        }
        result = func(*args, **add_device_generator(name, args, kwargs, self._recorder.get_generator))
        self._recorder.track_view(result)
        return result

    def _is_in_place_function(self, name: str, args: Sequence[Any]) -> bool:
        """Whether the torch function `name` writes its first argument."""
        if name == "__set__":
            # Assigning `.data` of a view of a real tensor, as `deepcopy` does, only rebinds that view.
            return id(args[0]) in self._real_ids or _get_storage_address(args[0]) not in self._real_names_by_address
        return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))

    def _prepare_argument(self, value: Any, is_used: bool, is_written: bool) -> Any:
        """Replace a real tensor in `value` by its proxy, fill the proxy on first use, and record the use."""
        if type(value) in (list, tuple):
            return type(value)(self._prepare_argument(item, is_used, is_written) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._proxies_by_real_id:  # the code obtained the real tensor, as through a closure
            value = self._proxies_by_real_id[id(value)].tensor
        if not is_used:
            return value
        address = _get_storage_address(value)
        if address and address in self._proxies_by_address:
            proxy = self._proxies_by_address[address]
            if proxy not in self._used:
                proxy.copy_values_to(proxy.memory)
            self._used[proxy] = is_written or self._used.get(proxy, False)
        elif is_written and address in self._real_names_by_address:
            name = escape_control_characters(self._real_names_by_address[address])
            raise SurgeryError(
                f"The init code writes {name} through a view that it created earlier.",
                "Access tensors through the module that is passed to the function.",
            )
        return value


def _get_storage_address(tensor: torch.Tensor) -> int:
    """Return the address of the storage of `tensor`, or 0 if it has no ordinary storage."""
    is_ordinary = type(tensor) in (torch.Tensor, nn.Parameter) or bitsandbytes_api.is_quantized_parameter(tensor)
    if is_ordinary and tensor.layout is torch.strided:
        return tensor.untyped_storage().data_ptr()
    return 0
