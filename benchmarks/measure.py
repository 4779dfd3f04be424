"""Interleaved timing of processes and calls, and Markdown tables of the results."""

import compileall
import gc
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

import ckptsurgeon as cs

CLI_PATH = os.path.join(os.path.dirname(sys.executable), "ckptsurgeon")

# A child inherits its parent's peak memory on Linux, so a small process starts and measures each command.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak, os.waitstatus_to_exitcode(status))
"""


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int = 0


def compile_package():
    """Write the package's bytecode, as an installation does."""
    compileall.compile_dir(os.path.dirname(cs.__file__), quiet=1)


def measure_process(command, directory, exit_codes=(0,)):
    """Run `command` in `directory`, then delete its outputs, whose names must start with `out`."""
    result = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *command], cwd=directory, capture_output=True, text=True, check=True
    )
    seconds, peak_bytes, exit_code = result.stdout.split()
    if int(exit_code) not in exit_codes:
        raise RuntimeError(f"{command} exited with {exit_code}: {result.stderr}")
    for path in pathlib.Path(directory).glob("out*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    os.sync()  # otherwise this command's write-back would slow the next one
    return Measurement(float(seconds), int(peak_bytes))


def measure_cli(command_line, directory):
    exit_codes = (0, 1) if command_line.startswith("diff") else (0,)
    return measure_process([CLI_PATH, *shlex.split(command_line)], directory, exit_codes)


def measure_script(code, directory):
    return measure_process([sys.executable, "-c", code], directory)


def measure_copy(source, directory):
    return measure_process(["sh", "-c", f"cp -r --reflink=never {source} out && sync"], directory)


def measure_call(function, *, collect_garbage=True):
    """Time `function()`. A garbage collection evicts the CPU's caches, so turn it off to imitate a tight loop."""
    if collect_garbage:
        gc.collect()
    start = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    del result  # deallocation is not timed
    return Measurement(seconds)


def measure_interleaved(repeat_count, *measure_functions):
    """Call the functions round-robin, and return the lowest time and the highest peak memory of each."""
    samples = [[] for _ in measure_functions]
    for _ in range(repeat_count):
        for measure, measurements in zip(measure_functions, samples, strict=True):
            measurements.append(measure())
    return [Measurement(min(run.seconds for run in runs), max(run.peak_bytes for run in runs)) for runs in samples]


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.2 else f"{seconds * 1000:.3g} ms"


def format_megabytes(byte_count):
    return f"{byte_count / 1e6:,.0f} MB"


TIME_COLUMNS = ("time", "baseline's time", "speedup")
MEMORY_COLUMNS = ("peak memory", "baseline's peak")


def format_time_cells(result, baseline):
    speedup = baseline.seconds / result.seconds
    return format_duration(result.seconds), format_duration(baseline.seconds), f"{speedup:.2f}"


def format_memory_cells(result, baseline):
    return format_megabytes(result.peak_bytes), format_megabytes(baseline.peak_bytes)
