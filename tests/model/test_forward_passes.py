import dataclasses
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from helpers import assert_identical, build_net, build_tiny_model, copy_state_dict, raises_surgery_error
from torch import nn

from ckptsurgeon.model.forward_passes import flatten_outputs, isolate_forward_pass, run_forward


class StatefulModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_net()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(2), persistent=False)
        self.register_buffer("resized", torch.zeros(0))
        self.generator = torch.Generator()
        self.cache = {}

    def forward(self, x, fail=False):
        self.count += 1
        self.replaced = x
        self.resized.resize_(3).fill_(1)
        self.cache["x"] = x
        self.last_input = x
        noise = torch.rand(()) + torch.rand((), generator=self.generator) + random.random() + np.random.rand()
        if fail:
            raise ValueError("bad\nbatch")
        return self.net(x.mul_(2)) + noise


class IdentityWithWeight(nn.Linear):
    def forward(self, *args):
        return args


def run_isolated(model, example_inputs):
    with isolate_forward_pass(model):
        return run_forward(model, example_inputs)


def test_isolate_forward_pass_restores_state_also_after_error():
    model = StatefulModule()
    model.net.drop.eval()
    modes = [module.training for module in model.modules()]
    state = copy_state_dict(model)
    x = torch.ones(2, 4)
    first = run_isolated(model, x)
    with raises_surgery_error("StatefulModule on example_inputs failed with ValueError: bad batch"):
        run_isolated(model, {"x": x, "fail": True})
    assert torch.equal(run_isolated(model, (x,)), first)
    assert not first.requires_grad
    assert torch.equal(x, torch.ones(2, 4))
    assert [module.training for module in model.modules()] == modes
    assert_identical(model.state_dict(), state)
    assert model.replaced.shape == (2,)
    assert model.cache == {}
    assert not hasattr(model, "last_input")


def test_isolate_forward_pass_keeps_pending_backward_pass_valid():
    model = build_net()
    loss = model(torch.randn(3, 4)).sum()
    run_isolated(model, torch.randn(3, 4))
    loss.backward()
    assert model.head.weight.grad is not None


def test_isolate_forward_pass_keeps_flag_of_rescaled_parameters():
    model = build_tiny_model("rwkv", rescale_every=1)
    token_ids = torch.randint(96, (1, 5))
    assert torch.equal(run_isolated(model, token_ids).logits, run_isolated(model, token_ids).logits)


def test_isolate_forward_pass_rejects_lazy_module():
    with raises_surgery_error("uninitialized"):
        run_isolated(nn.LazyLinear(2), torch.ones(1, 3))


def test_run_forward_casts_batch_and_keeps_identity():
    batch = torch.ones(2, 3)
    inputs = (batch, batch, torch.tensor([999.0]), torch.ones(2, 3, dtype=torch.long))
    outputs = run_isolated(IdentityWithWeight(1, 1).bfloat16(), inputs)
    assert [tensor.dtype for tensor in outputs] == [torch.bfloat16, torch.bfloat16, torch.float32, torch.long]
    assert outputs[0] is outputs[1]


def test_run_forward_accepts_batch_encoding_and_copies_cache():
    transformers = pytest.importorskip("transformers")
    model = build_tiny_model("llama")
    cache = transformers.DynamicCache()
    inputs = transformers.BatchEncoding({"input_ids": torch.randint(96, (1, 5)), "cache": cache})
    assert list(flatten_outputs(run_isolated(model, inputs))) == ["output.logits"]
    assert cache.get_seq_length() == 0


def test_run_forward_rejects_list():
    with raises_surgery_error(r"got list.*example_inputs=\(value,\)"):
        run_isolated(build_net(), [torch.ones(2, 4)])


def test_flatten_outputs_names_nested_tensors():
    tensor = torch.ones(1)
    record = dataclasses.make_dataclass("Record", ["mean"])(tensor)
    output = ({"scores": [tensor, None]}, namedtuple("Pair", "left right")(tensor, 1), record)
    assert list(flatten_outputs(output)) == ["output.0.scores.0", "output.1.left", "output.2.mean"]
    assert list(flatten_outputs(tensor)) == ["output"]
