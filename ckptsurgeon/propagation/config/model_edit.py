"""One model of a checkpoint before and after the edits, and their effect on its numbered layers."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from ckptsurgeon.contents.changes import Added, ConfigSet, Copied, Recombined, Removed, Renamed
from ckptsurgeon.contents.components import get_component_index
from ckptsurgeon.contents.config.architecture import (
    build_with_decremented_count,
    get_weight_shapes,
    try_build_architecture,
)
from ckptsurgeon.contents.config.keys import flatten_settings, infer_tower
from ckptsurgeon.contents.directory import Component
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.layers import Layer, find_layer_numbers, parse_layer
from ckptsurgeon.names.quantization.weights import get_dequantized_name

_PRECISION_KEY = re.compile(r"dtype$|(^|\.)(quantization|compression)_config(\.|$)")


class LayerList(NamedTuple):
    prefix: str
    old_prefix: str
    old_count: int
    source_numbers: Sequence[int | None]  # the old number of each output layer; None unless it has exactly one


def _get_structural_settings(index: Index) -> dict[str, Any]:
    """Return the config's settings, except those that a cast changes."""
    return {key: value for key, value in flatten_settings(index.config or {}).items() if not _PRECISION_KEY.search(key)}


@dataclass
class ModelEdit:
    """The edits of one component of a checkpoint.

    Attributes:
        prefix: The prefix of the component's names in `checkpoint`. It is empty unless there are several models.
        before: The model as it was opened, with names that lack `prefix`.
        after: The edited model, with names that lack `prefix`.
        has_new_config: Whether the user replaced its whole config.
        set_keys: The dotted config keys that the user set.
    """

    checkpoint: Index
    component: Component

    def __post_init__(self) -> None:
        self.prefix = prefix = self.component.prefix
        self.before = get_component_index(self.checkpoint.original, self.component.original_prefix)
        self.after = get_component_index(self.checkpoint, prefix)
        self.find_counted_lists = cache(self._find_counted_lists)
        key_lists = [change.keys for change in self.checkpoint.changes if isinstance(change, ConfigSet)]
        is_config_replaced = not all(key_lists)
        self.has_new_config = is_config_replaced and (not prefix or self.before.config != self.after.config)
        self.set_keys = {key.removeprefix(prefix) for keys in key_lists for key in keys if key.startswith(prefix)}

    @cached_property
    def source_names(self) -> Mapping[str, list[str]]:
        """For each tensor of `after`, the names in `before` that it is derived from."""
        lineages = self.checkpoint.lineages
        old_prefix = self.component.original_prefix
        return {
            name: [
                original_name.removeprefix(old_prefix) for original_name in lineages[self.prefix + name].original_names
            ]
            for name in self.after.tensors
        }

    @cached_property
    def added_names(self) -> Collection[str]:
        """The tensors that were inserted or duplicated, in order."""
        lineages = self.checkpoint.lineages
        return dict.fromkeys(name for name in self.after.tensors if lineages[self.prefix + name].is_new)

    @property
    def changes_structure(self) -> bool:
        """Whether the edits changed more than values and dtypes."""
        return _get_structural_settings(self.before) != _get_structural_settings(self.after) or self.changes_tensors

    @cached_property
    def changes_tensors(self) -> bool:
        """Whether the edits changed a weight's name or shape."""
        if not self.checkpoint.has_change(Renamed, Removed, Added, Copied, Recombined):
            return self.before.shapes != self.after.shapes
        return get_weight_shapes(self.before) != get_weight_shapes(self.after) or any(
            list(map(get_dequantized_name, sources)) != [get_dequantized_name(name)]
            or self.checkpoint.lineages[self.prefix + name].is_duplicate
            for name, sources in self.source_names.items()
        )

    @property
    def updates_counts(self) -> bool:
        """Whether layer counts are updated automatically. After a `drop`, which may be an error, the user sets them."""
        return self.checkpoint.has_change(Copied)

    @cached_property
    def layer_lists(self) -> list[LayerList]:
        """The lists of layers in `after` that are derived from exactly one list in `before`."""
        old_numbers = find_layer_numbers(self.before.tensors)
        layer_lists = []
        for prefix, sources_by_number in self._map_source_layers().items():
            old_prefixes = {old_prefix for sources in sources_by_number.values() for old_prefix, _ in sources}
            if len(old_prefixes) != 1:
                continue
            old_prefix = old_prefixes.pop()
            source_sets = [sources_by_number[number] for number in sorted(sources_by_number)]
            source_numbers = [min(sources)[1] if len(sources) == 1 else None for sources in source_sets]
            layer_lists.append(LayerList(prefix, old_prefix, len(old_numbers[old_prefix]), source_numbers))
        return layer_lists

    def _map_source_layers(self) -> dict[str, dict[int, set[Layer]]]:
        """Map the prefix and number of each output layer to the input layers that it is derived from."""
        source_layers: dict[str, dict[int, set[Layer]]] = defaultdict(lambda: defaultdict(set))
        for name, sources in self.source_names.items():
            layer = parse_layer(name)
            if layer is not None:
                prefix, number = layer
                source_layers[prefix][number].update(filter(None, map(parse_layer, sources)))
        return source_layers

    def _find_counted_lists(self, key: str, count: int) -> list[LayerList]:
        """Find the layer lists whose length the config's `key`, with the old value `count`, may specify.

        If several lists have that length, they are distinguished by building the model, or else by their names.
        """
        if "expert" in key:
            return []
        candidates = [layers for layers in self.layer_lists if layers.old_count == count]
        smaller = build_with_decremented_count(self.before, key, count) if len(candidates) > 1 else None
        if smaller is None:
            return self._filter_lists_by_tower(candidates, key)
        architecture = try_build_architecture(self.before) or smaller
        names = self.before.shapes
        counted_prefixes = find_layer_numbers(architecture.find_loaded_names(names) - smaller.find_loaded_names(names))
        return [layers for layers in candidates if layers.old_prefix in counted_prefixes]

    def _filter_lists_by_tower(self, candidates: list[LayerList], key: str) -> list[LayerList]:
        modality, side = infer_tower(key)
        if any(infer_tower(layers.prefix).modality == modality for layers in self.layer_lists):
            candidates = [layers for layers in candidates if infer_tower(layers.prefix).modality == modality]
        if not side:
            return candidates
        return [layers for layers in candidates if infer_tower(layers.prefix).side == side] or candidates
