"""Plain pickles, legacy torch files, NumPy weights, and unusual object graphs."""

import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
from advice_parsing import capture_error_message, parse_steps
from helpers import assert_identical, assert_same_tensors, build_net, raises_surgery_error, save_torchscript
from torch import nn

import ckptsurgeon as cs


class Closure:
    """Retains its reduce argument, as a function that dill pickles by value retains its globals."""

    def __init__(self, namespace):
        self.namespace = namespace

    def __reduce__(self):
        return Closure, (self.namespace,)


class Node:
    pass


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(2, 3)
        self.offsets = [torch.ones(3)]

    def forward(self, inputs):
        return self.memory(inputs)[0] + self.offsets[0]


def write_pickle(path, content, protocol=4):
    pathlib.Path(path).write_bytes(pickle.dumps(content, protocol))
    return cs.open(path)


def read_pickle(path):
    return pickle.loads(pathlib.Path(path).read_bytes())


def to_arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def build_views():
    weight = torch.randn(4, 4)
    eight_bit = torch.ones(2).to(torch.float8_e4m3fn)
    return {"weight": weight, "tied": weight, "row": weight[1], "codes": eight_bit, "empty": torch.ones(0), "epoch": 1}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("output_path", ["a.data", "b.pkl"])
def test_plain_pickle_of_tensors_retains_format(protocol, output_path):
    content = {name: value for name, value in build_views().items() if name != "codes"} | {"bias": torch.ones(2)}
    write_pickle("a.data", content, protocol).cast("fp16", only="bias").save(output_path, overwrite=True)
    output = read_pickle(output_path)
    assert_identical(output, content | {"bias": torch.ones(2).half()})
    assert output["tied"] is output["weight"]


def test_legacy_file_retains_format_in_place():
    content = build_views() | {"bias": torch.ones(2)}
    torch.save({**content, "codes": torch.ones(2)}, "a.pth", _use_new_zipfile_serialization=False)
    cs.open("a.pth").cast("fp8_e4m3", only="codes").set("epoch", 2).save("a.pth", overwrite=True)
    assert cs.open("a.pth").inspect().to_dict()["format"] == "legacy torch"
    output = torch.load("a.pth", weights_only=False)
    assert_identical(output, content | {"epoch": 2})
    assert output["row"].data_ptr() == output["weight"][1].data_ptr()
    with raises_surgery_error("no storage for the metadata"):
        cs.open("a.pth").set("metadata.author", "me").save("a.pth", overwrite=True)


def test_pkl_output_of_torch_file_is_torch_file():
    cs.open(build_net()).save("a.pkl")
    assert zipfile.is_zipfile("a.pkl")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_weights_are_edited_and_written_as_arrays(protocol):
    arrays = to_arrays(build_net())
    arrays["head.weight"] = np.asfortranarray(arrays["head.weight"])
    arrays["permuted"] = np.arange(24, dtype=">f4").reshape(2, 3, 4).transpose(1, 0, 2)
    other_values = {
        "rng": np.random.RandomState(0).get_state(),
        "losses": np.array([0.1, 0.2]),
        "__author__": "example",
    }
    checkpoint = write_pickle("a.pkl", {"model": arrays, **other_values}, protocol)
    assert list(checkpoint) == [f"model.{name}" for name in arrays]
    checkpoint.cast("fp16").insert("model.extra", torch.ones(2)).save("a.pkl", overwrite=True)
    output = read_pickle("a.pkl")
    expected = {name: array.astype("f2") if array.dtype.kind == "f" else array for name, array in arrays.items()}
    assert_identical(output, {"model": expected | {"extra": np.ones(2, "f4")}, **other_values})


def test_numpy_weights_support_load_and_check():
    expected = build_net()
    write_pickle("a.pkl", {"model": to_arrays(expected), "__author__": "example"})
    model = build_net()
    cs.load(model, "a.pkl")
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert write_pickle("b.pkl", {"weight": np.full(2, np.nan)}).check().problems == ["2 NaN in weight"]


def test_snapshot_restores_numpy_weights():
    content = {"model": to_arrays(build_net()), "losses": np.array([0.1]), "epoch": 1}
    write_pickle("a.pkl", content).snapshot("before")
    cs.open("a.pkl").cast("fp16").save("a.pkl", overwrite=True)
    cs.open("a.pkl").restore("before").save("a.pkl", overwrite=True)
    assert_identical(read_pickle("a.pkl"), content)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_bfloat16_array_error_has_valid_advice():
    edited = write_pickle("a.pkl", {"weight": np.ones((2, 2), "f4")}).cast("bf16")
    cast_to_half, convert = parse_steps(capture_error_message(edited.save, "b.pth"))
    cast_to_half(edited).save("b.pkl")
    convert(edited).save("b.pth")
    assert read_pickle("b.pkl")["weight"].dtype == np.float16
    assert torch.load("b.pth")["weight"].dtype is torch.bfloat16


def test_cast_skips_arrays_in_checkpoint_with_torch_tensors():
    random_state = np.random.RandomState(0)
    other_values = {"rng": random_state.get_state(), "statistics": {"mean": np.full((2, 2), 0.1), "std": np.ones(2)}}
    torch.save({"model": build_net().state_dict(), **other_values}, "a.pth")
    cs.open("a.pth").cast("bf16").scale("*", 2).save("b.pth")
    output = torch.load("b.pth", weights_only=False)
    assert_identical({name: output[name] for name in other_values}, other_values)
    resumed = np.random.RandomState()
    resumed.set_state(output["rng"])
    assert resumed.rand() == random_state.rand()


def test_equal_arrays_do_not_share_memory_after_save():
    write_pickle("a.pkl", {"first": np.zeros((40, 40)), "second": np.zeros((40, 40))}).save("b.pkl")
    assert not np.shares_memory(*read_pickle("b.pkl").values())


@pytest.mark.parametrize("first_key", ["closure", "namespace"])
@pytest.mark.parametrize("is_direct", [True, False])
def test_cycle_through_reduce_arguments_round_trips(first_key, is_direct):
    namespace = {}
    node = Node()
    node.closure = Closure(namespace)
    namespace["member"] = node.closure if is_direct else node
    content = {"closure": node.closure, "namespace": namespace}
    torch.save({first_key: content[first_key], **content, "weight": torch.ones(2)}, "a.pt")
    cs.open("a.pt").cast("fp16").save("b.pt")
    output = torch.load("b.pt", weights_only=False)
    member = output["namespace"]["member"]
    assert output["closure"].namespace is output["namespace"]
    assert (member if is_direct else member.closure) is output["closure"]


def test_cycle_through_set_member_round_trips():
    node = Node()
    node.siblings = {node}
    torch.save({"siblings": node.siblings}, "a.pt")
    cs.open("a.pt").save("b.pt")
    siblings = torch.load("b.pt", weights_only=False)["siblings"]
    assert next(iter(siblings)).siblings is siblings


def test_torchscript_lstm_converts_to_state_dict():
    model = Recurrent()
    save_torchscript(model, "a.pt")
    cs.open("a.pt").save("b.safetensors")
    assert_same_tensors(cs.open("b.safetensors"), {**model.state_dict(), "offsets.0": model.offsets[0]})
