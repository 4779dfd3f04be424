import argparse
import collections
import dataclasses
import enum
import os
import pathlib
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    FIXTURES,
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    raises_surgery_error,
    run_python,
    save_torchscript,
    train_model,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE

PLAIN_DTYPES = [
    dtype for dtype, lazy_dtype in DTYPES_BY_TORCH_DTYPE.items() if not lazy_dtype.name.startswith(("q", "bits"))
]


SAFETENSORS_DTYPES = [
    dtype for dtype in PLAIN_DTYPES if DTYPES_BY_TORCH_DTYPE[dtype].code and "float4" not in str(dtype)
]


def load_with_torch(path, **kwargs):
    return torch.load(path, weights_only=False, map_location="cpu", **kwargs)


def flatten_tensors(node, prefix=""):
    if isinstance(node, nn.Module):
        node = node.state_dict()
    if isinstance(node, torch.Tensor):
        return {prefix[:-1] or "tensor": node}
    if not isinstance(node, (dict, list, tuple)):
        return {}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {name: tensor for key, child in items for name, tensor in flatten_tensors(child, f"{prefix}{key}.").items()}


@st.composite
def generate_tensor(draw, dtypes=PLAIN_DTYPES, views=True):
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    content = torch.randint(
        2 if dtype is torch.bool else 256,
        (int(np.prod(shape)) * dtype.itemsize + 16,),
        dtype=torch.uint8,
        generator=torch.Generator().manual_seed(draw(st.integers(0, 99))),
    )
    tensor = content.view(dtype)[: int(np.prod(shape))].view(shape)
    view_kind = (
        draw(st.sampled_from(["as is", "transposed", "stepped", "expanded", "conjugated"]))
        if views and shape
        else "as is"
    )
    if view_kind == "conjugated":
        return tensor.conj() if dtype in (torch.complex64, torch.complex128) else tensor
    return {
        "as is": lambda: tensor,
        "transposed": lambda: tensor.transpose(0, -1),
        "stepped": lambda: tensor[..., 1::2],
        "expanded": lambda: tensor.expand(2, *shape),
    }[view_kind]()


KEYS = st.text("abc_/ é\n", min_size=1, max_size=3) | st.integers(0, 3)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=300) | st.binary(min_size=1, max_size=4)
)


TREES = st.recursive(
    generate_tensor() | SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=10,
)


@given(st.dictionaries(KEYS, TREES, min_size=1, max_size=4), st.sampled_from([2, 3, 4, 5]), st.booleans())
def test_random_checkpoints_round_trip(tree, protocol, use_zip):
    torch.save(
        {**tree, "gone": torch.ones(1)}, "a.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=use_zip
    )
    checkpoint = cs.open("a.pth").drop("gone")
    assert_same_tensors(checkpoint, flatten_tensors(tree))
    checkpoint.save("b.pth", overwrite=True)
    assert_identical(load_with_torch("b.pth"), tree)
    assert_identical(load_with_torch("b.pth", mmap=True), tree)
    if protocol == 2:
        assert_identical(torch.load("b.pth", weights_only=True), tree)
    cs.open(tree).save("c.pth", overwrite=True)
    assert_identical(load_with_torch("c.pth"), tree)


@given(
    st.dictionaries(
        st.text('ab.é"\n', min_size=1, max_size=4),
        generate_tensor(SAFETENSORS_DTYPES, views=False),
        min_size=1,
        max_size=5,
    )
)
def test_random_safetensors_round_trip(weights):
    save_file({name: tensor.clone() for name, tensor in weights.items()}, "a.safetensors", {"note": "é"})
    assert_same_tensors(cs.open("a.safetensors"), weights)
    cs.open("a.safetensors").save("b.pth", overwrite=True)
    cs.open("b.pth").save("c.safetensors", overwrite=True)
    assert_same_tensors(torch.load("b.pth"), weights)
    assert_same_tensors(load_file("c.safetensors"), weights)
    assert safetensors.safe_open("c.safetensors", "pt").metadata() == {"note": "é", "format": "pt"}


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Settings:
    size: int
    scale: torch.Tensor = dataclasses.field(compare=False)

    class Inner:
        pass


@pytest.mark.parametrize(("protocol", "use_zip"), [(2, True), (5, True), (1, False), (2, False), (4, False)])
def test_edit_preserves_arbitrary_objects(protocol, use_zip):
    omegaconf = pytest.importorskip("omegaconf")
    loop = [1]
    loop.append(loop)
    objects = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.PosixPath("/a"), kinds={"a", "b"}),
        "cfg": omegaconf.OmegaConf.create({"a": {"b": [1, 2]}, "c": "${a.b}"}),
        "numpy": [np.float64(0.5), np.arange(6).reshape(2, 3).T],
        "own": [
            Colour.RED,
            Settings(1, torch.ones(2)),
            Settings.Inner,
            collections.Counter("aab"),
            torch.Size([1]),
            torch.float16,
        ],
        "loop": loop,
        "model": build_net(),
    }
    torch.save(
        {**objects, "w": torch.ones(2)}, "a.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=use_zip
    )
    cs.open("a.ckpt").rename("w", "v").save("b.ckpt")
    assert_identical(load_with_torch("b.ckpt"), {**objects, "v": torch.ones(2)})


def test_pickled_model_opens_as_state_dict_without_its_class(monkeypatch):
    module = types.ModuleType("absent_module")
    module.Net = type("Net", (nn.Sequential,), {"__module__": "absent_module"})
    monkeypatch.setitem(sys.modules, "absent_module", module)
    model = module.Net(nn.LSTM(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(model, "a.pt")
    del sys.modules["absent_module"]
    checkpoint = cs.open("a.pt")
    assert_same_tensors(checkpoint, model.state_dict())
    checkpoint.cast("fp64").save("b.pt")
    with raises_surgery_error("state_dict=True"):
        checkpoint.rename("0", "rnn").save("c.pt")
    checkpoint.convert(state_dict=True).rename("0", "rnn").save("c.pt")
    assert "rnn.weight_ih_l0" in torch.load("c.pt", weights_only=True)
    sys.modules["absent_module"] = module
    x = torch.ones(1, 2).double()
    assert torch.equal(load_with_torch("b.pt")[0](x)[0], model.double()[0](x)[0])


class CodePayload:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("use_zip", [True, False])
def test_open_and_save_run_no_pickled_code(run, use_zip):
    torch.save({"weight": torch.ones(1, 1), "x": CodePayload()}, "a.pth", _use_new_zipfile_serialization=use_zip)
    for line in ("inspect --stats", "check", "cast bf16 -o b.pth", "snapshot s", "restore s --in-place", "diff a.pth"):
        run(f"{line} a.pth")
    cs.load(nn.Linear(1, 1, bias=False), "a.pth")
    with raises_surgery_error("would run pickled code"):
        cs.open("a.pth").value("x")
    assert not os.path.exists("code-ran")


def test_file_commands_do_not_import_torch():
    lines = [
        "inspect --stats a.pth",
        "check a.pth",
        "apply -e extract\tstate_dict -e cast\tbf16 a.pth -o b.safetensors",
        "merge b.safetensors b.safetensors -o c/",
        "diff c b.safetensors",
        "snapshot s a.pth",
        "restore s a.pth --in-place",
        "reinit --init half 0 a.pth --in-place",
    ]
    pathlib.Path("a.pth").write_bytes((FIXTURES / "nested.pth").read_bytes())
    script = f"""
import sys
from ckptsurgeon.cli import main
main(["--help"], standalone_mode=False)
assert not {{"numpy", "rich"}} & set(sys.modules)
for line in {lines!r}:
    assert not main(line.split(" "), standalone_mode=False), line
print("torch" in sys.modules)
"""
    assert run_python("-c", script).endswith("False\n")


def test_corpus_files_round_trip(corpus):
    files = sorted(corpus.glob("*.pt*"))
    assert files

    class LenientUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("chemprop"):
                return placeholders.setdefault(name, type(name, (nn.Module,), {}))
            return super().find_class(module, name)

    placeholders = {}
    lenient_pickle = types.SimpleNamespace(Unpickler=LenientUnpickler, load=pickle.load, __name__="lenient")
    for path in files:
        original = load_with_torch(path, pickle_module=lenient_pickle)
        checkpoint = cs.open(path)
        expected = flatten_tensors(original)
        assert_same_tensors({name: checkpoint[name] for name in expected}, expected)
        checkpoint.save("copy.pth", overwrite=True)
        assert_same_tensors(
            flatten_tensors(load_with_torch("copy.pth", pickle_module=lenient_pickle, mmap=True)), expected
        )
        assert not cs.diff(path, "copy.pth")
        assert cs.open("copy.pth").check().checksums
        if not path.name.startswith(("gopickle", "chemprop")):
            assert_identical(torch.load("copy.pth", weights_only=True, map_location="cpu"), original)


@pytest.mark.parametrize("location", ["cuda:3", "mps"])
def test_tensor_saved_on_accelerator_is_readable(monkeypatch, location):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: location)
        torch.save({"w": torch.arange(3)}, "a.pth")
    assert location.encode() in pathlib.Path("a.pth").read_bytes()
    assert cs.open("a.pth")["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.pth.tar", "a.bin", "a.PT", "a", "wrong.safetensors", "wrong.pth"])
def test_format_is_detected_by_content(run, name):
    save = save_file if name == "wrong.pth" else torch.save
    save({"w": torch.ones(2)}, "saved")
    os.rename("saved", name)
    run(f"cast fp16 {name} --in-place")
    assert cs.open(name)["w"].dtype is torch.float16
    assert zipfile.is_zipfile(name) == (name != "wrong.pth")


def test_deflated_archives_are_read_and_written_uncompressed():
    weights = {"big": torch.arange(3_000_000.0).view(1000, -1).T, "small": torch.ones(2)}
    torch.save(weights, "a.pth")
    with zipfile.ZipFile("a.pth") as old, zipfile.ZipFile("b.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same_tensors(cs.open("b.pth"), weights)
    cs.open("b.pth").save("c.pth")
    assert_identical(load_with_torch("c.pth", mmap=True), weights)
    assert zipfile.ZipFile("c.pth").testzip() is None


def test_torch_file_may_exceed_4_gib():
    size = (1 << 32) + 64
    checkpoint = cs.open({"seed": torch.full((1 << 20,), 3, dtype=torch.uint8), "after": torch.arange(3)})
    checkpoint.resize("seed", size, fill=5).save("a.pth")
    loaded = torch.load("a.pth", mmap=True)
    assert len(loaded["seed"]) == size
    assert loaded["seed"][0] == 3
    assert loaded["seed"][-1] == 5
    assert loaded["after"].tolist() == [0, 1, 2]
    assert cs.open("a.pth").pick("seed", [0, -1])["seed"].tolist() == [3, 5]
    assert cs.open("a.pth")["after"].tolist() == [0, 1, 2]


def test_torchscript_converts_and_rejects_in_place_edit():
    model = build_net().eval()
    save_torchscript(model, "a.pt")
    cs.open("a.pt").save("a.safetensors")
    assert_same_tensors(load_file("a.safetensors"), model.state_dict())
    with raises_surgery_error("TorchScript"):
        cs.open("a.pt").rename("head", "fc").save("a.pt", overwrite=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_edit_preserves_special_tensors():
    special = {
        "q": torch.quantize_per_channel(torch.randn(2, 2), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8),
        "s": torch.eye(2).to_sparse(),
        "csr": torch.eye(2).to_sparse_csr(),
    }
    torch.save({**special, "m": torch.empty(2, device="meta"), "w": torch.ones(1)}, "a.pth")
    cs.open("a.pth").cast("bf16").save("b.pth")
    for result in (torch.load("b.pth"), cs.open("b.pth")):
        assert torch.equal(result["q"], special["q"])
        assert result["m"].is_meta
        assert torch.equal(result["s"].to_dense(), torch.eye(2))
        assert torch.equal(result["csr"].to_dense(), torch.eye(2))
    assert "<quantized tensor 2x2>" in str(cs.open("b.pth"))


def test_save_retains_ties_and_trims_views():
    secret = torch.arange(1000.0)
    torch.save({**build_tied_model().state_dict(), "all": secret, "part": secret[10:12]}, "a.pth")
    cs.open("a.pth").drop("all").cast("fp16", only="head").save("b.pth")
    result = torch.load("b.pth")
    assert result["head.weight"].data_ptr() == result["embed.weight"].data_ptr()
    assert result["embed.weight"].dtype is torch.float16
    assert result["part"].untyped_storage().nbytes() == 8
    cs.open("a.pth").save("c.safetensors")
    build_tied_model().load_state_dict(
        {name: tensor for name, tensor in load_file("c.safetensors").items() if "." in name}
    )
    cs.open("c.safetensors").save("d.pth")
    result = torch.load("d.pth")
    assert result["head.weight"].data_ptr() == result["embed.weight"].data_ptr()


def test_metadata_tie_requires_equal_bytes():
    model = build_tied_model()
    save_model(model, "a.safetensors")
    assert_same_tensors(cs.open("a.safetensors"), model.state_dict())
    save_file({"a": torch.ones(2), "b": torch.zeros(2)}, "b.safetensors", {"b": "a"})
    edited = cs.open("b.safetensors").reinit("a", init=5)
    assert (edited["a"][0], edited["b"][0]) == (5, 0)
    cs.open("b.safetensors").save("b.pth")
    assert torch.load("b.pth")["b"][0] == 0


def test_renamed_entry_moves_to_deepest_container_with_version():
    torch.save({"net": build_net().state_dict(), "other": {"x": 1}, "epoch": 2}, "a.pth")
    cs.open("a.pth").rename("net.body", "net.trunk").rename("epoch", "other.a.b").save("b.pth")
    result = torch.load("b.pth")
    assert result["other"] == {"x": 1, "a.b": 2}
    assert result["net"]._metadata["trunk.1"] == {"version": 2}
    assert "trunk.0.weight" in result["net"]
    assert "body.1" not in result["net"]._metadata


def test_bare_tensor_and_plain_pickle_are_readable():
    torch.save(torch.arange(3.0), "a.pt")
    cs.open("a.pt").cast("fp16").save("b.pt")
    assert list(cs.open("a.pt")) == ["tensor"]
    assert torch.load("b.pt").dtype is torch.float16
    pathlib.Path("c.pkl").write_bytes(pickle.dumps({"w": torch.arange(3)}))
    assert cs.open("c.pkl")["w"].tolist() == [0, 1, 2]


def test_safetensors_save_rejects_non_tensor_values():
    checkpoint = cs.open(FIXTURES / "nested.pth")
    with raises_surgery_error(r'would be lost: epoch.*\.extract\("state_dict"\)'):
        checkpoint.save("a.safetensors")
    assert checkpoint.value("epoch") == 3
    assert checkpoint.value("args").tags == {"a"}
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["x.pth", "x.safetensors"])
def test_output_bytes_are_deterministic(name):
    selection = "extract state_dict" if "safe" in name else "drop epoch"
    command = ["-m", "ckptsurgeon", "apply", "-e", selection, "-e", "cast bf16", FIXTURES / "nested.pth", "-o"]
    for hash_seed in "12":
        run_python(*command, f"{hash_seed}/{name}", env={**os.environ, "PYTHONHASHSEED": hash_seed})
    assert pathlib.Path("1", name).read_bytes() == pathlib.Path("2", name).read_bytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_single_process_dcp_loads_into_model():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id="dcp")
    loaded_model = build_net()
    cs.load(loaded_model, "dcp")
    assert_same_tensors(loaded_model.state_dict(), model.state_dict())
    assert cs.open("dcp").value("optimizer.param_groups.0.lr") == 0.001


@pytest.mark.parametrize("dropped_size", [1, 3, 4])
def test_every_tensor_is_aligned_after_drop(dropped_size):
    save_file(
        {"a": torch.ones(dropped_size).bfloat16(), "b": torch.ones(1 << 20).bfloat16(), "f": torch.ones(1)},
        "a.safetensors",
    )
    cs.open("a.safetensors").drop("a").save("b.safetensors")
    assert int.from_bytes(pathlib.Path("b.safetensors").read_bytes()[:8], "little") % 8 == 0


def test_partial_load_reads_only_selected_records(monkeypatch):
    from ckptsurgeon.storage.file_reader import LocalFile

    model = nn.Sequential(*(nn.Linear(500, 500) for _ in range(10)))
    torch.save(model.state_dict(), "a.pth")
    sizes = []
    read = LocalFile._read_chunk
    monkeypatch.setattr(
        LocalFile, "_read_chunk", lambda self, out, offset: sizes.append(out.size) or read(self, out, offset)
    )
    cs.load(model, "a.pth", only="4")
    assert 2 * 1_002_000 < sum(sizes) < 2_100_000  # once for the CRC, before anything is written, and once to load


def test_tensors_under_object_keys_are_listed():
    tree = {"w": torch.ones(2), (1, "a"): torch.ones(1), Colour.RED: {"v": torch.ones(3)}, "counts": {(1, 2): 3}}
    torch.save(tree, "a.pth")
    assert len(cs.open("a.pth")) == 3
    cs.open("a.pth").cast("fp16").cast("fp32").save("b.pth")
    assert_identical(load_with_torch("b.pth"), tree)
