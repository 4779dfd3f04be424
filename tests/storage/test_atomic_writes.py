"""A save that is killed, is interrupted or runs out of space results in either the old files or the new files."""

import errno
import json
import os
import pathlib
import re
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    COMMAND,
    assert_same_tensors,
    build_net,
    build_tiny_model,
    interrupt_at_each_step,
    raises_surgery_error,
    read_directory_files,
    requires_posix,
)
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs


def create_weights(value=1.0):
    return {f"h.{index}.w": torch.full((1 << 20,), value) for index in range(12)}


def read_contents(path):
    path = pathlib.Path(path)
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def signal_during_write(arguments, signal_number, delay):
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    initial_names = set(os.listdir())
    while process.poll() is None and set(os.listdir()) <= initial_names:
        time.sleep(0.0002)
    time.sleep(delay)
    process.send_signal(signal_number)
    return process.wait(60)


@requires_posix
@pytest.mark.parametrize("path", ["a.safetensors", "a.pth"])
def test_killed_save_is_atomic(path):
    arguments = ["cast", "fp16", path, "--in-place"]
    cs.open(create_weights()).save(path)
    old_content = read_contents(path)
    subprocess.run([*COMMAND, *arguments], check=True)
    new_content = read_contents(path)
    exit_codes = []
    for delay in (0, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.08, 0.12):
        cs.open(create_weights()).save(path, overwrite=True)
        exit_codes.append(signal_during_write(arguments, signal.SIGKILL, delay))
        assert read_contents(path) in (old_content, new_content)
    assert -signal.SIGKILL in exit_codes
    assert old_content != new_content


def create_sharded_directory(shard_size):
    shutil.rmtree("run", ignore_errors=True)
    tensors = {f"w{index}": torch.full((100,), 1.0) for index in range(3)}
    cs.open(tensors).save("run/", shard_size=shard_size, config={"model_type": "x", "dtype": "float32"})
    pathlib.Path("run/notes.txt").write_text("mine")


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT] if os.name == "posix" else [])
@pytest.mark.parametrize(("old_shard_size", "new_shard_size"), [(None, None), (400, 200), (400, 10_000), (None, 200)])
def test_interrupted_directory_update_never_mixes_versions(signal_number, old_shard_size, new_shard_size):
    def edit_directory():
        cs.open("run").cast("fp16").save("run", overwrite=True, shard_size=new_shard_size)

    def read_visible_files():
        return {name: content for name, content in read_directory_files("run").items() if name[0] != "."}

    create_sharded_directory(old_shard_size)
    old_content = read_directory_files("run")
    edit_directory()
    new_content = read_directory_files("run")
    outcomes = set()
    for _ in interrupt_at_each_step(lambda: create_sharded_directory(old_shard_size), edit_directory, signal_number):
        visible_files = read_visible_files()
        assert visible_files.items() <= old_content.items() or visible_files.items() <= new_content.items()
        assert visible_files in (old_content, new_content) or (
            signal_number == signal.SIGKILL and "config.json" not in visible_files
        )
        assert old_shard_size or new_shard_size or "model.safetensors" in visible_files
        checkpoint = cs.open("run")
        assert read_visible_files() in (old_content, new_content)
        assert len(checkpoint) == 3
        outcomes.add(checkpoint["w0"].dtype)
        edit_directory()
        assert read_directory_files("run") == new_content
    assert outcomes == {torch.float32, torch.float16}


def kill_during_renames():
    def edit_directory():
        cs.open("run").cast("fp16").save("run", overwrite=True, shard_size=200)

    steps = interrupt_at_each_step(lambda: create_sharded_directory(400), edit_directory)
    return next(step_index for step_index in steps if len(os.listdir("run")) == 5)


@requires_posix
def test_recovery_does_not_overwrite_newer_files():
    kill_during_renames()
    pathlib.Path("run/config.json").write_text('{"newer": true}')
    files_before = read_directory_files("run")
    with raises_surgery_error("was interrupted, and config.json has changed since.*delete run/.ckptsurgeon.tmp"):
        cs.open("run")
    assert (
        read_directory_files("run").items()
        >= {name: text for name, text in files_before.items() if "lock" not in name}.items()
    )


@requires_posix
@pytest.mark.parametrize(("old_shard_size", "new_shard_size"), [(400, 10_000), (None, 200)])
def test_copy_of_interrupted_directory_is_recovered_or_raises_with_advice(old_shard_size, new_shard_size):
    def edit_directory():
        cs.open("run").cast("fp16").save("run", overwrite=True, shard_size=new_shard_size)

    advice_count = 0
    for _ in interrupt_at_each_step(lambda: create_sharded_directory(old_shard_size), edit_directory):
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree("run", "copy", copy_function=shutil.copy)
        for path in pathlib.Path("copy").rglob("*"):
            os.utime(path, (1, 1))
        try:
            cs.open("copy")
        except cs.SurgeryError as error:
            advice_count += 1
            source, names = re.search(
                "move the files of (.*) into copy, and then delete (.*) there", str(error)
            ).groups()
            for path in pathlib.Path(source).glob("*"):
                path.replace(f"copy/{path.name}")
            for name in names.split(", "):
                delete = shutil.rmtree if name[0] == "." else os.unlink
                delete(f"copy/{name}")
        assert not cs.diff("run", "copy")
    assert advice_count


@requires_posix
@pytest.mark.parametrize(
    "command_line", ["inspect run/model.safetensors.index.json", "convert a.pth -o run --skip-existing"]
)
def test_any_command_completes_interrupted_update(run, command_line):
    kill_during_renames()
    run(command_line)
    assert len(os.listdir("run")) == 6
    assert not any(name[0] == "." for name in os.listdir("run"))


@requires_posix
@pytest.mark.parametrize("name", ["../victim", "link/victim", ".git/victim"])
def test_journal_cannot_modify_paths_outside_directory(name):
    create_sharded_directory(None)
    os.symlink("..", "run/link")
    outside_file = pathlib.Path("victim")
    outside_file.write_text("mine")
    os.mkdir("run/.ckptsurgeon.tmp")
    journal = {"old": {name: [4, outside_file.stat().st_mtime_ns]}, "new": {}}
    pathlib.Path("run/.ckptsurgeon.tmp/journal.json").write_text(json.dumps(journal))
    with raises_surgery_error("outside its directory|link to another directory"):
        cs.open("run")
    assert outside_file.read_text() == "mine"


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("output", ["b.pth", "b/"])
def test_interrupted_save_deletes_temporary_file(signal_number, output):
    save_file(create_weights(), "a.safetensors")
    arguments = ["resize", "h", "16000000", "--fill", "1", "a.safetensors", "-o", output]
    assert signal_during_write(arguments, signal_number, 0.005) == 130
    assert os.listdir() == ["a.safetensors"]


@requires_posix
@pytest.mark.parametrize("path", ["a.pth", "directory/"])
def test_file_size_limit_error_preserves_output(path):
    import resource

    cs.open(create_weights()).save(path)
    old_content = read_contents(path)
    limit = (1 << 20, 1 << 20)  # the kernel then fails writes as on a full disk
    result = subprocess.run(
        [*COMMAND, "cast", "fp16", path, "--in-place"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot write {path}")
    assert read_contents(path) == old_content
    assert os.listdir() == [path.rstrip("/")]


@requires_posix
def test_overwrite_option_preserves_mapped_input_and_permissions():
    torch.save(create_weights(), "a.pth")
    os.chmod("a.pth", 0o640)
    mapped = torch.load("a.pth", mmap=True)
    checkpoint = cs.open("a.pth")
    with raises_surgery_error("already exists"):
        checkpoint.save("a.pth")
    checkpoint.reinit(init=2).save("a.pth", overwrite=True)
    assert_same_tensors(torch.load("a.pth"), create_weights(2.0))
    assert_same_tensors(mapped, create_weights())
    assert_same_tensors(checkpoint, create_weights())
    assert stat.S_IMODE(os.stat("a.pth").st_mode) == 0o640


@requires_posix
@pytest.mark.parametrize("target", ["snapshot", "snapshot/model.safetensors"])
def test_in_place_edit_does_not_write_through_symlinks(run, target):
    build_tiny_model("gpt2").save_pretrained("blobs")
    old_content = read_contents("blobs")
    os.mkdir("snapshot", 0o750)
    for name in old_content:
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    run(f"cast bf16 {target} --in-place")
    assert read_contents("blobs") == old_content
    assert read_contents("snapshot").keys() == old_content.keys()
    assert cs.open("snapshot")["transformer.wte.weight"].dtype is torch.bfloat16
    assert stat.S_IMODE(os.stat("snapshot").st_mode) == 0o750


def test_source_modified_after_open_is_rejected():
    torch.save(build_net().state_dict(), "a.pth")
    os.utime("a.pth", (1, 1))
    checkpoint = cs.open("a.pth")
    torch.save(build_net().state_dict(), "a.pth")
    with raises_surgery_error("changed after it was opened"):
        checkpoint.save("b.pth")
    model = build_net()
    with raises_surgery_error("changed after it was opened", model):
        cs.load(model, checkpoint)
    assert os.listdir() == ["a.pth"]


@pytest.mark.parametrize("dry_run", [True, False])
def test_late_overflow_error_preserves_output(dry_run):
    save_file({**create_weights(), "z": torch.tensor([1e5])}, "a.safetensors")
    old_content = read_contents("a.safetensors")
    with raises_surgery_error("z contains 100000"):
        cs.open("a.safetensors").cast("fp16").save("a.safetensors", overwrite=True, dry_run=dry_run)
    assert read_contents("a.safetensors") == old_content
    assert os.listdir() == ["a.safetensors"]


def test_edits_succeed_without_linux_system_calls(run, monkeypatch):
    """Edit without the system calls that macOS or Windows lack."""
    for name in (
        "preadv",
        "pwrite",
        "posix_fallocate",
        "posix_fadvise",
        "getxattr",
        "chown",
        "O_DIRECTORY",
    ):
        monkeypatch.delattr(os, name, raising=False)
    save_file(create_weights(), "a.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        run("convert a.safetensors -o b.pth")
        run("rename h g b.pth --in-place")
        run("rename g h b.pth -o c/ --shard-size 20MB")
        run("reinit --init '*' 2 c --in-place")
        run("convert c -o d.safetensors")
    assert_same_tensors(load_file("d.safetensors"), create_weights(2.0))
    assert sorted(os.listdir()) == ["a.safetensors", "b.pth", "c", "d.safetensors"]


@pytest.mark.parametrize("path", ["a.pth", "directory/"])
def test_full_disk_error_preserves_output(run, mount, path):
    os.mkdir("disk")
    mount("-t", "tmpfs", "-o", "size=60m", "tmpfs", "disk")
    cs.open(create_weights()).save(f"disk/{path}")
    old_content = read_directory_files("disk")
    assert "No space left" in run(f"cast fp16 disk/{path} --in-place", code=1).stderr
    assert read_directory_files("disk") == old_content


@requires_posix
@pytest.mark.parametrize("path", ["a.pth", "directory/"])
def test_edits_succeed_without_permissions_links_or_directory_sync(run, monkeypatch, path):
    """FUSE and CIFS lack permissions and hard links, and Windows cannot sync a read-only descriptor."""
    import fcntl

    def raise_unsupported(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")

    for name in ("chmod", "chown", "link", "setxattr", "posix_fallocate", "posix_fadvise"):
        monkeypatch.setattr(os, name, raise_unsupported, raising=False)
    monkeypatch.setattr(os, "fsync", fsync)
    cs.open(create_weights()).save(path)
    if path.endswith("/"):
        pathlib.Path(path, "notes.txt").write_text("mine")
    run(f"snapshot before {path}")
    run(f"reinit --init '*' 2 {path} --in-place")
    assert_same_tensors(cs.open(path), create_weights(2.0))
    run(f"restore before {path} --in-place")
    assert_same_tensors(cs.open(path), create_weights())
