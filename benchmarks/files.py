"""File commands, as whole processes on a warm cache, against the shortest good script or a plain copy."""

import os
import pathlib
import shlex
import shutil
import subprocess
import tempfile
from functools import partial

from file_cases import LAYER, MAIN_CASES, OTHER_CASES, OUTPUT_OPTION, PRELUDE
from file_inputs import create_inputs, save_sharded_copies
from measure import (
    CLI_PATH,
    MEMORY_COLUMNS,
    TIME_COLUMNS,
    format_duration,
    format_megabytes,
    format_memory_cells,
    format_time_cells,
    measure_cli,
    measure_copy,
    measure_interleaved,
    measure_script,
    print_header,
    print_row,
)

import ckptsurgeon as cs


def compare_with_scripts(title, cases, options, directory):
    print_header(title, "command", *TIME_COLUMNS, *MEMORY_COLUMNS)
    for label, (command_line, script) in cases.items():
        if options.only in label:
            result, baseline = measure_interleaved(
                options.repeats,
                partial(measure_cli, command_line, directory),
                partial(measure_script, PRELUDE + script, directory),
            )
            print_row(label, *format_time_cells(result, baseline), *format_memory_cells(result, baseline))


def compare_with_copy(title, command_lines, source, options):
    print_header(f"{title}, against `cp` with `sync`", "command", *TIME_COLUMNS, "peak memory")
    for label, command_line in command_lines.items():
        if options.only in label:
            result, baseline = measure_interleaved(
                options.repeats,
                partial(measure_cli, command_line, options.directory),
                partial(measure_copy, source, options.directory),
            )
            print_row(label, *format_time_cells(result, baseline), format_megabytes(result.peak_bytes))


def benchmark_main_commands(options):
    create_inputs(options.directory)
    compare_with_scripts("facebook/bart-large-cnn, 1.6 GB", MAIN_CASES, options, options.directory)
    command_lines = {label: line for label, (line, _) in MAIN_CASES.items() if line.startswith(("rename", "convert"))}
    compare_with_copy("The same", command_lines, "a.safetensors", options)
    [help_result] = measure_interleaved(10, partial(measure_cli, "--help", options.directory))
    print(f"\n`--help` takes {format_duration(help_result.seconds)}.")


def benchmark_other_commands(options):
    create_inputs(options.directory)
    compare_with_scripts("The other commands", OTHER_CASES, options, options.directory)


def benchmark_restacking(options):
    """Each output is as large as the input."""
    create_inputs(options.directory)
    steps = {
        "`layers`": "layers model.encoder.layers 6..11,0..2,0..2",
        "`duplicate`": "apply -e 'drop model.encoder.layers.{6..11}' -e 'duplicate *.encoder.layers *.encoder.more'",
        "`stack`": "stack '*.layers.{0..11}' '*.layers'",
        "`stack`, last dimension": "stack '*.layers.{0..11}' '*.layers' --dim -1",
        "`unstack`": "unstack '*.fc2.weight' '*.fc2.{0..1023}'",
        "`reshape`": "reshape '*.weight' -1,64",
        "`scale`": "scale '*' 0.5",
        "`nest`": "nest state_dict",
    }
    for source, output in (("a.safetensors", "out.safetensors"), ("a.pth", "out.pth")):
        command_lines = {label: f"{step} {source} -o {output}" for label, step in steps.items()}
        compare_with_copy(f"Restacking {source}", command_lines, source, options)


def benchmark_large_model(options):
    create_inputs(options.directory)
    save_sharded_copies(options.directory / "a.safetensors", options.directory / "sharded", shard_count=10)
    command_lines = {
        "`rename`": "rename model '' sharded -o out/",
        "`convert` to .pth": "convert sharded -o out.pth",
        "`cast bf16`": "cast bf16 sharded -o out/",
        "`merge`": "merge sharded sharded -o out/",
        "`diff`": "diff sharded sharded",
        "`inspect`": "inspect sharded",
    }
    compare_with_copy("16 GB in ten shards", command_lines, "sharded", options)
    shutil.rmtree(options.directory / "sharded")


def measure_allocated_bytes(command_line, directory):
    os.sync()
    used_before = shutil.disk_usage(directory).used
    subprocess.run([CLI_PATH, *shlex.split(command_line)], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return shutil.disk_usage(directory).used - used_before


def benchmark_shared_blocks(options):
    create_inputs(options.directory)
    _, restore_script = OTHER_CASES["`restore` of a layer"]
    cases = {
        "`rename`": MAIN_CASES["`rename`, safetensors"],
        **{label: case for label, case in OTHER_CASES.items() if "a layer" in label},
        "`restore` from the file's own snapshot": (
            f"restore a --store store --only {LAYER} a.safetensors {OUTPUT_OPTION}",
            restore_script,
        ),
    }
    with tempfile.TemporaryDirectory(dir=options.shared_blocks) as temporary_directory:
        directory = pathlib.Path(temporary_directory).absolute()
        for stem in "ab":  # their headers differ in length, so a layer of b cannot share blocks with a
            path = shutil.copy(options.directory / f"{stem}.safetensors", directory)
            cs.open(path).snapshot(stem, store=directory / "store")
        print_header("With shared blocks", "command", "new disk space")
        # These outputs are not deleted, since XFS frees space in the background.
        for case_index, (label, (command_line, _)) in enumerate(cases.items()):
            command_line = command_line.replace("out.safetensors", f"result{case_index}.safetensors")
            print_row(label, format_megabytes(measure_allocated_bytes(command_line, directory)))
        compare_with_scripts("The same, timed", cases, options, directory)
