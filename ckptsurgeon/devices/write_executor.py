"""Executing a `WritePlan`, on any device. The caller has validated that the values are in range."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import assert_never

import torch
from torch.autograd.graph import increment_version

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.devices.torch_bridge import from_array, to_torch_dtype
from ckptsurgeon.devices.torch_evaluation import TorchEvaluator
from ckptsurgeon.devices.write_planner import (
    ComputeJob,
    CopyJob,
    FillJob,
    SampleJob,
    SampleWrite,
    StreamJob,
    WriteJob,
    WritePlan,
    plan_writes,
)
from ckptsurgeon.libraries.torch_private import use_single_thread
from ckptsurgeon.tensors.geometry import build_block_slices, iter_range_blocks
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.threads import map_chunks, map_in_threads


def write_tensors(writes: Iterable[tuple[torch.Tensor, LazyTensor]]) -> None:
    """Write each value into its target, after the work on the caller's current streams. Blocks until all finish.

    The writes run in no particular order, so none may modify memory that another one reads or writes.
    """
    with torch.inference_mode():
        WriteExecutor(plan_writes(writes)).run_plan()


def materialize_tensor(data: LazyTensor) -> torch.Tensor:
    """Return a new CPU tensor with the values of `data`."""
    if data.tensor is not None:
        data.validate_readable()
    tensor = _allocate_host_tensor(data)
    write_tensors([(tensor, data)])
    return tensor


def materialize_tensors(values: Sequence[LazyTensor]) -> list[torch.Tensor]:
    """Materialize validated `values` in one plan, so that remote reads run in parallel and share requests."""
    tensors = [_allocate_host_tensor(data) for data in values]
    write_tensors(zip(tensors, values, strict=True))
    return tensors


def _allocate_host_tensor(data: LazyTensor) -> torch.Tensor:
    return torch.empty(data.shape, dtype=to_torch_dtype(data.dtype), device="cpu")


class WriteExecutor:
    """Runs the jobs of a plan in order. The calling thread must be in inference mode."""

    def __init__(self, plan: WritePlan) -> None:
        self._plan = plan

    def run_plan(self) -> None:
        """Run all jobs. When this returns or raises, no copy is still running."""
        try:
            for job in self._plan.jobs:
                self._run_job(job)
        finally:
            device_transfer.synchronize_devices(self._plan.devices)

    @cached_property
    def _evaluator(self) -> TorchEvaluator:
        """The plan's evaluator. Its first use must be on the calling thread, since it computes ranges on devices."""
        return TorchEvaluator(self._plan.composites)

    def _run_job(self, job: WriteJob) -> None:
        match job:
            case CopyJob():
                device_transfer.start_copies(job.targets, job.sources)
            case FillJob():
                for target, data in job.writes:
                    target.fill_(data.value)
            case ComputeJob():
                self._evaluator.write_computed_tensors(job.writes)
            case SampleJob():
                _run_sample_job(job, self._evaluator, self._plan.devices)
            case StreamJob():
                _run_stream_job(job, self._evaluator, self._plan.devices)
            case _:
                assert_never(job)


def _run_sample_job(job: SampleJob, evaluator: TorchEvaluator, devices: set[torch.device]) -> None:
    def sample_group(group: list[SampleWrite]) -> None:
        # The writes are sorted by fill index, so that no fill is sampled twice.
        for target, data, random_tensor in sorted(group, key=lambda write: write[2].fill_index):
            evaluator.write_sampled_tensor(target, data, random_tensor)
            random_tensor.release()

    def sample_group_on_worker(group: list[SampleWrite]) -> None:
        with torch.inference_mode(), use_single_thread():
            sample_group(group)
            device_transfer.synchronize_devices(device_transfer.collect_devices(target for target, _, _ in group))

    _sample_direct_groups(job.direct_groups)
    for group in job.serial_groups:
        sample_group(group)
    if job.parallel_groups:
        device_transfer.synchronize_devices(devices)
        map_in_threads(sample_group_on_worker, job.parallel_groups)


def _sample_direct_groups(groups: Iterable[list[SampleWrite]]) -> None:
    generator = torch.Generator()  # reused, since creating one costs more than sampling a small tensor
    for group in groups:
        _, _, first_tensor = group[0]
        generator.manual_seed(first_tensor.sequence.seed)
        for (target, _, _), fill in zip(group, first_tensor.sequence.fills, strict=False):
            fill.function(target, generator=generator)


def _run_stream_job(job: StreamJob, evaluator: TorchEvaluator, devices: set[torch.device]) -> None:
    def write_chunk(index: int, start: int, stop: int) -> None:
        target, data = job.writes[index]
        buffer = job.buffers[index]
        if buffer is not None:
            data.read_into(buffer[start * data.dtype.itemsize : stop * data.dtype.itemsize], start)
            return
        with torch.inference_mode(), use_single_thread():  # both are per thread, and this may be a worker
            if not data.is_composite and target.is_contiguous():
                device_transfer.copy_tensor_blocking(
                    target.view(-1)[start:stop], from_array(data.read(start, stop), data.dtype)
                )
                return
            for offsets, shape in iter_range_blocks(data.shape, start, stop):
                evaluator.write_block(target[build_block_slices(offsets, shape)], data, offsets)
            device_transfer.synchronize_devices(device_transfer.collect_devices([target]))

    device_transfer.synchronize_devices(devices)
    direct_targets = [target for (target, _), buffer in zip(job.writes, job.buffers, strict=True) if buffer is not None]
    increment_version(direct_targets)  # as `copy_` would, so that autograd detects the modification
    map_chunks([[data] for _, data in job.writes], write_chunk, chunk_size=job.chunk_size)
