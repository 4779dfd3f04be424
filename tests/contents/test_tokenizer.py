"""`read_token_ids` against the vocabularies that the tokenizers library reports."""

import json
from functools import partial

import pytest

from ckptsurgeon import SurgeryError
from ckptsurgeon.contents.tokenizer import read_token_ids
from ckptsurgeon.tensors.byte_sources import MemoryBytes


def build_files(texts):
    return {path: partial(MemoryBytes, text.encode(), path) for path, text in texts.items()}


@pytest.mark.parametrize("model_name", ["BPE", "Unigram"])
def test_tokenizer_json_matches_get_vocab(model_name):
    tokenizers = pytest.importorskip("tokenizers")
    arguments = {"BPE": ({"a": 0, "b": 1, "ab": 2}, [("a", "b")]), "Unigram": ([("b", -1.0), ("a", -2.0)],)}
    tokenizer = tokenizers.Tokenizer(getattr(tokenizers.models, model_name)(*arguments[model_name]))
    tokenizer.add_special_tokens(["<tool>"])
    files = build_files({"tokenizer.json": tokenizer.to_str(), "vocab.txt": "ignored\n"})
    assert read_token_ids(files) == tokenizer.get_vocab()


def test_read_token_ids_combines_separate_files():
    tokenizer_config = json.dumps({"added_tokens_decoder": {"4": {"content": "<b>"}}})
    texts = {
        "vocab.txt": "a\n\u2028\nc\n",
        "added_tokens.json": '{"<a>": 3}',
        "tokenizer_config.json": tokenizer_config,
    }
    assert read_token_ids(build_files(texts)) == {"a": 0, "\u2028": 1, "c": 2, "<a>": 3, "<b>": 4}


def test_read_token_ids_selects_component_tokenizer():
    files = build_files({"tokenizer/vocab.json": '{"a": 0}', "tokenizer_2/vocab.json": '{"b": 0}'})
    assert read_token_ids(files, "text_encoder_2/") == {"b": 0}
    assert read_token_ids(files, "unet/") == read_token_ids(files) == {}


@pytest.mark.parametrize("text", ["{", "[]", '{"model": {"vocab": {"a": "0"}}}'])
def test_read_token_ids_rejects_malformed_vocabulary(text):
    with pytest.raises(SurgeryError, match=r"tokenizer\.json .* vocabulary is malformed"):
        read_token_ids(build_files({"tokenizer.json": text}))
