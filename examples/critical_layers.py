"""Restore the initial values of one layer at a time, to see which layers the training needed."""

import torch
from torch import nn

import ckptsurgeon as cs

torch.manual_seed(0)
inputs = torch.randn(256, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
snapshots = cs.SnapshotManager(model)  # before training


def compute_loss():
    return (model(inputs) - inputs[:, :1].abs()).square().mean()


for _ in range(100):
    optimizer.zero_grad()
    compute_loss().backward()
    optimizer.step()
trained_loss = compute_loss().item()

losses = {}
for layer in ("0", "2", "4"):
    with snapshots.temporary():
        snapshots.restore("init", only=layer)
        losses[layer] = compute_loss().item()

print(f"trained: {trained_loss:.4f}")
for layer, layer_loss in losses.items():
    print(f"layer {layer} at init: {layer_loss:.4f}")
