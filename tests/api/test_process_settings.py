"""The library does not change the settings of the user's process."""

import gc

import pytest
import torch
from helpers import build_net, raises_surgery_error
from torch import nn

import ckptsurgeon as cs


def test_garbage_collector_is_enabled_during_user_code():
    gc_states_by_hook = {}

    def build_recorder(hook_name):
        return lambda *_: gc_states_by_hook.setdefault(hook_name, set()).add(gc.isenabled())

    class Layer(nn.Linear):
        reset_parameters = build_recorder("reset_parameters")
        get_extra_state = build_recorder("get_extra_state")
        set_extra_state = build_recorder("set_extra_state")

    class Scheduler:
        state_dict = build_recorder("state_dict")
        load_state_dict = build_recorder("load_state_dict")

    model = nn.Sequential(Layer(2, 2), nn.BatchNorm1d(2))
    gc_states_by_hook.clear()
    cs.reinit(model, "1", init=lambda module: build_recorder("init")() or nn.init.ones_(model[1].bias))
    with raises_surgery_error("covers"):
        cs.reinit(model)
    cs.SnapshotManager(model, also=[Scheduler()], store="store").restore()
    for path in ("a.pth", "a.safetensors", "directory/"):
        cs.open(build_net()).save(path, progress=build_recorder("progress"))
    assert len(gc_states_by_hook) == 7, gc_states_by_hook
    assert all(states == {True} for states in gc_states_by_hook.values()), gc_states_by_hook


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collector_state_is_restored(enabled):
    torch.save(build_net().state_dict(), "a.pth")
    (gc.enable if enabled else gc.disable)()
    try:
        cs.load(build_net(), "a.pth")
        with raises_surgery_error("stores only plain tensors"):
            cs.open({"epoch": 1, "w": torch.ones(1)}).save("b.safetensors")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("scheme", ["orthogonal", "sparse(0.5)"])
def test_reinit_does_not_set_torch_thread_count(scheme, monkeypatch):
    calls = []
    before = torch.__config__.parallel_info()
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    assert cs.reinit(nn.Sequential(*(nn.Linear(300, 300) for _ in range(4))), init=scheme).written
    assert calls == []
    assert torch.__config__.parallel_info() == before
