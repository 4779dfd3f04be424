"""The cost of a call on an accelerator: copies, synchronizations and memory. The model is moved with `to`."""

import _thread
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ckptsurgeon as cs
from ckptsurgeon.devices import device_transfer, random_tensors

pytestmark = pytest.mark.sim
WIDTH = 256
LAYER_BYTES = 4 * WIDTH * WIDTH


def build_linear_stack(count, dtype=None):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(count))).to("sim")


def build_operations(count):
    model = build_linear_stack(count)
    other = build_linear_stack(count)
    half_model = build_linear_stack(count, torch.float16)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    snapshots = cs.SnapshotManager(model, device="sim")
    snapshots.take("first")
    cs.reinit(model)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    return {
        "load": lambda: cs.load(model, other),
        "blend": lambda: cs.load(model, other, strength=0.1),
        "blend of a snapshot": lambda: snapshots.restore(strength=0.7),
        "range check": lambda: cs.load(half_model, other),
        "blend with a range check": lambda: cs.load(half_model, other, strength=0.5),
        "rows": lambda: cs.load(model, other, rows=[1, 2], optimizer=optimizer),
        "diff": lambda: cs.diff(model, other),
        "diff from zeros": lambda: cs.diff(zeros, model),
        "take": lambda: snapshots.take("again"),
        "restore": snapshots.restore,
        "reinit": lambda: cs.reinit(model),
        "reinit by name": lambda: cs.reinit(model, init="normal", strength=0.5),
        "reinit by a function": lambda: cs.reinit(
            model, init=lambda m: [p.data.normal_() for p in m.parameters(False)]
        ),
    }


@pytest.mark.parametrize(
    "operation",
    [
        *("load", "blend", "blend of a snapshot", "range check", "blend with a range check", "rows", "diff", "take"),
        *("diff from zeros", "restore", "reinit", "reinit by name", "reinit by a function"),
    ],
)
def test_operation_avoids_transfers_and_has_constant_synchronization_count(counters, operation):
    synchronization_counts = []
    for count in (2, 9):
        run = build_operations(count)[operation]
        counters.reset()
        run()
        assert counters.uploaded_bytes + counters.downloaded_bytes < count * LAYER_BYTES / 20
        assert not counters.pending
        synchronization_counts.append(counters.synchronizations)
    assert synchronization_counts[0] == synchronization_counts[1] <= 5


@pytest.mark.parametrize("operation", ["blend", "rows", "diff", "reinit", "from the host", "from a file"])
def test_peak_device_memory_is_bounded_by_chunk_size(counters, monkeypatch, operation):
    monkeypatch.setattr(device_transfer, "DEVICE_CHUNK_ELEMENTS", 4096)
    monkeypatch.setattr(random_tensors.DeviceRandomTensor, "read_unit", 4096)
    size = (8192, 2048) if operation == "from a file" else (1024, 512)  # file reads have a separate chunk size
    model, other = (nn.Linear(*size, dtype=dtype).to("sim") for dtype in (torch.bfloat16, torch.float32))
    host = copy.deepcopy(other).cpu().state_dict()
    torch.save(host, "other.pth")
    monkeypatch.setattr("ckptsurgeon.tensors.threads.get_core_count", lambda: 1)
    counters.reset()
    {
        "blend": lambda: cs.load(model, other, strength=0.5),
        "rows": lambda: cs.load(model, other, rows=range(400)),
        "diff": lambda: cs.diff(model, host),
        "reinit": lambda: cs.reinit(model, init="trunc_normal", strength=0.5),
        "from the host": lambda: cs.load(model, host, strength=0.5),
        "from a file": lambda: cs.load(model, "other.pth", strength=0.5),
    }[operation]()
    assert counters.peak_bytes - counters.allocated_bytes < model.weight.nbytes / 2


@pytest.mark.parametrize("operation", ["load", "blend", "seeded reinit", "save", "store"])
def test_worker_threads_synchronize_with_caller_stream(counters, monkeypatch, operation):
    monkeypatch.setattr("ckptsurgeon.tensors.threads.get_core_count", lambda: 2)
    model = nn.Sequential(*(nn.Linear(2048, 1024) for _ in range(3)))
    cs.open(model).save("a.safetensors")  # it has no CRCs, whose threads would come first and not use the device
    opened = cs.open(model.to("sim"))
    real_start = _thread.start_new_thread
    pending = []
    monkeypatch.setattr("_thread.start_new_thread", lambda *args: (pending.append(counters.pending), real_start(*args)))
    with torch.Stream(device="sim") as stream:
        counters.reset()
        torch.ones(4, device="sim")
        assert counters.pending == {stream.stream_id}
        {
            "load": lambda: cs.load(model, "a.safetensors"),
            "blend": lambda: cs.load(model, "a.safetensors", strength=0.5),
            "seeded reinit": lambda: cs.reinit(model, seed=0),
            "save": lambda: opened.save("b.safetensors"),
            "store": lambda: cs.SnapshotManager(model, store="store"),
        }[operation]()
    assert pending and stream.stream_id not in pending[0] and not counters.pending


def test_load_from_host_casts_with_one_synchronization(counters):
    model = build_linear_stack(9, torch.bfloat16)
    source = build_linear_stack(9).cpu()
    counters.reset()
    cs.load(model, source)
    assert counters.synchronizations == 1 and not cs.diff(model, source.bfloat16())


def test_diff_and_load_support_device_without_float64(counters):
    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_cpu and result.dtype is torch.float64:
                raise TypeError("no float64")
            return result

    model = nn.BatchNorm1d(4).to("sim")
    double_model = nn.BatchNorm1d(4).double()
    cs.reinit(double_model, "*", init={"weight": 3, "num_batches_tracked": 5})
    device_transfer.get_supported_dtype.cache_clear()
    try:
        with NoDoubles():
            assert cs.diff(model, double_model).distances["num_batches_tracked"].max_abs == 5
            cs.load(model, double_model, strength=0.5, rows=[0], only="weight")
    finally:
        device_transfer.get_supported_dtype.cache_clear()
    assert model.weight.tolist() == [2, 1, 1, 1]


def test_snapshot_transfers_only_changed_tensors_to_host(counters):
    model = build_linear_stack(8)
    snapshots = cs.SnapshotManager(model)
    cs.reinit(model, "3")
    counters.reset()
    snapshots.take("one")
    assert LAYER_BYTES < counters.downloaded_bytes < 1.2 * LAYER_BYTES
    assert cs.diff(snapshots["init"], snapshots["one"]).changed == ["3.weight", "3.bias"]


def test_unseeded_reinit_uses_global_seed_and_updates_master_weights(counters):
    def build_reinitialized_model(seed):
        model = nn.Sequential(nn.Embedding(300, 40, padding_idx=2), nn.Linear(40, 40), nn.Linear(40, 40))
        model.to("sim", torch.bfloat16)
        masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
        torch.manual_seed(seed)
        cs.reinit(model, optimizer=torch.optim.SGD(masters))
        assert all(
            torch.equal(weight.float(), master) for weight, master in zip(model.parameters(), masters, strict=True)
        )
        return model.cpu().float()

    first = build_reinitialized_model(1)
    assert (
        not cs.diff(first, build_reinitialized_model(1)) and not cs.diff(first, build_reinitialized_model(2)).unchanged
    )
    assert not first[0].weight[2].any() and first[0].weight.std().item() == pytest.approx(1, abs=0.05)
    assert not torch.equal(first[1].weight, first[2].weight) and 0.15 < first[1].weight.max() < 0.16


def test_init_function_on_device_uses_seed_and_preserves_generator_state(counters):
    def init_module(module):
        module.weight.copy_(torch.randn(4, 4, device="sim"))
        torch.manual_seed(7)

    models = [nn.Linear(4, 4).to("sim") for _ in range(2)]
    for model in models:
        torch.rand(3, device="sim")
        before = torch.sim.get_rng_state()
        cs.reinit(model, "weight", init=init_module, seed=1)
        assert torch.equal(torch.sim.get_rng_state(), before)
    assert torch.equal(models[0].weight, models[1].weight)
