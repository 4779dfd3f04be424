"""DCP directories in one process, with torch's own loader as the oracle."""

import argparse
import collections
import copy
import os
import pathlib
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    build_tiny_model,
    corrupt_file,
    interrupt_at_each_step,
    raises_surgery_error,
    read_directory_files,
    requires_posix,
    run_python,
    train_model,
)
from hypothesis import given, reject
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._pytree import tree_map_only

import ckptsurgeon as cs
from ckptsurgeon import limits
from ckptsurgeon.formats.dcp import layout as dcp_layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load_with_torch(directory):
    dcp_to_torch_save(directory, "by-torch.pth")
    return torch.load("by-torch.pth", weights_only=False)


def read_metadata(directory):
    return dcp.FileSystemReader(directory).read_metadata()


TENSORS = st.builds(
    lambda shape, dtype: (100 * torch.rand(shape)).to(dtype),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn]),
)
KEYS = st.sampled_from(["a", "b", "c.d", "0"])
STATES = st.recursive(
    TENSORS | st.integers(0, 9) | st.none() | st.just("text"),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(STATES, st.sampled_from([1, 8, 50, 1 << 20]))
def test_saved_dcp_matches_torch_planner_and_is_loadable(monkeypatch, state, chunk_bytes):
    monkeypatch.setattr(dcp_layout, "_CHUNK_BYTES", chunk_bytes)
    content = {"state": state, "w": torch.arange(12.0).view(3, 4).T}
    dcp.save(content, checkpoint_id="reference")
    try:
        dcp.load(copy.deepcopy(content), checkpoint_id="reference")
    except dcp.CheckpointException:  # torch cannot load some of its own, such as [{}, []]
        reject()
    cs.open(content).save("output", format="dcp", overwrite=True)
    assert read_metadata("output").planner_data == read_metadata("reference").planner_data
    for _ in range(2):
        zeroed_content = tree_map_only(torch.Tensor, torch.zeros_like, content)
        dcp.load(zeroed_content, checkpoint_id="output")
        assert_identical(zeroed_content, content)
        cs.open("output").save("output", overwrite=True)


def test_non_tensor_values_retain_classes_and_keys():
    content = {"args": argparse.Namespace(lr=0.1), "steps": collections.Counter([30, 60]), "w": torch.ones(2)}
    torch.save(content, "a.pth")
    cs.open("a.pth").set("args.lr", 0.2).save("b", format="dcp")
    assert load_with_torch("b")["args"].lr == 0.2
    assert load_with_torch("b")["steps"] == {"30": 1, "60": 1}

    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"config": {"depth": 2}, "w": torch.ones(2)}, checkpoint_id="c", planner=planner)
    cs.open("c").set("config.depth", 3).save("c", overwrite=True)
    assert list(read_metadata("c").state_dict_metadata) == ["config", "w"]
    assert load_with_torch("c")["config"]["depth"] == 3


def test_large_tensor_is_split_into_bounded_chunks():
    weight = torch.randn(3, 5_000_000)
    cs.open({"w": weight}).save("a", format="dcp", shard_size="25MB")
    assert max(chunk.sizes.numel() for chunk in read_metadata("a").state_dict_metadata["w"].chunks) <= 4 << 20
    assert max(map(len, read_directory_files("a").values())) <= 25e6
    assert torch.equal(load_with_torch("a")["w"], weight)


@pytest.mark.parametrize("writer", ["torch", "ckptsurgeon"])
def test_tied_embedding_edit_applies_to_all_names(writer):
    model = build_tied_model()
    content = {"model": model.state_dict()}
    if writer == "torch":
        dcp.save(content, checkpoint_id="a")
    else:
        cs.open(content).save("a", format="dcp")
    with raises_surgery_error("embed.weight is tied to model.head.weight"):
        cs.open("a").reinit("model.embed", init="ones")
    cs.open("a").resize("model.embed", 8).reinit("model.{embed,head}", init="ones").save("a", overwrite=True)
    model = build_tied_model(8)
    content = {"model": model.state_dict()}
    dcp.load(content, checkpoint_id="a")
    assert model.embed.weight.unique().tolist() == [1]


def test_tie_is_inferred_from_optimizer_state():
    model = build_tiny_model("bert")
    model.cls.predictions.bias.data.normal_()
    dcp.save(
        dict(zip("mo", get_state_dict(model, torch.optim.Adam(model.parameters())), strict=True)), checkpoint_id="a"
    )
    with raises_surgery_error("predictions.bias is tied to m.cls.predictions.decoder.bias"):
        cs.open("a").reinit("m.cls.predictions.bias", init=7)


def test_copied_layers_and_zero_tensors_are_not_tied():
    layer = torch.randn(4, 4)
    zeros = torch.zeros(4, 4)
    dcp.save({"h.0.w": layer, "h.1.w": layer.clone(), "embed.w": zeros, "head.w": zeros.clone()}, checkpoint_id="a")
    assert cs.open("a").resize(["h.0", "head"], 9).save("b.pth").written == ["h.0.w", "head.w"]


def test_equal_weights_with_separate_optimizer_state_are_not_tied():
    model = build_tied_model()
    model.head.weight = torch.nn.Parameter(model.embed.weight.clone())
    weights, state = get_state_dict(model, torch.optim.Adam(model.parameters()))
    dcp.save({"model": weights, "optim": state}, checkpoint_id="a")
    assert cs.open("a").reinit("model.embed", init="ones")["model.head.weight"].equal(model.head.weight)


@pytest.mark.parametrize("mode", ["follow", "reset"])
def test_split_and_learning_rate_propagate_to_flattened_optimizer(mode):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model = build_net(classes=4)
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True)), checkpoint_id="a")
    edited = cs.open("a").split("m.head", "m.{left,right}").set("o.param_groups.body.0.bias.lr", 0.5)
    edited.save("a", overwrite=True, optimizer=mode)

    model.zero_grad()  # otherwise torch creates no state to load into
    halves = torch.nn.ModuleDict({"body": model.body, "left": torch.nn.Linear(8, 2), "right": torch.nn.Linear(8, 2)})
    resumed = torch.optim.Adam([{"params": [parameter]} for parameter in halves.parameters()])
    content = dict(zip("mo", get_state_dict(halves, resumed, options=options), strict=True))
    dcp.load(content, checkpoint_id="a")
    set_state_dict(halves, resumed, model_state_dict=content["m"], optim_state_dict=content["o"], options=options)
    expected_exp_avg = optimizer.state[model.head.weight]["exp_avg"][2:] * (mode == "follow")
    assert torch.equal(resumed.state[halves.right.weight]["exp_avg"], expected_exp_avg)
    assert [group["lr"] for group in resumed.param_groups[:3]] == [0.001, 0.5, 0.001]
    assert not any("head" in name for name in read_metadata("a").state_dict_metadata)


def test_save_retains_and_copies_other_files(run):
    dcp.save(build_net().state_dict(), storage_writer=dcp.FileSystemWriter("a", single_file_per_rank=False))
    torch.save({"epoch": 3}, "a/extra.pt")
    run("snapshot before a")
    run("cast bf16 a --in-place")
    run("convert a -o b --format dcp")
    assert sorted(os.listdir("a")) == sorted(os.listdir("b")) == [".metadata", "__0_0.distcp", "extra.pt"]
    run("restore before a --in-place")
    assert load_with_torch("a")["head.bias"].dtype is torch.float32
    pathlib.Path("a/config.json").write_text("{}")
    assert "--keep-config" in run("drop head a --in-place", code=1).stderr
    run("drop head a --in-place --keep-config")


def test_lightning_values_are_read_and_written(run):
    dcp.save({"state_dict": build_net().state_dict()}, checkpoint_id="a")
    torch.save({"epoch": 3, "loops": {"best": torch.tensor(0.5)}}, "a/meta.pt")
    run("snapshot before a")
    run("apply -e 'set epoch 0' -e 'set note new' a --in-place")
    assert torch.load("a/meta.pt") == {"epoch": 0, "loops": {"best": 0.5}, "note": "new"}
    assert list(load_with_torch("a")) == ["state_dict"]
    run("restore before a --in-place")
    run("convert a -o single.ckpt")
    assert torch.load("a/meta.pt")["epoch"] == torch.load("single.ckpt")["epoch"] == 3


@pytest.mark.parametrize("prefix", ["", "model"])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {})])
def test_transformers_directory_converts_to_model_names(kind, settings, prefix):
    model = build_tiny_model(kind, **settings)
    model.save_pretrained("a")
    (cs.open("a").rename("", prefix) if prefix else cs.open("a")).save("b", format="dcp")
    loaded_model = build_tiny_model(kind, **settings)
    state = loaded_model.state_dict()
    dcp.load({prefix: state} if prefix else state, checkpoint_id="b")
    assert_same_tensors(loaded_model.state_dict(), model.state_dict())
    assert len(read_metadata("b").state_dict_metadata) == len(state)


@pytest.mark.parametrize("optimizer_path", ["optimizer_0/", "optimizer.bin"])
def test_sibling_optimizer_requires_editing_parent_directory(optimizer_path, run):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights}, checkpoint_id="a/pytorch_model_fsdp_0")
    cs.open(state).save(f"a/{optimizer_path}", format="dcp" if optimizer_path.endswith("/") else None)
    cs.open(model).save("a/model.safetensors")
    assert "after moving the other copy" in run("resize model.head 5 a/pytorch_model_fsdp_0 --in-place", code=1).stderr
    os.unlink("a/model.safetensors")
    run("snapshot before a")
    run("convert a --weights-only --in-place")
    run("restore before a --in-place")
    run("resize '*.head' 5 a --in-place")
    assert cs.open(f"a/{optimizer_path}")["state.head.bias.exp_avg"].shape == (5,)


def test_transformers_conversion_rejects_format_conflicts(run):
    model = build_tiny_model("llama")
    model.save_pretrained("a")
    run("drop model.layers.1 a -o b --format dcp")
    assert sorted(os.listdir("b")) == [".metadata", "__0_0.distcp"]
    assert_same_tensors(load_with_torch("b"), {n: t for n, t in model.state_dict().items() if "layers.1" not in n})
    before = read_directory_files()
    for line, message in [
        ("convert a -o b/ --overwrite", "--format dcp"),
        ("convert b -o a/ --overwrite --format dcp", "another format"),
        ("convert a --in-place --format dcp", "another format"),
        ("set config.rms_norm_eps 0.1 a -o c --format dcp", "has no config"),
        ("convert b -o c.pth --format dcp", "has the suffix of a file"),
    ]:
        assert message in run(line, code=1 + ("c.pth" in line)).stderr
    assert read_directory_files() == before


def test_save_rejects_unsupported_content():
    with raises_surgery_error("two entries under the name a.b"):
        cs.open({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}).save("a", format="dcp")
    with raises_surgery_error("only plain tensors"):
        cs.open({"a": torch.eye(2).to_sparse()}).save("a", format="dcp")
    cycle = {"w": torch.ones(1)}
    cycle["self"] = cycle
    torch.save(cycle, "cycle.pth")
    with raises_surgery_error("levels of nesting"):
        cs.open("cycle.pth").save("a", format="dcp")
    with raises_surgery_error("format cannot be 'zero'"):
        cs.open(build_net()).save("a", format="zero")
    assert os.listdir() == ["cycle.pth"]


@pytest.mark.parametrize("has_common_file", [True, False])
def test_megatron_directory_is_read_only(has_common_file):
    dcp.save({"w": torch.ones(2)}, checkpoint_id="a")
    pathlib.Path("a/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    if has_common_file:
        torch.save({"iteration": 3}, "a/common.pt")
        with raises_surgery_error("would lose: common.pt"):
            cs.open("a").save("b", format="dcp")
    with raises_surgery_error("a Megatron checkpoint"):
        cs.open("a").cast("bf16").save("a", overwrite=True)
    report = cs.open("a").save("b", format="dcp", weights_only=has_common_file)
    assert sorted(os.listdir("b")) == [".metadata", "__0_0.distcp"]
    assert "metadata.json" in report.text()


def test_unrelated_metadata_json_is_not_detected_as_megatron():
    dcp.save({"w": torch.ones(2)}, checkpoint_id="a")
    pathlib.Path("a/metadata.json").write_text('{"step": 3}')
    cs.open("a").cast("bf16").save("a", overwrite=True)
    assert load_with_torch("a")["w"].dtype is torch.bfloat16


def test_corrupt_chunk_fails_crc_check():
    weight = torch.randn(100)
    dcp.save({"w": weight}, checkpoint_id="a")
    corrupt_file("a/__0_0.distcp", weight.numpy().tobytes())
    with raises_surgery_error("CRC"):
        cs.open("a").save("a", overwrite=True)


def test_save_rejects_concurrently_modified_directory():
    dcp.save({"w": torch.ones(2)}, checkpoint_id="a")
    edited = cs.open("a").cast("bf16")
    cs.open({"w": torch.zeros(2)}).save("a", format="dcp", overwrite=True)
    with raises_surgery_error("has changed since"):
        edited.save("a", overwrite=True)


@requires_posix
def test_killed_save_is_atomic():
    def save_old_checkpoint():
        cs.open({"a": torch.ones(300), "b": torch.ones(300)}).save("a", format="dcp", shard_size="3KB", overwrite=True)

    for _ in interrupt_at_each_step(save_old_checkpoint, lambda: cs.open("a").reinit(init=2).save("a", overwrite=True)):
        assert torch.cat(list(cs.open("a").values())).unique().tolist() in ([1], [2])


@requires_posix
def test_shard_count_may_exceed_open_file_limit():
    state = {f"{number}.w": torch.full((2,), float(number)) for number in range(1100)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("a", single_file_per_rank=False, sync_files=False))
    code = "import resource, ckptsurgeon as cs; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
    run_python("-c", code + "cs.open('a').cast('fp16').save('a', overwrite=True)")
    assert_same_tensors(load_with_torch("a"), {name: tensor.half() for name, tensor in state.items()})


def test_metadata_limit_scales_with_shard_bytes(monkeypatch):
    state = {f"{number}.w": torch.ones(2) for number in range(100)}
    dcp.save(state, checkpoint_id="input")
    monkeypatch.setattr(limits, "MAX_PICKLE_OPCODES", 2000)
    monkeypatch.setattr(limits, "MAX_PICKLE_OBJECTS", 2000)
    with raises_surgery_error("limit of 2,000"):
        cs.open("input")
    with raises_surgery_error("limit of 2,000"):
        cs.open(state).save("output", format="dcp")
    monkeypatch.setattr(limits, "DCP_SHARD_BYTES_PER_SCALE", 5000)
    cs.open("input").save("output", format="dcp")
    assert_same_tensors(cs.open("output"), state)


def test_reopened_file_must_be_unchanged(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 2)
    checkpoint = cs.open({"w": torch.ones(2)})
    for name in "ab":
        checkpoint.save(f"{name}.pth")
    first = cs.open("a.pth")
    second = cs.open("b.pth")
    assert first["w"].equal(second["w"])
    cs.open({"w": torch.zeros(2)}).save("b.pth", overwrite=True)
    with raises_surgery_error("changed after it was opened"):
        second["w"]


def test_reading_metadata_executes_no_pickled_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    os.mkdir("a")
    pathlib.Path("a/.metadata").write_bytes(pickle.dumps(Payload()))
    with raises_surgery_error("malformed"):
        cs.open("a")
    assert not os.path.exists("ran")
