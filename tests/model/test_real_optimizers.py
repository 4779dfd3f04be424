"""After each call, the next step of a real optimizer continues from the new values."""

import copy

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import assert_same_tensors, copy_state_dict, raises_surgery_error, skip_on_simulated_device
from torch import nn

import ckptsurgeon as cs


def import_library(name):
    if name == "bitsandbytes":
        skip_on_simulated_device("bitsandbytes has no kernels")
    return pytest.importorskip(name)


class MasterWeightOptimizer:
    """Mixed precision as fairseq and Megatron do it, with the matrices and the vectors in two groups."""

    def __init__(self, parameters):
        self.pairs = [(parameter, parameter.detach().float().requires_grad_()) for parameter in parameters]
        groups = [{"params": [master for _, master in self.pairs if master.ndim == ndim]} for ndim in (1, 2)]
        self.inner = torch.optim.Adam(groups, lr=0.01)

    def zero_grad(self):
        for parameter, _ in self.pairs:
            parameter.grad = None

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.grad.float()
        self.inner.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


OPTIMIZERS = {
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, fused=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, initial_accumulator_value=0.1),
    "Rprop": torch.optim.Rprop,
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, momentum=0.5, centered=True),
    "Lookahead": lambda parameters: import_library("pytorch_optimizer").Lookahead(torch.optim.AdamW(parameters), k=2),
    "bitsandbytes": lambda parameters: import_library("bitsandbytes").optim.AdamW8bit(parameters),
    "torchao": lambda parameters: import_library("torchao.optim").AdamW8bit(parameters),
    "masters": MasterWeightOptimizer,
}


class TrainingRun:
    def __init__(self, optimizer_name, weights=None):
        self.model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.LayerNorm(64))
        self.model.to(torch.bfloat16 if optimizer_name == "masters" else torch.float32)
        if weights:
            self.model.load_state_dict(weights)
        self.stepper = OPTIMIZERS[optimizer_name](list(self.model.parameters()))
        self.optimizer = self.stepper.inner if optimizer_name == "masters" else self.stepper

    def train(self, steps=2):
        """Run `steps` steps with weight-independent gradients, so that each element trains independently."""
        for step in range(steps):
            self.stepper.zero_grad()
            for parameter in self.model.parameters():
                parameter.grad = torch.arange(parameter.numel()).add(step).sin().view_as(parameter).to(parameter)
            with torch.compiler.set_stance("force_eager"):  # torchao compiles its step
                self.stepper.step()
        return copy_state_dict(self.model)


@pytest.fixture(params=OPTIMIZERS)
def optimizer_name(request, device):
    return request.param


@pytest.mark.parametrize("call", ["load", "reinit", "restore"])
def test_replaced_layer_trains_as_with_new_optimizer(optimizer_name, call):
    run = TrainingRun(optimizer_name)
    reference = TrainingRun(optimizer_name, copy_state_dict(run.model))
    snapshots = cs.SnapshotManager(run.model, optimizer=run.optimizer)
    run.train()
    reference.train()
    {
        "load": lambda: cs.load(run.model, TrainingRun(optimizer_name).model, only=["2", "3"], optimizer=run.optimizer),
        "reinit": lambda: cs.reinit(run.model, ["2", "3"], optimizer=run.optimizer),
        "restore": lambda: snapshots.restore(only=["2", "3"]),
    }[call]()
    from_new_optimizer = TrainingRun(optimizer_name, copy_state_dict(run.model)).train()
    expected_unchanged = reference.train()
    actual = run.train()
    assert_same_tensors(
        actual, {name: (from_new_optimizer if name[0] in "23" else expected_unchanged)[name] for name in actual}
    )


@pytest.mark.parametrize("store", [None, "store"])
@pytest.mark.parametrize("only", [None, "*"])
def test_restore_reproduces_training_run(optimizer_name, store, only):
    run = TrainingRun(optimizer_name)
    run.train(4 if only else 3)
    snapshots = cs.SnapshotManager(run.model, optimizer=run.optimizer, store=store)
    expected = run.train(4)
    for _ in range(2):
        snapshots.restore(only=only)
        assert_same_tensors(run.train(4), expected)


@pytest.mark.parametrize("dim", [0, 1])
def test_row_reinit_preserves_state_of_other_rows(optimizer_name, dim):
    run = TrainingRun(optimizer_name)
    reference = TrainingRun(optimizer_name, copy_state_dict(run.model))
    run.train()
    reference.train()
    cs.reinit(run.model, "2.weight", init=3, rows=[5], dim=dim, optimizer=run.optimizer)
    actual = run.train(1)
    expected_unchanged = reference.train(1)
    weight = actual["2.weight"].movedim(dim, 0)
    other = expected_unchanged["2.weight"].movedim(dim, 0)
    assert torch.equal(weight[:5], other[:5]) and torch.equal(weight[6:], other[6:])
    assert (run.train(3)["2.weight"].select(dim, 5) - 3).abs().max() < 0.8


@pytest.mark.parametrize("optimizer_name", ["bitsandbytes", "torchao"])
def test_row_reinit_zeroes_8_bit_state(device, optimizer_name):
    run = TrainingRun(optimizer_name)
    run.train()
    snapshots = cs.SnapshotManager(run.model, optimizer=run.optimizer)
    parameter_state = run.optimizer.state[run.model[2].weight]

    def dequantize_exp_avg():
        return (
            parameter_state["exp_avg"].dequantize()
            if optimizer_name == "torchao"
            else parameter_state["qmap1"][parameter_state["state1"].long()]
        )

    before = dequantize_exp_avg()
    cs.reinit(run.model, "2", rows=[5], optimizer=run.optimizer)
    assert before[5].any() and torch.equal(dequantize_exp_avg(), before.index_fill(0, torch.tensor([5]), 0))
    with raises_surgery_error("8-bit blocks share their scales", run.model):
        snapshots.restore(only="2", rows=[5])


@pytest.mark.parametrize("optimizer_name", ["masters", "Lookahead"])
def test_blend_updates_optimizer_weight_copies(device, optimizer_name):
    run = TrainingRun(optimizer_name)
    before = run.train()
    cs.reinit(run.model, "2.weight", init=8, strength=0.5, optimizer=run.optimizer)
    torch.testing.assert_close(run.train()["2.weight"], before["2.weight"] / 2 + 4, atol=0.1, rtol=0)


def test_small_blends_accumulate_in_master_weights(device):
    run = TrainingRun("masters")
    for _ in range(100):
        cs.reinit(run.model, "1.weight", init=1.1, strength=0.01, optimizer=run.optimizer)
    assert run.model[1].weight[0].item() == pytest.approx(1.1 - 0.1 * 0.99**100, abs=0.004)


def test_master_pairs_persist_after_direct_parameter_change(device):
    run = TrainingRun("masters")
    before = run.train()
    with cs.SnapshotManager(run.model, optimizer=run.optimizer).temporary():
        run.model[0].weight.data.zero_()
    assert_same_tensors(copy_state_dict(run.model), before)


def test_reinit_rejects_flat_master_weights(device):
    model = nn.Linear(4, 4).bfloat16()
    optimizer = torch.optim.Adam([nn.utils.parameters_to_vector(model.parameters()).detach().float().requires_grad_()])
    with raises_surgery_error("master weights, the next step would undo", model):
        cs.reinit(model, optimizer=optimizer)


def test_row_reinit_rejects_unknown_state_tensor(device):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["unknown"] = torch.ones(4, 4)
    before = copy_state_dict(model)
    assert "Omit rows=, or omit optimizer=" in capture_error_message(cs.reinit, model, rows=[0], optimizer=optimizer)
    assert_same_tensors(model.state_dict(), before)
    cs.reinit(model, rows=[0])
    assert (model.bias != before["bias"]).tolist() == [True, False, False, False]
    cs.reinit(model, optimizer=optimizer)
    assert not optimizer.state


@pytest.mark.parametrize("dim", [0, 1])
def test_row_reinit_resets_only_matching_adafactor_factor(device, dim):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adafactor(model.parameters())
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    sliced_key = "row_var" if dim == 0 else "col_var"
    shared_key = "col_var" if dim == 0 else "row_var"
    parameter_state = optimizer.state[model.weight]
    before = copy.deepcopy(parameter_state)
    cs.reinit(model, rows=[2], dim=dim, optimizer=optimizer)
    assert torch.equal(parameter_state[sliced_key], before[sliced_key].index_fill(dim, torch.tensor([2]), 0))
    assert torch.equal(parameter_state[shared_key], before[shared_key])


@pytest.mark.parametrize("name", ["FlashAdamW", "SaRA"])
def test_restore_supports_optimizer_with_custom_load_state_dict(name, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, name, getattr(import_library("pytorch_optimizer"), name))
    run = TrainingRun(name)
    run.train()
    snapshots = cs.SnapshotManager(run.model, optimizer=run.optimizer)
    expected = run.train()
    snapshots.restore(rng=True)
    assert_same_tensors(run.train(), expected)


def test_reinit_updates_master_weight_of_frozen_parameter(device):
    run = TrainingRun("masters")
    run.model[1].requires_grad_(False)
    cs.reinit(run.model, "1.weight", init=5, optimizer=run.optimizer)
    assert run.train(1)["1.weight"].min() > 4.9


def test_reordered_master_weights_are_paired_when_values_differ(device):
    model = nn.Sequential(nn.LayerNorm(4, bias=False), nn.LayerNorm(4, bias=False)).bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    snapshots = cs.SnapshotManager(model, optimizer=torch.optim.SGD(masters[::-1]))
    for step, pair in enumerate(zip(model.parameters(), masters, strict=True), 1):
        for tensor in pair:
            tensor.data += step
    snapshots.restore(only="0")
    assert [master[0].item() for master in masters] == [1, 3]


def test_float32_scalar_is_not_treated_as_master_weight(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
    optimizer = torch.optim.Adam([*model[1].parameters(), nn.Parameter(torch.ones(()))])
    assert len(cs.reinit(model, optimizer=optimizer).written) == 4


@pytest.mark.parametrize("wrapper", ["TRAC", "Magma"])
def test_reinit_rejects_wrapper_with_private_state(wrapper, monkeypatch):
    monkeypatch.setitem(
        OPTIMIZERS,
        wrapper,
        lambda parameters: getattr(import_library("pytorch_optimizer"), wrapper)(torch.optim.Adam(parameters)),
    )
    run = TrainingRun(wrapper)
    run.train()
    with raises_surgery_error("stores its state outside optimizer.state.*also", run.model):
        cs.reinit(run.model, optimizer=run.optimizer)
    snapshots = cs.SnapshotManager(run.model, also=[run.optimizer])
    expected = run.train()
    snapshots.restore(rng=True)
    assert_same_tensors(run.train(), expected)
