"""Infers the function that built a model, for the libraries whose models identify it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsurgeon.libraries import peft_api, timm_api, torchvision_api
from ckptsurgeon.libraries.torchvision_api import Builder, UnrecordedArgument
from ckptsurgeon.model import random_generators
from ckptsurgeon.model.structure.computed_weights import iter_computed_weights
from ckptsurgeon.model.structure.module_classes import get_module_traits, unwrap_module
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.tensors.lazy import Shape

type Factory = Callable[[], nn.Module]
"""A function without arguments that builds a model."""

_PEFT_SEGMENTS = re.compile(
    rf"(?<![^.])(?:{re.escape(peft_api.BASE_LAYER)}|{re.escape(peft_api.ORIGINAL_MODULE)}"
    rf"|{re.escape(peft_api.TRAINED_COPIES)}[^.]+\.)"
)


@dataclass(frozen=True)
class InferredFactory:
    """The call that built a model. Names and prefixes are relative to that model."""

    build: Factory
    description: str  # the call, for reports and errors
    replaceable_prefixes: tuple[str, ...]  # the stem and the head, which users replace with layers of other shapes
    unrecorded_argument: UnrecordedArgument | None = None


def infer_factory(model: nn.Module) -> InferredFactory | None:
    """Return the factory of a model from `timm.create_model` or from a torchvision classification builder, or None."""
    model = unwrap_module(model)
    if timm_api.is_built_by_create_model(model):
        return _infer_timm_factory(model)
    builders = torchvision_api.find_builders(get_constructed_class(model))
    if builders:
        return _infer_torchvision_factory(model, builders)
    return None


def get_constructed_class(module: nn.Module) -> type:
    """Return the class that `module` was built as. `fully_shard` and parametrizations swap in subclasses of it."""
    module_class: type = type(module)
    while get_module_traits(module_class).is_sharded or module_class.__module__ == "torch.nn.utils.parametrize":
        module_class = module_class.__bases__[-1]
    return module_class


def get_constructed_name(view: ModelView, name: str, prefix: str = "") -> str:
    """Return `name` as it was before peft wrapped its layer, relative to the module at `prefix`."""

    def remove_peft_segment(segment: re.Match[str]) -> str:
        parent = view.modules.get(prefix + segment.string[: segment.start()])
        return "" if peft_api.is_wrapper_class(type(parent)) else segment[0]  # timm's DLA has its own `base_layer`

    return _PEFT_SEGMENTS.sub(remove_peft_segment, name.removeprefix(prefix))


def get_adapter_prefixes(view: ModelView) -> tuple[str, ...]:
    """Return the prefixes of the containers that peft added, such as `q_proj.lora_A.`."""
    return tuple(
        f"{prefix}{attribute}."
        for prefix, layer in view.adapter_layers.items()
        for attribute in peft_api.get_adapter_attributes(layer)
    )


def _get_constructed_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters of `model` as they were named before pruning, reparametrization and peft's adapters."""
    view = ModelView(model)
    weights = list(iter_computed_weights(view))
    stored_names = {name for weight in weights for name in weight.stored_names}
    adapter_prefixes = get_adapter_prefixes(view)
    parameters: dict[str, torch.Tensor] = {
        name: tensor
        for name, tensor in view.tensors.items()
        if isinstance(tensor, nn.Parameter) and name not in stored_names and not name.startswith(adapter_prefixes)
    }
    with torch.no_grad():
        parameters.update((weight.name, weight.get_plain_weight()) for weight in weights)
    return {get_constructed_name(view, name): tensor for name, tensor in parameters.items()}


def _infer_timm_factory(model: nn.Module) -> InferredFactory:
    arguments = timm_api.get_model_arguments(model)
    classifiers = timm_api.get_layer_names(model, "classifier")
    if classifiers and "num_classes" in arguments:
        weight = _get_constructed_parameters(model).get(f"{classifiers[0]}.weight")
        if weight is not None:
            arguments["num_classes"] = weight.shape[0]  # assigning a new head does not update the attribute
    return InferredFactory(
        partial(timm_api.create_model_with_same_architecture, model, arguments),
        _format_call("timm.create_model", arguments, timm_api.get_architecture(model)),
        tuple(f"{name}." for name in (*timm_api.get_layer_names(model, "first_conv"), *classifiers)),
    )


def _infer_torchvision_factory(model: nn.Module, builders: list[Builder]) -> InferredFactory | None:
    model_class = get_constructed_class(model)
    parameters = _get_constructed_parameters(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in parameters.items()}
    parameter_count = sum(tensor.numel() for tensor in parameters.values())
    arguments = torchvision_api.get_builder_arguments(model, model_class)
    for builder in sorted(builders, key=lambda builder: abs(builder.parameter_count - parameter_count)):
        built_shapes = _compute_parameter_shapes(builder.function, **arguments)
        layer_names = [name for name, shape in built_shapes.items() if len(shape) > 1 and name.endswith(".weight")]
        stem_prefix = layer_names[0].removesuffix("weight")
        head_prefix = f"{_get_first_segment(layer_names[-1])}."
        if _has_same_backbone_shapes(shapes, built_shapes, (stem_prefix, head_prefix)):
            classifier_shape = shapes.get(layer_names[-1])
            if classifier_shape:
                arguments["num_classes"] = classifier_shape[0]
            return InferredFactory(
                partial(builder.function, **arguments),
                _format_call(f"torchvision.models.{builder.name}", arguments),
                (stem_prefix, head_prefix),
                torchvision_api.find_unrecorded_argument(model_class, parameters),
            )
    return None


def _has_same_backbone_shapes(
    shapes: Mapping[str, Shape], built_shapes: Mapping[str, Shape], replaceable_prefixes: tuple[str, ...]
) -> bool:
    """Whether `shapes` and `built_shapes` are equal for their common children, except stem and classifiers."""
    common_children = set(map(_get_first_segment, shapes)) & set(map(_get_first_segment, built_shapes))
    body_children = {child for child in common_children if not child.lower().startswith("aux")}
    body_names = [
        name
        for name in shapes.keys() | built_shapes.keys()
        if _get_first_segment(name) in body_children and not name.startswith(replaceable_prefixes)
    ]
    return bool(body_names) and all(shapes.get(name) == built_shapes.get(name) for name in body_names)


def _get_first_segment(name: str) -> str:
    return name.partition(".")[0]


class _EmptyOnMeta(TorchFunctionMode):
    """Allocates layers' weights on the meta device. Other tensors need values: RegNet computes its widths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **{**kwargs, "device": "meta"})
        return func(*args, **kwargs)


@lru_cache(maxsize=128)
def _compute_parameter_shapes(builder: Callable[..., nn.Module], **arguments: Any) -> dict[str, Shape]:
    """Return the shapes of the parameters that `builder` creates, without allocating or initialising them."""
    with (
        random_generators.fork_torch_rng(set()) as seeded,
        seeded(0),
        random_generators.use_cpu_as_default_device(),
        _EmptyOnMeta(),
    ):
        model = builder(**arguments)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _format_call(function: str, arguments: Mapping[str, Any], *positional: str) -> str:
    keywords = [f"{name}={value!r}" for name, value in arguments.items()]
    return f"{function}({', '.join([*map(repr, positional), *keywords])})"
