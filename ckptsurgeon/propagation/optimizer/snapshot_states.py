"""Looks up the optimizer state that a snapshot has for the weights restored from it."""

from collections.abc import Mapping
from dataclasses import replace

from ckptsurgeon.contents.changes import RestoredValues, SnapshotContent
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer, find_optimizers
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.propagation.optimizer.alignment import find_alignments
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.parameter_state import ParameterState, get_parameter_state
from ckptsurgeon.propagation.optimizer.parameters import list_config_parameters, list_stored_parameters

type _StatesByName = Mapping[str, ParameterState | None]  # None where the state is ambiguous


class SnapshotStates:
    """The states of the optimizer at `prefix` in `file_name`, or in the checkpoint itself if `file_name` is None."""

    def __init__(self, index: Index, file_name: str | None, prefix: str) -> None:
        self._directory = index.directory
        self._file_name = file_name
        self._prefix = prefix
        self._cache: dict[SnapshotContent, _StatesByName | None] = {}

    def find_state(self, step: RestoredValues) -> ParameterState | None:
        """Return the state of the weight that `step` restored, or None if its snapshot lacks this optimizer."""
        if step.snapshot not in self._cache:
            self._cache[step.snapshot] = self._read_states(step.snapshot)
        states = self._cache[step.snapshot]
        if states is None:
            return None
        state = states.get(step.name, ParameterState({}))
        if state is None:
            raise OptimizerPropagationError(
                f"the parameter for {escape_control_characters(step.name)} cannot be identified in the snapshot's "
                "optimizer"
            )
        return state

    def _read_states(self, snapshot: SnapshotContent) -> _StatesByName | None:
        weights = replace(snapshot.weights, directory=self._directory)
        file_index = weights
        if self._file_name:
            open_file = snapshot.optimizers.get(self._file_name)
            if open_file is None:
                return None
            file_index = open_file()
        for optimizer in find_optimizers(file_index.entries):
            if optimizer.prefix == self._prefix:
                return self._map_states_to_weights(optimizer, file_index, weights)
        return None

    def _map_states_to_weights(self, optimizer: SavedOptimizer, file_index: Index, weights: Index) -> _StatesByName:
        config_parameters = list_config_parameters(weights) if self._file_name else None
        parameters = config_parameters or list_stored_parameters(weights)
        alignments = find_alignments(optimizer, self._file_name or self._prefix, parameters)
        states: dict[str, ParameterState | None] = {}
        for alignment in alignments:
            for cluster in alignment.clusters:
                refs = (*cluster.refs, *cluster.shapeless_refs)
                keys = [optimizer.groups[group_index].keys[index] for group_index, index in refs]
                state: ParameterState | None = None
                if not any(optimizer.state[key] for key in keys):
                    state = ParameterState({})
                elif cluster.is_exact and len(alignments) == 1:
                    state = get_parameter_state(file_index, optimizer, keys[0])
                for weight_index in cluster.weight_indices:
                    states.update(dict.fromkeys(parameters.items[weight_index].stored_names, state))
        return states
