import math

import pytest
import torch
from helpers import assert_identical, raises_surgery_error

import ckptsurgeon as cs

FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS[:6])
def test_cast_in_range_matches_torch_bitwise(source, target):
    halves = torch.arange(-(1 << 15), 1 << 15).short()
    random = torch.randn(300_000, dtype=torch.float64) * 10 ** torch.linspace(-12, 5, 300_000)
    values = torch.cat([halves.view(torch.float16).double(), halves.view(torch.bfloat16).double(), random]).to(source)
    values = values.double()[values.double().abs() <= torch.finfo(target).max].to(source)
    # float64 goes through float32, as in torch up to 2.13 at least; 2.16 rounds it once.
    expected = values.to(target) if target is torch.float64 else values.float().to(target)
    assert_identical(cs.open({"w": values}).cast(target)["w"], expected)


@pytest.mark.parametrize(
    ("dtype", "value"), [("fp16", 70000.0), ("fp8_e4m3", 500.0), ("fp8_e4m3", math.inf), ("fp32", 1e300)]
)
def test_cast_raises_on_overflow(dtype, value):
    with raises_surgery_error("w contains.*cannot represent"):
        cs.open({"w": torch.tensor([0, math.nan, -value], dtype=torch.float64)}).cast(dtype)["w"]


def test_cast_and_merge_preserve_infinities_and_integers():
    a, b = (
        {"w": torch.tensor([-math.inf, value]), "n": torch.tensor([(1 << 60) + int(value)])} for value in (1.0, 3.0)
    )
    for edited, w in [(cs.open(a).cast("fp16"), 1), (cs.open(a).merge(b), 2), (cs.open(a).average(b, b, b), 2.5)]:
        assert edited["w"].tolist() == [-math.inf, w] and torch.equal(edited["n"], a["n"])
