"""Stop when the validation loss stops improving, keep the best three epochs, and restore the best one."""

import sys

import torch
from torch import nn

import ckptsurgeon as cs

MAX_EPOCHS_WITHOUT_IMPROVEMENT = 5

torch.manual_seed(0)
inputs = torch.randn(300, 8)
targets = inputs[:, :1] * inputs[:, 1:2] + 0.5 * torch.randn(300, 1)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
validation_losses = []


def train_epoch():
    for batch in torch.randperm(100).split(20):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()


def compute_validation_loss():
    return nn.functional.mse_loss(model(inputs[100:]), targets[100:]).item()


snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=sys.argv[1])
for epoch in range(1000):
    train_epoch()
    validation_losses.append(compute_validation_loss())
    snapshots.take(f"epoch-{epoch}", metadata={"epoch": epoch, "loss": validation_losses[-1]})
    snapshots.delete("epoch-*", keep=3, by="loss")
    best_epoch = validation_losses.index(min(validation_losses))
    if epoch - best_epoch >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
        break
snapshots.restore(f"epoch-{best_epoch}")

print(f"stopped after epoch {epoch}, and kept {', '.join(snapshots)}")
print(f"validation loss of epoch {best_epoch}: {compute_validation_loss():.4f}")
