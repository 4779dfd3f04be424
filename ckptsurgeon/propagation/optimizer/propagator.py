"""Applies the change records of a checkpoint to one of its optimizers."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, zip_longest
from typing import NamedTuple

from ckptsurgeon.contents.changes import LayersRepeated, ValueChange
from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer, find_optimizers
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.propagation.optimizer.alignment import ParameterAlignment, find_alignments
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.model_copies import find_model_copies
from ckptsurgeon.propagation.optimizer.parameter_mapping import ParameterMapping
from ckptsurgeon.propagation.optimizer.parameter_state import (
    get_parameter_state,
    has_weight_copies,
    is_loaded_by_key,
    read_group_settings,
    reset_state,
)
from ckptsurgeon.propagation.optimizer.parameters import (
    ParameterList,
    list_config_parameters,
    list_stored_parameters,
    sort_parameters_by_module,
    sort_parameters_in_model_order,
)
from ckptsurgeon.propagation.optimizer.regrouping import GroupBuilder
from ckptsurgeon.propagation.optimizer.rewriting import GroupMember, rewrite_optimizer
from ckptsurgeon.propagation.optimizer.snapshot_states import SnapshotStates


class ParameterMappingCache:
    """The parameter mappings of one checkpoint, computed once for all of its optimizers."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.get_stored_mapping = cache(self._build_stored_mapping)
        self.get_config_mapping = cache(self._build_config_mapping)

    def _build_stored_mapping(self, *, includes_blends: bool, retains_state: bool) -> ParameterMapping:
        inputs = list_stored_parameters(self.index.original)
        if self.index.has_change(LayersRepeated) and sort_parameters_by_module(inputs.items) != inputs.items:
            inputs = inputs._replace(order_source=None, has_layers_in_order=False)
        outputs = sort_parameters_in_model_order(inputs.items, list_stored_parameters(self.index).items, self.index)
        return ParameterMapping(self.index, inputs, outputs, includes_blends, retains_state)

    def _build_config_mapping(self, *, includes_blends: bool, retains_state: bool) -> ParameterMapping:
        inputs = list_config_parameters(self.index.original)
        outputs = list_config_parameters(self.index)
        if inputs is None or outputs is None:
            return self.get_stored_mapping(includes_blends=includes_blends, retains_state=retains_state)
        return ParameterMapping(self.index, inputs, outputs.items, includes_blends, retains_state)

    @cached_property
    def changes_structure(self) -> bool:
        return any(ModelEdit(self.index, component).changes_structure for component in list_components(self.index))

    @cached_property
    def original_optimizers(self) -> dict[str | None, SavedOptimizer]:
        """The optimizers among the entries before the edits, by anchor name."""
        return {optimizer.anchor_name: optimizer for optimizer in find_optimizers(self.index.original.entries)}


class _GroupUpdate(NamedTuple):
    file_index: Index
    alignment_method: str
    added_weights: Sequence[str]  # the inserted and duplicated weights that the optimizer now trains


@dataclass
class OptimizerPropagator:
    mappings: ParameterMappingCache
    file_index: Index  # the index whose entries include `optimizer`
    optimizer: SavedOptimizer
    file_name: str | None  # the name of that file in the directory, or None if it is the checkpoint itself

    @property
    def display_name(self) -> str:
        return self.file_name or escape_control_characters(self.optimizer.prefix[:-1]) or "the optimizer"

    def propagate_changes(self, *, reset: bool) -> Index:
        """Return `file_index` with the optimizer to write. With `reset`, its state is reinitialized."""
        try:
            return self._reset_optimizer() if reset else self._apply_edits()
        except OptimizerPropagationError as cause:
            raise SurgeryError(
                f"Cannot apply this edit to {self.display_name} in {self.mappings.index.label}: {cause}.",
                self._format_advice(),
            ) from None

    def validate_alignment(self) -> None:
        """Raise `OptimizerPropagationError` unless the optimizer matches the weights as opened or restored."""
        get_mapping = self.mappings.get_config_mapping if self.file_name else self.mappings.get_stored_mapping
        inputs = get_mapping(includes_blends=False, retains_state=True).inputs
        if inputs.items:
            self._find_alignments(inputs)

    def _format_advice(self) -> str:
        entry_name = "" if self.file_name else self.optimizer.prefix[:-1]
        removal = format_step("drop", entry_name) if entry_name else format_option("weights_only")
        try:
            self._reset_optimizer()
        except OptimizerPropagationError:
            advice = f"Remove it with {removal}"
        else:
            advice = f"Reset its state with {format_option('optimizer', 'reset')}, or remove it with {removal}"
        return f"{advice}. To update it manually, pass {format_option('optimizer', 'keep')}."

    def _apply_edits(self) -> Index:
        if self._is_edited_by_user():
            return self._add_note(self.file_index, "was edited by name, so it is not updated automatically")
        restore_record = self.mappings.index.restore_record
        if self.file_name and restore_record and self.file_name not in restore_record.files:
            self.validate_alignment()
            note = "is not in the snapshot; it matches the restored weights, and is retained"
            self.file_index = self._add_note(self.file_index, note)
        update = self._update_groups(retains_state=not self._has_global_state)
        if update is None:
            return self.file_index
        note = f"was updated; its parameters were matched {update.alignment_method}"
        file_index = self._add_note(update.file_index, note)
        if update.added_weights:
            file_index = self._add_note(file_index, f"now also trains {format_name_list(update.added_weights)}")
        return file_index

    def _reset_optimizer(self) -> Index:
        """Reinitialize the state. The groups are still updated if parameters were added or removed."""
        # State that is loaded by key must exist for every parameter, so it is propagated and then set to zero.
        requires_state = any(is_loaded_by_key(self.file_index, group) for group in self.optimizer.groups)
        update = None if self._is_edited_by_user() else self._update_groups(retains_state=requires_state)
        file_index = update.file_index if update else self.file_index
        optimizers = find_optimizers(file_index.entries)
        optimizer = next(candidate for candidate in optimizers if candidate.prefix == self.optimizer.prefix)
        optimizer = optimizer._replace(weight_copy_keys=self.optimizer.weight_copy_keys)
        groups = _list_group_members(file_index, optimizer if requires_state else _drop_state(optimizer))
        for group, members in zip(optimizer.groups, groups, strict=True):
            settings = read_group_settings(file_index, group)
            for index, member in enumerate(members):
                members[index] = member._replace(state=reset_state(member.state, settings, str(member.key)))
        return self._add_note(rewrite_optimizer(file_index, optimizer, groups), "was reset")

    def _add_note(self, file_index: Index, predicate: str) -> Index:
        return file_index.with_report(Report(notes=[f"{self.display_name} {predicate}"]))

    @property
    def _has_global_state(self) -> bool:
        """Whether the state spans all parameters, like the history of LBFGS, and so can only be removed as a whole."""
        return any(f"{group.prefix}history_size" in self.file_index.entries for group in self.optimizer.groups)

    def _is_edited_by_user(self) -> bool:
        """Whether a step changed the optimizer's parameters, or renamed, reshaped or replaced its state tensors."""
        if self.file_name:
            return False
        optimizer = self.optimizer
        lineages = self.mappings.index.lineages
        original = self.mappings.original_optimizers.get(lineages[optimizer.anchor_name].original_name)
        if original is None or _summarize_optimizer_parameters(original) != _summarize_optimizer_parameters(optimizer):
            return True
        for key, entries in optimizer.state.items():
            if entries.keys() != original.state[key].keys():
                return True
            prefix = optimizer.get_state_prefix(key)
            if any(step is not ValueChange.BLENDED for name in entries for step in lineages[prefix + name].steps):
                return True
        return False

    def _find_alignments(self, inputs: ParameterList, removed_inputs: Collection[int] = ()) -> list[ParameterAlignment]:
        # Global state does not show the shape of any weight.
        optimizer = _drop_state(self.optimizer) if self._has_global_state else self.optimizer
        return find_alignments(optimizer, self.file_name or self.optimizer.prefix, inputs, removed_inputs)

    def _update_groups(self, *, retains_state: bool) -> _GroupUpdate | None:
        """Choose a parameter mapping and apply it. Returns None if the optimizer is unchanged."""
        includes_blends = retains_state and has_weight_copies(self.optimizer)
        if not self.file_name:
            return self._apply_mapping(
                self.mappings.get_stored_mapping(includes_blends=includes_blends, retains_state=retains_state)
            )
        if not self.mappings.changes_structure:  # building the config's model takes seconds, so try without it
            with suppress(OptimizerPropagationError):
                return self._apply_mapping(
                    self.mappings.get_stored_mapping(includes_blends=includes_blends, retains_state=retains_state)
                )
        return self._apply_mapping(
            self.mappings.get_config_mapping(includes_blends=includes_blends, retains_state=retains_state)
        )

    def _apply_mapping(self, mapping: ParameterMapping) -> _GroupUpdate | None:
        edits_matter = mapping.retains_state or self._has_global_state
        affected_inputs = mapping.edited_inputs if edits_matter else mapping.inputs_with_changed_count
        is_renamed = self.optimizer.groups[0].names is not None and mapping.changes_names
        if not mapping.outputs or not (affected_inputs or is_renamed or mapping.inserted_outputs):
            return None
        try:
            alignments = self._find_alignments(mapping.inputs, mapping.removed_inputs)
        except OptimizerPropagationError:
            if affected_inputs and find_model_copies(mapping.inputs.items).keys() >= affected_inputs:
                return None  # only untrained copies were edited
            raise
        return self._rewrite_groups(mapping, alignments, affected_inputs)

    def _rewrite_groups(
        self, mapping: ParameterMapping, alignments: Sequence[ParameterAlignment], affected_inputs: set[int]
    ) -> _GroupUpdate | None:
        """Build the groups under each of `alignments`, and store the result if they all agree."""
        optimizer = self.optimizer
        snapshot_states = None
        if mapping.retains_state:
            snapshot_states = SnapshotStates(mapping.index, self.file_name, optimizer.prefix)
        else:
            optimizer = _drop_state(optimizer)
        unchanged_groups = _list_group_members(self.file_index, optimizer)
        results = [
            GroupBuilder(optimizer, self.file_index, mapping, alignment, snapshot_states).build_groups()
            for alignment in alignments
        ]
        _validate_equivalent_alignments(mapping, alignments, [groups or unchanged_groups for groups in results])
        if results[0] is None and (mapping.retains_state or affected_inputs.isdisjoint(alignments[0].weight_indices)):
            return None
        groups = results[0] or unchanged_groups
        file_index = rewrite_optimizer(self.file_index, self.optimizer, groups)
        if not self.file_name:
            file_index = _reorder_weights(file_index, mapping)
        added_weights = [member.added_weight for member in chain(*groups) if member.added_weight]
        return _GroupUpdate(file_index, alignments[0].method, added_weights)


def _validate_equivalent_alignments(
    mapping: ParameterMapping,
    alignments: Sequence[ParameterAlignment],
    results: Sequence[Sequence[Sequence[GroupMember]]],
) -> None:
    """Raise unless all `alignments` produce the same result. Weight copies would differ between alignments."""
    if len(alignments) == 1:
        return
    if mapping.includes_blends or len(set(map(_summarize_groups, results))) > 1:
        first_parameters = [mapping.inputs.items[alignment.weight_indices[0]] for alignment in alignments]
        names = dict.fromkeys(parameter.container[:-1] or parameter.name for parameter in first_parameters)
        raise OptimizerPropagationError(
            f"the optimizer matches the weights in more than one way, beginning with {format_name_list(names)}"
        )


def _summarize_groups(groups: Sequence[Sequence[GroupMember]]) -> Hashable:
    """Return a hashable summary of the keys, names and edits in `groups`, for comparing alignments."""

    def summarize_member(member: GroupMember) -> Hashable:
        return member.key, member.name, member.steps if member.state.entries else None

    return tuple(tuple(map(summarize_member, members)) for members in groups)


def _summarize_optimizer_parameters(optimizer: SavedOptimizer) -> object:
    """Return a comparable description of the parameters of `optimizer`.

    The groups of a flattened optimizer are inferred from its settings, which a step may change, so they are ignored.
    """
    return optimizer.state.keys() if optimizer.is_flat else [(group.keys, group.names) for group in optimizer.groups]


def _list_group_members(file_index: Index, optimizer: SavedOptimizer) -> list[list[GroupMember]]:
    return [
        [
            GroupMember(key, name, get_parameter_state(file_index, optimizer, key))
            for key, name in zip_longest(group.keys, group.names or ())
        ]
        for group in optimizer.groups
    ]


def _drop_state(optimizer: SavedOptimizer) -> SavedOptimizer:
    return optimizer._replace(state={key: {} for key in optimizer.state})


def _reorder_weights(file_index: Index, mapping: ParameterMapping) -> Index:
    """Sort the weights of `file_index` in the model's new order, which later edits use to align the optimizer."""
    weight_names = dict.fromkeys(parameter.name for parameter in mapping.outputs)
    remaining = iter(weight_names)
    names = [next(remaining) if name in weight_names else name for name in file_index.entries]
    return replace(file_index, entries={name: file_index.entries[name] for name in names})
