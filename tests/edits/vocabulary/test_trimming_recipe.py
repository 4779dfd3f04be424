"""The cookbook's recipe that trims SmolLM2's vocabulary to a corpus."""

import pytest
from tokenized_models import transformers

import ckptsurgeon as cs

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name a fruit."]


def generate_reply(model, tokenizer, question):
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])


@pytest.mark.hub
def test_trimmed_model_generates_same_replies():
    original = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")
    original_tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    corpus = [generate_reply(original, original_tokenizer, question) for question in QUESTIONS]

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = sorted({token_id for text in corpus for token_id in tokenizer.encode(text)})
    checkpoint = cs.open("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    checkpoint.pick("config.vocab_size", ids, add_required=True).save("trimmed/")

    trimmed = transformers.AutoModelForCausalLM.from_pretrained("trimmed", dtype="float32")
    trimmed_tokenizer = transformers.AutoTokenizer.from_pretrained("trimmed")
    assert [generate_reply(trimmed, trimmed_tokenizer, question) for question in QUESTIONS] == corpus
    assert trimmed.config.vocab_size == len(trimmed_tokenizer) < 500
    assert trimmed_tokenizer.decode(trimmed_tokenizer.encode("Größe \u4e00")) == "Größe \u4e00"
