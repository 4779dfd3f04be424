"""One manager for a generator, a critic, their optimizers, an EMA, a step counter and the data's random generator."""

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ckptsurgeon as cs

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
optimizers = [torch.optim.Adam(network.parameters(), lr=0.01) for network in (generator, critic)]
ema = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.9))
progress = {"step": 0}
data_rng = np.random.default_rng(0)
snapshots = cs.SnapshotManager({"g": generator, "d": critic}, optimizer=optimizers, also=[ema, progress, data_rng])


def minimize_loss(optimizer, logits):
    optimizer.zero_grad()
    nn.functional.softplus(logits).mean().backward()
    optimizer.step()


def train_until(final_step):
    while progress["step"] < final_step:
        real_samples = torch.from_numpy(data_rng.normal(3, 1, (32, 2))).float()
        fake_samples = generator(torch.randn(32, 4))
        minimize_loss(optimizers[1], torch.cat([-critic(real_samples), critic(fake_samples.detach())]))
        minimize_loss(optimizers[0], -critic(fake_samples))
        ema.update_parameters(generator)
        progress["step"] += 1
    return ema(torch.ones(4)).tolist()


halfway_sample = train_until(20)
snapshots.take("halfway")
final_sample = train_until(40)

snapshots.restore("halfway", rng=True)  # both networks, both optimizers, the EMA, the step and the data order
print("the second half repeats bit for bit:", train_until(40) == final_sample)

snapshots.restore("halfway", only="g")  # the critic is unchanged
print("the EMA is restored with the generator:", ema(torch.ones(4)).tolist() == halfway_sample)
