"""Compressed snapshots in memory and in a store: their size, their bases, and what deletion and corruption cost."""

import copy
import gc
import json
import os
import pathlib
import pickle
import shutil
import signal
import sqlite3
import threading
import tracemalloc
from contextlib import closing

import pytest
import torch
from helpers import (
    assert_same_tensors,
    copy_state_dict,
    corrupt_file,
    get_directory_size,
    interrupt_at_each_step,
    raises_surgery_error,
    requires_posix,
    run_ranks,
    train_model,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.formats.snapshot import codec
from ckptsurgeon.formats.snapshot.record_writer import MAX_DELTAS_PER_BASE

for_each_backend = pytest.mark.parametrize("store", [None, "store"])


class DriftingRun:
    """A model whose weights take a random walk, as in a fine-tune, with a manager and each snapshot's true values."""

    def __init__(self, store, *, dtype=torch.float32, size=20_000):
        self.weights = [0.05 * torch.randn(size) for _ in range(3)]
        self.model = nn.ParameterList(weights.to(dtype, copy=True) for weights in self.weights)
        self.nbytes = sum(parameter.nbytes for parameter in self.model)
        self.snapshots = cs.SnapshotManager(self.model, store=store, compress=True)
        self.expected = {"init": copy_state_dict(self.model)}

    def take_after_step(self, name, changed_indices=(0, 1, 2), **options):
        for index in changed_indices:
            self.weights[index] += 3e-5 * torch.randn_like(self.weights[index])
            self.model[index].data.copy_(self.weights[index])
        self.snapshots.take(name, **options)
        self.expected[name] = copy_state_dict(self.model)

    def assert_snapshots_intact(self):
        for name in self.snapshots:
            assert_same_tensors(self.snapshots[name], self.expected[name])

    def get_stored_fraction(self):
        """Return the size of the packs or of the pickled pool, as a multiple of the model's size."""
        self.snapshots.wait()
        if os.path.exists("store"):
            return sum(path.stat().st_size for path in pathlib.Path("store/data").glob("*.safetensors")) / self.nbytes
        return len(pickle.dumps(self.snapshots._backend._pool)) / self.nbytes


def read_location(snapshot_name, tensor_name, section="weights"):
    manifest = json.loads(pathlib.Path(f"store/{snapshot_name}.snapshot.json").read_text())
    return manifest["ranks"][0][section][tensor_name]


def corrupt_record(location, offset=100):
    corrupt_file(f"store/data/{location['file']}", b"", location["offset"] + offset % location["compressed_bytes"])


# Size


@for_each_backend
@pytest.mark.parametrize(("dtype", "max_fraction"), [(torch.bfloat16, 0.25), (torch.float32, 0.65)])
def test_twenty_snapshots_meet_size_target(device, store, dtype, max_fraction):
    run = DriftingRun(store, dtype=dtype)
    for step in range(19):
        run.take_after_step(f"step-{step}", wait=step % 2 == 0)
    assert run.get_stored_fraction() < 20 * max_fraction
    for name in ("step-7", "init", "step-18"):
        run.snapshots.restore(name)
        assert_same_tensors(run.model.state_dict(), run.expected[name])


@for_each_backend
def test_unchanged_tensors_are_not_stored_again(store):
    run = DriftingRun(store)
    run.take_after_step("a", [0])
    size = run.get_stored_fraction()
    for name in ("init", "a"):
        run.snapshots.restore(name)
        run.take_after_step(f"same as {name}", [])
    assert run.get_stored_fraction() < size + 0.01
    run.assert_snapshots_intact()


@for_each_backend
@pytest.mark.parametrize("pattern", ["replace", "keep 1", "keep 1 and a twin", "delete at the end"])
def test_last_snapshot_takes_no_more_than_its_own_compressed_size(store, pattern):
    run = DriftingRun(store)
    own_size = run.get_stored_fraction()
    for step in range(6):
        run.take_after_step("step" if pattern == "replace" else f"step-{step}")
        if pattern == "keep 1 and a twin":
            run.take_after_step("twin", [])
        if step == 0:
            del run.snapshots["init"]
        if pattern != "delete at the end" or step == 5:
            run.snapshots.delete("step*", keep=1)
            assert run.get_stored_fraction() < 1.01 * own_size
            run.assert_snapshots_intact()


def test_deleted_snapshots_free_memory_without_cycle_collector():
    model = nn.ParameterList(torch.randn(100_000) for _ in range(5))
    gc.disable()
    tracemalloc.start()
    try:
        snapshots = cs.SnapshotManager(model, compress=True)
        for step in range(4):
            for parameter in model:
                parameter.data *= 1.0001
            snapshots.take(f"step-{step}")
        del snapshots["init"]
        snapshots.delete("step-*", keep=1)
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
        del snapshots
        assert tracemalloc.get_traced_memory()[0] < 300_000
    finally:
        tracemalloc.stop()
        gc.enable()


STEPS = st.tuples(st.sampled_from(["a", "b", "c", "d"]), st.none() | st.sets(st.integers(0, 2)))


@for_each_backend
@settings(max_examples=25)
@given(steps=st.lists(STEPS, min_size=4, max_size=12))
def test_random_creation_and_deletion_preserve_values_and_bound_size(store, steps):
    shutil.rmtree("store", ignore_errors=True)
    run = DriftingRun(store, size=4000)
    del run.snapshots["init"]
    for name, changed_indices in steps:
        if changed_indices is not None:
            run.take_after_step(name, changed_indices)
        elif name in run.snapshots:
            del run.snapshots[name]
        assert run.get_stored_fraction() <= 1.5 * 0.9 * len(run.snapshots) + 0.02
        run.assert_snapshots_intact()


# Bases


def test_base_serves_limited_number_of_deltas():
    run = DriftingRun("store", size=1000)
    for step in range(MAX_DELTAS_PER_BASE + 2):
        run.take_after_step(f"step-{step}", [0])
    self_contained_names = [name for name in run.snapshots if "base" not in read_location(name, "0")]
    assert self_contained_names == ["init", f"step-{MAX_DELTAS_PER_BASE}"]


@for_each_backend
def test_restore_of_one_tensor_decodes_only_its_record_and_base(store, monkeypatch):
    run = DriftingRun(store)
    for step in range(5):
        run.take_after_step(f"step-{step}")
    decoded_sizes = []
    decode_chunk = codec.decode_chunk

    def decode_and_count(planes, out, is_delta):
        decoded_sizes.append(out.size)
        decode_chunk(planes, out, is_delta=is_delta)

    monkeypatch.setattr(codec, "decode_chunk", decode_and_count)
    run.snapshots.restore("step-3", only="1")
    assert decoded_sizes == [run.model[1].nbytes] * 2
    assert torch.equal(run.model[1], run.expected["step-3"]["1"])


def test_rewritten_snapshot_retains_its_order_time_and_metadata():
    run = DriftingRun("store")
    run.take_after_step("a", metadata={"loss": 1})
    cs.open({"other": torch.ones(2)}).snapshot("b", store="store")
    opened_before = run.snapshots["a"]
    before = cs.open({}).snapshots(store="store").to_dict()["snapshots"]
    after = cs.open({}).snapshots(store="store", delete="init").to_dict()["snapshots"]
    assert "base" not in read_location("a", "0")
    assert [{**snapshot, "bytes": 0} for snapshot in after] == [{**snapshot, "bytes": 0} for snapshot in before[1:]]
    assert_same_tensors(opened_before, run.expected["a"])


def test_bases_survive_catalog_rebuild():
    run = DriftingRun("store")
    for name in "abc":
        os.unlink("store/data/.ckptsurgeon.catalog")
        run.take_after_step(name)
        assert read_location(name, "0")["base"]["file"].startswith("init.")
    for name in ("init", "a", "b"):
        os.unlink("store/data/.ckptsurgeon.catalog")
        del run.snapshots[name]
        run.assert_snapshots_intact()
    assert run.get_stored_fraction() < 0.9


def test_upgrade_of_stale_format_2_catalog_retains_reused_blocks():
    frozen = torch.randn(1000)
    cs.open({"frozen": frozen}).snapshot("removed", store="store")
    os.unlink("store/removed.snapshot.json")
    with closing(sqlite3.connect("store/data/.ckptsurgeon.catalog")) as connection:
        connection.execute("DROP TABLE compressed_tensors")
    tensors = {"frozen": frozen, "trained": torch.randn(1000)}
    cs.open(tensors).snapshot("a", store="store", compress=True)
    assert_same_tensors(cs.open("store/a.snapshot.json"), tensors)


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT] if os.name == "posix" else [])
def test_deletion_of_base_is_safe_under_signal_at_any_step(signal_number):
    run = DriftingRun("store", size=4000)
    run.take_after_step("a")
    run.take_after_step("twin", [])
    shutil.copytree("store", "original")

    def reset_store():
        shutil.rmtree("store")
        shutil.copytree("original", "store")

    for _ in interrupt_at_each_step(reset_store, lambda: run.snapshots.delete("init"), signal_number):
        assert list(run.snapshots)[-2:] == ["a", "twin"]
        run.assert_snapshots_intact()
        run.snapshots.delete("init" if "init" in run.snapshots else "a")
        assert run.get_stored_fraction() < 0.9
        run.assert_snapshots_intact()


def test_deletion_of_base_on_full_disk_preserves_delta_and_frees_base_later(mount):
    os.mkdir("store")
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", "store")
    run = DriftingRun("store")
    run.take_after_step("a")
    run.take_after_step("b", [])
    with pytest.raises(OSError, match="No space"):
        pathlib.Path("store/filler").write_bytes(bytes(1 << 20))
    del run.snapshots["init"]
    run.assert_snapshots_intact()
    os.unlink("store/filler")
    del run.snapshots["b"]
    assert run.get_stored_fraction() < 0.9
    run.assert_snapshots_intact()


# Corruption


@pytest.mark.parametrize("offset", [100, -3], ids=["chunk", "table"])
@pytest.mark.parametrize("corrupt_part", ["delta", "base", "moment"])
def test_corrupt_record_is_reported_for_each_dependent_and_never_reused(run, corrupt_part, offset):
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store="store", compress=True)
    trained = copy_state_dict(train_model(model, optimizer))
    snapshots.take("hit")
    weight = read_location("hit", "1.weight")
    locations = {"delta": weight, "base": weight["base"], "moment": read_location("hit", "0.2.exp_avg", "moments")}
    corrupt_record(locations[corrupt_part], offset)
    snapshots.take("same bytes")

    train_model(model, optimizer)
    with raises_surgery_error('corrupt: the CRC of .* in snapshot "hit" is wrong', model):
        snapshots.restore("hit")
    snapshots.restore("hit", only="0")
    results = [json.loads(line) for line in run("check store --json", code=1).stdout.splitlines()]
    corrupt_names = [pathlib.Path(result["file"]).name.split(".")[0] for result in results if not result["ok"]]
    assert corrupt_names == (["hit", "init"] if corrupt_part == "base" else ["hit"])
    if corrupt_part != "moment":
        assert "the CRC of" in run("convert store/hit.snapshot.json -o hit.pth", code=1).stderr
    del snapshots["init"]  # must not turn corrupt data into a valid record
    with raises_surgery_error("CRC", model):
        snapshots.restore("hit")
    del snapshots["hit"]
    snapshots.restore("same bytes")
    assert_same_tensors(model.state_dict(), trained)
    run("check store")


def test_corrupt_manifest_of_base_does_not_affect_deltas():
    run = DriftingRun("store")
    for name in "ab":
        run.take_after_step(name)
    pathlib.Path("store/init.snapshot.json").write_text("")
    del run.snapshots["init"]
    run.assert_snapshots_intact()


# Other uses


@for_each_backend
def test_background_take_only_copies_on_calling_thread(store, monkeypatch):
    run = DriftingRun(store)
    resume_event = threading.Event()
    encode_chunk = codec.encode_chunk

    def encode_after_event(*arguments):
        assert resume_event.wait(10)
        return encode_chunk(*arguments)

    monkeypatch.setattr(codec, "encode_chunk", encode_after_event)
    run.take_after_step("a", wait=False)
    cs.reinit(run.model, init=0)
    resume_event.set()
    run.assert_snapshots_intact()
    assert list(run.snapshots) == ["init", "a"]


@pytest.mark.parametrize("copy_function", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_manager_has_independent_compressed_snapshots(copy_function):
    run = DriftingRun(None)
    run.take_after_step("a", wait=False)
    copied_run = copy_function(run)
    del copied_run.snapshots["init"]
    copied_run.take_after_step("b")
    copied_run.assert_snapshots_intact()
    run.assert_snapshots_intact()
    assert list(run.snapshots) == ["init", "a"]


@for_each_backend
def test_partial_restores_and_irregular_tensors_match_uncompressed_manager(device, store):
    model = nn.Sequential(nn.Embedding(700, 200), nn.Conv2d(16, 16, 3), nn.Linear(200, 700))
    model[2].weight = model[0].weight
    model.to(memory_format=torch.channels_last).register_buffer("mask", torch.rand(50, 50).T > 0.5)
    models = [model, copy.deepcopy(model)]
    managers = [cs.SnapshotManager(models[0], store=store, compress=True), cs.SnapshotManager(models[1])]
    for managed_model, snapshots in zip(models, managers, strict=True):
        for parameter in managed_model.parameters():
            parameter.data *= 1.0001
        snapshots.take("a")
        cs.reinit(managed_model, init=1)
        with snapshots.temporary():
            snapshots.restore()
        snapshots.restore("a", only="0", rows=[699, 3, 655, 656])
        snapshots.restore("a", only="1", strength=0.5)
    assert_same_tensors(models[0].state_dict(), models[1].state_dict())
    assert not cs.diff(managers[0]["a"], managers[1]["a"])


def test_compression_is_rejected_for_accelerator_memory(device):
    if device == "cpu":
        pytest.skip("needs an accelerator")
    with raises_surgery_error("compress=True stores snapshots in CPU memory"):
        cs.SnapshotManager(nn.Linear(2, 2), device=device, compress=True)


def test_command_compresses_and_restores_directory_with_training_files(run):
    model = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    for name in ("a", "b"):
        train_model(model, optimizer)
        cs.open(model).cast("bf16").save("model.safetensors", overwrite=True)
        os.makedirs("run", exist_ok=True)
        os.replace("model.safetensors", "run/model.safetensors")
        torch.save(optimizer.state_dict(), "run/optimizer.pt")
        shutil.copytree("run", name)
        run(f"snapshot {name} run --compress")
    assert get_directory_size("run.snapshots") < 1.8 * get_directory_size("run")
    run("restore a run --in-place")
    assert pathlib.Path("run/optimizer.pt").read_bytes() == pathlib.Path("a/optimizer.pt").read_bytes()
    run("diff a/model.safetensors run/model.safetensors")


def test_remote_source_is_compressed_into_local_store():
    filesystem = pytest.importorskip("fsspec").filesystem("memory")
    tensors = {"w": torch.randn(400, 1000), "b": torch.randn(1000)}
    torch.save(tensors, "a.pth")
    filesystem.put_file("a.pth", "/compression/a.pth")
    try:
        cs.open("memory://compression/a.pth").snapshot("a", store="store", compress=True)
    finally:
        filesystem.rm("/compression/a.pth")
    assert_same_tensors(cs.open("store/a.snapshot.json"), tensors)
    assert get_directory_size("store") < 0.9 * os.path.getsize("a.pth")


def test_sharded_compressed_snapshots_restore_and_export_at_any_world_size():
    run_ranks("snapshots/compressed_ranks_program.py", 2)
    expected = torch.load("expected.pth")
    assert_same_tensors(cs.open("store/step-1.snapshot.json"), expected)
    assert_same_tensors(torch.load("exported.pt")["model"], expected)
