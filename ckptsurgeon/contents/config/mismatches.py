"""The differences between a checkpoint's tensors and those of its config's model."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ckptsurgeon.contents.config.architecture import Architecture, get_weight_shapes
from ckptsurgeon.contents.index import Index
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.names.layers import mask_numbers
from ckptsurgeon.names.segments import is_number, with_ancestors
from ckptsurgeon.tensors.lazy import Shape


class Mismatch(NamedTuple):
    name: str  # in the model; for an unexpected tensor, in the checkpoint
    expected: Shape | None = None  # None if the model ignores the tensor
    actual: Shape | None = None  # None if the tensor is missing or unexpected


def find_shape_mismatches(index: Index, architecture: Architecture) -> list[Mismatch]:
    """Find the tensors of `architecture` that `index` lacks, or stores with a different shape."""
    stored_shapes = get_weight_shapes(index)
    loaded_shapes: dict[str, Shape | None] = {}
    for loading in architecture.plan_loading(stored_shapes):
        loaded_shapes |= loading.infer_result_shapes(stored_shapes)
    mismatches = []
    for name, expected in architecture.shapes.items():
        actual = loaded_shapes.get(name)
        is_present = any(alias in loaded_shapes for alias in architecture.ties.get_group(name))
        is_missing = not is_present and not transformers_api.is_optional_tensor(architecture.model, name)
        if is_missing or actual not in (None, expected):
            mismatches.append(Mismatch(name, expected, actual))
    return mismatches


def find_unexpected_tensors(index: Index, architecture: Architecture) -> list[str]:
    """Find the tensors of `index` that `architecture` does not load."""
    names = get_weight_shapes(index)
    loaded = architecture.find_loaded_names(names)
    return [name for name in names if name not in loaded]


def find_ignored_weights(index: Index, architecture: Architecture) -> list[str]:
    """Find the unexpected tensors that indicate that `architecture` is smaller than the model in `index`.

    Those are surplus layers, and parameters that the config has switched off. Published checkpoints also carry harmless
    extras, such as attention masks and the heads of other tasks, which are neither.
    """
    unexpected = find_unexpected_tensors(index, architecture)
    loaded = get_weight_shapes(index).keys() - unexpected
    in_surplus_layers = _find_surplus_layers(unexpected, loaded)
    return [
        name
        for name in unexpected
        if (name in in_surplus_layers or architecture.is_disabled_parameter(name))
        and not transformers_api.is_ignored_checkpoint_tensor(architecture.model, name)
    ]


def _find_surplus_layers(unexpected: Collection[str], loaded: Collection[str]) -> set[str]:
    """Find the `unexpected` tensors of each fully ignored layer whose name patterns all occur in other layers.

    A layer with further kinds has another purpose, such as multi-token prediction.
    """
    loaded_paths = with_ancestors(loaded)
    known_patterns = set(map(mask_numbers, loaded))
    names_by_layer = defaultdict(list)
    for name in unexpected:
        unused_paths = [path for path in with_ancestors([name]) if path not in loaded_paths]
        parent, _, segment = unused_paths[-1].rpartition(".") if unused_paths else ("", "", "")
        if is_number(segment):
            names_by_layer[parent, segment].append(name)
        else:
            known_patterns.add(mask_numbers(name))
    layers = [names for names in names_by_layer.values() if known_patterns.issuperset(map(mask_numbers, names))]
    return {name for names in layers for name in names}
