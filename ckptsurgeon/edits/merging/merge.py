"""`merge` and `average`: aligning the tensors of several checkpoints by name, and applying a merge method to them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
lazy import secrets

import numpy as np

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.edits.merging.input_differences import InputKind, record_input_mismatch
from ckptsurgeon.edits.merging.methods import METHODS, Operands, merge_linear
from ckptsurgeon.edits.merging.options import normalize_weights, parse_weights, validate_merge_options
from ckptsurgeon.edits.merging.partial_rows import average_partial_rows
from ckptsurgeon.edits.selection import select_float_tensors
from ckptsurgeon.edits.value_transfer.planning import TransferPlan, plan_transfer
from ckptsurgeon.edits.vocabulary.alignment import TokenAligner
from ckptsurgeon.errors import SurgeryError, format_option, is_command_line
from ckptsurgeon.names.conventions import is_token_embedding
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import COMPLEX128, FLOAT64, DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
lazy from ckptsurgeon.edits.lora.concatenation import (
    AdapterSum,
    build_discarded_tensors_error,
    build_factor_blend_error,
    sum_adapters,
)

type _ValuesBySource = Sequence[Mapping[str, LazyTensor]]  # of each other model and then the base, by output name


@dataclass(frozen=True)
class _MergeSettings:
    method: str
    weights: Sequence[float]  # one per model, starting with the edited checkpoint
    base: Index | None
    density: float = 1.0
    seed: int = 0

    @property
    def is_linear(self) -> bool:
        return METHODS[self.method].function is merge_linear

    @property
    def uses_task_vectors(self) -> bool:
        return bool(self.base) and not self.is_linear

    @property
    def is_interpolation(self) -> bool:
        """Whether the method's result is already a linear blend between the models."""
        return self.is_linear and not self.base and min(self.weights) >= 0


def merge_checkpoint_pair(
    index: Index, other: Index, selection: Selection, method: str, weight: float, base: Index | None
) -> Index:
    validate_merge_options("merge", method, base)
    (weight,) = parse_weights([weight], 1)
    return _merge_checkpoints(index, [other], selection, _MergeSettings(method, [1 - weight, weight], base))


def average_checkpoints(
    index: Index,
    other_models: Sequence[Index],
    selection: Selection,
    method: str,
    weights: Sequence[float] | None,
    base: Index | None,
    density: float | None,
    seed: int | None,
) -> Index:
    validate_merge_options("average", method, base, density, seed)
    weights = parse_weights(weights, 1 + len(other_models))
    if base is None:
        weights = normalize_weights(weights)
    notes = []
    if seed is None and "seed" in METHODS[method].optional:
        seed = secrets.randbelow(1 << 32)
        notes.append(
            f"{method} generated a random seed; to reproduce the result, "
            f"pass {'--seed ' if is_command_line.get() else 'seed='}{seed}"
        )
    if method == "ties" and min(weights) < 0:
        raise SurgeryError(
            f"The method ties divides by the weights, so the weight {min(weights):g} would add its fine-tune.",
            f"To subtract a fine-tune, use {format_option('method', 'task-arithmetic')}, "
            "which does not accept a density.",
        )
    terms = [f"{model.label} * {weight:g}" for model, weight in zip([index, *other_models], weights, strict=True)]
    notes.append(f"{method} of {', '.join(terms)}" + (f", from the base {base.label}" if base else ""))
    settings = _MergeSettings(method, weights, base, float(density or 1), int(seed or 0))
    return _merge_checkpoints(index, other_models, selection, settings).with_report(Report(notes=notes))


def _merge_checkpoints(
    index: Index, other_models: Sequence[Index], selection: Selection, settings: _MergeSettings
) -> Index:
    mergeable, report = _select_mergeable_tensors(index, selection)
    sources = [*other_models, settings.base] if settings.base else other_models
    factor_name = next((name for name in mergeable.selected if index.roles[name] is Role.LORA_FACTOR), None)
    if factor_name:
        index, layer_names = _merge_lora_layers(index, sources, mergeable, settings, factor_name)
        other_names = {name: kind for name, kind in mergeable.selected.items() if name not in layer_names}
        mergeable = Selection(other_names, mergeable.excluded)
    merged_values = {}
    if mergeable.selected:
        aligners = [TokenAligner.build_for_checkpoints(index, source) for source in sources]
        transfers = [_align_source(aligner, index, mergeable, report) for aligner in aligners]
        for source_index, source_transfer in enumerate(transfers):
            if not factor_name:
                _validate_no_unmatched_adapter_tensors(index, source_transfer)
            kind = InputKind.PEER if source_index < len(other_models) else InputKind.BASE
            index = record_input_mismatch(index, source_transfer, selection.selected, kind)
        values_by_source = [source_transfer.values for source_transfer in transfers]
        merged_values = _merge_tensors(index, values_by_source, aligners, settings, report)
    index = index.with_exclusions(selection, changes_values=True)
    return index.with_data(merged_values, ValueChange.BLENDED).with_inputs(*sources).with_report(report)


def _select_mergeable_tensors(index: Index, selection: Selection) -> tuple[Selection, Report]:
    """Return the selected tensors that can be merged, and a report of why the rest are skipped."""
    index.roles.quantized.validate_unquantized_names(selection.selected, index.label)
    tensors, skipped = select_float_tensors(index, selection)
    skipped |= {name: "not a plain tensor" for name in selection.selected if _is_unsupported_array(index.entries[name])}
    if not tensors:
        raise SurgeryError(f"There is no floating-point tensor to merge in the selected part of {index.label}.")
    return Selection({name: selection.selected[name] for name in tensors}, selection.excluded), Report(skipped=skipped)


def _is_unsupported_array(entry: TensorEntry | ValueEntry) -> bool:
    """Return whether `entry` is numeric but not a plain tensor, such as a NumPy value or a sparse tensor."""
    is_numpy = isinstance(entry, ValueEntry) and re.match(r"numpy\..*\._", getattr(entry.node, "class_name", ""))
    return bool(is_numpy or getattr(entry, "tensor_kind", None))


def _align_source(aligner: TokenAligner, index: Index, selection: Selection, report: Report) -> TransferPlan:
    """Match the source of `aligner` to the selected names of `index`, and add the resulting notes to `report`."""
    source = aligner.source
    aligned = plan_transfer(source, index.as_destination(), selection, align_rows=aligner.align_rows)
    report.notes += [f"{source.label}: {note}" for note in aligned.report.notes]
    report.skipped |= aligned.report.skipped
    return aligned


def _validate_no_unmatched_adapter_tensors(index: Index, transfer: TransferPlan) -> None:
    source = transfer.original_source
    is_adapter = "peft_type" in (source.config or {})
    names = [name for name in transfer.get_unmatched_shapes() if is_adapter or source.roles[name] is Role.LORA_FACTOR]
    if names:
        raise build_discarded_tensors_error(index.label, source.label, names)


def _list_common_names(values_by_source: _ValuesBySource) -> list[str]:
    """Return the names for which every source has a value. A pruning mask may be missing from some."""
    return [name for name in values_by_source[0] if all(name in values for values in values_by_source)]


def _merge_tensors(
    index: Index,
    values_by_source: _ValuesBySource,
    aligners: Sequence[TokenAligner],
    settings: _MergeSettings,
    report: Report,
) -> dict[str, LazyTensor]:
    """Apply the merge method to the weights that all sources have, and interpolate the buffers."""
    function = METHODS[settings.method].function
    canonical_names = _get_canonical_tied_names(index)  # tied tensors must get the same random mask
    merged_values = {}
    buffer_names = []
    for name in _list_common_names(values_by_source):
        tensors = [index.tensors[name].data, *(values[name] for values in values_by_source)]
        models = tensors[: len(settings.weights)]
        base = tensors[-1] if settings.base else tensors[0]
        random_key = settings.seed, canonical_names.get(name, name)
        operands = Operands(name, models, base, settings.weights, settings.density, random_key)
        if index.roles[name] is Role.WEIGHT or (settings.is_linear and not name.endswith("running_var")):
            merged_values[name] = _apply_merge_method(function, operands)
        else:
            merged_values[name] = _interpolate_buffer(operands, use_uniform_weights=settings.uses_task_vectors)
            buffer_names.append(name)
        row_masks = [aligner.row_masks.get(name) for aligner in aligners]
        merged_values[name] = average_partial_rows(merged_values[name], operands, row_masks)
    if buffer_names and not settings.is_interpolation:
        result = "the mean of the fine-tunes" if settings.uses_task_vectors else "a linear interpolation of the models"
        report.notes.append(
            f"buffers and other statistics are set to {result} instead of being merged with {settings.method}: "
            f"{format_name_list(buffer_names, 2)}"
        )
    return merged_values


def _merge_lora_layers(
    index: Index, sources: Sequence[Index], selection: Selection, settings: _MergeSettings, factor_name: str
) -> AdapterSum:
    """Sum the LoRA layers of `index` and `sources`, of which the last may be the base. Errors name `factor_name`."""
    if not settings.is_linear:
        reason = f"{settings.method} of the factors is not {settings.method} of their product."
        raise build_factor_blend_error(index, index, factor_name, reason)
    other_weights = settings.weights[1:]
    total_weight = sum(other_weights)
    weights = [1, *other_weights, -total_weight] if settings.base else [1 - total_weight, *other_weights]
    return sum_adapters(weights, [index, *sources], selection.selected)


def _get_canonical_tied_names(index: Index) -> dict[str, str]:
    """Map the embeddings and the head that the config ties to one name per shape.

    Some checkpoints store each of them in full. transformers ties them only if they are still equal after the merge.
    """
    if index.config is None or not index.config.get("tie_word_embeddings", True):
        return {}
    tied_names = sorted(name for name in index.tensors if is_token_embedding(name) or name.endswith("lm_head.weight"))
    names_by_shape = {index.shapes[name]: name for name in tied_names}
    return {name: names_by_shape[index.shapes[name]] for name in tied_names}


def _apply_merge_method(function: Callable[[Operands], LazyTensor], operands: Operands) -> LazyTensor:
    """Call `function`, passing each complex number as two real ones."""
    dtype = operands.models[0].dtype
    if dtype.kind != "complex":
        return function(operands)
    base = _as_real_pairs(operands.base, operands.name)
    models = [_as_real_pairs(model, operands.name) for model in operands.models]
    return _from_real_pairs(function(operands._replace(models=models, base=base)), dtype, operands.name)


def _interpolate_buffer(operands: Operands, *, use_uniform_weights: bool) -> LazyTensor:
    """Return a linear blend of `operands.models`, with uniform weights or weights clamped to [0, 1].

    Statistics, such as a running variance, are not trained. A sum of task vectors could make one negative.
    """
    model_count = len(operands.models)
    if use_uniform_weights:
        weights = [1 / model_count] * model_count
    else:
        weights = [min(max(weight, 0), 1) for weight in operands.weights]
    return merge_linear(operands._replace(base=operands.models[0], weights=weights))


def _as_real_pairs(data: LazyTensor, name: str) -> LazyTensor:
    """Return `data` as `torch.view_as_real` does, in float64."""
    return _ReinterpretedTensor(cast_lazy_tensor(data, COMPLEX128, name), FLOAT64, (*data.shape, 2))


def _from_real_pairs(pairs: LazyTensor, dtype: DType, name: str) -> LazyTensor:
    """Return the float64 `pairs` as `torch.view_as_complex` does, cast to `dtype`."""
    return cast_lazy_tensor(_ReinterpretedTensor(pairs, COMPLEX128, pairs.shape[:-1]), dtype, name)


class _ReinterpretedTensor(LazyTensor):
    """The bytes of `source`, as elements of `dtype`."""

    def __init__(self, source: LazyTensor, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._source = source
        self.inputs = [source]
        self.read_unit = max(1, source.read_unit * source.dtype.itemsize // dtype.itemsize)

    def read(self, start: int, stop: int) -> Array:
        itemsize = self.dtype.itemsize
        source_itemsize = self._source.dtype.itemsize
        source_start, byte_offset = divmod(start * itemsize, source_itemsize)
        source_stop = (stop * itemsize + source_itemsize - 1) // source_itemsize
        content = self._source.read(source_start, source_stop).view(np.uint8)
        return content[byte_offset : byte_offset + (stop - start) * itemsize].view(self.dtype.numpy)
