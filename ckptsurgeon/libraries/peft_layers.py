"""How peft can adapt each weight of a model, judged by the classes and the code of its modules."""

import dis
import inspect
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any

lazy from torch import nn

from ckptsurgeon.libraries.class_names import inherits_from_package
from ckptsurgeon.libraries.peft_api import has_transposed_expert_weights

_WRAPPER_ATTRIBUTES = ("in_features", "out_features", "bias", "training")  # peft's layers expose these correctly
_TENSOR_METADATA = ("dtype", "device", "shape", "size", "requires_grad")


class LayerKind(Enum):
    """A kind of weight that can have a LoRA."""

    LINEAR = auto()  # a linear layer or a convolution: (outputs, inputs, *kernel)
    TRANSPOSED_LINEAR = auto()  # transformers' `Conv1D`: (inputs, outputs)
    EMBEDDING = auto()
    PARAMETER = auto()  # a matrix in a module of any class
    EXPERTS = auto()  # (experts, outputs, inputs)
    TRANSPOSED_EXPERTS = auto()  # (experts, inputs, outputs)

    @property
    def is_transposed(self) -> bool:
        return self in (LayerKind.TRANSPOSED_LINEAR, LayerKind.EMBEDDING, LayerKind.TRANSPOSED_EXPERTS)

    @property
    def is_stack(self) -> bool:
        return self in (LayerKind.EXPERTS, LayerKind.TRANSPOSED_EXPERTS)

    @property
    def is_target_parameter(self) -> bool:
        """Whether the config lists the weight in `target_parameters`, instead of its module in `target_modules`."""
        return self is LayerKind.PARAMETER or self.is_stack


def find_layer_kinds(model: Any) -> dict[str, LayerKind]:
    """Return the kind of each weight of `model` for which a LoRA takes effect, in the order of the parameters."""
    bypassed_modules = set(_iter_bypassed_modules(model))
    kinds = {}
    for path, module in model.named_modules():
        if not path or module in bypassed_modules:
            continue
        for name, parameter in module.named_parameters(recurse=False):
            kind = _get_layer_kind(module, name, parameter.shape)
            if kind is not None:
                kinds[f"{path}.{name}"] = kind
    return kinds


def is_copyable_module(module: Any) -> bool:
    """Whether `modules_to_save` accepts `module`, and its copy has no other module's tensors."""
    containers = (nn.ParameterList, nn.ParameterDict, nn.ModuleList, nn.ModuleDict)
    return not isinstance(module, containers) and _is_single_layer(module)


def _is_single_layer(module: Any) -> bool:
    return not any(child.state_dict() for child in module.children())


def _get_layer_kind(module: Any, name: str, shape: tuple[int, ...]) -> LayerKind | None:
    if len(shape) == 3 and 1 < shape[0] == getattr(module, "num_experts", None) and _is_single_layer(module):
        return LayerKind.TRANSPOSED_EXPERTS if has_transposed_expert_weights(module) else LayerKind.EXPERTS
    if name != "weight":
        return None
    if type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):  # peft would build its factors from a subclass too
        return LayerKind.LINEAR if module.groups == 1 else None
    forward = type(module).forward  # peft's layers assume the computation of the stock class
    if forward is nn.Linear.forward:
        return LayerKind.LINEAR
    if isinstance(module, nn.Embedding):
        is_stock = forward is nn.Embedding.forward or hasattr(module, "embed_scale")
        return LayerKind.EMBEDDING if is_stock and module.max_norm is None else None
    if inherits_from_package("transformers", type(module), "Conv1D"):
        return LayerKind.TRANSPOSED_LINEAR
    return LayerKind.PARAMETER if isinstance(module, nn.Linear) else None


def _iter_bypassed_modules(model: Any) -> Iterator[Any]:
    """Yield each module of which an ancestor reads the weight or a setting, as in `self.proj.weight`.

    peft's layer would return the weight without the LoRA, and it lacks settings such as `stride`.
    """
    for ancestor in model.modules():
        accesses = _find_attribute_accesses(ancestor.__class__)
        for path, module in ancestor.named_modules() if accesses else ():
            attributes = accesses.get(path.rpartition(".")[2], ())
            if any(attribute in vars(module) or attribute in module._parameters for attribute in attributes):
                yield module


@lru_cache(maxsize=1024)
def _find_attribute_accesses(cls: type) -> dict[str, set[str]]:
    """Map each `name` to its `attribute`s in the expressions `x.name.attribute` of the forward pass of `cls`."""
    accesses: dict[str, set[str]] = {}
    for function in _iter_forward_functions(cls):
        instructions = [item for item in dis.get_instructions(function) if item.opname != "EXTENDED_ARG"]
        for index in range(2, len(instructions) - 2):
            name, attribute, following = instructions[index : index + 3]
            if name.opname != "LOAD_ATTR" or attribute.opname != "LOAD_ATTR":
                continue
            is_type_check = instructions[index - 2].argval == "isinstance"
            if not (is_type_check or following.argval in _TENSOR_METADATA or attribute.argval in _WRAPPER_ATTRIBUTES):
                accesses.setdefault(name.argval, set()).add(attribute.argval)
    return accesses


def _iter_forward_functions(cls: type) -> Iterator[Any]:
    """Yield the `forward` methods of `cls` and of its bases, and the methods that they refer to, transitively."""
    names = ["forward"]
    for name in names:  # the loop also visits the names that it appends
        for base in cls.__mro__:
            function = vars(base).get(name)
            if inspect.isfunction(function) and base is not nn.Module:
                function = inspect.unwrap(function)
                names += [other for other in function.__code__.co_names if other not in names]
                yield function
