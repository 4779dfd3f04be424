"""A model's current modules and tensors, by name.

Each API call creates its own view, because parameters may be replaced or pruned between calls.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptsurgeon.contents.entries import TensorEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    DTYPES_BY_TORCH_DTYPE,
    as_lazy_tensor,
    get_tensor_identity,
    is_dense_tensor,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.python_bridge import encode_as_nodes
from ckptsurgeon.libraries import accelerate_api, diffusers_api, torch_private
from ckptsurgeon.libraries.class_names import isinstance_by_name
from ckptsurgeon.model.integrations.offloading import find_offloaded_tensors
from ckptsurgeon.model.structure.module_classes import (
    get_module_traits,
    has_custom_hooks,
    strip_wrapper_segments,
    unwrap_module,
)
from ckptsurgeon.model.structure.ties import TensorAddresses, find_ties, has_valid_data_pointer
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.quantization.weights import CODE_DTYPES

LABEL = "the model"
_PARAMETER = nn.Parameter  # module-level aliases save attribute lookups in the per-tensor loop
_STRIDED = torch.strided
_USUAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


class ModelView:
    """The modules and tensors of a model, named without the segments that wrappers such as DDP add.

    A prefix is a module's name followed by a dot, or empty for the model itself. A custom loader is a module that must
    load through its own `load_state_dict`: it has state-dict hooks or overrides, or tensors that are not plain.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise SurgeryError(
                f"model must be a torch.nn.Module, got {type(model).__name__}.",
                "Pass the model as the first argument of load and reinit.",
            )
        self.modules: dict[str, nn.Module] = {}  # parents before their children
        self.tensors: dict[str, torch.Tensor] = {}  # parameters and persistent buffers
        self.non_persistent: dict[str, torch.Tensor] = {}  # the buffers that a state_dict omits
        self.wrappers: list[nn.Module] = []
        self.modules_with_pre_hooks: dict[str, nn.Module] = {}  # by prefix; a forward pre-hook may compute a weight
        self.custom_loaders: dict[str, nn.Module] = {}  # by prefix; only the outermost ones
        self.adapter_layers: dict[str, Any] = {}  # peft's adapter layers, by prefix
        self.parametrized: list[str] = []  # the prefixes of the modules that may have parametrizations
        self.has_only_ordinary_tensors = True  # all are plain, and exactly of class Tensor or Parameter
        self.may_be_quantized = False
        self.dispatched: list[nn.Module] = []  # modules whose hooks may move their weights for a forward pass
        self._add_module(model, "", inside_custom_loader=False)
        self.offloaded = find_offloaded_tensors(self.modules, self.tensors) if self.dispatched else {}
        self.tensors.update((name, offloaded.proxy) for name, offloaded in self.offloaded.items())

    def _add_module(self, module: nn.Module, prefix: str, inside_custom_loader: bool) -> None:
        """Register `module` and its descendants. It runs for each module in each API call, so it avoids extra calls."""
        is_sharded, is_wrapper, overrides_state, is_adapter_layer = get_module_traits(type(module))  # type: ignore[arg-type]
        if is_wrapper:
            self.wrappers.append(module)
            self._add_module(unwrap_module(module), prefix, inside_custom_loader)
            return
        if is_sharded:
            module.reshard()  # type: ignore[operator]  # otherwise a write would be lost with the gathered copy
        self.modules[prefix] = module
        if is_adapter_layer:
            self.adapter_layers[prefix] = module
        fields = module.__dict__
        if accelerate_api.HOOK in fields or diffusers_api.HOOKS in fields:
            self._add_dispatched_module(module, prefix)
        parameters, buffers, non_persistent_keys, children, forward_pre_hooks = torch_private.get_registries(fields)
        if forward_pre_hooks:
            self.modules_with_pre_hooks[prefix] = module

        are_plain = self._add_parameters(parameters, prefix) if parameters else True
        if buffers:
            are_plain &= self._add_buffers(buffers, non_persistent_keys, prefix)
        has_hooks = any(torch_private.get_state_hook_tables(fields))
        is_custom_loader = overrides_state or not are_plain or (has_hooks and has_custom_hooks(module))
        if is_custom_loader and not inside_custom_loader:
            self.custom_loaders[prefix] = module
            inside_custom_loader = True
        if children:
            self._add_children(children, prefix, inside_custom_loader)

    def _add_children(self, children: Mapping[str, nn.Module | None], prefix: str, inside_custom_loader: bool) -> None:
        if "parametrizations" in children:
            self.parametrized.append(prefix)
        for key, child in children.items():
            if child is not None:
                self._add_module(child, f"{prefix}{key}.", inside_custom_loader)

    def _add_dispatched_module(self, module: nn.Module, prefix: str) -> None:
        self.dispatched.append(module)
        if diffusers_api.is_offloaded_to_disk(module):
            raise SurgeryError(
                f"{escape_control_characters(prefix[:-1]) or 'The model'} is offloaded to disk by diffusers, "
                "so its weights are not in memory.",
                "Run this call before enable_group_offload, or offload without offload_to_disk_path.",
            )

    def _add_parameters(self, parameters: Mapping[str, torch.Tensor | None], prefix: str) -> bool:
        """Register a module's own `parameters`. Return whether all are plain."""
        are_plain = True
        for key, tensor in parameters.items():
            if tensor is not None:
                self.tensors[prefix + key] = tensor
                # The usual case of `is_dense_tensor`, without a call.
                if (
                    type(tensor) is not _PARAMETER
                    or tensor.layout is not _STRIDED
                    or tensor.is_nested
                    or tensor.dtype not in _USUAL_DTYPES
                ):
                    are_plain &= self._classify_tensor(tensor)
        return are_plain

    def _add_buffers(
        self, buffers: Mapping[str, torch.Tensor | None], non_persistent_keys: Collection[str], prefix: str
    ) -> bool:
        """Register a module's own `buffers`. Return whether all the persistent ones are plain."""
        are_plain = True
        for key, tensor in buffers.items():
            if tensor is None:
                continue
            if key not in non_persistent_keys:
                self.tensors[prefix + key] = tensor
                are_plain &= self._classify_tensor(tensor)
            elif self._classify_tensor(tensor):
                self.non_persistent[prefix + key] = tensor
        return are_plain

    def _classify_tensor(self, tensor: torch.Tensor) -> bool:
        """Update the view's flags for `tensor`, and return whether it is plain."""
        plain = is_dense_tensor(tensor)
        self.has_only_ordinary_tensors &= plain and type(tensor) in BASE_TENSOR_TYPES
        self.may_be_quantized |= not plain or DTYPES_BY_TORCH_DTYPE[tensor.dtype] in CODE_DTYPES
        return plain

    def get_registered_tensors(self) -> dict[str, torch.Tensor]:
        """Return all parameters and buffers as registered: an offloaded one is its meta tensor, not a proxy."""
        tensors = {**self.tensors, **self.non_persistent}
        for name in self.offloaded:
            tensors[name] = getattr(*get_tensor_owner(name, self.modules))
        return tensors

    def find_custom_loader(self, name: str) -> str | None:
        """Return the prefix of the custom loader that contains `name`, or None."""
        prefix = ""
        for segment in name.split("."):
            if prefix in self.custom_loaders:
                return prefix
            prefix += segment + "."
        return None

    @cached_property
    def custom_loader_states(self) -> dict[str, Any]:
        """Each custom loader's own `state_dict`, by prefix."""
        return {prefix: module.state_dict(keep_vars=True) for prefix, module in self.custom_loaders.items()}

    @cached_property
    def state(self) -> Mapping[str, Any]:
        """The model's state_dict: its tensors, with each custom loader's part replaced by what that module saves."""
        if not self.custom_loaders:
            return self.tensors
        state = self._merge_custom_loader_states()
        state.update((name, offloaded.proxy) for name, offloaded in self.offloaded.items() if name in state)
        # An override may ignore `keep_vars` and return detached tensors. Replace those with the model's own.
        tensors_by_identity = {
            get_tensor_identity(tensor): tensor for tensor in self._get_addressable_tensors().values()
        }
        for name, value in state.items():
            if is_value_tensor(name, value) and has_valid_data_pointer(value):
                state[name] = tensors_by_identity.get(get_tensor_identity(value), value)
        return state

    def _merge_custom_loader_states(self) -> dict[str, Any]:
        """Insert each custom loader's state_dict at the position of its first tensor, or at the end if it has none."""
        pending = {
            prefix: {prefix + strip_wrapper_segments(self.modules[prefix], key): value for key, value in state.items()}
            for prefix, state in self.custom_loader_states.items()
        }
        merged: dict[str, Any] = {}
        for name, tensor in self.tensors.items():
            prefix = self.find_custom_loader(name)
            if prefix is None:
                merged[name] = tensor
            else:
                merged |= pending.pop(prefix, {})
        for state in pending.values():
            merged |= state
        return merged

    def _get_addressable_tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if is_dense_tensor(tensor) and has_valid_data_pointer(tensor)
        }

    @cached_property
    def unsaved(self) -> dict[str, torch.Tensor]:
        """The tensors that a hook or an override omits from the state_dict, or saves only as modified copies."""
        if not self.custom_loaders:
            return {}
        saved = {
            get_tensor_identity(value)
            for name, value in self.state.items()
            if is_value_tensor(name, value) and has_valid_data_pointer(value)
        }
        tensors = self._get_addressable_tensors()
        return {name: tensor for name, tensor in tensors.items() if get_tensor_identity(tensor) not in saved}

    def get_module_versions(self) -> dict[str, Any]:
        """Return the `_metadata` of the model's state_dict, by prefix."""
        versions = {prefix: torch_private.get_module_version(module) for prefix, module in self.modules.items()}
        for prefix, state in self.custom_loader_states.items():
            for key, metadata in torch_private.get_state_versions(state).items():
                name = strip_wrapper_segments(self.modules[prefix], key)
                versions[f"{prefix}{name}." if name else prefix] = metadata
        return versions

    def to_index(self, names: Iterable[str] | None = None) -> Index:
        """Return an index of the state_dict, or of `names` in it. It refers to live tensors, and copies extra state."""
        state = self.state if names is None else {name: self.state[name] for name in names}
        validate_tensors_materialized(state)
        if not self.custom_loaders or all(is_value_tensor(name, value) for name, value in state.items()):
            entries = {name: TensorEntry(as_lazy_tensor(tensor)) for name, tensor in state.items()}
            ties = find_ties(state)
            entries |= {
                name: TensorEntry(entries[ties.get_first_name(name)].data, tie)
                for name, tie in create_tie_markers(ties).items()
            }
            return Index(entries, LABEL, has_saved_order=True, module_versions=self.get_module_versions())
        content = OrderedDict(
            (name, value if is_value_tensor(name, value) else copy_state_value(value)) for name, value in state.items()
        )
        torch_private.set_state_versions(content, {"": {}})  # so that a save writes a `_metadata` attribute
        return replace(flatten_graph(encode_as_nodes(content), LABEL), module_versions=self.get_module_versions())

    @cached_property
    def device(self) -> torch.device:
        """The device on which to allocate tensors that are still on the meta device."""
        default = torch.get_default_device()
        devices = (tensor.device for tensor in self.tensors.values() if not tensor.is_meta)
        return next(devices, torch.device("cpu") if default.type == "meta" else default)

    @cached_property
    def _addresses(self) -> TensorAddresses | None:
        if self.custom_loaders or not self.has_only_ordinary_tensors or self.offloaded:
            return None
        return TensorAddresses([*self.tensors.values(), *self.non_persistent.values()])

    def are_tensors_disjoint(self, tensors: Collection[torch.Tensor]) -> bool:
        """Whether none of `tensors` shares memory with another tensor of the model. False may also mean unknown."""
        return self._addresses is not None and self._addresses.are_tensors_disjoint(tensors)

    def get_data_parallel_group(self) -> Any:
        """Return the process group of the outermost DDP wrapper, or None."""
        ddp_wrappers = (wrapper for wrapper in self.wrappers if isinstance_by_name(wrapper, "DistributedDataParallel"))
        return next((wrapper.process_group for wrapper in ddp_wrappers), None)


def combine_modules(model: nn.Module | Mapping[str, nn.Module]) -> nn.Module:
    """Combine a dict `model` into one module, with the keys as prefixes. Return any other `model` unchanged."""
    if not isinstance(model, Mapping):
        return model
    container = nn.ModuleDict()
    for key, module in model.items():
        if not isinstance(module, nn.Module):
            raise SurgeryError(
                f"The dict of modules contains a {type(module).__name__} under {key!r}, not a torch.nn.Module.",
                "Pass only modules in the dict. Pass other objects to a SnapshotManager in also=[...].",
            )
        if not isinstance(key, str) or not key or "." in key:
            raise SurgeryError(f"The key {key!r} cannot be a name prefix.", "Use a non-empty string without a dot.")
        torch_private.get_children(container)[key] = module  # `add_module` rejects keys such as "train" or "eval"
    return container


def get_tensor_owner(name: str, modules: Mapping[str, nn.Module]) -> tuple[nn.Module, str]:
    """Return the module in `modules` (by prefix) that owns the tensor `name`, and the tensor's attribute name."""
    module, dot, attribute = name.rpartition(".")
    return modules[module + dot], attribute


def is_value_tensor(name: str, value: Any) -> bool:
    """Whether the state_dict item `name`, `value` is a plain tensor, and not extra state (which may have any shape)."""
    return isinstance(value, torch.Tensor) and is_dense_tensor(value) and not name.endswith(torch_private.EXTRA_STATE)


def copy_state_value(value: Any) -> Any:
    """Return a detached copy of the state_dict `value`, or `value` itself if it is an uninitialised lazy tensor."""
    if isinstance(value, torch.Tensor):
        return value if is_lazy(value) else value.detach().clone()
    return copy.deepcopy(value)


def validate_tensors_materialized(tensors: Mapping[str, Any]) -> None:
    """Raise if any of `tensors` is an uninitialised tensor of a lazy module."""
    lazy_names = [name for name, tensor in tensors.items() if type(tensor) is not nn.Parameter and is_lazy(tensor)]
    if lazy_names:
        raise SurgeryError(
            f"{format_name_list(lazy_names)} is uninitialized: a lazy module has no shapes until it runs.",
            "Run a forward pass first.",
        )
