"""`merge-lora`: adding an adapter to the weights that it was trained on, as peft's `merge_and_unload` does."""

import math
from collections.abc import Container, Mapping
from functools import cached_property

from ckptsurgeon.contents.changes import AdapterMerged, Added, ValueChange
from ckptsurgeon.contents.config.architecture import Architecture
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.edits.conversions.loaded_checkpoint import LoadedCheckpoint
from ckptsurgeon.edits.lora.adapter import Adapter, LoraLayer, squeeze_kernel
from ckptsurgeon.edits.lora.arithmetic import (
    add_expert_products,
    add_lora_product,
    add_scaled_delta,
    replace_rows,
    validate_mergeable_dtype,
)
from ckptsurgeon.edits.lora.base_model import build_merged_config, resolve_base_model
from ckptsurgeon.edits.lora.scaling import read_scaled_adapter
from ckptsurgeon.edits.lora.single_file import find_base_weights
from ckptsurgeon.edits.lora.targets import MergeTargets
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor


def merge_lora(index: Index, source: Index, scale: float) -> Index:
    """Merge the adapter `source` into `index`. The config of `source` is its `adapter_config.json`, if that exists."""
    if not math.isfinite(scale):
        raise SurgeryError(f"The scale must be a finite number, not {scale}.")
    adapter = read_scaled_adapter(source)
    if adapter.config:
        index, targets, loaded = resolve_base_model(index, adapter)
    else:
        targets = MergeTargets(index, find_base_weights(adapter, index), full_tensors={}, missing=[], notes=[])
        loaded = None
    if targets.missing:
        index.roles.quantized.validate_unquantized_names(index.roles.quantized, index.label)
        raise SurgeryError(
            f"{index.label} lacks {format_name_list(targets.missing)}, which the adapter changes.",
            "Pass the model that the adapter was trained on. If transformers renames its weights, pass its directory.",
        )
    weights = _MergedWeights(targets, adapter, scale, loaded.architecture if loaded else None)
    merged = _apply_merged_weights(index.with_inputs(source), weights, loaded)
    if source.directory:
        merged = merged.with_changes(AdapterMerged(source.directory))
    return merged.with_report(Report(notes=targets.notes))


class _MergedWeights:
    """The base model's tensors that `adapter` changes.

    Attributes:
        values: The new values, under the names of `targets.index`.
        untied: The names of the ties that the adapter breaks.
    """

    def __init__(
        self, targets: MergeTargets, adapter: Adapter, scale: float, architecture: Architecture | None
    ) -> None:
        self._base = targets.index
        self._scale = scale
        self._architecture = architecture
        self.values: dict[str, LazyTensor] = {}
        self.untied: list[str] = []
        target_names = [*targets.weights.values(), *targets.full_tensors.values()]
        self._ties = self._base.find_ties(target_names)
        self._base.roles.quantized.validate_unquantized_names(target_names, self._base.label)

        saved_values = {targets.full_tensors[name]: data for name, data in adapter.full_tensors.items()}
        breakable_names = set() if adapter.config.get("ensure_weight_tying") else self._find_diverged_ties(saved_values)
        for adapter_name, data in adapter.full_tensors.items():
            name = targets.full_tensors[adapter_name]
            is_trained_copy = peft_api.is_in_modules_to_save(adapter.config, adapter_name)
            if name in self._ties and name in breakable_names and is_trained_copy:
                self._untie_name(name)
            self._replace_tensor(name, data)
        self._layers = [(layer, targets.weights[layer.module]) for layer in adapter.layers]
        for layer, name in self._layers:
            if "tokens" in layer.parts:
                self._merge_trainable_tokens(layer, name)
            if layer.has_factors:
                self._merge_factors(layer, name)
            if "diff" in layer.parts:
                self._merge_delta(name, layer.parts["diff"], scale)
            if "diff_b" in layer.parts:
                self._merge_delta(name.removesuffix("weight") + "bias", layer.parts["diff_b"], scale)

    def _find_diverged_ties(self, saved_values: Mapping[str, LazyTensor]) -> set[str]:
        """Return the names of all ties, except those for which `saved_values` has equal values under every name."""
        names = set()
        for group in self._ties.groups:
            values = [saved_values[name] for name in group if name in saved_values]
            if len(values) < len(group) or not all(has_same_bytes(values[0], data) for data in values[1:]):
                names.update(group)
        return names

    def _get_current_weight(self, name: str) -> LazyTensor:
        return self.values[name] if name in self.values else self._base.tensors[name].data

    def _set_tied_weights(self, name: str, data: LazyTensor) -> None:
        """Set all names of the tie, so that adapters on two of them are summed, as in peft."""
        self.values.update(dict.fromkeys(self._ties.get_group(name), data))

    def _untie_name(self, name: str) -> None:
        """Remove `name` from its tie. The other names remain tied to each other."""
        group = self._ties[name]
        self.values.update({alias: self._get_current_weight(alias) for alias in group})
        self.untied += group
        remaining_names = [alias for alias in group if alias != name]
        other_groups = [other for other in self._ties.groups if other is not group]
        self._ties = Ties.from_groups([remaining_names, *other_groups])

    def _replace_tensor(self, name: str, data: LazyTensor) -> None:
        dtype = self._base.tensors[name].data.dtype if name in self._base.tensors else data.dtype
        self._set_tied_weights(name, cast_lazy_tensor(data, dtype, name, selector=""))

    def _merge_trainable_tokens(self, layer: LoraLayer, name: str) -> None:
        weight = self._get_current_weight(name)
        values = layer.parts["tokens"]
        rows = peft_api.get_token_rows(layer.config, layer.base_module)
        if (
            not isinstance(rows, list)
            or values.shape != (len(rows), *weight.shape[1:2])
            or not all(type(row) is int and -weight.shape[0] <= row < weight.shape[0] for row in rows)
        ):
            raise SurgeryError(
                f"The adapter's trainable tokens (shape {values.shape}, indices {rows!r:.80}) are incompatible with "
                f"{escape_control_characters(name)}, which has shape {weight.shape}.",
                "Pass the model that the adapter was trained on, with its vocabulary resized as during training.",
            )
        self._set_tied_weights(name, replace_rows(weight, rows, values, name))

    def _merge_factors(self, layer: LoraLayer, name: str) -> None:
        weight = self._get_current_weight(name)
        a, b = layer.get_factors()
        parameter_name = f"{layer.base_module}.{name.rpartition('.')[2]}"
        is_target_parameter = peft_api.is_target_parameter(layer.config, parameter_name)
        is_stack = is_target_parameter and len(weight.shape) == 3 and weight.shape[0] > 0
        expert_count = weight.shape[0] if is_stack else 1
        matrix_shape = weight.shape[1:] if is_stack else weight.shape

        product_shape = (b.shape[0], *a.shape[1:])
        if is_target_parameter and not is_stack:
            transposed = False  # peft adds the product as it is, whatever the class of the module
        else:
            transposed = self._is_weight_transposed(layer, name, product_shape, matrix_shape, is_stack)
        expected_shape = product_shape[::-1] if transposed else product_shape
        rank, rank_remainder = divmod(a.shape[0], expert_count)
        has_expected_shape = squeeze_kernel(matrix_shape) == squeeze_kernel(expected_shape)
        if not has_expected_shape or rank_remainder or not _has_valid_magnitude(layer, product_shape):
            if not has_expected_shape:
                reason = f"its product B @ A has shape {expected_shape}"
            elif rank_remainder:
                reason = f"the {a.shape[0]} rows of its factor A are not divisible by {expert_count} experts"
            else:
                reason = f"its DoRA magnitude has shape {layer.parts['magnitude'].shape}"
            raise SurgeryError(
                f"The adapter is incompatible with {escape_control_characters(name)} of shape {weight.shape}: "
                f"{reason}.",
                "Pass the model that the adapter was trained on.",
            )

        scaling = self._scale * layer.get_scaling(rank, parameter_name if is_target_parameter else layer.base_module)
        if "bias" in layer.parts:
            self._merge_delta(name.removesuffix("weight") + "bias", layer.parts["bias"], scaling)
        if is_stack:
            merged = add_expert_products(weight, a, b, scaling, name, transposed=transposed)
        else:
            magnitude = layer.parts.get("magnitude")
            per_input = layer.has_input_magnitude
            merged = add_lora_product(
                weight, a, b, scaling, name, transposed=transposed, magnitude=magnitude, per_input=per_input
            )
        self._set_tied_weights(name, merged)

    def _merge_delta(self, name: str, delta: LazyTensor, scaling: float) -> None:
        if name not in self._base.tensors:
            raise SurgeryError(
                f"The adapter changes {escape_control_characters(name)}, which {self._base.label} lacks."
            )
        current = self._get_current_weight(name)
        validate_mergeable_dtype(current, name)
        if squeeze_kernel(delta.shape) != squeeze_kernel(current.shape):
            raise SurgeryError(
                f"The adapter is incompatible with {escape_control_characters(name)} of shape {current.shape}: "
                f"its difference has shape {delta.shape}.",
                "Pass the model that the adapter was trained on.",
            )
        delta = reshape_lazy_tensor(delta, current.shape)
        self._set_tied_weights(name, add_scaled_delta(current, delta, scaling, name))

    def _is_weight_transposed(
        self, layer: LoraLayer, name: str, product_shape: Shape, matrix_shape: Shape, is_stack: bool
    ) -> bool:
        """Return whether the weight `name` has the shape (inputs, outputs), as in GPT-2."""
        if layer.is_embedding:
            return True
        if len(product_shape) != 2 or len(matrix_shape) != 2:
            return False
        if product_shape[0] != product_shape[1]:
            return matrix_shape != product_shape
        if is_stack:
            if self._architecture is None:
                raise SurgeryError(
                    f"The experts in {escape_control_characters(name)} are square, "
                    "so their input dimension cannot be determined "
                    "without their model.",
                    peft_api.USE_PEFT,
                )
            return peft_api.has_transposed_expert_weights(
                self._architecture.model.get_submodule(name.rpartition(".")[0])
            )
        # The config's fan_in_fan_out describes only the last layer that peft adapted, so siblings take precedence.
        return self._transposed_by_parent.get(_get_parent_module(name), bool(layer.config.get("fan_in_fan_out")))

    @cached_property
    def _transposed_by_parent(self) -> dict[str, bool]:
        """For each module with non-square linear layers, whether their weights have the shape (inputs, outputs)."""
        shapes = self._base.shapes
        output_counts = {
            name.removesuffix("bias") + "weight": shape[0]
            for name, shape in shapes.items()
            if len(shape) == 1 and name.endswith(".bias")
        }
        for layer, name in self._layers:
            if "B" in layer.parts and not layer.is_embedding:
                output_counts[name] = layer.parts["B"].shape[0]
        transposed = {}
        for name, output_count in output_counts.items():
            shape = shapes.get(name, ())
            if len(shape) == 2 and shape.count(output_count) == 1:
                transposed[_get_parent_module(name)] = shape[0] != output_count
        return transposed


def _has_valid_magnitude(layer: LoraLayer, product_shape: Shape) -> bool:
    magnitude = layer.parts.get("magnitude")
    return magnitude is None or magnitude.size == product_shape[1 if layer.has_input_magnitude else 0]


def _get_parent_module(weight_name: str) -> str:
    """Return the name of the module that contains the layer of `weight_name`."""
    return ".".join(weight_name.split(".")[:-2])


def _apply_merged_weights(index: Index, weights: _MergedWeights, loaded: LoadedCheckpoint | None) -> Index:
    """Return `index` with the merged `weights`. A tied name that the file omits is added only if it is untied."""
    values, omitted_names = _to_file_layout(weights, loaded)
    added = {
        name: TensorEntry(data)
        for name, data in values.items()
        if name not in index.tensors and name not in omitted_names
    }
    entries = dict(index.entries)
    if weights.untied:
        for name in values.keys() & index.tensors.keys():
            if index.tensors[name].tie:
                entries[name] = TensorEntry(index.tensors[name].data)
    config = build_merged_config(index, values, bool(weights.untied))
    edited = index.with_changes(Added(added), entries=entries | added, config=config)
    return edited.with_data(
        {name: data for name, data in values.items() if name in edited.tensors}, ValueChange.BLENDED
    )


def _to_file_layout(
    weights: _MergedWeights, loaded: LoadedCheckpoint | None
) -> tuple[dict[str, LazyTensor], Container[str]]:
    """Return the new values under the file's names, and the tied names that the file may omit."""
    if loaded is None:
        return weights.values, ()
    tied = {name: entry.data for name, entry in loaded.index.tensors.items() if entry.tie}
    if weights.untied:  # one config key controls all ties, so the file must store every tied name
        return loaded.to_file_layout(tied | weights.values), ()
    return loaded.to_file_layout(weights.values), tied
