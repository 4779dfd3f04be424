import pytest
import torch
from helpers import build_net, build_tied_model, raises_surgery_error
from torch import nn

import ckptsurgeon as cs


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda checkpoint: checkpoint.pick("head", "0,3"), "no index 3"),
        (lambda checkpoint: checkpoint.pick("head", torch.tensor([True, False, True])), "not a list of indices"),
        (lambda checkpoint: checkpoint.resize("head", 4, dim=1), "head.bias.*no dimension 1"),
        (lambda checkpoint: checkpoint.permute("head.weight", "0,0"), "not a permutation"),
        (lambda checkpoint: checkpoint.split("head", "{a,b}"), "cannot be split into 2 equal parts"),
        (lambda checkpoint: checkpoint.concat("{head,body.0}", "x"), "cannot be joined"),
        (lambda checkpoint: checkpoint.drop("*"), "remove every entry"),
        (lambda checkpoint: checkpoint.extract("{head,body}"), "only one part"),
        (lambda checkpoint: checkpoint.renumber("head"), "no numbered layers.*body"),
        (lambda checkpoint: checkpoint.set("head.bias", 0), "contains tensors"),
        (lambda checkpoint: checkpoint.cast("int8"), "not a floating-point dtype"),
        (lambda checkpoint: checkpoint.merge(build_net(5)), r"head.weight is \(5, 8\)"),
        (lambda checkpoint: checkpoint.average(build_net(), weights=[1]), "1 weights for 2"),
        (lambda checkpoint: checkpoint.reinit("head"), "contains no init code"),
        (lambda checkpoint: checkpoint["head.wieght"], "Did you mean head.weight"),
    ],
)
def test_edits_reject_invalid_arguments(edit, message):
    with raises_surgery_error(message):
        edit(cs.open(build_net()))


def test_edits_reject_partial_tie_selection():
    for edit in (
        lambda checkpoint: checkpoint.cast("bf16", exclude="head"),
        lambda checkpoint: checkpoint.reinit("head", init=0),
        lambda checkpoint: checkpoint.split("head", "{a,b}"),
    ):
        with raises_surgery_error("tied"):
            edit(cs.open(build_tied_model()))


CHAINS = {
    "merge": (lambda checkpoint: checkpoint.merge({"w": torch.ones(2, 2)}, weight=0.001), 1 - 0.999**600),
    "cast": (lambda checkpoint: checkpoint.cast("fp64").cast("fp32"), 0),
    "shapes": (lambda checkpoint: checkpoint.permute("w", (1, 0)).resize("w", 3, fill=1).pick("w", [1, 0]), 0),
}


@pytest.mark.parametrize("case", CHAINS)
def test_long_edit_chain_saves_and_loads(case):
    checkpoint = cs.open({"w": torch.zeros(2, 2)})
    edit, expected = CHAINS[case]
    for _ in range(600):
        checkpoint = edit(checkpoint)
    checkpoint.pick("w", [1, 0], dim=1).save("a.pth")
    model = nn.ParameterDict({"w": torch.ones(2, 2)})
    cs.load(model, checkpoint)
    for result in (torch.load("a.pth")["w"], checkpoint["w"], model["w"].detach()):
        torch.testing.assert_close(result, torch.full((2, 2), float(expected)))
