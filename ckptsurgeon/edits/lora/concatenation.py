"""Weighted sums of LoRA adapters, by concatenating their factors. Blending A and B would not blend `B @ A`."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckptsurgeon.contents.changes import Inserted, TensorChange, ValueChange
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.lora.adapter import DELTA_PARTS, Adapter, LoraLayer, squeeze_kernel
from ckptsurgeon.edits.lora.arithmetic import add_scaled_delta
from ckptsurgeon.edits.lora.factors import FactorPair, raise_optimizer_state_error
from ckptsurgeon.edits.lora.scaling import declare_scalings, get_scaling, read_scaled_adapter
from ckptsurgeon.edits.lora.single_file import get_module_key, get_naming_style
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor
from ckptsurgeon.numerics.weighted_sums import build_weighted_sum
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, reshape_lazy_tensor

_MERGE_FIRST = "Merge each adapter into its base with merge-lora, and blend the results."
_SUMMED_PARTS = ("A", "B", *DELTA_PARTS)


class _Term(NamedTuple):
    """One adapter's layer, with the weight of that adapter in the sum."""

    weight: float
    source: Index
    layer: LoraLayer


class AdapterSum(NamedTuple):
    result: Index
    layer_names: Collection[str]  # the tensors of the first adapter that belong to its LoRA layers


def sum_adapters(weights: Sequence[float], inputs: Sequence[Index], selected: Collection[str]) -> AdapterSum:
    """Return the first of `inputs`, with each selected layer's update replaced by the weighted sum over all inputs.

    An adapter that lacks a layer contributes zero to it. A layer's rank is the sum of its ranks in the inputs.
    """
    index = inputs[0]
    adapters = [_read_summable_adapter(index, source) for source in inputs]
    terms_by_module: dict[Hashable, list[_Term]] = defaultdict(list)
    for weight, source, adapter in zip(weights, inputs, adapters, strict=True):
        _validate_same_extras(adapters[0], adapter)
        for layer in _list_summed_layers(adapter):
            key = layer.module if adapter.config else get_module_key(layer.module)
            terms_by_module[key].append(_Term(weight, source, layer))
    builder = _SumBuilder(index, adapters[0], selected)
    for terms in terms_by_module.values():
        builder.add_layer(terms)
    layer_names = {name for layer in _list_summed_layers(adapters[0]) for name in layer.names.values()}
    return AdapterSum(builder.build_index(), layer_names)


def _list_summed_layers(adapter: Adapter) -> list[LoraLayer]:
    return [layer for layer in adapter.layers if "tokens" not in layer.parts]


def _read_summable_adapter(index: Index, source: Index) -> Adapter:
    """Read `source`, or raise unless it is a plain LoRA whose scaling is known."""
    factor_name = next((name for name in source.tensors if "lora" in name), None)
    try:
        adapter = read_scaled_adapter(source)
    except SurgeryError as error:
        if factor_name is None:
            raise
        reason = f"a blend of factors is not the blend of their products. {str(error).partition('\n')[0]}"
        raise build_factor_blend_error(index, source, factor_name, reason) from error
    for layer in adapter.layers:
        if layer.parts.keys() & {"magnitude", "bias"} or layer.config.get("target_parameters"):
            reason = (
                "a blend of factors is not the blend of their products. "
                "An adapter with DoRA, lora_bias or target_parameters cannot be summed exactly."
            )
            raise build_factor_blend_error(index, source, factor_name or layer.module, reason)
    return adapter


def _validate_same_extras(first: Adapter, other: Adapter) -> None:
    """Raise if `other` changes tensors outside its LoRA layers that `first` does not change."""
    token_indices = other.config.get("trainable_token_indices")
    expected_token_indices = first.config.get("trainable_token_indices")
    if token_indices != expected_token_indices:
        raise SurgeryError(
            f"{other.label} and {first.label} train different tokens: trainable_token_indices is "
            f"{token_indices!r:.80} and {expected_token_indices!r:.80}.",
            _MERGE_FIRST,
        )
    extra_names = [name for name in other.full_tensors if name not in first.full_tensors]
    if extra_names:
        raise build_discarded_tensors_error(first.label, other.label, extra_names)


@dataclass
class _SumBuilder:
    """Collects the tensors of the sum, under the names of the adapter `first`, which was read from `index`."""

    index: Index
    first: Adapter
    selected: Collection[str]

    def __post_init__(self) -> None:
        self._own_layers = {layer.module: layer for layer in _list_summed_layers(self.first)}
        self._values: dict[str, LazyTensor] = {}
        self._steps: dict[str, TensorChange] = {}
        self._output_layers: list[LoraLayer] = []  # those with factors
        self._scalings: dict[str, float] = {}  # by the module of each output layer
        self._is_fully_selected = all(map(self._is_selected, self._own_layers.values()))
        self._styles = {get_naming_style(layer) for layer in self._own_layers.values() if layer.has_factors}
        self._has_alphas = any("alpha" in layer.parts for layer in self._own_layers.values())

    def add_layer(self, terms: Sequence[_Term]) -> None:
        """Add the sum of one module's `terms`, of which only the first can belong to the first adapter."""
        layer = terms[0].layer
        is_own = self._own_layers.get(layer.module) is layer
        if is_own and not self._is_selected(layer):
            if layer.has_factors:
                self._add_output_layer(layer, get_scaling(self.index, layer, layer.parts["A"].shape[0]))
            return
        for part in DELTA_PARTS:
            delta_terms = [term for term in terms if part in term.layer.parts]
            if delta_terms:
                self._sum_deltas(f"{layer.module}.{part}", part, delta_terms)
        factor_terms = [term for term in terms if term.layer.has_factors]
        if factor_terms:
            self._sum_factors(factor_terms, is_new=not (is_own and layer.has_factors))

    def build_index(self) -> Index:
        added = {name: TensorEntry(data) for name, data in self._values.items() if name not in self.index.tensors}
        index = self.index
        if added:
            index = index.with_changes(Inserted(added), entries={**index.entries, **added})
        index = index.with_data({name: data for name, data in self._values.items() if name not in added}, self._steps)
        if not self.first.config:
            index = declare_scalings(index, self._output_layers, self._scalings)
        note = "the LoRA factors are concatenated, so the output rank is the sum of the input ranks"
        return index.with_report(Report(notes=[note]))

    def _is_selected(self, layer: LoraLayer) -> bool:
        names = [layer.names[part] for part in _SUMMED_PARTS if part in layer.names]
        selected_names = [name for name in names if name in self.selected]
        if 0 < len(selected_names) < len(names):
            raise SurgeryError(
                f"{format_name_list(selected_names)} is not selected with its other factor.",
                "Select both factors of each module.",
            )
        return bool(selected_names)

    def _add_output_layer(self, layer: LoraLayer, scaling: float) -> None:
        self._output_layers.append(layer)
        self._scalings[layer.module] = scaling

    def _sum_deltas(self, name: str, part: str, terms: Sequence[_Term]) -> None:
        if name not in self.index.tensors:
            self._validate_new_layer(terms[0])
        first_delta = terms[0].layer.parts[part]
        deltas = [(term.weight, _match_shape(term, part, first_delta.shape)) for term in terms]
        zeros = build_constant_tensor(0, first_delta.dtype, first_delta.shape, name)
        self._values[name] = build_weighted_sum(zeros, deltas, zeros, name)
        self._steps[name] = ValueChange.BLENDED

    def _sum_factors(self, terms: Sequence[_Term], *, is_new: bool) -> None:
        layer = self._adopt_layer(terms[0]) if is_new else terms[0].layer
        nonzero_terms = [term for term in terms if term.weight != 0] or terms[:1]
        rank = sum(term.layer.get_factors()[0].shape[0] for term in nonzero_terms)
        scaling = 1.0 if is_new and not self.first.config else get_scaling(self.index, layer, rank)
        if not scaling:
            raise SurgeryError(
                f"{self.index.label} has a lora_alpha of 0 for {escape_control_characters(layer.module)}.",
                "Pass an adapter with a nonzero lora_alpha first.",
            )
        factors = _concatenate_factors(layer, nonzero_terms, scaling)
        for letter, data in zip("AB", factors, strict=True):
            self._values[layer.names[letter]] = data
            self._steps[layer.names[letter]] = raise_optimizer_state_error
        self._add_output_layer(layer, scaling)

    def _adopt_layer(self, term: _Term) -> LoraLayer:
        """Return the layer of `term`, which the first adapter lacks, with the settings that it has in the output."""
        self._validate_new_layer(term)
        names = {letter: term.layer.names[letter] for letter in "AB"}
        if self._has_alphas:
            names["alpha"] = f"{term.layer.module}.alpha"
            self._values[names["alpha"]] = build_constant_tensor(1, FLOAT32, (), "")  # `declare_scalings` sets it
            self._steps[names["alpha"]] = ValueChange.REPLACED
        parts = {letter: term.layer.parts[letter] for letter in "AB"}
        return replace(term.layer, config=self.first.config, parts=parts, names=names)

    def _validate_new_layer(self, term: _Term) -> None:
        """Raise unless the output can have the layer of `term` under its current names."""
        layer = term.layer
        if not self._is_fully_selected:
            raise build_discarded_tensors_error(self.index.label, term.source.label, list(layer.names.values()))
        has_other_style = layer.has_factors and get_naming_style(layer) not in self._styles
        has_other_prefix = any(_is_suffix(layer.module, module) for module in self._own_layers)
        if has_other_style or has_other_prefix:
            raise SurgeryError(
                f"{term.source.label} adapts {escape_control_characters(layer.module)}, "
                f"but {self.index.label} names its layers in another way.",
                _MERGE_FIRST,
            )
        saved_names = [name for name in self.first.full_tensors if name.startswith(f"{layer.module}.")]
        if saved_names:
            raise SurgeryError(
                f"{term.source.label} adapts {escape_control_characters(layer.module)}, "
                f"of which {self.index.label} stores {format_name_list(saved_names)} in full.",
                _MERGE_FIRST,
            )


def _is_suffix(first: str, second: str) -> bool:
    """Whether one of two module names is the other with a prefix, as when only one base model had a head."""
    return first.endswith(f".{second}") or second.endswith(f".{first}")


def _concatenate_factors(output: LoraLayer, terms: Sequence[_Term], output_scaling: float) -> FactorPair:
    """Concatenate the factors of `terms` along the rank. Each term's weight and scaling are applied to its B."""
    first_a, first_b = output.get_factors()
    a_parts = []
    b_parts = []
    for term in terms:
        rank = term.layer.parts["A"].shape[0]
        a = _match_shape(term, "A", (rank, *first_a.shape[1:]))
        b = _match_shape(term, "B", (first_b.shape[0], rank, *first_b.shape[2:]))
        multiplier = term.weight * get_scaling(term.source, term.layer, rank) / output_scaling
        zeros = build_constant_tensor(0, first_b.dtype, b.shape, output.names["B"])
        a_parts.append(cast_lazy_tensor(a, first_a.dtype, output.names["A"]))
        b_parts.append(add_scaled_delta(zeros, b, multiplier, output.names["B"]))
    return FactorPair(concatenate_lazy_tensors(a_parts, 0), concatenate_lazy_tensors(b_parts, 1))


def _match_shape(term: _Term, part: str, shape: tuple[int, ...]) -> LazyTensor:
    """Return the tensor `part` of `term` in `shape`, from which it may differ only by a 1x1 kernel."""
    data = term.layer.parts[part]
    if squeeze_kernel(data.shape) != squeeze_kernel(shape):
        raise SurgeryError(
            f"{escape_control_characters(term.layer.names[part])} in {term.source.label} has shape {data.shape}, "
            f"expected {shape}.",
            "Pass adapters of the same base model.",
        )
    return reshape_lazy_tensor(data, shape)


def build_factor_blend_error(index: Index, adapter: Index, factor: str, reason: str) -> SurgeryError:
    """Return the error for blending the LoRA tensor `factor` of `adapter`, which is `index` or is merged into it."""
    has_other_tensors = not adapter.config and any("lora" not in name for name in index.tensors)
    return SurgeryError(
        f"{adapter.label} contains LoRA factors, such as {escape_control_characters(factor)}, and {reason}",
        _MERGE_FIRST
        + (f" Or exclude the factors with {format_option('exclude', '*lora*')}." if has_other_tensors else ""),
    )


def build_discarded_tensors_error(label: str, source_label: str, names: Collection[str]) -> SurgeryError:
    return SurgeryError(
        f"{source_label} has adapter tensors that {label} lacks, and merging would discard them: "
        f"{format_name_list(names, 2)}.",
        _MERGE_FIRST,
    )
