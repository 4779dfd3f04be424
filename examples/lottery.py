"""One round of lottery-ticket pruning for each run: python lottery.py STORE"""

import sys

import torch
from torch import nn
from torch.nn.utils import prune

import ckptsurgeon as cs

model = nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=sys.argv[1], resume=True)  # keeps the first "init"

layer = prune.identity(model[0], "weight")
if "trained" in snapshots:
    snapshots.restore("trained")
    prune.l1_unstructured(layer, "weight", amount=0.2)
    snapshots.restore("init")  # rewinds the unpruned weights, and keeps the mask
rewound = torch.equal(layer.weight, snapshots["init"]["0.weight"] * layer.weight_mask)
print(f"{layer.weight_mask.mean():.0%} of the weights are left; at their first values: {rewound}")

inputs = torch.randn(256, 20)
for _ in range(50):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs[:, :1].sin()).backward()
    optimizer.step()
snapshots.take("trained")
