"""Classifies the keys of a config by name, without its library."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptsurgeon.contents.components import iter_config_sections

_COUNT_KEY = re.compile(r"(\w+_)?(n|num)_(\w*_)?(layer|block|expert)s?|((en|de)coder_)?layers|(\w+_)?depth")
_NOT_PER_LAYER_KEY = re.compile(
    r"token|architectures|mean|std|conv|tdnn|^out_|resolution|pinpoints|image|patch|rope_section"
    r"|axes|rope_dim|rope_scale|scale_factor|tile|buckets|max_size|partition|nabla"  # these have one item for each axis
)
_LAYER_NUMBERS_KEY = re.compile(r"\w*(layers|layer_ids|idxs|layer_indices|indexes)")
LAYER_OVERRIDES = "per_layer_config"  # maps a layer number to the settings of that layer
_PER_LAYER_FLAG_KEYS = ("no_rope_layers",)  # named like a list of layer numbers, but contains one flag per layer
_MODALITY_PATTERNS = {"vision": "vis|image", "audio": "audio|speech"}


class Tower(NamedTuple):
    """A submodel of a multimodal or encoder-decoder model."""

    modality: str  # "vision", "audio" or ""
    side: str  # "encoder", "decoder" or ""


def flatten_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return all values of `config` except dicts, by dotted key."""
    return {
        path + key: value
        for path, section in iter_config_sections(config)
        for key, value in section.items()
        if not isinstance(value, dict)
    }


def find_module_counts(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the numbers of layers and of experts, by dotted key."""
    return {
        key: value
        for key, value in flatten_settings(config).items()
        if type(value) is int and _COUNT_KEY.fullmatch(key.rpartition(".")[2])
    }


def is_expert_count_key(key: str) -> bool:
    return re.search(r"(num|n)_(local_|routed_)?experts$", key) is not None


def find_vocabulary_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    return {
        key: value
        for key, value in flatten_settings(config).items()
        if type(value) is int and key.rpartition(".")[2] == "vocab_size"
    }


def declares_model_class(config: Mapping[str, Any] | None) -> bool:
    """Whether `config` specifies a model class. Otherwise only the base model can be built, without a head."""
    return any(map((config or {}).get, ("architectures", "_class_name")))


def is_layer_number_list(key: str, value: object, layer_count: int) -> bool:
    """Whether the setting `key` with `value` is a list of layer numbers, as `mlp_only_layers` is."""
    return (
        isinstance(value, list)
        and key not in _PER_LAYER_FLAG_KEYS
        and _LAYER_NUMBERS_KEY.fullmatch(key) is not None
        and all(type(number) is int and 0 <= number < layer_count for number in value)
        and value == sorted(set(value))
    )


def is_per_layer_setting(key: str, value: object, layer_count: int) -> bool:
    """Whether the setting `key` with `value` has one item per layer, as `layer_types` does."""
    return isinstance(value, list) and len(value) == layer_count and not _NOT_PER_LAYER_KEY.search(key)


def is_size_key(key: str) -> bool:
    return re.search(r"size|dim|embd|channels|features|(^|\.)d_", key) is not None


def is_token_id_key(key: str) -> bool:
    return key.endswith(("_token_id", "_token_index"))


def infer_tower(name: str) -> Tower:
    """Infer the submodel from `name`, which is a config key or the prefix of a list of layers."""
    modality = next((modality for modality, pattern in _MODALITY_PATTERNS.items() if re.search(pattern, name)), "")
    side = next((side for side in ("decoder", "encoder") if side in name), "")
    return Tower(modality, side)
