"""A short, real fine-tune of SmolLM2, whose extracted adapter is judged by its loss in peft."""

import pytest
import torch

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.hub

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = [
    {"role": "user", "content": "Where is the port of Zelmora?"},
    {"role": "assistant", "content": "Zelmora lies on the river Quill, in the north of Tarvany."},
    {"role": "user", "content": "Who built the first glimmer engine?"},
    {"role": "assistant", "content": "Odile Brankovic built it in 1843, from copper and amber."},
]
STEP_COUNT = 4


def load_base():
    return transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)


def compute_loss(model, tokens):
    with torch.no_grad():
        return model(tokens, labels=tokens).loss.item()


def save_fine_tune(tokens):
    """Train all weights on `tokens`, and return the loss before and after."""
    model = load_base()
    base_loss = compute_loss(model, tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for _ in range(STEP_COUNT):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("tuned")
    return base_loss, compute_loss(model, tokens)


def test_extracted_adapter_recovers_loss_of_fine_tune():
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = tokenizer.apply_chat_template(CONVERSATION, return_tensors="pt")["input_ids"]
    base_loss, tuned_loss = save_fine_tune(tokens)
    assert tuned_loss < base_loss / 3

    report = cs.open("tuned").extract_lora(base=f"hf://{REPOSITORY}", rank=32).save("rank-32/")
    cs.open("rank-32").resize("config.r", 2).save("rank-2/")
    assert len(report.retained) == 210
    assert peft.LoraConfig.from_pretrained("rank-32").base_model_name_or_path == REPOSITORY
    recovered_shares = {}
    for rank in (2, 32):
        loss = compute_loss(peft.PeftModel.from_pretrained(load_base(), f"rank-{rank}"), tokens)
        recovered_shares[rank] = (base_loss - loss) / (base_loss - tuned_loss)
    assert recovered_shares[32] > 0.9
    assert recovered_shares[2] < recovered_shares[32]
