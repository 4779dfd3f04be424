"""A live model, a file, and a file with its model get the same values from the same seed."""

import pytest
import torch
from helpers import assert_same_tensors, build_net, build_tied_model, train_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs

MODELS = {
    "plain": lambda: train_model(build_net()),
    "tied": build_tied_model,
    "pruned": lambda: nn.Sequential(prune.random_unstructured(nn.Linear(6, 6), "weight", 0.5)),
    "weight norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(6, 6))),
    "spectral norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(6, 6))),
}


@pytest.mark.parametrize("init", [None, "normal", "xavier_uniform", lambda m: [p.normal_() for p in m.parameters()]])
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_file_reinit_with_model_option_equals_live_model_reinit(build, init):
    model = build()
    torch.save({"net": {name: tensor.clone() for name, tensor in model.state_dict().items()}}, "a.pth")
    edited = dict(cs.open("a.pth").reinit(init=init, model=model, seed=0).extract("net"))
    cs.reinit(model, init=init, seed=0)
    assert_same_tensors(edited, model.state_dict())


@pytest.mark.parametrize("init", ["normal", "orthogonal", 0.5])
@pytest.mark.parametrize("kind", ["plain", "tied"])
def test_file_reinit_without_model_option_equals_live_model_reinit(kind, init):
    model = MODELS[kind]()
    torch.save(model.state_dict(), "a.pth")
    cs.reinit(model, init=init, seed=0)
    assert_same_tensors(cs.open("a.pth").reinit(init=init, seed=0), model.state_dict())
