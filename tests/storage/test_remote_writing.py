"""A file is written to a remote address atomically."""

import gc
import os
import pathlib

import pytest
import torch
from helpers import build_net, corrupt_file, raises_surgery_error

import ckptsurgeon as cs

fsspec = pytest.importorskip("fsspec")


def create_large_tensors():
    """Return enough data for an upload in three parts."""
    return {f"h.{index}": torch.randn(1 << 20) for index in range(4)}


def create_interrupting_callback(threshold_bytes):
    bytes_written = 0

    def report_progress(nbytes, total):
        nonlocal bytes_written
        bytes_written += nbytes
        if bytes_written > threshold_bytes:
            raise KeyboardInterrupt

    return report_progress


@pytest.mark.parametrize("name", ["out.safetensors", "out.pth"])
@pytest.mark.parametrize(
    "make_source",
    [build_net, create_large_tensors, lambda: {"empty": torch.ones(0), "turned": torch.randn(900, 700).T}],
)
def test_upload_matches_local_save(bucket, make_source, name):
    checkpoint = cs.open(make_source()).cast("fp64")
    steps = []
    checkpoint.save(name)
    checkpoint.save(f"{bucket.address}/new/{name}", progress=lambda *step: steps.append(step))
    assert bucket[f"new/{name}"] == pathlib.Path(name).read_bytes()
    assert sum(nbytes for nbytes, _ in steps) == steps[0][1]
    assert os.listdir() == [name]


def test_existing_object_requires_overwrite_option(bucket, run):
    torch.save(build_net().state_dict(), "a.pth")
    bucket["a.pth"] = b"old"
    command_line = f"convert a.pth -o {bucket.address}/{{name}}"
    assert "already exists" in run(command_line, code=1).output
    assert "not a complete checkpoint" in run(f"{command_line} --skip-existing", code=1).output
    run(f"{command_line} --overwrite --dry-run")
    assert bucket["a.pth"] == b"old"
    run(f"{command_line} --overwrite")
    assert not cs.diff(f"{bucket.address}/a.pth", "a.pth")
    assert "skipped" in run(f"{command_line} --skip-existing").output


@pytest.mark.parametrize("threshold_bytes", [0, 12_000_000])
def test_interrupt_aborts_upload_and_preserves_old_object(bucket, threshold_bytes):
    bucket["out.pth"] = b"old"
    with pytest.raises(KeyboardInterrupt):
        cs.open(create_large_tensors()).save(
            f"{bucket.address}/out.pth", overwrite=True, progress=create_interrupting_callback(threshold_bytes)
        )
    gc.collect()
    assert (bucket.keys(), bucket["out.pth"], bucket.list_unfinished_uploads()) == (["out.pth"], b"old", [])


@pytest.mark.parametrize("step", [("PUT", "partNumber=2"), ("POST", "uploadId")], ids=["a part", "the completion"])
def test_failed_request_aborts_upload(bucket, step):
    bucket.server.request_hook = lambda environ: (
        environ["REQUEST_METHOD"] == step[0] and step[1] in environ["QUERY_STRING"] and 403
    )
    with raises_surgery_error("Cannot write s3://"):
        cs.open(create_large_tensors()).save(f"{bucket.address}/out.safetensors")
    gc.collect()
    assert (bucket.keys(), bucket.list_unfinished_uploads()) == ([], [])


def test_late_crc_error_aborts_upload(bucket):
    tensors = create_large_tensors()
    torch.save(tensors, "a.pth")
    corrupt_file("a.pth", tensors["h.3"][-9:].numpy().tobytes())
    with raises_surgery_error("CRC"):
        cs.open("a.pth").save(f"{bucket.address}/out.safetensors")
    assert (bucket.keys(), bucket.list_unfinished_uploads()) == ([], [])


def test_values_modified_after_crc_are_rejected(bucket):
    tensors = create_large_tensors()
    with raises_surgery_error("has changed"):
        cs.open(tensors).save(f"{bucket.address}/out.pth", progress=lambda *_: tensors["h.3"].add_(1))
    assert bucket.keys() == []


@pytest.mark.parametrize("exists", [False, True])
def test_concurrently_written_object_is_preserved(bucket, exists):
    if exists:
        bucket["out.pth"] = b"old"
    with raises_surgery_error("has changed since"):
        address = f"{bucket.address}/out.pth"
        cs.open(build_net()).save(address, overwrite=True, progress=lambda *_: bucket.__setitem__("out.pth", b"theirs"))
    assert bucket["out.pth"] == b"theirs"


def test_object_created_just_before_upload_is_preserved(bucket):
    def write_competing_object(environ):
        if environ["REQUEST_METHOD"] == "PUT":
            bucket.server.request_hook = lambda _: None
            bucket["out.pth"] = b"theirs"

    bucket.server.request_hook = write_competing_object
    with raises_surgery_error("has changed since"):
        cs.open(build_net()).save(f"{bucket.address}/out.pth")
    assert bucket["out.pth"] == b"theirs"


def test_remote_input_is_not_overwritten(bucket, run):
    torch.save(build_net().state_dict(), "a.pth")
    address = bucket.upload_path("a.pth")
    assert "in place" in run(f"drop head {address} --in-place", code=2).output
    assert "in place" in run(f"drop head {address} -o {address} --overwrite", code=1).output
    assert bucket["a.pth"] == pathlib.Path("a.pth").read_bytes()


def test_remote_weights_must_match_adjacent_config(bucket):
    cs.open(build_net()).save("model/", config={"hidden_size": 4})
    address = f"{bucket.upload_path('model')}/model.safetensors"
    with raises_surgery_error("config.json in the same directory"):
        cs.open(build_net()).drop("head").save(address, overwrite=True)
    other_model = build_net()
    cs.open(other_model).save(address, overwrite=True)
    assert not cs.diff(address, other_model)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("BUCKET/out/", "only a single file"),
        ("BUCKET/Qwen2.5-7B", "only a single file"),
        ("BUCKET/taken.pth", "is a directory"),
        ("BUCKET-not/a.pth", "Cannot write"),
        ("zip://a.pth::BUCKET/a.zip", "is read-only"),
        ("http://127.0.0.1:1/a.pth", "is read-only"),
        ("hf://org/repo/a.pth", "hf upload"),
        ("s4://bucket/a.pth", "the protocol .*, which fsspec does not support"),
        ("out/s3://bucket/a.pth", "the protocol .*, which fsspec does not support"),
    ],
)
def test_unwritable_address_creates_no_local_file(bucket, output, cause):
    bucket["taken.pth/inner"] = b""
    with raises_surgery_error(cause):
        cs.open(build_net()).save(output.replace("BUCKET", bucket.address))
    assert (os.listdir(), bucket.keys()) == ([], ["taken.pth/inner"])


def test_generic_driver_uploads_to_temporary_path_and_renames(tmp_path):
    address = f"memory://{tmp_path.name}/out.pth"
    file_system = fsspec.filesystem("memory")
    first_model = build_net()
    cs.open(first_model).save(address)
    checkpoint = cs.open(address)
    with pytest.raises(KeyboardInterrupt):
        cs.open(create_large_tensors()).save(address, overwrite=True, progress=create_interrupting_callback(1 << 20))
    assert file_system.find(tmp_path.name) == [f"/{tmp_path.name}/out.pth"]
    assert not cs.diff(checkpoint, first_model)
    cs.open(build_net()).save(address, overwrite=True)
    with raises_surgery_error("changed after it was opened"):
        checkpoint["head.bias"]
    file_system.rm(tmp_path.name, recursive=True)
