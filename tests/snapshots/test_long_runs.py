"""The manager's features for long runs: scopes, background snapshots, retention, and copying the manager."""

import copy
import os
import pathlib
import pickle
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_net,
    build_tiny_model,
    copy_state_dict,
    find_changed_names,
    get_directory_size,
    raises_surgery_error,
    train_model,
)
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.snapshots.store.store import SnapshotStore

for_each_backend = pytest.mark.parametrize("store", [None, "store"])


@for_each_backend
def test_lora_scope_stores_only_adapter_and_replays_exactly(device, store):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        build_tiny_model("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # includes the frozen parameters, as is common
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def run_steps():
        for _ in range(3):
            tokens = torch.randint(96, (2, 5))
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            for action in (optimizer.step, optimizer.zero_grad, scheduler.step):
                action()
            yield loss.item()

    snapshots = cs.SnapshotManager(model, only="is:trainable", optimizer=optimizer, also=[scheduler], store=store)
    first_losses = list(run_steps())
    snapshots.take("middle")
    second_losses = list(run_steps())
    assert len(snapshots["init"]) == 4
    assert all("lora_" in name for name in snapshots["middle"])
    assert not store or get_directory_size(store) < sum(parameter.nbytes for parameter in model.parameters()) / 4
    for name, expected in (("middle", second_losses), ("init", first_losses)):
        snapshots.restore(name, rng=True)
        assert list(run_steps()) == expected


@for_each_backend
def test_restore_preserves_weights_and_optimizer_state_outside_scope(device, store):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    snapshots = cs.SnapshotManager(model, exclude="body", optimizer=optimizer, store=store)
    initial = copy_state_dict(model)
    optimizer.param_groups[0]["lr"] = 0.5
    trained = copy_state_dict(train_model(model, optimizer))
    assert snapshots.restore().written == find_changed_names(model, trained) == ["head.weight", "head.bias"]
    assert [optimizer.state[layer.bias]["step"] for layer in (model.body[0], model.head)] == [4, 2]
    assert optimizer.param_groups[0]["lr"] == 0.001
    assert torch.equal(model.head.bias, initial["head.bias"])
    assert snapshots.take("biases", only="*.bias").written == snapshots.restore(only="*.bias").written == ["head.bias"]
    with raises_surgery_error("body.0.* outside the scope.*head", model):
        snapshots.restore(only="body.0")


def test_scoped_restore_selects_from_complete_snapshot():
    model = build_net()
    cs.SnapshotManager(model, store="store")
    snapshots = cs.SnapshotManager(train_model(model), only="head", store="store", resume=True)
    assert snapshots.restore().written == ["head.weight", "head.bias"]


@for_each_backend
def test_trainable_scope_retains_frozen_parameter(store):
    model = build_net()
    model.body[0].requires_grad_(False)
    snapshots = cs.SnapshotManager(model, only=["is:trainable", "is:buffer"], store=store)
    initial = copy_state_dict(model)
    train_model(model).requires_grad_(False)
    assert "head.bias" in snapshots.take("frozen").written
    if store:
        snapshots = cs.SnapshotManager(model, only=["is:trainable", "is:buffer"], store=store, resume=True)
    snapshots.restore()
    assert find_changed_names(model, initial) == []
    model.body[0].requires_grad_(True)
    with raises_surgery_error('did not record body.0.*exclude="body.0"', train_model(model)):
        snapshots.restore()
    snapshots.restore(exclude="body.0")
    assert {name[:7] for name in find_changed_names(model, initial)} == {"body.0."}


def test_temporary_context_restores_only_initial_trainable_scope():
    model = build_net()
    model.body.requires_grad_(False)
    snapshots = cs.SnapshotManager(model, only="is:trainable")
    initial = copy_state_dict(model)
    with pytest.warns(cs.SurgeryWarning, match="body.3.* outside the scope"), snapshots.temporary():
        model.body[3].requires_grad_(True)
        train_model(model.eval())
    assert find_changed_names(model, initial) == ["body.3.weight", "body.3.bias"]
    assert not model.body[3].bias.requires_grad
    buffers = [name for name, _ in model.named_buffers()]
    assert snapshots.restore().written == [*buffers, "head.weight", "head.bias"]
    assert list(snapshots) == ["init"]


def test_role_selectors_apply_to_reinit_load_and_manager():
    model = build_net()
    model.body.requires_grad_(False)
    assert cs.reinit(model, "is:trainable").written == ["head.weight", "head.bias"]
    assert len(cs.load(model, build_net(), exclude=["is:trainable", "is:buffer"]).written) == 6
    with raises_surgery_error("Use is:trainable, is:buffer or is:optimizer"):
        cs.reinit(model, "is:frozen")
    with raises_surgery_error("'is:trainable' matches no tensor"):
        cs.SnapshotManager(model.requires_grad_(False), only="is:trainable")
    with raises_surgery_error("no modules"):
        cs.open(model.state_dict()).keep("is:trainable")


@for_each_backend
def test_delete_retains_newest_matching_snapshots(store):
    snapshots = cs.SnapshotManager(build_net(), store=store)
    assert snapshots.delete("step-*", keep=3) == []
    for name in ("step-8", "step-9", "best", "step-10", "step-11", "step-8", "a[1]", "a1"):
        snapshots.take(name)
    assert snapshots.delete("step-*", keep=5) == []
    assert snapshots.delete("step-*", keep=3) == ["step-9"]
    assert snapshots.delete("a[1]") == ["a[1]"]
    with raises_surgery_error("no snapshot 'bets'.*Did you mean best"):
        snapshots.delete("bets")
    with raises_surgery_error("no snapshot 'step-."):
        del snapshots["step-*"]
    with raises_surgery_error("0 or more"):
        snapshots.delete("*", keep=-1)
    assert snapshots.delete("*") == ["best", "step-10", "step-11", "step-8", "a1"]
    assert list(snapshots) == ["init"]


@pytest.fixture
def write_event(monkeypatch):
    """An event that blocks the writes of background threads until it is set."""
    write_event = threading.Event()
    write_rank_data = SnapshotStore.write_rank_data

    def write_after_event(*arguments, **options):
        assert threading.current_thread() is threading.main_thread() or write_event.wait(60)
        return write_rank_data(*arguments, **options)

    monkeypatch.setattr(SnapshotStore, "write_rank_data", write_after_event)
    yield write_event
    write_event.set()


def test_background_snapshot_is_isolated_from_later_training_steps(device, write_event):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store="store")
    for steps in (2, 4, 6):  # later snapshots reuse the staging buffers
        write_event.clear()
        expected = copy_state_dict(train_model(model, optimizer))
        snapshots.take("last", wait=False)
        train_model(model, optimizer)
        assert os.path.exists("store/last.snapshot.json") == (steps > 2)
        write_event.set()
        snapshots.restore("last")
        assert find_changed_names(model, expected) == []
        assert optimizer.state[model.head.bias]["step"] == steps


def test_background_snapshots_use_one_staging_buffer(write_event):
    model = nn.ParameterList([torch.zeros(2_000_000)])
    snapshots = cs.SnapshotManager(model, store="store")
    threading.Timer(0.2, write_event.set).start()
    tracemalloc.start()
    for step in range(1, 5):
        model[0].data.fill_(step)
        snapshots.take(f"step-{step}", wait=False)
    snapshots.wait()
    current_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert current_bytes < 1e6
    assert 8e6 < peak_bytes < 16e6
    assert [snapshots[f"step-{step}"]["0"].unique().item() for step in range(1, 5)] == [1, 2, 3, 4]


CALLS = {
    "wait": lambda snapshots: snapshots.wait(),
    "take": lambda snapshots: snapshots.take("b", wait=False),
    "restore": lambda snapshots: snapshots.restore(),
    "delete": lambda snapshots: snapshots.delete("*"),
    "temporary": lambda snapshots: snapshots.temporary().__enter__(),
    "list": list,
    "in": lambda snapshots: "a" in snapshots,
    "get": lambda snapshots: snapshots.get("a"),
}


@pytest.mark.parametrize("call", CALLS)
def test_background_error_is_raised_by_next_call(call):
    snapshots = cs.SnapshotManager(build_net(), store="store")
    os.rename("store/data", "away")
    pathlib.Path("store/data").touch()
    snapshots.take("a", wait=False)
    with raises_surgery_error('"a", taken with wait=False, was not stored.*Cannot write store'):
        CALLS[call](snapshots)
    os.unlink("store/data")
    os.rename("away", "store/data")
    snapshots.take("c", wait=False)
    assert list(snapshots) == ["init", "c"]


@pytest.mark.parametrize("exit_mode", ["", "raise KeyError", "fails"])
def test_background_snapshot_completes_at_process_exit(exit_mode):
    write_expression = "1 / 0" if exit_mode == "fails" else "write_rank_data(*arguments, **options)"
    script = f"""
import os, time, torch, ckptsurgeon as cs
from ckptsurgeon.snapshots.store.store import SnapshotStore
snapshots = cs.SnapshotManager(model := torch.nn.Linear(3000, 3000), store="store")
write_rank_data = SnapshotStore.write_rank_data
SnapshotStore.write_rank_data = lambda *arguments, **options: time.sleep(0.3) or {write_expression}
model.weight.data.fill_(7)
snapshots.take("last", wait=False)
{exit_mode.replace("fails", "")}
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    if exit_mode == "fails":
        assert 'The snapshot "last", taken with wait=False, was not stored' in result.stderr
    else:
        assert cs.open("store/last.snapshot.json")["weight"].unique() == 7
        assert exit_mode or not result.stderr


@for_each_backend
@pytest.mark.parametrize("copy_function", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_manager_restores_copied_model(store, copy_function):
    model = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 5), nn.Linear(5, 5000))
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=store)
    initial = copy_state_dict(model)
    trained = copy_state_dict(train_model(model, optimizer))
    snapshots.take("trained", wait=False)
    copied_model, copied_optimizer, copied_snapshots = copy_function((model, optimizer, snapshots))
    copied_snapshots.restore()
    assert_same_tensors(copied_model.state_dict(), initial)
    assert not copied_optimizer.state
    assert find_changed_names(model, trained) == []
    copied_snapshots.take("again")
    copied_snapshots.restore("trained")
    assert find_changed_names(copied_model, trained) == []
    assert copied_optimizer.state[copied_model[0].bias]["step"] == 2


def test_pickled_manager_stores_shared_tensors_once():
    model = nn.ParameterList(torch.randn(50_000) for _ in range(10))
    snapshots = cs.SnapshotManager(model)
    snapshots.take("same")
    assert len(pickle.dumps(snapshots)) < 2.1 * 10 * 200_000
