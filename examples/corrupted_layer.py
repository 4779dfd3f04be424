"""Train a small language model, corrupt one layer at a random step, and find and repair that layer afterwards.

The README's plot shows this run:

    python examples/corrupted_layer.py run/ && ckptsurgeon history run/ --plot docs/history.png
"""

import sys
from collections import OrderedDict
from pydoc_data.topics import topics

import torch
from torch import nn

import ckptsurgeon as cs

STEP_COUNT = 300
CONTEXT_LENGTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.up = nn.Linear(64, 128)
        self.down = nn.Linear(128, 64)

    def forward(self, inputs):
        return inputs + self.down(self.up(self.norm(inputs)).relu())


torch.manual_seed(0)
text = torch.tensor(list(topics["types"].encode("ascii", "ignore")))  # a chapter of Python's manual
windows = text.unfold(0, CONTEXT_LENGTH + 1, 1)
validation_batch = windows[torch.randint(len(windows), (2000,))]
blocks = nn.Sequential(*(Block() for _ in range(4)))
model = nn.Sequential(
    OrderedDict(embed=nn.Embedding(128, 8), flatten=nn.Flatten(), blocks=blocks, head=nn.Linear(64, 128))
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=STEP_COUNT, pct_start=0.1)
corrupted_step = torch.randint(230, 280, ()).item()
corrupted_layer = f"blocks.{torch.randint(4, ()).item()}.down"


def compute_loss(batch):
    return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])


def run_training_step(step):
    if step == corrupted_step:
        nn.init.normal_(model.get_submodule(corrupted_layer).weight)
    optimizer.zero_grad()
    compute_loss(windows[torch.randint(len(windows), (64,))]).backward()
    optimizer.step()
    scheduler.step()


snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler], store=sys.argv[1])
for step in range(1, STEP_COUNT + 1):
    run_training_step(step)
    if step % 10 == 0:
        snapshots.take(f"step-{step}", metadata={"loss": compute_loss(validation_batch)})
corrupted_loss = compute_loss(validation_batch).item()

history = cs.history(snapshots)
print(history)
anomaly = history.anomalies[0]
snapshots.restore(anomaly.previous, only=anomaly.layer)

repaired_loss = compute_loss(validation_batch).item()
healthy_loss = snapshots.get_metadata(anomaly.previous)["loss"]
print(f"\n{corrupted_layer} was corrupted at step {corrupted_step}")
print(f"loss: {healthy_loss:.2f} before that, {corrupted_loss:.2f} at the end, {repaired_loss:.2f} after the restore")
