"""Vocabulary edits with published tokenizers and configs, on models that are shrunk to one narrow layer."""

import pathlib
import shutil

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import load_pretrained
from tokenized_models import load_tokenizer, read_json, transformers

import ckptsurgeon as cs

pytestmark = pytest.mark.hub

TEXT = "Unbelievably, THE café tokenized 123 foxes!"
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
MODELS = {
    "openai-community/gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    "google-bert/bert-base-uncased": ("MaskedLM", ENCODER),
    "FacebookAI/roberta-base": ("MaskedLM", ENCODER),
    "FacebookAI/xlm-roberta-base": ("MaskedLM", ENCODER),
    "google-t5/t5-small": ("Seq2SeqLM", {"d_model": 16, "d_ff": 24, "num_layers": 1, "num_decoder_layers": 1}),
    "openai/whisper-tiny": ("SpeechSeq2Seq", SEQ2SEQ),
    "facebook/bart-large-cnn": ("Seq2SeqLM", SEQ2SEQ),
    "facebook/wav2vec2-base-960h": ("CTC", ENCODER | {"conv_dim": [32] * 7, "num_conv_pos_embedding_groups": 2}),
}


def save_shrunken_model(repository):
    """Save a random model with the tokenizer and generation config of `repository`, and return its auto class."""
    import huggingface_hub

    task, settings = MODELS[repository]
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    patterns = {"allow_patterns": ["*.json", "*.txt", "*.model"], "ignore_patterns": ["*/*"]}
    source = pathlib.Path(huggingface_hub.snapshot_download(repository, **patterns))
    auto_class.from_config(transformers.AutoConfig.from_pretrained(source, **settings)).save_pretrained("input")
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".model") and path.name != "config.json":
            shutil.copyfile(path, f"input/{path.name}")
    return auto_class


def compute_logits(directory, auto_class, ids):
    model = load_pretrained(directory, auto_class)
    input_ids = torch.tensor([ids])
    inputs = {
        "input_ids": input_ids,
        "input_values": torch.linspace(-1, 1, 4000)[None],
        "input_features": torch.ones(1, 80, 3000),
    }
    labels = {"labels": input_ids} if model.config.is_encoder_decoder else {}
    return model(inputs[model.main_input_name], **labels).logits


@pytest.mark.parametrize("repository", MODELS)
def test_trimmed_and_extended_vocabulary_preserves_logits(repository):
    auto_class = save_shrunken_model(repository)
    tokenizer = load_tokenizer("input")
    ids = tokenizer.encode(TEXT)
    trimmed = cs.open("input").pick("config.vocab_size", sorted(set(ids)), add_required=True)
    trimmed.add_tokens("<tool>", special=True).save("output/")
    new_tokenizer = load_tokenizer("output")
    new_ids = new_tokenizer.encode(TEXT)
    assert new_tokenizer.convert_ids_to_tokens(new_ids) == tokenizer.convert_ids_to_tokens(ids)
    assert new_tokenizer.encode("<tool>", add_special_tokens=False) == [len(new_tokenizer) - 1]
    logits = compute_logits("output", auto_class, new_ids)
    assert logits.shape[-1] == len(new_tokenizer) < len(tokenizer)
    torch.testing.assert_close(logits[..., new_ids], compute_logits("input", auto_class, ids)[..., ids])
    assert not list(pathlib.Path("output").glob("*.model"))


def test_hard_coded_unknown_id_raises_with_working_advice():
    save_shrunken_model("google-t5/t5-small")
    message = capture_error_message(cs.open("input").pick("config.vocab_size", "3..32099,0..2").save, "output/")
    assert "Start the indices with 0..2" in message
    cs.open("input").pick("config.vocab_size", "0..2,32099..3").save("output/")
    assert load_tokenizer("output").tokenize(TEXT) == load_tokenizer("input").tokenize(TEXT)


def test_whisper_control_tokens_stay_last():
    save_shrunken_model("openai/whisper-tiny")
    message = capture_error_message(cs.open("input").pick("config.vocab_size", "50257..51864,0..50256").save, "output/")
    assert "End the indices with 50257..51864" in message
    cs.open("input").pick("config.vocab_size", "0..999,50257..51864").save("output/")
    tokenizer = transformers.AutoTokenizer.from_pretrained("output", language="french", task="translate")
    generation_config = read_json("output/generation_config.json")
    expected = [generation_config["lang_to_id"]["<|fr|>"], generation_config["task_to_id"]["translate"]]
    assert tokenizer.prefix_tokens[1:3] == expected == tokenizer.convert_tokens_to_ids(["<|fr|>", "<|translate|>"])
