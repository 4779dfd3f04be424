"""The planner assigns each write to the job that can execute it most cheaply."""

import numpy as np
import pytest
import torch

from ckptsurgeon.devices.random_tensors import FillSequence, RandomFill, SamplingCall, SeededRandomTensor
from ckptsurgeon.devices.torch_bridge import TorchTensor
from ckptsurgeon.devices.write_executor import write_tensors
from ckptsurgeon.devices.write_planner import ComputeJob, CopyJob, FillJob, SampleJob, StreamJob, plan_writes
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.numerics.weighted_sums import blend_tensors
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import StoredTensor

SHAPE = (2, 3)
SOURCES = {
    "torch": lambda: TorchTensor(torch.ones(SHAPE)),
    "constant": lambda: build_constant_tensor(2, FLOAT32, SHAPE, "w"),
    "random": lambda: SeededRandomTensor(
        FillSequence(0, [RandomFill(SamplingCall(torch.Tensor.uniform_, (1, 2)), FLOAT32, SHAPE)])
    ),
    "file": lambda: StoredTensor(FLOAT32, SHAPE, MemoryBytes(np.ones(SHAPE, np.float32).tobytes(), "file")),
}


@pytest.mark.parametrize(
    ("source", "is_blended", "job_type"),
    [
        ("torch", False, CopyJob),
        ("constant", False, FillJob),
        ("random", False, SampleJob),
        ("file", False, StreamJob),
        ("torch", True, ComputeJob),
        ("constant", True, ComputeJob),
        ("random", True, SampleJob),
        ("file", True, StreamJob),
    ],
)
def test_planner_selects_job_type_without_writing(source, is_blended, job_type):
    target = torch.zeros(SHAPE)
    data = SOURCES[source]()
    if is_blended:
        data = blend_tensors(TorchTensor(target), data, 0.5, "w")
    expected = torch.tensor(data.to_array())
    assert [type(job) for job in plan_writes([(target, data)]).jobs] == [job_type]
    assert not target.any()
    write_tensors([(target, data)])
    torch.testing.assert_close(target, expected)


def test_stream_job_reads_directly_only_into_contiguous_target_of_same_dtype():
    targets = [torch.zeros(SHAPE), torch.zeros(SHAPE).half(), torch.zeros(SHAPE[::-1]).T]
    (job,) = plan_writes((target, SOURCES["file"]()) for target in targets).jobs
    assert [buffer is not None for buffer in job.buffers] == [True, False, False]
