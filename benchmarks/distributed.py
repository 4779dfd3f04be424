"""Checkpoints of multi-GPU runs, against the converters of the libraries that write them."""

import importlib.util
import math
import os
import sys
from collections import OrderedDict
from functools import partial

import torch
from file_cases import LOAD_A
from file_inputs import create_inputs
from files import compare_with_scripts
from measure import (
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_memory_cells,
    format_time_cells,
    measure_cli,
    measure_interleaved,
    measure_process,
    print_header,
    print_row,
)
from safetensors.torch import load_file

import ckptsurgeon as cs

RANK_COUNT = 6  # so that many tensors need padding
DCP_CAST_SCRIPT = """
import torch.distributed.checkpoint as dcp
metadata = dcp.FileSystemReader('dcp').read_metadata().state_dict_metadata
a = {k: torch.empty(v.size, dtype=torch.bfloat16) for k, v in metadata.items()}
dcp.load(a, checkpoint_id='dcp')
dcp.save(a, checkpoint_id='out')
"""
DCP_CASES = {
    "`convert` to DCP": (
        "convert a.safetensors --format dcp -o out",
        LOAD_A + "import torch.distributed.checkpoint as dcp; dcp.save(a, checkpoint_id='out')",
    ),
    "`cast bf16`, DCP to DCP": ("cast bf16 dcp --format dcp -o out", DCP_CAST_SCRIPT),
}


def partition_vector(vector):
    partition_size = math.ceil(len(vector) / RANK_COUNT)
    padding = RANK_COUNT * partition_size - len(vector)
    return torch.nn.functional.pad(vector, (0, padding)).view(RANK_COUNT, partition_size)


def save_zero_checkpoint(weights, stage, directory):
    """Write DeepSpeed's layout, without Adam's state, which no converter reads."""
    step_directory = directory / "global_step1"
    step_directory.mkdir(parents=True)
    (directory / "latest").write_text(step_directory.name)
    vectors = [weight.flatten() for weight in weights.values()]
    if stage == 3:
        partitions = torch.cat([partition_vector(vector) for vector in vectors], 1)
        partition_key = "fp32_flat_groups"
        module_state = {name: torch.empty(0) for name in weights}
        model_file_prefixes = [f"zero_pp_rank_{rank}_" for rank in range(RANK_COUNT)]
    else:
        partitions = partition_vector(torch.cat(vectors))
        partition_key = "single_partition_of_fp32_groups"
        module_state = {name: weight.bfloat16() for name, weight in weights.items()}
        model_file_prefixes = [""]
    model_state = {
        "module": module_state,
        "param_shapes": [OrderedDict((name, weight.shape) for name, weight in weights.items())],
        "buffer_names": [],
        "shared_params": {},
    }
    for prefix in model_file_prefixes:
        torch.save(model_state, step_directory / f"{prefix}mp_rank_00_model_states.pt")
    for rank, partition in enumerate(partitions):
        optimizer_state = {"zero_stage": stage, "partition_count": RANK_COUNT, partition_key: [partition.clone()]}
        path = step_directory / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": optimizer_state}, path)


def benchmark_distributed_formats(options):
    create_inputs(options.directory)
    compare_with_scripts("DCP, 1.6 GB", DCP_CASES, options, options.directory)
    if not importlib.util.find_spec("deepspeed"):
        print("\nThe table for ZeRO needs `pip install deepspeed`.")
        return
    os.environ["DS_ACCELERATOR"] = "cpu"
    print_header(f"ZeRO to safetensors, 1.6 GB on {RANK_COUNT} ranks", "stage", *TIME_COLUMNS, *MEMORY_COLUMNS)
    for stage in (2, 3):
        directory = options.directory / f"zero{stage}"
        if not directory.exists():
            save_zero_checkpoint(load_file(options.directory / "a.safetensors"), stage, directory)
        assert not cs.diff(directory, options.directory / "a.pth")
        converter = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", directory, "out", "--safe_serialization"]
        result, baseline = measure_interleaved(
            options.repeats,
            partial(measure_cli, f"convert {directory.name} -o out.safetensors", options.directory),
            partial(measure_process, converter, options.directory),
        )
        print_row(stage, *format_time_cells(result, baseline), *format_memory_cells(result, baseline))
