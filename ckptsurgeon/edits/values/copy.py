"""The copy command, which overwrites tensors with values from another checkpoint."""

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.components import get_component_index, with_component_config
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.merging.input_differences import ComponentPair, InputKind, pair_components, record_input_mismatch
from ckptsurgeon.edits.selection import find_special_tensors, without_training_state
from ckptsurgeon.edits.value_transfer.options import LoadOptions
from ckptsurgeon.edits.value_transfer.planning import TransferPlan, plan_transfer
from ckptsurgeon.edits.vocabulary.alignment import TokenAligner
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.libraries.peft_api import SAVED_PREFIX, get_lora_scaling
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.names.selectors import Selection
lazy from ckptsurgeon.edits.merging.config_differences import get_model_class

# These keys describe how the tensors are stored, or the origin of a config. A copy does not change them.
_STORAGE_KEYS = (
    "dtype", "torch_dtype", "quantization_config", "_name_or_path", "_diffusers_version", "transformers_version",
)  # fmt: skip


def copy_tensors(index: Index, source: Index, selection: Selection, options: LoadOptions) -> Index:
    selection = without_training_state(index, selection, with_counters=True)
    aligner = TokenAligner.build_for_checkpoints(index, source)
    plan = plan_transfer(source, index.as_destination(), selection, options, align_rows=aligner.align_rows)
    if "peft_type" in (index.config or {}) and "peft_type" in (source.config or {}):
        _validate_same_scaling(index, plan)
    _validate_same_encoding(index, plan)
    plan.report.skipped.update(dict.fromkeys(find_special_tensors(index, selection.selected), "not a plain tensor"))
    index = index.with_exclusions(selection, changes_values=True).with_inputs(source)
    index = index.with_data(plan.convert_value_dtypes(), ValueChange.REPLACED).with_report(plan.report)
    if index.config:
        for pair in pair_components(index, plan):
            index = _copy_component_config(index, plan, pair)
    return record_input_mismatch(index, plan, selection.selected, InputKind.DONOR)


def _validate_same_encoding(index: Index, plan: TransferPlan) -> None:
    """Raise if the destination would decode copied quantization codes differently from the source."""
    for weight in index.roles.quantized.find_weights_by_codes(plan.values):
        source_weight = plan.source.roles.quantized.get(plan.matching.sources.get(weight.codes, ""))
        if source_weight is None or source_weight.problem == weight.problem:
            continue
        raise SurgeryError(
            f"{escape_control_characters(weight.codes)} may be encoded differently in {index.label} and in "
            f"{plan.original_source.label}: "
            f"in {index.label if weight.problem else plan.original_source.label}, "
            f"{weight.problem or source_weight.problem}.",
            "Copy between the unquantized models, and quantize the result.",
        )


def _copy_component_config(index: Index, plan: TransferPlan, pair: ComponentPair) -> Index:
    """Copy the source's config to the pipeline component of `pair`, if a model of its class replaces all tensors."""
    prefix = pair.destination.prefix
    destination = get_component_index(index, prefix)
    source = get_component_index(plan.original_source, pair.source.prefix)
    if not prefix or not destination.config or not source.config or destination.shapes != source.shapes:
        return index
    if len(pair.names) < len(destination.tensors):
        return index
    if get_model_class(destination.config) != get_model_class(source.config):
        return index
    config = {key: value for key, value in source.config.items() if key not in _STORAGE_KEYS}
    config |= {key: value for key, value in destination.config.items() if key in _STORAGE_KEYS}
    if config == destination.config:
        return index
    note = f"the config of {prefix[:-1]} is replaced with the config of {source.label}"
    return with_component_config(index, prefix, config).with_report(Report(notes=[note]))


def _validate_same_scaling(index: Index, plan: TransferPlan) -> None:
    """Raise if the destination's adapter config scales a copied LoRA factor differently from the source's."""
    for name in plan.values:
        factor = parse_lora_factor_name(name)
        source_factor = parse_lora_factor_name(plan.matching.sources[name])
        if factor is None or source_factor is None:
            continue
        rank = index.shapes[name][1 if factor.letter == "B" else 0]
        scaling = get_lora_scaling(index.config or {}, factor.module.removeprefix(SAVED_PREFIX), rank)
        source_scaling = get_lora_scaling(
            plan.source.config or {}, source_factor.module.removeprefix(SAVED_PREFIX), rank
        )
        if scaling != source_scaling:
            raise SurgeryError(
                f"{plan.source.label} scales {escape_control_characters(source_factor.module)} by {source_scaling:g}, "
                f"and {index.label} by {scaling:g}.",
                "Set both adapters to the same scaling first, "
                f"as with {format_step('set', 'config.lora_alpha', 'ALPHA')}.",
            )
