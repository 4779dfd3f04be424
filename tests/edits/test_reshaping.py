import pytest
import torch
from helpers import assert_same_tensors
from hypothesis import given
from hypothesis import strategies as st

import ckptsurgeon as cs


@st.composite
def generate_tensor_and_dim(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 6, 90]), min_size=1, max_size=3))
    tensor = torch.randn(shape).to(draw(st.sampled_from([torch.float32, torch.bfloat16])))
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor, draw(st.integers(-len(shape), len(shape) - 1))


def open_tied_checkpoint(tensor):
    torch.save({"a": tensor, "b": tensor}, "in.pth")
    return cs.open("in.pth")


def assert_saved_tie_equals(edited, expected):
    """Save `edited`, and assert that `a` equals `expected` and shares its storage with `b`."""
    edited.save("out.pth", overwrite=True)
    result = torch.load("out.pth")
    torch.testing.assert_close(result["a"], expected)
    assert result["a"].data_ptr() == result["b"].data_ptr()


@given(generate_tensor_and_dim(), st.data())
def test_pick_resize_and_permute_match_torch(tensor_with_dim, data):
    tensor, dim = tensor_with_dim
    size = tensor.shape[dim]
    checkpoint = open_tied_checkpoint(tensor)
    indices = data.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=6))
    assert_saved_tie_equals(
        checkpoint.pick("a", indices, dim=dim), tensor.index_select(dim, torch.tensor(indices) % size)
    )
    order = data.draw(st.permutations(range(tensor.ndim)))
    assert_saved_tie_equals(checkpoint.permute("b", order), tensor.permute(order))
    mean = tensor.double().mean(dim, keepdim=True).to(tensor.dtype)
    assert_saved_tie_equals(checkpoint.resize("a", size + 2, dim=dim), torch.cat([tensor, mean, mean], dim))
    assert_saved_tie_equals(
        checkpoint.resize("a", size + 1, dim=dim, fill="zeros"), torch.cat([tensor, torch.zeros_like(mean)], dim)
    )
    assert_saved_tie_equals(checkpoint.resize("a", 1, dim=dim), tensor.narrow(dim, 0, 1))


@given(
    generate_tensor_and_dim().filter(lambda tensor_with_dim: tensor_with_dim[0].shape[tensor_with_dim[1]] > 1),
    st.booleans(),
)
def test_split_and_concat_match_torch(tensor_with_dim, equal):
    tensor, dim = tensor_with_dim
    sizes = [tensor.shape[dim] // 2] * 2 if equal else [1, tensor.shape[dim] - 1]
    parts = open_tied_checkpoint(tensor).split("{n}", "{n}.{x,y}", dim=dim, sizes=None if equal else sizes)
    assert_same_tensors(
        parts, {f"{n}.{p}": part for n in "ab" for p, part in zip("xy", tensor.split(sizes, dim), strict=True)}
    )
    assert_saved_tie_equals(parts.concat("{n}.{x,y}", "{n}", dim=dim), tensor)


@pytest.mark.parametrize(("dim", "fill", "fans"), [(1, "kaiming_normal", 1026), (0, "xavier_normal", 1026 + 1024)])
def test_resize_fill_uses_fan_of_full_tensor(dim, fill, fans):
    added = cs.open({"w": torch.zeros(1024, 1024)}).resize("w", 1026, dim=dim, fill=fill)["w"].narrow(dim, 1024, 2)
    assert added.std().item() == pytest.approx((2 / fans) ** 0.5, rel=0.1)


def test_split_and_concat_handle_large_stacks():
    stack = torch.randn(2, 1030, 520)
    parts = cs.open({"w": stack}).split("w", "{a,b}", dim=1, sizes=[510, 520])
    assert torch.equal(parts["b"], stack[:, 510:]) and torch.equal(
        parts.concat("{b,a}", "w", dim=1)["w"], stack.roll(520, 1)
    )
