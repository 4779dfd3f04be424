"""The config keys that specify one axis of a model, such as its MLP width or its attention heads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeIs

from ckptsurgeon.contents.config.architecture import Architecture, complete_config, get_model_library
from ckptsurgeon.contents.config.keys import flatten_settings, is_expert_count_key
from ckptsurgeon.contents.config.updates import get_written_key
from ckptsurgeon.contents.index import Index
from ckptsurgeon.libraries import timm_api, transformers_api

HEAD_COUNT_KEY = re.compile(r"(\w+_)?((n|num)_)?heads?")
KEY_VALUE_HEADS_KEY = re.compile(r"(\w+_)?((key_value|kv)_heads|head_kv|query_groups)")
EXPERT_GROUPS_KEY = re.compile(r"n_groups?|num_expert_groups?")
ACTIVE_EXPERTS_KEY = re.compile(r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts")


class AxisKind(Enum):
    VOCABULARY = auto()
    OUTPUTS = auto()  # such as classes
    INPUTS = auto()  # such as image channels
    HEADS = auto()
    EXPERTS = auto()
    FEATURES = auto()  # any other axis, such as the neurons of an MLP

    @property
    def is_hidden(self) -> bool:
        """Whether the units are internal, so that their order does not show in the inputs or the outputs."""
        return self in (AxisKind.HEADS, AxisKind.EXPERTS, AxisKind.FEATURES)


_KEY_PATTERNS = {
    AxisKind.VOCABULARY: re.compile(r"(?!type_)\w*vocab_size\w*"),
    AxisKind.OUTPUTS: re.compile(r"num_labels|num_classes|out_channels"),
    AxisKind.INPUTS: re.compile(r"in_channels|in_chans|num_channels"),
    AxisKind.HEADS: HEAD_COUNT_KEY,
}


@dataclass(frozen=True)
class AxisKeys:
    """The dotted keys of one axis, and their values. A unit is one item of the axis: a neuron, a head or a token.

    Attributes:
        key: The key that counts the units.
        count: The number of units, or None if the model derives it from another key.
        duplicates: Other keys that have the same meaning.
        group_key: The key that counts groups of consecutive units, such as key-value heads, if there are such groups.
        group_count: The number of those groups. It is 1 without `group_key`.
        pinned_settings: Settings that the config omits, and whose default values would change with `key`.
        list_lengths: The length of each of those keys that is a list with the same count for each layer.
    """

    key: str
    count: int | None
    duplicates: tuple[str, ...] = ()
    group_key: str | None = None
    group_count: int = 1
    pinned_settings: Mapping[str, int] = field(default_factory=dict)
    list_lengths: Mapping[str, int] = field(default_factory=dict)

    @property
    def kind(self) -> AxisKind:
        return _infer_axis_kind(self.key)

    def build_settings(self, count: int, group_count: int) -> dict[str, Any]:
        """Return the settings for `count` units in `group_count` groups."""
        settings: dict[str, Any] = dict.fromkeys((self.key, *self.duplicates), count)
        settings |= {key: [count] * length for key, length in self.list_lengths.items()}
        if self.group_key is not None and group_count != self.group_count:
            settings[self.group_key] = group_count
        return settings | dict(self.pinned_settings)


def _infer_axis_kind(key: str) -> AxisKind:
    leaf = key.rpartition(".")[2]
    if is_expert_count_key(leaf):
        return AxisKind.EXPERTS
    return next((kind for kind, pattern in _KEY_PATTERNS.items() if pattern.fullmatch(leaf)), AxisKind.FEATURES)


class ModelSettings:
    """The settings of the config of `index`, with its library's defaults. `architecture` is its model."""

    def __init__(self, index: Index, architecture: Architecture) -> None:
        self._architecture = architecture
        self.config = index.config or {}
        self._written = flatten_settings(self.config)
        completed = complete_config(self.config)
        self.values = flatten_settings(completed)
        if get_model_library(self.config) is timm_api:  # the architecture's name implies values that are not recorded
            self.values = dict.fromkeys(timm_api.list_size_arguments(architecture.model)) | self.values
        if "id2label" in completed:
            self.values["num_labels"] = len(completed["id2label"])

    def find_key(self, key: str) -> str | None:
        """Return the config's own name for the dotted `key`, which may be a standard name. None if it has none."""
        path, leaf = _split_key(key)
        own_key = path + transformers_api.get_key_aliases(self._architecture.model, path).get(leaf, leaf)
        candidates = [own_key, key]
        if is_expert_count_key(leaf):
            candidates += [other for other in self.get_section(path) if is_expert_count_key(other)]
        return next((candidate for candidate in candidates if candidate in self.values), None)

    def get_section(self, path: str) -> dict[str, Any]:
        """Return the settings directly in the section `path`, by dotted key."""
        return {key: value for key, value in self.values.items() if _split_key(key)[0] == path}

    def find_sibling_keys(self, key: str, pattern: re.Pattern[str]) -> dict[str, int]:
        """Return the positive integer settings in the section of `key` whose names match `pattern`."""
        section = self.get_section(_split_key(key)[0])
        return {
            other: value
            for other, value in section.items()
            if pattern.fullmatch(_split_key(other)[1]) and type(value) is int and value > 0
        }

    def get_axis_keys(self, key: str) -> AxisKeys | None:
        """Return the keys of the axis that `key` counts. None if its value cannot be a count."""
        value = self.values[key]
        count = value[0] if _is_uniform_list(value) else value
        if count is not None and (type(count) is not int or count < 1):
            return None
        duplicates = self._find_duplicate_keys(key)
        groups = self._find_group_setting(key, count) if count else None
        if groups is not None and groups[1] == count and _infer_axis_kind(key) is AxisKind.HEADS:
            duplicates.append(groups[0])  # each head has its own key and value
            groups = None
        group_key, group_count = groups or (None, 1)
        lists = {other: self.values.get(other) for other in (key, f"{key}_per_layer")}
        lengths = {other: len(items) for other, items in lists.items() if _is_uniform_list(items) and items[0] == count}
        return AxisKeys(key, count, tuple(duplicates), group_key, group_count, self._pin_head_size(key), lengths)

    def _find_duplicate_keys(self, key: str) -> list[str]:
        """Find the keys that repeat the value of `key`: under an alias, or for a vocabulary also in outer sections."""
        path, leaf = _split_key(key)
        is_vocabulary = _infer_axis_kind(key) is AxisKind.VOCABULARY
        duplicates = []
        for other, value in (self.values | self._written).items():
            other_path, other_leaf = _split_key(other)
            if value is None or value != self.values[key] or other in (key, get_written_key(self.config, key)):
                continue
            is_alias = other_path == path and self.find_key(other) == key
            is_same_vocabulary = is_vocabulary and leaf in other_leaf and path.startswith(other_path)
            is_expert_count = other_path == path and is_expert_count_key(leaf) and is_expert_count_key(other_leaf)
            is_class_count = leaf == other_leaf == "num_classes"
            if is_alias or is_same_vocabulary or is_expert_count or is_class_count:
                duplicates.append(other)
        return duplicates

    def _find_group_setting(self, key: str, count: int) -> tuple[str, int] | None:
        """Return the key and the number of the groups that the `count` units of `key` form, or None."""
        kind = _infer_axis_kind(key)
        if kind is AxisKind.EXPERTS:
            candidates = self.find_sibling_keys(key, EXPERT_GROUPS_KEY)
        elif kind is AxisKind.HEADS and not KEY_VALUE_HEADS_KEY.fullmatch(_split_key(key)[1]):
            candidates = self.find_sibling_keys(key, KEY_VALUE_HEADS_KEY)
        else:
            return None
        divisors = [(other, value) for other, value in candidates.items() if count % value == 0]
        # A section may have the heads of several modules, such as `encoder_` and `decoder_`.
        qualifier = _get_qualifier(key)
        return next(((other, value) for other, value in divisors if _get_qualifier(other) == qualifier), None)

    def _pin_head_size(self, key: str) -> dict[str, int]:
        """Return `head_dim` if `key` counts the heads and the config omits their size, which is then a quotient."""
        path, _ = _split_key(key)
        size_key = f"{path}head_dim"
        if key != self.find_key(f"{path}num_attention_heads") or self.find_key(size_key) not in (None, size_key):
            return {}
        if self._written.get(get_written_key(self.config, size_key)) is not None:
            return {}
        width = self.values.get(self.find_key(f"{path}hidden_size") or "")
        head_count = self.values[key]
        if type(width) is not int or type(head_count) is not int:
            return {}
        return {size_key: self.values.get(size_key) or width // head_count}


def _is_uniform_list(value: object) -> TypeIs[list[Any]]:
    return isinstance(value, list) and bool(value) and all(item == value[0] for item in value)


def _split_key(key: str) -> tuple[str, str]:
    """Split a dotted `key` into the path of its section, with a trailing dot, and its own name."""
    path, dot, leaf = key.rpartition(".")
    return path + dot, leaf


def _get_qualifier(key: str) -> list[str]:
    """Return the words of a count's name that identify its module, such as `["encoder"]`."""
    generic_words = r"n|num|attention|attn|heads?|key|value|kv|query|local|routed|moe|experts?|groups?"
    return [word for word in _split_key(key)[1].split("_") if not re.fullmatch(generic_words, word)]
