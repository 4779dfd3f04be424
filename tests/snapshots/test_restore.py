"""A file and a live model are restored by the same rules."""

import pytest
import torch
from helpers import assert_same_tensors, build_net, raises_surgery_error, train_model

import ckptsurgeon as cs


@pytest.mark.parametrize("name", ["init", "head"])
@pytest.mark.parametrize("arguments", [{}, {"only": "head.bias"}, {"exclude": "*.bias"}, {"strength": 0.25}])
def test_file_restore_matches_model_restore(name, arguments):
    model = build_net()
    snapshots = cs.SnapshotManager(model, store="store")
    snapshots.take("head", only="head")
    torch.save(train_model(model).state_dict(), "a.pth")
    snapshots.restore(name, **arguments)
    assert_same_tensors(cs.open("a.pth").restore(name, store="store", **arguments), model.state_dict())


def test_file_and_model_restore_reject_unrecorded_names():
    model = build_net()
    snapshots = cs.SnapshotManager(model, store="store")
    snapshots.take("head", only="head")
    for restore in (snapshots.restore, lambda *args, **kwargs: cs.open(model).restore(*args, store="store", **kwargs)):
        with raises_surgery_error("did not record body.*It contains head"):
            restore("head", only="*")


def test_restore_recovers_single_non_tensor_value():
    cs.open({"epoch": 1, "w": torch.ones(1)}).snapshot("epoch", store="store", only="epoch")
    restored = cs.open({"epoch": 2, "w": torch.zeros(1)}).restore("epoch", store="store")
    assert restored.value("epoch") == 1
    assert restored["w"] == 0
