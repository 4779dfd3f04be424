"""Access to diffusers' model classes, hooks and LoRA metadata."""

from collections.abc import Mapping
from typing import Any

LORA_METADATA = "lora_adapter_metadata"
"""The key of a LoRA file's metadata that stores its peft configs."""


HOOKS = "_diffusers_hook"
"""The attribute of a module that stores its hooks."""


def is_offloaded_to_disk(module: Any) -> bool:
    """Whether group offloading reads the weights of `module` from a file for each forward pass."""
    hooks = getattr(vars(module).get(HOOKS), "hooks", {}).values()
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks)


def find_model_class(config: Mapping[str, Any]) -> Any:
    """Return the model class that `config` names, or None if diffusers is not installed or lacks that class."""
    if not isinstance(config.get("_class_name"), str):
        return None
    try:
        import diffusers

        cls = getattr(diffusers, config["_class_name"])
        return cls if issubclass(cls, diffusers.ModelMixin) else None
    except ImportError, AttributeError, TypeError, RuntimeError:
        return None


def build_model(config: Mapping[str, Any]) -> Any:
    return find_model_class(config).from_config(
        {key: value for key, value in config.items() if key != "quantization_config"}
    )
