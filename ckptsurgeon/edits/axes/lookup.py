"""Resolves the config key that a user names to an axis of the model."""

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.architecture import Architecture, build_architecture
from ckptsurgeon.contents.config.axes import Axis, NonlinearAxisError, measure_axis
from ckptsurgeon.contents.config.axis_keys import (
    HEAD_COUNT_KEY,
    KEY_VALUE_HEADS_KEY,
    AxisKind,
    ModelSettings,
)
from ckptsurgeon.contents.config.keys import find_module_counts
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.names.suggestions.typos import suggest_similar_names

MANUAL_EDIT_ADVICE = "To edit it manually, select its tensors by name, and set the config's keys."


class AxisLookup:
    """Finds axes in the model of `index`. `prefix` precedes its keys in selectors, as `config.` does."""

    def __init__(self, index: Index, prefix: str) -> None:
        architecture = build_architecture(index)
        if architecture is None:
            raise SurgeryError(
                f"No installed library builds the model of {index.label}, so the tensors of a config key are unknown.",
                f"Install transformers, diffusers or timm if the model is one of theirs. {MANUAL_EDIT_ADVICE}",
            )
        self._index = index
        self._prefix = prefix
        self._architecture = architecture
        self.settings = ModelSettings(index, architecture)

    def find_axis(self, key: str) -> Axis:
        """Return the axis of the dotted `key`. A top-level key that sizes nothing refers to a nested config's key."""
        own_key = self.settings.find_key(key)
        axis = self._measure_key(own_key) if own_key else None
        if axis is not None:
            return axis
        nested_keys = self._find_nested_keys(key)
        axes = [axis for axis in map(self._measure_key, nested_keys) if axis is not None]
        axes = [axis for axis in axes if _has_input_tokens(axis, self._architecture)] or axes
        if len(axes) == 1:
            return axes[0]
        if axes:
            names = " or ".join(self._format_key(axis.keys.key) for axis in axes)
            raise SurgeryError(f"{self._format_key(key)} is ambiguous in {self._index.label}.", f"Specify {names}.")
        raise self._build_no_axis_error(own_key or next(iter(nested_keys), key))

    def find_grouped_key(self, key: str) -> str | None:
        """If `key` counts key-value heads, return the key of the query heads that they belong to."""
        own_key = self.settings.find_key(key) or next(iter(self._find_nested_keys(key)), key)
        if not KEY_VALUE_HEADS_KEY.fullmatch(own_key.rpartition(".")[2]):
            return None
        for head_key in self.settings.find_sibling_keys(own_key, HEAD_COUNT_KEY):
            keys = self.settings.get_axis_keys(head_key)
            if keys is not None and own_key in (keys.group_key, *keys.duplicates):
                return head_key
        return None

    def _find_nested_keys(self, key: str) -> list[str]:
        paths = dict.fromkeys(other.rpartition(".")[0] for other in self.settings.values)
        paths.update(dict.fromkeys(path[:-1] for path, _ in iter_config_sections(self._index.config or {})))
        nested_keys = (self.settings.find_key(f"{path}.{key}") for path in paths if path)
        return list(filter(None, nested_keys))

    def _measure_key(self, key: str) -> Axis | None:
        """Return the axis of `key`, or None if it sizes no tensor."""
        if key in find_module_counts(self.settings.values) and "expert" not in key:
            raise SurgeryError(
                f"{self._format_key(key)} counts layers, which are not interchangeable units.",
                f"Select layers with {format_step('layers', 'LIST', 'ORDER')}, which updates the config too.",
            )
        keys = self.settings.get_axis_keys(key)
        try:
            axis = measure_axis(self._index, self._architecture, keys) if keys else None
        except NonlinearAxisError as name:
            if keys is not None and keys.kind is AxisKind.HEADS and keys.pinned_settings:
                return None  # the model ignores the pinned head size
            raise SurgeryError(
                f"The size of {escape_control_characters(str(name))} is not a multiple of {self._format_key(key)}, "
                "so its rows cannot be assigned to units.",
                MANUAL_EDIT_ADVICE,
            ) from None
        return None if axis is None or axis.is_empty else axis

    def _build_no_axis_error(self, key: str) -> SurgeryError:
        label = self._index.label
        if key not in self.settings.values:
            counts = [other for other, value in self.settings.values.items() if type(value) is int or value is None]
            return SurgeryError(f"{label} has no {self._format_key(key)}.", suggest_similar_names(key, counts))
        problem = f"No tensor of {self._architecture.name} has a size that depends on {self._format_key(key)}"
        if HEAD_COUNT_KEY.fullmatch(key.rpartition(".")[2]):
            return SurgeryError(
                f"{problem}: the heads divide the hidden size, so no config describes fewer or more of them."
            )
        return SurgeryError(
            f"{problem}.", f"To change only the value, use {format_step('set', self._prefix + key, 'VALUE')}."
        )

    def _format_key(self, key: str) -> str:
        return escape_control_characters(self._prefix + key)


def find_token_embedding_name(architecture: Architecture) -> str | None:
    """Return the model's name for the weight that its input ids index, if it has one."""
    embedding = transformers_api.get_token_embedding(architecture.model)
    modules = architecture.model.named_modules()
    return next((f"{name}.weight" for name, module in modules if module is embedding), None)


def _has_input_tokens(axis: Axis, architecture: Architecture) -> bool:
    """Whether `axis` is the vocabulary of the model's input ids, and not that of an image or audio codebook."""
    return axis.keys.kind is AxisKind.VOCABULARY and (find_token_embedding_name(architecture), 0) in axis.extents
