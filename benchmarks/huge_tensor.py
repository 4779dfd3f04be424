"""Every kind of edit on a single tensor of 3 GB, in unusual shapes and layouts, to show that memory stays flat.

It needs 25 GB of disk. With PYTHON_CPU_COUNT=8, the commands start as many threads as on a large machine.
"""

import math
import pathlib
import tempfile
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from file_cases import OUTPUT_OPTION
from file_inputs import save_random_adapter
from measure import (
    TIME_COLUMNS,
    format_megabytes,
    format_time_cells,
    measure_cli,
    measure_copy,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)
from safetensors.torch import save_file
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import ckptsurgeon as cs

ELEMENT_COUNT = 750_000_000
NAME = "l.weight"


def prepare_square(directory, element_count):
    side = math.isqrt(element_count) // 2 * 2
    weight = torch.rand(side, side)
    save_file({NAME: weight}, directory / "a.safetensors")
    save_file({NAME: weight[:-9, :-9].contiguous()}, directory / "smaller.safetensors")
    save_random_adapter({NAME: (side, side)}, directory / "adapter")
    cs.open(directory / "a.safetensors").snapshot("s", store=directory / "store")
    steps = [f"permute {NAME} 1,0", f"resize {NAME} {side + 9} --dim 1", f"pick {NAME} {side - 1}..0", "cast bf16"]
    (directory / "recipe.txt").write_text("\n".join(steps))
    yield from build_command_lines(
        "cast bf16",
        "merge a.safetensors",
        "average a.safetensors a.safetensors",
        "copy smaller.safetensors --on-mismatch overlap",
        "merge-lora adapter",
        "restore s --store store",
        f"pick {NAME} {side - 1}..0",
        f"pick {NAME} 0,5..9 --dim 1",
        f"pick {NAME} {side - 1}..0 --dim 1",
        f"resize {NAME} {side + 99}",
        f"resize {NAME} {side + 99} --dim 1",
        f"resize {NAME} 9 --dim 1",
        f"resize {NAME} {side + 99} --dim 1 --fill 0",
        f"resize {NAME} {side + 99} --fill kaiming_normal",
        f"permute {NAME} 1,0",
        f"split {NAME} 'l.{{x,y}}' --dim 1",
        f"reshape {NAME} -1,2",
        f"scale {NAME} 0.5",
        "apply -e 'duplicate l m' -e 'stack {l,m} l --dim 1'",
        f"apply -e 'reshape {NAME} -1,2' -e 'unstack l {{x,y}} --dim 1'",
        f"reinit --init {NAME} zeros",
        f"reinit --init {NAME} kaiming_uniform",
        f"reinit --init {NAME} normal",
        f"reinit --init {NAME} trunc_normal",
        f"reinit --init {NAME} eye",
        "apply -f recipe.txt",
    )
    yield "convert a.safetensors -o out.pth"
    yield "snapshot s a.safetensors --store out"
    yield "check a.safetensors"
    yield "inspect --stats a.safetensors"


def prepare_two_rows(directory, element_count):
    length = element_count // 2
    save_file({NAME: torch.rand(2, length)}, directory / "a.safetensors")
    save_random_adapter({NAME: (2, length)}, directory / "adapter", rank=1)
    return build_command_lines(
        f"resize {NAME} 3",
        f"resize {NAME} {length + 9} --dim 1",
        f"pick {NAME} {length - 1}..0 --dim 1",
        f"permute {NAME} 1,0",
        f"split {NAME} 'l.{{x,y}}' --dim 1",
        "merge-lora adapter",
    )


def prepare_two_columns(directory, element_count):
    save_file({NAME: torch.rand(element_count // 2, 2)}, directory / "a.safetensors")
    return build_command_lines(
        f"resize {NAME} 3 --dim 1",
        f"resize {NAME} {element_count // 2 + 9}",
        f"pick {NAME} 1 --dim 1",
        f"permute {NAME} 1,0",
    )


def prepare_one_dimension(directory, element_count):
    save_file({NAME: torch.rand(element_count)}, directory / "a.safetensors")
    return build_command_lines(f"pick {NAME} 9..{element_count - 1},0", f"resize {NAME} {element_count + 9}")


def prepare_stack_of_one(directory, element_count):
    side = math.isqrt(element_count)
    save_file({NAME: torch.rand(1, side, side)}, directory / "a.safetensors")
    return build_command_lines(
        f"permute {NAME} 0,2,1", f"resize {NAME} {side + 9} --dim 1", f"pick {NAME} 0,5..{side - 1} --dim 2"
    )


def prepare_two_halves(directory, element_count):
    save_file({f"l.{part}": torch.rand(1, element_count // 6, 3) for part in "xy"}, directory / "a.safetensors")
    return build_command_lines(f"concat 'l.{{x,y}}' {NAME} --dim 1", f"concat 'l.{{x,y}}' {NAME} --dim 2")


def prepare_transposed_view(directory, element_count):
    side = math.isqrt(element_count)
    weight = torch.rand(side, side)
    torch.save({NAME: weight.T}, directory / "a.pth")
    save_file({NAME: weight}, directory / "b.safetensors")
    yield from build_command_lines("convert", f"resize {NAME} {side + 9}", source="a.pth")
    yield "diff a.pth b.safetensors"
    yield "check a.pth"


def prepare_channels_last(directory, element_count):
    side = math.isqrt(element_count // 6)
    torch.save({NAME: torch.rand(2, side, side, 3).permute(0, 3, 1, 2)}, directory / "a.pth")
    yield from build_command_lines("convert", f"permute {NAME} 3,2,1,0", source="a.pth")
    yield "cast bf16 a.pth -o out.pth"


def prepare_two_rows_in_eight_shards(directory, element_count):
    width = element_count // 16
    shards = [torch.rand(2, width) for _ in range(8)]
    offsets = [(0, shard_index * width) for shard_index in range(8)]
    dcp.save({NAME: LocalShardsWrapper(shards, offsets)}, checkpoint_id=directory / "a.dcp", no_dist=True)
    return build_command_lines("convert", f"permute {NAME} 1,0", source="a.dcp")


def prepare_two_rows_with_adam(directory, element_count):
    weight = torch.rand(2, element_count // 2)
    optimizer = torch.optim.Adam([weight])
    optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": weight / 9, "exp_avg_sq": weight.square()}
    torch.save({"model": {NAME: weight}, "optimizer": optimizer.state_dict()}, directory / "a.pth")
    return [f"resize model.{NAME} {element_count // 2 + 9} --dim 1 a.pth -o out.pth"]


def build_command_lines(*steps, source="a.safetensors"):
    return [f"{step} {source} {OUTPUT_OPTION}" for step in steps]


# Each function writes its inputs, and returns the command lines to run on them.
INPUTS = [
    prepare_square,
    prepare_two_rows,
    prepare_two_columns,
    prepare_one_dimension,
    prepare_stack_of_one,
    prepare_two_halves,
    prepare_transposed_view,
    prepare_channels_last,
    prepare_two_rows_in_eight_shards,
    prepare_two_rows_with_adam,
]


def benchmark_huge_tensors(options):
    """Each command runs once, since its peak memory hardly varies."""
    torch_import = measure_script("import torch", options.directory)
    print(f"\nA random scheme needs torch, whose import alone takes {format_megabytes(torch_import.peak_bytes)}.")
    print_header("One tensor of 3 GB, against `cp` with `sync`", "input", "command", *TIME_COLUMNS, "peak memory")
    for prepare_input in INPUTS:
        label = prepare_input.__name__.removeprefix("prepare_").replace("_", " ")
        with tempfile.TemporaryDirectory(dir=options.directory) as temporary_directory:
            directory = pathlib.Path(temporary_directory)
            command_lines = [
                line for line in prepare_input(directory, ELEMENT_COUNT) if options.only in f"{label} {line}"
            ]
            if not command_lines:
                continue
            [baseline] = measure_interleaved(2, partial(measure_copy, "a.*", directory))
            for command_line in command_lines:
                result = measure_cli(command_line, directory)
                command = command_line.removesuffix(OUTPUT_OPTION).strip()
                print_row(
                    label, f"`{command}`", *format_time_cells(result, baseline), format_megabytes(result.peak_bytes)
                )
