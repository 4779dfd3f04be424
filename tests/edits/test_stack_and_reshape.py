import math

import pytest
import torch
from helpers import assert_same_tensors, raises_surgery_error, run_python
from hypothesis import given
from hypothesis import strategies as st

import ckptsurgeon as cs

SHAPES = st.lists(st.integers(0, 4), max_size=3)


@given(SHAPES, st.integers(1, 12), st.data())
def test_stack_and_unstack_match_torch(shape, part_count, data):
    dim = data.draw(st.integers(-len(shape) - 1, len(shape)))
    parts = {f"h.{i}.e.{n}.w": torch.randn(shape) for i in range(2) for n in range(part_count)}
    torch.save(parts, "a.pth")
    pattern = f"h.{{i}}.e.{{0..{part_count - 1}}}"
    stacked = cs.open("a.pth").stack(pattern, "h.{i}.e", dim=dim)
    stacked.save("b.safetensors", overwrite=True)
    expected = {f"h.{i}.e.w": torch.stack([parts[f"h.{i}.e.{n}.w"] for n in range(part_count)], dim) for i in range(2)}
    for checkpoint in (stacked, cs.open("b.safetensors")):
        assert_same_tensors(checkpoint, expected)
        assert_same_tensors(checkpoint.unstack("h.{i}.e", pattern, dim=dim), parts)


def test_concat_and_split_preserve_range_order():
    parts = {f"w{number}": torch.tensor([number]) for number in range(12)}
    joined = cs.open(parts).concat("w{11..9,0, 1..8}", "all")
    assert joined["all"].tolist() == [11, 10, 9, *range(9)]
    assert_same_tensors(joined.split("all", "w{11..9,0..8}"), parts)
    assert cs.open(parts).stack("re:^w{0..1}$", "two")["two"].tolist() == [[0], [1]]


@given(SHAPES, st.data())
def test_reshape_matches_torch(shape, data):
    tensor = torch.randn(shape)
    sizes = data.draw(st.permutations([*shape, 1]))
    new_shape = [-1, *sizes[1:]] if math.prod(sizes[1:]) else sizes
    for source in (tensor, tensor.permute([*range(len(shape))][::-1])):
        torch.save({"w": source}, "a.pth")
        assert_same_tensors(
            cs.open("a.pth").reshape("w", ",".join(map(str, new_shape))), {"w": source.reshape(new_shape)}
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda checkpoint: checkpoint.stack("e.{0..7}.w", "w"),
            r"names 8 parts, but only 3 can be found. No tensor matches e.\{3..7\}.w",
        ),
        (
            lambda checkpoint: checkpoint.stack("e.{0..2}", "all"),
            r"all.b cannot be built.*3 parts, but only 1 can be found",
        ),
        (
            lambda checkpoint: checkpoint.stack("{e.0.w,odd}", "w"),
            r"e.0.w is float32 \(2, 3\), odd is float32 \(3, 2\)",
        ),
        (lambda checkpoint: checkpoint.stack("e.{0..2}.w", "w", dim=3), "no dimension 3"),
        (lambda checkpoint: checkpoint.stack("e.{0..-1}.w", "w"), "must have non-negative bounds"),
        (lambda checkpoint: checkpoint.stack("x.{0..2}", "w"), "matches nothing"),
        (lambda checkpoint: checkpoint.stack("e.{i}.w", "w"), "must name the parts"),
        (lambda checkpoint: checkpoint.stack("e.{0..2}.w", "odd"), "name of two"),
        (
            lambda checkpoint: checkpoint.unstack("odd", "p.{0..1}"),
            r"with 3 parts in dimension 0, but 'p.\{0..1\}' names 2",
        ),
        (
            lambda checkpoint: checkpoint.reshape("odd", "4,2"),
            r"\(3, 2\) with 6 elements, but the new shape \(4, 2\) requires 8",
        ),
        (lambda checkpoint: checkpoint.reshape("odd", "4,-1"), "requires a multiple of 4"),
        (lambda checkpoint: checkpoint.reshape("odd", "-1,-1"), "not a shape"),
        (lambda checkpoint: checkpoint.reshape("odd", [2.0, 3]), "not a shape"),
        (lambda checkpoint: checkpoint.reshape("odd", [1] * 40 + [6]), "32 dimensions"),
    ],
)
def test_shape_errors_name_actual_and_expected_values(edit, message):
    tensors = {f"e.{number}.w": torch.ones(2, 3) for number in range(3)}
    with raises_surgery_error(message):
        edit(cs.open(tensors | {"e.0.b": torch.ones(2), "odd": torch.ones(3, 2)}))


def test_structural_edits_are_lazy_and_do_not_import_torch():
    torch.save({f"h.{number}.w": torch.ones(4, 4) for number in range(2)}, "a.pth")
    code = """
import sys, ckptsurgeon as cs
from ckptsurgeon.tensors.lazy import StoredTensor
checkpoint, read_into = cs.open("a.pth"), StoredTensor.read_into
StoredTensor.read_into = None
checkpoint = checkpoint.layers("h", "0,1,1").duplicate("h.0", "h.3").stack("h.{0..3}", "all").reshape("all", "2,-1")
checkpoint = checkpoint.unstack("all", "{a,b}").scale("a", 2).nest("model")
StoredTensor.read_into = read_into
checkpoint.save("b.pth")
print("torch" in sys.modules)
"""
    assert run_python("-c", code) == "False\n"
    assert_same_tensors(torch.load("b.pth")["model"], {"a.w": torch.full((32,), 2.0), "b.w": torch.ones(32)})
