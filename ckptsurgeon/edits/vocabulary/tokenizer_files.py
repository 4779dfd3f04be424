"""A tokenizer's files in parsed form, and the two edits of them: renumbering tokens and adding tokens.

The tokenizers library cannot remove or renumber a token, so its JSON is edited here. `TokenizerEdit` then loads it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.json_limits import read_json_bytes
from ckptsurgeon.contents.tokenizer import BINARY_VOCABULARY_FILE, has_readable_vocabulary
from ckptsurgeon.edits.vocabulary.bpe_merges import Merge, MergeTable, join_merge
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.libraries.tokenizers_api import TOKENIZER_CONFIG, get_byte_alphabet

TOKENIZER_JSON = "tokenizer.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_VOCABULARY_JSON = "vocab.json"
_VOCABULARY_TEXT = "vocab.txt"
_MERGES = "merges.txt"
_JSON_FILES = (TOKENIZER_JSON, TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP, _ADDED_TOKENS, _VOCABULARY_JSON)
_ADDED_TOKENS_KEY = "added_tokens_decoder"
_SPECIAL_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")  # in transformers 4 and 5
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenizerFiles:
    """The files of one tokenizer. The methods that edit it update every copy of the vocabulary.

    Attributes:
        original_contents: The bytes of each file before any edit, by base name.
        model_tokens: The vocabulary of the BPE, WordPiece, Unigram or word-level model, by id.
        added_tokens: The tokens that are matched in the text before that model runs, by id.
    """

    def __init__(self, openers: Mapping[str, FileOpener], label: str) -> None:
        if not has_readable_vocabulary(openers):
            raise SurgeryError(
                f"The tokenizer of {label} cannot be edited: it has no tokenizer.json, vocab.json or vocab.txt.",
                "If its class has such a format, write it with "
                "AutoTokenizer.from_pretrained(directory).save_pretrained(directory).",
            )
        self.label = label
        self.original_contents = {name: read_json_bytes(opener()) for name, opener in openers.items()}
        self._documents: dict[str, Any] = {}  # JSON values, or the lines of a text file
        self._edited_names: set[str] = set()
        self._removed_names: list[str] = []
        for name in self.original_contents.keys() & {*_JSON_FILES, _VOCABULARY_TEXT, _MERGES}:
            with translate_parse_errors(openers[name]().path, "its content"):
                self._documents[name] = _parse_file(name, self.original_contents[name])
        with translate_parse_errors(label, "its tokenizer"):
            self._model: dict[str, Any] = self._documents.get(TOKENIZER_JSON, {}).get("model", {})
            self._subword_prefix = self._model.get("continuing_subword_prefix") or ""
            # Without a tokenizer.json, only the class knows whether words end in this conventional suffix.
            self._word_suffix = self._model.get("end_of_word_suffix", "</w>") or ""
            self.model_tokens = self._read_model_tokens()
            self.added_tokens = self._read_added_tokens()

    @property
    def tokens(self) -> dict[int, str]:
        return self.model_tokens | self.added_tokens

    @property
    def token_ids(self) -> dict[str, int]:
        return {token: token_id for token_id, token in self.tokens.items()}

    def _read_model_tokens(self) -> dict[int, str]:
        vocabulary = self._model.get("vocab", self._documents.get(_VOCABULARY_JSON))
        if vocabulary is None:
            return dict(enumerate(self._documents[_VOCABULARY_TEXT]))
        if isinstance(vocabulary, list):  # Unigram stores [token, score] pairs in id order
            return {token_id: token for token_id, (token, _) in enumerate(vocabulary)}
        if any(isinstance(token_id, dict) for token_id in vocabulary.values()):
            raise SurgeryError(f"The tokenizer of {self.label} cannot be edited: it has a vocabulary per language.")
        return {int(token_id): token for token, token_id in vocabulary.items()}

    def _read_added_tokens(self) -> dict[int, str]:
        tokens = {int(token_id): token for token, token_id in self._documents.get(_ADDED_TOKENS, {}).items()}
        decoder = self._documents.get(TOKENIZER_CONFIG, {}).get(_ADDED_TOKENS_KEY) or {}
        tokens |= {int(token_id): token["content"] for token_id, token in decoder.items()}
        records = self._documents.get(TOKENIZER_JSON, {}).get("added_tokens") or ()
        return tokens | {int(record["id"]): record["content"] for record in records}

    # Analysis

    def find_special_tokens(self, chat_templates: str) -> set[str]:
        """Return the tokens that the settings name, and the added tokens in them or in `chat_templates`."""
        tokens = {self._model.get("unk_token")}
        for name in (TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP):
            for key, value in self._documents.get(name, {}).items():
                if key.endswith("_token") or key in _SPECIAL_TOKEN_LIST_KEYS:
                    tokens.update(_iter_token_contents(value))
        all_tokens = self.tokens
        tokens.update(all_tokens.get(container[key]) for container, key in self._iter_id_locations())
        templates = chat_templates + str(self._documents.get(TOKENIZER_CONFIG, {}).get("chat_template"))
        tokens.update(token for token in self.added_tokens.values() if token.strip() and token in templates)
        return {token for token in tokens if token is not None}

    def find_byte_tokens(self) -> set[str]:
        """Return the tokens that stand for one byte. Without one, text that contains its byte is not encoded."""
        tokens = set(self.model_tokens.values())
        if self._model.get("byte_fallback"):
            return set(filter(_BYTE_FALLBACK_TOKEN.fullmatch, tokens))
        if TOKENIZER_JSON in self._documents:
            is_byte_level = "ByteLevel" in str(self._documents[TOKENIZER_JSON].get("pre_tokenizer"))
        else:
            is_byte_level = _MERGES in self._documents
        if not is_byte_level:
            return set()
        return tokens & {character + suffix for character in get_byte_alphabet() for suffix in ("", self._word_suffix)}

    def build_merge_table(self) -> MergeTable:
        merges = map(_parse_merge, self._model.get("merges", self._documents.get(_MERGES, ())))
        return MergeTable(list(filter(None, merges)), self._subword_prefix, self._word_suffix)

    def _iter_id_locations(self) -> Iterator[tuple[Any, Any]]:
        """Yield a container and a key for each id in tokenizer.json, other than those of the vocabulary."""
        document = self._documents.get(TOKENIZER_JSON, {})
        if self._model.get("unk_id") is not None:
            yield self._model, "unk_id"
        if document.get("padding"):
            yield document["padding"], "pad_id"
        processors = [document.get("post_processor") or {}]
        for processor in processors:  # the loop also visits the members of a sequence, which it appends
            processors += processor.get("processors", ())
            yield from ((processor[key], 1) for key in ("sep", "cls") if key in processor)  # [token, id]
            for token in processor.get("special_tokens", {}).values():
                yield from ((token["ids"], index) for index in range(len(token["ids"])))

    # Edits

    def renumber_tokens(self, new_ids: Mapping[int, int]) -> None:
        """Give each token the id `new_ids[id]`, and remove the other tokens and their merges."""
        self.added_tokens = _renumber_keys(self.added_tokens, new_ids)
        self.model_tokens = _fill_model_ids(_renumber_keys(self.model_tokens, new_ids), self.added_tokens)
        for container, key in self._iter_id_locations():
            container[key] = new_ids.get(container[key], container[key])
        self._store_model_tokens(new_ids)
        self._remove_unusable_merges()
        self._renumber_added_tokens(new_ids)
        self._edited_names |= self._documents.keys() - {TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP}
        if TOKENIZER_JSON in self._documents:  # otherwise such a file only splits the text, and vocab.json has the ids
            self._removed_names = list(filter(BINARY_VOCABULARY_FILE.fullmatch, self.original_contents))

    def _store_model_tokens(self, new_ids: Mapping[int, int]) -> None:
        token_ids = {token: token_id for token_id, token in self.model_tokens.items()}
        if isinstance(self._model.get("vocab"), list):
            scores = _renumber_keys(dict(enumerate(score for _, score in self._model["vocab"])), new_ids)
            min_score = min(scores.values(), default=0.0)
            pieces = self.model_tokens.items()
            self._model["vocab"] = [[token, scores.get(token_id, min_score)] for token_id, token in pieces]
        elif self._model:
            self._model["vocab"] = token_ids
        copies = {_VOCABULARY_JSON: token_ids, _VOCABULARY_TEXT: list(self.model_tokens.values())}
        self._documents |= {name: content for name, content in copies.items() if name in self._documents}

    def _remove_unusable_merges(self) -> None:
        tokens = set(self.model_tokens.values())

        def is_usable(item: str | Sequence[str]) -> bool:
            merge = _parse_merge(item)
            return merge is None or tokens.issuperset((*merge, join_merge(merge, self._subword_prefix)))

        if "merges" in self._model:
            self._model["merges"] = list(filter(is_usable, self._model["merges"]))
        if _MERGES in self._documents:
            self._documents[_MERGES] = list(filter(is_usable, self._documents[_MERGES]))

    def _renumber_added_tokens(self, new_ids: Mapping[int, int]) -> None:
        document = self._documents.get(TOKENIZER_JSON, {})
        if document.get("added_tokens"):
            records = _renumber_keys({record["id"]: record for record in document["added_tokens"]}, new_ids)
            document["added_tokens"] = [record | {"id": token_id} for token_id, record in records.items()]
        settings = self._documents.get(TOKENIZER_CONFIG, {})
        if settings.get(_ADDED_TOKENS_KEY):
            records = {int(token_id): record for token_id, record in settings[_ADDED_TOKENS_KEY].items()}
            self._edit_document(TOKENIZER_CONFIG)[_ADDED_TOKENS_KEY] = _renumber_keys(records, new_ids)
        if "vocab_size" in settings:
            self._edit_document(TOKENIZER_CONFIG)["vocab_size"] = len(self.model_tokens)
        if _ADDED_TOKENS in self._documents:
            listed_tokens = self._documents[_ADDED_TOKENS]
            self._documents[_ADDED_TOKENS] = {
                token: token_id for token_id, token in self.added_tokens.items() if token in listed_tokens
            }

    def add_tokens(self, tokens: Mapping[int, str], *, special: bool) -> None:
        """Add `tokens`, by id, to each file that lists added tokens."""
        flags = {"lstrip": False, "normalized": not special, "rstrip": False, "single_word": False, "special": special}
        records = {token_id: {"content": token, **flags} for token_id, token in tokens.items()}
        self.added_tokens |= tokens
        settings = self._documents.get(TOKENIZER_CONFIG, {})
        if _ADDED_TOKENS_KEY in settings:  # transformers then ignores the other files' lists
            settings[_ADDED_TOKENS_KEY] |= {str(token_id): record for token_id, record in records.items()}
            self._edited_names.add(TOKENIZER_CONFIG)
        if TOKENIZER_JSON in self._documents:
            added_records = self._edit_document(TOKENIZER_JSON).setdefault("added_tokens", [])
            # The library numbers these records consecutively, so those that only the other files list must precede.
            added_records += self._list_unrecorded_tokens({record["id"] for record in added_records} | tokens.keys())
            added_records += [{"id": token_id, **record} for token_id, record in records.items()]
        if _ADDED_TOKENS in self._documents or not self._edited_names:
            self._edit_document(_ADDED_TOKENS).update({token: token_id for token_id, token in tokens.items()})

    def _list_unrecorded_tokens(self, recorded_ids: Collection[int]) -> list[dict[str, Any]]:
        decoder = self._documents.get(TOKENIZER_CONFIG, {}).get(_ADDED_TOKENS_KEY, {})
        flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False, "special": False}
        return [
            {"id": token_id, "content": token, **flags, **decoder.get(str(token_id), {})}
            for token_id, token in sorted(self.added_tokens.items())
            if token_id not in recorded_ids
        ]

    def declare_special_tokens(self, tokens: Sequence[str]) -> None:
        """Append `tokens` to each list of special tokens in the settings, or to a new list if there is none."""
        locations = [
            (name, key)
            for name in (TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP)
            for key in _SPECIAL_TOKEN_LIST_KEYS
            if isinstance(self._documents.get(name, {}).get(key), list)
        ]
        for name, key in locations or [(TOKENIZER_CONFIG, _SPECIAL_TOKEN_LIST_KEYS[0])]:
            settings = self._edit_document(name)
            settings[key] = [*(settings.get(key) or ()), *tokens]

    def _edit_document(self, name: str) -> Any:
        """Return the JSON object of the file `name`, which is created if it is absent, and mark it as edited."""
        self._edited_names.add(name)
        return self._documents.setdefault(name, {})

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of all files that the edited tokenizer has, by base name."""
        contents = {name: data for name, data in self.original_contents.items() if name not in self._removed_names}
        return contents | {name: _serialize_file(name, self._documents[name]) for name in sorted(self._edited_names)}


def _parse_file(name: str, content: bytes) -> Any:
    if name in _JSON_FILES:
        return dict(json.loads(content))
    # Split as bytes: `str.splitlines` also splits at U+2028, which is a token in some vocabularies.
    return [line.decode() for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()]


def _serialize_file(name: str, document: Any) -> bytes:
    indent = None if name == TOKENIZER_JSON else 2  # indentation would double the size of a list of merges
    lines = [json.dumps(document, indent=indent, ensure_ascii=False)] if name in _JSON_FILES else document
    return "".join(f"{line}\n" for line in lines).encode()


def _parse_merge(item: str | Sequence[str]) -> Merge | None:
    """Parse a pair of tokens, or a line of merges.txt. Returns None for its header and for blank lines."""
    if not isinstance(item, str):
        return item[0], item[1]
    if not item or item.startswith("#version"):
        return None
    left, right, *_ = item.split(" ")  # some files have a third column, with a count
    return left, right


def _iter_token_contents(value: Any) -> Iterator[str]:
    """Yield the tokens in a setting, which is a string, a record with a `content`, or a list or dict of those."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iter_token_contents(value.get("content", list(value.values())))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_token_contents(item)


def _renumber_keys[Value](values: Mapping[int, Value], new_ids: Mapping[int, int]) -> dict[int, Value]:
    """Return the `values` whose ids are in `new_ids`, under their new ids and in their order."""
    renumbered = {new_ids[token_id]: value for token_id, value in values.items() if token_id in new_ids}
    return {token_id: renumbered[token_id] for token_id in sorted(renumbered)}


def _fill_model_ids(model_tokens: Mapping[int, str], added_tokens: Mapping[int, str]) -> dict[int, str]:
    """Return `model_tokens` with consecutive ids, which only consecutive ids of added tokens follow.

    The tokenizers library derives ids from list positions. So an earlier added token also becomes a token of the
    model, and an id without a token gets a placeholder.
    """
    tokens = {**added_tokens, **model_tokens}
    model_size = max(tokens, default=-1) + 1
    while model_size - 1 in added_tokens and model_size - 1 not in model_tokens:
        model_size -= 1
    return {token_id: tokens.get(token_id, f"<unused_row_{token_id}>") for token_id in range(model_size)}
