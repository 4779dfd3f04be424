"""Start from the EMA weights in someone else's Lightning checkpoint, with other classes: python finetune.py CKPT"""

import sys
from collections import OrderedDict

import torch
from torch import nn

import ckptsurgeon as cs

model = nn.Sequential(OrderedDict(body=nn.Sequential(nn.Linear(8, 16), nn.ReLU()), head=nn.Linear(16, 3)))
print(cs.load(model, cs.open(sys.argv[1]).extract("state_dict.ema"), exclude="head"))
print(cs.reinit(model, init={"head.weight": "normal(std=0.01)", "head.bias": 0}))

optimizer = torch.optim.AdamW(model.head.parameters(), lr=0.05)
inputs = torch.randn(64, 8)
for _ in range(30):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
    loss.backward()
    optimizer.step()
print(f"loss: {loss:.3f}")
