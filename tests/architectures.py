"""Every architecture of transformers, with a config that is shrunk until its model builds quickly."""

import copy
import re
import warnings
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_ELEMENTS = 30_000_000
_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "PRETRAINING", "OBJECT_DETECTION")
_DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
_MAX_SIZES = {  # the maximum value of each matching config key
    r"(num|n)_(local_|routed_)?experts$": 12,  # more than 10, whose names no longer sort as their numbers do
    r"experts_per_tok|top_?k$|moe_k$|^n_group$|topk_group": 1,
    r"intermediate|ffn|d_ff|n_inner|mlp_dim|feed_?forward": 48,
    r"vocab_size": 160,
    r"max_(position|seq|source|target)|n_positions": 128,
}
_MAX_WIDTHS = {
    r"hidden_size|hidden_dim|d_model|n_embd|embed_dim|^dim$|embedding_size|projection_dim|lora_rank": 64,
    r"heads?$": 2,
    r"head_dim|d_kv": 32,
}
_CONFIG_OVERRIDES = {  # for the configs whose defaults do not build
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 1},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 6, 4]}}},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}


def list_model_types():
    return sorted(set(modeling_auto.MODEL_MAPPING_NAMES).union(*map(_get_class_names, _HEADS)))


def _get_class_names(head):
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")


def _get_model_class(kind):
    """Return the model class for `kind`. A class with a head is preferred, since it is trained and has the ties."""
    name = next(
        names[kind] for names in (*map(_get_class_names, _HEADS), modeling_auto.MODEL_MAPPING_NAMES) if kind in names
    )
    return getattr(transformers, name if isinstance(name, str) else name[0])


def _shrink_config(config, limits, depth):
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink_config(value, limits, depth)
        elif type(value) is int and key.endswith("_token_id") and "vocab_size" in limits:
            setattr(config, key, min(value, 3))
        elif type(value) is int and _DEPTH.search(key) and value > depth:
            for other_key, item in list(vars(config).items()):
                if isinstance(item, list) and len(item) == value:
                    setattr(config, other_key, item[:depth])
            setattr(config, key, depth)
        elif type(value) is int:
            setattr(config, key, min([value, *(limit for pattern, limit in limits.items() if re.search(pattern, key))]))


def _iter_configs(kind, model_class):
    """Yield configs from the smallest to the original, since some architectures have interdependent sizes."""
    no_vocabulary = {pattern: limit for pattern, limit in _MAX_SIZES.items() if pattern != "vocab_size"}
    for limits in (_MAX_SIZES | _MAX_WIDTHS, no_vocabulary | _MAX_WIDTHS, _MAX_SIZES, {}):
        for depth in (4, 2, 1000):
            with suppress(Exception):
                config = model_class.config_class(**copy.deepcopy(_CONFIG_OVERRIDES.get(kind, {})))
                _shrink_config(config, limits, depth)
                yield type(config).from_dict(config.to_dict(), attn_implementation="eager")


def find_model_factory(kind):
    """Return a function that builds a small model of this `kind`, or None if no config builds."""
    with warnings.catch_warnings(), suppress(ImportError, AttributeError):
        warnings.simplefilter("ignore")
        model_class = _get_model_class(kind)
        for config in _iter_configs(kind, model_class):
            with suppress(Exception):
                with torch.device("meta"):
                    state = model_class(config).state_dict()
                if 0 < sum(tensor.numel() for tensor in state.values()) <= MAX_ELEMENTS:
                    model_class(config)
                    return lambda config=config: model_class(config)
    return None


def has_same_distribution(first, second):
    """Whether `first` and `second` may be samples of one distribution, by the Kolmogorov-Smirnov test."""
    step = first.numel() // 20_000 | 1
    first, second = (item.detach().flatten()[::step].double().sort().values for item in (first, second))
    if len(first) < 2 or torch.allclose(first, second):
        return True
    if first[0] == first[-1] or second[0] == second[-1]:
        return False
    points = torch.cat([first, second])
    distance = (
        (torch.searchsorted(first, points, right=True) - torch.searchsorted(second, points, right=True)).abs().max()
    )
    return bool(distance / len(first) < 3.2 * (2 / len(first)) ** 0.5)  # exceeded by chance about once in 10**9
