"""`extract-lora`: the difference between a fine-tune and its base, as a peft adapter."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from ckptsurgeon.contents.approximation import AdapterExtracted, Approximated
from ckptsurgeon.contents.changes import Change
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.input_mismatch import InputMismatch
from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.edits.lora.factorization import Factorizer
from ckptsurgeon.edits.lora.factors import FactorPair, stack_expert_factors
from ckptsurgeon.edits.lora.fine_tune import FineTunePair
from ckptsurgeon.edits.lora.layer_plan import LayerPlan, get_owner_module, plan_layers
from ckptsurgeon.edits.merging.config_differences import ConfigComparison
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.libraries import peft_api, transformers_api
from ckptsurgeon.libraries.peft_layers import LayerKind
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor
from ckptsurgeon.text import truncate_middle

# For any other task type, peft requires the head in `modules_to_save`, even if it is unchanged.
_TASK_TYPES = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_OUTPUT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "id2label")
_MAX_SETTING_LENGTH = 80  # characters of a config value in the report
_HUB_REPOSITORY = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?")


def extract_lora(pair: FineTunePair, rank: int) -> Index:
    """Return the adapter that turns the base of `pair` into its fine-tune, with lazy factors of at most `rank`."""
    if not isinstance(rank, Integral) or rank < 1:
        raise SurgeryError(f"rank must be a positive integer, not {rank!r:.80}.")
    changed_names = _find_changed_names(pair)
    plan = plan_layers(pair, [name for name in changed_names if name in pair.selected])
    if not plan.kinds:
        raise _build_no_layers_error(pair, changed_names)
    ranks = {name: min(int(rank), _get_full_rank(pair.tuned[name], kind)) for name, kind in plan.kinds.items()}
    factorizer = Factorizer()
    tensors = _build_adapter_tensors(pair, plan, ranks, factorizer)
    adapter = Index(
        {peft_api.SAVED_PREFIX + name: TensorEntry(data) for name, data in tensors.items()},
        pair.tuned_file.label,
        config=_build_config(pair, plan, ranks),
        checksums=[*pair.tuned_file.checksums, *pair.base_file.checksums],
        report=_build_report(pair, plan, changed_names),
    )
    input_paths = [index.path for index in (pair.tuned_file, pair.base_file) if index.path]
    changes = [AdapterExtracted(input_paths), Approximated(factorizer.compute_shares), *_find_mismatches(pair)]
    return adapter.with_inputs(pair.tuned_file, pair.base_file).with_changes(*changes)


def _find_changed_names(pair: FineTunePair) -> list[str]:
    """Return the names whose values differ from the base's. Rounding to the fine-tune's dtype is no change."""
    comparable = {
        name: (data, cast_lazy_tensor(pair.base[name], data.dtype, name, selector=""))
        for name, data in pair.tuned.items()
        if name in pair.base and pair.base[name].shape == data.shape
    }
    unequal_indices = find_unequal_pairs(list(comparable.values()))
    equal_names = {name for index, name in enumerate(comparable) if index not in unequal_indices}
    return [name for name in pair.tuned if name not in equal_names]


def _build_no_layers_error(pair: FineTunePair, changed_names: Collection[str]) -> SurgeryError:
    inputs = f"{pair.tuned_file.label} and {pair.base_file.label}"
    if not changed_names:
        return SurgeryError(f"{inputs} have the same weights, so there is nothing to extract.")
    return SurgeryError(
        f"peft requires a LoRA on at least one layer, but {inputs} differ in no selected layer that can have one. "
        f"They differ in {format_name_list(changed_names)}.",
        "Select more tensors, or store the changed tensors in full with keep.",
    )


def _get_full_rank(weight: LazyTensor, kind: LayerKind) -> int:
    row_count, *column_sizes = weight.shape[1:] if kind.is_stack else weight.shape
    return min(row_count, math.prod(column_sizes))


def _get_target_name(name: str, kind: LayerKind) -> str:
    """Return the name under which the config refers to the adapted weight `name`."""
    return name if kind.is_target_parameter else get_owner_module(name)


def _build_adapter_tensors(
    pair: FineTunePair, plan: LayerPlan, ranks: Mapping[str, int], factorizer: Factorizer
) -> dict[str, LazyTensor]:
    # peft wraps a module once for each adapted weight, so the first weight's factors are nested deepest.
    wrappers: dict[str, str] = defaultdict(str)
    tensors = {}
    for name, kind in reversed(plan.kinds.items()):
        module = get_owner_module(name)
        factors = _factorize_weight(pair, name, kind, ranks[name], factorizer)
        for letter, data in zip("AB", factors, strict=True):
            leaf = f"lora_embedding_{letter}" if kind is LayerKind.EMBEDDING else f"lora_{letter}.weight"
            tensors[f"{module}.{wrappers[module]}{leaf}"] = data
        wrappers[module] += peft_api.BASE_LAYER
    for name, data in plan.full_tensors.items():
        module, dot, leaf = name.rpartition(".")
        tensors[module + dot + wrappers[module] + leaf] = data
    return dict(sorted(tensors.items()))


def _factorize_weight(pair: FineTunePair, name: str, kind: LayerKind, rank: int, factorizer: Factorizer) -> FactorPair:
    """Return the factors of the weight `name`, in the shapes that peft stores."""
    weights = pair.tuned[name], pair.base[name]
    layer = _get_target_name(name, kind)
    if not kind.is_stack:
        a, b = factorizer.factorize_difference(layer, *weights, rank, transposed=kind.is_transposed)
        kernel_shape = weights[0].shape[2:]
        return FactorPair(
            reshape_lazy_tensor(a, (rank, a.shape[1] // math.prod(kernel_shape), *kernel_shape)),
            reshape_lazy_tensor(b, b.shape + (1,) * len(kernel_shape)),
        )
    matrix_shape = weights[0].shape[1:]
    experts = []
    for start in range(0, weights[0].size, math.prod(matrix_shape)):
        tuned, base = (data.slice_flat(start, matrix_shape) for data in weights)
        experts.append(factorizer.factorize_difference(layer, tuned, base, rank, transposed=kind.is_transposed))
    return stack_expert_factors(experts)


def _build_config(pair: FineTunePair, plan: LayerPlan, ranks: Mapping[str, int]) -> dict[str, Any]:
    """Return the content of `adapter_config.json`. Each alpha equals its rank, so the scaling is 1."""
    parameters = sorted(name for name, kind in plan.kinds.items() if kind.is_target_parameter)
    modules = sorted(get_owner_module(name) for name, kind in plan.kinds.items() if not kind.is_target_parameter)
    is_ambiguous = peft_api.find_ambiguous_names(modules, plan.modules)
    has_biases = any(f"{module}.bias" in plan.full_tensors for module in modules)
    config = {
        "peft_type": "LORA",
        **_describe_base_model(pair),
        "target_modules": "|".join(map(re.escape, modules)) if is_ambiguous else modules,
        "target_parameters": parameters or None,
        "modules_to_save": plan.copied_modules or None,
        "ensure_weight_tying": plan.has_tied_head,
        "bias": "lora_only" if has_biases else "none",
        "fan_in_fan_out": LayerKind.TRANSPOSED_LINEAR in plan.kinds.values(),
        "inference_mode": True,
    }
    target_ranks = {_get_target_name(name, plan.kinds[name]): rank for name, rank in ranks.items()}
    peft_api.set_module_settings(config, target_ranks, target_ranks)
    return config


def _describe_base_model(pair: FineTunePair) -> dict[str, Any]:
    """Return the settings with which peft's `AutoPeftModel` classes load the base."""
    base = pair.base_file
    hub_address = _HUB_REPOSITORY.fullmatch(base.label)
    settings: dict[str, Any] = {"base_model_name_or_path": base.label if base.path and base.directory else None}
    if hub_address:
        settings = {"base_model_name_or_path": hub_address["repository"], "revision": hub_address["revision"]}
    if pair.architecture is None:
        return settings
    model = pair.architecture.model
    if transformers_api.is_pretrained_model(model):
        for task_type in _TASK_TYPES:
            class_name = transformers_api.find_task_class_name({"model_type": model.config.model_type}, task_type)
            if class_name == pair.architecture.name:
                return settings | {"task_type": task_type}
    class_settings = {"base_model_class": pair.architecture.name, "parent_library": type(model).__module__}
    return settings | {"auto_mapping": class_settings}


def _find_mismatches(pair: FineTunePair) -> Sequence[Change]:
    """Return the records of the config settings that differ, which no adapter can express. A save raises them."""
    base = pair.base_file
    tuned = pair.tuned_file
    mismatches = [change for change in (*tuned.changes, *base.changes) if isinstance(change, InputMismatch)]
    if not base.config or not tuned.config:
        return mismatches
    has_resized_tensors = any(pair.base.get(name, data).shape != data.shape for name, data in pair.tuned.items())
    comparison = ConfigComparison(
        base, tuned, base.tensors, compares_depth=True, compares_class=False, has_resized_tensors=has_resized_tensors
    )
    differences = list(comparison.find_differences().values())
    return [*mismatches, InputMismatch(base.label, tuned.label, {}, differences)]


def _build_report(pair: FineTunePair, plan: LayerPlan, changed_names: Collection[str]) -> Report:
    report = Report(unused=pair.unused)
    report.skipped = {name: "changed, but not selected" for name in changed_names if name not in pair.selected}
    for name, data in plan.full_tensors.items():
        if pair.base.get(name, data).shape != data.shape:
            report.reshaped[name] = (pair.base[name].shape, data.shape)
    if report.reshaped:
        report.notes.append(
            "before loading the adapter, give the base these shapes, as with resize_token_embeddings or num_labels"
        )
    tied_names = [name for name in plan.full_tensors if name in pair.ties and name not in report.reshaped]
    if tied_names:
        report.notes.append(
            f"tied weights are stored in full, since peft would merge their LoRA once for each name: "
            f"{format_name_list(tied_names)}. To omit their changes, use {format_option('exclude', 'SELECTOR')}"
        )
    if plan.overwritten_names:
        report.notes.append(
            f"loading the adapter overwrites these tensors of the base: {format_name_list(plan.overwritten_names)}"
        )
    settings = _find_omitted_settings(pair.tuned_file.config or {}, pair.base_file.config or {})
    if settings:
        report.notes.append(
            f"an adapter cannot store these settings of the fine-tune, so set them in the base: {', '.join(settings)}"
        )
    if pair.architecture is None:
        report.notes.append(
            "the layer classes are unknown, so matrices are adapted through target_parameters, and convolutions are "
            "assumed to be torch's, with one group. For ordinary LoRA layers, pass a directory or a model as the base"
        )
    return report


def _find_omitted_settings(tuned_config: Mapping[str, Any], base_config: Mapping[str, Any]) -> list[str]:
    """Describe the token ids and labels that the fine-tune changed. With the base's, generation may never stop."""
    return [
        f"{key} = {truncate_middle(json.dumps(tuned_config[key]), _MAX_SETTING_LENGTH)}"
        for key in _OUTPUT_SETTINGS
        if tuned_config.get(key) not in (None, base_config.get(key))
    ]
