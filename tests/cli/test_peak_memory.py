"""A file command's peak memory is independent of the size of the file and of its tensors."""

import zipfile

import pytest
import torch
from helpers import measure_peak_memory
from safetensors.torch import save_file

TWO_CORE_SCRIPT = """
import os, sys
from ckptsurgeon.cli import main
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # each thread allocates separate buffers
assert not main(sys.argv[1:], standalone_mode=False)
"""
TENSOR_BYTES = 16 << 20


@pytest.mark.parametrize("command", ["convert", "cast bf16", "merge a.pth", "reinit --init * normal"])
def test_peak_memory_is_independent_of_tensor_count(command):
    peaks = []
    for tensor_count in (4, 20):
        torch.save({f"{number}.weight": torch.ones(TENSOR_BYTES // 4) for number in range(tensor_count)}, "a.pth")
        _, kilobytes = measure_peak_memory(
            TWO_CORE_SCRIPT, *command.split(), "a.pth", "-o", f"{tensor_count}.safetensors"
        )
        peaks.append(1024 * kilobytes)
    assert peaks[1] - peaks[0] < 3 * TENSOR_BYTES


def test_large_fp8_weight_is_dequantized_in_chunks():
    peaks = []
    for row_count in (1024, 32768):
        codes = torch.zeros(row_count, 4096, dtype=torch.float8_e4m3fn)
        torch.save({"a.weight": codes, "a.weight_scale_inv": torch.ones(row_count // 128, 32)}, "a.pth")
        peaks.append(
            1024 * measure_peak_memory(TWO_CORE_SCRIPT, "cast", "bf16", "a.pth", "-o", f"{row_count}.safetensors")[1]
        )
    assert peaks[1] - peaks[0] < TENSOR_BYTES


LARGE_ELEMENT_COUNT = 36_000_000  # 144 MB in float32
EIGHT_THREAD_SCRIPT = """
import os, shlex, sys
from ckptsurgeon.cli import main
os.process_cpu_count = lambda: 8
for line in sys.argv[1:]:
    assert not main([*shlex.split(line), "a.pth", "-o", "out.safetensors", "--overwrite"], standalone_mode=False)
"""


@pytest.mark.parametrize(
    ("shape", "order", "lines"),
    [
        ((6000, 6000), (0, 1), ["permute w 1,0", "pick w 0,7 --dim 1", "resize w 3 --dim 1"]),
        (
            (2, LARGE_ELEMENT_COUNT // 2),
            (0, 1),
            ["resize w 3", f"pick w {LARGE_ELEMENT_COUNT // 2 - 1}..0 --dim 1", "split w '{x,y}' --dim 1"],
        ),
        (
            (LARGE_ELEMENT_COUNT,),
            (0,),
            [f"pick w 1..{LARGE_ELEMENT_COUNT - 1}", "copy small.safetensors --on-mismatch overlap"],
        ),
        ((1, 6000, 6000), (0, 2, 1), ["apply -e 'resize w 6001 --dim 1' -e 'cast bf16'"]),
        ((2, 2000, 3000, 3), (0, 3, 1, 2), ["convert"]),
        ((LARGE_ELEMENT_COUNT // 2, 2), (0, 1), ["reshape w 2,-1", "scale w 2", "unstack w '{x,y}' --dim 1"]),
        ((LARGE_ELEMENT_COUNT,), (0,), ["apply -e 'duplicate w v' -e 'stack {v,w} both --dim 1'"]),
    ],
)
def test_large_tensor_is_edited_in_chunks(shape, order, lines):
    torch.save({"w": torch.ones(shape).permute(order)}, "a.pth")
    save_file({"w": torch.zeros(5)}, "small.safetensors")
    assert 1024 * measure_peak_memory(EIGHT_THREAD_SCRIPT, *lines)[1] < 128e6


def test_large_deflated_tensor_is_edited_in_chunks():
    torch.save({"w": torch.ones(6000, 6000)}, "stored.pth")
    with zipfile.ZipFile("stored.pth") as old, zipfile.ZipFile("a.pth", "w", zipfile.ZIP_DEFLATED, True, 1) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert 1024 * measure_peak_memory(EIGHT_THREAD_SCRIPT, "merge a.pth", "permute w 1,0")[1] < 128e6


def test_large_tensor_is_sampled_in_chunks():
    lines = ["reinit --init w kaiming_normal", "reinit --init w 'trunc_normal(std=0.02)'", "reinit --init w eye"]
    peaks = []
    for row_count in (100, 6000):
        torch.save({"w": torch.ones(row_count, 6000)}, "a.pth")
        peaks.append(1024 * measure_peak_memory(EIGHT_THREAD_SCRIPT, *lines)[1])
    assert peaks[1] - peaks[0] < 3 * TENSOR_BYTES
