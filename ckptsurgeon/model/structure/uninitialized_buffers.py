"""Finding the non-persistent buffers that are uninitialised, in a model that was built on the meta device.

`to_empty` is not recorded. It has two signs: torch's layers initialise their weights in place, so a weight whose
version counter is 0 is not the constructor's; and uninitialised memory rarely resembles weights. Both are needed,
since the version counter is also 0 after `deepcopy` or `load_state_dict(assign=True)`.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.devices.torch_bridge import is_distributed_tensor
from ckptsurgeon.libraries import torch_private, transformers_api
from ckptsurgeon.model.structure.view import ModelView, get_tensor_owner
from ckptsurgeon.names.segments import iter_prefixes

_LAYERS_INITIALIZED_IN_PLACE = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SAMPLE_SIZE = 256  # leading elements of each parameter
_MAX_WEIGHT_MAGNITUDE = 1e4
_MIN_NORMAL_MAGNITUDE = torch.finfo(torch.float32).tiny


class UninitializedBuffers(NamedTuple):
    """Names of non-persistent buffers."""

    certain: set[str]  # an error unless they can be computed
    suspected: set[str]  # computed if their library declares how, and otherwise unchanged

    @property
    def names(self) -> set[str]:
        return self.certain | self.suspected


def find_uninitialized_buffers(view: ModelView) -> UninitializedBuffers:
    buffers = {name: buffer for name, buffer in view.non_persistent.items() if buffer.numel()}
    if not buffers:
        return UninitializedBuffers(set(), set())
    certain = {name for name, buffer in buffers.items() if buffer.is_meta}
    suspected = _find_unmarked_buffers(view)
    weights = _WeightEvidence(view)
    for name, buffer in buffers.items():
        if buffer.is_meta or not weights.is_scope_unwritten(name):
            continue
        was_written = torch_private.get_version_counter(buffer) != 0
        if weights.is_scope_uninitialized(name) and (not was_written or _is_zero_or_has_nan(buffer)):
            certain.add(name)
        elif not was_written:
            suspected.add(name)
    return UninitializedBuffers(certain, suspected - certain)


class _WeightEvidence:
    """Signs of `to_empty` in a model's weights. For a buffer, its innermost ancestor module with weights is used."""

    def __init__(self, view: ModelView) -> None:
        self._view = view
        self._weights = _find_layer_weights(view)
        self._unwritten = [name for name in self._weights if self._is_unwritten_parameter(name)]
        self._total_sizes = self._count_elements_by_prefix(self._weights if self._unwritten else ())
        self._unwritten_sizes = self._count_elements_by_prefix(self._unwritten)
        self._zero_sizes: Counter[str] | None = None
        self._has_invalid_values = False

    def is_scope_unwritten(self, name: str) -> bool:
        """Whether most weight elements in the scope of the buffer `name` were never written in place."""
        return bool(self._unwritten) and self._is_majority_of_scope(self._unwritten_sizes, name)

    def is_scope_uninitialized(self, name: str) -> bool:
        """Whether any unwritten parameter has invalid values, or most weights in the scope of `name` are zero."""
        if self._zero_sizes is None:
            samples = self._sample_unwritten_parameters()
            self._has_invalid_values = any(map(_has_invalid_values, samples.values()))
            self._zero_sizes = self._count_elements_by_prefix(
                [weight for weight in self._unwritten if not samples[weight].any()]
            )
        return self._has_invalid_values or self._is_majority_of_scope(self._zero_sizes, name)

    def _is_majority_of_scope(self, sizes: Mapping[str, int], name: str) -> bool:
        scope = next((prefix for prefix in iter_prefixes(name) if self._total_sizes[prefix]), "")
        return 2 * sizes[scope] > self._total_sizes[scope]

    def _count_elements_by_prefix(self, names: Collection[str]) -> Counter[str]:
        """Return the element count of the weights `names`, within each prefix."""
        sizes = Counter[str]()
        for name in names:
            sizes.update(dict.fromkeys(iter_prefixes(name), self._weights[name].numel()))
        return sizes

    def _is_unwritten_parameter(self, name: str) -> bool:
        tensor = self._view.tensors[name]
        return (
            torch_private.get_version_counter(tensor) == 0
            and transformers_api.INITIALIZED_FLAG not in vars(tensor)
            and (type(tensor) is nn.Parameter or is_distributed_tensor(tensor))
            and tensor.dtype in _WEIGHT_DTYPES
            and not tensor.is_meta
            and name not in self._view.offloaded
        )

    def _sample_unwritten_parameters(self) -> dict[str, torch.Tensor]:
        samples = {}
        for name, tensor in self._view.tensors.items():
            if isinstance(tensor, nn.Parameter) and self._is_unwritten_parameter(name):
                local = torch_private.get_local_shard(tensor) if is_distributed_tensor(tensor) else tensor
                samples[name] = local.detach().reshape(-1)[:_SAMPLE_SIZE]
        return dict(zip(samples, device_transfer.fetch_tensors_to_host(samples.values()), strict=True))


def _find_layer_weights(view: ModelView) -> dict[str, torch.Tensor]:
    """Return the weights of torch's own layers in `view`, or all parameters if there is no such layer."""
    layers = (prefix for prefix, module in view.modules.items() if isinstance(module, _LAYERS_INITIALIZED_IN_PLACE))
    names = [f"{prefix}weight" for prefix in layers if f"{prefix}weight" in view.tensors]
    if not names:
        names = [name for name, tensor in view.tensors.items() if isinstance(tensor, nn.Parameter)]
    return {name: view.tensors[name] for name in names if not nn.parameter.is_lazy(view.tensors[name])}


def _has_invalid_values(sample: torch.Tensor) -> bool:
    """Whether `sample` has implausible values for a weight. Pointers and text decode as subnormal or huge numbers."""
    magnitudes = sample.double().abs()
    is_valid = (magnitudes == 0) | ((magnitudes >= _MIN_NORMAL_MAGNITUDE) & (magnitudes <= _MAX_WEIGHT_MAGNITUDE))
    return not is_valid.all()


def _is_zero_or_has_nan(buffer: torch.Tensor) -> bool:
    return bool(buffer.isnan().any() or not buffer.any())


def _find_unmarked_buffers(view: ModelView) -> set[str]:
    """Return the buffers in `view` whose transformers model is not marked as initialised, as on the meta device."""
    unmarked = tuple(
        prefix for prefix, model in _find_pretrained_models(view).items() if not _has_initialized_flag(model)
    )
    return {
        name
        for name in view.non_persistent
        if name.startswith(unmarked) and not _has_initialized_flag(get_tensor_owner(name, view.modules)[0])
    }


def mark_buffers_computed(view: ModelView, written: Collection[str]) -> None:
    """Mark the modules of the `written` buffers as initialised, as `from_pretrained` does, to avoid recomputation."""
    pending = _find_unmarked_buffers(view) if view.non_persistent else set()
    computed = pending.intersection(written)
    modules = [get_tensor_owner(name, view.modules)[0] for name in computed]
    if computed and computed == pending:
        modules += _find_pretrained_models(view).values()
    for module in modules:
        setattr(module, transformers_api.INITIALIZED_FLAG, True)


def _find_pretrained_models(view: ModelView) -> dict[str, Any]:
    return {prefix: module for prefix, module in view.modules.items() if transformers_api.is_pretrained_model(module)}


def _has_initialized_flag(module: object) -> bool:
    return bool(vars(module).get(transformers_api.INITIALIZED_FLAG))
