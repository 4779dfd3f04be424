"""A store with concurrent writers, killed jobs, corrupt files, and many snapshots."""

import gc
import json
import os
import pathlib
import re
import shutil
import signal
import sys
import tempfile
import tracemalloc

import pytest
import torch
from helpers import (
    FIXTURES,
    assert_same_tensors,
    build_net,
    copy_state_dict,
    corrupt_file,
    get_directory_size,
    interrupt_at_each_step,
    raises_surgery_error,
    read_directory_files,
    requires_posix,
    run_concurrently,
    start_in_child_process,
    train_model,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.snapshots import memory_pool

CATALOG = "store/data/.ckptsurgeon.catalog"

SNAPSHOT_OPTIONS = {"store": "store", "compress": False}


@pytest.fixture(params=[False, True], ids=["uncompressed", "compressed"])
def compress(request, monkeypatch):
    """Runs a test with each value of the `compress` argument in `take_snapshot`."""
    monkeypatch.setitem(SNAPSHOT_OPTIONS, "compress", request.param)
    return request.param


def create_tensor(value, size=5000):
    """Return a tensor that starts with `value`. It compresses to about 80%, or to 25% as a delta from another value."""
    generator = torch.Generator("cpu").manual_seed(0)
    tensor = 1 + torch.rand(size, generator=generator)
    tensor += 1e-5 * torch.rand(size, generator=generator.manual_seed(int(value)))
    tensor[0] = value
    return tensor


def create_tensors(*values, size=5000):
    return {f"w{index}": create_tensor(value, size) for index, value in enumerate(values)}


def take_snapshot(name, *values, **sizes):
    cs.open(create_tensors(*values, **sizes)).snapshot(name, **SNAPSHOT_OPTIONS)


def list_snapshots(**delete_options):
    return cs.open({}).snapshots(store="store", **delete_options).names


def read_stored_values():
    """Return the first value of each tensor of each snapshot, and verify the remaining values."""
    values_by_name = {}
    for name in list_snapshots():
        tensors = list(cs.open(f"store/{name}.snapshot.json").values())
        assert all(torch.equal(tensor, create_tensor(tensor[0], len(tensor))) for tensor in tensors)
        values_by_name[name] = [tensor[0].item() for tensor in tensors]
    return values_by_name


def list_packs():
    return sorted(pathlib.Path("store/data").glob("*.safetensors"))


def create_layers(count, width):
    return nn.ParameterList(torch.randn(width) for _ in range(count))


# Concurrent writers


@requires_posix
@pytest.mark.parametrize("resume", [False, True])
def test_concurrent_managers_create_init_snapshot_once(resume, compress):
    def create_job(job_number):
        def run_job():
            model = nn.ParameterDict(create_tensors(job_number))
            cs.SnapshotManager(model, store="store", resume=resume, compress=compress).restore()
            assert resume or model["w0"][0] == job_number
            pathlib.Path(f"restored-{job_number}").write_text(str(model["w0"][0].item()))

        return run_job

    for _ in range(10):
        shutil.rmtree("store", ignore_errors=True)
        exit_codes = run_concurrently(*map(create_job, range(3)))
        assert sorted(exit_codes) == ([0, 0, 0] if resume else [0, 1, 1])
        restored = {
            float(pathlib.Path(f"restored-{index}").read_text()) for index, code in enumerate(exit_codes) if code == 0
        }
        assert restored == set(read_stored_values()["init"])
        assert len(list_packs()) == 1


@requires_posix
def test_store_remains_consistent_with_concurrent_writers_and_reader(compress):
    def create_writer(name):
        def run_job():
            for step in range(25):
                take_snapshot(name, step, step // 5, step + 100)
                take_snapshot("shared", step, step // 5, step + 100)
                take_snapshot(f"{name}-{step}", step, step // 5, step + 100)
                list_snapshots(delete=f"{name}-*", keep=1)

        return run_job

    def read_until_done():
        while "a-24" not in list_snapshots():
            first, second, third = (tensor[0] for tensor in cs.open("store/shared.snapshot.json").values())
            assert (second, third) == (first // 5, first + 100)

    take_snapshot("shared", 0, 0, 100)
    assert run_concurrently(create_writer("a"), create_writer("b"), read_until_done) == [0, 0, 0]
    assert read_stored_values() == dict.fromkeys(["a", "b", "shared", "a-24", "b-24"], [24, 4, 124])  # noqa: RUF024
    assert sum(pack.stat().st_size for pack in list_packs()) < 2 * 60_000


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs to act as another user")
def test_shared_store_is_writable_by_another_user():
    def write_as_other_user():
        os.setuid(12345)
        checkpoint.snapshot("a", store=directory)

    with tempfile.TemporaryDirectory() as directory:
        cs.open(create_tensors(1, 2)).snapshot("a", store=directory)
        for path in (directory, f"{directory}/data"):
            os.chmod(path, 0o777)
        checkpoint = cs.open(create_tensors(1, 3))
        assert start_in_child_process(write_as_other_user)() == 0
        assert_same_tensors(cs.open(f"{directory}/a.snapshot.json"), create_tensors(1, 3))


def test_open_snapshot_is_readable_after_deletion(compress):
    take_snapshot("a", 1, 2, 3)
    take_snapshot("b", 1, 5, 6)
    first, second = (cs.open(f"store/{name}.snapshot.json") for name in "ab")
    list_snapshots(delete="a")
    assert_same_tensors(first, create_tensors(1, 2, 3))
    assert_same_tensors(second, create_tensors(1, 5, 6))


# Kills and full disks

CHANGES = {
    "first": (lambda: None, lambda: take_snapshot("a", 1, 2, 3), {}, {"a": [1, 2, 3]}),
    "replace": (
        lambda: (take_snapshot("a", 1, 2, 3), take_snapshot("b", 1, 5, 6)),
        lambda: take_snapshot("a", 7, 5, 8),
        {"a": [1, 2, 3], "b": [1, 5, 6]},
        {"b": [1, 5, 6], "a": [7, 5, 8]},
    ),
    "delete": (
        lambda: (take_snapshot("a", 1, 2, 3), take_snapshot("b", 1, 5, 6)),
        lambda: list_snapshots(delete="a"),
        {"a": [1, 2, 3], "b": [1, 5, 6]},
        {"b": [1, 5, 6]},
    ),
}


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT] if os.name == "posix" else [])
@pytest.mark.parametrize("case", CHANGES)
def test_store_update_is_atomic_under_signal_at_any_step(case, signal_number, compress):
    prepare, change, old_values, new_values = CHANGES[case]

    def assert_no_orphan_files():
        required_bytes = 20_000 * len({value for values in read_stored_values().values() for value in values})
        pack_bytes = sum(pack.stat().st_size for pack in list_packs())
        assert (0 if compress else required_bytes) <= pack_bytes <= required_bytes * 1.02
        manifest_text = b"".join(path.read_bytes() for path in pathlib.Path("store").glob("*.json")).decode()
        unreferenced_names = [
            name
            for name in map(os.path.basename, read_directory_files("store"))
            if name not in manifest_text and "json" not in name
        ]
        assert all(name.startswith((".ckptsurgeon.lock", ".ckptsurgeon.catalog")) for name in unreferenced_names)

    observed_states = []
    for _ in interrupt_at_each_step(
        lambda: (shutil.rmtree("store", ignore_errors=True), prepare()), change, signal_number
    ):
        observed_states.append(read_stored_values())
        assert observed_states[-1] in (old_values, new_values)
        if signal_number == signal.SIGINT:
            assert_no_orphan_files()
        take_snapshot("next", 1, 2, 9)  # a killed job's lock must not block this
        assert read_stored_values() == {**observed_states[-1], "next": [1, 2, 9]}
        assert_no_orphan_files()
    assert old_values in observed_states
    assert new_values in observed_states


def test_full_disk_fails_snapshot_creation_but_allows_deletion(mount, compress):
    os.mkdir("store")
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", "store")
    take_snapshot("a", 1, 2, 3, size=30_000)
    take_snapshot("b", 1, 5, 6, size=30_000)
    with pytest.raises(OSError, match="No space"):
        pathlib.Path("store/filler").write_bytes(bytes(1 << 20))
    with raises_surgery_error("No space left"):
        take_snapshot("a", 7, 8, 9, size=30_000)
    assert read_stored_values() == {"a": [1, 2, 3], "b": [1, 5, 6]}
    assert len(list_packs()) == 2
    assert list_snapshots(delete="a") == ["b"]
    assert read_stored_values() == {"b": [1, 5, 6]}
    assert list_snapshots(delete="b") == []
    assert list_packs() == []
    take_snapshot("c", 7, 8, 9, size=30_000)


@requires_posix
def test_failed_write_does_not_modify_store(compress):
    import resource

    def take_over_size_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        take_snapshot("a", 7, 8, 9)

    take_snapshot("a", 1, 2, 3)
    before = read_directory_files("store")
    assert start_in_child_process(take_over_size_limit)() == 1
    assert read_directory_files("store") == before


def test_garbage_collection_preserves_user_files(compress):
    os.makedirs("store/data")
    user_files = ["store/data/train.20240101.safetensors", "store/data/notes.txt", "store/model.safetensors"]
    for name in user_files:
        pathlib.Path(name).write_text("mine")
    take_snapshot("a", 1)
    os.unlink(CATALOG)
    list_snapshots(delete="a")
    assert [pathlib.Path(name).read_text() for name in user_files] == ["mine"] * 3


# Corruption


@pytest.mark.parametrize("corrupt_part", ["weight", "moment", "hidden", "state"])
def test_corrupt_data_is_rejected_before_model_is_modified(run, corrupt_part):
    model = build_net()
    model.register_buffer("cache", torch.zeros(4), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store="store")
    initial = copy_state_dict(model)
    train_model(model, optimizer).cache.normal_()
    snapshots.take("hit")
    tensor = {"weight": model.head.bias, "moment": optimizer.state[model.head.bias]["exp_avg"], "hidden": model.cache}
    content = tensor[corrupt_part].detach().numpy().tobytes() if corrupt_part in tensor else b"amsgrad"
    corrupt_file(
        next(pathlib.Path("store/data").glob("hit*.pt" if corrupt_part == "state" else "hit*.safetensors")), content
    )
    snapshots.take("same bytes")  # must not share the corrupt tensors
    trained = copy_state_dict(model)

    train_model(model, optimizer)
    with raises_surgery_error('corrupt: the CRC of .* in snapshot "hit" is wrong', model):
        snapshots.restore("hit")
    assert optimizer.state[model.head.bias]["step"] == 4
    results = [json.loads(command_line) for command_line in run("check store --json", code=1).stdout.splitlines()]
    assert [result["file"] for result in results if not result["ok"]] == ["store/hit.snapshot.json"]
    assert len(results) == 3
    for name, expected in (("init", initial), ("same bytes", trained)):
        snapshots.restore(name)
        assert_same_tensors(model.state_dict(), expected)


def test_corrupt_tensor_does_not_affect_other_tensors(run):
    take_snapshot("a", 1, 2, 3)
    take_snapshot("b", 1, 5, 3)
    corrupt_file(list_packs()[0], create_tensors(2)["w0"].numpy().tobytes(), 9000)
    cs.open(create_tensors(7, 8, 9)).save("c.safetensors")
    for command_line in (
        "restore a --store store c.safetensors --in-place",
        "pick w1 0 store/a.snapshot.json -o d.pth",
    ):
        for dry_run in ("", " --dry-run"):
            assert 'CRC of w1 in snapshot "a"' in run(command_line + dry_run, code=1).stderr
    with raises_surgery_error("CRC"):
        cs.open("store/a.snapshot.json")["w1"]
    run("restore a --store store --exclude w1 c.safetensors --in-place")
    assert_same_tensors(cs.open("c.safetensors"), create_tensors(1, 8, 3))
    assert_same_tensors(cs.open("store/b.snapshot.json"), create_tensors(1, 5, 3))


@pytest.mark.parametrize("corruption", ["deleted", "cut off", "header"])
def test_corrupt_pack_does_not_block_new_snapshots(corruption, compress):
    take_snapshot("a", 1, 2, 3)
    pack_path = list_packs()[0]
    if corruption == "deleted":
        os.unlink(pack_path)
    elif corruption == "cut off":
        os.truncate(pack_path, 100)
    else:
        corrupt_file(pack_path, b"{")
    take_snapshot("b", 1, 5, 6)
    list_snapshots(delete="a")
    assert read_stored_values() == {"b": [1, 5, 6]}


@pytest.mark.parametrize("corruption", ["empty", "cut off", "zeros", "one bit", "another JSON"])
@pytest.mark.parametrize("recovery_action", ["del", "take"])
def test_corrupt_manifest_does_not_affect_other_snapshots(run, corruption, recovery_action):
    model = build_net()
    snapshots = cs.SnapshotManager(model, store="store")
    initial = copy_state_dict(model)
    train_model(model)
    snapshots.take("hit")
    path = pathlib.Path("store/hit.snapshot.json")
    original_content = path.read_bytes()
    flipped = original_content.replace(b'"version": 2', b'"version": 3')
    path.write_bytes(
        {"empty": b"", "cut off": original_content[:900], "zeros": bytes(4096), "one bit": flipped}.get(
            corruption, b"{}"
        )
    )

    snapshots = cs.SnapshotManager(model, store="store", resume=True)
    assert sorted(snapshots) == ["hit", "init"]
    assert "hit.snapshot.json" in run("check store", code=1).stderr
    with raises_surgery_error("hit.snapshot.json is corrupt.*Only this snapshot", model):
        snapshots.restore("hit")
    snapshots.restore()
    for _ in range(2):
        snapshots.take("other")
    if recovery_action == "take":
        snapshots.take("hit")
    else:
        snapshots.delete("hit")
    assert_same_tensors(snapshots["other"], initial)
    assert len(list_packs()) == 1
    assert run("check store")


@pytest.mark.parametrize("corruption", ["deleted", "empty", "zeroed page", "stale"])
@pytest.mark.parametrize("file", [CATALOG, f"{CATALOG}-by-crc"])
def test_invalid_catalog_is_rebuilt(corruption, file, compress):
    take_snapshot("a", 1, 2, 3)
    stale_content = pathlib.Path(file).read_bytes()
    take_snapshot("b", 1, 2, 4)
    current_content = pathlib.Path(file).read_bytes()
    os.unlink(file)
    if corruption != "deleted":
        contents = {
            "empty": b"",
            "stale": stale_content,
            "zeroed page": current_content[:2048] + bytes(len(current_content) - 2048),
        }
        pathlib.Path(file).write_bytes(contents[corruption])
    take_snapshot("c", 1, 7, 7)
    list_snapshots(delete="a")
    assert read_stored_values() == {"b": [1, 2, 4], "c": [1, 7, 7]}
    assert sum(pack.stat().st_size for pack in list_packs()) < 6.1 * 20_000


def test_manually_copied_manifest_retains_data_files(compress):
    take_snapshot("a", 1, 2, 3)
    shutil.copy("store/a.snapshot.json", "store/kept.snapshot.json")
    take_snapshot("a", 4, 5, 6)
    assert read_stored_values() == {"kept": [1, 2, 3], "a": [4, 5, 6]}


def test_format_1_packs_are_shared_and_compacted():
    shutil.copytree(FIXTURES / "store-v1", "store")
    head = dict(cs.open("store/head.snapshot.json"))
    before = list_packs()
    cs.open("store/init.snapshot.json").snapshot("again", store="store")
    assert list_packs() == before
    sizes = [pack.stat().st_size for pack in before]
    assert list_snapshots(delete="Step 1") == ["init", "head", "file", "again"]
    assert before[0].stat().st_size < sizes[0]
    assert_same_tensors(cs.open("store/head.snapshot.json"), head)
    assert list_snapshots(delete="init")
    assert list_snapshots(delete="*") == []
    assert not list(pathlib.Path("store/data").glob("[!.]*"))


# Many snapshots


@pytest.mark.parametrize("store", [None, "store"])
@pytest.mark.parametrize("changed_scope", ["all", "one"])
def test_snapshot_creation_call_count_is_independent_of_snapshot_count(store, changed_scope):
    def count_take_calls(step):
        changed_parameters = model if changed_scope == "all" else [model[step % len(model)]]
        for parameter in changed_parameters:
            parameter.data += 1
        events = []
        sys.setprofile(lambda frame, event, _: event in ("call", "c_call") and events.append(None))
        try:
            snapshots.take(f"step-{step}")
        finally:
            sys.setprofile(None)
        return len(events)

    model = create_layers(8, 16)
    snapshots = cs.SnapshotManager(model, store=store)
    counts = [count_take_calls(step) for step in range(150)]
    assert min(counts[-8:]) <= 1.02 * min(counts[16:24])


@requires_posix
def test_snapshot_with_many_packs_respects_descriptor_limit():
    import resource

    def run_job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100 + len(os.listdir("/dev/fd")),) * 2)
        snapshots = cs.SnapshotManager(model, store="store")
        for step, parameter in enumerate(model):
            parameter.data += 1
            snapshots.take("last" if step % 2 else f"step-{step}")
        expected = copy_state_dict(model)
        checkpoint = snapshots["last"]
        snapshots.restore()
        snapshots.delete("step-*")
        assert_same_tensors(checkpoint, expected)
        snapshots.restore("last")
        assert_same_tensors(model.state_dict(), expected)

    model = create_layers(130, 4)
    assert start_in_child_process(run_job)() == 0


@pytest.mark.parametrize("store", [None, "store"])
def test_compaction_bounds_size_as_layers_are_frozen(store):
    model = create_layers(24, 65_536)
    gc.disable()  # memory must be freed without the cycle collector
    tracemalloc.start()
    try:
        snapshots = cs.SnapshotManager(model, store=store)
        del snapshots["init"]
        for frozen in range(24):
            for parameter in model[frozen:]:
                parameter.data += 1
            snapshots.take("last")
            assert (get_directory_size(store) if store else tracemalloc.get_traced_memory()[0]) < 2 * 24 * 4 * 65_536
    finally:
        tracemalloc.stop()
        gc.enable()
    assert not cs.diff(snapshots["last"], model)


@pytest.mark.parametrize("store", [None, "store"])
def test_new_snapshot_shares_tensors_with_any_earlier_snapshot(store):
    model = create_layers(2, 100_000)
    snapshots = cs.SnapshotManager(model, store=store)
    model[0].data += 1
    model[1].data[7] += 1  # a sample of it does not change
    snapshots.take("other")
    tracemalloc.start()
    before = get_directory_size(store) if store else 0
    for step in range(6):
        snapshots.restore(("init", "other")[step % 2])
        snapshots.take(f"step-{step}")
        snapshots.take("part", only="0")
    growth_bytes = get_directory_size(store) - before if store else tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert growth_bytes < 400_000
    assert not cs.diff(snapshots["step-4"], snapshots["init"])


STEPS = st.tuples(st.sampled_from("abc"), st.none() | st.lists(st.integers(0, 3), min_size=4, max_size=4))


@pytest.mark.parametrize("store", [None, "store"])
@given(steps=st.lists(STEPS, max_size=10))
def test_random_snapshot_creation_and_deletion_preserve_values_and_bound_store_size(store, steps):
    shutil.rmtree("store", ignore_errors=True)
    model = nn.ParameterDict(create_tensors(0, 0, 0, 0, size=memory_pool._MAX_SMALL_TENSOR_BYTES // 4 + 1))
    expected = {}
    snapshots = cs.SnapshotManager(model, store=store)
    del snapshots["init"]
    for name, values in steps:
        if values is not None:
            for index, (parameter, value) in enumerate(zip(model.values(), values, strict=True)):
                parameter.data.fill_(10 * index + value)
            snapshots.take(name)
            expected.pop(name, None)
            expected[name] = copy_state_dict(model)
        elif expected.pop(name, None):
            del snapshots[name]
        distinct = {tensor[0].item() for tensors in expected.values() for tensor in tensors.values()}
        assert (
            sum(pack.stat().st_size for pack in list_packs())
            <= 1.6 * len(distinct) * memory_pool._MAX_SMALL_TENSOR_BYTES
        )
    assert list(snapshots) == list(expected)
    for name, tensors in expected.items():
        assert_same_tensors(snapshots[name], tensors)


# The command


def test_snapshots_command_lists_and_deletes_snapshots(run):
    cs.open(create_tensors(1, 2)).save("a.safetensors")
    assert (
        "its default store, with the suffix .snapshots, does not exist" in run("snapshots a.safetensors", code=1).stderr
    )
    for name in ("init", "step-9", "step-10", "step-11", "\x1b[2Jbest"):
        run(f"snapshot '{name}' a.safetensors")
    text = run("snapshots a.safetensors").stdout
    assert text.startswith("a.safetensors.snapshots: 5 snapshots")
    assert len(re.findall(r" 4[0-9.]+ kB\n", text)) == 5
    assert "\x1b" not in text
    assert "2 would be deleted" in run("snapshots a.safetensors --delete 'step-*' --keep 1 --dry-run").stdout
    listing = json.loads(run("snapshots a.safetensors.snapshots --delete 'step-*' --keep 1 --json").stdout)
    assert listing["deleted"] == ["step-9", "step-10"]
    assert listing["snapshots"][1]["name"] == "step-11"
    assert "Did you mean step-11" in run("snapshots a.safetensors --delete step-1", code=1).stderr
    run("snapshots a.safetensors --keep 1", code=2)
    pathlib.Path("a.safetensors.snapshots/step-11.snapshot.json").write_text("")
    assert "corrupt" in run("snapshots a.safetensors").stdout
    assert cs.open("a.safetensors").snapshots(delete="*").names == ["init"]
    os.unlink("a.safetensors")
    run("snapshots a.safetensors --delete init")
    assert "0 snapshots" in run("snapshots a.safetensors.snapshots").stdout
