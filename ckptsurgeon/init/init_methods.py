"""Lists the calls that initialise a model, in the order in which its constructors make them."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from torch import nn

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import peft_api, torch_private, transformers_api
from ckptsurgeon.model.structure.module_classes import unwrap_module

_INIT_METHODS = ("_init_weights", "init_weights", "_initialize_weights")  # the usual names in models' own code
_MODULE_ARGUMENTS = ("m", "mod", "module", "layer", "submodule")
_PEFT_REBUILD_LABEL = "peft, from its {config_class}"  # hashed into seeds: changing it changes seeded values


@dataclass(frozen=True)
class InitCall:
    """One call of an init method, or of the user's function."""

    prefix: str  # the prefix of the module that the call initialises
    label: str  # for reports; also hashed into the call's seed, so changing it changes seeded values
    run: Callable[[], object] | None  # None for a method whose arguments only the constructor knows
    adapter: str | None = None  # the peft adapter that the call builds
    owner: str | None = None  # the prefix of the module that owns the method, if it differs from `prefix`

    @property
    def owner_prefix(self) -> str:
        return self.prefix if self.owner is None else self.owner

    @property
    def method_name(self) -> str:
        return self.label.rpartition(".")[2]

    @property
    def is_torch_method(self) -> bool:
        """Whether `run` is a method of a built-in torch module. Such methods use only torch's generators."""
        return torch_private.is_defined_in_torch_nn(self.run)


class InitMethod(NamedTuple):
    name: str
    label: str  # "Class.method", as in `InitCall.label`
    arguments: Literal["none", "module", "unknown"]  # "unknown" for arguments that only the constructor can supply


def find_init_methods(module_class: type) -> list[InitMethod]:
    """Return the methods that initialise a module of `module_class`, in the order in which they run."""

    def has_method(name: str) -> bool:
        return callable(getattr(module_class, name, None))

    reset_names = list(filter(has_method, torch_private.RESET_METHODS))[:1]
    init_names = [transformers_api.INIT_METHOD] if transformers_api.is_pretrained_class(module_class) else _INIT_METHODS
    return [_inspect_method(module_class, name) for name in (*reset_names, *filter(has_method, init_names))]


def iter_function_calls(model: nn.Module, function: Callable[..., object]) -> Iterator[InitCall]:
    """Yield one call of `function` per module, as in `Module.apply`, or one call of a method without arguments."""
    label = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    required = _filter_required_parameters(_get_function_parameters(function))
    if len(required) > 1:
        raise SurgeryError(
            f"The init function {label} needs {len(required)} arguments. Expected at most one.",
            "Pass a function of one module, or a method without arguments.",
        )
    if not required and inspect.ismethod(function):
        yield InitCall("", label, function)
        return
    for prefix, module in _iter_modules_post_order(model, ""):
        yield InitCall(prefix, label, partial(function, module))


def iter_method_calls(module: Any, prefix: str = "") -> Iterator[InitCall]:
    """Yield the calls of the reset and init methods of `module` and of its descendants, children first."""
    module = unwrap_module(module)
    for key, child in _iter_children(module):
        yield from iter_method_calls(child, f"{prefix}{key}.")
    for name, label, arguments in find_init_methods(type(module)):
        if arguments == "module":
            is_pretrained = transformers_api.is_pretrained_model(module)
            method = partial(transformers_api.initialize_module, module) if is_pretrained else getattr(module, name)
            for target_prefix, target in _iter_init_method_targets(module, prefix):
                yield InitCall(target_prefix, label, partial(method, target), owner=prefix)
        elif arguments == "none":
            yield InitCall(prefix, label, getattr(module, name))
        else:
            yield InitCall(prefix, label, None)


def iter_adapter_calls(layers: Mapping[str, Any], modules: Mapping[str, Any]) -> Iterator[InitCall]:
    """Yield the calls that initialise peft's adapters. They may read the base weights, so they must run last.

    Args:
        layers: The layers that have adapters, by prefix.
        modules: All modules, by prefix.
    """
    if not layers:
        return
    root_prefixes = [prefix for prefix, module in modules.items() if peft_api.get_adapter_configs(module)]
    # The adapters that peft must rebuild: (prefix, adapter) -> (config, layers by name)
    rebuilds: dict[tuple[str, str], tuple[Any, dict[str, Any]]] = {}
    for prefix, layer in layers.items():
        root_prefix = _find_nearest_ancestor(prefix, root_prefixes)
        configs = {} if root_prefix is None else peft_api.get_adapter_configs(modules[root_prefix])
        for adapter in peft_api.get_adapter_names(layer):
            lora_reset = peft_api.get_plain_lora_reset(layer, adapter, configs.get(adapter))
            if lora_reset:
                factor_keys, reset = lora_reset
                for key in factor_keys:
                    yield from iter_method_calls(
                        torch_private.get_children(layer)[key][adapter], f"{prefix}{key}.{adapter}."
                    )
                yield InitCall(prefix, peft_api.LORA_RESET, reset, adapter)
            elif root_prefix is not None and adapter in configs:
                group_prefix = root_prefix if peft_api.has_shared_state(configs[adapter], layer) else prefix
                _, group_layers = rebuilds.setdefault((group_prefix, adapter), (configs[adapter], {}))
                group_layers[prefix[len(root_prefix) : -1]] = layer
    for (prefix, adapter), (config, group_layers) in rebuilds.items():
        label = _PEFT_REBUILD_LABEL.format(config_class=type(config).__name__)
        yield InitCall(prefix, label, partial(peft_api.rebuild_adapter, group_layers, config, adapter), adapter)


def _find_nearest_ancestor(prefix: str, candidates: Iterable[str]) -> str | None:
    ancestors = [candidate for candidate in candidates if prefix.startswith(candidate) and candidate != prefix]
    return max(ancestors, key=len, default=None)


def _iter_children(module: Any) -> Iterator[tuple[str, nn.Module]]:
    """Yield the unwrapped children of `module`, without a peft layer's adapters.

    The adapters were added after the model's constructor ran, and peft has its own code to initialise them.
    """
    adapter_keys = peft_api.get_adapter_attributes(module)
    for key, child in torch_private.get_children(module).items():
        if child is not None and key not in adapter_keys:
            yield key, unwrap_module(child)


def _iter_init_method_targets(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that an init method of `module` is applied to. A nested transformers model is excluded."""
    for key, child in _iter_children(module):
        if not transformers_api.is_pretrained_model(child):
            yield from _iter_init_method_targets(child, f"{prefix}{key}.")
    yield prefix, module


def _iter_modules_post_order(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap_module(module)
    for key, child in module.named_children():
        yield from _iter_modules_post_order(child, f"{prefix}{key}.")
    yield prefix, module


def _get_function_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    # Annotations are not evaluated, since they may use names that are imported only for type checkers.
    return list(inspect.signature(function, annotation_format=Format.STRING).parameters.values())


def _filter_required_parameters(parameters: Iterable[inspect.Parameter]) -> list[inspect.Parameter]:
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind not in variadic_kinds
    ]


@lru_cache(maxsize=1024)
def _inspect_method(module_class: type, name: str) -> InitMethod:
    defining_class = next(base for base in module_class.__mro__ if name in vars(base))
    label = f"{defining_class.__name__}.{name}"
    parameters = _get_function_parameters(getattr(module_class, name))
    if not isinstance(vars(defining_class)[name], (staticmethod, classmethod)):
        parameters = parameters[1:]  # without `self`
    required = _filter_required_parameters(parameters)
    if parameters:
        first = parameters[0]
        is_module = first.name in _MODULE_ARGUMENTS or "Module" in str(first.annotation)
        if is_module and required in ([], [first]):
            return InitMethod(name, label, "module")
    return InitMethod(name, label, "unknown" if required else "none")
