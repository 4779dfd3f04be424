"""Determines the layouts of an axis by experiment, and verifies that an edit of it has the intended effect."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from ckptsurgeon.contents.config.axes import Axis
from ckptsurgeon.contents.config.axis_keys import AxisKind, ModelSettings
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.axes.experiments import Experiment
from ckptsurgeon.edits.axes.layouts import (
    DimPattern,
    Layouts,
    RowLayout,
    get_dim_pattern,
    has_single_layout,
    is_applicable_layout,
    iter_candidate_layouts,
)
from ckptsurgeon.edits.axes.lookup import MANUAL_EDIT_ADVICE
from ckptsurgeon.edits.axes.new_settings import find_moved_token_ids
from ckptsurgeon.edits.axes.probe import Probe
from ckptsurgeon.edits.axes.selections import LayerSelections, UnitSelection, list_axis_layers, sample_permutation
from ckptsurgeon.edits.axes.small_models import iter_experiments
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import mask_numbers

_MAX_EXPERIMENTS = 6


class VerifiedEdit(NamedTuple):
    layouts: Layouts
    zero_dims: Collection[DimPattern] = ()  # the dimensions whose new rows must be zero


class EditVerifier:
    """Verifies `selections` for `axis` of the model of `index`. `label` names the axis in messages."""

    def __init__(
        self, index: Index, settings: ModelSettings, axis: Axis, selections: LayerSelections, label: str
    ) -> None:
        self._axis = axis
        self._settings = settings
        self._label = label
        self._is_per_layer = len(selections) > 1
        self._selection: UnitSelection = next(iter(selections.values()))
        self._experiments = islice(iter_experiments(index, settings, axis, self._selection), _MAX_EXPERIMENTS)

    def verify_edit(self) -> VerifiedEdit:
        """Return the layouts. Raises if they cannot be determined, or if the edit would change the other units."""
        return self._verify_hidden_axis() if self._axis.keys.kind.is_hidden else self._verify_visible_axis()

    def _verify_visible_axis(self) -> VerifiedEdit:
        """Verify an axis of tokens, classes or channels. Each has one row, so the shapes determine the layout."""
        axis = self._axis
        fused_names = [name for (name, _), extent in axis.extents.items() if extent.unit_rows != 1]
        if fused_names or axis.unit_lists:
            names = format_name_list([*fused_names, *axis.unit_lists], 2)
            raise self._build_error(f"{names} has several rows for each index, in an unknown order")
        layouts = {get_dim_pattern(*tensor_dim): RowLayout() for tensor_dim in axis.extents}
        if axis.keys.kind is AxisKind.INPUTS:
            return VerifiedEdit(layouts)
        # A model may also depend on the indices, as RoBERTa's positions depend on the id of its padding token.
        experiment = next((experiment for experiment in self._experiments if experiment.used_patterns), None)
        if experiment is None:
            if axis.keys.kind is AxisKind.VOCABULARY and self._selection.moves_units:
                raise self._build_error("no small variant of the model runs on example inputs")
        elif not experiment.is_equal_to_masking(self._build_edited_probe(experiment), layouts, self._selection):
            raise self._build_error("the outputs for the retained indices would change", self._advise_fixed_ids())
        return VerifiedEdit(layouts)

    def _advise_fixed_ids(self) -> str:
        moved_ids = find_moved_token_ids(self._settings, self._axis, self._selection)
        padding_ids = {key: token_id for key, token_id in moved_ids.items() if key.endswith("pad_token_id")}
        if not padding_ids:
            return MANUAL_EDIT_ADVICE
        key, token_id = padding_ids.popitem()
        return (
            f"The model may derive its positions from {escape_control_characters(key)}, which is {token_id}. "
            f"Start the indices with 0..{token_id}, or keep all special tokens with {format_option('add_required')}."
        )

    def _verify_hidden_axis(self) -> VerifiedEdit:
        selection = self._selection
        experiment = self._find_complete_experiment()
        layouts = self._find_layouts(experiment)
        # A removed expert is one that the router never chooses, which zero weights do not express.
        is_routed = self._axis.keys.kind is AxisKind.EXPERTS
        is_permutation = len(selection.units) == self._axis.count and not selection.has_repeats
        if is_permutation or is_routed:
            return VerifiedEdit(layouts)
        edited = self._build_edited_probe(experiment)
        cause = "the units affect each other, as when a normalization spans the axis"
        if not selection.has_new_units:
            if not experiment.is_equal_to_masking(edited, layouts, selection.without_repeats()):
                raise self._build_error(cause)
            return VerifiedEdit(layouts)
        zero_dims = experiment.find_zero_dims(edited, layouts, selection)
        if zero_dims is None:
            raise self._build_error(cause)
        return VerifiedEdit(layouts, zero_dims)

    def _find_complete_experiment(self) -> Experiment:
        """Return the first experiment whose outputs depend on every kind of tensor that has the axis."""
        names = self._axis.tensor_names
        unobservable = set(map(mask_numbers, names))
        for experiment in self._experiments:
            unobservable = min(unobservable, experiment.find_unobservable_patterns(), key=len)
            if not unobservable:
                return experiment
        name_list = format_name_list([name for name in names if mask_numbers(name) in unobservable], 2)
        raise self._build_error(f"no small variant of the model runs with outputs that depend on {name_list}")

    def _find_layouts(self, experiment: Experiment) -> Layouts:
        """Return the layouts under which a random permutation of the units leaves the outputs unchanged."""
        axis = experiment.axis
        layers = list_axis_layers(axis) if self._is_per_layer else [""]
        permutations = {layer: sample_permutation(axis, shift) for shift, layer in enumerate(layers)}
        for layouts in iter_candidate_layouts(axis):
            is_applicable = all(
                is_applicable_layout(layouts[get_dim_pattern(*tensor_dim)], extent)
                for tensor_dim, extent in self._axis.extents.items()
            )
            if is_applicable and experiment.is_invariant_to_order(layouts, permutations):
                return layouts
        # The units may have a meaningful order, as positions do. Then they can still be removed or added at the end.
        is_unambiguous = all(map(has_single_layout, self._axis.extents.values())) and not axis.unit_lists
        keeps_order = not self._is_per_layer and not self._selection.moves_units
        if is_unambiguous and keeps_order and axis.keys.kind is AxisKind.FEATURES:
            return next(iter_candidate_layouts(axis))
        scope = "differently in each layer " if self._is_per_layer else ""
        raise self._build_error(f"reordering the units {scope}changes the outputs under every known layout")

    def _build_edited_probe(self, experiment: Experiment) -> Probe:
        probe = experiment.build_edited_probe(self._selection)
        if probe is None:
            raise self._build_error("a small variant of the edited model does not run")
        return probe

    def _build_error(self, cause: str, advice: str = MANUAL_EDIT_ADVICE) -> SurgeryError:
        return SurgeryError(f"Cannot edit {self._label} of {self._axis.architecture.name}: {cause}.", advice)
