"""`reinit(factory=)` and `--model MODULE:FACTORY`."""

import random
import threading

import numpy as np
import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import (
    assert_same_tensors,
    build_net,
    build_tied_model,
    build_tiny_model,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    train_model,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs


class Special(nn.Module):
    """A module whose constructor samples from all three global generators, and that has no init method."""

    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Linear(4, width)
        self.head = nn.Linear(width, 3)
        self.token = nn.Parameter(torch.tensor(np.random.randn(4), dtype=torch.float32))
        self.register_buffer("offset", torch.tensor(random.random()))
        nn.init.trunc_normal_(self.head.weight, std=0.01)

    def forward(self, inputs):
        return self.head(self.body(inputs + self.token)) + self.offset


def build_seeded_model(factory, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    with torch.device("cpu"):
        return factory()


def get_generator_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_factory_produces_seeded_constructor_values(device):
    model = Special()
    before = copy_state_dict(model)
    report = cs.reinit(model, exclude="body", factory=Special, seed=5)
    assert report.written == find_changed_names(model, before) == ["token", "offset", "head.weight", "head.bias"]
    expected = build_seeded_model(Special, 5).to(device).state_dict()
    assert_same_tensors(model.state_dict(), before | {name: expected[name] for name in report.written})


@pytest.mark.parametrize("thread_count", [0, 1])
def test_factory_preserves_global_generators(thread_count):
    model = Special()
    expected = build_seeded_model(Special, 5)
    states = get_generator_states()
    stop_event = threading.Event()
    for _ in range(thread_count):
        threading.Thread(target=stop_event.wait).start()
    try:
        cs.reinit(model, factory=Special, seed=5)
    finally:
        stop_event.set()
    assert get_generator_states() == states
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_unseeded_factory_uses_torch_generator():
    first = Special()
    second = Special()
    third = Special()
    _, *other_states = get_generator_states()
    torch.manual_seed(1)
    cs.reinit(first, factory=Special)
    cs.reinit(third, factory=Special)
    torch.manual_seed(1)
    cs.reinit(second, factory=Special)
    assert_same_tensors(first.state_dict(), second.state_dict())
    assert not torch.equal(first.token, third.token)
    assert list(get_generator_states()[1:]) == other_states


def test_strength_option_blends_weights_with_constructor_values():
    model = Special()
    expected = 0.75 * model.head.weight + 0.25 * build_seeded_model(Special, 5).head.weight
    cs.reinit(model, "head", factory=Special, seed=5, strength=0.25)
    torch.testing.assert_close(model.head.weight, expected)


def test_row_reinit_resets_optimizer_state_of_selected_rows():
    model = Special()
    optimizer = torch.optim.Adam(model.parameters())
    expected = train_model(model, optimizer).head.weight.detach().clone()
    expected[1] = build_seeded_model(Special, 5).head.weight[1]
    cs.reinit(model, "head", factory=Special, seed=5, rows=[1], optimizer=optimizer)
    assert torch.equal(model.head.weight, expected)
    assert optimizer.state[model.head.weight]["exp_avg"].any(1).tolist() == [True, False, True]


def test_init_rules_take_precedence_over_factory():
    model = Special().to(torch.bfloat16)
    cs.reinit(model, init={"head.bias": 2, "body": "reset_parameters", "*": None}, factory=Special, seed=5)
    expected = build_seeded_model(Special, 5).to(torch.bfloat16)
    cs.reinit(expected, init={"head.bias": 2, "body": "reset_parameters"}, seed=5)
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_factory_initializes_tied_meta_model():
    with torch.device("meta"):
        model = build_tied_model()
    cs.reinit(model, factory=build_tied_model, seed=5)
    assert model.head.weight is model.embed.weight
    assert_same_tensors(model.state_dict(), build_seeded_model(build_tied_model, 5).state_dict())


def test_factory_initializes_pruned_and_weight_normed_layers():
    model = Special()
    prune.random_unstructured(model.body, "weight", 0.5)
    parametrizations.weight_norm(model.head)
    mask = model.body.weight_mask.clone()
    cs.reinit(model, factory=Special, seed=5)
    expected = build_seeded_model(Special, 5)
    assert torch.equal(model.body.weight, expected.body.weight * mask)
    torch.testing.assert_close(model.head.weight, expected.head.weight)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Special(6), r"does not match the model: body.weight has shape \(8, 4\), but is built as \(6, 4\)"),
        (build_net, "Sequential that factory builds does not match the model: it lacks .*token"),
        (Special(), "factory is a Special, not a function"),
        (nn.Linear, "factory raised TypeError.*without arguments"),
        (lambda: None, "factory returned a NoneType"),
        (lambda: Special().to("meta"), "on the meta device"),
    ],
)
def test_reinit_rejects_invalid_factory(factory, message):
    model = Special()
    states = get_generator_states()
    with raises_surgery_error(message, model):
        cs.reinit(model, factory=factory)
    assert get_generator_states() == states


def test_reinit_rejects_factory_returning_same_model():
    model = Special()
    with raises_surgery_error("the model's own", model):
        cs.reinit(model, factory=lambda: model)


@pytest.mark.parametrize("init", ["zeros", "reset_parameters", lambda module: None])
def test_reinit_rejects_unused_factory(init):
    with raises_surgery_error("no effect"):
        cs.reinit(Special(), init=init, factory=Special)


def test_reinit_advises_excluding_replaced_head():
    model = Special()
    model.head = nn.Linear(8, 5)
    advised = parse_options(capture_error_message(cs.reinit, model, factory=Special))
    assert cs.reinit(model, factory=Special, **advised).written == ["token", "offset", "body.weight", "body.bias"]


def test_factory_produces_equal_values_for_file_and_model(run):
    torch.save({"model": Special().state_dict(), "epoch": 3}, "a.pth")
    expected = build_seeded_model(Special, 5).state_dict()
    assert_same_tensors(cs.open("a.pth").reinit(factory=Special, seed=5).extract("model"), expected)
    run("reinit --model test_factory:Special --seed 5 a.pth -o b.pth")
    assert_same_tensors(cs.open("b.pth").extract("model"), expected)
    with raises_surgery_error("Both model and factory"):
        cs.open("a.pth").reinit(model=Special(), factory=Special)


def test_file_reinit_accepts_reset_parameters(run):
    model = build_net()
    torch.save(model.state_dict(), "a.pth")
    run("reinit --model helpers:build_net --init '*' reset_parameters --seed 5 a.pth -o b.pth")
    cs.reinit(model, seed=5)
    assert_same_tensors(cs.open("b.pth"), model.state_dict())


def test_factory_never_supplies_pretrained_values():
    model = build_tiny_model("bert")
    model.save_pretrained("directory")

    def load_model():
        return type(model).from_pretrained("directory")

    with raises_surgery_error("loads .* with from_pretrained", model):
        cs.reinit(model, "bert.encoder", factory=load_model)
    edited = cs.open("directory").reinit("bert.encoder", factory=load_model, seed=5)
    cs.reinit(model, "bert.encoder", seed=5)
    name = "bert.encoder.layer.0.output.dense.weight"
    assert torch.equal(edited[name], model.get_parameter(name))
