"""Output options that the commands pass on to `Checkpoint.save`."""

import json
import pathlib

import torch
from helpers import assert_same_tensors

import ckptsurgeon as cs


def test_config_option_accepts_directory(run):
    cs.open({"w": torch.ones(4)}).save("base/", config={"hidden_size": 4})
    torch.save({"w": torch.zeros(4)}, "tuned.pth")
    run("convert tuned.pth -o out/ --config base")
    assert json.loads(pathlib.Path("out/config.json").read_text()) == {"hidden_size": 4}


def test_independent_option_excludes_copy_from_propagation(run):
    weights = {"fc.weight": torch.randn(10, 8), "fc.bias": torch.randn(10)}
    ema_weights = {name: tensor + 1e-3 for name, tensor in weights.items()}
    torch.save({"model": weights, "ema": ema_weights}, "a.pth")
    run("pick model.fc 9..0 a.pth -o both.pth")
    run("pick model.fc 9..0 a.pth -o one.pth --independent ema")
    assert torch.equal(torch.load("both.pth")["ema"]["fc.bias"], ema_weights["fc.bias"].flip(0))
    assert_same_tensors(torch.load("one.pth")["ema"], ema_weights)
