"""Finds the tensors of a model that have a row for each token."""

from collections.abc import Callable, Collection
from typing import Any

from ckptsurgeon.contents.config.keys import find_vocabulary_sizes, flatten_settings, is_size_key
from ckptsurgeon.contents.index import Index
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.names.conventions import is_token_embedding
lazy from ckptsurgeon.contents.config.architecture import build_variant, try_build_architecture

VOCABULARY_SIZE_KEY = "vocab_size"


def find_input_embeddings(model: Index) -> list[str]:
    """Find the token embedding tensors of `model` through its library, or else by conventional names."""
    conventional = [name for name, shape in model.shapes.items() if is_token_embedding(name) and len(shape) == 2]
    return _find_module_tensors(model, transformers_api.get_token_embedding) or conventional


def _find_module_tensors(model: Index, get_module: Callable[[Any], Any]) -> list[str]:
    """Find the tensors of the submodule that `get_module` selects. Empty if the model cannot be built."""
    architecture = try_build_architecture(model)
    if architecture is None:
        return []
    return architecture.find_stored_parameters(model.shapes, get_module(architecture.model))


def has_token_tensor_name(name: str) -> bool:
    return is_token_embedding(name) or name.endswith(("lm_head.weight", "lm_head.bias"))


def find_vocabulary_size(model: Index) -> int | None:
    """Return the size of the vocabulary that the tokenizer of `model` produces ids for, or None if there is none."""
    sizes = set(find_vocabulary_sizes(model.config or {}).values())
    if len(sizes) == 1:
        return sizes.pop()
    names = find_input_embeddings(model) if sizes else filter(has_token_tensor_name, model.shapes)
    return next((model.shapes[name][0] for name in names if model.shapes[name]), None)


def find_token_dims(model: Index) -> dict[str, int]:
    """Map each tensor of `model` that has a row for each token to the dimension of those rows.

    The model is built only if a tensor with an unconventional name has a dimension of the vocabulary's size.
    """
    size = find_vocabulary_size(model)
    if size is None:
        return {}
    other_sizes = set(find_vocabulary_sizes(model.config or {}).values()) - {size}
    # An embedding may have further rows, for tokens that the head never predicts.
    conventional = {
        name: 0
        for name, shape in model.shapes.items()
        if has_token_tensor_name(name) and shape and shape[0] >= size and shape[0] not in other_sizes
    }
    candidates = {name: shape.index(size) for name, shape in model.shapes.items() if size in shape}
    if candidates.keys() <= conventional.keys():
        return conventional
    modules = _find_token_modules(model, size)
    if modules is not None:
        candidates = {name: dim for name, dim in candidates.items() if name.rpartition(".")[0] in modules}
    elif _is_size_of_other_axis(model, size):
        candidates = {}
    return candidates | conventional


def _find_token_modules(model: Index, size: int) -> Collection[str] | None:
    """Find the stored modules whose tensors grow with the vocabulary's `size`. None if the model cannot be built."""
    architecture = try_build_architecture(model)
    keys = [key for key, value in find_vocabulary_sizes(model.config or {}).items() if value == size]
    larger = architecture and build_variant(model, dict.fromkeys(keys, size + 1))
    if architecture is None or larger is None:
        return None
    return {name.rpartition(".")[0] for name in architecture.find_resized_tensors(model.shapes, larger)}


def _is_size_of_other_axis(model: Index, size: int) -> bool:
    settings = flatten_settings(model.config or {})
    return any(value == size and is_size_key(key) and "vocab" not in key for key, value in settings.items())
