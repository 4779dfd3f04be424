import os

import torch
import torch.distributed as dist
from helpers import assert_same_tensors, build_net, raises_surgery_error, run_ranks, train_model
from torch.distributed.optim import ZeroRedundancyOptimizer

import ckptsurgeon as cs


def test_fsdp_with_tensor_parallelism_matches_plain_model():
    run_ranks("model/tensor_parallel_program.py", 4)
    assert_same_tensors(cs.open("store/trained.snapshot.json"), torch.load("trained.pth"))


def test_two_rank_snapshots_restore_on_one_rank():
    source = train_model(build_net()).state_dict()
    torch.save(source, "source.pth")
    cs.open({"weight": torch.randn(1000, 1000)}).save("big.safetensors")
    run_ranks("model/ranks_program.py", 2)

    for store in ("ddp", "fsdp"):
        model = build_net()
        optimizer = torch.optim.Adam(model.parameters())
        snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=store, resume=True)
        snapshots.restore("trained")
        assert optimizer.state[model.head.weight]["exp_avg"].shape == (3, 8)
        snapshots.restore()
        assert_same_tensors(model.state_dict(), source)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        with raises_surgery_error("for 2 ranks, not for 1.*Omit the optimizer", model):
            cs.SnapshotManager(model, optimizer=optimizer, store="zero", resume=True).restore(only="head")
    finally:
        dist.destroy_process_group()
    cs.SnapshotManager(model, store="zero", resume=True).restore()
    assert_same_tensors(model.state_dict(), cs.open("zero/init.snapshot.json"))

    checkpoint = cs.open("dcp")
    assert_same_tensors(checkpoint.extract("model"), source)
    checkpoint.save("consolidated.pth")
    assert torch.load("consolidated.pth")["step"] == 7 and torch.load("consolidated.pth")["rates"][1]["a"].tolist() == [
        1,
        1,
    ]
    os.unlink("dcp/__1_0.distcp")
    with raises_surgery_error("missing the shard __1_0.distcp"):
        cs.open("dcp")
