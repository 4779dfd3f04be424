"""Classifies and normalizes tensor names by the naming conventions of torch and related libraries."""

import re
from collections.abc import Collection
from typing import NamedTuple

_WRAPPER = r"module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
_WRAPPER_SEGMENTS = re.compile(rf"(?:^|(?<=\.))(?:{_WRAPPER}|base_layer|modules_to_save\.[^.]+)\.")
_WEIGHT_NORM = re.compile(r"(?:^|(?<=\.))parametrizations\.([^.]+)\.original([01])$")
_LEGACY_LEAF_NAMES = {"gamma": "weight", "beta": "bias"}
_OPTIMIZER_STATE = re.compile(r"(?:^|\.)state\.[^=]+\.(?:exp_avg\w*|momentum_buffer|square_avg|sum|step)$")
_MASTER_COPIES = re.compile(
    r"(?:^|\.)(?:single_partition_of_fp32_groups|fp32_flat_groups|fp32_groups_flat|fp32_from_fp16\w*|slow_state)\."
)
_LORA_FACTOR = re.compile(
    r"(?P<module>.+?)(?:\.lora_(?:embedding_)?(?P<letter>[AB])|[._]lora(?:_linear_layer)?[._](?P<direction>down|up))"
    r"(?P<adapter>\.(?!weight$|bias$)[^.]+)?(?:\.weight)?"
)

BUFFER_NAMES = frozenset(
    {"running_mean", "running_var", "num_batches_tracked", "inv_freq", "masked_bias", "weight_mask", "bias_mask"}
)
"""The last segments of well-known buffers. A state_dict does not record which of its tensors were parameters."""


def canonicalize_name(name: str) -> str:
    """Return the canonical form that `name` shares with all its aliases.

    The segments that wrappers and PEFT add are removed. `gamma` and `beta` become `weight` and `bias`, and the
    parametrizations of weight norm become `weight_g` and `weight_v`.
    """
    name = _WRAPPER_SEGMENTS.sub("", name)
    if name[-1:] in "01":
        return _WEIGHT_NORM.sub(_format_legacy_weight_norm_name, name)
    module, dot, leaf = name.rpartition(".")
    return module + dot + _LEGACY_LEAF_NAMES.get(leaf, leaf)


def _format_legacy_weight_norm_name(match: re.Match[str]) -> str:
    attribute, original_index = match.groups()
    return f"{attribute}_g" if original_index == "0" else f"{attribute}_v"


def remove_wrapper_segments(name: str) -> str:
    return re.sub(rf"(?:^|(?<=\.))(?:{_WRAPPER})\.", "", name)


def get_unpruned_name(name: str, names: Collection[str]) -> str | None:
    """Return the name before pruning, such as `weight` for `weight_orig`, or None if the tensor is not pruned.

    Spectral norm also uses `weight_orig`, so `names` must contain `weight_mask` too.
    """
    unpruned_name = name.removesuffix("_orig")
    return unpruned_name if unpruned_name != name and unpruned_name + "_mask" in names else None


def get_skip_reason(name: str, names: Collection[str]) -> str | None:
    """Return the reason why a source may omit the tensor `name`, or None if the tensor is required."""
    if name.rpartition(".")[2] == "num_batches_tracked":
        return "a counter that the source lacks"
    if name.endswith("_mask") and name.removesuffix("_mask") + "_orig" in names:
        return "a pruning mask that the source lacks"
    return None


def is_optimizer_state_name(name: str) -> bool:
    return ("state." in name and _OPTIMIZER_STATE.search(name) is not None) or is_master_weight_name(name)


def is_master_weight_name(name: str) -> bool:
    """Whether `name` denotes the float32 master weights that DeepSpeed, Megatron or Lookahead store separately."""
    return ("fp32" in name or "slow" in name) and _MASTER_COPIES.search(name) is not None


class LoraFactorName(NamedTuple):
    """The parsed name of one of the two matrices of a LoRA. The rank is A's row count and B's column count."""

    module: str
    letter: str  # "A" or "B"
    adapter: str  # the adapter's segment in a live model, with its leading dot; empty in a saved adapter


def parse_lora_factor_name(name: str) -> LoraFactorName | None:
    """Parse a LoRA factor name as peft, diffusers or kohya's scripts save it. Return None for any other `name`."""
    match = _LORA_FACTOR.fullmatch(name)
    if match is None:
        return None
    letter = match["letter"] or ("B" if match["direction"] == "up" else "A")
    return LoraFactorName(match["module"], letter, match["adapter"] or "")


def is_classifier_tensor(name: str) -> bool:
    """Whether `name` is in the output layer of a transformers model, which has one row per label."""
    pattern = r"(?:^|\.)(?:classifier(?:\.[0-9]+)?|score|\w*classif\w*\.out_proj)\.(?:weight|bias)$"
    return re.search(pattern, name) is not None


def is_token_embedding(name: str) -> bool:
    """Whether `name` is the input embedding of a transformers model, which has one row per token."""
    return re.search(r"(?:embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared)\.weight$", name) is not None
