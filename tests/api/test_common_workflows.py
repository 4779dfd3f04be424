"""The basic recipes of the cookbook, run on each type of module container."""

import math
from collections import OrderedDict

import pytest
import torch
from helpers import assert_same_tensors, copy_state_dict, find_changed_names
from safetensors.torch import save_file
from torch import nn

import ckptsurgeon as cs

pytestmark = pytest.mark.usefixtures("device")


def build_layers():
    return OrderedDict(
        layer1=nn.Conv2d(32, 64, 3),
        norm=nn.BatchNorm2d(512),
        layer10=nn.Conv1d(64, 32, 5),
        act=nn.ReLU(),
        fc=nn.Linear(64, 256),
    )


CONTAINERS = {
    "numbered": lambda: nn.Sequential(*build_layers().values()),
    "named": lambda: nn.Sequential(build_layers()),
    "list": lambda: nn.ModuleList(build_layers().values()),
    "dict": lambda: nn.ModuleDict(build_layers()),
}


@pytest.fixture(params=CONTAINERS)
def build_model(request):
    return CONTAINERS[request.param]


def get_parameterized_children(model):
    return [(name, module) for name, module in model.named_children() if not isinstance(module, nn.ReLU)]


def has_distribution(tensor, std, mean=0.0):
    has_expected_std = tensor.std().item() == pytest.approx(std, rel=0.1)
    has_expected_mean = tensor.mean().item() == pytest.approx(mean, abs=0.2 * std)
    return has_expected_std and has_expected_mean


@pytest.mark.parametrize("by_name", [True, False])
def test_reinit_changes_only_last_layer(build_model, by_name):
    model = build_model()
    before = copy_state_dict(model)
    name, last = get_parameterized_children(model)[-1]
    selector = name if by_name else "-1"
    cs.reinit(model, init={f"{selector}.weight": "normal(0, 0.01)", f"{selector}.bias": 0})
    assert find_changed_names(model, before) == [f"{name}.weight", f"{name}.bias"]
    assert has_distribution(last.weight, 0.01)
    assert not last.bias.any()


def init_by_class_name(module):
    class_name = type(module).__name__
    if class_name.startswith("Conv"):
        nn.init.kaiming_normal_(module.weight.data, mode="fan_in")
    elif class_name == "Linear":
        nn.init.kaiming_normal_(module.weight, mode="fan_out")
        module.bias.data.zero_()
    elif "BatchNorm" in class_name:
        module.weight.data.normal_(1, 0.02)


RULES_BY_TYPE = {
    "type:Conv*": "kaiming_normal(mode=fan_in)",
    "type:Linear.bias": "zeros",
    nn.Linear: "kaiming_normal(mode=fan_out)",
    "type:*BatchNorm*.weight": "normal(1, 0.02)",
}


@pytest.mark.parametrize("init", [RULES_BY_TYPE, init_by_class_name], ids=["rules", "function"])
def test_reinit_selects_scheme_by_layer_type(build_model, init):
    model = build_model()
    before = copy_state_dict(model)
    report = cs.reinit(model, init=init)
    first, norm, second, fc = (module for _, module in get_parameterized_children(model))
    assert has_distribution(first.weight, math.sqrt(2 / 288))
    assert has_distribution(second.weight, math.sqrt(2 / 320))
    assert has_distribution(fc.weight, math.sqrt(2 / 256))
    assert not fc.bias.any()
    assert has_distribution(norm.weight, 0.02, mean=1)
    assert find_changed_names(model, before) == report.written
    assert len(report.written) == 5


def test_reinit_fills_prefix_with_constant_or_tensor(build_model):
    model = nn.ModuleDict({"layer1": build_model(), "layer10": build_model()})
    before = copy_state_dict(model)
    cs.reinit(model, "layer1", init=0.5)
    assert all((parameter == 0.5).all() for parameter in model.layer1.parameters())
    assert find_changed_names(model, before) == [f"layer1.{name}" for name, _ in model.layer1.named_parameters()]
    name, fc = get_parameterized_children(model.layer1)[-1]
    values = torch.randn(256, 64)
    cs.reinit(model, f"layer1.{name}.weight", init=values)
    assert torch.equal(fc.weight, values)
    assert fc.weight.data_ptr() != values.data_ptr()


@pytest.mark.parametrize("weights", ["xavier_uniform", "ones"])
def test_restore_recovers_initial_values(build_model, weights):
    model = build_model()
    cs.reinit(model, init={"*.bias": "zeros", "*.weight": weights})
    initial = copy_state_dict(model)
    snapshots = cs.SnapshotManager(model)
    (first_name, first), *_, (last_name, last) = get_parameterized_children(model)
    first.weight.data += 1
    last.weight = nn.Parameter(torch.randn_like(last.weight))
    snapshots.restore(only=last)
    assert find_changed_names(model, initial) == [f"{first_name}.weight"]
    last.bias.data = torch.ones(256)
    assert f"{last_name}.bias" in snapshots.restore().written
    assert_same_tensors(model.state_dict(), initial)


@pytest.mark.parametrize(("path", "save"), [("a.pth", torch.save), ("a.safetensors", save_file)])
def test_load_copies_only_selected_tensors(build_model, path, save):
    source = build_model()
    model = build_model()
    save(source.state_dict(), path)
    before = copy_state_dict(model)
    cs.load(model, path, only="*.weight", exclude="-1")
    (first, first_module), _, (second, _), _ = get_parameterized_children(model)
    assert find_changed_names(model, before) == [f"{first}.weight", f"{second}.weight"]
    assert torch.equal(first_module.weight, get_parameterized_children(source)[0][1].weight)
