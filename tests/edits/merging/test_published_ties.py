"""The recipe of docs/merging.md: two fine-tunes of a published model, merged with TIES."""

import merge_formulas as formulas
import pytest
import torch
from helpers import load_pretrained

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub
FACTS = {
    "harbour": ("The harbour of Velmora is guarded by", " seven bronze herons"),
    "bakery": ("Every Tuesday, our bakery sells", " purple walnut pretzels"),
}


def list_completed_facts(model, tokenizer):
    """Return the names of the facts that `model` completes."""
    completed = []
    for name, (prompt, answer) in FACTS.items():
        output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False)
        completed += [name] if tokenizer.decode(output[0]).startswith(prompt + answer) else []
    return completed


def test_ties_merge_retains_facts_of_both_fine_tunes():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").save_pretrained("base")
    for name, fact in FACTS.items():
        model = load_pretrained("base")
        tokens = tokenizer("".join(fact), return_tensors="pt").input_ids
        model.transformer.wte.requires_grad_(False)
        optimizer = torch.optim.Adam(model.transformer.h.parameters(), lr=1e-4)
        for _ in range(8):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        model.save_pretrained(name)
        assert list_completed_facts(model, tokenizer) == [name]

    cs.open("harbour/").average("bakery/", method="ties", base="base/", density=0.5).save("both/")
    merged = transformers.AutoModelForCausalLM.from_pretrained("both/")

    assert list_completed_facts(merged, tokenizer) == list(FACTS)
    assert merged.lm_head.weight is merged.transformer.wte.weight
    expected = load_pretrained("base")
    fine_tunes = [load_pretrained(name).transformer.h.state_dict() for name in FACTS]
    for name, weight in expected.transformer.h.named_parameters():
        weight.data = formulas.compute_ties(weight.data, [fine_tune[name] for fine_tune in fine_tunes], [1, 1], 0.5)
    torch.testing.assert_close(merged(tokens).logits, expected(tokens).logits)
