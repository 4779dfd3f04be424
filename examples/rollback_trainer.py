"""A callback for transformers' Trainer that restores the last good training state after a NaN."""

import tempfile

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import ckptsurgeon as cs


class Rollback(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        self.snapshots = cs.SnapshotManager(model, only="is:trainable", optimizer=optimizer, also=[lr_scheduler])

    def on_step_end(self, args, state, control, model, lr_scheduler, **_):
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            self.snapshots.restore(list(self.snapshots)[-1], skip=lr_scheduler)  # the schedule continues
            print(f"rolled back at step {state.global_step}")
        elif state.global_step % 10 == 0:
            self.snapshots.take("good")


class Doubler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)

    def forward(self, x):
        return {"loss": (self.layer(x) - 2 * x).square().mean()}


torch.manual_seed(0)
model = Doubler()
data = torch.randn(1200, 1)
data[15] = torch.nan
with tempfile.TemporaryDirectory() as output_directory:
    settings = TrainingArguments(
        output_directory, num_train_epochs=1, learning_rate=0.1, use_cpu=True, save_strategy="no"
    )
    Trainer(model, settings, train_dataset=[{"x": x} for x in data], callbacks=[Rollback()]).train()
