"""The vocabulary of the tokenizer in a checkpoint's directory, read without transformers or tokenizers."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.json_limits import read_json_bytes
from ckptsurgeon.errors import translate_parse_errors
from ckptsurgeon.text import truncate_middle

type TokenIds = dict[str, int]

BINARY_VOCABULARY_FILE = re.compile(  # the formats of SentencePiece, tiktoken and Mistral, which are not parsed here
    r"tokenizer\.model(\.v[0-9]\w*)?|(spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model|[^/]+\.(spm|tiktoken)|tekken\.json"
)
VOCABULARY_FILE = re.compile(rf"tokenizer\.json|vocab\.(json|txt)|merges\.txt|{BINARY_VOCABULARY_FILE.pattern}")
TOKENIZER_FILE = re.compile(rf"{VOCABULARY_FILE.pattern}|(tokenizer_config|special_tokens_map|added_tokens)\.json")
CHAT_TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+")
GENERATION_CONFIG = "generation_config.json"

_FILE_WITH_TOKEN_IDS = re.compile(rf"(tokenizer(_[0-9]+)?/)?({TOKENIZER_FILE.pattern})|{re.escape(GENERATION_CONFIG)}")
_COMPARISON_CHUNK_BYTES = 1 << 20
_MAX_TOKEN_LENGTH = 40  # characters of a token in a message


def format_token(token: str) -> str:
    return repr(truncate_middle(token, _MAX_TOKEN_LENGTH))


def find_tokenizer_directory(files: Mapping[str, FileOpener], directory: str) -> str:
    """Return the directory of one model's tokenizer, with a trailing slash unless it is the checkpoint's own.

    Args:
        files: All files of the checkpoint, as in `DirectoryInfo.files`.
        directory: The model's directory, as in `Component.directory`. In a diffusers pipeline, the tokenizer of
            `text_encoder_2/` is in `tokenizer_2/`.
    """
    return directory if _select_tokenizer_files(files, directory) else directory.replace("text_encoder", "tokenizer")


def find_tokenizer_files(files: Mapping[str, FileOpener], directory: str = "") -> dict[str, FileOpener]:
    """Return the files of one model's tokenizer, by base name. See `find_tokenizer_directory` for the arguments."""
    return _select_tokenizer_files(files, find_tokenizer_directory(files, directory))


def _select_tokenizer_files(files: Mapping[str, FileOpener], directory: str) -> dict[str, FileOpener]:
    local_files = {path.removeprefix(directory): files[path] for path in files if path.startswith(directory)}
    return {name: opener for name, opener in local_files.items() if TOKENIZER_FILE.fullmatch(name)}


def has_token_ids(path: str) -> bool:
    """Whether `path` is a file of a checkpoint's or a pipeline's tokenizer, or the generation config."""
    return _FILE_WITH_TOKEN_IDS.fullmatch(path) is not None


def find_surplus_tokenizer_files(paths: Collection[str], restored_paths: Collection[str]) -> list[str]:
    """Return the tokenizer files in `paths` that would override or extend a tokenizer in `restored_paths`."""

    def is_tokenizer_file(path: str) -> bool:
        return has_token_ids(path) and path != GENERATION_CONFIG

    directories = set(map(posixpath.dirname, filter(is_tokenizer_file, restored_paths)))
    other_paths = [path for path in paths if is_tokenizer_file(path) and path not in restored_paths]
    return [path for path in other_paths if posixpath.dirname(path) in directories]


def has_readable_vocabulary(tokenizer_files: Collection[str]) -> bool:
    """Whether `read_token_ids` returns all tokens of `tokenizer_files`, and not only the added ones."""
    return not _MODEL_PARSERS.keys().isdisjoint(tokenizer_files)


def read_token_ids(files: Mapping[str, FileOpener], directory: str = "") -> TokenIds:
    """Return the id of each token of one model's tokenizer. See `find_tokenizer_directory` for the arguments."""
    tokenizer_files = find_tokenizer_files(files, directory)
    added_ids = read_added_token_ids(tokenizer_files)
    for name, parse in _MODEL_PARSERS.items():
        if name in tokenizer_files:
            return _read_vocabulary_file(tokenizer_files[name], parse) | added_ids
    return added_ids


def read_added_token_ids(tokenizer_files: Mapping[str, FileOpener]) -> TokenIds:
    """Return the id of each token that the settings in `tokenizer_files` add. tokenizer.json may lack some of them."""
    token_ids: TokenIds = {}
    for name, parse in _ADDED_TOKEN_PARSERS.items():
        if name in tokenizer_files:
            token_ids |= _read_vocabulary_file(tokenizer_files[name], parse)
    return token_ids


def has_same_vocabulary_files(first: Mapping[str, FileOpener], second: Mapping[str, FileOpener]) -> bool:
    """Return whether the tokenizer files `first` and `second` store their model's vocabulary with the same bytes.

    Comparing bytes is a hundred times as fast as parsing them.
    """
    names = [name for name in _MODEL_PARSERS if name in first][:1] or list(filter(VOCABULARY_FILE.fullmatch, first))
    return all(name in second and _has_same_bytes(first[name], second[name]) for name in names)


def has_common_binary_vocabulary(first: Mapping[str, FileOpener], second: Mapping[str, FileOpener]) -> bool:
    """Return whether the tokenizer files `first` and `second` include the same SentencePiece or tiktoken file."""
    names = filter(BINARY_VOCABULARY_FILE.fullmatch, first.keys() & second.keys())
    return any(_has_same_bytes(first[name], second[name]) for name in names)


def _has_same_bytes(first_opener: FileOpener, second_opener: FileOpener) -> bool:
    first = first_opener()
    second = second_opener()
    return first.size == second.size and all(
        first.read(offset, _COMPARISON_CHUNK_BYTES) == second.read(offset, _COMPARISON_CHUNK_BYTES)
        for offset in range(0, first.size, _COMPARISON_CHUNK_BYTES)
    )


def _read_vocabulary_file(opener: FileOpener, parse: Callable[[bytes], TokenIds]) -> TokenIds:
    source = opener()
    content = read_json_bytes(source)
    with translate_parse_errors(source.path, "its vocabulary"):
        token_ids = parse(content)
        for token, token_id in token_ids.items():
            if type(token_id) is not int:
                raise ValueError(f"the id of the token {token!r} has type {type(token_id).__name__}, expected int")
    return token_ids


def _parse_tokenizer_json(content: bytes) -> TokenIds:
    tokenizer = json.loads(content)
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram stores [token, score] pairs in id order
        vocabulary = {token: token_id for token_id, (token, _) in enumerate(vocabulary)}
    added_tokens = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {**vocabulary, **added_tokens}


def _parse_token_mapping(content: bytes) -> TokenIds:
    """Parse `content` as a JSON object of token ids. A multilingual CTC model's nested vocabularies are skipped."""
    mapping: dict[str, Any] = json.loads(content)
    return {token: token_id for token, token_id in mapping.items() if not isinstance(token_id, dict)}


def _parse_token_lines(content: bytes) -> TokenIds:
    # Split as bytes: `str.splitlines` also splits at U+2028, which is a token in some vocabularies.
    return {line.decode(): token_id for token_id, line in enumerate(content.splitlines())}


def _parse_tokenizer_config(content: bytes) -> TokenIds:
    added_tokens = json.loads(content).get("added_tokens_decoder") or {}
    return {token["content"]: int(token_id) for token_id, token in added_tokens.items()}


# The first of these files that exists has the model's vocabulary.
_MODEL_PARSERS: Mapping[str, Callable[[bytes], TokenIds]] = {
    "tokenizer.json": _parse_tokenizer_json,
    "vocab.json": _parse_token_mapping,
    "vocab.txt": _parse_token_lines,
}
# For a token in both files, the last takes precedence.
_ADDED_TOKEN_PARSERS: Mapping[str, Callable[[bytes], TokenIds]] = {
    "added_tokens.json": _parse_token_mapping,
    "tokenizer_config.json": _parse_tokenizer_config,
}
