"""The program that each of two ranks runs: python ranks_program.py RANK"""

import datetime
import os
import pathlib
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same_tensors, build_net, train_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ckptsurgeon as cs
from ckptsurgeon.storage.file_reader import LocalFile

RANK = int(sys.argv[1])


class Extra:
    state = 0

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def shard_model(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.body, model):
        fully_shard(module, mesh=mesh)
    return model


def gather_state_dict(model):
    weights = getattr(model, "module", model).state_dict()
    return {name: gather_tensor(tensor) for name, tensor in weights.items()}


def gather_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def verify_row_updates(model, optimizer, snapshots):
    weight = getattr(model, "module", model).body[3].weight
    rows = torch.tensor([1, 6])
    for dim, call in [
        (0, partial(cs.reinit, model, seed=1, optimizer=optimizer)),
        (1, partial(cs.reinit, model, factory=build_net, seed=1, optimizer=optimizer)),
        (1, partial(cs.load, model, "source.pth", optimizer=optimizer)),
        (0, snapshots.restore),
    ]:
        train_model(model, optimizer)
        before = gather_tensor(weight)
        exp_avg = gather_tensor(optimizer.state[weight]["exp_avg"])
        call(only="body.3", rows=rows, dim=dim)
        after = gather_tensor(weight)
        assert torch.equal(gather_tensor(optimizer.state[weight]["exp_avg"]), exp_avg.index_fill(dim, rows, 0))
        call(only="body.3")
        assert torch.equal(after, before.index_copy(dim, rows, gather_tensor(weight).index_select(dim, rows)))
    with pytest.raises(cs.SurgeryError, match="different rows"):
        cs.reinit(model, "head", rows=[RANK])


def verify_zero_redundancy(store):
    model = DistributedDataParallel(build_net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train_two_steps():
        for _ in range(2):
            train_model(model, optimizer, 1)
            scheduler.step()
        return gather_state_dict(model)

    train_two_steps()
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler], store=store)
    expected = train_two_steps()
    snapshots.restore(rng=True)
    assert_same_tensors(train_two_steps(), expected)
    cs.reinit(model, "body", optimizer=optimizer)
    local_names = [name for name, parameter in model.module.named_parameters() if parameter in optimizer.optim.state]
    items_by_rank = [None, None]
    dist.all_gather_object(items_by_rank, local_names)
    assert sorted(items_by_rank[0] + items_by_rank[1]) == ["head.bias", "head.weight"]
    train_two_steps()


def verify_all_calls(wrap, store):
    torch.manual_seed(RANK)
    model = wrap(build_net())
    source = torch.load("source.pth")
    optimizer = torch.optim.Adam(model.parameters())
    with torch.no_grad():
        model.eval()(torch.randn(2, 4))  # FSDP does not reshard the root after this
    cs.load(model.train(), "source.pth")
    assert_same_tensors(gather_state_dict(model), source)

    for snapshot_store in (None, store):
        cs.load(model, "source.pth", optimizer=optimizer)
        snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=snapshot_store)
        train_model(model, optimizer)
        snapshots.take("trained")
        expected = gather_state_dict(train_model(model, optimizer))
        snapshots.restore("trained", rng=True)
        assert_same_tensors(gather_state_dict(train_model(model, optimizer)), expected)
        snapshots.restore(only="head", strength=0.5)
        torch.testing.assert_close(
            gather_state_dict(model)["head.weight"], (expected["head.weight"] + source["head.weight"]) / 2
        )
        verify_row_updates(model, optimizer, snapshots)
        snapshots.restore()
        assert_same_tensors(gather_state_dict(model), source)
        for step in range(3):
            expected = gather_state_dict(train_model(model, optimizer))
            snapshots.take(f"step-{step}", wait=False)
            train_model(model, optimizer)  # its collectives run concurrently with the write
        assert snapshots.delete("step-*", keep=1) == ["step-0", "step-1"]
        snapshots.restore("step-2")
        assert_same_tensors(gather_state_dict(model), expected)
        snapshots.restore()

    unpicklable = Extra()
    snapshots = cs.SnapshotManager(model, also=[unpicklable], store=store, resume=True)
    unpicklable.state = Extra() if RANK else 0
    snapshots.take("rejected", wait=False)
    with pytest.raises(cs.SurgeryError, match=r"(?s)was not stored.*would run pickled code"):
        snapshots.wait()
    assert list(snapshots) == ["init", "trained", "step-2"]
    assert RANK or not list(pathlib.Path(store).glob("data/rejected*"))

    with pytest.raises(cs.SurgeryError, match="missing.pth does not exist"):
        cs.load(model, "missing.pth" if RANK else "source.pth")
    with pytest.raises(cs.SurgeryError, match="matches nothing"):
        cs.reinit(model, "head" if RANK else "nope")
    assert_same_tensors(gather_state_dict(model), source)

    for init in (None, "normal"):
        cs.reinit(model, init=init, seed=1)
        plain_model = build_net()
        cs.reinit(plain_model, init=init, seed=1)
        assert_same_tensors(gather_state_dict(model), plain_model.state_dict())
    cs.reinit(model)
    items_by_rank = [None, None]
    dist.all_gather_object(items_by_rank, gather_state_dict(model))
    assert_same_tensors(*items_by_rank)


def verify_load_reads_only_local_shard():
    def build_large_layer():
        return torch.nn.Linear(1000, 1000, bias=False)

    with torch.device("meta"):
        model = fully_shard(build_large_layer(), mesh=init_device_mesh("cpu", (2,)))
    source = cs.open("big.safetensors")
    read_sizes = []
    read = LocalFile._read_chunk
    LocalFile._read_chunk = lambda self, out, offset: read_sizes.append(out.size) or read(self, out, offset)
    cs.load(model, source)
    LocalFile._read_chunk = read
    assert 2_000_000 <= sum(read_sizes) < 2_010_000
    torch.testing.assert_close(model(torch.eye(1000)), source["weight"].T)
    with pytest.raises(cs.SurgeryError, match="only its own shard"):
        cs.SnapshotManager(model)["init"]["weight"]


dist.init_process_group(
    "gloo",
    init_method=pathlib.Path("rendezvous").absolute().as_uri(),
    rank=RANK,
    world_size=2,
    timeout=datetime.timedelta(seconds=60),
)
verify_all_calls(DistributedDataParallel, "ddp")
verify_zero_redundancy(None)
verify_zero_redundancy("zero")
verify_all_calls(shard_model, "fsdp")
verify_load_reads_only_local_shard()
model = shard_model(build_net())
cs.load(model, "source.pth")
dcp.save({"model": model.state_dict(), "step": 7, "rates": [0.1, {"a": torch.ones(2)}]}, checkpoint_id="dcp")
snapshots = cs.SnapshotManager(model, store="last")
snapshots.take("last", wait=False)
dist.barrier()
dist.destroy_process_group()
snapshots.wait()
assert_same_tensors(cs.open("last/last.snapshot.json"), torch.load("source.pth"))
os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down
