"""A manager's cost over a long run: late takes against early ones, and the stall of a background take."""

import itertools
import shutil
import statistics
from functools import partial

import models
import torch
from measure import format_duration, measure_call, measure_interleaved, print_header, print_row
from torch import nn

import ckptsurgeon as cs

MODELS = {
    "BERT-base": models.build_bert,
    "ResNet-50": models.build_resnet,
    "2,500 small `Linear`s": models.build_small_linears,
}
TENSOR_COUNT = 400


@torch.no_grad()
def increment_parameters(parameters):
    for parameter in parameters:
        parameter += 1


class SimulatedRun:
    """A model of small tensors with its manager. A step changes all tensors, or one of them."""

    def __init__(self, changes_all, store):
        self.changes_all = changes_all
        self.model = nn.ParameterList(torch.randn(256) for _ in range(TENSOR_COUNT))
        self.snapshots = cs.SnapshotManager(self.model, store=store)

    def run_step(self, step):
        increment_parameters(self.model if self.changes_all else [self.model[step % TENSOR_COUNT]])


def measure_median_takes(runs, name_template):
    """The takes of `runs` are interleaved, so that all see the same machine load."""
    durations_by_run = {run: [] for run in runs}
    for step in range(15):
        for run, durations in durations_by_run.items():
            run.run_step(step)
            durations.append(measure_call(partial(run.snapshots.take, name_template.format(step))).seconds)
    return map(statistics.median, durations_by_run.values())


def benchmark_late_takes(options):
    title = f"The 1,000th take, {TENSOR_COUNT} tensors"
    print_header(title, "backend", "each step changes", "take", "early", "late", "late / early")
    for backend, changed_tensors in itertools.product(("memory", "store"), ("all", "one")):
        if options.only not in f"{backend} {changed_tensors}":
            continue
        directory = options.directory / "late-takes"
        stores = (directory / "short", directory / "long") if backend == "store" else (None, None)
        short_run, long_run = (SimulatedRun(changed_tensors == "all", store) for store in stores)
        for step in range(1000):
            long_run.run_step(step)
            long_run.snapshots.take(f"step-{step}")
        for label, name_template in (("a new name", "more-{}"), ("the same name", "last")):
            early, late = measure_median_takes([short_run, long_run], name_template)
            print_row(
                backend, changed_tensors, label, format_duration(early), format_duration(late), f"{late / early:.2f}"
            )
        shutil.rmtree(directory, ignore_errors=True)


def measure_take(model, snapshots, *, wait, prepare=None):
    if prepare:
        prepare(snapshots)
    increment_parameters(model.parameters())
    result = measure_call(partial(snapshots.take, "last", wait=wait))
    len(snapshots)  # joins the background thread; unlike `wait`, it retains the staging memory
    return result


def allocate_staging_memory(snapshots):
    snapshots.take("last", wait=False)
    len(snapshots)


def benchmark_stall(options):
    print_header("The stall of a take", "model", "in memory", "`wait=False`, first", "later", "`wait=True`")
    for model_name, build_model in MODELS.items():
        model = build_model()
        memory_snapshots = cs.SnapshotManager(model)
        stored_snapshots = cs.SnapshotManager(model, store=options.directory / "stall")
        results = measure_interleaved(
            options.repeats,
            partial(measure_take, model, memory_snapshots, wait=True),
            partial(measure_take, model, stored_snapshots, wait=False, prepare=cs.SnapshotManager.wait),
            partial(measure_take, model, stored_snapshots, wait=False, prepare=allocate_staging_memory),
            partial(measure_take, model, stored_snapshots, wait=True),
        )
        print_row(model_name, *(format_duration(result.seconds) for result in results))
        stored_snapshots.wait()
        shutil.rmtree(options.directory / "stall")


def benchmark_long_runs(options):
    benchmark_stall(options)
    benchmark_late_takes(options)
