"""A Lightning callback that restores the last good training state after a NaN."""

import lightning
import torch
from torch import nn

import ckptsurgeon as cs


class Rollback(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.snapshots = cs.SnapshotManager(module, optimizer=trainer.optimizers, also=self.schedulers)

    def on_train_batch_end(self, trainer, module, *_):
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            self.snapshots.restore(list(self.snapshots)[-1], skip=self.schedulers)  # the schedule continues
            print(f"rolled back at step {trainer.global_step}")
        elif trainer.global_step % 10 == 0:
            self.snapshots.take("good")


class Doubler(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)

    def training_step(self, batch, _):
        return (self.layer(batch) - 2 * batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


torch.manual_seed(0)
model = Doubler()
data = torch.randn(150, 4, 1)
data[15] = torch.nan
trainer = lightning.Trainer(
    max_epochs=1, callbacks=[Rollback()], accelerator="cpu", logger=False, enable_checkpointing=False
)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None))
