"""The program that each rank of a 2x2 mesh (FSDP2, tensor parallelism) runs: python tensor_parallel_program.py RANK"""

import datetime
import os
import pathlib
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_tensors, train_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import ckptsurgeon as cs

dist.init_process_group(
    "gloo",
    init_method=pathlib.Path("rendezvous").absolute().as_uri(),
    rank=int(sys.argv[1]),
    world_size=4,
    timeout=datetime.timedelta(seconds=120),
)
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def build_model():
    return nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 3))  # five rows do not divide evenly


def gather_state_dict():
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def assert_matches_plain_model():
    assert_same_tensors(gather_state_dict(), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(torch.eye(4)), plain(torch.eye(4)))


model = build_model()
plain = build_model()
source = build_model()
fully_shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}), mesh=mesh["dp"])
assert isinstance(model[0].weight.placements[0], _StridedShard)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=False)
for change in [
    lambda target: cs.load(target, source),
    lambda target: cs.reinit(target, seed=1, strength=0.5),
    lambda target: cs.reinit(target, "0", init="normal", seed=1, rows=[2, 3, 9]),
    lambda target: cs.load(target, source, only="2", rows=[4, 5], dim=1),
]:
    change(model)
    change(plain)
    assert_matches_plain_model()

for store in (None, "store"):
    snapshots = cs.SnapshotManager(train_model(model, optimizer), optimizer=optimizer, store=store)
    train_model(model, optimizer)
    expected = gather_state_dict()
    snapshots.restore(rng=True)
    train_model(model, optimizer)
    assert_same_tensors(gather_state_dict(), expected)
snapshots.take("trained")
if dist.get_rank() == 0:
    torch.save(expected, "trained.pth")

exp_avg = optimizer.state[model[0].weight]["exp_avg"].full_tensor()
cs.reinit(model, "0", rows=[4], optimizer=optimizer)
assert torch.equal(
    optimizer.state[model[0].weight]["exp_avg"].full_tensor(), exp_avg.index_fill(0, torch.tensor([4]), 0)
)

scattered = DTensor.from_local(torch.ones(4), mesh["tp"], [_StridedShard(0, split_factor=2)])
with pytest.raises(cs.SurgeryError, match="a rank must store one block"):
    cs.reinit(nn.ParameterList([scattered]), init=0)
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down
