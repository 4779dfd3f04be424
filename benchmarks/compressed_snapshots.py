"""Compressed snapshots: their size and speed on one core, against zstd alone and against uncompressed snapshots.

The weights take a seeded random walk, whose step is that of distilgpt2 over ten steps of AdamW at 2e-5.
"""

import os
import shutil
import statistics
from compression import zstd
from contextlib import contextmanager
from functools import partial

import torch
from measure import format_duration, measure_call, print_header, print_row
from torch import nn

import ckptsurgeon as cs

SNAPSHOT_COUNT = 20
TENSOR_COUNT = 8
TENSOR_SHAPE = (768, 2304)
WEIGHT_STD = 0.12
STEP_STD = 7e-5


@contextmanager
def use_one_core():
    cores = os.sched_getaffinity(0)
    thread_count = torch.get_num_threads()
    os.sched_setaffinity(0, [min(cores)])
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(thread_count)


class SimulatedFineTune:
    def __init__(self, dtype):
        torch.manual_seed(0)
        self._weights = [WEIGHT_STD * torch.randn(TENSOR_SHAPE) for _ in range(TENSOR_COUNT)]
        self.model = nn.ParameterList(weights.to(dtype, copy=True) for weights in self._weights)
        self.nbytes = sum(parameter.nbytes for parameter in self.model)

    def run_steps(self):
        update = STEP_STD * torch.randn(TENSOR_SHAPE)
        for parameter, weights in zip(self.model, self._weights, strict=True):
            parameter.data.copy_(weights.add_(update))


def measure_seconds(function):
    return measure_call(function, collect_garbage=False).seconds


def measure_run(dtype, store, compress):
    """Return the cells for one manager: its size, and its speed for self-contained records and for deltas."""
    run = SimulatedFineTune(dtype)
    snapshots = cs.SnapshotManager(run.model, store=store, compress=compress)
    del snapshots["init"]
    first_take_seconds = []
    for _ in range(3):
        snapshots.delete("*")
        first_take_seconds.append(measure_seconds(partial(snapshots.take, "0")))
    later_take_seconds = []
    for index in range(1, SNAPSHOT_COUNT if compress else 4):
        run.run_steps()
        later_take_seconds.append(measure_seconds(partial(snapshots.take, str(index))))
    size = ""
    if store:
        disk_bytes = cs.open({}).snapshots(store=store).to_dict()["bytes_on_disk"]
        size = f"{disk_bytes / run.nbytes / len(snapshots):.1%}"
    restore_seconds = [measure_seconds(partial(snapshots.restore, name)) for name in ["0", "0", *snapshots]]
    stall_seconds = []
    for _ in range(3):
        run.run_steps()
        stall_seconds.append(measure_seconds(partial(snapshots.take, "last", wait=False)))
        len(snapshots)  # joins the background thread; unlike `wait`, it retains the staging memory
    durations = (first_take_seconds, later_take_seconds, restore_seconds[:3], restore_seconds[3:])
    speeds = [format_speed(run.nbytes, statistics.median(seconds)) for seconds in durations]
    return size, *speeds, format_duration(min(stall_seconds))


def measure_zstd(dtype):
    content = SimulatedFineTune(dtype).model[0].detach().view(torch.uint8).numpy().tobytes()
    frame = zstd.compress(content, level=1)
    compress_seconds = min(measure_seconds(partial(zstd.compress, content, level=1)) for _ in range(3))
    decompress_seconds = min(measure_seconds(partial(zstd.decompress, frame)) for _ in range(3))
    size = f"{len(frame) / len(content):.1%}"
    return (
        size,
        format_speed(len(content), compress_seconds),
        "",
        format_speed(len(content), decompress_seconds),
        "",
        "",
    )


def format_speed(nbytes, seconds):
    return f"{nbytes / seconds / 1e6:,.0f}"


def benchmark_compression(options):
    print_header(
        f"{SNAPSHOT_COUNT} snapshots of a simulated fine-tune, in MB/s on one core",
        *("dtype", "backend", "size", "first take", "later take", "restore first", "restore later", "`wait=False`"),
    )
    store = options.directory / "compression"
    backends = {
        "memory": (None, False),
        "memory, compressed": (None, True),
        "store": (store, False),
        "store, compressed": (store, True),
    }
    with use_one_core():
        for dtype in (torch.bfloat16, torch.float32):
            dtype_name = str(dtype).removeprefix("torch.")
            print_row(dtype_name, "`zstd` level 1 alone", *measure_zstd(dtype))
            for backend_name, arguments in backends.items():
                if options.only in backend_name:
                    print_row(dtype_name, backend_name, *measure_run(dtype, *arguments))
                    shutil.rmtree(store, ignore_errors=True)
