"""Two blends: shrink and perturb between tasks, and a target network that trails an online one."""

import copy

import torch
from torch import nn

import ckptsurgeon as cs

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for inputs in torch.randn(200, 16, 8):
    optimizer.zero_grad()
    (model(inputs) - 10 * inputs[:, :1]).square().mean().backward()
    optimizer.step()
target = copy.deepcopy(model).requires_grad_(False)
trained_norm = model[0].weight.norm().item()

cs.reinit(model, strength=0.2, optimizer=optimizer)  # 0.8 * trained + 0.2 * reinitialised

norm_ratio = model[0].weight.norm().item() / trained_norm
initial_distance = cs.diff(model, target).distances["0.weight"].max_abs
for _ in range(100):
    cs.load(target, model, strength=0.005)  # after each step of `model`
lag = cs.diff(model, target).distances["0.weight"].max_abs / initial_distance
print(f"the weights shrank to {norm_ratio:.0%}; after 100 updates, the target still lags by {lag:.0%}")
