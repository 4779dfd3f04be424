"""A merge is lazy, runs in bounded memory without torch, and gives the same file on any number of threads."""

import os
import pathlib
import threading
import time

import pytest
import torch
from helpers import assert_same_tensors, measure_peak_memory
from merge_formulas import METHODS, run_merge
from safetensors.torch import load_file, save_file
from servers import run_web_server, sum_response_bytes

from ckptsurgeon.edits.merging.global_reduction import GlobalReduction
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, StoredTensor

PATHS = ["base.safetensors", "a.safetensors", "b.safetensors"]
ON_EIGHT_THREADS = """
import os, shlex, sys
from ckptsurgeon.cli import main
os.process_cpu_count = lambda: 8
for line in sys.argv[1:]:
    assert not main([*shlex.split(line), "-o", "out.safetensors", "--overwrite"], standalone_mode=False)
assert "torch" not in sys.modules
"""


def save_inputs(size, dtype=torch.bfloat16):
    for path in PATHS:
        save_file({"w": torch.randn(size, dtype=dtype), "b": torch.randn(9), "s": torch.randn(())}, path)


@pytest.mark.parametrize("method", METHODS)
def test_merge_reads_no_tensor_before_save(method, monkeypatch):
    save_inputs(10)
    monkeypatch.setattr(StoredTensor, "read_into", lambda *_: pytest.fail("a tensor was read"))
    assert len(run_merge(method, *PATHS)) == 3


@pytest.mark.parametrize("method", ["slerp", "ties", "dare-ties"])
def test_merge_output_is_independent_of_core_count(method, monkeypatch):
    save_inputs(7_000_001, torch.float32)
    for cores in (1, 8):
        monkeypatch.setattr(os, "process_cpu_count", lambda cores=cores: cores)
        run_merge(method, *PATHS).save(f"{cores}.safetensors")
    assert pathlib.Path("1.safetensors").read_bytes() == pathlib.Path("8.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_tensor_merges_in_bounded_memory_without_torch(dtype):
    save_inputs(36_000_000, dtype)
    commands = [
        "merge b.safetensors a.safetensors --method slerp",
        "average a.safetensors b.safetensors --base base.safetensors --method ties --density 0.3",
        f"average {'a.safetensors b.safetensors ' * 5} --base base.safetensors --method dare-ties --density 0.3",
    ]
    assert 1024 * measure_peak_memory(ON_EIGHT_THREADS, *commands)[1] < 128e6


@pytest.mark.parametrize("method", ["slerp", "ties", "dare"])
def test_merge_fetches_remote_tensor_once(method):
    pytest.importorskip("fsspec.implementations.http")
    save_inputs(1_000_000)
    with run_web_server() as server:
        run_merge(method, *(f"{server.address}/{path}" for path in PATHS)).save("out.safetensors")
    assert sum_response_bytes(server.requests) < 1.1 * (2 if method == "slerp" else 3) * os.path.getsize(PATHS[0])
    assert_same_tensors(load_file("out.safetensors"), dict(run_merge(method, *PATHS)))


def run_on_three_threads(function):
    """Return the result or the exception of each call."""
    results = []

    def record_result():
        try:
            results.append(function())
        except BaseException as error:
            results.append(error)

    threads = [threading.Thread(target=record_result, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    return results


def test_global_reduction_shares_chunks_between_threads():
    barrier = threading.Barrier(3, timeout=30)
    starts = []

    def count_elements(start, stop):
        starts.append(start)
        barrier.wait()
        return stop - start

    reduction = GlobalReduction(
        3 * CHUNK_ELEMENTS, lambda run_pass: run_pass(count_elements) + run_pass(count_elements)
    )
    assert [*run_on_three_threads(reduction), reduction()] == [6 * CHUNK_ELEMENTS] * 4
    assert len(starts) == 2 * len(set(starts))


@pytest.mark.parametrize("error", [OSError(), KeyboardInterrupt()])
def test_global_reduction_error_stops_all_threads_and_allows_retry(error):
    barrier = threading.Barrier(3, timeout=30)
    starts = []
    size = 1000 * CHUNK_ELEMENTS

    def count_elements(start, stop):
        starts.append(start)
        if not barrier.broken:
            if start < 3 * (stop - start) and barrier.wait() == 0:
                raise error
            time.sleep(0.01)
        return stop - start

    reduction = GlobalReduction(size, lambda run_pass: run_pass(count_elements))
    assert run_on_three_threads(reduction) == [error] * 3 and len(starts) < 1000
    barrier.abort()
    assert reduction() == size
