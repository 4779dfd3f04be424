"""Planning writes of lazy tensors into torch tensors: each write is assigned to one of five kinds of job.

Planning reads no values and modifies no tensor. The executor runs the jobs.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ckptsurgeon.devices.random_tensors import FillSequence, RandomTensor
from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    DTYPES_BY_TORCH_DTYPE,
    get_local_shard,
    is_distributed_tensor,
    is_flat_in_memory,
    view_memory,
)
from ckptsurgeon.numerics.casting import ConstantTensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.geometry import invert_permutation
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, iter_operands

type Write = tuple[torch.Tensor, LazyTensor]
"""A target tensor, and values of its shape and of any dtype."""

type SampleWrite = tuple[torch.Tensor, LazyTensor, RandomTensor]
"""A `Write`, and the random tensor that its values are, or are computed from."""

_BUFFERED_CHUNK_ELEMENTS = 2 * CHUNK_ELEMENTS  # per chunk of a stream job that allocates temporaries
_DIRECT_CHUNK_ELEMENTS = 8 * CHUNK_ELEMENTS  # per chunk of a stream job that only reads into its targets
_MIN_PARALLEL_SAMPLE_ELEMENTS = 1 << 15  # sampling fewer is not worth a thread


@dataclass(slots=True)
class CopyJob:
    """Copies each of `sources` into the target at the same index, between any devices."""

    targets: list[torch.Tensor] = field(default_factory=list)
    sources: list[torch.Tensor] = field(default_factory=list)


@dataclass(slots=True)
class FillJob:
    """Fills each target with a constant."""

    writes: list[tuple[torch.Tensor, ConstantTensor]]


@dataclass(slots=True)
class ComputeJob:
    """Computes blends and replaced slices of torch tensors and constants, in place on each target's device."""

    writes: list[Write]


@dataclass(slots=True)
class SampleJob:
    """Samples random values into their targets. Each group has the writes that share one seeded generator."""

    direct_groups: list[list[SampleWrite]] = field(default_factory=list)  # small; one torch call per target
    serial_groups: list[list[SampleWrite]] = field(default_factory=list)  # run on the calling thread
    parallel_groups: list[list[SampleWrite]] = field(default_factory=list)  # one per thread, the largest first


@dataclass(slots=True)
class StreamJob:
    """Reads or computes values on the host in chunks, on several threads, and copies each chunk into its target."""

    writes: list[Write]
    buffers: list[Array | None]  # per write: the target's own memory, if the values can be read directly into it
    chunk_size: int


type WriteJob = CopyJob | FillJob | ComputeJob | SampleJob | StreamJob


@dataclass(slots=True)
class WritePlan:
    jobs: list[WriteJob]  # in execution order
    devices: set[torch.device]  # of all targets and copied tensors, except the host
    composites: list[LazyTensor]  # the values with `is_composite`, in any job


def plan_writes(writes: Iterable[Write]) -> WritePlan:
    """Group `writes` into jobs. A job is a batch, so that planning allocates little for each of many small tensors."""
    plan = WritePlan([], set(), [])
    copy_job = CopyJob()
    other_writes = []
    for target, data in writes:
        if not target.is_cpu:
            plan.devices.add(target.device)
        source = data.tensor
        if source is None:
            other_writes.append((target, data))
            continue
        if not source.is_cpu:
            plan.devices.add(source.device)
        copy_job.targets.append(target)
        copy_job.sources.append(source)
    if copy_job.targets:
        plan.jobs.append(copy_job)
    if other_writes:
        plan.jobs += _plan_evaluated_writes(other_writes)
        plan.composites += [data for _, data in other_writes if data.is_composite]
    return plan


def _plan_evaluated_writes(writes: Iterable[Write]) -> list[WriteJob]:
    """Plan the writes whose values are not already in a torch tensor."""
    fills = []
    computations = []
    samples_by_sequence: dict[FillSequence, list[SampleWrite]] = defaultdict(list)
    streams = []
    for target, data in writes:
        match _find_unevaluated_operand(data) if data.is_composite else data:
            case None:
                computations.append((target, data))
            case RandomTensor() as random_tensor:
                samples_by_sequence[random_tensor.sequence].append((target, data, random_tensor))
            case ConstantTensor() as constant_tensor:
                fills.append((target, constant_tensor))
            case _:
                streams.append((target, data))
    jobs: list[WriteJob] = []
    if fills:
        jobs.append(FillJob(fills))
    if computations:
        jobs.append(ComputeJob(computations))
    if samples_by_sequence:
        jobs.append(_plan_sample_job(samples_by_sequence.values()))
    if streams:
        jobs.append(_plan_stream_job(streams))
    return jobs


def _find_unevaluated_operand(composite: LazyTensor) -> LazyTensor | None:
    """Return the first operand that must be sampled or read, or None if all are torch tensors or constants."""
    for operand in iter_operands(composite):
        if operand.tensor is None and not operand.is_composite and not isinstance(operand, ConstantTensor):
            return operand
    return None


def _plan_sample_job(groups: Iterable[list[SampleWrite]]) -> SampleJob:
    job = SampleJob()
    for group in groups:
        size = 0
        is_direct = True  # whether the writes are exactly the leading fills of their sequence, in order
        for index, (target, data, random_tensor) in enumerate(group):
            size += random_tensor.size
            is_direct &= data is random_tensor and random_tensor.fill_index == index and random_tensor.can_fill(target)
        _, _, first_tensor = group[0]
        if first_tensor.uses_sequence_generator and size > _MIN_PARALLEL_SAMPLE_ELEMENTS:
            job.parallel_groups.append(group)
        elif first_tensor.uses_sequence_generator and is_direct:
            job.direct_groups.append(group)
        else:
            job.serial_groups.append(group)
    job.parallel_groups.sort(key=_count_sampled_elements, reverse=True)
    return job


def _count_sampled_elements(group: list[SampleWrite]) -> int:
    return sum(random_tensor.size for _, _, random_tensor in group)


def _plan_stream_job(writes: Iterable[Write]) -> StreamJob:
    stream_writes = []
    buffers: list[Array | None] = []
    needs_temporaries = False
    for target, permuted_data in writes:
        data, order = permuted_data.split_permutation()
        if order is not None:  # read the file in its own order, and let torch transpose each chunk
            target = target.permute(invert_permutation(order))
        # With nothing to convert or transfer, reading directly into the target takes a quarter less time.
        is_plain_copy = data.dtype is DTYPES_BY_TORCH_DTYPE[target.dtype] and not data.is_composite
        is_direct = is_plain_copy and type(target) in BASE_TENSOR_TYPES and is_flat_in_memory(target)
        stream_writes.append((target, data))
        buffers.append(view_memory(target) if is_direct else None)
        needs_temporaries |= not (is_direct and data.is_stored)
    return StreamJob(
        stream_writes, buffers, chunk_size=_BUFFERED_CHUNK_ELEMENTS if needs_temporaries else _DIRECT_CHUNK_ELEMENTS
    )


def list_local_writes(target: torch.Tensor, data: LazyTensor) -> list[Write]:
    """Return the write of `data` into `target`, or into this rank's shard of it. Empty if that has no elements."""
    shard, offsets = get_local_shard(target) if is_distributed_tensor(target) else (target, (0,) * target.ndim)
    return [(shard, data.slice_block(offsets, tuple(shard.shape)))] if shard.numel() else []
