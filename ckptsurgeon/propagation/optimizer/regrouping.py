"""Computes the parameter groups and the state that one optimizer has after the edits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from ckptsurgeon.contents.changes import Lineage, RestoredValues, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer, StateKey
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import parse_layer
from ckptsurgeon.propagation.optimizer.alignment import ParameterAlignment, derive_optimizer_name
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.inserted_parameters import InsertedParameters, validate_known_model_index
from ckptsurgeon.propagation.optimizer.parameter_mapping import ParameterMapping
from ckptsurgeon.propagation.optimizer.parameter_state import (
    ParameterState,
    clone_state,
    get_parameter_state,
    read_group_settings,
    rearrange_state,
    reset_state,
    update_weight_copies,
)
from ckptsurgeon.propagation.optimizer.parameters import Parameter
from ckptsurgeon.propagation.optimizer.rewriting import GroupMember
from ckptsurgeon.propagation.optimizer.shape_alignment import Cluster, ParameterRef
from ckptsurgeon.propagation.optimizer.snapshot_states import SnapshotStates
from ckptsurgeon.tensors.lazy import LazyTensor

type _MoveKey = tuple[str, int, int]
"""The prefix within which a member is reordered, followed by its sort key there."""

type _KeyedMember = tuple[_MoveKey | None, GroupMember]  # the key is None if the member does not move


@dataclass
class GroupBuilder:
    """Builds the new groups of `optimizer` under one `alignment`."""

    optimizer: SavedOptimizer
    file_index: Index  # the checkpoint, or the separate file that contains the optimizer
    mapping: ParameterMapping
    alignment: ParameterAlignment
    snapshot_states: SnapshotStates | None  # None if state is not restored from snapshots

    def build_groups(self) -> list[list[GroupMember]] | None:
        """Return the new groups, or None if the optimizer is unchanged."""
        if self.mapping.removed_inputs.issuperset(self.alignment.weight_indices):
            return None  # its whole model was removed
        inserted = InsertedParameters(self.optimizer, self.file_index, self.mapping, self.alignment)
        if not self._edited_refs and not inserted.output_indices:
            return None
        inputs_by_ref = {ref: input_index for input_index, ref in self._edited_refs.items()}
        groups = []
        for group_index, group in enumerate(self.optimizer.groups):
            members: list[_KeyedMember] = []
            for index, key in enumerate(group.keys):
                name = group.names[index] if group.names else None
                member = GroupMember(key, name, get_parameter_state(self.file_index, self.optimizer, key))
                input_index = inputs_by_ref.get((group_index, index))
                if input_index is None:
                    members.append((None, member))
                else:
                    members += self._iter_derived_members(input_index, member, group_index)
            groups.append(inserted.add_group_members(_sort_moved_members(members), group_index))
        return groups

    @cached_property
    def _has_state(self) -> bool:
        return any(self.optimizer.state.values())

    @cached_property
    def _edited_refs(self) -> dict[int, ParameterRef]:
        """The reference of each affected input parameter that is trained. Raises if an ambiguity affects the result."""
        clusters = self.alignment.clusters
        if not self._has_state:
            clusters = _merge_shapeless_clusters(clusters)
        refs: dict[int, ParameterRef] = {}
        for cluster in clusters:
            affected = dict.fromkeys(filter(self._affects_optimizer, cluster.weight_indices))
            if not affected or self._can_skip_cluster_update(cluster, affected):
                continue
            if not (
                cluster.is_exact
                or self._has_equivalent_changes(cluster)
                or self._has_interchangeable_parameters(cluster)
            ):
                raise self._build_ambiguity_error(next(iter(affected)), cluster)
            for input_index, ref in zip(cluster.weight_indices, cluster.refs, strict=False):
                if input_index in affected:
                    refs[input_index] = ref
        return refs

    def _get_state_key(self, ref: ParameterRef) -> StateKey:
        group_index, index = ref
        return self.optimizer.groups[group_index].keys[index]

    def _has_parameter_state(self, refs: Iterable[ParameterRef]) -> bool:
        return any(self.optimizer.state[self._get_state_key(ref)] for ref in refs)

    def _affects_optimizer(self, input_index: int) -> bool:
        change = self.mapping.changes[input_index]
        if self.optimizer.groups[0].names is not None:
            output_names = [self.mapping.outputs[index].name for index in change.derived_indices]
            return change.is_edited or output_names != [self.mapping.inputs.items[input_index].name]
        if self._has_state:
            return change.is_edited
        return change.changes_count or any(isinstance(step, RestoredValues) for step in change.steps)

    def _can_skip_cluster_update(self, cluster: Cluster, affected: Collection[int]) -> bool:
        """Whether the `affected` weights of `cluster` have no state, and their count and order are unchanged."""
        changes = (self.mapping.changes[input_index] for input_index in affected)
        if any(change.changes_count or change.is_moved for change in changes):
            return False
        return not cluster.refs and not self._has_parameter_state(cluster.shapeless_refs)

    def _has_equivalent_changes(self, cluster: Cluster) -> bool:
        """Whether all weights of `cluster` have the same change, so that any assignment gives the same result."""
        changes = [self.mapping.changes[input_index] for input_index in cluster.weight_indices]
        if cluster.shapeless_refs and (changes[0].changes_count or self._has_parameter_state(cluster.shapeless_refs)):
            return False
        return all(map(changes[0].is_equivalent, changes))

    def _has_interchangeable_parameters(self, cluster: Cluster) -> bool:
        """Whether each weight of `cluster` is trained, in the same group, by an optimizer without state."""
        return not self._has_state and len(cluster.refs) == len(cluster.weight_indices) and cluster.has_single_group

    def _build_ambiguity_error(self, input_index: int, cluster: Cluster) -> OptimizerPropagationError:
        inputs = self.mapping.inputs
        name = escape_control_characters(inputs.items[input_index].name)
        message = f"the optimizer parameter for {name} cannot be identified"
        other_names = [inputs.items[index].name for index in cluster.weight_indices if index != input_index]
        if other_names:
            message += f", since that weight has the same shape as {format_name_list(other_names, 2)}"
        if inputs.order_source is None:
            message += ", and neither the file nor a config specifies the order of the weights"
        return OptimizerPropagationError(message)

    def _iter_derived_members(self, input_index: int, member: GroupMember, group_index: int) -> Iterator[_KeyedMember]:
        """Yield the members that replace `member`, the optimizer's entry for the parameter `input_index`."""
        inputs = self.mapping.inputs
        change = self.mapping.changes[input_index]
        is_unordered = inputs.order_source is None and self._has_state and not isinstance(member.key, str)
        if change.is_moved and is_unordered and not (change.derived_layers and inputs.has_layers_in_order):
            raise OptimizerPropagationError(
                f"{escape_control_characters(inputs.items[input_index].name)} was reordered, "
                "and neither the file nor a config specifies the order of the weights"
            )
        for output_index in change.derived_indices:
            self._validate_derived_parameter(output_index, group_index)
            if self.mapping.source_indices[output_index][0] != input_index:
                continue  # a concatenated parameter replaces only its first source
            derived_member = self._derive_member(input_index, output_index, member, group_index)
            move_key = self._get_move_key(input_index, output_index, is_unordered) if change.is_moved else None
            yield move_key, derived_member

    def _validate_derived_parameter(self, output_index: int, group_index: int) -> None:
        for input_index in self.mapping.source_indices[output_index]:
            ref = self._edited_refs.get(input_index)
            if ref is None or ref[0] != group_index:
                name = escape_control_characters(self.mapping.outputs[output_index].name)
                raise OptimizerPropagationError(
                    f"the concatenated inputs of {name} are not all in parameter group {group_index}"
                )
        if self.mapping.lineages[output_index].is_new:
            validate_known_model_index(self.optimizer, self.mapping, output_index)

    def _derive_member(self, input_index: int, output_index: int, member: GroupMember, group_index: int) -> GroupMember:
        output = self.mapping.outputs[output_index]
        lineage = self.mapping.lineages[output_index]
        state = self._derive_state(lineage, output, group_index)
        is_first = output_index == self.mapping.changes[input_index].derived_indices[0]
        return GroupMember(
            key=member.key if is_first else None,
            name=member.name and derive_optimizer_name(member.name, self.mapping.inputs.items[input_index], output),
            state=state if is_first else clone_state(state),
            steps=lineage.steps,
            added_weight=output.name if lineage.is_new else None,
        )

    def _get_move_key(self, input_index: int, output_index: int, is_unordered: bool) -> _MoveKey:
        output = self.mapping.outputs[output_index]
        layer = parse_layer(output.name) if is_unordered else None
        if layer is not None:  # within a layer, the optimizer's order is retained
            return *layer, self._edited_refs[input_index][1]
        # State_dicts have no relative order, unless they are the items of a list.
        list_item = parse_layer(output.container)
        prefix = list_item[0] if list_item else output.container
        return prefix, output_index, 0

    def _derive_state(self, lineage: Lineage, output: Parameter, group_index: int) -> ParameterState:
        weight = None
        if output.conversion_index is None and output.stored_names:
            weight = self.mapping.index.tensors[output.stored_names[0]].data
        state = self._replay_lineage(lineage, output, group_index, weight)
        if not (self.mapping.includes_blends and lineage.has_new_values):
            return state
        if weight is None:
            raise OptimizerPropagationError(
                f"the optimizer's copy of {escape_control_characters(output.name)} cannot be computed from the stored "
                "tensors"
            )
        return update_weight_copies(state, weight, output.name)

    def _replay_lineage(
        self, lineage: Lineage, output: Parameter, group_index: int, weight: LazyTensor | None
    ) -> ParameterState:
        """Apply the steps of `lineage` to the state of its sources.

        `lineage` is that of `output` or of a tensor that was concatenated into it. `weight` is its result, if known.
        """
        states = [self._replay_lineage(source, output, group_index, None) for source in lineage.inputs]
        input_index = (
            None if lineage.original_name is None else self.mapping.find_input_index(lineage.original_name, output)
        )
        if input_index is not None:
            key = self._get_state_key(self._edited_refs[input_index])
            states = [get_parameter_state(self.file_index, self.optimizer, key)]
        settings = read_group_settings(self.file_index, self.optimizer.groups[group_index])
        for step_index, step in enumerate(lineage.steps):
            if callable(step):
                is_last_shape_edit = not any(map(callable, lineage.steps[step_index + 1 :]))
                states = [rearrange_state(states, step, settings, output.name, weight if is_last_shape_edit else None)]
            elif step is not ValueChange.BLENDED:
                restored_state = self._find_restored_state(step)
                states = [restored_state or reset_state(states[0], settings, output.name)]
        return states[0] if states else ParameterState({})

    def _find_restored_state(self, step: ValueChange | RestoredValues) -> ParameterState | None:
        if not isinstance(step, RestoredValues) or self.snapshot_states is None:
            return None
        state = self.snapshot_states.find_state(step)
        return None if state is None else clone_state(state)


def _merge_shapeless_clusters(clusters: Sequence[Cluster]) -> list[Cluster]:
    """Merge the clusters that share the shapeless parameters, if together they have one parameter for each weight."""
    sharing = [cluster for cluster in clusters if cluster.shapeless_refs]
    weight_indices = [index for cluster in sharing for index in cluster.weight_indices]
    refs = [ref for cluster in sharing for ref in cluster.refs]
    if sharing:
        refs += sharing[0].shapeless_refs
    if len(weight_indices) != len(refs):
        return list(clusters)
    return [Cluster(weight_indices, refs), *(cluster for cluster in clusters if not cluster.shapeless_refs)]


def _sort_moved_members(members: Sequence[_KeyedMember]) -> list[GroupMember]:
    """Sort the `members` that have a move key within each prefix. Members without a key retain their indices."""
    moved = [(move_key, member) for move_key, member in members if move_key]
    stacks_by_prefix = defaultdict(list)
    for move_key, member in sorted(moved, key=itemgetter(0), reverse=True):
        stacks_by_prefix[move_key[0]].append(member)
    return [stacks_by_prefix[move_key[0]].pop() if move_key else member for move_key, member in members]
