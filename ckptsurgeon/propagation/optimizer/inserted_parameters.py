"""Adds inserted weights to an optimizer, with initial state, in the group of the other weights of their kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.propagation.optimizer.alignment import ParameterAlignment, derive_optimizer_name
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.parameter_mapping import ParameterMapping
from ckptsurgeon.propagation.optimizer.parameter_state import (
    create_initial_state,
    get_parameter_state,
    read_group_settings,
)
from ckptsurgeon.propagation.optimizer.parameters import Parameter
from ckptsurgeon.propagation.optimizer.rewriting import GroupMember
from ckptsurgeon.propagation.optimizer.shape_alignment import ParameterRef

type _ParameterKind = tuple[str, int]
"""The last segment of a name, and the number of dimensions up to 2. It separates biases, norm weights and matrices."""

_BIAS = ("bias", 1)
_NORM_WEIGHT = ("weight", 1)


@dataclass
class InsertedParameters:
    """Assigns each inserted parameter to the group of its peers, the input parameters of the same kind.

    In a model without biases, the peers of a bias are the norm weights.
    """

    optimizer: SavedOptimizer
    file_index: Index
    mapping: ParameterMapping
    alignment: ParameterAlignment

    @cached_property
    def output_indices(self) -> list[int]:
        """Indices of the parameters that were inserted into this optimizer's model."""
        outputs = self.mapping.outputs
        containers = {
            outputs[output_index].container
            for input_index in self.alignment.weight_indices
            for output_index in self.mapping.changes[input_index].derived_indices
        }
        return [index for index in self.mapping.inserted_outputs if outputs[index].container in containers]

    def add_group_members(self, members: Sequence[GroupMember], group_index: int) -> list[GroupMember]:
        """Return `members`, the existing parameters of a group, with its inserted parameters in the model's order."""
        inserted = [
            index
            for index in self.output_indices
            if self._get_group_index(self._find_peer_parameter_index(index)) == group_index
        ]
        if not inserted:
            return list(members)
        existing: set[int] = set()
        for input_index in self._refs:
            if self._get_group_index(input_index) == group_index:
                existing.update(self.mapping.changes[input_index].derived_indices)
        if len(existing) != len(members):
            names = format_name_list(self.mapping.outputs[index].name for index in inserted)
            raise OptimizerPropagationError(
                f"the index of {names} in parameter group {group_index} cannot be determined"
            )
        remaining = iter(members)
        return [
            next(remaining) if index in existing else self._create_member(index)
            for index in sorted([*existing, *inserted])
        ]

    @cached_property
    def _refs(self) -> dict[int, ParameterRef]:
        """A reference for each input parameter that is certainly trained. Only its group index is certain."""
        refs_by_input: dict[int, ParameterRef] = {}
        for cluster in self.alignment.clusters:
            refs = [*cluster.refs, *cluster.shapeless_refs]
            if len(refs) == len(cluster.weight_indices) and len({group_index for group_index, _ in refs}) == 1:
                refs_by_input.update(zip(cluster.weight_indices, refs, strict=True))
        return refs_by_input

    @cached_property
    def _inputs_by_kind(self) -> defaultdict[_ParameterKind, list[int]]:
        inputs = self.mapping.inputs.items
        containers = {inputs[input_index].container for input_index in self.alignment.weight_indices}
        inputs_by_kind = defaultdict(list)
        for input_index, parameter in enumerate(inputs):
            if parameter.container in containers:
                inputs_by_kind[_get_parameter_kind(parameter)].append(input_index)
        return inputs_by_kind

    def _get_group_index(self, input_index: int) -> int | None:
        return self._refs[input_index][0] if input_index in self._refs else None

    def _find_peer_parameter_index(self, output_index: int) -> int:
        """Return the input index of one peer. Raises unless all peers are trained, and in the same group."""
        output = self.mapping.outputs[output_index]
        kind = _get_parameter_kind(output)
        peers = self._inputs_by_kind[kind]
        if not peers and kind == _BIAS:
            peers = self._inputs_by_kind[_NORM_WEIGHT]
        group_indices = set(map(self._get_group_index, peers))
        if len(group_indices) != 1 or None in group_indices or not output.stored_names:
            raise OptimizerPropagationError(
                f"{format_name_list([output.name])} is new, and its parameter group, if any, cannot be determined"
            )
        return peers[0]

    def _create_member(self, output_index: int) -> GroupMember:
        output = self.mapping.outputs[output_index]
        peer_index = self._find_peer_parameter_index(output_index)
        validate_known_model_index(self.optimizer, self.mapping, output_index)
        group_index, index_in_group = self._refs[peer_index]
        group = self.optimizer.groups[group_index]
        peer_state = get_parameter_state(self.file_index, self.optimizer, group.keys[index_in_group])
        weight = self.mapping.index.tensors[output.stored_names[0]].data
        state = create_initial_state(peer_state, read_group_settings(self.file_index, group), weight, output.name)
        name = None
        if group.names:
            name = derive_optimizer_name(group.names[index_in_group], self.mapping.inputs.items[peer_index], output)
        return GroupMember(None, name, state, added_weight=output.name)


def validate_known_model_index(optimizer: SavedOptimizer, mapping: ParameterMapping, output_index: int) -> None:
    """Raise if the index of a new parameter is unknown. torch loads state by index even if it stores names."""
    is_loaded_by_index = any(entries and not isinstance(key, str) for key, entries in optimizer.state.items())
    if is_loaded_by_index and not mapping.has_known_model_index(output_index):
        name = escape_control_characters(mapping.outputs[output_index].name)
        raise OptimizerPropagationError(
            f"{name} is new, and neither the file nor a config specifies its index in model.parameters()"
        )


def _get_parameter_kind(parameter: Parameter) -> _ParameterKind:
    return parameter.name.rpartition(".")[2], min(len(parameter.shape), 2)
