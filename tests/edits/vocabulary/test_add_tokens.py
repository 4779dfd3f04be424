"""`add-tokens`, with `AutoTokenizer`, generation and resumed training as oracles."""

import pathlib

import pytest
import torch
from helpers import build_tiny_model, load_pretrained, raises_surgery_error, run_trainer
from tokenized_models import (
    SENTENCES,
    build_word_tokenizer,
    load_tokenizer,
    save_model,
    tokenizers,
    train_tokenizer,
    transformers,
    update_json,
)

import ckptsurgeon as cs

WORDS = [f"w{number}" for number in range(20)]


@pytest.mark.parametrize(("kind", "spare_row_count"), [("BPE", 0), ("WordPiece", 1), ("Unigram", 5)])
def test_add_tokens_preserves_greedy_generation(run, kind, spare_row_count):
    tokenizer = train_tokenizer(kind)
    token_count = len(tokenizer)
    model = save_model("input", tokenizer, spare_row_count=spare_row_count)
    run("add-tokens --special <tool> </tool> input -o output/")
    new_tokenizer = load_tokenizer("output")
    new_model = load_pretrained("output")
    assert new_tokenizer.encode("<tool></tool>") == [1, token_count, token_count + 1]
    assert new_tokenizer.decode([token_count], skip_special_tokens=True) == ""
    assert {"<tool>", "</tool>", "<s>"} <= set(new_tokenizer.all_special_tokens)
    assert new_model.config.vocab_size == token_count + max(2, spare_row_count)
    assert new_tokenizer.encode(SENTENCES[0]) == tokenizer.encode(SENTENCES[0])
    prompt = torch.tensor([tokenizer.encode(SENTENCES[0])])
    spare_ids = range(token_count, token_count + spare_row_count)
    expected = model.generate(prompt, max_new_tokens=8, suppress_tokens=list(spare_ids) or None)
    assert torch.equal(
        new_model.generate(prompt, max_new_tokens=8, suppress_tokens=list(spare_ids[2:]) or None), expected
    )


@pytest.mark.parametrize("spare_row_count", [0, 4])
def test_new_logit_is_mean_of_token_logits_with_bias(spare_row_count):
    model = save_model("input", build_word_tokenizer(WORDS), "bert", spare_row_count)
    cs.open("input").add_tokens("new").save("output/")
    input_ids = torch.arange(8)[None]
    expected = model(input_ids).logits
    logits = load_pretrained("output", transformers.AutoModelForMaskedLM)(input_ids).logits
    torch.testing.assert_close(logits[..., 20], expected[..., :20].mean(-1))
    torch.testing.assert_close(logits[..., :20], expected[..., :20])
    torch.testing.assert_close(logits[..., 21:], expected[..., 21:])


def test_new_tokens_are_trainable():
    save_model("input", build_word_tokenizer(WORDS), tie_word_embeddings=True)
    cs.open("input").add_tokens("<a>", "<b>").save("output/")
    model = load_pretrained("output")
    input_ids = torch.tensor(load_tokenizer("output")(["w3 <a> w5", "w4 <b> w6"]).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
    assert model(input_ids[:, :1]).logits.argmax(-1).flatten().tolist() == [20, 21]
    assert model(input_ids[:, :2]).logits[:, 1].argmax(-1).tolist() == [5, 6]


def test_trainer_resumes_with_extended_optimizer_state():
    old_state = run_trainer(build_tiny_model("llama"))
    build_word_tokenizer([f"w{number}" for number in range(95)]).save_pretrained("run/checkpoint-3")
    cs.open("run/checkpoint-3").add_tokens("<a>", "<b>").save("output/")
    new_state = run_trainer(load_pretrained("output"), steps=4, resume="output")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        expected = torch.cat([old_state[name]["exp_avg"], torch.zeros(1, 64)])
        assert torch.equal(new_state[name]["exp_avg"], expected)


def test_picks_and_additions_compose(run):
    model = save_model("input", build_word_tokenizer(WORDS))
    steps = ["pick config.vocab_size 9..0", "add-tokens <a> <b>", "pick config.vocab_size 11,0..9", "add-tokens <c>"]
    run(f"apply {' '.join(f'-e {step!r}' for step in steps)} input -o output/")
    tokenizer = load_tokenizer("output")
    new_model = load_pretrained("output")
    assert tokenizer.convert_ids_to_tokens(range(len(tokenizer))) == ["<b>", *WORDS[9::-1], "<c>"]
    assert torch.equal(new_model.lm_head.weight[1:11], model.lm_head.weight[:10].flip(0))
    assert new_model.config.eos_token_id == new_model.generation_config.eos_token_id == tokenizer.encode("w2")[0]


def test_tokens_listed_only_in_tokenizer_config_keep_their_ids():
    save_model("input", build_word_tokenizer(WORDS), spare_row_count=1)
    update_json("input/tokenizer_config.json", added_tokens_decoder={"20": {"content": "<old>", "special": True}})
    cs.open("input").add_tokens("<new>").save("output/")
    assert load_tokenizer("output").encode("<old><new>") == [20, 21]
    assert tokenizers.Tokenizer.from_file("output/tokenizer.json").encode("<old><new>").ids == [20, 21]


def test_token_added_by_tokenizer_class_is_not_displaced():
    save_model("input", build_word_tokenizer(WORDS), spare_row_count=4)
    update_json("input/tokenizer_config.json", pad_token="<pad>")
    with raises_surgery_error("would give '<pad>' the id 21, but its row is 20"):
        cs.open("input").add_tokens("<new>")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ((), "at least one token"),
        (("",), "not a token"),
        ((["a", "b"],), "argument of its own"),
        (("a", "a"), "passed 2 times"),
        (("a", "w3"), "already has 'w3' as id 3"),
    ],
)
def test_invalid_tokens_raise(tokens, expected):
    save_model("input", build_word_tokenizer(WORDS))
    with raises_surgery_error(expected):
        cs.open("input").add_tokens(*tokens)


def test_add_tokens_requires_one_directory_with_tokenizer(run):
    save_model("input", build_word_tokenizer(WORDS))
    assert "takes one FILE" in run("add-tokens <a> input input -o output/", code=2).stderr
    assert "requires a directory" in run("add-tokens <a> input -o output.safetensors", code=1).stderr
    for path in pathlib.Path("input").glob("tokenizer*"):
        path.unlink()
    assert "both a tokenizer and a row" in run("add-tokens <a> input -o output/", code=1).stderr
