"""The model that a config describes, built by its own library on the meta device, where it takes no memory."""

import copy
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

lazy import torch

from ckptsurgeon import limits
from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.keys import LAYER_OVERRIDES, flatten_settings, is_per_layer_setting
from ckptsurgeon.contents.config.updates import with_settings
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.quantized_weights import find_packed_layouts
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import diffusers_api, timm_api, transformers_api
from ckptsurgeon.libraries.transformers_api import ModelConversions, WeightConversion
from ckptsurgeon.libraries.warning_suppression import suppress_library_warnings
from ckptsurgeon.names.quantization.weights import find_quantized_weights, get_dequantized_name
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import truncate_middle

_MODULE_COUNT_KEY = re.compile(r"layer|block|expert|label|depth|stage")
_MAX_CAUSE_LENGTH = 400  # characters of a library's error message


class UnbuildableConfigError(SurgeryError):
    """The library supports the config's class, but rejects its settings."""


class Architecture:
    """A model on the meta device, with the names, shapes and ties of its state_dict."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = type(model).__name__
        state = model.state_dict(keep_vars=True)
        self.shapes: dict[str, Shape] = {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
        self.ties = Ties.from_identities((name, id(value)) for name, value in state.items())
        self.parameters: list[str] = [name for name, _ in model.named_parameters()]

    @cached_property
    def conversions(self) -> ModelConversions | None:
        if not transformers_api.is_pretrained_model(self.model):
            return None
        return ModelConversions(self.model, self.shapes.get, len(self.shapes))

    def plan_loading(self, names: Iterable[str]) -> list[WeightConversion]:
        """Return how the library loads a file with the tensors `names` into the model."""
        if self.conversions is not None:
            return self.conversions.plan_conversions(names)
        return [WeightConversion([[name]], [name]) for name in names if name in self.shapes]

    def find_loaded_names(self, names: Iterable[str]) -> set[str]:
        """Find the stored `names` that the library does not ignore."""
        return {name for loading in self.plan_loading(names) for name in loading.source_names}

    def find_stored_names(self, names: Iterable[str], targets: Collection[str]) -> list[str]:
        """Find the stored `names` that are loaded into `targets`, or into a tensor that is tied to one of them."""
        aliases = {alias for target in targets for alias in self.ties.get_group(target)}
        loadings = [loading for loading in self.plan_loading(names) if not aliases.isdisjoint(loading.targets)]
        return [name for loading in loadings for name in loading.source_names]

    def find_stored_parameters(self, names: Iterable[str], module: Any) -> list[str]:
        """Find the stored `names` that contain the parameters of `module`, a submodule of the model or None."""
        own_ids = set() if module is None else set(map(id, module.parameters()))
        targets = [name for name, parameter in self.model.named_parameters() if id(parameter) in own_ids]
        return self.find_stored_names(names, targets)

    def find_resized_tensors(self, names: Iterable[str], other: Architecture) -> list[str]:
        """Find the stored `names` whose tensor in the model has another shape in `other`."""
        resized = [name for name, shape in self.shapes.items() if other.shapes.get(name, shape) != shape]
        return self.find_stored_names(names, resized)

    def is_disabled_parameter(self, name: str) -> bool:
        """Return whether the stored `name` is the bias of a layer that this config builds with `bias=None`."""
        module, _, leaf = name.rpartition(".")
        if leaf != "bias":
            return False
        targets = [target for loading in self.plan_loading([f"{module}.weight"]) for target in loading.targets]
        if len(targets) != 1 or targets[0] not in self.parameters:
            return False
        return getattr(self.model.get_submodule(targets[0].rpartition(".")[0]), "bias", False) is None


def build_architecture(index: Index) -> Architecture | None:
    """Build the model of `index.config` without running remote code. Returns None if no library supports it."""
    config = index.config or {}
    if config.keys().isdisjoint(("model_type", "_class_name", "architecture")):
        return None
    for key, value in flatten_settings(config).items():
        numbers = value if isinstance(value, list) else [value]
        leaf = key.rpartition(".")[2]
        if _MODULE_COUNT_KEY.search(leaf) and "size" not in leaf:
            largest = max((number for number in numbers if type(number) is int), default=0)
            limits.validate_limit(
                largest,
                limits.MAX_CONFIG_COUNT,
                f"for {escape_control_characters(key)}",
                f"The config of {index.label}",
            )
    return _build_cached_architecture(json.dumps(config), get_call_limit(index))


def get_call_limit(index: Index) -> int:
    """Return the maximum number of torch calls for building or running the config's model."""
    return limits.MAX_BUILD_CALLS + limits.MAX_BUILD_CALLS_PER_TENSOR * len(index.tensors)


@contextmanager
def use_meta_device(call_limit: int) -> Iterator[None]:
    """Create tensors on the meta device, and raise `LimitExceededError` after `call_limit` calls into torch."""

    class CallCounter(torch.overrides.TorchFunctionMode):
        call_count = 0

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.call_count += 1
            limits.validate_limit(self.call_count, call_limit, "calls into torch", "Building the config's model")
            return func(*args, **kwargs or {})

    with torch.device("meta"), CallCounter():
        yield


def try_build_architecture(index: Index) -> Architecture | None:
    """Like `build_architecture`, but also returns None if the config cannot be built."""
    try:
        return build_architecture(index)
    except UnbuildableConfigError:
        return None


def build_variant(index: Index, settings: Mapping[str, Any]) -> Architecture | None:
    """Build the model of `index.config` with the dotted `settings` changed. Returns None if that fails."""
    try:
        return try_build_architecture(replace(index, config=with_settings(index.config or {}, settings)))
    except limits.LimitExceededError:
        return None


def complete_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a buildable `config`, with transformers' defaults for the missing settings."""
    if get_model_library(config) is not transformers_api:
        return copy.deepcopy(dict(config))
    with suppress_library_warnings():
        return dict(transformers_api.complete_config(config))


def build_with_decremented_count(index: Index, key: str, count: int) -> Architecture | None:
    """Build the model with the config's `key` reduced from `count` to `count - 1`, which shows what `key` counts.

    Returns None if the model cannot be built, or if it is unchanged.
    """
    architecture = try_build_architecture(index)
    if architecture is None:
        return None
    config = complete_config(index.config or {})
    path, dot, leaf = key.rpartition(".")
    section = dict(iter_config_sections(config)).get(path + dot, {})
    section.update({name: value[:-1] for name, value in section.items() if is_per_layer_setting(name, value, count)})
    section[leaf] = count - 1
    overrides = section.get(LAYER_OVERRIDES)
    if isinstance(overrides, dict):
        overrides.pop(str(count - 1), None)
    smaller = try_build_architecture(replace(index, config=config))
    return None if smaller is None or smaller.shapes == architecture.shapes else smaller


def get_model_library(config: Mapping[str, Any]) -> ModuleType:
    """Return the module of `libraries` whose `build_model` builds `config`."""
    if "model_type" not in config and "_class_name" not in config:
        return timm_api
    return diffusers_api if "_class_name" in config and "architectures" not in config else transformers_api


@lru_cache(maxsize=8)
@suppress_library_warnings()
def _build_cached_architecture(config_text: str, call_limit: int) -> Architecture | None:
    config = json.loads(config_text)
    library = get_model_library(config)
    model_class = library.find_model_class(config)
    if model_class is None:
        return None

    try:
        with use_meta_device(call_limit):
            model = library.build_model(config)
    except SurgeryError:
        raise
    except ImportError:  # it needs a further library, such as timm
        return None
    except Exception as error:
        cause = truncate_middle(" ".join(str(error).split()), _MAX_CAUSE_LENGTH)
        raise UnbuildableConfigError(f"{model_class.__name__} cannot be built from the config: {cause}") from error
    return Architecture(model)


def get_weight_shapes(index: Index) -> dict[str, Shape | None]:
    """Return the shapes of the unquantized model. Scales are omitted, and an undecodable packed weight has None."""
    quantized = find_quantized_weights({name: entry.data for name, entry in index.tensors.items()}, index.config)
    shapes: dict[str, Shape | None] = {name: shape for name, shape in index.shapes.items() if name not in quantized}
    layouts = find_packed_layouts(index, quantized.weights)
    for weight in quantized.weights:
        name = get_dequantized_name(weight.codes)
        if weight.codes in layouts:
            shapes[name] = layouts[weight.codes].shape
        else:
            shapes[name] = index.tensors[weight.codes].data.shape if weight.is_scaled or weight.problem else None
    return shapes
