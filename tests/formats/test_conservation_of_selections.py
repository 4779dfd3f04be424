"""`keep` and `extract` omit everything that is not selected, including a directory's training files."""

import pytest
import torch
from helpers import build_net

import ckptsurgeon as cs


@pytest.mark.parametrize("step", ["keep", "extract"])
def test_selection_omits_training_state_without_option(step):
    cs.open(build_net()).save("input/")
    torch.save({"last_epoch": 3}, "input/scheduler.pt")
    report = getattr(cs.open("input"), step)("head").save("output.safetensors")
    assert "scheduler.pt" in report.text()
