import pytest
import torch
from helpers import build_net, train_model
from torch import nn

import ckptsurgeon as cs


@pytest.mark.parametrize("call", ["load", "reinit", "restore"])
def test_lbfgs_state_is_cleared_when_any_parameter_changes(device, call):
    def compute_loss():
        optimizer.zero_grad()
        loss = model(torch.eye(4)).square().sum()
        loss.backward()
        return loss

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    optimizer.step(compute_loss)
    assert optimizer.state[model[0].weight]["old_dirs"]
    if call == "restore":
        snapshots.restore(only="1")
    elif call == "load":
        cs.load(model, snapshots["init"], only="1", optimizer=optimizer)
    else:
        cs.reinit(model, only="1", optimizer=optimizer)
    assert not optimizer.state


@pytest.mark.parametrize("only", [None, "*"])
def test_restore_casts_optimizer_state_to_model_dtype(device, only):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    state_tensor = optimizer.state[model.head.bias]["exp_avg"]
    model.double()
    snapshots.restore(only=only)
    torch.testing.assert_close(optimizer.state[model.head.bias]["exp_avg"], state_tensor.double(), rtol=0, atol=0)


def test_restore_preserves_float32_state_of_bf16_weights(device):
    model = nn.Linear(4, 4).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.bias]["momentum_buffer"] = state_tensor = torch.randn(4)
    cs.SnapshotManager(model, optimizer=optimizer).restore()
    torch.testing.assert_close(optimizer.state[model.bias]["momentum_buffer"], state_tensor, rtol=0, atol=0)
