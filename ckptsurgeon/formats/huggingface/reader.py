"""Reading Hugging Face directories: weights in one file or in shards with an index, a config, and other files."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ckptsurgeon.contents.directory import Component, DcpDirectoryInfo, DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.format import Format
from ckptsurgeon.formats.huggingface.file_names import (
    CONFIG_FILE,
    WEIGHTS_FILE_KEY,
    WeightsName,
    find_loadable_weights,
    find_main_file,
    get_weights_family,
    is_shard_index,
)
from ckptsurgeon.formats.huggingface.weights_files import WEIGHTS_SUFFIXES, open_optimizer_files, read_shards
from ckptsurgeon.formats.huggingface.writer import plan_directory
from ckptsurgeon.formats.torch import zip_file
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.location import DirectoryFiles, Location, select_subdirectory_files
from ckptsurgeon.storage.paths import get_parent_address
from ckptsurgeon.storage.reading import read_address

_SENTENCE_MODULE = re.compile(r"(\w+_)?[0-9]+_[A-Z]\w*")
_NUMBERED_MODEL = re.compile(r"(?:pytorch_)?(model_[0-9]+)\.(?:safetensors|bin)")


class _ModelLocation(NamedTuple):
    subdirectory: str  # with a trailing slash, or empty for the top level
    main_file: str | None  # None to choose it as a library would


def _read_directory_or_shard_index(location: Location) -> Index:
    """Read the directory `location`. If it is a shard index, read its directory with the weights that it lists."""
    if location.is_directory:
        return read_directory(location)
    return read_address(get_parent_address(location.raw_address), partial(read_directory, main_file=location.file_name))


def read_directory(location: Location, main_file: str | None = None) -> Index:
    """Read the models in the directory `location` as one index. With `main_file`, read only that file's weights."""
    files = location.files
    label = location.address
    submodels = {} if main_file else _find_submodels(files)
    variant = _find_required_variant(files, submodels.values())
    models = {prefix: _read_model(files, label, submodel, variant) for prefix, submodel in submodels.items()}
    if not submodels or any(map(get_weights_family, files)) or find_loadable_weights(files):
        models = {"": _read_model(files, label, _ModelLocation("", main_file), variant), **models}
    components = []
    indexes = {}
    for prefix, (index, component) in models.items():
        components.append(
            replace(component, prefix=prefix, original_prefix=prefix, metadata=index.metadata if prefix else {})
        )
        indexes[prefix] = index
    index = indexes[""] if indexes.keys() == {""} else _combine_models(indexes, label)
    directory = open_optimizer_files(DirectoryInfo(components, files))
    if index.format == zip_file.TORCHSCRIPT_FORMAT.name:
        format_name = index.format
    else:
        format_name = (TORCH_FORMAT if components[0].is_torch else SAFETENSORS_FORMAT).name
    return replace(index, label=label, format=format_name, directory=directory)


def _find_submodels(files: DirectoryFiles) -> dict[str, _ModelLocation]:
    """Return the additional models in the directory that has `files`, by their name prefixes.

    They are the components of a diffusers pipeline, the modules of a sentence-transformers model, and the second and
    later models of accelerate's `save_state`.
    """
    components = json_files.read_json_object(files["model_index.json"]()) if "model_index.json" in files else {}
    submodels = {}
    for path in files:
        subdirectory, _, name = path.partition("/")
        is_sentence_module = "modules.json" in files and _SENTENCE_MODULE.fullmatch(subdirectory)
        is_component = "." not in subdirectory and (subdirectory in components or is_sentence_module)
        if is_component and (get_weights_family(name) or find_loadable_weights([name])):
            submodels[f"{subdirectory}."] = _ModelLocation(f"{subdirectory}/", None)
    if "random_states_0.pkl" in files:
        for match in filter(None, map(_NUMBERED_MODEL.fullmatch, files)):
            submodels[f"{match[1]}."] = _ModelLocation("", match[0])
    return submodels


def _find_required_variant(files: DirectoryFiles, submodels: Iterable[_ModelLocation]) -> str:
    """Return the variant, such as "fp16", without which one of `submodels` cannot be loaded, or else ""."""
    for subdirectory, main_file in submodels:
        if main_file is None:
            variants = list(find_loadable_weights(select_subdirectory_files(files, subdirectory[:-1])))
            if len(variants) == 1 and variants[0]:
                return variants[0]
    return ""


def _combine_models(models: Mapping[str, Index], label: str) -> Index:
    """Build one index from `models`, whose keys become name prefixes. The top-level model has the key ""."""
    root = models.get("")
    if root:
        _validate_no_prefix_collision(root, tuple(filter(None, models)), label)
    config = dict(root.config or {}) if root else {}
    entries = {}
    versions = {}
    for prefix, model in models.items():
        entries.update({prefix + name: entry for name, entry in model.entries.items()})
        versions.update({prefix + name: version for name, version in model.module_versions.items()})
        if prefix and model.config is not None:  # a submodel's config becomes a section of the top-level config
            config[prefix[:-1]] = model.config
    return Index(
        entries,
        label,
        has_saved_order=all(model.has_saved_order for model in models.values()),
        module_versions=versions,
        metadata=root.metadata if root else {},
        config=config or None,
        checksums=list(chain.from_iterable(model.checksums for model in models.values())),
        file_checks=list(chain.from_iterable(model.file_checks for model in models.values())),
    )


def _validate_no_prefix_collision(root: Index, prefixes: tuple[str, ...], label: str) -> None:
    for name in root.entries:
        if name.startswith(prefixes):
            raise SurgeryError(
                f"{label} has both a tensor {escape_control_characters(name)} and a model of that name.",
                "Open one of its files.",
            )


def _read_model(
    all_files: DirectoryFiles, label: str, location: _ModelLocation, variant: str
) -> tuple[Index, Component]:
    """Read the model at `location` in the directory that has `all_files`."""
    files = select_subdirectory_files(all_files, location.subdirectory[:-1])
    if location.subdirectory:
        label = posixpath.join(label, location.subdirectory)
    config = _read_config(files, CONFIG_FILE)
    main_file = (
        location.main_file
        or _get_configured_weights_file(files, config, label)
        or find_main_file(files, label, WEIGHTS_SUFFIXES, variant)
    )
    if is_shard_index(main_file):
        weight_map, index_metadata = _read_shard_index(files, main_file, label)
        shard_names = sorted(set(weight_map.values()))
    else:
        weight_map = {}
        index_metadata = {}
        shard_names = [main_file]
    _validate_shard_names(shard_names, files, label)
    sources = [files[name]() for name in shard_names]
    index = read_shards(sources, label)
    _validate_listed_names(weight_map, index, label)

    numbered_model = _NUMBERED_MODEL.fullmatch(main_file)
    if numbered_model:
        family = numbered_model[1]
        config = None  # config.json describes the first model
    else:
        family = get_weights_family(WeightsName.from_file_name(main_file)._replace(variant="").single_file) or "model"
    config_file = CONFIG_FILE
    if family == "adapter_model":
        config_file = ADAPTER_CONFIG
        config = _read_config(files, ADAPTER_CONFIG)
    component = Component(
        family,
        main_file,
        sorted({main_file, *shard_names}),
        config_file,
        location.subdirectory,
        is_torch=index.format != safetensors.FORMAT.name,
        file_format=index.format,
        largest_shard_bytes=max(source.size for source in sources) if len(sources) > 1 else None,
        index_metadata=index_metadata,
    )
    return replace(index, config=config), component


def _read_config(files: DirectoryFiles, name: str) -> dict[str, Any] | None:
    return json_files.read_json_object(files[name]()) if name in files else None


def _get_configured_weights_file(files: DirectoryFiles, config: Mapping[str, Any] | None, label: str) -> str | None:
    name = (config or {}).get(WEIGHTS_FILE_KEY)
    if name is None:
        return None
    if not isinstance(name, str) or posixpath.normpath(name) not in files:
        raise SurgeryError(
            f"The config of {label} names {escape_control_characters(str(name))} as its weights, "
            "but the directory does not contain that file.",
            f"Download or copy the file into the directory, or remove {WEIGHTS_FILE_KEY} from the config.",
        )
    return posixpath.normpath(name)


def _read_shard_index(files: DirectoryFiles, index_file: str, label: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the `weight_map` of `index_file`, with normalised paths, and its `metadata`."""
    content = json_files.read_json_object(files[index_file]())
    with translate_parse_errors(label, index_file):
        weight_map = {
            name: os.path.normpath(shard).replace(os.sep, "/") for name, shard in content["weight_map"].items()
        }
        return weight_map, dict(content.get("metadata") or {})


def _validate_shard_names(shard_names: Sequence[str], files: DirectoryFiles, label: str) -> None:
    for name in shard_names:
        if name.startswith(("/", "../")) or ":" in name:
            raise SurgeryError(
                f"The index of {label} names the shard {escape_control_characters(name)}, "
                "which is outside the directory.",
                "Correct the index, or download the directory again.",
            )
    missing_names = [name for name in shard_names if name not in files]
    if missing_names:
        raise SurgeryError(
            f"{label} is missing {len(missing_names)} of its {len(shard_names)} shards, "
            f"first {escape_control_characters(missing_names[0])}.",
            "Download or copy the directory again.",
        )


def _validate_listed_names(listed_names: Iterable[str], index: Index, label: str) -> None:
    """Raise unless each of the shard index's `listed_names` is an entry or a container of `index`."""
    containers = index.layout.containers if index.layout else {}
    missing_names = [name for name in listed_names if name not in index.entries and f"{name}." not in containers]
    if missing_names:
        raise build_corruption_error(
            label, f"its index lists {format_name_list(missing_names)}, which no shard contains"
        )


SAFETENSORS_FORMAT = Format(
    "safetensors folder",
    recognizes=lambda location: location.is_directory or is_shard_index(location.file_name),
    read=_read_directory_or_shard_index,
    write=plan_directory,
    suffixes=["/"],
    prepare=lambda index: replace(index, directory=None) if isinstance(index.directory, DcpDirectoryInfo) else index,
    is_directory=True,
    records_ties=False,
)
TORCH_FORMAT = SAFETENSORS_FORMAT.derive_variant("torch folder", records_ties=True)
