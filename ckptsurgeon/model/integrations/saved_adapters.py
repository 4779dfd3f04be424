"""Loading a saved peft adapter, which contains no base weights, into a model that has a matching adapter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.model.integrations.library_aliases import LiveAdapter, find_live_adapters
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.conventions import canonicalize_name, is_token_embedding
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.tensors.lazy import LazyTensor

_USE_PEFT = "Build the model from the adapter's own config, with PeftModel.from_pretrained."


def narrow_selection_to_adapter(
    view: ModelView, transfer: TransferPlan, selection: Selection, *, is_selected: bool
) -> Selection:
    """If `transfer.source` is an adapter, validate it against `view`, and drop the base weights from `selection`.

    `is_selected` means that the user passed a selector, in which case `selection` is returned unchanged.
    """
    adapters = find_live_adapters(view)
    if not adapters:
        return selection
    matched_sources = {
        name: source_name for name, source_name in transfer.matching.sources.items() if name in selection.selected
    }
    _validate_source_not_merged(transfer.source, matched_sources)
    for adapter in adapters:
        _validate_residual_base(adapter, transfer, matched_sources)
    saved_config = peft_api.get_saved_config(transfer.source.config, transfer.source.metadata)
    targets = [adapter for adapter in adapters if not matched_sources.keys().isdisjoint(adapter.names)]
    if saved_config:
        for adapter in targets or _select_first_active_adapter(adapters):
            _validate_adapter_config(adapter, saved_config, transfer, matched_sources)
    if is_selected:
        return selection
    if saved_config:
        _validate_all_tensors_used(transfer, matched_sources)
        return _restrict_selection(selection, matched_sources.keys() | _find_adapter_parameters(targets, transfer))
    if targets:
        return _exclude_frozen_base(view, transfer, selection, targets, matched_sources)
    return selection


def _select_first_active_adapter(adapters: Sequence[LiveAdapter]) -> list[LiveAdapter]:
    return [adapter for adapter in adapters if adapter.is_active][:1]


def _find_adapter_parameters(adapters: Sequence[LiveAdapter], transfer: TransferPlan) -> set[str]:
    destination = transfer.destination
    names = (name for adapter in adapters for name in adapter.names)
    return {name for name in names if name in destination.tensors and destination.is_parameter(name)}


def _restrict_selection(selection: Selection, names: Collection[str]) -> Selection:
    return Selection({name: kind for name, kind in selection.selected.items() if name in names}, selection.excluded)


def _exclude_frozen_base(
    view: ModelView,
    transfer: TransferPlan,
    selection: Selection,
    targets: Sequence[LiveAdapter],
    matched_sources: Mapping[str, str],
) -> Selection:
    """Remove from `selection` the frozen tensors that the source lacks, if it is an adapter without a config.

    The source counts as an adapter if its only frozen parameters are the embeddings and head that peft may save.
    """
    destination = transfer.destination
    root_prefixes = tuple(adapter.prefix for adapter in targets)
    trained = _find_trainable_names(view) | _find_adapter_parameters(targets, transfer)
    frozen = {name for name in destination.tensors if name.startswith(root_prefixes) and name not in trained}
    ties = destination.get_ties()
    for name in frozen & matched_sources.keys():
        if destination.is_parameter(name) and not _is_embedding_or_head(ties.get_group(name)):
            return selection
    return _restrict_selection(selection, selection.selected.keys() - (frozen - matched_sources.keys()))


def _validate_source_not_merged(source: Index, matched_sources: Collection[str]) -> None:
    if not source.has_merged_adapters:
        return
    base_names = [name for name in matched_sources if peft_api.BASE_LAYER in name]
    if base_names:
        raise SurgeryError(
            f"The adapter of {source.label} is merged into {format_name_list(base_names, 2)}, "
            "so the model would apply it twice.",
            "Call unmerge_adapter() on the source first, or restore the snapshot instead of loading it.",
        )


def _validate_residual_base(adapter: LiveAdapter, transfer: TransferPlan, matched_sources: Mapping[str, str]) -> None:
    """Raise if `transfer` replaces base weights from which `adapter` was subtracted, but not `adapter` itself."""
    method = peft_api.get_residual_init(adapter.config)
    if method is None:
        return
    adapted_layers = {
        _get_layer_prefix(name) for name in adapter.names if ".lora_" in name and name not in matched_sources
    }
    changed = []
    for layer in sorted(adapted_layers):
        name = f"{layer}{peft_api.BASE_LAYER}weight"
        if name in matched_sources and not _has_current_values(
            transfer.source.tensors[matched_sources[name]].data, transfer.destination.tensors[name]
        ):
            changed.append(name)
    if changed:
        raise SurgeryError(
            f"The model's adapter uses init_lora_weights={method!r}, "
            f"so {format_name_list(changed, 2)} must contain the base weight minus the adapter's initial value. "
            f"The base weights of {transfer.source.label} would produce incorrect outputs.",
            "Load into the base model before get_peft_model. If the source already contains the residual weights, "
            "first set init_lora_weights to True in model.peft_config.",
        )


def _get_layer_prefix(adapter_tensor_name: str) -> str:
    return adapter_tensor_name.rpartition(".lora_")[0] + "."


def _has_current_values(source: LazyTensor, current: LazyTensor) -> bool:
    is_meta = current.tensor is not None and current.tensor.is_meta
    return not is_meta and has_same_bytes(source, current)


def _find_trainable_names(view: ModelView) -> set[str]:
    return {name for name, tensor in view.tensors.items() if tensor.requires_grad}


def _is_embedding_or_head(tied_names: Collection[str]) -> bool:
    return any(
        is_token_embedding(name) or name.endswith("lm_head.weight") for name in map(canonicalize_name, tied_names)
    )


def _validate_adapter_config(
    adapter: LiveAdapter, saved_config: Mapping[str, Any], transfer: TransferPlan, matched_sources: Mapping[str, str]
) -> None:
    label = transfer.source.label
    if adapter.config is None:
        return
    difference = peft_api.find_config_mismatch(saved_config, adapter.config)
    if difference:
        key, source_value, model_value = difference
        raise SurgeryError(
            f"{label} was trained with {key}={escape_control_characters(repr(source_value))}, "
            f"but the model's adapter has {model_value!r}, so the same values would produce different outputs.",
            _USE_PEFT,
        )
    if adapter.config.is_prompt_learning and not matched_sources.keys() >= adapter.names.keys():
        raise SurgeryError(
            f"{label} contains only the output of its prompt encoder, but the model requires the encoder's weights.",
            _USE_PEFT,
        )
    copies = (
        name
        for name, source_name in matched_sources.items()
        if peft_api.is_in_modules_to_save(saved_config, source_name)
    )
    base_names = [name for name in copies if peft_api.TRAINED_COPIES not in name]
    if base_names:
        raise SurgeryError(
            f"{label} contains a trained copy of {format_name_list(base_names)}, but the modules_to_save of the "
            "model's adapter does not include it, so the base weights would be overwritten.",
            _USE_PEFT,
        )


def _validate_all_tensors_used(transfer: TransferPlan, matched_sources: Collection[str]) -> None:
    matched = set(transfer.matching.sources.values())
    unused = [name for name in transfer.source.tensors if name not in matched]
    if unused:
        only = (
            format_option("only", suggest_selector(matched_sources, transfer.destination.tensors))
            if matched_sources
            else ""
        )
        raise SurgeryError(
            f"The model's adapter has no tensor for {format_name_list(unused)} of {transfer.source.label}.",
            _USE_PEFT,
            only and f"To load only the matching tensors, pass {only}.",
        )
