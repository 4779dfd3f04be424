"""Snapshot a model, train it, restore one layer, and load part of a file."""

import tempfile
from collections import OrderedDict

import torch
from torch import nn

import ckptsurgeon as cs


def build_classifier(class_count):
    body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(32, class_count)))


torch.manual_seed(0)
model = build_classifier(10)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
snapshots = cs.SnapshotManager(model, optimizer=optimizer)

for _ in range(20):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(64, 16)), torch.randint(10, (64,))).backward()
    optimizer.step()

print(snapshots.restore(only="head"), end="\n\n")
print(cs.diff(snapshots["init"], model, only=nn.Linear), end="\n\n")

with tempfile.TemporaryDirectory() as directory:
    torch.save({"epoch": 90, "model": build_classifier(1000).state_dict()}, f"{directory}/pretrained.pth")
    print(cs.load(model, f"{directory}/pretrained.pth", exclude="head", optimizer=optimizer))
