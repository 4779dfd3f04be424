"""A restore of a few tensors skips the rest of the model, except tensors that share their memory."""

import pytest
import torch
from helpers import copy_state_dict, find_changed_names, raises_surgery_error
from torch import nn

import ckptsurgeon as cs


def create_model():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(80)))


def test_small_restore_writes_only_selection_and_ties(device):
    model = create_model()
    model[70].weight = model[7].weight
    snapshots = cs.SnapshotManager(model)
    cs.reinit(model)
    for only, names in [("3", ["3.weight", "3.bias"]), ("70.weight", ["7.weight", "70.weight"])]:
        before = copy_state_dict(model)
        assert snapshots.restore(only=only).written == names
        assert set(find_changed_names(model, before)) == set(names)
        assert not cs.diff(snapshots["init"], model, only=names)


@pytest.mark.parametrize("sharing", ["transposed", "a row", "in one array"])
def test_small_restore_rejects_memory_overlap_with_unselected_tensor(sharing):
    model = create_model()
    flat = torch.zeros(24).numpy()
    if sharing == "in one array":  # two storages; the unselected one has the lower address
        model[7].weight, model[9].weight = (
            nn.Parameter(torch.from_numpy(flat[offset : offset + 16]).view(4, 4)) for offset in (8, 0)
        )
    elif sharing == "a row":
        model[9].bias = nn.Parameter(model[7].weight.detach()[2])
    else:
        model[9].weight = nn.Parameter(model[7].weight.detach().T)
    with raises_surgery_error("share memory", model):
        cs.SnapshotManager(model).restore(only="7.weight")


def test_small_restore_reports_unused_snapshot_tensors():
    model = create_model()
    snapshots = cs.SnapshotManager(model)
    del model[79]
    assert snapshots.restore(only="3").unused == ["79.weight", "79.bias"]
