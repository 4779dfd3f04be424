"""A fast path for a selection that only torch's own layers initialise, as in most small models.

Their `reset_parameters` makes the same simple fills for all layers of one class, shapes and settings. So it runs once
per such signature, and needs no sandbox. The values equal those that the sandbox would produce.
"""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsurgeon.devices.random_tensors import FillSequence, SeededRandomTensor, replace_random_tensor
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, allocate_scratch_tensor
from ckptsurgeon.init.init_methods import find_init_methods
from ckptsurgeon.init.sandbox.deferred_fills import DeferredFills, is_metadata_call
from ckptsurgeon.init.seeds import derive_seed
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.tensors.lazy import LazyTensor

_SCALAR_TYPES = frozenset((int, float, bool, str, type(None)))
_REGISTRY_TYPES = frozenset((dict, OrderedDict, set))  # containers of tensors, children and hooks


class LayerValues(NamedTuple):
    values: dict[str, LazyTensor]
    method_labels: Collection[str]


class _LayerRecording(NamedTuple):
    method_label: str
    fills: DeferredFills[str]  # keyed by attribute name


def compute_layer_values(destination: ModelDestination, names: Collection[str], seed: int) -> LayerValues | None:
    """Return the values that `reset_parameters` produces for `names`, or None if the sandbox is needed.

    Each tensor must belong to exactly one of torch's own layers, and no ancestor module may have an init method.
    """
    view = destination.view
    if not _supports_layer_fast_path(destination, names):
        return None
    names_by_prefix: dict[str, list[str]] = {}
    for name in names:
        names_by_prefix.setdefault(name[: name.rfind(".") + 1], []).append(name)
    if _has_ancestor_init_method(view, names_by_prefix):
        return None
    recordings: dict[object, _LayerRecording] = {}
    values: dict[str, LazyTensor] = {}
    for prefix, layer_names in names_by_prefix.items():
        module = view.modules[prefix]
        signature = _build_layer_reset_key(module)
        recording = recordings.get(signature)
        if recording is None:
            recording = _record_reset_fills(module)
            if recording is None:
                return None
            recordings[signature] = recording
        sequence = FillSequence(derive_seed(seed, prefix, recording.method_label), recording.fills.random_fills)
        for name in layer_names:
            data = recording.fills.values.get(name[len(prefix) :])
            if data is None:
                return None
            values[name] = _replace_random_sequence(data, sequence)
    return LayerValues(values, dict.fromkeys(recording.method_label for recording in recordings.values()))


def _supports_layer_fast_path(destination: ModelDestination, names: Collection[str]) -> bool:
    view = destination.view
    if view.adapter_layers or view.offloaded or not view.has_only_ordinary_tensors:
        return False
    return destination.get_ties().keys().isdisjoint(names) and not _is_torch_init_patched()


def _is_torch_init_patched() -> bool:
    """Whether a function of `torch.nn.init` was replaced. The replacement may produce different values per layer."""
    namespace = vars(nn.init)
    functions = [function for name, function in namespace.items() if name.endswith("_") and not name.startswith("_")]
    return any(getattr(function, "__globals__", None) is not namespace for function in functions)


def _has_ancestor_init_method(view: ModelView, layer_prefixes: Collection[str]) -> bool:
    parent_paths = (prefix[:-1].rpartition(".")[0] for prefix in layer_prefixes)
    ancestor_prefixes = [f"{path}." for path in with_ancestors(parent_paths)]
    if any(layer_prefixes):  # the root module is an ancestor, unless it is the only layer
        ancestor_prefixes.append("")
    return any(map(find_init_methods, {type(view.modules[prefix]) for prefix in ancestor_prefixes}))


def _replace_random_sequence(data: LazyTensor, sequence: FillSequence) -> LazyTensor:
    """Return `data` with its random values taken from `sequence`, which has the same fills and another seed."""
    if type(data) is SeededRandomTensor:  # the common case, without a traversal
        return SeededRandomTensor(sequence, data.fill_index)
    return replace_random_tensor(data, lambda random_tensor: SeededRandomTensor(sequence, random_tensor.fill_index))


def _build_layer_reset_key(module: nn.Module) -> object:
    """Return a key for everything that the `reset_parameters` of `module` can depend on."""
    attributes = vars(module)
    parameters, buffers, _, children, _ = torch_private.get_registries(attributes)
    signature = [
        value if type(value) in _SCALAR_TYPES else id(value)
        for value in attributes.values()
        if type(value) not in _REGISTRY_TYPES
    ]
    for key, tensor in (parameters | buffers).items():
        if tensor is not None:
            signature += (key, tensor.dtype, tensor.shape)
    return type(module), len(attributes), len(children), *signature


class _UnrecordableCallError(Exception):
    pass


class _RecordingMode(TorchFunctionMode):
    def __init__(self, fills: DeferredFills[str]) -> None:
        super().__init__()
        self._fills = fills

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_metadata_call(getattr(func, "__name__", ""), args):
            return func(*args, **kwargs or {})
        result = self._fills.record_call(func, args, kwargs or {})
        if result is None:
            raise _UnrecordableCallError
        return result


def _record_reset_fills(module: nn.Module) -> _LayerRecording | None:
    """Record the fills of `reset_parameters` on a copy of `module`. Return None unless it is a plain torch layer."""
    module_class: Any = type(module)
    methods = find_init_methods(module_class)
    if [method.name for method in methods] != ["reset_parameters"] or torch_private.get_children(module):
        return None
    if not torch_private.is_defined_in_torch_nn(module_class) or not torch_private.is_defined_in_torch_nn(
        module_class.reset_parameters
    ):
        return None
    if any(map(callable, vars(module).copy().values())):
        return None
    layer, tensors_by_address = _copy_with_scratch_tensors(module)
    fills = DeferredFills[str](0, lambda view: tensors_by_address.get(view.untyped_storage().data_ptr()))
    try:
        with _RecordingMode(fills):
            layer.reset_parameters()
    except Exception:  # the sandbox supports more calls, and reports a failure
        return None
    return _LayerRecording(methods[0].label, fills)


def _copy_with_scratch_tensors(module: nn.Module) -> tuple[Any, dict[int, tuple[str, torch.Tensor]]]:
    """Return a shallow copy of `module` with uninitialised tensors, and each (attribute, tensor) by its address."""
    attributes = dict(vars(module))
    tensors_by_address = {}
    for registry in torch_private.TENSOR_REGISTRIES:
        tensors = dict(attributes[registry])
        for key, tensor in tensors.items():
            if tensor is not None:
                tensors[key] = allocate_scratch_tensor(DTYPES_BY_TORCH_DTYPE[tensor.dtype], tuple(tensor.shape))
                tensors_by_address[tensors[key].data_ptr()] = (key, tensors[key])
        attributes[registry] = tensors
    layer = object.__new__(type(module))
    object.__setattr__(layer, "__dict__", attributes)
    return layer, tensors_by_address
