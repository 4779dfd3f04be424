"""A recorded fill produces the same values as its direct execution."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import raises_surgery_error
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.devices import random_tensors, torch_bridge
from ckptsurgeon.init.sandbox import deferred_fills
from ckptsurgeon.init.targets import init_code_runner


def fill_with_restored_state(a, b, c):
    a.normal_()
    state = torch.get_rng_state()
    b.normal_()
    torch.set_rng_state(state)
    c.normal_()


def fill_with_forked_rng(a, b, c):
    a.normal_()
    with torch.random.fork_rng(devices=[]):
        b.uniform_()
    c.normal_()


def fill_on_another_thread(a, b, c):
    a.data.normal_()
    b.fill_(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(a.data.mul_, 0.01).result()


INIT_CODE = {
    "on another thread": fill_on_another_thread,
    "on another thread, and more": lambda a, b, c: (fill_on_another_thread(a, b, c), c.copy_(a)),
    "saved state": fill_with_restored_state,
    "forked": fill_with_forked_rng,
    "reseeded": lambda a, b, c: (a.normal_(), torch.manual_seed(5), b.normal_(), c.uniform_()),
    "another draw between": lambda a, b, c: (a.normal_(std=2), b.copy_(torch.randn(20, 20)), c.data.uniform_(to=3)),
    "own generator": lambda a, b, c: (a.normal_(), b.normal_(generator=torch.Generator().manual_seed(1)), c.normal_()),
    "reads an earlier call's": lambda a, b, c: b.copy_(a),
    "reads its own": lambda a, b, c: (a.normal_(), b.copy_(a), a.zero_()),
    "twice": lambda a, b, c: (a.normal_(), a.uniform_(), b.normal_(), nn.init.constant_(c, 0.3)),
    "rows": lambda a, b, c: (a.normal_(), a[3].zero_(), b.fill_(1), b[2:5].fill_(2), b[7].zero_(), c[1].zero_()),
    "not rows": lambda a, b, c: (a.normal_(), a[1][2].zero_(), b.zero_(), b[2].normal_(), c.T.normal_()),
    "through NumPy": lambda a, b, c: (a.normal_(), a.detach().view(torch.uint8).numpy()[0].fill(0), b.normal_()),
    "torch's functions": lambda a, b, c: (
        nn.init.xavier_normal_(a),
        nn.init.kaiming_uniform_(b),
        nn.init.trunc_normal_(c),
    ),
}


class ThreeLayers(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.a = nn.Linear(20, 20)
        self.b = nn.Linear(20, 20)
        self.c = nn.Linear(20, 20)
        self.code = code

    def init_weights(self):
        INIT_CODE[self.code](self.a.weight, self.b.weight, self.c.weight)


def build_torch_layers():
    return nn.ModuleList(
        [
            *(nn.Linear(700, 900), nn.Linear(3, 2, bias=False), nn.Linear(3, 2), nn.Linear(3, 2), nn.Bilinear(2, 3, 4)),
            *(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.ConvTranspose1d(3, 4, 2)),
            *(nn.BatchNorm2d(4), nn.BatchNorm1d(4, affine=False), nn.LayerNorm(3), nn.GroupNorm(2, 4), nn.RMSNorm(4)),
            *(nn.Embedding(9, 4, padding_idx=2), nn.Embedding(9, 4, padding_idx=3), nn.EmbeddingBag(9000, 80)),
            *(nn.LSTM(3, 4, 2), nn.GRUCell(3, 4), nn.PReLU(init=0.1), nn.PReLU(init=0.2)),
        ]
    )


@contextmanager
def run_background_thread():
    stop_event = threading.Event()
    thread = threading.Thread(target=stop_event.wait)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def assert_equals_direct_execution(model, **options):
    expected = copy.deepcopy(model)
    options |= {"init": "reset_parameters"}
    report = cs.reinit(model, seed=1, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred_fills.DeferredFills, "record_call", lambda *_: None)
        assert cs.reinit(expected, seed=1, **options).to_dict() == report.to_dict()
    assert not cs.diff(expected, model)


@pytest.mark.parametrize("exclude", [None, "a"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("code", INIT_CODE)
def test_recorded_fills_equal_direct_execution(device, code, dtype, exclude):
    assert_equals_direct_execution(ThreeLayers(code).to(dtype), exclude=exclude)
    with run_background_thread():
        assert_equals_direct_execution(ThreeLayers(code).to(dtype), exclude=exclude)


@pytest.mark.parametrize("options", [{}, {"only": "*.bias"}, {"strength": 0.5, "only": ["0", "2", "12"]}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_layers_bypass_sandbox(device, monkeypatch, dtype, options):
    model = build_torch_layers().to(dtype)
    sandbox_calls = []
    sandbox = init_code_runner.Sandbox
    monkeypatch.setattr(init_code_runner, "Sandbox", lambda *args: (sandbox_calls.append(1), sandbox(*args))[1])
    assert_equals_direct_execution(model, **options)
    assert len(sandbox_calls) == 1  # only for the reference run without recording


def test_overridden_reset_parameters_is_called():
    class ConstantLinear(nn.Linear):
        def reset_parameters(self):
            nn.init.constant_(self.weight, 0.5)

    model = nn.Sequential(nn.Linear(2, 2, bias=False), ConstantLinear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[2].reset_parameters = lambda: nn.init.ones_(model[2].weight)
    cs.reinit(model, init=0)
    cs.reinit(model, ["0", "2"])
    cs.reinit(model, "1")
    assert model[0].weight.unique().numel() == 4 and model[1].weight.eq(0.5).all() and model[2].weight.eq(1).all()


def test_layer_signature_includes_numpy_settings():
    model = nn.Sequential(*(nn.PReLU(init=value) for value in np.array([0.25, 0.5])))
    cs.reinit(model)
    assert [layer.weight.item() for layer in model] == [0.25, 0.5]


def test_patched_init_function_runs_for_each_layer(monkeypatch):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    values = iter(range(9))
    monkeypatch.setattr(nn.init, "kaiming_uniform_", lambda tensor, **_: tensor.detach().fill_(next(values)))
    cs.reinit(model)
    assert [layer.weight.item() for layer in model] == [0, 1]


def test_reinit_writes_last_of_overlapping_tensors(device):
    model, expected = (nn.Sequential(nn.Linear(784, 256), nn.Linear(256, 784)) for _ in range(2))
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    cs.reinit(expected, seed=0)
    for _ in range(5):
        cs.reinit(model, seed=0)
        assert torch.equal(model[1].weight, expected[1].weight)


def test_reinit_ignores_autocast_dtype(device):
    model = nn.Linear(777, 1000).half()
    expected = copy.deepcopy(model)
    cs.reinit(expected, seed=0, strength=0.3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        cs.reinit(model, seed=0, strength=0.3)
    assert not cs.diff(expected, model)


def test_overwritten_fill_is_not_sampled(monkeypatch):
    class Net(nn.Sequential):
        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    model = Net(nn.Linear(300, 300), nn.Linear(300, 300))
    sampled_sizes = []
    call = random_tensors.SamplingCall.__call__
    monkeypatch.setattr(
        random_tensors.SamplingCall,
        "__call__",
        lambda *args, **kw: (sampled_sizes.append(args[1].numel()), call(*args, **kw)),
    )
    cs.reinit(model, init="reset_parameters")
    assert [size for size in sampled_sizes if size > 1] == [90_000] * 2 and model[0].weight.std() < 0.021


def test_invalid_sampling_argument_leaves_model_unchanged():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = copy.deepcopy(model)
    with raises_surgery_error("std >= 0"):
        cs.reinit(model, init=lambda m: m is model[0] and (m.bias.zero_(), m.weight.normal_(std=-1)))
    assert not cs.diff(before, model)


def test_device_chunks_are_distinct_and_read_values_equal_filled_values(device, monkeypatch):
    monkeypatch.setattr(random_tensors.DeviceRandomTensor, "read_unit", 10_000)
    random_fill = random_tensors.RandomFill(
        random_tensors.SamplingCall(torch.Tensor.uniform_, (2, 3)),
        torch_bridge.DTYPES_BY_TORCH_DTYPE[torch.float64],
        (35, 1000),
    )
    data = random_tensors.DeviceRandomTensor(random_tensors.FillSequence(5, [random_fill]), 0, torch.empty(0).device)
    values = torch.zeros(35, 1000, dtype=torch.float64)
    data.fill_tensor(values)
    assert values.cpu().unique().numel() == 35_000 and 2 <= values.min() < values.max() < 3
    assert data.read(9_000, 31_000).tolist() == values.view(-1)[9_000:31_000].tolist()
