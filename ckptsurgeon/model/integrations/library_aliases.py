"""The aliases under which transformers and peft save a model's tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import nn

from ckptsurgeon.libraries import peft_api, transformers_api
from ckptsurgeon.libraries.transformers_api import ModelConversions
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.conventions import canonicalize_name
from ckptsurgeon.tensors.lazy import Shape


class TransformersModels:
    """The outermost transformers models within a model, and what they declare about their tensor names."""

    def __init__(self, view: ModelView) -> None:
        self._view = view
        self._models: dict[str, nn.Module] = {}
        for prefix, module in view.modules.items():
            if transformers_api.is_pretrained_model(module) and not prefix.startswith(tuple(self._models)):
                self._models[prefix] = module

    def get_skip_reason(self, name: str) -> str | None:
        """Return the reason why a source may lack `name`, or None if it is required."""
        for prefix, model in self._models.items():
            if name.startswith(prefix) and transformers_api.is_optional_tensor(model, name[len(prefix) :]):
                return f"not in the source, and {type(model).__name__} declares it optional"
        return None

    @cached_property
    def _declared_ties(self) -> dict[str, str]:
        return dict(transformers_api.collect_declared_ties(self._models))

    def find_broken_tie(self, name: str) -> str | None:
        """Return the name that the config ties to `name`, if the model has separate tensors for the two names."""
        ties = self._declared_ties
        tensors = self._view.tensors
        tied_name = ties.get(name) or next((target for target, source in ties.items() if source == name), None)
        return tied_name if tied_name in tensors and tensors[tied_name] is not tensors.get(name) else None

    def iter_conversions(self, get_shapes: Callable[[], Mapping[str, Shape]]) -> Iterator[ModelConversions]:
        """Yield the conversions of each model that has any. `get_shapes` returns the shapes by name and by alias."""
        for prefix, model in self._models.items():
            tensor_count = sum(name.startswith(prefix) for name in self._view.tensors)
            conversions = ModelConversions(model, partial(_get_shape_by_local_name, get_shapes, prefix), tensor_count)
            if conversions:
                yield conversions


def _get_shape_by_local_name(
    get_shapes: Callable[[], Mapping[str, Shape]], prefix: str, local_name: str
) -> Shape | None:
    shapes = get_shapes()
    name = prefix + local_name
    return shapes[name] if name in shapes else shapes.get(canonicalize_name(name))


class LiveAdapter(NamedTuple):
    """One adapter of one peft model."""

    prefix: str  # of the peft model
    config: Any
    is_active: bool
    names: Mapping[str, str]  # each tensor's name in the model -> its name in the saved adapter


def find_live_adapters(view: ModelView) -> list[LiveAdapter]:
    """Find all adapters in `view`. In a submodule of a peft model, each adapted layer counts as a peft model.

    Such a submodule has no configs.
    """
    adapters: list[LiveAdapter] = []
    root_prefixes: tuple[str, ...] = ()
    for prefix, module in view.modules.items():
        configs = peft_api.get_adapter_configs(module) or {}
        is_peft_model = configs or prefix in view.adapter_layers
        if not is_peft_model or prefix.startswith(root_prefixes):
            continue
        root_prefixes += (prefix,)
        active_adapter = peft_api.get_active_adapter(module)
        tensor_names = [name for name in view.tensors if name.startswith(prefix)]
        for adapter in configs or peft_api.get_adapter_names(module):
            saved_names = _map_to_saved_names(tensor_names, adapter)
            adapters.append(LiveAdapter(prefix, configs.get(adapter), adapter == active_adapter, saved_names))
    return adapters


def _map_to_saved_names(names: Collection[str], adapter: str) -> dict[str, str]:
    saved_names = {}
    for name in names:
        saved_name = peft_api.get_saved_tensor_name(name, adapter)
        if saved_name:
            saved_names[name] = saved_name
    return saved_names


def adjust_aliases_for_peft(
    view: ModelView, aliases: dict[str, Sequence[str]], source_names: Collection[str]
) -> dict[str, Sequence[str]]:
    """Return `aliases`, adjusted for the names that the tensors of a peft model have in checkpoints.

    An adapter's file omits the adapter's name (`lora_A`, not `lora_A.default`). A base model's file lacks the segments
    that peft's wrappers add.
    """
    saved_names: dict[str, str] = {}
    for adapter in find_live_adapters(view):
        if adapter.is_active:
            saved_names |= adapter.names
    active_copies = {}
    for prefix, module in view.modules.items():
        adapter_names = peft_api.get_active_module_copy_adapters(module)
        if adapter_names is not None:
            active_copies[prefix] = adapter_names
    if not saved_names and not active_copies:
        return aliases
    is_adapter_source = _has_adapter_names(view, source_names)
    return {
        name: _adjust_tensor_aliases(name, tensor_aliases, saved_names, active_copies, is_adapter_source)
        for name, tensor_aliases in aliases.items()
    }


def _has_adapter_names(view: ModelView, source_names: Collection[str]) -> bool:
    """Whether any of `source_names` has a segment that only adapter tensors have, such as `lora_A`."""
    segments = {segment for layer in view.adapter_layers.values() for segment in peft_api.get_adapter_attributes(layer)}
    return any(segments.intersection(name.split(".")) for name in source_names)


def _adjust_tensor_aliases(
    name: str,
    aliases: Sequence[str],
    saved_names: Mapping[str, str],
    active_copies: Mapping[str, Sequence[str]],
    is_adapter_source: bool,
) -> Sequence[str]:
    """Adjust the `aliases` of the tensor `name`.

    Args:
        saved_names: Maps the active adapters' tensor names to their saved names.
        active_copies: The active adapters of each module in `modules_to_save`, by prefix.
        is_adapter_source: Whether the source contains adapter tensors.
    """
    if name in saved_names and peft_api.TRAINED_COPIES not in name:
        saved_name = saved_names[name]
        return (*aliases, saved_name, saved_name.removesuffix(".weight"))  # DoRA's vector is saved without the suffix
    if is_adapter_source:
        # An adapter's file contains the trained copy of a module, which must load only into the active adapter's copy.
        prefix, separator, suffix = name.partition(peft_api.TRAINED_COPIES)
        if separator and prefix in active_copies and suffix.partition(".")[0] not in active_copies[prefix]:
            return (name,)
    else:
        prefix, separator, suffix = name.partition(peft_api.ORIGINAL_MODULE)
        if separator and prefix in active_copies:
            return (*aliases, canonicalize_name(prefix + suffix))
    return aliases
