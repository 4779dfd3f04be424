"""How llama.cpp's converter changes the weights of each architecture when it writes a GGUF file."""

import re
from collections.abc import Iterable, Mapping

from ckptsurgeon.text import truncate_middle

FORMAT_NAME = "GGUF"
QUANTIZATION_KEYS = ("general.file_type", "general.quantization_version")  # in the metadata

_ARCHITECTURE_KEY = "general.architecture"
_INTERLEAVED_ARCHITECTURE = "llama"  # also Mistral, Mixtral and SmolLM2
_UNCHANGED_ARCHITECTURES = ("phi3", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "stablelm", "starcoder2")
_INTERLEAVED_NAME = re.compile(r"blk\.[0-9]+\.attn_([qk])\.(?:weight|bias)")
_LAYER_NAME = re.compile(r"(?:^|\.)blk\.[0-9]+\.")


def has_llama_cpp_names(names: Iterable[str]) -> bool:
    """Whether `names` are llama.cpp's. Diffusion models in GGUF files keep their own names and values."""
    return any(map(_LAYER_NAME.search, names))


def get_interleaved_head_count(metadata: Mapping[str, str], name: str) -> int | None:
    """Return the number of heads of the tensor `name`, if the file interleaves the two halves of each head's rows.

    llama.cpp's rotary embedding rotates adjacent rows, whereas transformers pairs a head's first half with its second.
    """
    match = _INTERLEAVED_NAME.fullmatch(name)
    return _get_head_counts(metadata).get(match[1]) if match else None


def describe_unknown_layout(metadata: Mapping[str, str], names: Iterable[str]) -> str | None:
    """Return the reason why the tensors `names` may differ from those of the original model, or None."""
    architecture = metadata.get(_ARCHITECTURE_KEY, "")
    is_known = architecture in _UNCHANGED_ARCHITECTURES or _get_head_counts(metadata)
    if is_known or not has_llama_cpp_names(names):
        return None
    return (
        f"the tensors of the architecture {truncate_middle(architecture, 50)!r} are read as llama.cpp stores them, "
        "which may be with reordered rows or shifted norms"
    )


def _get_head_counts(metadata: Mapping[str, str]) -> dict[str, int]:
    """Return the head counts of "q" and "k" for a Llama-style file that declares them, and otherwise an empty dict."""
    if metadata.get(_ARCHITECTURE_KEY) != _INTERLEAVED_ARCHITECTURE:
        return {}
    query_heads = metadata.get("llama.attention.head_count", "")
    texts = {"q": query_heads, "k": metadata.get("llama.attention.head_count_kv", query_heads)}
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", text) for text in texts.values()):
        return {}
    return {projection: int(text) for projection, text in texts.items()}
