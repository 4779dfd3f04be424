"""A pick of the vocabulary, with `AutoTokenizer` and the loaded model as oracles."""

import json
import pathlib
import random
import sys

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import build_tiny_pipeline, load_pretrained, raises_surgery_error, read_directory_files
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenized_models import (
    SENTENCES,
    build_word_tokenizer,
    load_tokenizer,
    read_json,
    save_model,
    tokenizers,
    train_tokenizer,
    transformers,
    update_json,
)

import ckptsurgeon as cs
from ckptsurgeon.edits.vocabulary.bpe_merges import MergeTable

TABLES = "{model.embed_tokens,lm_head}"
WORDS = [f"w{number}" for number in range(20)]
TEXT = SENTENCES[0]


def assert_same_logits_by_token(model, tokenizer, directory, text=TEXT):
    new_tokenizer = load_tokenizer(directory)
    assert new_tokenizer.tokenize(text) == tokenizer.tokenize(text)
    old_ids = tokenizer.get_vocab()
    tokens = [token for token in new_tokenizer.get_vocab() if token in old_ids]
    expected = model(torch.tensor([tokenizer.encode(text)])).logits[..., tokenizer.convert_tokens_to_ids(tokens)]
    logits = load_pretrained(directory)(torch.tensor([new_tokenizer.encode(text)])).logits
    torch.testing.assert_close(logits[..., new_tokenizer.convert_tokens_to_ids(tokens)], expected)
    assert tokenizers.Tokenizer.from_file(f"{directory}/tokenizer.json").get_vocab() == new_tokenizer.get_vocab()


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_permutation_preserves_logits_by_token(kind):
    tokenizer = train_tokenizer(kind)
    tokenizer.add_tokens(["<added>"])
    model = save_model("input", tokenizer, spare_row_count=3)
    row_count = model.config.vocab_size
    rows = random.Random(0).sample(range(row_count), row_count)
    cs.open("input").pick(TABLES, rows).save("output/")
    assert_same_logits_by_token(model, tokenizer, "output", f"{TEXT} <added>")
    assert load_tokenizer("output").encode("\u4e00") == [rows.index(old_id) for old_id in tokenizer.encode("\u4e00")]
    assert load_pretrained("output").generation_config.eos_token_id == load_tokenizer("output").eos_token_id


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_missing_ids_advice_gives_same_tokenization(run, kind):
    tokenizer = train_tokenizer(kind)
    model = save_model("input", tokenizer)
    ids = sorted(set(tokenizer.encode(TEXT)))
    pathlib.Path("ids.txt").write_text("\n".join(map(str, ids)))
    command = "pick config.vocab_size @ids.txt input"
    _, missing_ids, advice = run(f"{command} -o listed/", code=1).stderr.strip().splitlines()
    assert "--add-required" in advice
    run(f"{command} -o automatic/ --add-required")
    pathlib.Path("ids.txt").write_text("\n".join([*map(str, ids), missing_ids]))
    run(f"{command} -o listed/")
    for directory in ("listed", "automatic"):
        assert_same_logits_by_token(model, tokenizer, directory)
        assert len(load_tokenizer(directory)) == load_pretrained(directory).config.vocab_size < len(tokenizer)
    assert load_tokenizer("listed").get_vocab().keys() == load_tokenizer("automatic").get_vocab().keys()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("ab", min_size=2, max_size=5), unique=True), st.text("ab", min_size=1), st.randoms())
def test_ancestors_suffice_with_several_merges_per_token(words, text, generator):
    def tokenize(tokens):
        usable = [merge for merge in merges if tokens.issuperset([*merge, "".join(merge)])]
        model = tokenizers.models.BPE({token: token_id for token_id, token in enumerate(sorted(tokens))}, usable)
        return [token.value for token in model.tokenize(text)]

    vocabulary = {"a", "b", *words}
    splits = [(word[:index], word[index:]) for word in words for index in range(1, len(word))]
    merges = [merge for merge in splits if vocabulary.issuperset(merge)]
    generator.shuffle(merges)
    expected = tokenize(vocabulary)
    assert tokenize({*expected, *MergeTable(merges).find_ancestors(expected)}) == expected


@pytest.mark.parametrize("destination", ["-o output/", "--in-place"])
def test_further_vocabulary_copies_are_updated_or_removed(run, destination):
    tokenizer = train_tokenizer("BPE")
    tokenizer.add_tokens(["<added>"])
    save_model("input", tokenizer)
    tokenizer.backend_tokenizer.model.save("input")
    pathlib.Path("input/added_tokens.json").write_text(json.dumps({"<added>": len(tokenizer) - 1}))
    pathlib.Path("input/tokenizer.model").write_bytes(b"old")
    ids = ",".join(map(str, sorted(set(tokenizer.encode(f"{TEXT}<added>")))))
    run(f"pick config.vocab_size {ids} --add-required input {destination}")
    directory = pathlib.Path("input" if destination == "--in-place" else "output")
    assert not (directory / "tokenizer.model").exists()
    expected = load_tokenizer(directory).encode(f"{TEXT}<added>", add_special_tokens=False)
    (directory / "tokenizer.json").unlink()
    from_copies = transformers.GPT2Tokenizer.from_pretrained(directory)
    assert from_copies.encode(f"{TEXT}<added>", add_special_tokens=False) == expected


def test_token_ids_in_settings_are_renumbered():
    save_model("input", build_word_tokenizer(WORDS))
    config = read_json("input/config.json")
    del config["bos_token_id"]  # its default is 1
    pathlib.Path("input/config.json").write_text(json.dumps(config))
    restrictions = {"suppress_tokens": [3, 9], "bad_words_ids": [[4, 5], [4, 9]], "sequence_bias": [[[5], 2]]}
    update_json("input/generation_config.json", eos_token_id=[2, 7], forced_decoder_ids=[[1, 5]], **restrictions)
    checkpoint = cs.open("input").pick("config.vocab_size", "7..0").set("generation_config.bos_token_id", 3)
    checkpoint.save("output/")
    config = load_pretrained("output").config
    assert (config.bos_token_id, config.eos_token_id) == (6, 5)
    expected = {"bos_token_id": 3, "eos_token_id": [5, 0], "forced_decoder_ids": [[1, 2]], "suppress_tokens": [4]}
    expected |= {"bad_words_ids": [[3, 2]], "sequence_bias": [[[2], 2]]}
    assert expected.items() <= read_json("output/generation_config.json").items()
    assert "\n7\n" in capture_error_message(cs.open("input").pick("config.vocab_size", "0..6").save, "short/")


def test_chat_template_tokens_are_required():
    tokenizer = build_word_tokenizer(WORDS)
    tokenizer.add_tokens(["<unused>", "<|user|>"], special_tokens=True)
    tokenizer.chat_template = "<|user|>{{ messages[0].content }}"
    save_model("input", tokenizer)
    cs.open("input").pick("config.vocab_size", [5], add_required=True).save("output/")
    assert load_tokenizer("output").get_vocab() == {"w0": 0, "w1": 1, "w2": 2, "w5": 3, "<|user|>": 4}


@pytest.mark.parametrize(("kind", "table"), [("llama", "lm_head"), ("bert", "cls.predictions.bias")])
def test_pick_of_one_token_tensor_raises(kind, table):
    save_model("input", build_word_tokenizer(WORDS), kind)
    checkpoint = cs.open("input").pick(table, "19..0")
    message = capture_error_message(checkpoint.save, "output/")
    assert "no tokenizer can match them all" in message
    assert "not updated" in str(checkpoint.save("output/", **parse_options(message)))
    assert load_tokenizer("output").get_vocab() == load_tokenizer("input").get_vocab()


def test_library_identifies_unconventional_embedding():
    model = save_model("input", build_word_tokenizer(WORDS), "mamba")
    cs.open("input").pick("backbone.embeddings", "19..0").save("output/")
    assert_same_logits_by_token(model, load_tokenizer("input"), "output", "w3 w4")


def test_permutation_of_weights_file_in_place_raises(run):
    save_model("input", build_word_tokenizer(WORDS))
    assert "Pass the directory" in run(f"pick {TABLES} 19..0 input/model.safetensors --in-place", code=1).stderr


def test_binary_vocabulary_alone_raises():
    save_model("input", build_word_tokenizer(WORDS))
    pathlib.Path("input/tokenizer.json").rename("input/tokenizer.model")
    with raises_surgery_error("has no tokenizer.json"):
        cs.open("input").pick(TABLES, "19..0").save("output/")


def test_moved_padding_id_of_position_embedding_raises():
    save_model("input", build_word_tokenizer(WORDS), "roberta", is_decoder=True)
    tables = "{*.word_embeddings,lm_head.bias}"
    with raises_surgery_error(r"Start the indices with 0\.\.1"):
        cs.open("input").pick(tables, "19..0").save("output/")
    cs.open("input").pick(tables, "0..1,19..2").save("output/")


def test_pipeline_tokenizer_follows_its_text_encoder():
    build_tiny_pipeline().save_pretrained("input")
    words = [f"w{number}" for number in range(read_json("input/text_encoder/config.json")["vocab_size"])]
    build_word_tokenizer(words).save_pretrained("input/tokenizer")
    cs.open("input").pick("config.text_encoder.vocab_size", "0..2,8").add_tokens("<style>").save("output/")
    assert load_tokenizer("output/tokenizer").encode("w8 <style>") == [3, 4]
    assert read_json("output/text_encoder/config.json")["vocab_size"] == 5


def test_restore_undoes_tokenizer_edits(run):
    save_model("input", build_word_tokenizer(WORDS))
    pathlib.Path("input/tokenizer.model").write_bytes(b"binary")
    before = read_directory_files("input")
    run("snapshot before input")
    run("apply -e 'pick config.vocab_size 9..0' -e 'add-tokens --special <tool>' input --in-place")
    run("restore before input --in-place")
    after = read_directory_files("input")
    assert after.keys() == before.keys()
    assert {pathlib.Path(name).name for name in before if after[name] != before[name]} <= {"config.json"}


def test_unknown_architecture_requires_tokenizers_library(monkeypatch):
    save_model("input", build_word_tokenizer(WORDS))
    update_json("input/config.json", model_type="unknown", architectures=["Unknown"])
    checkpoint = cs.open("input").pick(TABLES, "19..0")
    checkpoint.save("output/")
    assert tokenizers.Tokenizer.from_file("output/tokenizer.json").encode("w0 w18").ids == [19, 1]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with raises_surgery_error("pip install tokenizers"):
        checkpoint.save("other/")


@pytest.mark.parametrize("content", ["{", "[1]", '{"model": {"vocab": 3}}', '{"model": {"vocab": {"a": 0}}}'])
def test_malformed_tokenizer_raises(content):
    save_model("input", build_word_tokenizer(WORDS))
    pathlib.Path("input/tokenizer.json").write_text(content)
    with raises_surgery_error("corrupt|would not load"):
        cs.open("input").pick(TABLES, "19..0").save("output/")
