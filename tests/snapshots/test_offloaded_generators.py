"""`rng=True` restores the generator of the device on which an offloaded model runs."""

import pytest
import torch
from helpers import run_python
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.libraries.execution_devices import find_execution_devices

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("store", [None, "store"])
def test_rng_restore_repeats_dropout_of_model_captured_on_cpu(device, store):
    inputs = torch.ones(16, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).cpu()
    snapshots = cs.SnapshotManager(model, store=store)
    expected = model.to(device)(inputs)
    model.cpu()
    snapshots.restore(rng=True)
    assert torch.equal(model.to(device)(inputs), expected)


def test_execution_devices_are_read_from_nested_accelerate_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    module = nn.Identity()
    hooks.add_hook_to_module(module, hooks.AlignDevicesHook(execution_device="cpu"))
    hooks.add_hook_to_module(module, hooks.CpuOffload(execution_device="cuda:1"), append=True)
    assert list(find_execution_devices(module)) == [torch.device("cuda:1")]


def test_execution_devices_are_read_from_diffusers_group_offloading():
    hooks = pytest.importorskip("diffusers.hooks")
    model = nn.Sequential(nn.Linear(2, 2))
    hooks.apply_group_offloading(model, torch.device("cuda:1"), offload_type="leaf_level")
    assert set(find_execution_devices(model[0])) == {torch.device("cuda:1")}


@requires_cuda
def test_cuda_generator_is_recorded_before_first_offloaded_forward_pass():
    pytest.importorskip("accelerate")
    program = """
import accelerate, torch, ckptsurgeon as cs
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
cs.SnapshotManager(model)
assert not torch.cuda.is_initialized()
accelerate.cpu_offload(model, torch.device("cuda"))
snapshots = cs.SnapshotManager(model)
expected = model(torch.ones(16, 4))
snapshots.restore(rng=True)
assert torch.equal(model(torch.ones(16, 4)), expected)
"""
    run_python("-c", program)
