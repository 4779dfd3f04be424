"""Comparing two models' configs without their library: only the keys that change what the selected tensors compute."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.keys import find_module_counts, flatten_settings, infer_tower, is_size_key
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.conventions import is_classifier_tensor
from ckptsurgeon.text import truncate_middle

# An unknown key is relevant, so these patterns can only prevent an error. Each segment of a key is matched.
_IRRELEVANT_KEYS = {
    "provenance": r"_(?!class_name$).*|.*(version|path|_dir|_url|_date)|name|run_name|auto_map|architectures|unsloth.*"
    r"|(tokenizer|processor)_class|transformers_weights|pretrained_cfg",
    "storage": r".*dtype|use_bfloat16|force_upcast|(quantization|compression)_config|tie_word_embeddings",
    "labels": r"id2label|label2id|label_\w+|num_(labels|classes)|problem_type|finetuning_task|summary_\w+",
    "training": r".*(drop(out|_|$)|_loss|loss_).*|init(ializer)?_\w+|gradient_checkpointing|mask_(time|feature)_\w+"
    r"|apply_spec_augment|(global_)?step|epoch|seed|lr|learning_rate|batch_size|weight_decay|pretraining_tp",
    "execution": r"use_cache|cache_implementation|attn_implementation|output_(attentions|hidden_states|past|scores"
    r"|router_logits)|return_dict\w*|torchscript|chunk_size_feed_forward|out_(features|indices)|stage_names|sample_size",
    "generation": r".*_token_ids?|task_specific_params|(max|min)_length|num_(beam|return)\w+|do_sample|temperature"
    r"|top_[kp]|\w+_penalty|early_stopping|\w*no_repeat_ngram_size|\w*suppress_tokens|forced_decoder_ids|bad_words_ids",
}
_IRRELEVANT_SEGMENT = re.compile("|".join(_IRRELEVANT_KEYS.values()))
_CLASS_KEYS = ("model_type", "_class_name")
_MAX_VALUE_LENGTH = 80  # characters of a config value in a message
_ROPE_SECTION = "rope_parameters"
_OLD_ROPE_KEY = re.compile(r"(?<![^.])(rope_scaling\.|(?=(rope_theta|partial_rotary_factor)$))")
_WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "embed_dim")


class Setting(NamedTuple):
    key: str  # as written in the config
    value: Any


@dataclass
class ConfigComparison:
    """Compares the config of `destination` with that of `source`, which supplies the values of the tensors `names`."""

    destination: Index
    source: Index
    names: Collection[str]
    compares_depth: bool  # whether the models must have the same layer count
    compares_class: bool
    has_resized_tensors: bool  # whether the user has accepted tensors of other shapes

    def find_differences(self) -> dict[str, str]:
        """Return a description of each relevant difference, by the key of the destination's config."""
        destination, source = self._settings
        differences = {}
        for key in destination:
            if key in source and self._has_relevant_difference(key):
                values = [
                    truncate_middle(json.dumps(side[key].value), _MAX_VALUE_LENGTH) for side in (destination, source)
                ]
                differences[destination[key].key] = f"{destination[key].key} is {values[0]} and {values[1]}"
        if self._has_permuted_labels():
            differences["id2label"] = "id2label has the same labels in another order"
        return differences

    def list_uncompared_keys(self) -> list[str]:
        """Return the relevant keys that only one config defines. Their defaults are in the model's library."""
        destination, source = self._settings
        one_sided = destination.keys() ^ source.keys()
        combined = destination | source
        return [
            combined[key].key for key in sorted(one_sided) if combined[key].value and self._is_relevant_setting(key)
        ]

    @cached_property
    def _settings(self) -> tuple[dict[str, Setting], dict[str, Setting]]:
        """The settings of both sides. If one model is a tower of the other, only that tower's settings are used."""
        destination = self.destination.config or {}
        source = self.source.config or {}
        for path, section in iter_config_sections(destination):
            if get_model_class(section) == get_model_class(source):
                return _normalize_settings(section, path), _normalize_settings(source, path)
        for _, section in iter_config_sections(source):
            if get_model_class(section) == get_model_class(destination):
                return _normalize_settings(destination, ""), _normalize_settings(section, "")
        return _normalize_settings(destination, ""), _normalize_settings(source, "")

    def _has_relevant_difference(self, key: str) -> bool:
        first, second = (side[key].value for side in self._settings)
        if first == second or not (first or second) or not self._is_relevant_setting(key):
            return False
        if isinstance(first, list) and isinstance(second, list) and not self.compares_depth:
            common_length = min(len(first), len(second))  # lists with an item for each layer
            if common_length and first[:common_length] == second[:common_length]:
                return False
        if is_size_key(key) or "head" in key:
            return not self._is_validated_by_shapes(key, first, second)
        return True

    def _is_relevant_setting(self, key: str) -> bool:
        leaf = key.rpartition(".")[2]
        path = key.removesuffix(leaf)
        if any(_IRRELEVANT_SEGMENT.fullmatch(segment) for segment in key.split(".")):
            return False
        if not self._affects_selection(key):
            return False
        if leaf in _CLASS_KEYS:
            return self.compares_class
        if leaf in ("sliding_window", "max_window_layers"):
            return self._get_setting_values(path + "use_sliding_window") != [False, False]
        if leaf in ("max_position_embeddings", "n_positions", "n_ctx"):  # only scaled RoPE computes with it
            return any(
                kind not in (None, "default") for kind in self._get_setting_values(f"{path}{_ROPE_SECTION}.rope_type")
            )
        return self.compares_depth or not (leaf == "depths" or find_module_counts({leaf: 0}))

    def _get_setting_values(self, key: str) -> list[Any]:
        return [side[key].value if key in side else None for side in self._settings]

    def _affects_selection(self, key: str) -> bool:
        """Return whether the setting `key` affects the selected tensors.

        Layer settings do not affect an embedding or a head, and one tower's settings do not affect another tower.
        """
        selected_towers, all_towers = self._towers
        key_tower = infer_tower(key)[0]
        return bool(selected_towers) and (key_tower in selected_towers or key_tower not in all_towers)

    @cached_property
    def _towers(self) -> tuple[set[str], set[str]]:
        """The towers that have selected layers, and all towers."""
        layer_names = [name for name in self.destination.tensors if re.search(r"(^|\.)[0-9]+\.", name)]
        prefixes = {
            name: re.split(r"[0-9]+\.", name, maxsplit=1)[0] for name in layer_names or self.destination.tensors
        }
        towers = {prefix: infer_tower(prefix)[0] for prefix in set(prefixes.values())}
        return {towers[prefixes[name]] for name in self.names if name in prefixes}, set(towers.values())

    def _is_validated_by_shapes(self, key: str, first: Any, second: Any) -> bool:
        """Return whether `first` and `second` are defaults, or dimensions that the shape comparison covers."""
        if first is None or second is None:
            return True
        if not is_size_key(key):  # a number of heads, which no shape shows
            path = key[: key.rfind(".") + 1]
            widths = [self._get_setting_values(path + width_key) for width_key in _WIDTH_KEYS]
            return self.has_resized_tensors and any(width[0] != width[1] for width in widths)
        return self.has_resized_tensors or (
            _has_tensor_dimension_of_size(self.destination, first)
            and _has_tensor_dimension_of_size(self.source, second)
        )

    def _has_permuted_labels(self) -> bool:
        first, second = ((index.config or {}).get("id2label") for index in (self.destination, self.source))
        if not isinstance(first, dict) or not isinstance(second, dict) or first == second:
            return False
        has_same_labels = sorted(map(str, first.values())) == sorted(map(str, second.values()))
        return has_same_labels and any(map(is_classifier_tensor, self.names))


def get_model_class(config: Mapping[str, Any]) -> Any:
    return next((config[key] for key in _CLASS_KEYS if key in config), None)


def _has_tensor_dimension_of_size(index: Index, size: object) -> bool:
    return any(size in shape for shape in index.shapes.values())


def _normalize_settings(config: Mapping[str, Any], prefix: str) -> dict[str, Setting]:
    """Return the settings of `config` by `prefix` plus dotted key. RoPE keys are renamed as in transformers 5."""
    normalized = {}
    for key, value in flatten_settings(config).items():
        new_key = key if _ROPE_SECTION in key else _OLD_ROPE_KEY.sub(f"{_ROPE_SECTION}.", key, count=1)
        new_key = new_key.replace(f"{_ROPE_SECTION}.type", f"{_ROPE_SECTION}.rope_type")
        normalized[prefix + new_key] = Setting(prefix + key, "default" if value == "mrope" else value)
    for key in list(normalized):
        if key.endswith(f"{_ROPE_SECTION}.rope_theta"):
            type_key = key.removesuffix("theta") + "type"
            normalized.setdefault(type_key, Setting(type_key, "default"))
    return normalized
