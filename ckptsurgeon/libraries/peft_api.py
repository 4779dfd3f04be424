"""Access to peft's layers and to its format for saved adapters. peft is imported only to rebuild an adapter."""

import copy
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

lazy from torch import nn

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.class_names import inherits_from_package, isinstance_by_name

# Live models

ORIGINAL_MODULE = "original_module."
"""The name segment of the frozen original of a module in `modules_to_save`."""

TRAINED_COPIES = "modules_to_save."
"""The name segment of the adapters' trained copies of such a module."""

BASE_LAYER = "base_layer."
"""The name segment of the original layer inside an adapted layer."""

LORA_RESET = "LoraLayer.reset_lora_parameters"

_OTHER_TARGET_SETTINGS = (
    "modules_to_save", "layers_to_transform", "layers_pattern", "exclude_modules", "trainable_token_indices",
    "layer_replication", "ensure_weight_tying", "task_type",
)  # fmt: skip
# Settings that do not affect what the adapter's tensors compute, or that the tensor names already reflect.
_IGNORED_SETTINGS = re.compile(
    r".*(dropout|target|exclude|layers_|modules|_init|revision|version|name_or_path|tokenizer|runtime).*|init(?!_lora).*"
    r"|inference_mode|task_type|auto_mapping|fan_in_fan_out|bias|save_projection|ensure_weight_tying|(eva|loftq)_config"
    r"|d_initial|tinit|tfinal|deltaT|beta[12]|total_step|orth_reg_weight"
)


def is_wrapper_class(cls: type) -> bool:
    """Whether `cls` is one of peft's model or layer wrappers, whose constructors build adapters."""
    names = ("BaseTunerLayer", "BaseTuner", "PeftModel", "AuxiliaryTrainingWrapper")
    return any(inherits_from_package("peft", cls, name) for name in names)


def is_adapter_layer_class(cls: type) -> bool:
    return inherits_from_package("peft", cls, "BaseTunerLayer")


def get_merge_state(layer: Any, to_host: Callable[[Any], Any]) -> dict[str, Any] | None:
    """Return a copy of the record of merged adapters in `layer`, or None if no adapter is merged.

    It includes the cache that DoRA needs to unmerge. `to_host(tensor)` transfers each cached tensor to the host.
    """
    if not getattr(layer, "merged_adapters", None):
        return None
    cache = {key: to_host(value.detach()) for key, value in getattr(layer, "_caches", {}).items()}
    return {"adapters": list(layer.merged_adapters), "cache": cache}


def get_merged_adapters(merge_state: Mapping[str, Any] | None) -> list[str]:
    return list(merge_state["adapters"]) if merge_state else []


def set_merge_state(layer: Any, merge_state: Mapping[str, Any] | None, to_device: Callable[[Any, Any], Any]) -> None:
    """Assign `merge_state` to `layer`. `to_device(tensor, device)` transfers the cache to the layer's device."""
    layer.merged_adapters = get_merged_adapters(merge_state)
    if hasattr(layer, "_caches"):
        device = next(layer.parameters()).device
        cache = merge_state["cache"] if merge_state else {}
        layer._caches = {key: to_device(value, device) for key, value in cache.items()}


def get_activation_state(module: Any) -> dict[str, Any]:
    """Copy the attributes that determine which adapters of `module` are enabled."""
    names = ("active_adapter", "_active_adapter", "_disable_adapters", "_adapters_disabled")
    return {name: copy.copy(vars(module)[name]) for name in names if name in vars(module)}


def get_adapter_attributes(module: Any) -> Sequence[str]:
    """Return the names of the adapter containers of `module`, such as `lora_A`. Empty for a non-peft module."""
    return module.adapter_layer_names if is_adapter_layer_class(type(module)) else ()


def get_active_adapter(module: Any) -> str | None:
    """Return the name of the first active adapter of `module`: a peft model, a peft layer or an ancestor of one."""
    if is_adapter_layer_class(type(module)):
        return next(iter(module.active_adapters), None)
    inner = next(filter(None, map(get_active_adapter, module.children())), None)
    return inner or vars(module).get("active_adapter") or vars(module).get("_active_adapter")


def get_saved_tensor_name(name: str, adapter: str) -> str | None:
    """Return the name of the model's tensor `name` in the saved `adapter`, or None if that omits the tensor."""
    prefix, separator, suffix = f"{name}.".rpartition(f".{adapter}.")
    if not separator:
        return name if ".adaption_" in name else None
    if prefix.endswith("prompt_encoder"):
        return prefix.removesuffix("prompt_encoder") + suffix[:-1].replace("embedding.weight", "prompt_embeddings")
    return None if prefix.endswith("ranknum") else f"{prefix}.{suffix}"[:-1]


def get_saved_config(config: Mapping[str, Any] | None, metadata: Mapping[str, str]) -> Mapping[str, Any]:
    """Return a saved adapter's settings from peft's `config` or diffusers' `metadata`. Empty if both lack them."""
    if config and "peft_type" in config:
        return config
    with suppress(ValueError, AttributeError):
        settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        if len({key.rpartition(".")[0] for key in settings}) == 1:  # a pipeline prefixes keys with their component
            return {key.rpartition(".")[2]: value for key, value in settings.items()}
    return {}


def find_config_mismatch(saved: Mapping[str, Any], config: Any) -> tuple[str, Any, Any] | None:
    """Find a setting that differs between `saved` and `config`, and that affects the adapter's outputs.

    Returns `(key, saved value, value in config)`, or None if there is no such setting.
    """
    current = json.loads(json.dumps(config.to_dict(), default=list))
    for key, saved_value in saved.items():
        if key not in current or _IGNORED_SETTINGS.fullmatch(key):
            continue
        if (
            key == "init_lora_weights"
            and saved_value in _BASE_PRESERVING_INITS
            and current[key] in _BASE_PRESERVING_INITS
        ):
            continue
        if "prng" in key and saved.get("save_projection"):  # the projection is loaded, so its seed is unused
            continue
        if (saved_value or None) != (current[key] or None):
            return key, saved_value, current[key]
    return None


def get_residual_init(config: Any) -> str | None:
    """Return `config.init_lora_weights` if it replaces each base weight by a residual, as PiSSA does."""
    method = getattr(config, "init_lora_weights", None)
    preserves_base = not isinstance(method, str) or method.lower() in (*_BASE_PRESERVING_INITS, "mica", "nora")
    return None if preserves_base else method


def get_active_module_copy_adapters(module: Any) -> Sequence[str] | None:
    """Return the adapters whose copy of `module` is active, or None if `module` is not in `modules_to_save`."""
    return module.active_adapters if isinstance_by_name(module, "ModulesToSaveWrapper") else None


def get_adapter_configs(module: Any) -> Any:
    """Return the peft configs stored on `module`, by adapter name, or None."""
    return vars(module).get("peft_config") or vars(module).get("_peft_config")


def get_adapter_names(layer: Any) -> list[str]:
    containers = (getattr(layer, name, ()) for name in layer.adapter_layer_names)
    return list(dict.fromkeys(adapter for container in containers for adapter in container))


def get_plain_lora_reset(layer: Any, adapter: str, config: Any) -> tuple[Sequence[str], Callable[[], object]] | None:
    """Return the children of `layer` that retain torch's default init, and peft's reset call for `adapter`.

    Returns None unless `config` describes plain LoRA.
    """
    init_method = getattr(config, "init_lora_weights", True)
    is_lora = inherits_from_package("peft", type(layer), "LoraLayer") and not isinstance_by_name(layer, "AdaLoraLayer")
    if not is_lora or init_method not in (True, False, "gaussian") or getattr(layer, "lora_variant", {}).get(adapter):
        return None
    default_init_children = [
        key for key in ("lora_A", "lora_B") if init_method is False and adapter in getattr(layer, key)
    ]
    return default_init_children, partial(layer.reset_lora_parameters, adapter, init_method)


def has_shared_state(config: Any, layer: Any) -> bool:
    """Whether the adapter type of `config` shares state between `layer` and other layers, as VeRA does."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    shares_buffers = any(isinstance_by_name(child, "BufferDict") and child.persistent for child in layer.children())
    return shares_buffers or getattr(PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type], "uses_shared_state", False)


def rebuild_adapter(layers: Mapping[str, Any], config: Any, adapter: str) -> None:
    """Have peft build `adapter` again on the base layers of `layers` (by path), and copy the values into `layers`."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    container = nn.Module()
    for path, layer in layers.items():
        *parent_keys, layer_key = path.split(".")
        parent = container
        for key in parent_keys:
            parent = parent._modules.setdefault(key, nn.Module())  # type: ignore[assignment]
        parent._modules[layer_key] = layer.get_base_layer()
    config = copy.copy(config)
    vars(config).update(
        {key: None for key in _OTHER_TARGET_SETTINGS if hasattr(config, key)}, target_modules=set(layers)
    )
    PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type](container, config, adapter)
    for path, layer in layers.items():
        current_state = layer.state_dict(keep_vars=True)
        for name, new_tensor in container.get_submodule(path).state_dict().items():
            if adapter in name.split(".") and name in current_state:
                current_state[name].copy_(new_tensor)


# Saved adapters

ADAPTER_CONFIG = "adapter_config.json"
SAVED_PREFIX = "base_model.model."
USE_PEFT = "Merge it with peft's merge_and_unload."

_VARIANT_SETTINGS = re.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication")
_SUPPORTED_VARIANTS = ("use_rslora", "use_dora", "runtime_config", "eva_config")
_BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base weights


def validate_mergeable(config: Mapping[str, Any], label: str) -> None:
    """Raise unless `merge-lora` supports the adapter that `config` describes. `label` names it in errors."""
    if config.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
        raise SurgeryError(
            f"{label} is an adapter of type {escape_control_characters(str(config.get('peft_type')))}, "
            "but only LORA and TRAINABLE_TOKENS are supported.",
            USE_PEFT,
        )
    for key in ("modules_to_save", "target_parameters"):
        names = config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise SurgeryError(
                f"The {key} of {label} must be a list of names, got {escape_control_characters(repr(names))}.",
                f"Correct its {ADAPTER_CONFIG}, or download the adapter again.",
            )
    init_method = config.get("init_lora_weights", True)
    if init_method not in _BASE_PRESERVING_INITS:
        raise SurgeryError(
            f"{label} uses init_lora_weights={escape_control_characters(str(init_method))}, which modified the "
            "base weights, so it cannot be merged into the original base model.",
            "Merge it with peft's merge_and_unload, or save it with path_initial_model_for_weight_conversion.",
        )
    variants = [
        key
        for key, value in config.items()
        if value and _VARIANT_SETTINGS.fullmatch(key) and key not in _SUPPORTED_VARIANTS
    ]
    if variants:
        raise SurgeryError(
            f"{label} uses {escape_control_characters(', '.join(variants))}, which is not supported.", USE_PEFT
        )


def _get_module_setting(config: Mapping[str, Any], key: str, overrides_key: str, module: str) -> float:
    """Return the value of the first pattern in `config[overrides_key]` that matches `module`, or `config[key]`."""
    try:
        overrides = (config.get(overrides_key) or {}).items()
        matching_values = (value for pattern, value in overrides if re.match(rf"(.*\.)?({pattern})$", module))
        setting = float(next(matching_values, config[key]))
        if not math.isfinite(setting):
            raise ValueError(setting)
        return setting
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
        raise SurgeryError(
            f"Cannot read {key} for {escape_control_characters(module)} from the adapter's config: expected a finite "
            f"number in {key} or {overrides_key} ({error!r})."
        ) from error


def set_target_modules(config: dict[str, Any], modules: Iterable[str]) -> None:
    """Make `config` target `modules`, and no others."""
    config.update(target_modules=sorted(modules), layers_to_transform=None, layers_pattern=None, exclude_modules=None)


def set_module_settings(config: dict[str, Any], ranks: Mapping[str, int], alphas: Mapping[str, float]) -> None:
    """Declare each module's rank and alpha in `config`: the most common value, and a pattern for each exception."""
    alphas = {module: int(alpha) if alpha.is_integer() else alpha for module, alpha in alphas.items()}
    for key, pattern_key, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        config[key] = Counter(values.values()).most_common(1)[0][0] if values else config.get(key)
        exceptions = {module: value for module, value in values.items() if value != config[key]}
        suffixes = find_ambiguous_names(exceptions, values)
        config[pattern_key] = {
            f"^{module}" if module in suffixes else module: value for module, value in exceptions.items()
        }


def find_ambiguous_names(names: Iterable[str], modules: Iterable[str]) -> set[str]:
    """Return the `names` that also match another one of `modules`, since peft compares the ends of names."""
    suffixes = {module[dot.end() :] for module in modules for dot in re.finditer(r"\.", module)}
    return suffixes.intersection(names)


def get_lora_alpha(config: Mapping[str, Any], module: str) -> float:
    return _get_module_setting(config, "lora_alpha", "alpha_pattern", module)


def get_lora_rank(config: Mapping[str, Any], module: str) -> int:
    return int(_get_module_setting(config, "r", "rank_pattern", module))


def get_lora_scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    """Return the multiplier of `B @ A` for `module`."""
    return get_lora_alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def get_model_class_name(config: Mapping[str, Any]) -> str | None:
    """Return the class name of the base model, which peft records in `config` if there is no task type."""
    mapping = config.get("auto_mapping")
    name = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    return name if isinstance(name, str) else None


def has_transposed_expert_weights(experts: Any) -> bool:
    """Whether peft treats each stacked matrix of `experts` as having the shape (inputs, outputs)."""
    return bool(getattr(experts, "is_transposed", False))


def get_token_rows(config: Mapping[str, Any], module: str) -> Any:
    """Return the rows of the embedding `module` that the trainable tokens of `config` replace."""
    rows = config.get("trainable_token_indices") or config.get("token_indices")
    if isinstance(rows, dict):
        return next((module_rows for name, module_rows in rows.items() if module.endswith(name)), None)
    return rows


def is_target_parameter(config: Mapping[str, Any], name: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def list_setting_names(config: Mapping[str, Any], module: str) -> list[str]:
    """Return the names under which peft may look up the rank and the alpha of a LoRA in `module`.

    For `target_parameters`, that is the name of the parameter, which the names of the saved factors omit.
    """
    targets = config.get("target_parameters") or ()
    leaves = dict.fromkeys(target.rpartition(".")[2] for target in targets)
    names = [f"{module}.{leaf}" for leaf in leaves if is_target_parameter(config, f"{module}.{leaf}")]
    matches_any_module = any("." not in target for target in targets)
    return [*names, module] if matches_any_module or not names else names


def is_in_modules_to_save(config: Mapping[str, Any], name: str) -> bool:
    """Whether tensor `name` belongs to one of the `modules_to_save`, of which peft trains an untied copy."""
    return any(f"{module}." in f"{name.rpartition('.')[0]}." for module in config.get("modules_to_save") or ())
