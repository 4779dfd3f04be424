"""Tests of our accelerate interface against the real library."""

import pytest
import torch
from torch import nn

from ckptsurgeon.libraries import accelerate_api

accelerate = pytest.importorskip("accelerate")


def test_offload_entry_locates_and_overrides_tensor():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    weight = model[0].weight.detach().clone()
    assert not accelerate_api.has_offload_hook(model[0])
    accelerate.disk_offload(model, "off", torch.device("cpu"))
    assert accelerate_api.HOOK in vars(model[0]) and accelerate_api.has_offload_hook(model[0])
    [(name, entry)] = accelerate_api.iter_offload_entries(model[0])
    assert isinstance(entry, accelerate_api.OffloadEntry)
    assert (name, entry.directory, entry.dtype_on_disk) == ("weight", "off", "float32")
    assert torch.equal(torch.from_file(entry.disk_location[0], size=4, dtype=torch.float32), weight.flatten())
    entry.memory[entry.key] = torch.ones(2, 2)
    assert model(torch.ones(2)).tolist() == [2, 2]
