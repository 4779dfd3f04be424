import pytest
import torch
from helpers import raises_surgery_error, save_with_optimizer

import ckptsurgeon as cs


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("optimizer.param_groups.*.lr", "lr", [0.5, 0.5]),
        ("optimizer.param_groups.{0..7}.lr", "lr", [0.5, 0.5]),
        ("optimizer.param_groups.-1.lr", "lr", [0.001, 0.5]),
        ("*.lr", "lr", [0.5, 0.5]),
        (r"re:0\.lr$", "lr", [0.5, 0.001]),
        ("optimizer.param_groups.*.betas.-1", "betas", [(0.9, 0.5)] * 2),
        ("optimizer.param_groups.*.initial_lr", "initial_lr", [0.5, 0.5]),
    ],
)
def test_set_assigns_all_pattern_matches(name, key, expected):
    optimizer = save_with_optimizer()
    cs.open("a.pth").set(name, 0.5, new=key == "initial_lr").save("b.pth")
    optimizer.load_state_dict(torch.load("b.pth")["optimizer"])
    assert [group[key] for group in optimizer.param_groups] == expected
    assert len(cs.diff("a.pth", "b.pth").unchanged) >= len(cs.diff("a.pth", "a.pth").unchanged) - 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("optimizer.param_groups.lr", r"list of length 2.*'optimizer.param_groups.\*.lr'"),
        ("optimizer.param_groups.2.lr", r"list of length 2.*'optimizer.param_groups.\*.lr'"),
        ("optimizer.param_groups.9", "list of length 2"),
        *(
            (name, r"Did you mean optimizer.param_groups.\{0..1\}.lr")
            for name in ("lr", "param_groups.lr", "optimizer.lr", "optimizer.param_groups[0].lr")
        ),
        ("optimizer.param_groups.0.betas.0.x", "list of length 2"),
        ("optimizer.param_groups.*.lrr", "matches nothing"),
        ("optimizer.param_groups.-3.lr", "matches nothing"),
        ("optimizer.state.*.step", "contains tensors"),
        ("metadata.*", "matches nothing"),
    ],
)
def test_set_rejects_invalid_list_paths(name, message):
    save_with_optimizer()
    with raises_surgery_error(message):
        cs.open("a.pth").set(name, 0.5)


def test_set_adds_integer_key_to_integer_keyed_dict():
    cs.open({"w": torch.ones(1), "scores": {1: 0.5}}).set("scores.2", 0.7).save("a.pth")
    assert torch.load("a.pth")["scores"] == {1: 0.5, 2: 0.7}


def test_set_matches_pattern_in_config():
    cs.open({"w": torch.ones(1)}).save("a/", config={"text": {"dropout": 1}, "vision": {"dropout": 1}, "n": 1})
    cs.open("a").set("config.*.dropout", 0).save("b/")
    assert cs.diff("a", "b").changed == ["config.text", "config.vision"]
