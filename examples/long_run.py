"""A run that survives a NaN and a kill: python long_run.py STORE"""

import sys

import torch
from torch import nn

import ckptsurgeon as cs

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Dropout(0.1), nn.Linear(50, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
bad_batches = set()


def run_training_step(step):
    inputs = torch.randn(64, 20) * (torch.nan if step == 32 else 1)  # one batch is corrupt
    optimizer.zero_grad()
    if step not in bad_batches:
        nn.functional.mse_loss(model(inputs), inputs[:, :1].sin()).backward()
    optimizer.step()
    scheduler.step()


snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler], store=sys.argv[1], resume=True)


def restore_latest():
    snapshots.restore(list(snapshots)[-1], rng=True)
    return scheduler.last_epoch


step = restore_latest()
print(f"starting at step {step}")
while step < 500:
    run_training_step(step)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        bad_batches.add(step)
        restored_step = restore_latest()
        print(f"NaN at step {step}: back to step {restored_step}")
        step = restored_step
        continue
    step += 1
    if step % 5 == 0:
        snapshots.delete("step-*", keep=2)  # before the take, since each call waits for a pending take
        snapshots.take(f"step-{step}", wait=False)
        if step % 100 == 0:
            print(f"step {step}: the weights sum to {sum(p.sum() for p in model.parameters()):.6f}")
