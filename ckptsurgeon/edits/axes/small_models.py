"""Finds small variants of a model that represent it in an experiment on one of its axes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from ckptsurgeon import limits
from ckptsurgeon.contents.config.architecture import Architecture, build_variant
from ckptsurgeon.contents.config.axes import Axis, NonlinearAxisError, measure_axis
from ckptsurgeon.contents.config.axis_keys import ModelSettings
from ckptsurgeon.contents.config.updates import with_settings
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.axes.experiments import Experiment
from ckptsurgeon.edits.axes.layouts import get_dim_pattern
from ckptsurgeon.edits.axes.selections import UnitSelection, get_layer_name, list_axis_layers
from ckptsurgeon.edits.axes.shrinking import DEPTHS, Settings, iter_width_settings, shrink_depth
from ckptsurgeon.names.layers import mask_numbers


def iter_experiments(
    index: Index, settings: ModelSettings, axis: Axis, selection: UnitSelection
) -> Iterator[Experiment]:
    """Yield experiments on ever larger variants of the model of `index`, each with all kinds of layers of `axis`."""
    for changes in _iter_shrinking_settings(index, settings, axis, len(selection.units)):
        architecture = build_variant(index, changes)
        if architecture is None or _count_elements(architecture) > limits.MAX_PROBE_ELEMENTS:
            continue
        small_index = replace(index, config=with_settings(settings.config, changes))
        small_settings = ModelSettings(small_index, architecture)
        keys = small_settings.get_axis_keys(axis.keys.key)
        try:
            small_axis = measure_axis(small_index, architecture, keys) if keys else None
        except NonlinearAxisError:
            continue
        if small_axis is None or _summarize_axis(small_axis) != _summarize_axis(axis):
            continue
        try:
            experiment = Experiment(small_settings, small_axis, selection)
        except Exception:  # the meta device skips the initialization, which may reject these sizes with any error
            continue
        yield experiment


def _iter_shrinking_settings(index: Index, settings: ModelSettings, axis: Axis, new_count: int) -> Iterator[Settings]:
    """Yield distinct settings for small models, at the depths at which no kind of layer with `axis` is missing."""
    signatures = _map_layer_signatures(axis.architecture)
    required_signatures = {signatures[layer] for layer in list_axis_layers(axis) if layer}
    axis_settings = axis.keys.build_settings(axis.count, axis.keys.group_count)
    tried = []
    for depth in DEPTHS:
        depth_settings = axis_settings | shrink_depth(settings, depth)
        shallow = build_variant(index, depth_settings)
        if shallow is None or not required_signatures.issubset(_map_layer_signatures(shallow).values()):
            continue
        for width_settings in iter_width_settings(settings, axis, new_count):
            changes = depth_settings | width_settings
            if changes not in tried:
                tried.append(changes)
                yield changes


def _map_layer_signatures(architecture: Architecture) -> dict[str, object]:
    """Map the name of each layer to a value that is equal for layers with the same names and shapes."""
    shapes_by_layer = defaultdict(set)
    for name, shape in architecture.shapes.items():
        shapes_by_layer[get_layer_name(name)].add((mask_numbers(name), shape))
    return {layer: frozenset(shapes) for layer, shapes in shapes_by_layer.items()}


def _count_elements(architecture: Architecture) -> int:
    return sum(tensor.numel() for tensor in chain(architecture.model.parameters(), architecture.model.buffers()))


def _summarize_axis(axis: Axis) -> object:
    """Return what a shrunken model's axis must have in common with the original."""
    dims = {
        (get_dim_pattern(*key), extent.unit_rows > 0, extent.group_rows > 0) for key, extent in axis.extents.items()
    }
    return dims, set(map(mask_numbers, axis.unit_lists)), axis.count, axis.keys.group_count
