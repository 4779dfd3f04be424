import contextlib

import pytest
import torch
from helpers import assert_identical, assert_same_tensors, build_net, save_with_optimizer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs


def test_renumber_assigns_consecutive_numbers_in_numeric_order():
    weights = {f"{side}.h.{number}.w": torch.tensor(number) for side in "ab" for number in (1, 2, 10)}
    edited = cs.open(weights).renumber("*.h")
    assert {name: int(tensor) for name, tensor in edited.items()} == {
        f"{side}.h.{new}.w": old for side in "ab" for new, old in enumerate((1, 2, 10))
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_renamed_dynamically_quantized_state_dict_loads(run):
    def build_quantized_model():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))

    source = build_quantized_model()
    model = build_quantized_model()
    torch.save(nn.ModuleDict({"module": source}).state_dict(), "a.pth")
    run("rename module '' a.pth -o b.pth")
    model.load_state_dict(torch.load("b.pth"))
    assert torch.equal(model(torch.eye(4)), source(torch.eye(4)))


def test_rename_preserves_containers():
    optimizer = save_with_optimizer()
    before = torch.load("a.pth")
    cs.open("a.pth").rename("optimizer", "opt").rename("model", "state_dict").save("b.pth")
    assert_identical(torch.load("b.pth"), {"state_dict": before["model"], "opt": before["optimizer"]})
    cs.open("a.pth").drop("model").rename("optimizer", "").save("c.pth")
    optimizer.load_state_dict(torch.load("c.pth"))
    cs.open("a.pth").drop("optimizer.{state.0,param_groups.0}").renumber("optimizer.*").save("d.pth")
    result = torch.load("d.pth")["optimizer"]
    assert list(result["state"]) == [0, 1, 2] and result["param_groups"] == before["optimizer"]["param_groups"][1:]
    cs.open("a.pth").rename("model", "model.module").save("e.pth")
    assert list(torch.load("e.pth")["model"]) == [f"module.{name}" for name in before["model"]]


def test_rename_moves_or_flattens_pickled_model():
    model = build_net()
    torch.save({"model": model, "epoch": 1}, "a.pth")
    cs.open("a.pth").rename("model", "net").save("b.pth")
    assert_identical(torch.load("b.pth", weights_only=False)["net"], model)
    cs.open("a.pth").drop("epoch").rename("model", "").save("c.pth")
    assert_same_tensors(torch.load("c.pth"), model.state_dict())


SEGMENTS = st.sampled_from(["a", "b", "c"])


TREES = st.recursive(
    st.none(),
    lambda inner: st.dictionaries(SEGMENTS, inner, min_size=1) | st.lists(inner, min_size=1, max_size=2),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.dictionaries(SEGMENTS, TREES, min_size=1), st.data())
def test_random_renames_of_nested_file_round_trip(tree, data):
    def with_tensors(node):
        if isinstance(node, dict):
            return {key: with_tensors(child) for key, child in node.items()}
        return [with_tensors(child) for child in node] if node else torch.rand(1)

    checkpoint = cs.open(with_tensors(tree))
    for _ in range(3):
        segments = data.draw(st.sampled_from(list(checkpoint))).split(".")
        old = ".".join(segments[: data.draw(st.integers(0, len(segments)))])
        with contextlib.suppress(cs.SurgeryError):
            checkpoint = checkpoint.rename(old, ".".join(data.draw(st.lists(SEGMENTS, max_size=2))))
    checkpoint.save("a.pth", overwrite=True)
    assert_same_tensors(cs.open("a.pth"), checkpoint)
