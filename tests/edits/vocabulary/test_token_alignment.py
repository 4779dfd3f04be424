"""`merge`, `average`, `copy` and `load` between checkpoints whose tokenizers give a token different ids."""

import pathlib
import subprocess
import sys

import pytest
import torch
from helpers import assert_same_tensors, load_pretrained, raises_surgery_error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenized_models import build_word_tokenizer, load_tokenizer, save_model, transformers, update_json

import ckptsurgeon as cs

WORDS = [f"w{number}" for number in range(12)]


def save_head_rows(directory, words, **options):
    """Save a model, and return its head's row for each word."""
    model = save_model(directory, build_word_tokenizer(words), **options)
    return dict(zip(words, model.lm_head.weight.detach(), strict=False))


def assert_rows_equal(weight, words, expected):
    torch.testing.assert_close(weight[: len(words)].detach(), torch.stack([expected[word] for word in words]))


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(WORDS), min_size=3, unique=True), min_size=3, max_size=3))
def test_average_weights_only_inputs_with_the_token(vocabularies):
    rows = [save_head_rows(f"model{number}", words) for number, words in enumerate(vocabularies)]
    weights = [1, 2, 5]
    expected = {}
    for word in vocabularies[0]:
        terms = [
            (weight, model_rows[word]) for weight, model_rows in zip(weights, rows, strict=True) if word in model_rows
        ]
        expected[word] = sum(weight * row for weight, row in terms) / sum(weight for weight, _ in terms)
    cs.open("model0").average("model1", "model2", weights=weights).save("mean/", overwrite=True)
    assert_rows_equal(load_pretrained("mean").lm_head.weight, vocabularies[0], expected)


def test_task_arithmetic_averages_tokens_that_base_lacks():
    base = save_head_rows("base", WORDS)
    chat_words = [*WORDS, "<start>", "<end>"]
    chat = save_head_rows("chat", chat_words)
    tools = save_head_rows("tools", [*WORDS, "<tool>", "<start>"])
    report = cs.open("chat").average("tools", method="task-arithmetic", base="base").save("output/")
    expected = {word: chat[word] + tools[word] - base[word] for word in WORDS}
    expected |= {"<start>": (chat["<start>"] + tools["<start>"]) / 2, "<end>": chat["<end>"]}
    assert_rows_equal(load_pretrained("output").lm_head.weight, chat_words, expected)
    assert "1 token only in the source, first '<tool>'" in str(report)


def test_merge_with_permuted_copy_is_identity():
    # The MLP has as many rows as the vocabulary, and the head has a bias.
    words = [f"w{number}" for number in range(96)]
    model = save_model("input", build_word_tokenizer(words), "bert", pad_token_id=None)
    permuted = cs.open("input").pick("config.vocab_size", "95..0")
    permuted.save("permuted/")
    for other in ("permuted", permuted):
        cs.open("input").merge(other).save("output/", overwrite=True)
        merged = load_pretrained("output", transformers.AutoModelForMaskedLM)
        assert_same_tensors(merged.state_dict(), model.state_dict())
    assert_same_tensors(dict(permuted.copy_from("input")), dict(permuted))


def test_copy_retains_rows_that_source_lacks(run):
    destination = save_head_rows("destination", WORDS, spare_row_count=4)
    source = save_head_rows("source", WORDS[:4:-1])
    run("copy source destination -o output/")
    assert_rows_equal(load_pretrained("output").lm_head.weight, WORDS, destination | source)


def test_rows_are_aligned_under_other_names():
    # transformers stores this head as embed_out.
    save_head_rows("destination", WORDS, kind="gpt_neox")
    source = save_head_rows("source", WORDS[::-1], kind="gpt_neox")
    model = load_pretrained("destination")
    cs.load(model, cs.open("source").rename("", "old"), rename={"old": ""})
    assert_rows_equal(model.lm_head.weight, WORDS, source)
    cs.open("destination").copy_from("source").save("output/")
    assert_same_tensors(load_pretrained("output").state_dict(), model.state_dict())


def test_overlap_applies_to_aligned_rows():
    destination = save_head_rows("destination", WORDS)
    source = save_head_rows("source", WORDS[:2:-1], hidden_size=32)
    copied = cs.open("destination").copy_from("source", only="lm_head", on_mismatch="overlap")
    expected = destination | {word: torch.cat([row, destination[word][32:]]) for word, row in source.items()}
    assert_rows_equal(copied["lm_head.weight"], WORDS, expected)


def save_with_binary_vocabulary(directory, words, content):
    """Like `save_head_rows`, but the only vocabulary is a tokenizer.model with `content`."""
    rows = save_head_rows(directory, words)
    pathlib.Path(directory, "tokenizer.json").unlink()
    pathlib.Path(directory, "tokenizer.model").write_text(content)
    return rows


def test_copy_includes_special_token_that_binary_source_does_not_list():
    save_with_binary_vocabulary("destination", WORDS, "pieces")
    update_json("destination/tokenizer_config.json", added_tokens_decoder={"1": {"content": "w1"}})
    source = save_with_binary_vocabulary("source", WORDS, "pieces")
    assert_rows_equal(cs.open("destination").copy_from("source")["lm_head.weight"], WORDS, source)


def test_edited_vocabulary_is_not_paired_by_index_with_binary_one():
    save_with_binary_vocabulary("source", WORDS, "pieces")
    save_head_rows("trimmed", WORDS[:2:-1])
    with raises_surgery_error(r"\(12, 64\)"):
        cs.open("trimmed").merge("source")
    save_head_rows("destination", WORDS)
    with raises_surgery_error("were edited, and cannot be aligned"):
        cs.open("destination").pick("config.vocab_size", "11..0").merge("source")


def test_different_binary_vocabularies_raise():
    for directory in ("first", "second"):
        save_with_binary_vocabulary(directory, WORDS, directory)
    with raises_surgery_error("differ in tokenizer.model"):
        cs.open("first").merge("second").save("output/")


@pytest.mark.parametrize("tie_word_embeddings", [False, True])
def test_load_aligns_by_tokenizer_of_model_directory(tie_word_embeddings):
    destination = save_head_rows("destination", WORDS, tie_word_embeddings=tie_word_embeddings)
    source = save_head_rows("source", [*WORDS[:2:-1], "<tool>"], tie_word_embeddings=tie_word_embeddings)
    model = load_pretrained("destination")
    assert "rows are aligned by token" in str(cs.load(model, "source"))
    assert_rows_equal(model.lm_head.weight, WORDS, destination | source)


def test_load_raises_if_model_directory_was_rewritten():
    rows = save_head_rows("model", WORDS)
    cs.open("model").save("backup/")
    model = load_pretrained("model")
    tokenizer = load_tokenizer("model")
    cs.open("model").pick("config.vocab_size", "0..9,11,10").save("model", overwrite=True)
    with raises_surgery_error("tokenizer is unknown", model):
        cs.load(model, "backup")
    cs.load(model, "model", tokenizer=tokenizer)
    assert_rows_equal(model.lm_head.weight, WORDS, rows)


def test_load_into_resized_model_copies_added_tokens_by_index():
    save_head_rows("base", WORDS)
    tuned = save_head_rows("tuned", [*WORDS, "<tool>"])
    model = load_pretrained("base")
    model.resize_token_embeddings(13, mean_resizing=False)
    cs.load(model, "tuned")
    assert_rows_equal(model.lm_head.weight, list(tuned), tuned)


def test_repeated_loads_give_the_same_rows():
    destination = save_head_rows("destination", WORDS)
    model = load_pretrained("destination")
    for words in (WORDS[::-1], WORDS[:2:-1], [*WORDS, "<tool>"]):
        destination |= save_head_rows(f"source{len(words)}", words)
        cs.load(model, f"source{len(words)}")
        assert_rows_equal(model.lm_head.weight, WORDS, destination)


@pytest.mark.parametrize("is_trained", [False, True])
def test_load_copies_row_of_renamed_reserved_token(is_trained):
    save_head_rows("base", [*WORDS, "<reserved>"])
    tuned = save_head_rows("tuned", [*WORDS, "<tool>"])
    model = load_pretrained("base")
    model.get_input_embeddings().weight.data += is_trained
    cs.load(model, "tuned")
    assert_rows_equal(model.lm_head.weight, list(tuned), tuned)


@pytest.mark.parametrize("origin", ["resized", "config", "meta"])
def test_load_into_model_built_for_new_tokenizer_copies_by_index(origin):
    save_head_rows("base", WORDS)
    words = WORDS[::-1] if origin == "meta" else WORDS[:2:-1]
    tuned = save_head_rows("tuned", words)
    if origin == "resized":
        model = load_pretrained("base")
        model.resize_token_embeddings(len(words))
    else:
        config = transformers.AutoConfig.from_pretrained("base", vocab_size=len(words))
        with torch.device("meta" if origin == "meta" else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config)
    cs.load(model, "tuned")
    assert_rows_equal(model.lm_head.weight, words, tuned)


def test_skip_and_function_policies_get_unaligned_tensor():
    destination = save_head_rows("destination", WORDS)
    source = save_head_rows("source", ["<tool>", *WORDS])
    model = load_pretrained("destination")
    assert "lm_head.weight" in cs.load(model, "source", on_mismatch="skip").skipped
    assert_rows_equal(model.lm_head.weight, WORDS, destination)
    cs.load(model, "source", on_mismatch=lambda stored, current: stored[:-1])
    assert_rows_equal(model.lm_head.weight, list(source)[:-1], source)


def test_equal_vocabularies_in_different_files_need_no_library():
    for directory in ("first", "second"):
        save_model(directory, build_word_tokenizer(WORDS), "bert", pad_token_id=None)
    update_json("second/tokenizer.json")
    script = (
        "import sys, ckptsurgeon as cs; cs.open('first').merge('second').save('output/');"
        "assert not {'torch', 'transformers', 'tokenizers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_load_into_meta_model_raises_for_absent_token():
    save_head_rows("source", WORDS[::-1])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("source"))
    with raises_surgery_error("no values to retain"):
        cs.load(model, "source", tokenizer=build_word_tokenizer([*WORDS[:-1], "<tool>"]))


def test_load_rejects_unusable_tokenizer_argument():
    model = save_model("model", build_word_tokenizer(WORDS))
    with raises_surgery_error("get_vocab method, got str", model):
        cs.load(model, "model", tokenizer="model")
    with raises_surgery_error("cannot be aligned", model):
        cs.load(model, "model/model.safetensors", tokenizer=load_tokenizer("model"))
