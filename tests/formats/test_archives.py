"""Archives that contain checkpoints."""

import gzip
import io
import os
import pathlib
import shutil
import tarfile
import tempfile
import zipfile

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import (
    FIXTURES,
    assert_same_tensors,
    build_net,
    build_tiny_model,
    corrupt_file,
    load_pretrained,
    raises_surgery_error,
    read_directory_files,
    requires_posix,
    train_model,
)

import ckptsurgeon as cs
from ckptsurgeon import limits


def pack_directory(directory, path, compression="", arcname="."):
    """Pack `directory` as NeMo does, or as `zip -r` does, and return `path`."""
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", compression or zipfile.ZIP_STORED) as archive:
            for name in sorted(read_directory_files(directory)):
                archive.write(os.path.join(directory, name), os.path.join(arcname, name))
    else:
        with tarfile.open(path, f"w:{compression}") as archive:
            archive.add(directory, arcname=arcname)
    return path


@pytest.fixture
def weights():
    model = build_net()
    cs.open(model).save("nemo/model_weights.ckpt")
    pathlib.Path("nemo/model_config.yaml").write_text("target: net")
    pathlib.Path("nemo/0a1b_tokenizer.bin").write_text("no checkpoint")
    pathlib.Path("nemo/._model_weights.ckpt").write_text("what macOS adds")
    return model.state_dict()


def test_stable_baselines3_archive_is_read_and_edited(corpus, run):
    path = corpus / "more/sb3_cartpole.zip"
    with zipfile.ZipFile(path) as archive:
        policy = torch.load(io.BytesIO(archive.read("policy.pth")), weights_only=True, map_location="cpu")
    assert cs.open(path).check().ok
    assert "system_info.txt" in run(f"extract policy {path} -o a.safetensors").stdout
    assert_same_tensors(cs.open("a.safetensors"), policy)
    cs.open(path).resize("policy.action_net", 3).save("b.pth")
    assert cs.open("b.pth")["policy_optimizer.state.8.exp_avg"].shape == (3, 64)


@pytest.mark.parametrize("path", ["a.nemo", "a.zip"])
def test_uncompressed_archive_requires_no_temporary_file(weights, path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    model = build_net()
    cs.load(model, pack_directory("nemo", path))
    assert_same_tensors(model.state_dict(), weights)


def read_members(path):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    with tarfile.open(path) as archive:
        return {header.name: header.isfile() and archive.extractfile(header).read() for header in archive}


@pytest.mark.parametrize(
    ("path", "compression"),
    [*(("a.nemo", name) for name in ("", "gz", "bz2", "xz", "zst")), ("a.zip", ""), ("a.zip", zipfile.ZIP_DEFLATED)],
)
@pytest.mark.parametrize("prefix", ["", "new_"])
def test_repacked_archive_retains_other_members(weights, path, compression, prefix):
    old_members = read_members(pack_directory("nemo", path, compression))
    signature = pathlib.Path(path).read_bytes()[:2]
    report = cs.open(path).scale("head", 2).save(prefix + path, overwrite=True)
    assert not report.notes
    assert pathlib.Path(prefix + path).read_bytes()[:2] == signature
    members = read_members(prefix + path)
    assert list(members) == list(old_members)
    (changed_name,) = (name for name in members if members[name] != old_members[name])
    expected = {name: tensor * 2 if name.startswith("head") else tensor for name, tensor in weights.items()}
    assert_same_tensors(torch.load(io.BytesIO(members[changed_name])), expected)
    assert cs.open(prefix + path).check().ok


def test_repacking_new_shapes_requires_keep_config_option(weights):
    edited = cs.open(pack_directory("nemo", "a.nemo")).resize("head", 5)
    edited.save("b.nemo", **parse_options(capture_error_message(edited.save, "b.nemo")))
    assert cs.open("b.nemo")["head.bias"].shape == (5,)


def test_archive_output_requires_archive_input(weights):
    for source in (weights, pack_directory("nemo", "a.zip")):
        with raises_surgery_error("only from an input of the same type"):
            cs.open(source).save("b.nemo")


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst", zipfile.ZIP_DEFLATED])
def test_compressed_archive_deletes_temporary_file(weights, compression, monkeypatch, tmp_path):
    os.mkdir("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    path = pack_directory("nemo", "a.nemo" if isinstance(compression, str) else "a.zip", compression)
    assert_same_tensors(cs.open(path), weights)
    pathlib.Path("cut").write_bytes(pathlib.Path(path).read_bytes()[:-100])
    with raises_surgery_error("corrupt"):
        cs.open("cut")
    assert not os.listdir("temporary")


def test_gzip_checkpoint_is_edited_in_place(weights):
    compressed = gzip.compress(pathlib.Path("nemo/model_weights.ckpt").read_bytes())
    pathlib.Path("a.pth.gz").write_bytes(compressed)
    assert_same_tensors(cs.open("a.pth.gz"), weights)
    cs.open("a.pth.gz").keep("head").save("a.pth.gz", overwrite=True)
    assert list(torch.load(io.BytesIO(gzip.decompress(pathlib.Path("a.pth.gz").read_bytes())))) == list(weights)[-2:]
    pathlib.Path("twice.gz").write_bytes(gzip.compress(compressed))
    with raises_surgery_error("compressed archive"):
        cs.open("twice.gz")


def test_archive_prefixes_multiple_checkpoints_and_propagates_edits():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    cs.open(model).save("a/policy.pth")
    cs.open(model).save("a/best/policy.safetensors")
    torch.save(optimizer.state_dict(), "a/policy.optimizer.pth")
    checkpoint = cs.open(pack_directory("a", "a.zip", arcname="run"))
    for prefix in ("policy", "best_policy"):
        assert_same_tensors(checkpoint.extract(prefix), model.state_dict())
    assert checkpoint.resize("policy.head", 5).value("policy_optimizer")["state"][7]["exp_avg"].shape == (5,)
    checkpoint.resize("policy.head", 5).save("b.zip")
    members = read_members("b.zip")
    assert torch.load(io.BytesIO(members["run/policy.pth"]))["head.bias"].shape == (5,)
    assert torch.load(io.BytesIO(members["run/policy.optimizer.pth"]))["state"][7]["exp_avg"].shape == (5,)
    with raises_surgery_error("1 value would be lost: best_policy.epoch"):
        checkpoint.set("best_policy.epoch", 1).save("c.zip")
    with raises_surgery_error("top-level names must remain"):
        checkpoint.extract("policy").save("c.zip")


@pytest.mark.parametrize("path", ["model.tar", "model.zip"])
def test_archived_directory_retains_config(path, run):
    model = build_tiny_model("gpt2")
    model.save_pretrained("a", max_shard_size="300KB")
    run(f"cast bf16 {pack_directory('a', path, arcname='gpt')} -o out/")
    assert_same_tensors(load_pretrained("out").state_dict(), model.bfloat16().state_dict())


def test_archived_distributed_checkpoints_are_read_only():
    model = build_net()
    cs.open(model).save("a/model_weights", format="dcp")
    assert_same_tensors(cs.open(pack_directory("a", "a.nemo")), model.state_dict())
    with raises_surgery_error("model_weights in a.nemo cannot be repacked"):
        cs.open("a.nemo").save("a.nemo", overwrite=True)
    zero_directory = FIXTURES / "zero/stage3-3ranks"
    assert not cs.diff(pack_directory(zero_directory, "zero.tar"), zero_directory)
    for rank in "01":
        cs.open(model).save(f"b/mp_rank_0{rank}/model_weights.ckpt")
    with raises_surgery_error("do not record how each tensor was split"):
        cs.open(pack_directory("b", "b.nemo"))


def test_open_rejects_tar_truncated_between_members():
    for name in "ab":
        cs.open(build_net()).save(f"two/{name}.pth")
    with tarfile.open(pack_directory("two", "a.tar")) as archive:
        os.truncate("a.tar", archive.getmember("./b.pth").offset)
    with raises_surgery_error("truncated"):
        cs.open("a.tar")


@requires_posix
def test_tar_link_resolves_or_raises():
    model = build_net()
    cs.open(model).save("a/blobs/abc.pt")
    os.rename("a/blobs/abc.pt", "a/blobs/abc")
    os.symlink("blobs/abc", "a/model.pt")
    assert_same_tensors(cs.open(pack_directory("a", "a.tar")), model.state_dict())
    os.symlink("../elsewhere", "a/other.pt")
    with raises_surgery_error("other.pt as a link whose target is not in the archive"):
        cs.open(pack_directory("a", "a.tar"))


def test_zip_crc_detects_corrupt_safetensors_member():
    weight = torch.randn(1000)
    cs.open({"w": weight}).save("a/model.safetensors")
    corrupt_file(pack_directory("a", "a.zip"), weight.numpy().tobytes())
    assert "CRC" in cs.open("a.zip").check().problems[0]
    with raises_surgery_error("CRC"):
        cs.open("a.zip").save("b.pth")


def test_member_outside_archive_root_is_omitted(run):
    build_tiny_model("gpt2").save_pretrained("a")
    with zipfile.ZipFile(pack_directory("a", "a.zip"), "a") as archive:
        archive.writestr("../outside.txt", "x")
    run("convert a.zip -o out/inner/")
    assert os.listdir("out") == ["inner"]
    assert sorted(os.listdir("out/inner")) == sorted(os.listdir("a"))


def test_open_rejects_archive_without_checkpoint():
    pathlib.Path("a").mkdir()
    pathlib.Path("a/notes.txt").touch()
    with raises_surgery_error("archive without a checkpoint: it contains notes.txt"):
        cs.open(pack_directory("a", "a.tar"))
    for name in ("pickle", "storages", "tensors"):
        shutil.copy("a/notes.txt", f"a/{name}")
    with raises_surgery_error("tar format of early 2017"):
        cs.open(pack_directory("a", "a.tar"))
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "a.pt2")
    with raises_surgery_error("torch.export"):  # its sample inputs are a checkpoint, and its weights are not
        cs.open("a.pt2")


def test_open_enforces_archive_limits(monkeypatch):
    with tarfile.open("header.tar", "w") as archive:
        header = tarfile.TarInfo("a.pth")
        header.pax_headers["comment"] = "x" * (2 << 20)
        archive.addfile(header)
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 1 << 20)
    with raises_surgery_error("bytes of tar headers"):
        cs.open("header.tar")
    with zipfile.ZipFile("long.zip", "w") as archive:
        archive.writestr("model" * 10_000, "")
    with raises_surgery_error("255 characters"):
        cs.open("long.zip")
    with tarfile.open("many.tar", "w") as archive:
        for number in range(11):
            archive.addfile(tarfile.TarInfo(str(number)))
    monkeypatch.setattr(limits, "MAX_ZIP_RECORDS", 10)
    with raises_surgery_error("10 files in an archive"):
        cs.open("many.tar")
    pathlib.Path("bomb.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 200)
    with raises_surgery_error("1 GiB plus 100 times its size"):
        cs.open("bomb.gz")
