"""Updates of a config that involve several keys."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ckptsurgeon.contents.components import iter_config_sections

TIE_KEY = "tie_word_embeddings"


def with_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` with the values of `settings`, whose keys are dotted."""
    updated = copy.deepcopy(dict(config))
    for key, value in settings.items():
        *path, leaf = get_written_key(config, key).split(".")
        section = updated
        for name in path:
            section = section.setdefault(name, {})
        if leaf == "num_labels":  # transformers derives it from `id2label`
            set_labels(section, [None] * value)
        else:
            section[leaf] = value
    return updated


def get_written_key(config: Mapping[str, Any], key: str) -> str:
    """Return the dotted key under which `with_settings` stores `key` in `config`."""
    path, dot, leaf = key.rpartition(".")
    # An older transformers config may have its text model's keys at the top level.
    is_flat = "model_type" in config and path + dot not in dict(iter_config_sections(config))
    return leaf if is_flat else key


def untie_embeddings(config: dict[str, Any]) -> None:
    """Set `tie_word_embeddings` to false at the top level, and in each section where it is true."""
    for path, section in iter_config_sections(config):
        if not path or section.get(TIE_KEY):
            section[TIE_KEY] = False


def set_labels(config: dict[str, Any], names: Sequence[object]) -> None:
    """Set the labels of `config` to `names`. An item that is None is replaced by the default label."""
    labels = [format_default_label(index) if name is None else str(name) for index, name in enumerate(names)]
    config["id2label"] = {str(index): label for index, label in enumerate(labels)}
    config["label2id"] = {label: index for index, label in enumerate(labels)}
    config.pop("num_labels", None)


def format_default_label(index: int) -> str:
    return f"LABEL_{index}"
