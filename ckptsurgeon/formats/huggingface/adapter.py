"""The directory of a peft adapter: finding it in a checkpoint that the user passed, and creating a new one."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptsurgeon.contents.directory import Component, DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.huggingface.file_names import find_adapter_files
from ckptsurgeon.formats.huggingface.other_files import select_preprocessing_files
from ckptsurgeon.formats.huggingface.reader import read_directory
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.libraries.transformers_tokenizers import find_tokenizer_class_name
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.json_files import dump_json, read_json_object
from ckptsurgeon.storage.location import Location

_TOKENIZER_CONFIG = "tokenizer_config.json"


def resolve_adapter_index(source: Index) -> Index:
    """Return the adapter in `source`, with its config.

    The config of a single file is in the same directory. A directory may contain both a model and an adapter.
    """
    if source.directory:
        weights_files = find_adapter_files(source.directory.files)[:-1]
        if source.directory.components[0].file_stem != "adapter_model" and weights_files:
            adapter = read_directory(Location(source.label, files=source.directory.files), weights_files[0])
            return adapter.with_inputs(source)
        return source if "peft_type" in (source.config or {}) else replace(source, config=None)
    if not source.path:
        return source
    config_path = os.path.join(os.path.dirname(source.path), ADAPTER_CONFIG)
    if not os.path.isfile(config_path):
        return source
    files = {"adapter_model.safetensors": partial(LocalFile, source.path)}
    return replace(
        source, config=read_json_object(LocalFile(config_path)), directory=DirectoryInfo([Component()], files)
    )


def as_adapter_directory(adapter: Index, fine_tune: Index) -> Index:
    """Return `adapter` with peft's file names, and with the tokenizer and the processor of `fine_tune`."""
    component = Component("adapter_model", "adapter_model.safetensors", config_file=ADAPTER_CONFIG)
    files = select_preprocessing_files(fine_tune.directory.files) if fine_tune.directory else {}
    directory = _declare_tokenizer_class(DirectoryInfo([component], files), fine_tune.config or {})
    return replace(adapter, directory=directory, unedited=replace(adapter.original, directory=directory))


def _declare_tokenizer_class(directory: DirectoryInfo, model_config: Mapping[str, Any]) -> DirectoryInfo:
    """Name the class in an old tokenizer's config, since an adapter has no `config.json` to infer it from."""
    if _TOKENIZER_CONFIG not in directory.files:
        return directory
    settings = read_json_object(directory.files[_TOKENIZER_CONFIG]())
    if settings.get("tokenizer_class"):
        return directory
    class_name = find_tokenizer_class_name(model_config)
    if class_name is None:
        return directory
    return directory.with_file(_TOKENIZER_CONFIG, dump_json(settings | {"tokenizer_class": class_name}))
