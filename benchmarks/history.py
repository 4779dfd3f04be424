"""`history` against the script that a user would write, as whole processes on a warm cache."""

import pathlib
import tempfile
from functools import partial

import torch
from measure import (
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_memory_cells,
    format_time_cells,
    measure_cli,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)
from safetensors.torch import save_file

SCRIPT = """
import glob, re, torch
from safetensors.torch import load_file
previous = None
for path in sorted(glob.glob("run/step-*"), key=lambda path: int(re.search("[0-9]+", path)[0])):
    weights = torch.load(path, mmap=MMAP) if path.endswith(".pt") else load_file(path)
    weights = {name: tensor.float() for name, tensor in weights.items()}
    for name, tensor in weights.items():
        print(path, name, tensor.norm().item(), previous and (tensor - previous[name]).norm().item())
        if CHECK and not tensor.isfinite().all():
            print("not finite")
    previous = weights
"""
USUAL_SCRIPT = f"MMAP = False; CHECK = True{SCRIPT}"
TUNED_SCRIPT = f"MMAP = True; CHECK = False{SCRIPT}"  # a NaN shows in the norm
RUNS = {  # name -> the numbers of checkpoints and of layers, a layer's shape, the dtype and the suffix
    "12 checkpoints of 200 MB, float32, torch files": (12, 48, (1024, 1024), torch.float32, "pt"),
    "12 checkpoints of 200 MB, bf16, safetensors": (12, 24, (4096, 1024), torch.bfloat16, "safetensors"),
    "100 checkpoints of 200 layers of 16 kB, torch files": (100, 200, (64, 64), torch.float32, "pt"),
}


def save_run(directory, checkpoint_count, layer_count, shape, dtype, suffix):
    directory.mkdir()
    update = torch.randn(shape) / 1000
    weight = torch.randn(shape) / 50
    for step in range(checkpoint_count):
        weight += update
        weights = {f"layers.{index}.weight": weight.to(dtype, copy=True) for index in range(layer_count)}
        save = torch.save if suffix == "pt" else save_file
        save(weights, directory / f"step-{100 * step}.{suffix}")


def benchmark_history(options):
    print_header("`history` against a script", "run", *TIME_COLUMNS, "speedup over a tuned script", *MEMORY_COLUMNS)
    for name, settings in RUNS.items():
        if options.only not in name:
            continue
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            save_run(pathlib.Path(directory, "run"), *settings)
            result, baseline, tuned = measure_interleaved(
                options.repeats,
                partial(measure_cli, "history run", directory),
                partial(measure_script, USUAL_SCRIPT, directory),
                partial(measure_script, TUNED_SCRIPT, directory),
            )
        tuned_speedup = format_time_cells(result, tuned)[-1]
        print_row(name, *format_time_cells(result, baseline), tuned_speedup, *format_memory_cells(result, baseline))
