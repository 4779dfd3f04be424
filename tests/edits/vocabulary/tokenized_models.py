"""Tiny models with real tokenizers, which are trained on a few sentences."""

import json
import pathlib

import pytest
import torch
from helpers import build_tiny_model

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SENTENCES = [
    "the quick brown fox jumps over the lazy dog",
    "pack my box with five dozen liquor jugs",
    "a tokenizer depends on the rows of the embedding",
    "unbelievably quickly the quicker foxes jumped",
]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


def train_tokenizer(kind):
    """Return a tokenizer of `kind`: "BPE", "WordPiece" or "Unigram"."""
    options = {"vocab_size": 340, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
    if kind == "BPE":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        options["initial_alphabet"] = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    elif kind == "WordPiece":
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        options["unk_token"] = "<unk>"
    trainer_class = type(backend.model.get_trainer())
    backend.train_from_iterator(SENTENCES * 2, trainer_class(**options))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.TokenizersBackend(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def build_word_tokenizer(words):
    """Return a tokenizer whose ids are the indices of `words`."""
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.TokenizersBackend(tokenizer_object=backend)


def save_model(directory, tokenizer, kind="llama", spare_row_count=0, **settings):
    """Save and return a model with a row for each token of `tokenizer`, and with non-zero biases."""
    model = build_tiny_model(kind, vocab_size=len(tokenizer) + spare_row_count, **settings).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def load_tokenizer(directory):
    return transformers.AutoTokenizer.from_pretrained(directory)


def read_json(path):
    return json.loads(pathlib.Path(path).read_text("utf-8"))


def update_json(path, **changes):
    pathlib.Path(path).write_text(json.dumps(read_json(path) | changes))
