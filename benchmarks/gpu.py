"""Calls on a bf16 model on an accelerator, with the device memory that they need.

fastsafetensors and runai-model-streamer are further baselines if they are installed.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import models
import torch
from measure import (
    TIME_COLUMNS,
    Measurement,
    format_megabytes,
    format_time_cells,
    measure_call,
    measure_interleaved,
    print_header,
    print_row,
)
from safetensors.torch import load_file, save_file
lazy from fastsafetensors import fastsafe_open
lazy from runai_model_streamer import SafetensorsStreamer

import ckptsurgeon as cs


class Case(NamedTuple):
    label: str
    call: Callable
    baselines: list[Callable]
    allocates_snapshot: bool = False  # on the device, where it does not count as extra memory


def load_with_safetensors(model, path, device):
    model.load_state_dict(load_file(path, device=str(device)))


def load_with_fastsafetensors(model, path, device):
    with fastsafe_open([str(path)], nogds=True, device=str(device)) as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def load_with_streamer(model, path, device):
    state_dict = model.state_dict()
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        for name, tensor in streamer.get_tensors():
            state_dict[name].copy_(tensor)


LOADERS = {
    "safetensors": load_with_safetensors,
    "fastsafetensors": load_with_fastsafetensors,
    "runai_model_streamer": load_with_streamer,
}


def copy_state_dict(model, device):
    return {name: tensor.to(device, copy=True) for name, tensor in model.state_dict().items()}


def iter_load_cases(model, device, directory):
    safetensors_path = directory / "gpu.safetensors"
    torch_path = directory / "gpu.pth"
    save_file(copy_state_dict(model, "cpu"), safetensors_path)
    torch.save(copy_state_dict(model, "cpu"), torch_path)
    loaders = [loader for package, loader in LOADERS.items() if importlib.util.find_spec(package)]
    baselines = [partial(loader, model, safetensors_path, device) for loader in loaders]
    yield Case("`load` of safetensors", partial(cs.load, model, safetensors_path), baselines)
    baselines = [lambda: model.load_state_dict(torch.load(torch_path, mmap=True))]
    yield Case("`load` of a .pth", partial(cs.load, model, torch_path), baselines)


def iter_snapshot_cases(model, snapshot_device):
    def change_all_and_call(function):
        for tensor in model.state_dict().values():
            tensor.view(-1)[:4096].normal_(std=0.02)
        return function()

    is_on_device = snapshot_device != "cpu"
    create_manager = partial(cs.SnapshotManager, model, device=snapshot_device)
    copy_state = partial(copy_state_dict, model, snapshot_device)
    saved_state = copy_state()
    snapshots = create_manager()
    take_again = partial(change_all_and_call, partial(snapshots.take, "last"))
    yield Case(f"first snapshot, on {snapshot_device}", create_manager, [copy_state], is_on_device)
    yield Case(
        f"later take, on {snapshot_device}", take_again, [partial(change_all_and_call, copy_state)], is_on_device
    )
    yield Case(f"`restore`, from {snapshot_device}", snapshots.restore, [partial(model.load_state_dict, saved_state)])


def iter_arithmetic_cases(model, device):
    saved_state = copy_state_dict(model, device)
    snapshots = cs.SnapshotManager(model, device=device)
    tensor_pairs = list(zip(model.state_dict().values(), saved_state.values(), strict=True))

    def blend_tensors():
        for tensor, saved_tensor in tensor_pairs:
            tensor.lerp_(saved_tensor, 0.25)

    def compare_tensors():
        return [torch.equal(tensor, saved_tensor) for tensor, saved_tensor in tensor_pairs]

    def fill_tensors():
        for tensor, _ in tensor_pairs:
            tensor.normal_(std=0.02)

    yield Case("`restore(strength=0.25)`", partial(snapshots.restore, strength=0.25), [blend_tensors])
    model.load_state_dict(saved_state)
    yield Case("`diff`, nothing changed", partial(cs.diff, saved_state, model), [compare_tensors])
    yield Case("`reinit`", partial(cs.reinit, model), [fill_tensors])


def iter_cases(model, device, directory):
    yield from iter_load_cases(model, device, directory)
    yield from iter_snapshot_cases(model, "cpu")
    yield from iter_snapshot_cases(model, device)
    yield from iter_arithmetic_cases(model, device)


def measure_on_device(function):
    """Time `function` until the device is idle. The peak is the device memory that the call adds."""
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    allocated_before = torch.accelerator.memory_allocated()
    result = measure_call(lambda: (function(), torch.accelerator.synchronize()))
    return Measurement(result.seconds, torch.accelerator.max_memory_allocated() - allocated_before)


def benchmark_accelerator(options):
    device = torch.device(options.device, 0)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        print(f"\nThere is no {options.device} device, so the group gpu is skipped.")
        return
    with device:
        model = models.build_llama(options.layers, width=3072, vocabulary_size=options.layers * 4000)
    model_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    print_header(f"{format_megabytes(model_bytes)} of bf16 on {device}", "call", *TIME_COLUMNS, "extra device memory")
    for case in iter_cases(model, device, options.directory):
        if options.only in case.label:
            measure_functions = [partial(measure_on_device, function) for function in (case.call, *case.baselines)]
            result, *baselines = measure_interleaved(3, *measure_functions)
            snapshot_bytes = model_bytes if case.allocates_snapshot else 0
            extra_bytes = max(0, result.peak_bytes - snapshot_bytes)
            print_row(case.label, *format_time_cells(result, min(baselines)), format_megabytes(extra_bytes))
