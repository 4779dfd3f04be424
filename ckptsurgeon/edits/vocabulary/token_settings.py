"""The token ids in a model's settings: its config, its generation config and its processor's config."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckptsurgeon.contents.assignments import get_assignment_record
from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.components import iter_config_sections, with_component_config
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.json_limits import read_json_bytes
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.tokenizer import GENERATION_CONFIG
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits
from ckptsurgeon.edits.vocabulary.token_tensors import VOCABULARY_SIZE_KEY
from ckptsurgeon.errors import translate_parse_errors
lazy from ckptsurgeon.contents.config.architecture import complete_config

_SETTINGS_FILES = (GENERATION_CONFIG, "processor_config.json", "preprocessor_config.json")

# Settings whose tokens the model needs. Each value is an id, or a list or dict of ids.
_REQUIRED_IDS_KEY = re.compile(r"\w+_token_(ids?|index)|(bos|eos|pad|unk|mask)_index|(lang|task)_to_id|force_words_ids")
_FORCED_IDS_KEY = "forced_decoder_ids"  # a list of [position, id]
# Lists that restrict generation. An item with a removed token can no longer occur, and is removed too.
_SEQUENCE_BIAS_KEY = "sequence_bias"  # a list of [ids, bias]
_OPTIONAL_IDS_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", _SEQUENCE_BIAS_KEY)


class TokenSetting(NamedTuple):
    """A setting with token ids."""

    name: str  # as `set` selects it, such as "config.eos_token_id"
    key: str
    value: Any
    section: dict[str, Any]  # the dict that receives its new value

    @property
    def is_required(self) -> bool:
        return self.key not in _OPTIONAL_IDS_KEYS

    def list_ids(self) -> list[int]:
        is_forced = self.key == _FORCED_IDS_KEY
        return list(_iter_integers([pair[1:] for pair in self.value] if is_forced else self.value))

    def renumber_value(self, new_ids: Mapping[int, int], old_size: int) -> Any:
        """Return the value with `new_ids`. A number that is not below `old_size`, or is negative, is not an id."""
        if self.key == _FORCED_IDS_KEY:
            return [[position, _renumber_integers(token_id, new_ids)] for position, token_id in self.value]
        if self.is_required:
            return _renumber_integers(self.value, new_ids)
        items = []
        for item in self.value:
            ids = item[0] if self.key == _SEQUENCE_BIAS_KEY else item
            if all(token_id in new_ids or not 0 <= token_id < old_size for token_id in _iter_integers(ids)):
                new_item = _renumber_integers(ids, new_ids)
                items.append([new_item, item[1]] if self.key == _SEQUENCE_BIAS_KEY else new_item)
        return items


@dataclass
class TokenSettings:
    """The settings of one model that contain token ids from before `edits`. Those that the user set are omitted."""

    edits: RowEdits

    def __post_init__(self) -> None:
        self._config = copy.deepcopy(dict(self.edits.after.config or {}))
        self._documents: dict[str, dict[str, Any]] = {}
        self.settings = list(self._iter_config_settings())
        directory = self.edits.index.directory
        for path in (self.edits.component.directory + name for name in _SETTINGS_FILES):
            if directory and path in directory.files:
                self._documents[path] = read_settings_file(self.edits.index, path)
                self.settings += self._iter_file_settings(path)

    def _iter_config_settings(self) -> Iterator[TokenSetting]:
        edits = self.edits
        key_lists = [change.keys for change in edits.index.changes if isinstance(change, ConfigSet)]
        if not all(key_lists):  # the user replaced the config
            return
        prefix = edits.component.prefix
        set_keys = {key.removeprefix(prefix) for keys in key_lists for key in keys}
        old_config = edits.before.config or {}
        # A key that the file omits has its class's default, which is an old id too.
        defaults = dict(iter_config_sections(complete_config(old_config) if edits.model_config else {}))
        old_sections = dict(iter_config_sections(old_config))
        for path, section in iter_config_sections(self._config):
            old_section = {**defaults.get(path, {}), **old_sections.get(path, {})}
            if not path or old_section.get(VOCABULARY_SIZE_KEY, edits.old_size) == edits.old_size:
                for key in _find_token_keys(old_section, path, set_keys):
                    yield TokenSetting(f"config.{prefix}{path}{key}", key, old_section[key], section)

    def _iter_file_settings(self, file_name: str) -> Iterator[TokenSetting]:
        document = self._documents[file_name]
        set_keys = set(get_assignment_record(self.edits.index).files.get(file_name, ()))
        if file_name == GENERATION_CONFIG:
            set_keys.update(_find_shared_updates(self.edits, document))
        for path, section in iter_config_sections(document):
            for key in _find_token_keys(section, path, set_keys):
                yield TokenSetting(f"{file_name.removesuffix('.json')}.{path}{key}", key, section[key], section)

    def apply_new_ids(self, index: Index, new_ids: Mapping[int, int]) -> Index:
        """Return `index` with each id of the settings replaced by its entry in `new_ids`, if it has one."""
        old_documents = copy.deepcopy(self._documents)
        changed_keys: dict[str, None] = {}
        for setting in self.settings:
            with translate_parse_errors(index.label, setting.name):
                value = setting.renumber_value(new_ids, self.edits.old_size)
            if value != setting.value:
                setting.section[setting.key] = value
                changed_keys[setting.key] = None
        if not changed_keys:
            return index
        for path, document in self._documents.items():
            if document != old_documents[path]:
                index = _with_settings_file(index, path, document)
        if self._config:
            index = with_component_config(index, self.edits.component.prefix, self._config)
        note = f"updated the config's {', '.join(changed_keys)} to the new embedding rows"
        return index.with_report(Report(notes=[note]))


def propagate_to_generation_config(index: Index, edits: RowEdits) -> Index:
    """Return `index` with the special token ids that the user set in the config also set in its generation config."""
    if edits.component.prefix or not index.directory or GENERATION_CONFIG not in index.directory.files:
        return index
    if edits.before.config == edits.after.config:
        return index
    old_document = read_settings_file(edits.index, GENERATION_CONFIG)
    updates = _find_shared_updates(edits, old_document)
    if not updates:
        return index
    return _with_settings_file(index, GENERATION_CONFIG, read_settings_file(index, GENERATION_CONFIG) | updates)


def _find_shared_updates(edits: RowEdits, generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return new values for the keys of `generation_config` that repeat a token id that the user set in the config."""
    old_config = edits.before.config or {}
    new_config = edits.after.config or {}
    updates = {}
    for key, value in generation_config.items():
        if not key.endswith("_token_id") or key not in old_config or new_config.get(key) == old_config[key]:
            continue
        old_id = old_config[key]
        new_id = new_config.get(key)
        if value == old_id:
            updates[key] = new_id
        elif isinstance(value, list) and old_id in value and type(new_id) is int:
            new_ids = edits.new_ids | {old_id: new_id}
            updates[key] = _renumber_integers(value, new_ids)
    return updates


def read_settings_file(index: Index, path: str) -> dict[str, Any]:
    assert index.directory is not None
    source = index.directory.files[path]()
    with translate_parse_errors(source.path, "its JSON"):
        return dict(json.loads(read_json_bytes(source)))


def _with_settings_file(index: Index, path: str, document: Mapping[str, Any]) -> Index:
    assert index.directory is not None
    return replace(index, directory=index.directory.with_file(path, f"{json.dumps(document, indent=2)}\n".encode()))


def _find_token_keys(section: Mapping[str, Any], path: str, set_keys: Collection[str]) -> list[str]:
    return [
        key
        for key, value in section.items()
        if (_REQUIRED_IDS_KEY.fullmatch(key) or key in (_FORCED_IDS_KEY, *_OPTIONAL_IDS_KEYS))
        and value is not None
        and path + key not in set_keys
    ]


def _iter_integers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_integers(item)


def _renumber_integers(value: Any, new_ids: Mapping[int, int]) -> Any:
    if isinstance(value, list):
        return [_renumber_integers(item, new_ids) for item in value]
    if isinstance(value, dict):
        return {key: _renumber_integers(item, new_ids) for key, item in value.items()}
    return new_ids.get(value, value) if type(value) is int else value
