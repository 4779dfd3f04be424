"""The arguments of `pick` and `resize` for a config key."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.edits.shapes.arguments import parse_indices, parse_size
from ckptsurgeon.errors import SurgeryError, format_option
lazy from ckptsurgeon.api.index_files import expand_index_file
lazy from ckptsurgeon.edits.assignment.set_entries import has_top_level_name
lazy from ckptsurgeon.edits.axes.edit import AxisEditor
lazy from ckptsurgeon.edits.axes.stored_tensors import Fills
lazy from ckptsurgeon.edits.lora.rank import resize_rank
lazy from ckptsurgeon.edits.vocabulary.renumbering import add_required_ids, commit_assigned_token_ids, update_token_ids
lazy from ckptsurgeon.init.reinit import build_row_filler
lazy from ckptsurgeon.init.seeds import Seed
lazy from ckptsurgeon.propagation.config.stage import propagate_to_configs


def is_config_key(selector: object, index: Index) -> TypeGuard[str]:
    """Whether `selector` is `config.KEY`. Without a config, a file's own entry named `config` takes precedence."""
    if not isinstance(selector, str) or not selector.startswith("config."):
        return False
    return index.config is not None or not has_top_level_name(index, "config")


def validate_axis_options(selector: str, dim: int, exclude: object) -> None:
    if dim != 0 or exclude is not None:
        raise SurgeryError(
            f"{selector} determines its tensors and their dimensions, but got dim={dim} and exclude={exclude!r}.",
            "Omit those options, or select the tensors by name.",
        )


def pick_config_axis(index: Index, selector: str, indices: Any) -> Index:
    """Pick `indices`, which may also be a dict or a sequence with one list of indices for each layer."""
    if selector.endswith(".vocab_size"):
        index = commit_assigned_token_ids(index)
    if isinstance(indices, Mapping):
        ranges_by_layer = {layer: _parse_layer_indices(item) for layer, item in indices.items()}
        return _create_editor(index, selector).pick_units_per_layer(ranges_by_layer)
    indices = _convert_array_to_list(indices)
    if isinstance(indices, (list, tuple)) and any(_is_index_list(item) for item in indices[:1]):
        layer_ranges = list(map(_parse_layer_indices, indices))
        return _create_editor(index, selector).pick_units_per_layer(layer_ranges)
    index_ranges = _parse_layer_indices(indices)
    return _create_editor(index, selector).pick_units(index_ranges)


def pick_required_tokens(index: Index, selector: object, indices: Any, dim: int, exclude: object) -> Index:
    """Pick the token ids `indices`, and the further ids that the tokenizer requires."""
    if not is_config_key(selector, index) or not selector.endswith(".vocab_size"):
        raise SurgeryError(f"{format_option('add_required')} requires config.vocab_size, but got {selector!r}.")
    validate_axis_options(selector, dim, exclude)
    editor = _create_editor(index, selector)
    index, ids = add_required_ids(index, editor.prefix, editor.expand_indices(_parse_layer_indices(indices)).tolist())
    return pick_config_axis(index, selector, ids)


def resize_config_axis(index: Index, selector: str, size: int | str, fill: Any, seed: int | None) -> Index:
    new_size = parse_size(size)
    if selector == "config.r" and index.roles.find_names(Role.LORA_FACTOR):
        if fill != "mean" or seed is not None:
            raise SurgeryError(
                f"config.r determines the new elements of an adapter, but got fill={fill!r} and seed={seed}.",
                "Omit those options, or resize the factors by name.",
            )
        return resize_rank(index, new_size)
    shared_seed = Seed(seed)
    standard_normal = build_row_filler("normal", shared_seed)
    assert standard_normal is not None
    fills = Fills(build_row_filler(fill, shared_seed), standard_normal)
    return _create_editor(index, selector).resize_axis(new_size, fills)


def _create_editor(index: Index, selector: str) -> AxisEditor:
    if index.config is None:
        raise SurgeryError(
            f"{index.label} has no config.", "Pass the model's directory, which contains config.json, as the input."
        )
    updated = index
    if index.changes:
        updated = propagate_to_configs(update_token_ids(index, keep_config=True), keep_config=True)
    return AxisEditor(index, updated, selector)


def _parse_layer_indices(indices: Any) -> list[range]:
    return parse_indices(expand_index_file(_convert_array_to_list(indices)))


def _convert_array_to_list(indices: Any) -> Any:
    """Convert a tensor or a NumPy array, whose elements are slow to read one at a time."""
    return indices.tolist() if hasattr(indices, "tolist") else indices


def _is_index_list(item: object) -> bool:
    return isinstance(_convert_array_to_list(item), (str, list, tuple, range))
