"""The assignment of duplicated and inserted weights to optimizers."""

import copy
from collections import OrderedDict

import pytest
import torch
from helpers import assert_identical, build_net, raises_surgery_error, train_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs


def save_checkpoint(model, parameters=None, kind=torch.optim.Adam):
    optimizer = kind(parameters or model.parameters())
    torch.save({"model": train_model(model, optimizer).state_dict(), "optimizer": optimizer.state_dict()}, "a.pth")
    return optimizer


def save_and_load_optimizer(edited, **options):
    edited.save("b.pth", overwrite=True, **options)
    return torch.load("b.pth")["optimizer"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: c.duplicate("model", "backup"),
        lambda c: c.duplicate("model", "ema"),
        lambda c: c.duplicate("model.body", "model.body_target"),
        lambda c: c.insert("class_weights", torch.ones(3)),
        lambda c: c.insert("model.head.running_mean", torch.ones(3)),
        lambda c: c.insert("model.mask", torch.ones(3, dtype=torch.bool)),
        lambda c: c.scale("*", 0.5),
    ],
)
def test_added_untrained_tensors_do_not_change_optimizer_state(edit):
    optimizer = save_checkpoint(build_net())
    assert_identical(save_and_load_optimizer(edit(cs.open("a.pth"))), optimizer.state_dict())


def test_untied_head_inherits_tied_weight_state():
    def build():
        return nn.Sequential(OrderedDict(a=nn.Linear(4, 4, bias=False), mix=nn.Linear(4, 4), b=nn.Linear(4, 4)))

    model = build()
    model.b.weight = model.a.weight
    old = save_checkpoint(model)
    untied = build()
    new = torch.optim.Adam(untied.parameters())
    new.load_state_dict(save_and_load_optimizer(cs.open("a.pth").duplicate("model.a", "model.b")))
    for name, parameter in untied.named_parameters():
        assert_identical(new.state[parameter], old.state[model.get_parameter(name)])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("is_named", [False, True])
def test_inserted_bias_joins_bias_group(kind, is_named):
    def build_groups(model):
        named = list(model.named_parameters())
        return [{"params": [p if is_named else p[1] for p in named if leaf in p[0]]} for leaf in ("weight", "bias")]

    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6, bias=False), nn.Linear(6, 7))
    by_hand = save_checkpoint(model, build_groups(model), kind)
    content = save_and_load_optimizer(cs.open("a.pth").insert("model.1.bias", torch.zeros(6)))
    model[1].bias = nn.Parameter(torch.zeros(6))
    model_copy = copy.deepcopy(model)
    resumed = kind(build_groups(model_copy))
    expected = kind(build_groups(model))
    expected.state.update(by_hand.state)
    resumed.load_state_dict(content)
    for trained_model, optimizer in ((model_copy, resumed), (model, expected)):
        torch.manual_seed(0)
        train_model(trained_model, optimizer)
    assert_identical(model_copy.state_dict(), model.state_dict())
    assert content["param_groups"][1].get("param_names") == (["0.bias", "1.bias", "2.bias"] if is_named else None)


def test_inserted_weight_without_group_or_index_raises():
    save_checkpoint(build_net())
    with raises_surgery_error("model.gain is new, and its parameter group, if any, cannot be determined"):
        cs.open("a.pth").insert("model.gain", torch.ones(3)).save("b.pth")
    edited = cs.open("a.pth").insert("model.other.weight", torch.ones(3, 3))
    with raises_surgery_error('specifies its index in model.parameters.*optimizer="reset"'):
        edited.save("b.pth")
    assert save_and_load_optimizer(edited, optimizer="reset")["param_groups"][0]["params"] == [*range(9)]


def test_stacking_scalars_with_state_raises():
    model = nn.ParameterList(nn.Parameter(torch.tensor(1.0)) for _ in range(2))
    sum(model).backward()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    with raises_surgery_error("was a scalar"):
        cs.open({"model": model.state_dict(), "optimizer": optimizer.state_dict()}).stack(
            "model.{0..1}", "model.all"
        ).save("b.pth")


def test_layers_edit_raises_for_noncontiguous_layer_order():
    save_checkpoint(
        nn.Sequential(OrderedDict([("0", nn.Linear(4, 4)), ("norm", nn.LayerNorm(4)), ("1", nn.Linear(4, 4))]))
    )
    with raises_surgery_error("Cannot apply this edit"):
        cs.open("a.pth").layers("model", "0,1,0").save("b.pth")


def test_nest_retains_optimizer():
    optimizer = save_checkpoint(build_net())
    cs.open("a.pth").nest("run").save("b.pth")
    assert_identical(torch.load("b.pth")["run"]["optimizer"], optimizer.state_dict())


def test_duplicate_inside_model_raises_for_unknown_index():
    model = build_net()
    save_checkpoint(model, model.named_parameters())
    with raises_surgery_error("model.other.0.weight is new.*specifies its index"):
        cs.open("a.pth").duplicate("model.body", "model.other").save("b.pth")
    names = save_and_load_optimizer(cs.open("a.pth").duplicate("model.head", "model.other"))["param_groups"][0][
        "param_names"
    ]
    assert names[-4:] == ["head.weight", "head.bias", "other.weight", "other.bias"]


@given(st.lists(st.integers(0, 11), min_size=1, max_size=14))
def test_layers_edit_reorders_optimizer_state_for_safetensors_weights(order):
    def build_layer():
        return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in "qkv"))

    model = nn.Sequential(OrderedDict(z=nn.Linear(4, 5), y=nn.Linear(5, 4, bias=False), h=nn.Sequential()))
    model.z.bias = None
    model.h = nn.Sequential(*(build_layer() for _ in range(12)))
    old = torch.optim.Adam(model.parameters())
    train_model(model, old)
    cs.open(model).save("a/model.safetensors", overwrite=True, optimizer="keep")
    torch.save(old.state_dict(), "a/optimizer.bin")
    cs.open("a").layers("h", order).save("b/", overwrite=True)
    expected = [
        old.state[p] for module in (model.z, model.y, *(model.h[n] for n in order)) for p in module.parameters()
    ]
    assert_identical(list(torch.load("b/optimizer.bin")["state"].values()), list(map(copy.deepcopy, expected)))
