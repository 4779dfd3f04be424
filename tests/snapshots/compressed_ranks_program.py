"""One rank of an FSDP2 run that keeps its best compressed snapshot. test_compression.py starts it."""

import json
import os
import pathlib
import sys

import torch
import torch.distributed as dist
from helpers import assert_same_tensors, train_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptsurgeon as cs


def gather_state_dict(model):
    return {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in model.state_dict().items()
    }


def run_rank(rank, world_size):
    dist.init_process_group("gloo", store=dist.FileStore("rendezvous", world_size), rank=rank, world_size=world_size)
    for store in (None, "store"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 1001), nn.Linear(1001, 3))
        model.register_buffer("replicated", torch.randn(1000))
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
        snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=store, compress=True)
        states = []
        for step, loss in enumerate([2, 1, 3] if rank == 0 else [1, 3, 2]):
            states.append(gather_state_dict(train_model(model, optimizer)))
            snapshots.take(f"step-{step}", metadata={"loss": loss}, wait=step != 1)
        if store:
            rank_records = json.loads(pathlib.Path("store/step-2.snapshot.json").read_text())["ranks"]
            assert f".{rank}.compressed" in rank_records[rank]["weights"]["0.weight"]["base"]["file"]
            assert ".0.compressed" in rank_records[rank]["weights"]["replicated"]["file"]
        assert snapshots.delete("step-*", keep=1, by="loss") == ["step-0", "step-2"]
        del snapshots["init"]
        snapshots.restore("step-1")
        assert_same_tensors(gather_state_dict(model), states[1])
    snapshots.export("step-1", "exported.pt")
    if rank == 0:
        torch.save(states[1], "expected.pth")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down
