"""The merge methods against `mergekit-pytorch`, as whole processes on a warm cache.

mergekit is found on PATH, or through CKPTSURGEON_MERGEKIT. Without it, only ckptsurgeon is timed.
"""

import json
import os
import shlex
import shutil
from functools import cache, partial

import torch
from huggingface_hub import hf_hub_download
from measure import (
    format_duration,
    format_megabytes,
    measure_cli,
    measure_interleaved,
    measure_process,
    measure_script,
    print_header,
    print_row,
)
from safetensors.torch import load_file, save_file

MERGEKIT = os.environ.get("CKPTSURGEON_MERGEKIT") or shutil.which("mergekit-pytorch")
DENSITY = 0.5
METHODS = ("slerp", "dare-ties", "ties")


@cache
def load_bart():
    return load_file(hf_hub_download("facebook/bart-large-cnn", "model.safetensors"))


def build_one_tensor():
    return {"w": torch.randn(20_000, 10_000) / 50}


def build_small_tensors():
    return {f"{index}.w": torch.randn(64, 64) / 50 for index in range(5000)}


INPUTS = {  # name -> the base's factory, the dtype, and the number of fine-tunes
    "BART, bf16": (load_bart, torch.bfloat16, 2),
    "BART, float32": (load_bart, torch.float32, 2),
    "BART, bf16, five fine-tunes": (load_bart, torch.bfloat16, 5),
    "one tensor of 200M, bf16": (build_one_tensor, torch.bfloat16, 2),
    "5,000 tensors of 4,096, bf16": (build_small_tensors, torch.bfloat16, 2),
}


def perturb_weight(weight):
    """Add noise of 1% to 10% of the weight's RMS, uneven across rows, so that slerp takes both of its branches."""
    relative_std = 10 ** torch.empty(()).uniform_(-2, -1)
    row_scales = torch.empty(*weight.shape[:-1], 1).exponential_() / 2**0.5
    return torch.randn_like(weight).mul_(relative_std * weight.square().mean().sqrt() * row_scales).add_(weight)


def create_inputs(directory, build_base, dtype, finetune_count):
    """Return the paths of the base and its fine-tunes. Existing files are reused."""
    stem = f"{build_base.__name__}-{str(dtype).removeprefix('torch.')}"
    paths = [directory / f"{stem}-{index}.safetensors" for index in range(1 + finetune_count)]
    for index, path in enumerate(paths):
        if path.exists():
            continue
        torch.manual_seed(0)
        weights = build_base()
        torch.manual_seed(index)
        if index > 0:
            weights = {name: perturb_weight(weight) for name, weight in weights.items()}
        save_file({name: weight.to(dtype) for name, weight in weights.items()}, path)
    return [str(path) for path in paths]


def build_case(method, base, finetunes):
    """Return the command line, the same job as a Python script, and mergekit's recipe."""
    if method == "slerp":
        command = "merge"
        files = [finetunes[1], finetunes[0]]
        arguments = {"method": method, "weight": 0.5}
        models = [{"model": path} for path in finetunes]
        recipe = {"base_model": finetunes[0], "models": models, "parameters": {"t": 0.5}}
    else:
        command = "average"
        files = finetunes
        arguments = {"method": method, "base": base, "density": DENSITY}
        if "dare" in method:
            arguments["seed"] = 0
        models = [{"model": path, "parameters": {"weight": 1, "density": DENSITY}} for path in finetunes]
        recipe = {"base_model": base, "models": models}
    flags = [f"--{name}={value}" for name, value in arguments.items()]
    command_line = shlex.join([command, *files, *flags, "-o", "out.safetensors"])
    call = f"cs.open({finetunes[0]!r}).{command}(*{finetunes[1:]}, **{arguments}).save('out.safetensors')"
    return command_line, f"import ckptsurgeon as cs; {call}", recipe | {"merge_method": method.replace("-", "_")}


def measure_case(command_line, script, recipe, options):
    """Return the cells of one table row."""
    measure_functions = [
        partial(measure_cli, command_line, options.directory),
        partial(measure_script, script, options.directory),
    ]
    if MERGEKIT:
        (options.directory / "recipe.yml").write_text(json.dumps(recipe))
        measure_functions.append(
            partial(measure_process, [MERGEKIT, "recipe.yml", "out", "--quiet"], options.directory)
        )
    cli_result, api_result, *baselines = measure_interleaved(options.repeats, *measure_functions)
    peak_bytes = max(cli_result.peak_bytes, api_result.peak_bytes)
    cells = [format_duration(cli_result.seconds), format_duration(api_result.seconds), format_megabytes(peak_bytes)]
    for baseline in baselines:
        speedup = baseline.seconds / cli_result.seconds
        cells += [format_duration(baseline.seconds), format_megabytes(baseline.peak_bytes), f"{speedup:.2f}"]
    return cells


def benchmark_merge_methods(options):
    print_header("Merge methods", "case", "command", "Python", "peak memory", "mergekit", "its peak", "speedup")
    for input_name, (build_base, dtype, finetune_count) in INPUTS.items():
        for method in METHODS:
            label = f"{input_name}: {method}"
            if options.only not in label or (method == "slerp" and finetune_count > 2):
                continue
            base, *finetunes = create_inputs(options.directory, build_base, dtype, finetune_count)
            print_row(label, *measure_case(*build_case(method, base, finetunes), options))
