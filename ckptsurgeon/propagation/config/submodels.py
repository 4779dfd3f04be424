"""Replaces a composite model's config with that of the part that was extracted, such as its `text_config`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.changes import Renamed
from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.architecture import complete_config, get_weight_shapes, try_build_architecture
from ckptsurgeon.contents.config.updates import TIE_KEY
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.names.layers import mask_numbers
from ckptsurgeon.propagation.config.model_edit import ModelEdit

_INHERITED_KEYS = ("dtype", "torch_dtype", "transformers_version", "quantization_config")
_INHERITED_TEXT_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def propagate_extraction(edit: ModelEdit, config: dict[str, Any]) -> list[str]:
    """If the edits extracted a model that a section of `config` describes, make that section the whole `config`."""
    section_keys = [key for key, value in config.items() if isinstance(value, dict) and "model_type" in value]
    prefix = _find_stripped_prefix(edit) if section_keys else None
    if prefix is None or try_build_architecture(replace(edit.before, config=config)) is None:
        return []
    for key in section_keys:
        for candidate in _iter_candidate_configs(config, key):
            if _is_config_of_tensors(edit, candidate):
                _strip_module_prefix(candidate.get("quantization_config") or {}, prefix)
                config.clear()
                config.update(candidate)
                return [f"the config is now the {escape_control_characters(key)}, for {candidate['architectures'][0]}"]
    return []


def _find_stripped_prefix(edit: ModelEdit) -> str | None:
    """Return the prefix that an edit stripped from all remaining names, if it narrowed the checkpoint."""
    directory = edit.checkpoint.directory
    if edit.prefix or directory is None or not directory.is_narrowed:
        return None
    for change in reversed(edit.checkpoint.changes):
        if isinstance(change, Renamed):
            prefixes = {old.removesuffix(new) for old, new in change.new_names.items()}
            if len(prefixes) == 1 and min(prefixes).endswith("."):
                return prefixes.pop()
    return None


def _iter_candidate_configs(config: Mapping[str, Any], section_key: str) -> Iterator[dict[str, Any]]:
    """Yield one section of `config` as a config of its own: first with a language modeling head, then without."""
    section = config[section_key]
    completed = complete_config(config)
    inherited = {key: config[key] for key in _INHERITED_KEYS if key in config}
    defaults = {}
    if "vocab_size" in completed.get(section_key, {}):
        defaults = {key: config[key] for key in _INHERITED_TEXT_KEYS if key in config}
        inherited |= {key: value for key, value in completed.items() if key == TIE_KEY}
    for class_name in transformers_api.list_standalone_class_names(section):
        yield {**defaults, **section, **inherited, "architectures": [class_name]}


def _is_config_of_tensors(edit: ModelEdit, config: Mapping[str, Any]) -> bool:
    """Whether the output has each kind of parameter of the model of `config`. Validation compares the rest."""
    architecture = try_build_architecture(replace(edit.after, config=config))
    if architecture is None:
        return False
    loadings = architecture.plan_loading(get_weight_shapes(edit.after))
    targets = {alias for loading in loadings for name in loading.targets for alias in architecture.ties.get_group(name)}
    return set(map(mask_numbers, targets)).issuperset(map(mask_numbers, architecture.parameters))


def _strip_module_prefix(quantization_config: dict[str, Any], prefix: str) -> None:
    for _, section in iter_config_sections(quantization_config):
        for key, value in section.items():
            if isinstance(value, list):
                section[key] = [name.removeprefix(prefix) if isinstance(name, str) else name for name in value]
