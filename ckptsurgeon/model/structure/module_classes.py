"""Classification of modules: wrappers such as DDP, sharded modules, and modules with custom state-dict code."""

from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import peft_api, torch_private
from ckptsurgeon.libraries.class_names import get_mro_class_names


class ModuleTraits(NamedTuple):
    """The properties of a module class that determine how its tensors are accessed."""

    is_sharded: bool  # whether `fully_shard` was applied
    wrapped_attribute: str | None  # for a wrapper, the attribute that stores the wrapped module
    overrides_state: bool  # whether it has custom code for saving or loading state
    is_adapter_layer: bool  # whether it is a peft adapter layer


@lru_cache(maxsize=1024)
def get_module_traits(cls: type) -> ModuleTraits:
    torch_bases = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch."))
    wrapped_attribute = next(
        (torch_private.WRAPPERS[name] for name in torch_bases if name in torch_private.WRAPPERS), None
    )
    methods = (getattr(cls, name, None) for name in torch_private.STATE_METHODS)
    return ModuleTraits(
        "FSDPModule" in get_mro_class_names(cls),
        wrapped_attribute,
        not all(method is None or torch_private.is_emulated_state_dict_function(method) for method in methods),
        peft_api.is_adapter_layer_class(cls),
    )


def has_custom_hooks(module: nn.Module) -> bool:
    """Whether `module` has a state-dict hook that `torch_private.is_emulated_state_dict_function` does not cover."""
    tables = torch_private.get_state_hook_tables(vars(module))
    return not all(torch_private.is_emulated_state_dict_function(hook) for table in tables for hook in table.values())


def unwrap_module(module: Any) -> Any:
    """Return `module` without any wrappers. Raise for a FullyShardedDataParallel with flattened parameters."""
    attribute = _get_wrapped_attribute(module)
    while attribute is not None:
        if torch_private.has_flattened_parameters(module):
            raise SurgeryError(
                f"{type(module).__name__} stores its parameters flattened, without their names and shapes.",
                "Call this inside FSDP.summon_full_params(model), or shard with fully_shard instead.",
            )
        module = getattr(module, attribute)
        attribute = _get_wrapped_attribute(module)
    return module


def strip_wrapper_segments(module: Any, key: str) -> str:
    """Remove the segments that wrappers add from a `key` of `module.state_dict()`.

    The segment of an ordinary child that is named "module" is not removed.
    """
    segments = []
    for segment in key.split("."):
        attribute = _get_wrapped_attribute(module)
        while attribute not in (None, segment):
            module = getattr(module, str(attribute))  # this wrapper omits its segment from the keys
            attribute = _get_wrapped_attribute(module)
        if attribute is None:
            segments.append(segment)
        module = getattr(module, torch_private.CHILD_REGISTRY, {}).get(segment)
    return ".".join(segments)


def _get_wrapped_attribute(module: Any) -> str | None:
    return get_module_traits(type(module)).wrapped_attribute  # type: ignore[arg-type]
