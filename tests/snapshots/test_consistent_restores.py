"""A restore produces weights, learning rates and weight averages that belong to one run."""

import copy
import runpy
import shutil

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import (
    FIXTURES,
    ROOT,
    assert_same_tensors,
    build_net,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    train_model,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel

import ckptsurgeon as cs

SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [5]
    ),
}


def run_schedule(model, optimizer, scheduler, step_count=4):
    """Return the learning rate and the momentum before each step."""
    hyperparameters = []
    for _ in range(step_count):
        group = optimizer.param_groups[0]
        hyperparameters.append((float(group["lr"]), group["betas"]))
        train_model(model, optimizer, 1)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        else:
            scheduler.step()
    return hyperparameters


def build_run(scheduler_name="cosine"):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, SCHEDULERS[scheduler_name](optimizer)


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
def test_constructor_rejects_omitted_scheduler(scheduler_name):
    model, optimizer, scheduler = build_run(scheduler_name)
    message = capture_error_message(cs.SnapshotManager, model, optimizer=optimizer)
    assert type(scheduler).__name__ in message
    assert "also=[scheduler]" in message
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler])
    expected = run_schedule(model, optimizer, scheduler, 12)
    snapshots.restore()
    assert run_schedule(model, optimizer, scheduler, 12) == expected


def test_scheduler_without_optimizer_is_rejected():
    model, optimizer, scheduler = build_run()
    assert "Pass its optimizer as optimizer=" in capture_error_message(cs.SnapshotManager, model, also=[scheduler])
    assert "not in also" in capture_error_message(cs.SnapshotManager, model, also=[optimizer])


@pytest.mark.parametrize("scheduler_name", ["cosine", "plateau"])
def test_scheduler_created_later_is_rejected_until_deleted(scheduler_name):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    scheduler = SCHEDULERS[scheduler_name](optimizer)
    expected = run_schedule(model, optimizer, scheduler)
    with raises_surgery_error("not in also", model):
        snapshots.take("later")
    with raises_surgery_error("del scheduler", model):
        snapshots.restore()
    snapshots.restore(only="head")
    del scheduler
    snapshots.restore()
    assert run_schedule(model, optimizer, SCHEDULERS[scheduler_name](optimizer)) == expected


def test_manual_schedule_and_temporary_scheduler_are_accepted():
    model = build_net()
    optimizer = torch.optim.Adam([{"params": model.parameters(), "initial_lr": 0.1}], lr=0.1)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 0.5
    snapshots.restore()
    with snapshots.temporary():
        range_test = lr_scheduler.ExponentialLR(optimizer, 2)
        run_schedule(model, optimizer, range_test)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_accelerate_wrappers_are_recognised():
    accelerate = pytest.importorskip("accelerate")
    model, optimizer, scheduler = accelerate.Accelerator(cpu=True).prepare(*build_run())
    with raises_surgery_error("CosineAnnealingLR.*not in also"):
        cs.SnapshotManager(model, optimizer=optimizer)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler])
    run_schedule(model, optimizer, scheduler)
    snapshots.restore(skip=scheduler)
    assert optimizer.param_groups[0]["lr"] == scheduler.get_last_lr()[0] < 0.1


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
@pytest.mark.parametrize("skipped", ["scheduler", "optimizer"])
def test_schedule_continues_when_scheduler_or_optimizer_is_skipped(manager, scheduler_name, skipped):
    expected = run_schedule(*build_run(scheduler_name), step_count=8)
    model, optimizer, scheduler = build_run(scheduler_name)
    snapshots = manager(model, optimizer=optimizer, also=[scheduler])
    actual = run_schedule(model, optimizer, scheduler, 1)
    snapshots.take("good")
    good_state = copy_state_dict(model)
    actual += run_schedule(model, optimizer, scheduler, 3)
    snapshots.restore("good", skip=scheduler if skipped == "scheduler" else [optimizer])
    assert find_changed_names(model, good_state) == []
    assert optimizer.state[model.head.weight]["step"] == (1 if skipped == "scheduler" else 4)
    assert actual + run_schedule(model, optimizer, scheduler) == expected


def test_skipped_object_may_be_missing_from_snapshot():
    model = build_net()
    cs.SnapshotManager(model, store="store")
    initial_state = copy_state_dict(model)
    optimizer = torch.optim.Adam(train_model(model).parameters())
    scheduler = SCHEDULERS["cosine"](optimizer)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler], store="store", resume=True)
    assert "skip=" in capture_error_message(snapshots.restore)
    snapshots.restore(skip=optimizer)
    assert find_changed_names(model, initial_state) == []
    with raises_surgery_error("str in skip= is neither.*exclude=", model):
        snapshots.restore(skip="head")


def test_skipped_optimizer_does_not_undo_restore():
    lookahead = pytest.importorskip("pytorch_optimizer").Lookahead
    model = build_net()
    optimizer = lookahead(torch.optim.Adam(model.parameters(), lr=0.1), k=2)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    train_model(model, optimizer, 6)
    exp_avg = optimizer.optimizer.state[model.head.weight]["exp_avg"].clone()
    snapshots.restore(skip=optimizer)
    assert torch.equal(optimizer.state[model.head.weight]["slow_params"], model.head.weight)
    assert torch.equal(optimizer.optimizer.state[model.head.weight]["exp_avg"], exp_avg)


class WeightAverage:
    """An EMA from one of several libraries, behind one interface."""

    def __init__(self, kind, model):
        self.kind = kind
        self.model = model
        if kind == "torch":
            self.member = AveragedModel(model)
        elif kind == "timm":
            self.member = pytest.importorskip("timm.utils").ModelEmaV3(model, decay=0.5)
        elif kind == "diffusers":
            self.member = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), decay=0.5)
        else:
            self.member = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def update(self):
        if self.kind == "torch":
            self.member.update_parameters(self.model)
        elif self.kind == "timm":
            self.member.update(self.model)
        elif self.kind == "diffusers":
            self.member.step(self.model.parameters())
        else:
            for name, parameter in self.model.named_parameters():
                self.member[name] = self.member[name].lerp(parameter.detach(), 0.5)

    def train(self, step_count=3):
        for _ in range(step_count):
            train_model(self.model, steps=1)
            self.update()
        return self.get_weights()

    def get_weights(self):
        if self.kind == "dict":
            return copy.deepcopy(self.member)
        tensors = self.member.shadow_params if self.kind == "diffusers" else self.member.parameters()
        names = [name for name, _ in self.model.named_parameters()]
        return {name: tensor.detach().clone() for name, tensor in zip(names, tensors, strict=True)}


@pytest.fixture(params=["torch", "timm", "diffusers", "dict"])
def average(request, device):
    return WeightAverage(request.param, build_net())


@pytest.mark.parametrize("arguments", [{"skip": []}, {"only": "*"}])
def test_rollback_after_nan_resumes_weight_average(manager, average, arguments):
    snapshots = manager(average.model, also=[average.member])
    average.train()
    snapshots.take("good")
    expected = average.train()
    average.model.head.weight.data.fill_(torch.nan)
    average.train()
    snapshots.restore("good", rng=True, **arguments)
    assert_same_tensors(average.train(), expected)


@pytest.mark.parametrize("take_only", [None, "head"])
def test_partial_restore_recovers_weight_average_of_restored_tensors(manager, average, take_only):
    snapshots = manager(average.model, also=[average.member])
    recorded = average.train()
    snapshots.take("good", only=take_only)
    expected = average.train()
    snapshots.restore("good", only="head", dry_run=True)
    snapshots.restore("good", only="head", skip=average.member)
    assert_same_tensors(average.get_weights(), expected)
    snapshots.restore("good", only="head.weight", rows=[1], dim=1)
    expected["head.weight"][:, 1] = recorded["head.weight"][:, 1]
    assert_same_tensors(average.get_weights(), expected)
    snapshots.restore("good", only="head")
    assert_same_tensors(
        average.get_weights(), expected | {name: recorded[name] for name in ("head.weight", "head.bias")}
    )


def test_lagging_copy_is_distinguished_from_independent_model():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64))
    independent = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64))
    lagging = copy.deepcopy(model)
    cs.reinit(lagging, strength=0.6)
    snapshots = cs.SnapshotManager(model, also=[independent, lagging])
    initial_state = copy_state_dict(lagging)
    trained_state = copy_state_dict(train_model(independent))
    train_model(lagging)
    snapshots.restore(only="1")
    assert find_changed_names(independent, trained_state) == []
    assert find_changed_names(lagging, initial_state) == ["0.weight", "0.bias"]


def test_unrecorded_weight_average_must_be_skipped():
    model = build_net()
    cs.SnapshotManager(model, store="store")
    ema = AveragedModel(model)
    snapshots = cs.SnapshotManager(model, also=[ema], store="store", resume=True)
    with raises_surgery_error("did not record it.*skip=", model):
        snapshots.restore(only="head")
    assert snapshots.restore(only="head", skip=ema).written == ["head.weight", "head.bias"]


def test_reshaped_weight_average_must_be_skipped():
    model = build_net()
    ema = AveragedModel(model)
    snapshots = cs.SnapshotManager(model, also=[ema])
    ema.module.head = nn.Linear(8, 5)
    with raises_surgery_error("no longer has module.head.*skip=", model):
        snapshots.restore(only="head")
    assert snapshots.restore(only="head", skip=ema).written == ["head.weight", "head.bias"]


@pytest.fixture(params=["AdamWScheduleFree", "ScheduleFreeWrapper"])
def schedule_free_run(request):
    """A model, its optimizer in train mode, and a manager with a snapshot "best" that was taken in eval mode."""
    schedulefree = pytest.importorskip("schedulefree")
    model = build_net()
    if request.param == "AdamWScheduleFree":
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01, warmup_steps=6)
    else:
        optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    optimizer.train()
    train_model(model, optimizer, 4)
    optimizer.eval()
    snapshots.take("best")
    optimizer.train()
    return model, optimizer, snapshots


@pytest.mark.parametrize(
    ("schedule_free_run", "only"),
    [("AdamWScheduleFree", None), ("AdamWScheduleFree", "*"), ("ScheduleFreeWrapper", None)],
    indirect=["schedule_free_run"],
)
def test_schedule_free_run_resumes_exactly(schedule_free_run, only):
    model, optimizer, snapshots = schedule_free_run
    expected = copy_state_dict(train_model(model, optimizer, 4))
    snapshots.restore("best", only=only, rng=True)
    optimizer.eval()
    assert not cs.diff(snapshots["best"], model)
    optimizer.train()
    assert find_changed_names(train_model(model, optimizer, 4), expected) == []


@pytest.mark.parametrize("rows", [None, [0, 1, 2]])
def test_partial_restore_requires_recorded_schedule_free_mode(schedule_free_run, rows):
    model, optimizer, snapshots = schedule_free_run
    train_model(model, optimizer, 4)
    with raises_surgery_error(r"Call optimizer.eval\(\)", model):
        snapshots.restore("best", only="head", rows=rows)
    optimizer.eval()
    snapshots.restore("best", only="head", rows=rows)
    assert not cs.diff(snapshots["best"], model, only="head")


@pytest.mark.parametrize("selector_of", ["manager", "take"])
def test_trainable_scope_includes_running_statistics(manager, selector_of):
    model = build_net()
    model.body.requires_grad_(False)
    inputs = torch.randn(4, 4)
    expected = model.eval()(inputs)
    snapshots = manager(model, only="is:trainable" if selector_of == "manager" else None)
    snapshots.take("start", only="is:trainable" if selector_of == "take" else None)
    train_model(model.train())
    snapshots.restore("start")
    assert torch.equal(model.eval()(inputs), expected)
    assert "body.0.weight" not in snapshots["start"]


def test_trainable_scope_omits_quantized_and_excluded_buffers():
    model = build_net()
    for name in ("qweight", "qzeros", "scales"):
        model.drop.register_buffer(name, torch.zeros(2, 2, dtype=torch.half if name == "scales" else torch.int32))
    assert not any(name.startswith("drop") for name in cs.SnapshotManager(model, only="is:trainable")["init"])
    snapshots = cs.SnapshotManager(model, only="is:trainable", exclude="is:buffer")
    assert list(snapshots["init"]) == [name for name, _ in model.named_parameters()]


def test_trainable_snapshot_without_buffers_restores_with_warning():
    fixtures = runpy.run_path(str(FIXTURES / "make.py"))
    shutil.copytree(FIXTURES / "store-v2", "store")
    model = fixtures["build_counting_model"](start=5000)
    snapshots = cs.SnapshotManager(model, only="is:trainable", store="store", resume=True)
    with pytest.warns(cs.SurgeryWarning, match="did not record.*running_mean"):
        snapshots.restore("trainable")
    assert model[1].bias.tolist() == [1199, 1200, 1201]


def test_ftrl_blend_is_rejected_with_valid_advice():
    model = nn.Linear(4, 4)
    optimizer = pytest.importorskip("pytorch_optimizer").FTRL(model.parameters(), lr=0.01)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    train_model(model, optimizer)
    with raises_surgery_error(r"FTRL recomputes weight.*without optimizer=.*optimizer.state.clear\(\)", model):
        cs.reinit(model, init=4, strength=0.5, optimizer=optimizer)
    for arguments in ({"strength": 0.5}, {"skip": optimizer}):
        with raises_surgery_error("FTRL recomputes", model):
            snapshots.restore(**arguments)
    cs.reinit(model, init=4, strength=0.5)
    optimizer.state.clear()
    expected = model.weight.detach().clone()
    torch.testing.assert_close(train_model(model, optimizer).weight, expected, atol=0.05, rtol=0)


def test_gan_example_passes_assertions(capsys):
    runpy.run_path(str(ROOT / "examples/gan.py"))
    assert capsys.readouterr().out.count("True") == 2
