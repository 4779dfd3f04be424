"""How ranks exchange objects: on the model's device, and through a key-value store that limits a value's size."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from helpers import build_net, copy_state_dict, find_changed_names, train_model
from torch.nn.parallel import DistributedDataParallel

import ckptsurgeon as cs
from ckptsurgeon.model.ranks import _BackgroundRanks


def test_background_ranks_exchange_items_above_tcpstore_limit():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [dist.TCPStore("127.0.0.1", server.port, is_master=False) for _ in range(2)]
    initial_key_count = server.num_keys()
    payloads = [os.urandom(9 << 20), b"small"]

    def gather_payloads(rank):
        with _BackgroundRanks(SimpleNamespace(rank=rank, size=2), clients[rank], "job") as ranks:
            return ranks.gather(payloads[rank])

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(gather_payloads, range(2))) == [payloads, payloads]
    assert server.num_keys() == initial_key_count


@pytest.mark.skipif(not torch.cuda.is_available() or not dist.is_nccl_available(), reason="no CUDA device with NCCL")
def test_cuda_nccl_collectives_run_on_model_device(monkeypatch):
    """With one GPU the current device is always the model's, so the requested device index is checked too."""
    device_index = torch.cuda.device_count() - 1
    requested_indices = []
    current_indices = []
    select_device = torch.accelerator.device_index
    all_gather_object = dist.all_gather_object

    def record_request(index):
        requested_indices.append(index)
        return select_device(index)

    def record_collective(*arguments):
        current_indices.append(torch.cuda.current_device())
        all_gather_object(*arguments)

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        module = build_net().to(f"cuda:{device_index}")
        model = DistributedDataParallel(module, device_ids=[device_index])
        initial_state = copy_state_dict(module)
        monkeypatch.setattr(torch.accelerator, "device_index", record_request)
        monkeypatch.setattr(dist, "all_gather_object", record_collective)
        snapshots = cs.SnapshotManager(model, store="store")
        with torch.device("cuda", device_index):
            train_model(module)
        snapshots.restore()
    finally:
        dist.destroy_process_group()
    assert find_changed_names(module, initial_state) == []
    assert set(current_indices) == {device_index}
    assert requested_indices.count(device_index) >= len(current_indices)
    assert torch.cuda.current_device() == 0
