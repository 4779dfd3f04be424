"""Every call on a live model, against the usual idiom, on models of very different sizes.

Each `iter_*_cases` function yields a label, the call, and the idiom.
"""

import copy
import itertools
import os
import shutil
from collections import defaultdict
from functools import partial

import models
import torch
from measure import format_duration, measure_call, measure_interleaved, print_header, print_row
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs

MODELS = {  # name -> the factory, the name of one layer, and whether the model has Adam's state
    "RL network, Adam": (models.build_rl_network, "2", True),
    "2,500 small `Linear`s": (models.build_small_linears, "7", False),
    "ResNet-50": (models.build_resnet, "embedder.embedder.convolution", False),
    "BERT-base, Adam": (models.build_bert, "pooler.dense", True),
    "Llama 0.9B, bf16": (models.build_llama, "model.layers.3.mlp.up_proj", False),
}
SECONDS_PER_CASE = 2


def iter_snapshot_cases(model, layer_name, optimizer, directory):
    counter = itertools.count()
    layer = model.get_submodule(layer_name)
    optimizer_state = optimizer.state if optimizer else {}

    def get_state():
        return model.state_dict(), optimizer and optimizer.state_dict()

    def copy_state():
        return copy.deepcopy(get_state())

    def load_state(state):
        model_state_dict, optimizer_state_dict = state
        model.load_state_dict(model_state_dict)
        if optimizer:  # it aliases the tensors, so without a copy the next step would change the saved state
            optimizer.load_state_dict(copy.deepcopy(optimizer_state_dict))

    def change_all_and_call(function):
        tensors = list(model.parameters())
        for parameter_state in optimizer_state.values():
            tensors += [tensor for tensor in parameter_state.values() if tensor.ndim]
        for tensor in tensors:
            tensor.detach().view(-1)[0] = next(counter) % 128 / 128
        return function()

    def enter_temporary():
        with snapshots.temporary():
            pass

    def save_and_sync():
        with open(directory / f"{next(counter)}.pth", "wb") as file:
            torch.save(get_state(), file)
            file.flush()
            os.fsync(file.fileno())

    create_manager = partial(cs.SnapshotManager, model, optimizer=optimizer)
    snapshots = create_manager()
    stored_snapshots = create_manager(store=directory / "store")
    take_again = partial(snapshots.take, "again")
    saved_state = copy_state()
    saved_layer = copy.deepcopy(layer.state_dict())
    path = directory / "state.pth"
    torch.save(saved_state, path)
    yield "first snapshot", create_manager, copy_state
    yield "`take`, nothing changed", take_again, copy_state
    yield "`take`, all changed", partial(change_all_and_call, take_again), partial(change_all_and_call, copy_state)
    yield "`restore`", snapshots.restore, lambda: load_state(saved_state)
    yield "`restore` of a layer", lambda: snapshots.restore(only=layer_name), lambda: layer.load_state_dict(saved_layer)
    yield "`temporary`", enter_temporary, lambda: load_state(copy_state())
    yield "snapshot to a store", lambda: create_manager(store=directory / str(next(counter))), save_and_sync
    yield "`restore` from a store", stored_snapshots.restore, lambda: load_state(torch.load(path, mmap=True))


def iter_load_cases(model, layer_name, optimizer, directory):
    source = copy.deepcopy(model)
    safetensors_path = directory / "weights.safetensors"
    torch_path = directory / "weights.pth"
    save_file(source.state_dict(), safetensors_path)
    torch.save(source.state_dict(), torch_path)

    def zip_tensors():
        return zip(model.state_dict().values(), source.state_dict().values(), strict=True)

    def blend_tensors():
        for destination_tensor, source_tensor in zip_tensors():
            if destination_tensor.is_floating_point():
                destination_tensor.lerp_(source_tensor, 0.25)

    def compute_distances():
        changed = [(a.flatten(), b.flatten()) for b, a in zip_tensors() if not torch.equal(a, b)]
        return [((b - a).abs().max(), (b - a).norm() / a.norm(), torch.cosine_similarity(a, b, 0)) for a, b in changed]

    def save_and_sync():
        save_file(model.state_dict(), safetensors_path)
        with open(safetensors_path) as file:
            os.fsync(file.fileno())

    load = partial(cs.load, model)
    yield (
        "`load` of safetensors",
        partial(load, safetensors_path),
        lambda: model.load_state_dict(load_file(safetensors_path)),
    )
    yield (
        "`load` of a .pth",
        partial(load, torch_path),
        lambda: model.load_state_dict(torch.load(torch_path, mmap=True)),
    )
    yield "`load` of a model", partial(load, source), lambda: model.load_state_dict(source.state_dict())
    yield "`load` of a model, `strength=0.25`", partial(load, source, strength=0.25), blend_tensors
    for parameter in source.parameters():
        parameter.detach().add_(0.01)
    yield "`diff`", lambda: cs.diff(source, model), compute_distances
    yield "`open` and `save`", lambda: cs.open(model).save(safetensors_path, overwrite=True), save_and_sync


def iter_reinit_cases(model, layer_name, optimizer, directory):
    rows = torch.arange(0, 16, 4)
    layer = model.get_submodule(layer_name)
    state_keys = ("exp_avg", "exp_avg_sq") if optimizer else ()

    def fill_normal():
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.02)

    def reset_module(module):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if hasattr(model, "_init_weights"):
            model._init_weights(module)  # noqa: SLF001

    @torch.no_grad()
    def shrink_and_perturb():
        for parameter in model.parameters():
            parameter.lerp_(torch.empty_like(parameter).normal_(std=0.02), 0.25)

    @torch.no_grad()
    def reset_rows():
        for parameter in layer.parameters():
            parameter[rows] = torch.empty_like(parameter).normal_(std=0.02)[rows]
            for key in state_keys:
                optimizer.state[parameter][key][rows] = 0

    reinit_normal = partial(cs.reinit, model, init="normal(std=0.02)")
    yield "`reinit`", lambda: cs.reinit(model), lambda: model.apply(reset_module)
    yield "`reinit` with a scheme", reinit_normal, fill_normal
    yield "`reinit`, `strength=0.25`", lambda: reinit_normal(strength=0.25), shrink_and_perturb
    yield "`reinit`, `rows` of a layer", lambda: reinit_normal(layer_name, rows=rows, optimizer=optimizer), reset_rows


def measure_case(call, idiom):
    """Return the table cell of one case: the speedup, and the call's time."""
    measure_functions = [partial(measure_call, function, collect_garbage=False) for function in (call, idiom)]
    warmup_seconds = sum(measure().seconds for measure in measure_functions)
    repeat_count = max(2, min(50, int(SECONDS_PER_CASE / warmup_seconds)))
    result, baseline = measure_interleaved(repeat_count, *measure_functions)
    return f"{baseline.seconds / result.seconds:.2f} ({format_duration(result.seconds)})"


def benchmark_live_calls(options):
    model_names = [name for name in MODELS if options.model in name]
    cells_by_label = defaultdict(list)
    directory = options.directory / "calls"
    for model_name in model_names:
        build_model, layer_name, has_adam = MODELS[model_name]
        model = build_model()
        optimizer = models.build_stepped_adam(model) if has_adam else None
        for iter_cases in (iter_snapshot_cases, iter_load_cases, iter_reinit_cases):
            directory.mkdir()
            for label, call, idiom in iter_cases(model, layer_name, optimizer, directory):
                if options.only in label:
                    cells_by_label[label].append(measure_case(call, idiom))
            shutil.rmtree(directory)
    print_header("Every live call: the speedup over the idiom, and the call's time", "call", *model_names)
    for label, cells in cells_by_label.items():
        print_row(label, *cells)
