"""A tensor that is sampled in chunks equals the result of one `torch.nn.init` call on the whole tensor."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptsurgeon as cs
from ckptsurgeon.devices import random_tensors
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE
from ckptsurgeon.init.schemes import parse_scheme
from ckptsurgeon.init.seeds import Seed

RANDOM_SCHEMES = [
    "normal(1, 0.5)",
    "uniform(-3, 2)",
    "xavier_uniform",
    "xavier_normal(2)",
    "kaiming_uniform",
    "kaiming_normal(mode=fan_out)",
    "trunc_normal(std=0.02)",
    "trunc_normal(a=-0.5, b=1)",
    "trunc_normal(a=1, b=3)",  # so narrow that torch uses another algorithm
]
REAL_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def assert_chunks_match_single_call(draw, scheme, dtype, shape):
    """A tensor smaller than two chunks is filled by one plain call of torch's function, which is the oracle."""
    expected = (
        parse_scheme(scheme).generate_values("w", DTYPES_BY_TORCH_DTYPE[dtype], shape, Seed(3)).to_array().reshape(-1)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random_tensors.SeededRandomTensor, "read_unit", 32)
        for name, value in {"LOCAL_GAP_ELEMENTS": 0, "_PERMANENT_STATE_INTERVAL": 4, "_MAX_RECENT_STATES": 3}.items():
            patch.setattr(random_tensors, name, value)
        data = parse_scheme(scheme).generate_values("w", DTYPES_BY_TORCH_DTYPE[dtype], shape, Seed(3))
        bounds = st.integers(0, expected.size)
        for start, stop in [*map(sorted, draw(st.lists(st.tuples(bounds, bounds), max_size=4))), (0, expected.size)]:
            assert data.read(start, stop).tobytes() == expected[start:stop].tobytes()


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((scheme, dtype) for scheme in RANDOM_SCHEMES for dtype in REAL_DTYPES),
        *((scheme, torch.complex64) for scheme in RANDOM_SCHEMES[:2]),
    ],
)
@settings(max_examples=6)
@given(data=st.data(), shape=st.tuples(st.integers(8, 15), st.integers(8, 15), st.integers(1, 2)))
def test_ranges_read_in_any_order_match_single_init_call(scheme, dtype, data, shape):
    assert_chunks_match_single_call(data.draw, scheme, dtype, shape)


@given(st.data(), st.integers(1, 9), st.lists(st.integers(1, 4), max_size=3), st.sampled_from([1, 2, 4]))
def test_eye_and_dirac_ranges_match_single_init_call(data, inputs, kernel, groups):
    scheme = f"dirac(groups={groups})" if kernel else "eye"
    assert_chunks_match_single_call(data.draw, scheme, torch.bfloat16, (12, inputs, *kernel))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["kaiming_normal", "trunc_normal"])
def test_large_file_and_model_reinit_match_single_init_call(scheme, dtype, monkeypatch):
    model = torch.nn.Linear(1001, 803, bias=False, dtype=dtype)
    cs.open(model).reinit(init=scheme, seed=1).save("chunked.pth")
    cs.reinit(model, init=scheme, seed=1)
    monkeypatch.setattr(random_tensors.SeededRandomTensor, "read_unit", 1 << 30)
    cs.open(model).reinit(init=scheme, seed=1).save("whole.pth")
    expected = torch.load("whole.pth")["weight"]
    assert torch.equal(torch.load("chunked.pth")["weight"], expected) and torch.equal(model.weight, expected)
