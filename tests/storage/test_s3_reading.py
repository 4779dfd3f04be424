"""Reading from S3, against moto's server."""

import os
import pathlib
import shutil
import threading
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    ROOT,
    assert_same_tensors,
    build_net,
    measure_peak_memory,
    raises_surgery_error,
    read_directory_files,
    start_in_child_process,
)
from safetensors.torch import load_file, save_file
from servers import sum_response_bytes

import ckptsurgeon as cs
from ckptsurgeon import limits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVERS = {
    "a.safetensors": save_file,
    "a.pth": torch.save,
    "legacy.pth": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "shards": lambda tensors, path: cs.open(tensors).save(f"{path}/", shard_size="2MB"),
    "dcp": lambda tensors, path: dcp.save(tensors, checkpoint_id=path, no_dist=True),
}
for_each_format = pytest.mark.parametrize("name", SAVERS)


def create_layers(count=8, width=512):
    shapes = {"weight": (width, width), "bias": (width,)}
    return {f"h.{index}.{kind}": torch.randn(shape) for index in range(count) for kind, shape in shapes.items()}


def upload_checkpoint(bucket, tensors, name):
    SAVERS[name](tensors, name)
    return bucket.upload_path(name)


@for_each_format
def test_single_layer_read_has_bounded_transfer_overhead(bucket, run, name):
    tensors = create_layers()
    address = upload_checkpoint(bucket, tensors, name)
    cs.open(address)
    header_bytes = sum_response_bytes(bucket.server.requests)
    bucket.server.requests.clear()
    run(f"keep h.3 {address} -o layer.safetensors")
    layer = {key: tensor for key, tensor in tensors.items() if key.startswith("h.3.")}
    assert (
        sum_response_bytes(bucket.server.requests)
        <= 1.05 * sum(tensor.nbytes for tensor in layer.values()) + header_bytes
    )
    assert header_bytes < (350_000 if name == "legacy.pth" else 40_000)
    assert_same_tensors(load_file("layer.safetensors"), layer)


@for_each_format
def test_small_tensor_requests_are_coalesced(bucket, name):
    def create_model():
        return torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(250)))

    tensors = dict(create_model().state_dict())
    address = upload_checkpoint(bucket, tensors, name)
    target = create_model()
    cs.load(target, address)
    assert len(bucket.server.requests) < 30
    assert_same_tensors(dict(target.state_dict()), tensors)


@for_each_format
def test_commands_accept_s3_addresses(bucket, run, name):
    tensors = create_layers(2, 64)
    address = upload_checkpoint(bucket, tensors, name)
    assert address in run(f"inspect --stats {address}").output
    assert ": ok" in run(f"check {address}").output
    run(f"diff {address} {name}")
    run(f"merge {address} {name} -o merged.pth")
    run(f"snapshot first {address} --store store")
    for path in ("merged.pth", "store/first.snapshot.json", address):
        assert not cs.diff(path, tensors)


def test_requests_are_concurrent_on_one_core(bucket, monkeypatch):
    monkeypatch.setattr("ckptsurgeon.tensors.threads.get_core_count", lambda: 1)
    tensors = create_layers(12)
    checkpoint = cs.open(upload_checkpoint(bucket, tensors, "a.safetensors"))
    barrier = threading.Barrier(12)

    def wait_at_barrier(environ):
        first, last = map(int, environ["HTTP_RANGE"].removeprefix("bytes=").split("-"))
        if last - first > 500_000:
            barrier.wait(10)

    bucket.server.request_hook = wait_at_barrier
    checkpoint.save("copy.safetensors")
    assert not barrier.broken
    assert_same_tensors(load_file("copy.safetensors"), tensors)


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_archive_is_fully_fetched_only_if_compressed(bucket, run, kind):
    tensors = create_layers()
    cs.open(tensors).save("nemo/model_weights.ckpt")
    address = bucket.upload_path(os.path.basename(shutil.make_archive("a", kind, "nemo")))
    run(f"keep h.3 {address} -o layer.safetensors")
    assert_same_tensors(load_file("layer.safetensors"), {key: tensors[key] for key in ("h.3.weight", "h.3.bias")})
    assert sum_response_bytes(bucket.server.requests) < (1.2e6 if kind == "tar" else 8.5e6)
    assert len(bucket.server.requests) < 50


def test_rank_files_are_opened_concurrently(bucket):
    shutil.copytree(ROOT / "fixtures/zero/stage2-4ranks", "zero")
    address = bucket.upload_path("zero")
    barrier = threading.Barrier(4)
    requested_paths = set()

    def wait_at_barrier(environ):
        path = environ["PATH_INFO"]
        if "optim_states" in path and path not in requested_paths:
            requested_paths.add(path)
            barrier.wait(10)

    bucket.server.request_hook = wait_at_barrier
    assert not cs.diff(address, "zero")
    assert len(requested_paths) == 4
    assert not barrier.broken


def test_peak_memory_is_independent_of_file_size(bucket):
    code = "import sys, ckptsurgeon as cs; cs.open(sys.argv[1]).cast('fp16').save(sys.argv[1] + '.pth', overwrite=True)"
    peaks = []
    for count in (30, 90):  # in shards, since moto reads the entire object for each range
        peaks.append(measure_peak_memory(code, upload_checkpoint(bucket, create_layers(count), "shards"))[1])
        shutil.rmtree("shards")
    assert peaks[1] < peaks[0] + 25_000


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth", "dcp"])
def test_replaced_object_raises_before_model_is_modified(bucket, name):
    checkpoint = cs.open(upload_checkpoint(bucket, dict(build_net().state_dict()), name))
    os.rename(name, "old")
    upload_checkpoint(bucket, dict(build_net().state_dict()), name)
    model = build_net()
    with raises_surgery_error("changed after it was opened", model):
        cs.load(model, checkpoint)


def test_object_replaced_between_requests_raises(bucket):
    checkpoint = cs.open(upload_checkpoint(bucket, create_layers(20, 300), "a.safetensors"))
    save_file(create_layers(20, 300), "a.safetensors")
    counter = iter(range(10_000))

    def replace_midway(environ):
        if environ["REQUEST_METHOD"] == "GET" and next(counter) == 10:
            bucket.upload_path("a.safetensors")

    bucket.server.request_hook = replace_midway
    with raises_surgery_error("changed after it was opened"):
        checkpoint.save("out.safetensors")
    assert os.listdir() == ["a.safetensors"]


def test_directory_listing_is_not_cached(bucket):
    for value in (1.0, 2.0):
        cs.open({"w": torch.full((int(value),), value)}).save("directory/", overwrite=True)
        assert cs.open(bucket.upload_path("directory"))["w"].tolist() == [value] * int(value)


def test_failed_request_is_retried(bucket):
    tensors = create_layers(1)
    address = upload_checkpoint(bucket, tensors, "a.pth")
    statuses = iter([None, 503, None, 500])
    bucket.server.request_hook = lambda _: next(statuses, None)
    assert not cs.diff(address, tensors)
    assert list(statuses) == []


def test_unresponsive_server_times_out(bucket, monkeypatch):
    config = pytest.importorskip("fsspec.config")
    monkeypatch.setitem(config.conf, "s3", {"config_kwargs": {"read_timeout": 0.05}})
    attempts = []
    test_finished = threading.Event()
    bucket.server.request_hook = lambda environ: attempts.append(environ) or (test_finished.wait() and 503)
    with raises_surgery_error("Cannot read.*timeout"):
        cs.open(f"{bucket.address}/a.pth")
    test_finished.set()
    assert len(attempts) <= 6


def test_trailing_slash_selects_prefix_over_key(bucket):
    cs.open({"in_directory": torch.ones(1)}).save("model/")
    cs.open({"in_sibling": torch.ones(1)}).save("model-2/")
    torch.save({"in_file": torch.ones(1)}, "file.pth")
    address = bucket.upload_path("model")
    bucket.upload_path("model-2")
    assert list(cs.open(address)) == ["in_directory"]
    bucket["model"] = pathlib.Path("file.pth").read_bytes()
    assert (list(cs.open(address)), list(cs.open(f"{address}/"))) == (["in_file"], ["in_directory"])


@pytest.mark.parametrize("path_suffix", ["", "/", "/model.safetensors.index.json"])
def test_bucket_root_opens_as_directory(bucket, path_suffix):
    source = build_net()
    cs.open(source).save("directory/", shard_size=200)
    for name, content in read_directory_files("directory").items():
        bucket[name] = content
    assert not cs.diff(bucket.address + path_suffix, source)


def test_listing_ignores_path_traversal_keys(bucket, run):
    cs.open(build_net()).save("model/")
    for key in ("model/../../escaped", "model//rooted", "model/marker/", "model/..\\escaped", "model/notes/a.txt"):
        bucket[key] = b"x"
    run(f"convert {bucket.upload_path('model')} -o deep/er/out/")
    assert sorted(read_directory_files("deep")) == ["er/out/model.safetensors", "er/out/notes/a.txt"]


def test_oversized_listing_is_aborted(bucket, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REMOTE_FILES", 3)
    for index in range(30):
        bucket[f"data/{index}.jpg"] = b""
    bucket.server.requests.clear()
    with raises_surgery_error("more than 3 files"):
        cs.open(f"{bucket.address}/data/")
    assert sum_response_bytes(bucket.server.requests) < 3_000


@pytest.mark.parametrize("path_suffix", ["/nothing.pth", "/nothing/", "-not/a.pth", "-not/"])
def test_missing_object_raises(bucket, path_suffix):
    with raises_surgery_error("does not exist"):
        cs.open(bucket.address + path_suffix)


def test_remote_snapshot_store_is_rejected(bucket):
    cs.SnapshotManager(build_net(), store="store")
    with raises_surgery_error("must be local"):
        cs.open(f"{bucket.upload_path('store')}/init.snapshot.json")


def test_chained_address_is_readable(bucket):
    source = build_net()
    cs.open(source).save("directory/", shard_size=200)
    with zipfile.ZipFile("run.zip", "w") as archive:
        for name in read_directory_files("directory"):
            archive.write(f"directory/{name}")
    for path_suffix in ("directory", "directory/model.safetensors.index.json"):
        assert not cs.diff(f"zip://{path_suffix}::{bucket.upload_path('run.zip')}", source)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_open_checkpoint_is_readable_after_fork(bucket):
    tensors = create_layers(2)
    checkpoint = cs.open(upload_checkpoint(bucket, tensors, "a.safetensors"))
    assert start_in_child_process(lambda: checkpoint.save("child.safetensors"))() == 0
    assert not cs.diff(checkpoint, "child.safetensors")
    assert not cs.diff(checkpoint, tensors)
