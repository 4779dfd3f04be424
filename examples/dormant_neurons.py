"""Reset the hidden units that no input activates, without changing what the network computes."""

import torch
from torch import nn

import ckptsurgeon as cs

torch.manual_seed(0)
inputs = torch.randn(256, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    optimizer.step()
model[0].bias.data[:8] = -100  # as a long run might leave them
outputs = model(inputs)


def find_dormant_units():
    return model[:2](inputs).amax(0) == 0  # a bool for each hidden unit


dormant = find_dormant_units()
cs.reinit(model, "0", rows=dormant, optimizer=optimizer)  # their incoming weights and biases
cs.reinit(model, "2.weight", init=0, rows=dormant, dim=1, optimizer=optimizer)  # their outgoing columns

print(f"dormant units: {dormant.sum()} before, {find_dormant_units().sum()} after")
