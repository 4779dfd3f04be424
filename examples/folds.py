"""Five folds that each start from the same weights, optimizer, schedule and random numbers."""

import torch
from torch import nn

import ckptsurgeon as cs

torch.manual_seed(0)
inputs = torch.randn(100, 8)
labels = torch.randint(2, (100,))
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler])


def run_fold(fold):
    snapshots.restore(rng=True)
    validation_mask = torch.arange(100) % 5 == fold
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(inputs[~validation_mask]), labels[~validation_mask]).backward()
        optimizer.step()
        scheduler.step()
    return nn.functional.cross_entropy(model.eval()(inputs[validation_mask]), labels[validation_mask]).item()


losses = [run_fold(fold) for fold in range(5)]
print("losses:", *(f"{loss:.4f}" for loss in losses))
print("repeat bit for bit:", losses == [run_fold(fold) for fold in range(5)])
