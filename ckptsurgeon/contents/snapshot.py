"""The content of a snapshot, independent of whether it is in memory or in a store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.tensors.lazy import LazyTensor

# The stored names of a manifest's sections
_WEIGHTS_KEY = "weights"
_NON_PERSISTENT_KEY = "hidden"
_OPTIMIZER_STATE_KEY = "moments"

COMPACTION_THRESHOLD = 2 / 3
"""A slab or pack is compacted once less than this fraction is in use, so its size is at most 1.5x its live data."""


@dataclass(frozen=True)
class Snapshot:
    weights: Index  # a model's state_dict, or all entries of a file
    is_complete: bool  # whether it was captured without a selection or a scope
    non_persistent: Mapping[str, LazyTensor] = field(default_factory=dict)  # tensors that the state_dict omits
    optimizer_state: Mapping[str, LazyTensor] = field(default_factory=dict)  # the optimizers' tensors
    # Returns a new copy of the remaining training state. None for a snapshot of a file.
    get_training_state: Callable[[], Any] | None = None
    file_name: str | None = None
    # Whether a scoped manager captured it without a selection: it has all training state, but only part of the model.
    is_scoped: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the user's JSON data, such as the step and the loss

    @property
    def sections(self) -> dict[str, Mapping[str, LazyTensor]]:
        """All tensors, by their section in a manifest."""
        weights = {name: entry.data for name, entry in self.weights.tensors.items()}
        return {
            _WEIGHTS_KEY: weights,
            _NON_PERSISTENT_KEY: self.non_persistent,
            _OPTIMIZER_STATE_KEY: self.optimizer_state,
        }

    @cached_property
    def restorable_index(self) -> Index:
        """`weights`, with the non-persistent buffers."""
        buffers = {name: TensorEntry(data) for name, data in self.non_persistent.items()}
        return replace(self.weights, entries={**self.weights.entries, **buffers}) if buffers else self.weights
