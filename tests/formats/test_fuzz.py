"""A short, seeded run of the fuzzer. Anything but a result or a SurgeryError fails it."""

import os
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import requires_posix
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

pytestmark = requires_posix


@pytest.fixture
def rank_directories():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        state = {"w": distribute_tensor(torch.ones(3, 2), init_device_mesh("cpu", (1,)), [Shard(0)]), "n": [{"a": 1}]}
        dcp.save(state, checkpoint_id="dcp")
        dcp.save(state, checkpoint_id="alone", use_collectives=False)
        os.mkdir("ranks")
        torch.save(state, "ranks/rank0.pt")
    finally:
        torch.distributed.destroy_process_group()
    return ["dcp", "alone", "ranks"]


def test_mutated_checkpoints_open_or_raise_surgery_error(rank_directories):
    import fuzz

    rng = random.Random(0)
    for seed in [*fuzz.build_default_seeds(), *map(fuzz.read_files, rank_directories)]:
        assert fuzz.exercise_checkpoint(seed)
        assert sum(fuzz.exercise_checkpoint(fuzz.mutate_files(seed, rng)) for _ in range(40)) < 40
