"""torchvision's classification builders. torchvision is imported only for one of its own models."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
lazy import torchvision

_RECORDED_ARGUMENTS = ("image_size", "representation_size")
"""The constructor arguments that change shapes, and that a model stores as attributes."""


_MAX_RESIDUAL_NORM_RATIO = 0.5  # a block's last norm is near zero if it is below this fraction of its first norm
_DEFAULT_LAYER_SCALE = 1e-6
_LAYER_SCALE_MAX_DEVIATIONS = 2  # standard deviations between the mean of trained scales and their initial value
_LAYER_SCALE_TOLERANCE = 1e-7
_MIN_DEFAULT_BOUND_RATIO = 0.9  # the range of a kernel's largest magnitude, relative to torch's default bound
_MAX_DEFAULT_BOUND_RATIO = 1.5


class Builder(NamedTuple):
    name: str
    function: Callable[..., Any]
    parameter_count: int


class UnrecordedArgument(NamedTuple):
    """A constructor argument that changes initial values, but affects neither shapes nor attributes."""

    default: str  # as it is written in a call
    names: list[str]  # the parameters whose initial values depend on it
    is_contradicted: bool  # the current parameter values indicate a non-default argument


def find_builders(model_class: type) -> list[Builder]:
    """Return the classification builders whose return type is exactly `model_class`."""
    if not model_class.__module__.startswith("torchvision.models."):
        return []
    return _group_builders_by_model_class().get(model_class, [])


@cache
def _group_builders_by_model_class() -> dict[type, list[Builder]]:
    builders: dict[type, list[Builder]] = {}
    for name in torchvision.models.list_models(torchvision.models):  # a detection builder would download its backbone
        function = torchvision.models.get_model_builder(name)
        parameter_count = torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]
        model_class = inspect.signature(function).return_annotation
        builders.setdefault(model_class, []).append(Builder(name, function, parameter_count))
    return builders


def get_builder_arguments(model: Any, model_class: type) -> dict[str, Any]:
    """Return the keyword arguments for a builder of `model`, except for `num_classes`."""
    arguments = {name: vars(model)[name] for name in _RECORDED_ARGUMENTS if name in vars(model)}
    if "init_weights" in inspect.signature(model_class).parameters:
        arguments["init_weights"] = True  # the default, which GoogLeNet and Inception3 warn about
    return arguments


def find_unrecorded_argument(model_class: type, parameters: Mapping[str, torch.Tensor]) -> UnrecordedArgument | None:
    """Return the unrecorded argument of `model_class`, tested against `parameters`, or None if there is none."""
    if model_class is torchvision.models.ResNet:
        return _detect_zero_init_residual(parameters)
    if model_class is torchvision.models.ConvNeXt:
        return _detect_layer_scale(parameters)
    if "init_weights" in inspect.signature(model_class).parameters:
        return _detect_init_weights(parameters)
    return None


def _detect_zero_init_residual(parameters: Mapping[str, torch.Tensor]) -> UnrecordedArgument:
    """Test `parameters` for signs of `zero_init_residual=True`.

    With that argument, each block's last norm starts at 0, and remains far below its first norm for many steps.
    """
    last_norm = ".bn3.weight" if any(name.endswith(".bn3.weight") for name in parameters) else ".bn2.weight"
    names = [name for name in parameters if name.endswith(last_norm)]
    pairs = [(parameters[name], parameters.get(name.replace(last_norm, ".bn1.weight"))) for name in names]
    is_small = [
        _have_local_tensor_values(last, first)
        and _compute_mean_magnitude(last) < _MAX_RESIDUAL_NORM_RATIO * _compute_mean_magnitude(first)
        for last, first in pairs
    ]
    return UnrecordedArgument("zero_init_residual=False", names, bool(names) and all(is_small))


def _detect_layer_scale(parameters: Mapping[str, torch.Tensor]) -> UnrecordedArgument:
    """Test `parameters` for a non-default `layer_scale`, around which training distributes the scales."""
    names = [name for name in parameters if name.endswith(".layer_scale")]
    scales = [parameters[name].detach().float() for name in names]
    is_offset = [_have_local_tensor_values(scale) and _exceeds_default_scale_tolerance(scale) for scale in scales]
    return UnrecordedArgument("layer_scale=1e-6", names, bool(names) and all(is_offset))


def _detect_init_weights(parameters: Mapping[str, torch.Tensor]) -> UnrecordedArgument:
    """Test `parameters` for `init_weights=False`, with which kernels are uniform up to `1 / sqrt(fan_in)`."""
    kernels = [tensor for tensor in parameters.values() if tensor.ndim == 4]
    is_default = all(_have_local_tensor_values(kernel) and _is_near_default_bound(kernel) for kernel in kernels)
    return UnrecordedArgument("init_weights=True", list(parameters), bool(kernels) and is_default)


def _exceeds_default_scale_tolerance(scale: torch.Tensor) -> bool:
    max_distance = _LAYER_SCALE_MAX_DEVIATIONS * scale.std() + _LAYER_SCALE_TOLERANCE
    return bool(abs(scale.mean() - _DEFAULT_LAYER_SCALE) > max_distance)


def _is_near_default_bound(kernel: torch.Tensor) -> bool:
    fan_in = kernel[0].numel()
    return bool(_MIN_DEFAULT_BOUND_RATIO < kernel.detach().abs().max() * fan_in**0.5 < _MAX_DEFAULT_BOUND_RATIO)


def _compute_mean_magnitude(tensor: Any) -> float:
    return float(tensor.detach().abs().mean())


def _have_local_tensor_values(*tensors: torch.Tensor | None) -> bool:
    """Whether all `tensors` have local values. The statistics of a DTensor would need a collective."""
    return all(tensor is not None and type(tensor.data) is torch.Tensor and not tensor.is_meta for tensor in tensors)
