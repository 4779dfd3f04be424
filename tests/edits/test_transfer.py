import torch
from helpers import raises_surgery_error
from torch import nn

import ckptsurgeon as cs


def test_load_accepts_single_element_for_scalar(device):
    model = nn.Module()
    model.scale = nn.Parameter(torch.tensor(0.0))
    cs.load(model, {"scale": torch.tensor([3.0])})
    assert model.scale.shape == () and model.scale == 3


def test_load_rejects_fraction_for_integer_tensor():
    with raises_surgery_error("contains 0.5, which int64 cannot represent.*integers only"):
        cs.load(nn.BatchNorm1d(1), {"num_batches_tracked": torch.tensor(0.5)}, only="num_batches_tracked")
