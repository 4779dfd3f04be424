"""The output of torch's `HuggingFaceStorageWriter`, with its `HuggingFaceStorageReader` as the oracle."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same_tensors, raises_surgery_error
from safetensors.torch import save_file

import ckptsurgeon as cs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def assert_torch_loads(directory, expected):
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(directory), no_dist=True)
    assert_same_tensors(state, expected)


def get_shard_path(rank):
    return f"input/shard-{rank + 1:05}-model-00001-of-00001.safetensors"


@pytest.fixture
def weights():
    """The global tensors, whose blocks are saved as three ranks save them with `save_distributed=True`."""
    weights = {"rows": torch.randn(6, 4), "columns": torch.randn(4, 6), "replicated": torch.randn(5)}
    Path("input").mkdir()
    for rank in range(3):
        blocks = {"rows": weights["rows"].chunk(3)[rank], "columns": weights["columns"].chunk(3, 1)[rank].contiguous()}
        offsets = {"rows": [2 * rank, 0], "columns": [0, 2 * rank]}
        if rank == 1:
            blocks["replicated"] = weights["replicated"]
            offsets["replicated"] = [0]
        sharding_info = json.dumps({name: {"saved_offsets": offsets[name]} for name in blocks})
        save_file(blocks, get_shard_path(rank), {"DCP_SHARDING_INFO": sharding_info, "format": "pt"})
    assert_torch_loads("input", weights)
    return weights


@pytest.mark.parametrize("shard_size", [None, 40])
def test_renamed_and_reshaped_tensors_load(shard_size):
    state = {"a.weight": torch.randn(4, 6), "b.bias": torch.arange(8.0)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("input"), no_dist=True)
    cs.open("input").rename("a", "c").reshape("b.bias", [2, 4]).save("output/", shard_size=shard_size)
    assert_torch_loads("output", {"c.weight": state["a.weight"], "b.bias": state["b.bias"].reshape(2, 4)})


def test_rank_shards_are_joined(weights):
    report = cs.open("input").save("output/")
    assert "3 ranks" in report.text()
    assert_torch_loads("output", weights)
    with raises_surgery_error("can be read but not written"):
        cs.open("input").save("input", overwrite=True)


def test_open_rejects_missing_rank(weights):
    Path(get_shard_path(1)).unlink()
    with raises_surgery_error("do not form one tensor"):
        cs.open("input")


def test_single_shard_retains_offsets(weights):
    for rank in range(3):
        cs.open(get_shard_path(rank)).rename("rows", "fc").save(get_shard_path(rank), overwrite=True)
    assert_torch_loads("input", {"fc": weights["rows"]})

    with raises_surgery_error("Pass the directory with the files of all ranks"):
        cs.open(get_shard_path(1)).reshape("fc", [8]).save("output.safetensors")
    cs.open("input").reshape("fc", [24]).save("output/")
    assert_torch_loads("output", {"fc": weights["rows"].flatten()})
