"""Weights that a module computes from other tensors: pruned, weight-normed, spectral-normed or parametrized."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ckptsurgeon.devices.device_transfer import copy_tensor_blocking, to_host_with_strides
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.libraries.class_names import isinstance_by_name
from ckptsurgeon.model.structure.view import ModelView

_POWER_ITERATIONS = 15  # torch's count when it applies spectral norm


class ComputedWeight(ABC):
    """A computed weight, with conversions between its value and the tensors that the module stores for it."""

    stored_names: list[str]  # the names of the tensors that it is computed from
    main_name: str  # the stored tensor that contains the values, such as `weight_orig`
    estimated_names: Sequence[str] = ()  # the stored tensors that are estimates: spectral norm's vectors

    def __init__(self, module: nn.Module, prefix: str, attribute: str) -> None:
        self.module = module
        self.attribute = attribute
        self.name = prefix + attribute

    @abstractmethod
    def get_plain_weight(self) -> torch.Tensor:
        """Return the weight before pruning or spectral norm, on which an initialiser operates."""

    @abstractmethod
    def compute_stored_tensors(self, weight: torch.Tensor) -> Mapping[str, torch.Tensor]:
        """Return the stored tensors, by name, of a layer built with `weight` and then pruned or reparametrized."""


class _PrunedWeight(ComputedWeight):
    def __init__(self, module: nn.Module, prefix: str, attribute: str) -> None:
        super().__init__(module, prefix, attribute)
        self.stored_names = [f"{self.name}_orig", f"{self.name}_mask"]
        self.main_name = self.stored_names[0]

    def get_plain_weight(self) -> torch.Tensor:
        return self.module.get_parameter(f"{self.attribute}_orig")

    def compute_stored_tensors(self, weight: torch.Tensor) -> Mapping[str, torch.Tensor]:
        return {self.main_name: weight}


class _SpectralNormWeight(_PrunedWeight):
    def __init__(self, module: nn.Module, prefix: str, hook: SpectralNorm) -> None:
        super().__init__(module, prefix, hook.name)
        self.stored_names = [f"{self.name}_{suffix}" for suffix in ("orig", "u", "v")]
        self.estimated_names = self.stored_names[1:]
        self._hook = hook

    def compute_stored_tensors(self, weight: torch.Tensor) -> Mapping[str, torch.Tensor]:
        vectors = _estimate_singular_vectors(self._hook.reshape_weight_to_matrix(weight))
        return dict(zip(self.stored_names, (weight, *vectors), strict=True))


class _WeightNormWeight(ComputedWeight):
    def __init__(self, module: nn.Module, prefix: str, hook: WeightNorm) -> None:
        super().__init__(module, prefix, hook.name)
        self.stored_names = [f"{self.name}_g", f"{self.name}_v"]
        self.main_name = self.stored_names[1]
        self._hook = hook

    def get_plain_weight(self) -> torch.Tensor:
        weight: torch.Tensor = self._hook.compute_weight(self.module)
        return weight

    def compute_stored_tensors(self, weight: torch.Tensor) -> Mapping[str, torch.Tensor]:
        return dict(zip(self.stored_names, _split_magnitude_and_direction(weight, self._hook.dim), strict=True))


class _ParametrizedWeight(ComputedWeight):
    def __init__(self, module: nn.Module, prefix: str, attribute: str, parametrizations: Any) -> None:
        super().__init__(module, prefix, attribute)
        self._parametrizations = parametrizations
        self._prefix = f"{prefix}parametrizations.{attribute}."
        if parametrizations.is_tensor:
            self._original_keys = ["original"]
        else:
            self._original_keys = [f"original{index}" for index in range(parametrizations.ntensors)]
        named_tensors = (*parametrizations.named_parameters(), *parametrizations.named_buffers())
        self.stored_names = [self._prefix + key for key, _ in named_tensors]
        self.main_name = self._prefix + self._original_keys[-1]
        vector_names: set[str] = set()
        for index, parametrization in enumerate(parametrizations):
            if torch_private.is_spectral_norm(parametrization):
                vector_names.update(f"{self._prefix}{index}.{key}" for key in torch_private.SPECTRAL_VECTORS)
        self.estimated_names = [name for name in self.stored_names if name in vector_names]

    def get_plain_weight(self) -> torch.Tensor:
        # Without a right inverse, and under spectral norm, `original` is the layer's weight unchanged.
        is_inverted = any(
            hasattr(parametrization, "right_inverse") and not torch_private.is_spectral_norm(parametrization)
            for parametrization in self._parametrizations
        )
        weight: torch.Tensor = (
            copy.deepcopy(self._parametrizations).eval()() if is_inverted else self._parametrizations.original
        )
        return weight

    def compute_stored_tensors(self, weight: torch.Tensor) -> Mapping[str, torch.Tensor]:
        stored: dict[str, torch.Tensor] = {}
        value: Any = weight
        for index, parametrization in reversed(list(enumerate(self._parametrizations))):
            value, buffers = self._invert_parametrization(parametrization, value)
            stored.update((f"{index}.{key}", buffer) for key, buffer in buffers.items())
        originals = [value] if self._parametrizations.is_tensor else value
        stored.update(zip(self._original_keys, originals, strict=True))
        return {self._prefix + key: tensor for key, tensor in stored.items()}

    def _invert_parametrization(self, parametrization: Any, value: Any) -> tuple[Any, dict[str, torch.Tensor]]:
        """Return the input of `parametrization` for the output `value`, and the buffers that must change with it."""
        if torch_private.is_weight_norm(parametrization):
            return _split_magnitude_and_direction(value, parametrization.dim), {}
        if torch_private.is_spectral_norm(parametrization) and value.ndim > 1:
            vectors = _estimate_singular_vectors(torch_private.reshape_for_spectral_norm(parametrization, value))
            return value, dict(zip(torch_private.SPECTRAL_VECTORS, vectors, strict=True))
        if not hasattr(parametrization, "right_inverse"):
            return value, {}
        # A copy is inverted, because the `right_inverse` of `orthogonal` also sets a buffer.
        scratch = torch_private.transfer_module(copy.deepcopy(parametrization), to_host_with_strides)
        old_buffers = dict(scratch.named_buffers())
        try:
            inverse = scratch.right_inverse(value)
        except NotImplementedError:
            return value, {}
        except (ValueError, RuntimeError, AssertionError) as error:
            raise SurgeryError(
                f"The parametrization of {escape_control_characters(self.name)} rejects the new values: {error}",
                f"Specify a separate init rule for {escape_control_characters(self.main_name)}.",
            ) from error
        return inverse, {key: buffer for key, buffer in scratch.named_buffers() if buffer is not old_buffers.get(key)}


def _split_magnitude_and_direction(weight: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    magnitude = torch.norm_except_dim(weight, 2, dim)
    return magnitude, torch.where(magnitude == 0, 1, weight)  # a direction of zeros would result in 0 / 0


def _estimate_singular_vectors(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Estimate the leading singular vectors of `matrix`, which spectral norm stores as `u` and `v`.

    With the vectors of the old weight, a layer in eval mode would divide by a number close to zero.
    """
    float_matrix = matrix.float()
    left = torch.randn(
        len(float_matrix), generator=torch.Generator().manual_seed(0), device="cpu", dtype=float_matrix.dtype
    )
    for _ in range(_POWER_ITERATIONS):
        right = normalize(float_matrix.T @ left, dim=0)
        left = normalize(float_matrix @ right, dim=0)
    return left.to(matrix.dtype), right.to(matrix.dtype)


def iter_computed_weights(view: ModelView) -> Iterator[ComputedWeight]:
    for prefix in dict.fromkeys((*view.modules_with_pre_hooks, *view.parametrized)):
        module = view.modules[prefix]
        for hook in torch_private.get_forward_pre_hooks(module):
            if isinstance(hook, BasePruningMethod):
                yield _PrunedWeight(module, prefix, torch_private.get_pruned_attribute(hook))
            elif isinstance(hook, WeightNorm):
                yield _WeightNormWeight(module, prefix, hook)
            elif isinstance(hook, SpectralNorm):
                yield _SpectralNormWeight(module, prefix, hook)
        container = torch_private.get_children(module).get("parametrizations")
        if isinstance(container, nn.ModuleDict):
            for attribute, parametrizations in container.items():
                if isinstance_by_name(parametrizations, "ParametrizationList"):
                    yield _ParametrizedWeight(module, prefix, attribute, parametrizations)


def reestimate_spectral_vectors(weight: ComputedWeight, view: ModelView) -> None:
    """Re-estimate the spectral-norm vectors of `weight` after a partial update. Blending them would be wrong."""
    with torch.no_grad():
        stored = weight.compute_stored_tensors(to_host_with_strides(weight.get_plain_weight()))
        for name in weight.estimated_names:
            copy_tensor_blocking(view.tensors[name], stored[name])
    recompute_weight_attributes(weight.module)


def recompute_weight_attributes(module: nn.Module) -> None:
    """Recompute the attributes of `module` that the hooks of pruning, weight norm and spectral norm set.

    They would otherwise be stale until the next forward pass.
    """
    for hook in torch_private.get_forward_pre_hooks(module):
        if isinstance(hook, (BasePruningMethod, WeightNorm)):
            hook(module, ())
        elif isinstance(hook, SpectralNorm):
            setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
