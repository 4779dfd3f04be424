"""Access to the tokenizers library, and to the tokenizer classes of transformers."""

import json
import os
import pathlib
import re
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple
lazy import tempfile

from ckptsurgeon.errors import build_missing_extra_error
from ckptsurgeon.libraries.transformers_api import is_pretrained_model
from ckptsurgeon.libraries.warning_suppression import suppress_library_warnings

TOKENIZER_CONFIG = "tokenizer_config.json"

# transformers passes each setting to the tokenizer's constructor. These could name code or external files.
_EXTERNAL_SETTINGS = re.compile(r"auto_map|init_inputs|vocab|merges|\w*_(files?|path|kwargs)")
# The first shows the special tokens, and the last, a cuneiform numeral, the token for unknown characters.
_PROBE_TEXTS = ("", "the", "a b c 1 2 3.", "\U00012400")


class TokenizerLoadError(Exception):
    """A library rejects a tokenizer's files."""


def _import_tokenizers() -> ModuleType:
    try:
        import tokenizers
    except ImportError:
        raise build_missing_extra_error("Editing a tokenizer", "tokenizers", "tokenizers") from None
    return tokenizers


def get_byte_alphabet() -> list[str]:
    """Return the 256 characters with which a byte-level BPE model spells bytes."""
    return list(_import_tokenizers().pre_tokenizers.ByteLevel.alphabet())


def load_token_ids(content: bytes) -> dict[str, int]:
    """Return the id that the tokenizers library gives each token of the tokenizer.json `content`."""
    tokenizer_class = _import_tokenizers().Tokenizer
    try:
        return dict(tokenizer_class.from_buffer(content).get_vocab())
    except Exception as error:  # the library raises no narrower type
        raise TokenizerLoadError(str(error)) from error


def find_source_directory(module: Any) -> str | None:
    """Return the local directory that `from_pretrained` read for `module`, or None. This makes no request."""
    name = vars(module).get("name_or_path") if is_pretrained_model(module) else None
    if not name or not isinstance(name, str):
        return None
    if os.path.isdir(name):
        return name
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, "config.json")
    except ValueError:  # not a repository's name
        return None
    return os.path.dirname(path) if isinstance(path, str) else None


class LoadedTokenizer(NamedTuple):
    """The behaviour of the tokenizer that `AutoTokenizer` builds."""

    class_name: str
    token_ids: dict[str, int]
    special_ids: set[int]  # of the special tokens that the files name, or that the class has by default
    encodings: dict[str, list[int]]  # the ids of some short texts, with their special tokens


def load_tokenizer(files: Mapping[str, bytes], model_config: Any) -> LoadedTokenizer:
    """Load a tokenizer with `AutoTokenizer`, without remote code or downloads.

    Args:
        files: The content of the tokenizer's files, by base name.
        model_config: The model's config object, which selects the class if `files` names none.

    Raises:
        TokenizerLoadError: transformers cannot load `files`.
    """
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}"))
    settings = {key: value for key, value in settings.items() if not _EXTERNAL_SETTINGS.fullmatch(key)}
    with tempfile.TemporaryDirectory() as directory, suppress_library_warnings():
        from transformers import AutoTokenizer

        for name, content in {**files, TOKENIZER_CONFIG: json.dumps(settings).encode()}.items():
            pathlib.Path(directory, name).write_bytes(content)
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                directory, config=model_config, trust_remote_code=False, local_files_only=True
            )
            token_ids = dict(tokenizer.get_vocab())
            special_ids = set(tokenizer.all_special_ids) - {None}
        except Exception as error:  # each class has its own errors
            raise TokenizerLoadError(" ".join(str(error).split())) from error
        encodings = {}
        for text in _PROBE_TEXTS:
            with suppress(Exception):  # a class may require more than text, as LayoutLM's requires bounding boxes
                encodings[text] = list(tokenizer.encode(text))
    return LoadedTokenizer(type(tokenizer).__name__, token_ids, special_ids, encodings)
