"""Tries an edit of an axis on a shrunken random model, and compares the outputs before and after it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import torch

from ckptsurgeon.contents.config.axes import Axis
from ckptsurgeon.contents.config.axis_keys import AxisKind, ModelSettings
from ckptsurgeon.contents.config.updates import with_settings
from ckptsurgeon.edits.axes.layouts import DimPattern, Layouts, compute_source_rows, get_dim_pattern, has_single_layout
from ckptsurgeon.edits.axes.new_settings import compute_new_settings
from ckptsurgeon.edits.axes.probe import Probe, ProbeCall, ProbeWeights
from ckptsurgeon.edits.axes.selections import NEW, LayerSelections, UnitSelection, get_selection
from ckptsurgeon.edits.axes.unit_lists import plan_item_names
from ckptsurgeon.names.layers import mask_numbers

# Relative errors. Rounding usually causes about 1e-6, and a wrong layout more than 1e-1.
_MIN_TOLERANCE = 1e-4
_MAX_TOLERANCE = 1e-2
_ROUNDING_MARGIN = 10
_ORDINARY_TOKEN_IDS = range(4, 24)  # the lowest ids are usually special


class Experiment:
    """A small random model with the axis `axis`, and its outputs.

    Args:
        settings: The small model's settings.
        axis: The axis as measured in the small model.
        selection: The units of the edit. For a vocabulary, the inputs consist of those tokens.

    Attributes:
        used_patterns: The masked names of the axis's tensors that the outputs depend on, in order of first use.
    """

    def __init__(self, settings: ModelSettings, axis: Axis, selection: UnitSelection) -> None:
        self.axis = axis
        self._settings = settings
        self._probe = Probe(settings.config)
        self._probe.randomize_weights()
        self._is_vocabulary = axis.keys.kind is AxisKind.VOCABULARY
        token_ids = selection.units[selection.units != NEW] if self._is_vocabulary else np.array(_ORDINARY_TOKEN_IDS)
        self._calls, self.used_patterns = self._probe.find_calls(axis.tensor_names, torch.from_numpy(token_ids))

    @cached_property
    def _weights(self) -> ProbeWeights:
        return {name: tensor.detach().clone() for name, tensor in self._probe.tensors.items()}

    @cached_property
    def _outputs(self) -> list[torch.Tensor]:
        return self._probe.compute_outputs(self._calls, self._weights)

    @cached_property
    def _tolerance(self) -> float:
        """The relative error that rounding may cause. Some models amplify it, as sharp attention does."""
        scale = 1 + torch.finfo(torch.float32).eps
        scaled = {name: tensor * scale for name, tensor in self._weights.items() if tensor.is_floating_point()}
        outputs = self._probe.compute_outputs(self._calls, {**self._weights, **scaled})
        rounding_error = max(map(_compute_relative_error, self._outputs, outputs, strict=True))
        return min(max(_MIN_TOLERANCE, _ROUNDING_MARGIN * rounding_error), _MAX_TOLERANCE)

    def find_unobservable_patterns(self) -> set[str]:
        """Find the masked names of the axis's tensors in which a wrong order would not show in the outputs.

        No forward pass reads them, or they are matrices with several possible layouts and too little effect.
        """
        unobservable = set(map(mask_numbers, self.axis.tensor_names)).difference(self.used_patterns)
        if unobservable:
            return unobservable
        names_by_pattern = defaultdict(list)
        for (name, dim), extent in self.axis.extents.items():
            if not has_single_layout(extent) and self._weights[name].ndim > 1:
                names_by_pattern[get_dim_pattern(name, dim)].append(name)
        for (pattern, dim), names in names_by_pattern.items():
            flipped = {name: self._weights[name].flip(dim) for name in names}
            outputs = self._probe.compute_outputs(self._calls, {**self._weights, **flipped})
            if all(map(self._is_close, self._outputs, outputs, strict=True)):
                unobservable.add(pattern)
        return unobservable

    def is_invariant_to_order(self, layouts: Layouts, permutations: LayerSelections) -> bool:
        """Whether the outputs are unchanged if the units are reordered by `permutations`."""
        outputs = self._probe.compute_outputs(self._calls, self._edit_weights(layouts, permutations, ()))
        return self._are_outputs_equal(self._outputs, outputs, next(iter(permutations.values())))

    def build_edited_probe(self, selection: UnitSelection) -> Probe | None:
        """Build the model with the config for `selection`. Returns None if it cannot be built or run."""
        config = with_settings(self._settings.config, compute_new_settings(self._settings, self.axis, selection))
        try:
            probe = Probe(config)
            # A model may rescale its weights in its first pass, which must therefore precede the real ones.
            probe.compute_outputs(self._translate_calls(selection), {})
        except Exception:
            return None
        return probe

    def is_equal_to_masking(self, edited: Probe, layouts: Layouts, selection: UnitSelection) -> bool:
        """Whether the `edited` model computes what the original does if the removed units have no output.

        The new units of a hidden axis get weights of zero.
        """
        # Only the last tensor of each module is masked, since a unit may also feed other units before that.
        last_patterns = {pattern.rsplit(".", 2)[0]: pattern for pattern in self.used_patterns}
        is_hidden = self.axis.keys.kind.is_hidden
        output_patterns = set(last_patterns.values()) if is_hidden else set()
        masked = dict(self._weights)
        for (name, dim), extent in self.axis.extents.items():
            if mask_numbers(name) not in output_patterns:
                continue
            rows = compute_source_rows(self.axis, extent, layouts[get_dim_pattern(name, dim)], selection)
            removed_rows = np.setdiff1d(np.arange(masked[name].shape[dim]), rows)
            masked[name] = masked[name].index_fill(dim, torch.from_numpy(removed_rows), 0)
        expected = self._probe.compute_outputs(self._calls, masked)
        actual = self._run_edited(edited, layouts, selection, layouts.keys() if is_hidden else ())
        return self._are_outputs_equal(expected, actual, selection)

    def find_zero_dims(self, edited: Probe, layouts: Layouts, selection: UnitSelection) -> list[DimPattern] | None:
        """Find the dimensions whose new rows must be zero for the outputs to be unchanged. None if that is not enough.

        They are the last ones in the forward pass that suffice, so that the new units receive gradients.
        """

        def preserves_outputs(zero_dims: Collection[DimPattern]) -> bool:
            outputs = self._run_edited(edited, layouts, selection, zero_dims)
            return self._are_outputs_equal(self._outputs, outputs, selection)

        zero_dims = sorted(layouts, key=lambda pattern: self.used_patterns.index(pattern[0]))
        if not preserves_outputs(zero_dims):
            return None
        for pattern in list(zero_dims):
            remaining = [other for other in zero_dims if other != pattern]
            if preserves_outputs(remaining):
                zero_dims = remaining
        return zero_dims

    def _run_edited(
        self, edited: Probe, layouts: Layouts, selection: UnitSelection, zero_dims: Collection[DimPattern]
    ) -> list[torch.Tensor]:
        weights = self._edit_weights(layouts, {"": selection}, zero_dims)
        return edited.compute_outputs(self._translate_calls(selection), weights)

    def _translate_calls(self, selection: UnitSelection) -> list[ProbeCall]:
        """Return the calls for the edited model, whose tokens may have other ids."""
        if not self._is_vocabulary:
            return self._calls
        new_ids = torch.from_numpy(selection.invert(self.axis.count))
        return [call.with_token_ids(new_ids) for call in self._calls]

    def _edit_weights(
        self, layouts: Layouts, selections: LayerSelections, zero_dims: Collection[DimPattern]
    ) -> ProbeWeights:
        """Apply `selections`. A new row is zero in `zero_dims`, and elsewhere a copy of the last row."""
        weights = dict(self._weights)
        for (name, dim), extent in self.axis.extents.items():
            pattern = get_dim_pattern(name, dim)
            rows = torch.from_numpy(
                compute_source_rows(self.axis, extent, layouts[pattern], get_selection(selections, name))
            )
            weights[name] = weights[name].index_select(dim, rows % weights[name].shape[dim])
            if pattern in zero_dims:
                weights[name].index_fill_(dim, (rows == NEW).nonzero().ravel(), 0)
        for prefix in self.axis.unit_lists:
            old_names, sources_by_name = plan_item_names(weights, prefix, get_selection(selections, prefix).units)
            items = {name: weights.pop(name) for name in old_names}
            weights |= {name: items[source] for name, source in sources_by_name.items()}
        return weights

    def _are_outputs_equal(
        self, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], selection: UnitSelection
    ) -> bool:
        """Whether each output is unchanged, or has the selected units in one dimension, as logits do."""
        is_retained = torch.from_numpy(selection.units != NEW)
        new_indices = is_retained.nonzero().ravel()
        old_indices = torch.from_numpy(selection.units)[is_retained]
        removed_count = self.axis.count - len(selection.units)
        if selection.has_new_units and not removed_count:  # any dimension would qualify, and be compared only in part
            return len(expected) == len(actual) and all(map(self._is_close, expected, actual, strict=True))

        def is_equal_output(old: torch.Tensor, new: torch.Tensor) -> bool:
            dims = [
                dim for dim, size in enumerate(old.shape) if self.axis.count <= size == new.shape[dim] + removed_count
            ]
            selected = ((old.index_select(dim, old_indices), new.index_select(dim, new_indices)) for dim in dims)
            return self._is_close(old, new) or any(self._is_close(*pair) for pair in selected)

        return len(expected) == len(actual) and all(map(is_equal_output, expected, actual, strict=True))

    def _is_close(self, expected: torch.Tensor, actual: torch.Tensor) -> bool:
        error = _compute_relative_error(expected, actual)
        return error <= _MIN_TOLERANCE or (error <= _MAX_TOLERANCE and error <= self._tolerance)


def _compute_relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.shape != actual.shape:
        return math.inf
    return float((actual - expected).norm() / expected.norm().clamp(min=torch.finfo(expected.dtype).tiny))
