"""`layers`, `duplicate`, `insert` and `nest`, compared with the same edit of the live model."""

import copy
from collections import OrderedDict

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
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_model
from torch import nn

import ckptsurgeon as cs


def build_layer_stack(layers):
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4), h=nn.Sequential(*layers), head=nn.Linear(4, 2)))


def has_shared_memory(state):
    return len({tensor.data_ptr() for tensor in state.values()}) < len(state)


@given(st.lists(st.integers(-12, 11), min_size=1, max_size=15))
def test_layers_edit_matches_state_dict_of_reordered_model(order):
    old = [nn.Sequential(nn.Linear(4, 4), *[nn.BatchNorm1d(4)] * (number % 2)) for number in range(12)]
    model = build_layer_stack(old)
    torch.save(train_model(model).state_dict(), "a.pth")
    cs.open("a.pth").layers("h", order).save("b.pth", overwrite=True)
    model.h = nn.Sequential(*(copy.deepcopy(old[number]) for number in order))
    expected = model.state_dict()
    output = torch.load("b.pth")
    assert list(output) == list(expected) and dict(output._metadata) == expected._metadata
    assert_same_tensors(output, expected)
    assert not has_shared_memory(output)


def test_layers_edit_accepts_activation_index_and_rejects_dropped_layer():
    old = [nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)]
    model = build_layer_stack(old)
    torch.save(model.state_dict(), "a.pth")
    model.h = nn.Sequential(*old[:2], *old)
    assert_same_tensors(cs.open("a.pth").layers("h", "0,1,0..2"), model.state_dict())
    with raises_surgery_error(r"h has no layer 0: its 2 layers are h.\{1..2\}"):
        cs.open("a.pth").drop("h.0").layers("h", "0..2")
    with raises_surgery_error("no layer of h that has tensors"):
        cs.open("a.pth").layers("h", "1")


def test_layers_edit_preserves_list_container():
    layers = [{"w": torch.full((2,), float(number)), "name": f"n{number}"} for number in range(3)]
    cs.open({"layers": layers, "epoch": 1}).layers("layers", "2,0,0,2,1").save("b.pth")
    output = torch.load("b.pth")
    assert_identical(output, {"layers": [copy.deepcopy(layers[number]) for number in (2, 0, 0, 2, 1)], "epoch": 1})


def test_repeated_layer_preserves_shared_and_internal_ties():
    def build_layer(shared):
        inner = nn.Linear(4, 4, bias=False)
        return nn.ModuleDict({"shared": shared, "a": inner, "b": inner})

    shared = nn.Linear(4, 4, bias=False)
    cs.open(nn.ModuleList([build_layer(shared), build_layer(shared)])).layers("", "0,1,1").save("b.pth")
    address = {name.removesuffix(".weight"): tensor.data_ptr() for name, tensor in torch.load("b.pth").items()}
    assert address["0.shared"] == address["2.shared"] and address["2.a"] == address["2.b"] != address["1.a"]


@pytest.mark.parametrize("source", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("old", ["embed", "head"])
def test_duplicate_unties_tied_target(source, old):
    model = build_tied_model()
    torch.save(model.state_dict(), "a.pth")
    save_model(model, "a.safetensors")
    untied = cs.open(source).duplicate(old, "head")
    assert untied.save("b.pth").written == ["head.weight"]
    untied.save("b.safetensors")
    assert not has_shared_memory(torch.load("b.pth"))
    assert_same_tensors(load_file("b.safetensors"), model.state_dict())
    for checkpoint in (untied, cs.open("b.pth"), cs.open("b.safetensors")):
        assert torch.equal(checkpoint.scale("head", 0)["embed.weight"], model.embed.weight)


def test_duplicate_preserves_state_dict_ties_and_versions():
    state = build_tied_model().state_dict()
    torch.save({"model": state, "epoch": 3}, "a.pth")
    cs.open("a.pth").duplicate("model", "ema").save("b.pth")
    output = torch.load("b.pth")
    assert list(output) == ["model", "ema", "epoch"] and output["ema"]._metadata == state._metadata
    assert_same_tensors(output["ema"], state)
    assert has_shared_memory(output["ema"])
    assert {t.data_ptr() for t in output["ema"].values()}.isdisjoint(t.data_ptr() for t in output["model"].values())


def test_duplicate_of_pickled_model_is_plain_state_dict():
    model = build_net()
    torch.save({"model": model}, "a.pth")
    cs.open("a.pth").duplicate("model", "ema").save("b.pth")
    output = torch.load("b.pth", weights_only=False)
    assert_same_tensors(output["ema"], model.state_dict())
    assert_same_tensors(output["model"].state_dict(), model.state_dict())
    with raises_surgery_error("new name inside a pickled"):
        cs.open("a.pth").layers("model.body", "0,1,3,3").save("c.pth")


def test_duplicate_and_insert_preserve_model_order():
    names = ["stem.weight", "h.1.a", "h.1.b", "h.3.a", "head.weight"]
    checkpoint = cs.open({name: torch.ones(1) for name in names}).duplicate("h.3", "h.{10,0,2}")
    checkpoint = checkpoint.duplicate("stem", "stem2").insert("stem.bias", torch.ones(1)).insert("z", torch.ones(1))
    assert " ".join(checkpoint) == (
        "stem.weight stem.bias stem2.weight h.0.a h.1.a h.1.b h.2.a h.3.a h.10.a head.weight z"
    )


def test_duplicate_and_layers_edits_copy_scales_with_quantized_weights():
    codes = torch.full((2, 2), 2.0).to(torch.float8_e4m3fn)
    scale = torch.tensor(3.0)
    checkpoint = cs.open({"h.0.weight": codes, "h.0.weight_scale": scale})
    for edited in (checkpoint.duplicate("h.0.weight", "h.1.weight"), checkpoint.layers("h", "0,0")):
        assert_same_tensors(edited.cast("fp32"), {f"h.{n}.weight": torch.full((2, 2), 6.0) for n in (0, 1)})
    with raises_surgery_error("a part of one FP8 weight"):
        checkpoint.duplicate("h.0.weight_scale", "other")


def test_insert_uses_container_and_detects_modified_tensor(device):
    torch.save({"model": build_net().state_dict(), "epoch": 3}, "a.pth")
    gain = torch.arange(6.0).view(2, 3).T
    edited = cs.open("a.pth").insert("model.head.gain", gain)
    assert edited.insert("model.head.other", gain).save("b.pth").written == ["model.head.gain", "model.head.other"]
    output = torch.load("b.pth", map_location="cpu")["model"]
    assert torch.equal(output["head.gain"], gain.cpu()) and not has_shared_memory(output)
    gain += 1
    with raises_surgery_error("has changed"):
        edited.save("c.pth")


@pytest.mark.parametrize("kind", ["pth", "safetensors"])
def test_extract_edit_inverts_nest_edit(kind):
    model = build_tied_model()
    cs.open(model).save(f"a.{kind}")
    cs.open(f"a.{kind}").nest("run.state_dict").set("epoch", 0).save("b.ckpt")
    output = torch.load("b.ckpt")
    assert list(output) == ["run", "epoch"] and has_shared_memory(output["run"]["state_dict"])
    assert_same_tensors(output["run"]["state_dict"], model.state_dict())
    assert not cs.diff(cs.open("b.ckpt").extract("run.state_dict"), model)


@pytest.mark.parametrize("content", [build_net().state_dict(), torch.ones(2), [torch.ones(2), {"a": 1}], build_net()])
def test_nest_preserves_file_content(content):
    torch.save(content, "a.pth")
    cs.open("a.pth").nest("model").save("b.pth")
    assert_identical(torch.load("b.pth", weights_only=False), {"model": content})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda checkpoint: checkpoint.layers("body", "0..999999999999"),
            r"no layer 2: its 3 layers are body.\{0..1,3\}",
        ),
        (lambda checkpoint: checkpoint.layers("body", "-4"), "no layer -4"),
        (lambda checkpoint: checkpoint.layers("body", []), "selects no layer"),
        (lambda checkpoint: checkpoint.layers("head", "0"), "no numbered layers.*body"),
        (lambda checkpoint: checkpoint.duplicate("head", "body.0"), "body.0.(bias|weight) would be the name of two"),
        (lambda checkpoint: checkpoint.duplicate("head", "head"), "name of two"),
        (lambda checkpoint: checkpoint.duplicate("head", "{a,a}"), "name of two"),
        (lambda checkpoint: checkpoint.duplicate("head", "a.{0..99999}"), "more than 10,000"),
        (lambda checkpoint: checkpoint.insert("head", torch.ones(1)), "name of two"),
        (lambda checkpoint: checkpoint.insert("*.gain", torch.ones(1)), "not a valid tensor name"),
        (lambda checkpoint: checkpoint.insert("gain", 1.5), "expected a plain tensor.*an object of type float"),
        (lambda checkpoint: checkpoint.insert("gain", torch.ones(1, device="meta")), "with values"),
        (lambda checkpoint: checkpoint.insert("gain", torch.eye(2).to_sparse()), "plain tensor"),
        (lambda checkpoint: checkpoint.set("epoch", 1).insert("epoch.a", torch.ones(1)), "epoch is a value"),
        (lambda checkpoint: checkpoint.nest(""), "not a valid name"),
    ],
)
def test_layer_and_copy_edits_reject_invalid_arguments(edit, message):
    with raises_surgery_error(message):
        edit(cs.open(dict(build_net().state_dict())))
