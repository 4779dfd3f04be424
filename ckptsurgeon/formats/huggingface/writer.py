"""Planning a Hugging Face directory: the shards, their index, the config and the other files."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.directory import Component
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, format_option, format_step
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.format import SaveRequest
from ckptsurgeon.formats.huggingface.file_names import (
    CONFIG_FILE,
    WEIGHTS_FILE_KEY,
    WeightsName,
    get_weights_family,
    is_shard_index,
)
from ckptsurgeon.formats.saved_offsets import update_saved_offsets
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.local_directories import list_directory
from ckptsurgeon.storage.paths import is_same_path
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.storage.writer import Output, plan_raw_file
from ckptsurgeon.tensors.dtypes import parse_float_dtype
lazy from ckptsurgeon.formats.huggingface.other_files import OtherFilesPlan
lazy from ckptsurgeon.formats.torch.writers import plan_file_in_input_format

_DTYPE_VARIANTS = ("fp16", "bf16", "fp32")

type _Shards = Mapping[str, Mapping[str, TensorEntry]]  # the tensors of each shard, by its file name


@dataclass
class _ExistingWeights:
    """The effect of a save on the weights files that are already in the output directory."""

    obsolete: list[str] = field(default_factory=list)  # to delete, unless they are overwritten
    deleted: list[str] = field(default_factory=list)  # obsolete files that are neither overwritten nor edited in place
    stale: list[str] = field(default_factory=list)  # files that remain, with the old weights

    def add_component(
        self, component: Component, weights_name: WeightsName, outputs: Collection[str], request: SaveRequest
    ) -> None:
        """Classify the files in the directory of `component`, which will be written as `outputs`.

        Only weights that are edited in place are obsolete, and files that a loader could mistake for the new weights.
        """
        names = list_directory(os.path.join(request.path, component.directory))
        shadowing_paths = [component.directory + name for name in names if weights_name.matches_file_name(name)]
        family_paths = [component.directory + name for name in names if get_weights_family(name) == component.file_stem]
        edited_paths = component.weight_paths if request.in_place else []
        self.obsolete += [*edited_paths, *shadowing_paths]
        for path in dict.fromkeys(family_paths + shadowing_paths):
            if path not in self.obsolete:
                self.stale.append(path)
            elif path not in outputs and path not in edited_paths:
                self.deleted.append(path)


def plan_directory(index: Index, request: SaveRequest) -> PlannedSave:
    """Plan saving `index` as a directory: the files to write, the old weights to delete, and the report's notes."""
    _validate_destination(index, request)
    _validate_components(index)
    other_files = OtherFilesPlan(index, request)
    existing_weights = _ExistingWeights()
    outputs: dict[str, Output] = {}
    weights_names = []
    watched_paths = []
    for component in list_components(index):
        weights_name = _choose_weights_name(index, component, request)
        component_outputs = _plan_component(index, component, weights_name, request)
        component_outputs = {component.directory + name: output for name, output in component_outputs.items()}
        existing_weights.add_component(component, weights_name, component_outputs, request)
        for name in (weights_name.single_file, weights_name.shard_index, component.config_file):
            watched_paths.append(component.directory + name)
        weights_names.append(weights_name)
        outputs |= component_outputs
    _validate_input_not_deleted(index, request, existing_weights.deleted)
    for name, output in other_files.outputs.items():
        outputs.setdefault(name, output)
    files_by_note = {
        "these earlier weights are deleted": existing_weights.deleted,
        "these files still contain the old weights": existing_weights.stale,
        **other_files.files_by_note,
    }
    notes = [f"{note}: {', '.join(names)}" for note, names in files_by_note.items() if names]
    notes += _describe_variants(list_components(index), weights_names)
    accounted_files = other_files.accounted_files
    if request.in_place:
        accounted_files = [*existing_weights.deleted, *accounted_files]
    # The shard index and the config are written last, so that no library loads a partly written directory.
    write_order = sorted(outputs, key=lambda name: (name.endswith(CONFIG_FILE), is_shard_index(name)))
    return PlannedSave(
        request.path,
        {name: outputs[name] for name in write_order},
        list(dict.fromkeys(existing_weights.obsolete + other_files.obsolete)),
        watched_paths,
        notes,
        stored_entries=_get_storable_entry_names(index, request),
        accounted_files=accounted_files,
    )


def _validate_destination(index: Index, request: SaveRequest) -> None:
    path = request.path
    components = list_components(index)
    if (
        index.config is None
        and not request.keep_config
        and os.path.exists(os.path.join(path, components[0].config_file))
    ):
        raise SurgeryError(
            f"{path} contains {components[0].config_file}, but {index.label} has no config to replace it.",
            f"Write to a new directory, pass a new config with {format_option('config', 'FILE')}, "
            f"or use {format_option('keep_config')} if it is still correct.",
        )
    if request.in_place and any(component.prefix != component.original_prefix for component in components):
        raise SurgeryError(
            f"{path} contains several models, and cannot be replaced in place by one of them.",
            "Write to a new directory.",
        )


def _validate_input_not_deleted(index: Index, request: SaveRequest, deleted_names: Collection[str]) -> None:
    if index.path and any(is_same_path(os.path.join(request.path, name), index.path) for name in deleted_names):
        raise SurgeryError(
            f"Overwriting {request.path} would delete the input, {index.label}.", "Write to another directory."
        )


def _describe_variants(components: Sequence[Component], weights_names: Sequence[WeightsName]) -> list[str]:
    """Return a note for each variant of `components`, which states whether the output's `weights_names` retain it."""
    is_retained: dict[str, bool] = {}
    for component, weights_name in zip(components, weights_names, strict=True):
        variant = WeightsName.from_file_name(component.main_file).variant
        if variant:
            is_retained[variant] = is_retained.get(variant) or bool(weights_name.variant)
    return [
        f'the output loads with variant="{name}", as the input does'
        if retained
        else f'the output loads without variant="{name}"'
        for name, retained in is_retained.items()
    ]


def _get_storable_entry_names(index: Index, request: SaveRequest) -> set[str]:
    """Return the names of all tensors in `index`, and of the other values of the models that remain torch files."""
    names = set(index.tensors)
    for component in list_components(index):
        if component.is_torch and request.in_place:
            names.update(component.prefix + name for name in get_component_index(index, component.prefix).entries)
    return names


def exclude_output_files(index: Index, request: SaveRequest) -> Index:
    """Return `index` without the files of an earlier output that is inside the input directory."""
    if not (index.directory and index.path) or request.in_place:
        return index
    output_prefix = os.path.relpath(os.path.abspath(request.path), index.path).replace(os.sep, "/") + "/"
    files = {name: opener for name, opener in index.directory.files.items() if not f"{name}/".startswith(output_prefix)}
    if len(files) == len(index.directory.files):
        return index
    return replace(index, directory=replace(index.directory, files=files))


def _choose_weights_name(index: Index, component: Component, request: SaveRequest) -> WeightsName:
    """Return the name of the weights files of `component` in the output.

    The variant is retained, since the user's code loads by it, unless a cast has made it wrong. A save in place retains
    the entire file name, which that code may also depend on.
    """
    old_name = WeightsName.from_file_name(component.main_file)
    if request.in_place:
        return old_name
    if index.was_cast and old_name.variant in _DTYPE_VARIANTS:
        dtypes = {entry.data.dtype for entry in get_component_index(index, component.prefix).tensors.values()}
        if parse_float_dtype(old_name.variant) not in dtypes:
            return WeightsName(component.file_stem, "", "safetensors")
    return WeightsName(component.file_stem, old_name.variant, "safetensors")


def _validate_components(index: Index) -> None:
    """Raise unless each model of `index` has an entry, and each entry and config key belongs to a model."""
    prefixes = tuple(component.prefix for component in list_components(index))
    if not any(prefixes):
        return
    for component in list_components(index):
        if not get_component_index(index, component.prefix).entries:
            raise SurgeryError(
                f"The edits remove every entry of {component.directory + component.main_file}, "
                "which the directory needs.",
                f"To save only one of its models, use {format_step('extract', 'NAME')}. Otherwise write a single file.",
            )
    unassigned_names = [name for name in index.entries if not name.startswith(prefixes)]
    unassigned_names += [f"config.{key}" for key in index.config or () if not f"{key}.".startswith(prefixes)]
    if unassigned_names:
        raise SurgeryError(
            f"None of the directory's models would contain {format_name_list(unassigned_names)}.",
            f"Start each name with one of the prefixes {', '.join(map(repr, prefixes))}, or write a single file.",
        )


def _plan_component(
    index: Index, component: Component, weights_name: WeightsName, request: SaveRequest
) -> dict[str, Output]:
    """Plan the weights files of `component`, and its config if changed, by their names in its subdirectory."""
    model = get_component_index(index, component.prefix)
    if component.prefix:
        model = replace(model, metadata={**component.metadata, **model.metadata})
    max_shard_bytes = request.shard_size or component.largest_shard_bytes
    if component.is_torch and request.in_place:
        shards = _split_into_shards(model.tensors, weights_name, max_shard_bytes)
        outputs = _plan_torch_shards(replace(model, format=component.file_format), shards)
    else:
        tensors, aliases = safetensors.get_tensors_and_aliases(model)
        shards = _split_into_shards(tensors, weights_name, max_shard_bytes)
        outputs = _plan_safetensors_shards(model, shards, aliases, tensors)
    if len(shards) > 1:
        has_same_size = _count_elements(model) == _count_elements(
            get_component_index(index.original, component.original_prefix)
        )
        outputs[weights_name.shard_index] = _plan_shard_index(component, shards, has_same_size=has_same_size)
    config = model.config
    if config is None:
        return outputs
    if WEIGHTS_FILE_KEY in config:
        main_file = weights_name.shard_index if len(shards) > 1 else weights_name.single_file
        config = {**config, WEIGHTS_FILE_KEY: main_file}
    opener = index.directory and index.directory.files.get(component.directory + component.config_file)
    if not opener or config != json_files.read_json_object(opener()):
        outputs[component.config_file] = plan_raw_file(json_files.dump_json(config))
    return outputs


def _plan_torch_shards(model: Index, shards: _Shards) -> dict[str, Output]:
    """Plan a torch file for each of `shards`. The first also stores the non-tensor values of `model`."""
    if len(shards) == 1:
        return dict.fromkeys(shards, plan_file_in_input_format(model))
    values = {name: entry for name, entry in model.entries.items() if name not in model.tensors}
    outputs: dict[str, Output] = {}
    for file_name, shard in shards.items():
        entries = {**shard, **(values if not outputs else {})}
        outputs[file_name] = plan_file_in_input_format(replace(model, entries=entries))
    return outputs


def _plan_safetensors_shards(
    model: Index, shards: _Shards, aliases: Mapping[str, str], stored_names: Collection[str]
) -> dict[str, Output]:
    """Plan a safetensors file for each of `shards`.

    An alias in `stored_names` is recorded in the shard that stores its tensor, and any other in its target's shard.
    """
    outputs = {}
    for file_name, shard in shards.items():
        shard_aliases = {
            alias: target for alias, target in aliases.items() if (alias if alias in stored_names else target) in shard
        }
        outputs[file_name] = safetensors.plan_tensors(shard, {**update_saved_offsets(model, shard), **shard_aliases})
    return outputs


def _plan_shard_index(component: Component, shards: _Shards, *, has_same_size: bool) -> Output:
    """Plan the index file that maps each tensor in `shards` to its file.

    `has_same_size` is whether the model has as many elements as in the input, so that `total_parameters` is valid.
    """
    weight_map = {}
    total_size = 0
    for file_name, shard in shards.items():
        weight_map.update(dict.fromkeys(shard, file_name))
        total_size += sum(entry.data.nbytes for entry in shard.values())
    metadata = {**component.index_metadata, "total_size": total_size}
    if not has_same_size:
        metadata.pop("total_parameters", None)
    return plan_raw_file(json_files.dump_json({"metadata": metadata, "weight_map": weight_map}))


def _count_elements(index: Index) -> int:
    return sum(entry.data.size for entry in index.tensors.values())


def _split_into_shards(tensors: Mapping[str, TensorEntry], weights_name: WeightsName, max_bytes: int | None) -> _Shards:
    """Divide `tensors` into shards, in order. Only a large tensor or a tie makes a shard exceed `max_bytes`."""
    shards: list[dict[str, TensorEntry]] = [{}]
    shards_by_tie: dict[object, dict[str, TensorEntry]] = {}  # torch files cannot record a tie across shards
    last_shard_bytes = 0
    for name, entry in tensors.items():
        if entry.tie in shards_by_tie:
            shard = shards_by_tie[entry.tie]
        else:
            if max_bytes is not None and shards[-1] and last_shard_bytes + entry.data.nbytes > max_bytes:
                shards.append({})
                last_shard_bytes = 0
            shard = shards[-1]
            if entry.tie is not None and not isinstance(entry.format_details, safetensors.SafetensorsOrigin):
                shards_by_tie[entry.tie] = shard
        shard[name] = entry
        if shard is shards[-1]:
            last_shard_bytes += entry.data.nbytes
    if len(shards) == 1:
        return {weights_name.single_file: shards[0]}
    return {weights_name.get_shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}
