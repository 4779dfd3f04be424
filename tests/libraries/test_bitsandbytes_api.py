"""Tests of our bitsandbytes interface against the real library."""

import copy

import pytest
import torch

from ckptsurgeon.libraries import bitsandbytes_api

bnb = pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("bits", [4, 8])
def test_load_state_dict_loads_codes_and_scales_after_forward_pass(bits):
    def build_layer():
        if bits == 4:
            return bnb.nn.LinearNF4(64, 64).to("cpu")
        return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")

    destination = build_layer()
    source = build_layer()
    inputs = torch.randn(2, 64)
    assert bitsandbytes_api.is_quantized_parameter(destination.weight) and not bitsandbytes_api.is_quantized_parameter(
        destination.bias
    )
    assert not torch.equal(destination(inputs), source(inputs))
    bitsandbytes_api.load_state_dict(destination, copy.deepcopy(source.state_dict()))
    assert torch.equal(destination(inputs), source(inputs))


def test_8_bit_optimizer_state_is_flattened_and_decoded():
    parameter = torch.nn.Parameter(torch.ones(4096))
    parameter.grad = torch.ones(4096)
    optimizer = bnb.optim.Adam8bit([parameter])
    optimizer.step()
    state = optimizer.state[parameter]
    assert bitsandbytes_api.flatten_optimizer_state(optimizer.state_dict()["state"][0]).keys() == state.keys()
    assert {key for key in state if not bitsandbytes_api.is_block_statistic(key)} == {"step", "state1", "state2"}
    values = bitsandbytes_api.get_dequantization_table(state, "state1")[state["state1"].long()] * state["absmax1"][0]
    torch.testing.assert_close(values, torch.full((4096,), 0.1))
