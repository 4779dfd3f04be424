"""`check` and `diff` read the other files in a checkpoint's directory."""

import math
import pathlib
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptsurgeon as cs


@pytest.fixture(autouse=True)
def _checkpoint_directory(_isolate_test):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    cs.open(model).save("checkpoint/")
    torch.save(optimizer.state_dict(), "checkpoint/optimizer.pt")
    torch.save({"best": math.inf, "last_epoch": 1}, "checkpoint/scheduler.pt")
    pathlib.Path("checkpoint/features.bin").write_bytes(b"another format")


def test_check_and_diff_detect_nan_in_optimizer():
    shutil.copytree("checkpoint", "corrupt")
    state_dict = torch.load("corrupt/optimizer.pt")
    state_dict["state"][1]["exp_avg_sq"].fill_(math.nan)
    torch.save(state_dict, "corrupt/optimizer.pt")
    assert cs.open("checkpoint").check().problems == []
    assert cs.open("corrupt").check().problems == ["optimizer.pt: 2 NaN in state.1.exp_avg_sq"]
    assert cs.diff("checkpoint", "corrupt").changed == ["optimizer.state.1.exp_avg_sq"]
    assert not cs.diff("checkpoint", "corrupt", exclude="optimizer")


def test_diff_skips_optimizer_missing_from_one_source():
    cs.open("checkpoint").save("weights/", weights_only=True)
    assert not cs.diff("checkpoint", "weights")


def test_check_reports_nan_in_other_tensor_file():
    save_file({"shadow": torch.tensor([math.nan])}, "checkpoint/ema.safetensors")
    assert cs.open("checkpoint").check().problems == ["ema.safetensors: 1 NaN in shadow"]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_check_reports_truncated_training_file(name):
    path = pathlib.Path("checkpoint", name)
    path.write_bytes(path.read_bytes()[:200])
    [problem] = cs.open("checkpoint").check().problems
    assert problem.startswith(name)
