"""Results that torch computes on its tensors equal those that NumPy computes on the same bytes from a file."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptsurgeon.devices import device_transfer, statistics, torch_evaluation
from ckptsurgeon.devices.equality import find_unequal_pairs
from ckptsurgeon.devices.range_checks import find_out_of_range_values
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, OwnedTensor, TorchTensor, subsample_tensor, to_array
from ckptsurgeon.devices.write_executor import write_tensors
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.lazy import ArrayTensor
from ckptsurgeon.views.distances import compute_distances

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SHAPES = st.lists(st.integers(1, 6), max_size=3).map(tuple)
SPECIAL = [0.0, math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(device_transfer, "DEVICE_CHUNK_ELEMENTS", 7)
    monkeypatch.setattr(torch_evaluation, "CHUNK_ELEMENTS", 2)
    monkeypatch.setattr(statistics, "CHUNK_ELEMENTS", 7)
    monkeypatch.setattr(statistics, "_PREFIX_ELEMENTS", 3)


@st.composite
def generate_tensor(draw, shape, dtype, special=SPECIAL):
    """Generate a contiguous or transposed tensor, sometimes with `special` values."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = 3 * torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64)
    for value in draw(st.lists(st.sampled_from(special), max_size=3)) if special and draw(st.booleans()) else ():
        values.view(-1)[draw(st.integers(0, values.numel() - 1))] = value
    values = values.to(dtype)
    return values.transpose(0, -1).contiguous().transpose(0, -1) if shape and draw(st.booleans()) else values


def as_array_tensor(tensor):
    return ArrayTensor(DTYPES_BY_TORCH_DTYPE[tensor.dtype], to_array(tensor).copy())


def as_double(data):
    return torch.from_numpy(data.to_array().astype(np.float64))


@given(
    st.data(),
    SHAPES,
    st.sampled_from(FLOATS),
    st.sampled_from(FLOATS),
    st.sampled_from([0, 1e-60, 0.005, 0.25, 0.49999999, 0.5, 0.9, 0.999999999, 1]),
    st.sampled_from(["same device", "owned", "host", "file", "constant"]),
)
def test_torch_blends_and_slices_match_numpy(device, data, shape, first_dtype, second_dtype, strength, source):
    current = data.draw(generate_tensor(shape, first_dtype))
    new = data.draw(generate_tensor(shape, data.draw(st.sampled_from([first_dtype, second_dtype]))))
    dim = data.draw(st.integers(0, len(shape) - 1)) if shape and data.draw(st.booleans()) else None
    rows = None if dim is None else data.draw(st.lists(st.booleans(), min_size=shape[dim], max_size=shape[dim]))
    update = PartialUpdate(strength, rows, dim or 0)
    target = current.to(device, copy=True)
    lazy_new = {
        "same device": TorchTensor(new.to(device)),
        "owned": OwnedTensor(new.to(device)),
        "host": TorchTensor(new),
        "file": as_array_tensor(new),
        "constant": build_constant_tensor(0.5, DTYPES_BY_TORCH_DTYPE[new.dtype], shape, "w"),
    }[source]
    expected = update.apply_update(
        as_array_tensor(current), lazy_new if source == "constant" else as_array_tensor(new), "w"
    )
    write_tensors([(target, update.apply_update(TorchTensor(target), lazy_new, "w"))])
    rounding = 2 * max(torch.finfo(first_dtype).eps, 0 if torch.float64 in (first_dtype, new.dtype) else 2**-23)
    torch.testing.assert_close(
        target.cpu().double(), as_double(expected), rtol=rounding, atol=12 * rounding, equal_nan=True
    )


@pytest.mark.parametrize("strength", [1e-60, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blend_preserves_infinities_and_extreme_values(device, dtype, strength):
    max_value = torch.finfo(dtype).max
    current = torch.tensor([-math.inf, -math.inf, 1, -max_value, -max_value, 0.1], dtype=dtype)
    new = torch.tensor([-math.inf, 1, -math.inf, -max_value, max_value, 0.1], dtype=dtype)
    expected = [-math.inf] * 3 + [-max_value, (2 * strength - 1) * max_value, new[-1].item()]
    for index, value in enumerate(expected):  # separately, so that no element affects the range check of another
        target = current[index].clone()
        write_tensors(
            [(target, PartialUpdate(strength).apply_update(TorchTensor(target), TorchTensor(new[index]), "w"))]
        )
        assert target.item() == (pytest.approx(value, rel=0.01) if index == 4 else value)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.uint16, torch.bool, torch.int64])
def test_blends_and_slices_support_uncommon_dtypes(device, dtype):
    current, new = ((torch.rand(5, 4, device="cpu") * 3).floor().to(dtype) for _ in range(2))
    update = PartialUpdate(0.5, [1, 3], 1)
    target = current.to(device, copy=True)
    write_tensors([(target, update.apply_update(TorchTensor(target), TorchTensor(new), "w"))])
    expected = update.apply_update(as_array_tensor(current), as_array_tensor(new), "w").to_array()
    assert to_array(target).tobytes() == expected.tobytes() != to_array(current).tobytes()


@given(st.data(), SHAPES, st.sampled_from([*FLOATS, torch.float8_e5m2]), st.booleans())
def test_byte_comparison_detects_sign_bit(device, data, shape, dtype, is_cross_device):
    first = data.draw(generate_tensor(shape, dtype, [0.0, math.nan]))
    second = first.clone(memory_format=torch.contiguous_format)
    is_changed = data.draw(st.booleans())
    if is_changed:  # the sign's bit of one element, which `==` overlooks in a zero
        second.view(-1).view(torch.uint8)[(data.draw(st.integers(1, first.numel()))) * first.itemsize - 1] ^= 128
    pair = TorchTensor(first.to(device)), TorchTensor(second if is_cross_device else second.to(device))
    assert statistics.detect_byte_differences([pair]) == {0: is_changed}
    assert find_unequal_pairs([(as_array_tensor(first), as_array_tensor(second))]) == ({0} if is_changed else set())


@given(st.data(), SHAPES, st.sampled_from([*FLOATS, torch.int32]), st.sampled_from(FLOATS), st.booleans())
def test_torch_distances_match_numpy(device, data, shape, first_dtype, second_dtype, is_cross_device):
    special = [*SPECIAL, 1e-25, 1e25] if first_dtype.is_floating_point else []
    first = data.draw(generate_tensor(shape, first_dtype, special))
    second = data.draw(generate_tensor(shape, second_dtype, special))
    [actual] = compute_distances(
        [(TorchTensor(first.to(device)), TorchTensor(second if is_cross_device else second.to(device)))]
    )
    [expected] = compute_distances([(as_array_tensor(first), as_array_tensor(second))])
    assert vars(actual) == pytest.approx(vars(expected), rel=1e-5, abs=0, nan_ok=True)


@given(
    st.data(),
    SHAPES,
    st.sampled_from([torch.float64, torch.float32, torch.int64]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8]),
)
def test_torch_range_check_matches_numpy(device, data, shape, source, target):
    special = [128, -129, 449, 65504, 65505, *([3.4e38, *SPECIAL] if source.is_floating_point else [])]
    values = data.draw(generate_tensor(shape, source, special))
    actual, expected = (
        find_out_of_range_values([(lazy, DTYPES_BY_TORCH_DTYPE[target])])
        for lazy in (TorchTensor(values.to(device)), as_array_tensor(values))
    )
    exact = values.double()
    limits = (torch.finfo if target.is_floating_point else torch.iinfo)(target)
    out_of_range = (exact < limits.min) | (exact > limits.max)
    out_of_range = out_of_range & exact.isfinite() if target.itemsize == 2 else out_of_range
    out_of_range = out_of_range if target.is_floating_point else out_of_range | (exact != exact.trunc())
    assert str(actual) == str(expected) and bool(actual) == bool(out_of_range.any())


def test_subsample_is_independent_of_strides(device, monkeypatch):
    monkeypatch.setattr(device_transfer, "DEVICE_CHUNK_ELEMENTS", 1000)
    values = torch.randn(97, 103).T
    assert torch.equal(subsample_tensor(values), subsample_tensor(values.contiguous()))
