"""The model that a peft adapter was trained on: its names, its head, and its config once the adapter is merged."""

import copy
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ckptsurgeon.contents.components import get_component_index, iter_config_sections
from ckptsurgeon.contents.config.architecture import try_build_architecture
from ckptsurgeon.contents.config.updates import set_labels, untie_embeddings
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.conversions.loaded_checkpoint import LoadedCheckpoint
from ckptsurgeon.edits.lora.adapter import Adapter
from ckptsurgeon.edits.lora.targets import MergeTargets, find_adapter_targets
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import peft_api, transformers_api
from ckptsurgeon.names.conventions import is_classifier_tensor, is_token_embedding
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_DEFAULT_LABEL_COUNT = 2  # transformers' default for a config without `id2label`


class ResolvedBase(NamedTuple):
    file: Index  # with the class of the adapter's model in its config
    targets: MergeTargets
    loaded: LoadedCheckpoint | None = None  # set if `targets` uses the model's names rather than the file's


def resolve_base_model(index: Index, adapter: Adapter) -> ResolvedBase:
    """Find the adapter's targets by the file's names if all match. Otherwise use transformers, which takes seconds.

    `modules_to_save` also needs transformers, because a file does not show the ties that its config creates.
    """
    saved_copies = [name for name in adapter.full_tensors if peft_api.is_in_modules_to_save(adapter.config, name)]
    if not adapter.config.get("target_parameters") and not saved_copies:
        with suppress(SurgeryError):
            targets = find_adapter_targets(index, adapter, is_ordered=index.has_saved_order)
            if targets.is_direct_match:
                return ResolvedBase(index, targets)
    base = _resolve_base_with_transformers(index, adapter)
    if base is None:
        targets = find_adapter_targets(index, adapter, is_ordered=index.has_saved_order)
        _validate_no_implicit_tie(index, saved_copies)
        return ResolvedBase(index, targets)
    if base.targets.is_direct_match:
        return base
    # The adapter may have been trained with a head that the base was saved without.
    config = index.config or {}
    task_type = adapter.config.get("task_type")
    class_name = peft_api.get_model_class_name(adapter.config) or transformers_api.find_task_class_name(
        config, task_type
    )
    if not class_name:
        return base
    return (
        _resolve_base_with_transformers(index.with_changes(config={**config, "architectures": [class_name]}), adapter)
        or base
    )


def _resolve_base_with_transformers(index: Index, adapter: Adapter) -> ResolvedBase | None:
    architecture = try_build_architecture(get_component_index(index, ""))
    if architecture is None:
        return None
    loaded = LoadedCheckpoint(index, architecture)
    return ResolvedBase(index, find_adapter_targets(loaded.index, adapter, is_ordered=True), loaded)


def _validate_no_implicit_tie(index: Index, saved_copies: Collection[str]) -> None:
    """Reject replacing an embedding that may also be the head, which would have to retain the old values."""
    names = (*index.tensors, *saved_copies)
    has_head = any(re.search(r"(head|embed_out|decoder|output)\.weight$", name) for name in names)
    embeddings = [name for name in saved_copies if is_token_embedding(name)]
    if embeddings and not has_head:
        raise SurgeryError(
            f"The adapter replaces {escape_control_characters(embeddings[0])}, "
            f"which may also be the head that {index.label} omits.",
            "Pass the model's directory, with transformers installed.",
        )


def build_merged_config(index: Index, values: Mapping[str, LazyTensor], is_untied: bool) -> Mapping[str, Any] | None:
    """Return the config of `index`, with its tie setting, vocabulary size and label count updated for `values`."""
    if index.config is None:
        return None
    old_shapes = {name: index.tensors[name].data.shape for name in values if name in index.tensors}
    config = copy.deepcopy(dict(index.config))
    if is_untied:
        untie_embeddings(config)
    _update_vocab_size(config, old_shapes, values)
    _update_label_count(config, old_shapes, values)
    return config


def _update_vocab_size(
    config: dict[str, Any], old_shapes: Mapping[str, Shape], values: Mapping[str, LazyTensor]
) -> None:
    new_row_counts = {
        old_shape[0]: values[name].shape[0]
        for name, old_shape in old_shapes.items()
        if len(old_shape) == 2 and old_shape != values[name].shape
    }
    for _, section in iter_config_sections(config):
        vocab_size = section.get("vocab_size")
        if type(vocab_size) is int and vocab_size in new_row_counts:
            section["vocab_size"] = new_row_counts[vocab_size]


def _update_label_count(
    config: dict[str, Any], old_shapes: Mapping[str, Shape], values: Mapping[str, LazyTensor]
) -> None:
    for name, data in values.items():
        if is_classifier_tensor(name) and data.shape and old_shapes.get(name) != data.shape:
            old_label_count = len(config.get("id2label") or ()) or _DEFAULT_LABEL_COUNT
            if data.shape[0] != old_label_count:
                set_labels(config, [None] * data.shape[0])  # an adapter does not save the label names
            return
