"""Special cases of calls on live models, in one process, against the usual idiom."""

import os
import pathlib
import re
from functools import partial

import models
import torch
import transformers
from measure import (
    TIME_COLUMNS,
    format_duration,
    format_megabytes,
    format_time_cells,
    measure_call,
    measure_interleaved,
    print_header,
    print_row,
)
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs


def compare_with_idiom(label, call, idiom, options):
    if options.only in label:
        result, baseline = measure_interleaved(
            3 * options.repeats, partial(measure_call, call), partial(measure_call, idiom)
        )
        print_row(label, *format_time_cells(result, baseline))


def compare_blends(model_name, model, options):
    snapshots = cs.SnapshotManager(model)
    saved_parameters = [parameter.detach().clone() for parameter in model.parameters()]

    @torch.no_grad()
    def blend_parameters(strength):
        for parameter, saved_parameter in zip(model.parameters(), saved_parameters, strict=True):
            parameter.lerp_(saved_parameter, strength)

    for strength in (0.5, 0.25):
        label = f"{model_name}: `restore(strength={strength})`"
        compare_with_idiom(
            label, partial(snapshots.restore, strength=strength), partial(blend_parameters, strength), options
        )


def benchmark_arithmetic(options):
    print_header("Arithmetic", "call", *TIME_COLUMNS)
    model = models.build_bert()
    path = options.directory / "live.safetensors"
    save_file(model.state_dict(), path)

    @torch.no_grad()
    def fill_parameters():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.02)
            else:
                parameter.zero_()

    compare_with_idiom(
        "BERT-base: `reinit`, against one fill a parameter", partial(cs.reinit, model), fill_parameters, options
    )
    compare_blends("BERT-base", model, options)
    model.bfloat16()
    compare_blends("BERT-base, bf16", model, options)
    label = "BERT-base, bf16: `load` of a float32 file"
    compare_with_idiom(label, partial(cs.load, model, path), lambda: model.load_state_dict(load_file(path)), options)


def benchmark_conversions(options):
    print_header("Mixtral, 1.7 GB, whose experts are fused on loading", "call", *TIME_COLUMNS)
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_local_experts": 16}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=8000, **sizes))
    directory = options.directory / "experts"
    model.save_pretrained(directory)

    def load_with_transformers(module_name):
        source = transformers.MixtralForCausalLM.from_pretrained(directory)
        model.get_submodule(module_name).load_state_dict(source.get_submodule(module_name).state_dict())

    for label, module_name in (("`load`", ""), ("`load` of one layer", "model.layers.1")):
        load = partial(cs.load, model, directory, only=module_name or None)
        compare_with_idiom(label, load, partial(load_with_transformers, module_name), options)


def read_process_counter(file_name, counter_name):
    text = pathlib.Path("/proc/self", file_name).read_text()
    return int(re.search(rf"{counter_name}:\s*([0-9]+)", text)[1])


def benchmark_load_footprint(options):
    """Linux only: it reads the kernel's counters for this process."""
    model = models.build_bert()
    path = options.directory / "cold.pth"
    cs.open(model).save(path, overwrite=True)
    print_header("`load` of BERT-base from a cold .pth", "selection", "tensors", "read from disk", "extra memory")
    for label, only, dtype in [
        ("one layer", "encoder.layer.5", torch.float32),
        ("all", None, torch.float32),
        ("all, into bf16", None, torch.bfloat16),
    ]:
        checkpoint = cs.open(path)
        written_names = cs.load(model.to(dtype), path, only=only).written
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident size
        read_bytes_before = read_process_counter("io", "read_bytes")
        resident_kilobytes = read_process_counter("status", "VmRSS")
        cs.load(model, path, only=only)
        read_bytes = read_process_counter("io", "read_bytes") - read_bytes_before
        extra_bytes = 1024 * (read_process_counter("status", "VmHWM") - resident_kilobytes)
        tensor_bytes = sum(checkpoint[name].nbytes for name in written_names)
        print_row(label, *map(format_megabytes, (tensor_bytes, read_bytes, extra_bytes)))


def get_scaling_cases(tensor_count, directory):
    def build_state_dict(prefix, list_name):
        return {
            f"{prefix}.{index // 100}.{list_name}.{index % 100}.weight": torch.ones(2) for index in range(tensor_count)
        }

    safetensors_path = directory / f"{tensor_count}.safetensors"
    torch_path = directory / f"{tensor_count}.pth"
    save_file(build_state_dict("model.layers", "experts"), safetensors_path)
    checkpoint = cs.open(safetensors_path)
    checkpoint.save(torch_path, overwrite=True)
    prefixed = cs.open(build_state_dict("net.layers", "experts"))
    renamed = cs.open(build_state_dict("blocks", "moe"))
    return {
        "open .pth": lambda: cs.open(torch_path),
        "select and rename": lambda: (
            cs.open(safetensors_path).drop("*.experts.-1").rename("model.layers.{i}", "h.{i+1}")
        ),
        "match a prefix, and report": lambda: str(
            checkpoint.copy_from(prefixed).save(directory / "x.pth", dry_run=True)
        ),
        "`match`": lambda: checkpoint.match(renamed),
        "`inspect`": lambda: str(checkpoint.inspect()),
    }


def benchmark_scaling(options):
    print_header("Many tensors", "job", "10,000", "100,000", "factor")
    small_cases = get_scaling_cases(10_000, options.directory)
    large_cases = get_scaling_cases(100_000, options.directory)
    for label in small_cases:
        small, large = measure_interleaved(
            2, partial(measure_call, small_cases[label]), partial(measure_call, large_cases[label])
        )
        print_row(
            label,
            format_duration(small.seconds),
            format_duration(large.seconds),
            f"{large.seconds / small.seconds:.1f}",
        )
