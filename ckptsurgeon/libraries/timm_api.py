"""Access to the build arguments that timm records. timm is imported only to build one of its models."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

lazy import timm

_ARGUMENTS = "_model_args"
"""The attribute in which `create_model` records its keyword arguments."""

_WEIGHT_SOURCES = re.compile(r"url|file|state_dict|source|hf_hub_\w+|pretrained\w*|checkpoint_path|cache_dir|device")


def is_built_by_create_model(module: object) -> bool:
    """Whether `module` was built by `create_model`. A direct call of an entry point records no arguments."""
    fields = vars(module)
    return _ARGUMENTS in fields and "architecture" in fields.get("pretrained_cfg", ())


def get_architecture(model: Any) -> str:
    return str(model.pretrained_cfg["architecture"])


def get_model_arguments(model: Any) -> dict[str, Any]:
    """Return the keyword arguments that rebuild `model`, with its current `num_classes`."""
    arguments = dict(getattr(model, _ARGUMENTS))
    if arguments.get("weight_init") == "skip":  # the weights would be uninitialised
        del arguments["weight_init"]
    if hasattr(model, "num_classes"):
        arguments["num_classes"] = model.num_classes
    return arguments


def get_layer_names(model: Any, role: str) -> tuple[str, ...]:
    """Return the names of the modules of `model` that have `role`: "classifier" or "first_conv"."""
    names = model.pretrained_cfg.get(role) or ()
    return (names,) if isinstance(names, str) else tuple(names)


def create_model_with_same_architecture(model: Any, arguments: Mapping[str, Any]) -> Any:
    """Build a new model with the architecture of `model`, without pretrained weights."""
    config = dict(model.pretrained_cfg)  # its tag sets defaults, such as `img_size`
    return timm.create_model(get_architecture(model), pretrained=False, pretrained_cfg=config, **arguments)


def find_model_class(config: Mapping[str, Any]) -> Any:
    """Return the function that builds the model of a hub config, or None if timm is not installed or lacks it."""
    name = config.get("architecture")
    if not isinstance(name, str) or not isinstance(config.get("pretrained_cfg"), dict):
        return None
    try:
        return timm.model_entrypoint(name) if timm.is_model(name) else None
    except ImportError:
        return None


def build_model(config: Mapping[str, Any]) -> Any:
    """Build the model of a hub config, without the settings that would read or download weights."""
    pretrained_config = _without_weight_sources(config["pretrained_cfg"])
    arguments = _without_weight_sources(config.get("model_args") or {})
    arguments.setdefault("num_classes", config.get("num_classes", pretrained_config.get("num_classes")))
    fields = timm.models.PretrainedCfg.__dataclass_fields__
    known_settings = {key: value for key, value in pretrained_config.items() if key in fields}
    return find_model_class(config)(pretrained=False, pretrained_cfg=known_settings, **arguments)


def _without_weight_sources(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _WEIGHT_SOURCES.fullmatch(key)}


def list_size_arguments(model: Any) -> list[str]:
    """Return the dotted keys with which a hub config may override the integer arguments of the class of `model`."""
    parameters = inspect.signature(type(model).__init__).parameters.values()
    names = [parameter.name for parameter in parameters if type(parameter.default) is int]
    return [f"model_args.{name}" for name in names if name != "num_classes"]
