"""Load the published GPT-2 into a small implementation of your own, with no mapping: python port_gpt2.py"""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptsurgeon as cs


class Block(nn.Module):
    def __init__(self, width, head_count):
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, hidden):
        normalized = self.attention_norm(hidden)
        projections = (self.query(normalized), self.key(normalized), self.value(normalized))
        heads = [projection.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for projection in projections]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.mlp_norm(hidden))


class SmallGpt(nn.Module):
    def __init__(self, depth=12, width=768, head_count=12):
        super().__init__()
        self.tokens = nn.Embedding(50257, width)
        self.positions = nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, head_count) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.norm(self.blocks(hidden)) @ self.tokens.weight.T


tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
ids = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt").input_ids

source = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
model = SmallGpt()
print(cs.load(model, source, example_inputs=(ids,)))
print("next token:", tokenizer.decode(model(ids)[0, -1].argmax()))
