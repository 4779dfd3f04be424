"""A restore writes into the optimizer's existing tensors, whose addresses a CUDA graph has captured."""

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_net,
    copy_state_dict,
    find_changed_names,
    skip_on_simulated_device,
    train_model,
)
from torch import nn

import ckptsurgeon as cs


def get_addresses(optimizer):
    tables = [
        *optimizer.param_groups,
        *(optimizer.state[parameter] for group in optimizer.param_groups for parameter in group["params"]),
    ]
    return [{key: value.data_ptr() for key, value in table.items() if torch.is_tensor(value)} for table in tables]


def retain_tensors(optimizer):
    """Return references that prevent the allocator from reusing the addresses."""
    return [list(table.values()) for table in (*optimizer.param_groups, *optimizer.state.values())]


@pytest.mark.parametrize("only", [None, "*"])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "NAdam", "Adafactor"])
def test_restore_preserves_state_addresses_and_replays_run(manager, name, only):
    model = build_net()
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **({"momentum": 0.9} if name == "SGD" else {}))
    train_model(model, optimizer)
    snapshots = manager(model, optimizer=optimizer)
    expected = copy_state_dict(train_model(model, optimizer))
    tensors = retain_tensors(optimizer)
    addresses = get_addresses(optimizer)
    snapshots.restore(only=only, rng=True)
    assert get_addresses(optimizer) == addresses
    assert find_changed_names(train_model(model, optimizer), expected) == []
    del tensors


@pytest.mark.parametrize("skips_scheduler", [False, True])
def test_tensor_learning_rate_is_restored_in_place(manager, skips_scheduler):
    model = build_net()
    learning_rate = torch.tensor(0.5)
    optimizer = torch.optim.SGD([{"params": part.parameters()} for part in (model.body, model.head)], lr=learning_rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    snapshots = manager(model, optimizer=optimizer, also=[scheduler])
    optimizer.step()
    scheduler.step()
    snapshots.restore(skip=scheduler if skips_scheduler else None)
    assert all(group["lr"] is learning_rate for group in optimizer.param_groups)
    assert learning_rate == (0.25 if skips_scheduler else 0.5)


@pytest.mark.parametrize("call", ["restore", "partial restore", "load"])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_fused_state_created_after_snapshot_is_reset_in_place(device, name, call):
    model = build_net()
    optimizer = getattr(torch.optim, name)(
        model.parameters(), fused=True, **({"momentum": 0.9} if name == "SGD" else {})
    )
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    torch.manual_seed(1)
    expected = copy_state_dict(train_model(model, optimizer))
    tensors = retain_tensors(optimizer)
    addresses = get_addresses(optimizer)
    if call == "load":
        cs.load(model, snapshots["init"], optimizer=optimizer)
    else:
        snapshots.restore(only=None if call == "restore" else "*")
    assert get_addresses(optimizer) == addresses
    torch.manual_seed(1)
    assert find_changed_names(train_model(model, optimizer), expected) == []
    del tensors


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RAdam", "ASGD", "Rprop", "RMSprop", "Adamax", "Adadelta"])
def test_capturable_state_is_reset_to_initial_values(name):
    """A capturable step needs a GPU, so the flag is set only during the reset."""
    model = build_net()
    optimizer = getattr(torch.optim, name)(model.parameters())
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    expected = copy_state_dict(train_model(model, optimizer, 3))
    tensors = retain_tensors(optimizer)
    addresses = get_addresses(optimizer)
    gradient = model.head.weight.grad
    optimizer.param_groups[0]["capturable"] = True
    snapshots.restore(only="*", rng=True)
    optimizer.param_groups[0]["capturable"] = False
    assert get_addresses(optimizer) == addresses
    assert model.head.weight.grad is gradient
    assert not gradient.any()
    assert find_changed_names(train_model(model, optimizer, 3), expected) == []
    del tensors


def test_restore_preserves_bitsandbytes_state_addresses(device):
    skip_on_simulated_device("bitsandbytes has no kernels")
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64))
    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters())
    snapshots = cs.SnapshotManager(train_model(model, optimizer), optimizer=optimizer)
    codes = optimizer.state[model[1].weight]["state1"]
    expected = codes.clone()
    train_model(model, optimizer)
    snapshots.restore()
    assert optimizer.state[model[1].weight]["state1"] is codes
    assert torch.equal(codes, expected)


def test_aliased_state_is_not_overwritten(device):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight].update(step=torch.tensor(1.0), previous=torch.full((2, 2), 7.0))
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    initial_state = copy_state_dict(model)
    shared_step = torch.tensor(5.0)
    optimizer.state[model.weight].update(step=shared_step, previous=model.weight.detach())
    optimizer.state[model.bias].update(step=shared_step)
    snapshots.restore(only="weight")
    assert find_changed_names(model, initial_state) == []
    assert [optimizer.state[parameter]["step"].item() for parameter in model.parameters()] == [1, 5]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("store", [None, "store"])
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_graph_replays_recorded_run_after_restore(store, fused):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).cuda()
    inputs = torch.randn(16, 4, device="cuda")
    learning_rate = torch.tensor(0.01, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate, capturable=True, fused=fused)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=store)

    def run_step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    def replay_steps():
        for _ in range(3):
            graph.replay()
            learning_rate.mul_(0.5)
        return copy_state_dict(model)

    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        for _ in range(3):
            run_step()
            learning_rate.mul_(0.5)
    torch.cuda.current_stream().wait_stream(warmup_stream)
    eager_state = copy_state_dict(model)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()

    snapshots.take("warm")
    expected = replay_steps()
    snapshots.restore("warm")
    assert_same_tensors(replay_steps(), expected)
    snapshots.restore("init")  # taken before the optimizer had any state
    torch.testing.assert_close(replay_steps(), eager_state)
