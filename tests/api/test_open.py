import pytest
import torch
from helpers import assert_same_tensors, build_net, copy_state_dict, raises_surgery_error, train_model
from safetensors.torch import load_file
from torch import nn

import ckptsurgeon as cs

CHANGES = {
    "a step": train_model,
    "a fused step": lambda model: train_model(model, torch.optim.AdamW(model.parameters(), fused=True)),
    "through data": lambda model: model.head.weight.data.neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_open_detects_modified_dict_or_model(device, change):
    model = build_net().eval()
    opened = [
        cs.open(model),
        cs.open(model.state_dict()),
        cs.open(build_net()).merge(model),
        cs.open(build_net()).copy_from(model),
    ]
    CHANGES[change](model)
    for checkpoint in opened:
        with raises_surgery_error("has changed since"):
            cs.diff(checkpoint, model)
        with raises_surgery_error("has changed since"):
            checkpoint.resize("head.weight", 2, dim=1).save("a.pth")
        other = build_net()
        with raises_surgery_error("has changed since", other):
            cs.load(other, checkpoint)


def test_open_detects_single_modified_element_on_cpu():
    model = nn.Linear(1000, 1000)
    checkpoint = cs.open(model)
    model.weight.data[123, 456] += 1
    with raises_surgery_error("has changed since"):
        checkpoint["weight"]


def test_opened_model_retains_values_after_cast():
    model = build_net()
    checkpoint = cs.open(model)
    expected = copy_state_dict(model)
    model.half()
    checkpoint.save("a.safetensors")
    assert_same_tensors(load_file("a.safetensors"), expected)
