"""Exporting a snapshot to a file from which stock torch resumes."""

import copy
import os
import random

import numpy as np
import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    raises_surgery_error,
    train_model,
)
from torch import nn

import ckptsurgeon as cs


class TrainingRun:
    """A run that depends on every kind of state: buffers, dropout, a scheduler, an EMA and several generators."""

    def __init__(self, optimizer_class, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 32))
        groups = [{"params": self.model[3].parameters()}, {"params": self.model[:2].parameters(), "lr": 0.02}]
        self.optimizer = optimizer_class(groups, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: np.cos(step / 10))
        self.ema = torch.optim.swa_utils.AveragedModel(self.model)
        self.progress = {"step": 0, "sampler": np.random.RandomState(seed)}

    def run_steps(self, count):
        for _ in range(count):
            scale = random.random() + np.random.rand() + self.progress["sampler"].rand() + self.progress["step"]
            self.model(torch.randn(8, 32) * scale).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.ema.update_parameters(self.model)
            self.progress["step"] += 1


@pytest.mark.parametrize(("store", "compress"), [(None, False), (None, True), ("store", False), ("store", True)])
@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.SGD])
def test_exported_run_resumes_bit_for_bit(store, compress, optimizer_class):
    run = TrainingRun(optimizer_class, seed=0)
    also = [run.scheduler, run.ema, run.progress]
    snapshots = cs.SnapshotManager(run.model, optimizer=run.optimizer, also=also, store=store, compress=compress)
    run.run_steps(3)
    snapshots.take("step-3", metadata={"step": 3}, wait=False)
    run.run_steps(3)
    snapshots.export("step-3", "run.pt")

    resumed = TrainingRun(optimizer_class, seed=1)
    checkpoint = torch.load("run.pt", weights_only=True)
    scheduler_state, ema_state, progress = checkpoint["also"]
    resumed.model.load_state_dict(checkpoint["model"])
    resumed.optimizer.load_state_dict(checkpoint["optimizer"])
    resumed.scheduler.load_state_dict(scheduler_state)
    resumed.ema.load_state_dict(ema_state)
    resumed.progress["step"] = progress["step"]
    resumed.progress["sampler"].set_state(progress["sampler"])
    torch.set_rng_state(checkpoint["rng"]["torch"])
    np.random.set_state(checkpoint["rng"]["numpy"])
    random.setstate(checkpoint["rng"]["python"])
    resumed.run_steps(3)
    assert_same_tensors(resumed.model.state_dict(), run.model.state_dict())
    assert_same_tensors(resumed.ema.state_dict(), run.ema.state_dict())
    assert checkpoint["metadata"] == {"step": 3}
    assert checkpoint["model"]._metadata == run.model.state_dict()._metadata


def test_export_preserves_ties_extra_state_and_argument_structure(manager):
    class Counter(nn.Module):
        def get_extra_state(self):
            return {"count": 3, "values": torch.ones(2)}

        def set_extra_state(self, state):
            self.state = state

    model = nn.ModuleDict({"tied": build_tied_model(), "counter": Counter()})
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = manager(model, optimizer=[optimizer], also={"epoch": 2})
    expected = copy.deepcopy(model.state_dict())
    cs.reinit(model, init=0)
    snapshots.export("init", "a.pt")
    checkpoint = torch.load("a.pt", weights_only=True)
    model.load_state_dict(checkpoint["model"])
    assert_identical(model.state_dict(), expected)
    assert_identical(model["counter"].state, model["counter"].get_extra_state())
    assert checkpoint["optimizer"] == [optimizer.state_dict()]
    assert checkpoint["also"] == {"epoch": 2}
    tensors = [value for value in checkpoint["model"].values() if isinstance(value, torch.Tensor)]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("module_name", "class_name"), [("torchao.optim", "AdamW8bit"), ("bitsandbytes.optim", "Adam8bit")]
)
def test_exported_quantized_optimizer_state_is_loadable(module_name, class_name):
    optimizer_class = getattr(pytest.importorskip(module_name), class_name)
    model = nn.Linear(128, 64)
    optimizer = optimizer_class(model.parameters())

    def run_step(optimizer):
        model(torch.ones(128)).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()
        return model.weight.detach().clone()

    run_step(optimizer)
    cs.SnapshotManager(model, optimizer=optimizer, store="store").export("init", "a.pt")
    expected = run_step(optimizer)
    checkpoint = torch.load("a.pt", weights_only=True)
    resumed_optimizer = optimizer_class(model.parameters())
    model.load_state_dict(checkpoint["model"])
    resumed_optimizer.load_state_dict(checkpoint["optimizer"])
    assert torch.equal(run_step(resumed_optimizer), expected)


def test_export_of_scoped_snapshot_contains_its_scope():
    model = build_net()
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    cs.SnapshotManager(model, only="head", optimizer=optimizer).export("init", "a.pt")
    assert list(torch.load("a.pt")["model"]) == ["head.weight", "head.bias"]


def test_export_rejects_what_cannot_be_resumed():
    model = build_net()
    optimizer = pytest.importorskip("pytorch_optimizer").Lookahead(torch.optim.Adam(model.parameters()))
    snapshots = cs.SnapshotManager(model, store="store")
    snapshots.take("part", only="head")
    cs.open(model).snapshot("file", store="store")
    cs.SnapshotManager(model, optimizer=optimizer, store="store", resume=True).take("wrapped")
    for name, message in (("part", "only= or exclude="), ("file", "records a file"), ("wrapped", "Lookahead wraps")):
        with raises_surgery_error(message):
            snapshots.export(name, "a.pt")
    with raises_surgery_error("selects another format"):
        snapshots.export("init", "a.safetensors")
    assert os.listdir() == ["store"]
    snapshots.export("init", "a.pt")
    with raises_surgery_error("overwrite=True"):
        snapshots.export("init", "a.pt")
    snapshots.export("init", "a.pt", overwrite=True)
