import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptsurgeon.devices.torch_bridge import TorchTensor
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.edits.conversions.tracing import Trace, UntraceableError

REARRANGEMENTS = [
    lambda x: x.transpose(0, -1).contiguous(),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.reshape(2, -1),
    lambda x: x.flatten().unflatten(0, (-1, 2)).t(),
    lambda x: x.unsqueeze(1).squeeze(1).to(torch.float64),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: torch.stack(x.unbind(0), -1),
    lambda x: torch.cat([x[1:], x[:1]]),
]


@given(st.lists(st.sampled_from(REARRANGEMENTS), max_size=4), st.sampled_from([(4, 6), (2, 3, 4), (8,)]))
def test_trace_matches_torch_and_is_invertible(operations, shape):
    def rearrange_tensors(tensors):
        tensor = tensors["in"]
        for operation in operations:
            tensor = operation(tensor)
        return {"out": tensor}

    old = torch.randn(shape)
    new = torch.randn(shape)
    trace = Trace(rearrange_tensors, {"in": TorchTensor(old)})
    assert torch.equal(materialize_tensor(trace.results["out"]), rearrange_tensors({"in": old})["out"].float())
    new_result = TorchTensor(rearrange_tensors({"in": new})["out"].float().contiguous())
    assert torch.equal(materialize_tensor(trace.compute_inputs({"out": new_result})["in"]), new)


def test_compute_inputs_preserves_slices_of_unassigned_outputs():
    trace = Trace(lambda x: dict(zip("qkv", x["qkv"].chunk(3), strict=True)), {"qkv": TorchTensor(torch.arange(6.0))})
    assert materialize_tensor(trace.compute_inputs({"k": TorchTensor(torch.zeros(2))})["qkv"]).tolist() == [
        0,
        1,
        0,
        0,
        4,
        5,
    ]


def test_trace_rejects_arithmetic():
    with pytest.raises(UntraceableError, match="mul"):
        Trace(lambda x: {"y": x["x"] * 2}, {"x": TorchTensor(torch.ones(2))})
