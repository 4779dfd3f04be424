"""Times ckptsurgeon against the usual script or idiom, interleaved, and prints tables of speedups and peak memory."""

import argparse
import pathlib
import tempfile

import calls
import commands
import comparing
import compressed_snapshots
import config_axes
import dequantization
import distributed
import extraction
import files
import gpu
import history
import huge_tensor
import live
import long_runs
import measure
import merges
import porting
import remote
import vocabulary

GROUPS = {
    "files": files.benchmark_main_commands,
    "others": files.benchmark_other_commands,
    "restacking": files.benchmark_restacking,
    "large": files.benchmark_large_model,
    "huge": huge_tensor.benchmark_huge_tensors,
    "merges": merges.benchmark_merge_methods,
    "history": history.benchmark_history,
    "axes": config_axes.benchmark_config_axes,
    "vocabulary": vocabulary.benchmark_vocabulary_edits,
    "extraction": extraction.benchmark_lora_extraction,
    "dequantize": dequantization.benchmark_dequantization,
    "distributed": distributed.benchmark_distributed_formats,
    "remote": remote.benchmark_remote_files,
    "porting": porting.benchmark_activation_matching,
    "comparing": comparing.benchmark_comparisons,
    "compression": compressed_snapshots.benchmark_compression,
    "calls": calls.benchmark_live_calls,
    "arithmetic": live.benchmark_arithmetic,
    "commands": commands.benchmark_commands,
    "conversions": live.benchmark_conversions,
    "gpu": gpu.benchmark_accelerator,
    "runs": long_runs.benchmark_long_runs,
    "footprint": live.benchmark_load_footprint,
    "scaling": live.benchmark_scaling,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default. large needs 35 GB of disk"
)
parser.add_argument("--directory", type=pathlib.Path, help="caches the inputs between runs")
parser.add_argument(
    "--shared-blocks", type=pathlib.Path, metavar="DIR", help="a directory on XFS or Btrfs, to measure block sharing"
)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--only", default="", help="run only the cases whose name contains this text")
parser.add_argument("--model", default="", help="in calls and commands, only the models whose name contains this text")
parser.add_argument("--device", default="cuda", help="for gpu, which is skipped if there is no such device")
parser.add_argument("--layers", type=int, default=24, help="for gpu; 24 layers have 3B parameters")
options = parser.parse_args()

measure.compile_package()
with tempfile.TemporaryDirectory() as temporary_directory:
    options.directory = (options.directory or pathlib.Path(temporary_directory)).absolute()
    options.directory.mkdir(exist_ok=True)
    default_groups = [] if options.shared_blocks else GROUPS
    for group in options.groups or default_groups:
        GROUPS[group](options)
    if options.shared_blocks:
        files.benchmark_shared_blocks(options)
