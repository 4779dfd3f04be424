import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.sim, pytest.mark.usefixtures("counters")]


def test_views_share_memory_unreadable_from_host():
    matrix = torch.zeros(2, 3, device="sim")
    column = matrix.T[1].fill_(2)
    assert type(column) is torch.Tensor and not column.is_cpu
    assert (column.stride(), column.data_ptr()) == ((3,), matrix.data_ptr() + 4)
    assert matrix.tolist() == copy.deepcopy(matrix).tolist() == [[0, 2, 0], [0, 2, 0]]
    assert ctypes.string_at(matrix.data_ptr(), matrix.nbytes) == b"\xff" * matrix.nbytes


def test_view_inherits_inference_flag_from_base():
    ordinary = torch.ones(2, device="sim")
    with torch.inference_mode():
        assert not ordinary.view(-1).is_inference() and ordinary.clone().view(-1).is_inference()


def test_training_step_matches_cpu():
    cpu_model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(3, 2))
    device_model = copy.deepcopy(cpu_model)
    inputs = torch.randn(8, 2, 5)
    weight = device_model[0].weight
    assert device_model.to("sim")[0].weight is weight
    for model, device in (cpu_model, "cpu"), (device_model, "sim"):
        model(inputs.to(device)).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
    torch.testing.assert_close(device_model.state_dict(), cpu_model.state_dict(), check_device=False)


def test_mixed_device_operations_raise():
    tensor = torch.ones(2, device="sim")
    host = torch.ones(2)
    for call in [tensor.add, tensor.equal, tensor.dot, lambda other: torch.cat([tensor, other])]:
        with pytest.raises(RuntimeError, match="same device"):
            call(host)
    with pytest.raises(RuntimeError, match="same device"):
        host[tensor.long()]
    assert (tensor.copy_(host) + host[0])[torch.tensor([1])].tolist() == [2]


def test_device_generators_are_separate_from_cpu():
    def sample_values(generator=None):
        return torch.randn(4, device="sim", generator=generator).tolist()

    generator = torch.Generator("sim").manual_seed(1)
    state = generator.get_state()
    first = sample_values(generator)
    assert sample_values(generator) != first == sample_values(generator.set_state(state))
    host_state = torch.manual_seed(1).get_state()
    assert sample_values() == first
    nn.functional.dropout(torch.ones(4, device="sim"))
    assert torch.equal(torch.get_rng_state(), host_state) and torch.randn(4).tolist() != first
    torch.sim.set_rng_state(state)
    assert torch.equal(torch.sim.get_rng_state(), state) and sample_values() == first
    with pytest.raises(RuntimeError, match="generator"):
        sample_values(torch.Generator())
    with pytest.raises(RuntimeError):
        torch.randn(4, generator=generator)


@pytest.mark.parametrize("generic", [False, True])
def test_current_stream_is_thread_local(counters, generic):
    module = torch.get_device_module("sim")
    side_stream = torch.Stream(device="sim") if generic else module.Stream()
    with side_stream if generic else module.stream(side_stream), ThreadPoolExecutor(1) as pool:
        assert module.current_stream() == torch.accelerator.current_stream("sim") == side_stream
        assert pool.submit(module.current_stream).result().stream_id == 0
        torch.ones(2, device="sim")
    module.current_stream().synchronize()
    assert counters.streams == counters.pending == {side_stream.stream_id}
    (side_stream if generic else module).synchronize()
    assert (counters.pending, counters.synchronizations) == (set(), 2)


@pytest.mark.parametrize(
    ("call", "uploaded_bytes", "downloaded_bytes", "synchronizations", "pending"),
    [
        (lambda tensor: tensor.copy_(torch.ones(4)), 16, 0, 1, False),
        (lambda tensor: tensor.copy_(torch.ones(4), non_blocking=True), 16, 0, 0, True),
        (lambda tensor: tensor.cpu(), 0, 16, 1, False),
        (lambda tensor: torch.ones(4).copy_(tensor, non_blocking=True), 0, 16, 1, False),
        (lambda tensor: torch.ones(4).pin_memory().copy_(tensor, non_blocking=True), 0, 16, 0, True),
        (lambda tensor: tensor.clone(), 0, 0, 0, True),
        (lambda tensor: tensor.view(2, 2)[0], 0, 0, 0, False),
        (lambda tensor: tensor.sum().item(), 0, 0, 1, False),
        (lambda tensor: tensor.equal(tensor), 0, 0, 1, False),
        (lambda tensor: tensor.nonzero(), 0, 0, 1, False),
        (lambda tensor: tensor[tensor > 0], 0, 0, 1, False),
    ],
)
def test_transfers_and_synchronizations_are_counted(
    counters, call, uploaded_bytes, downloaded_bytes, synchronizations, pending
):
    tensor = torch.ones(4, device="sim")
    counters.reset()
    call(tensor)
    assert counters.read()[:5] == (
        bool(uploaded_bytes),
        uploaded_bytes,
        bool(downloaded_bytes),
        downloaded_bytes,
        synchronizations,
    )
    assert bool(counters.pending) == pending


def test_memory_count_excludes_views(counters):
    before = counters.allocated_bytes
    tensor = torch.ones(100, device="sim")[:50]
    tensor + 1
    assert (counters.allocated_bytes - before, counters.peak_bytes - before) == (400, 600)
    tensor.untyped_storage().resize_(0)
    assert counters.allocated_bytes == before
