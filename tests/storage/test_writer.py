"""The order of syncs and renames in a save, and reflinks."""

import os
import pathlib
import shutil
import struct
import subprocess
import sys

import pytest
import torch
from helpers import assert_same_tensors, build_net, requires_posix
from safetensors.torch import load_file, save_file

import ckptsurgeon as cs


def find_last_index(items, item):
    return len(items) - 1 - items[::-1].index(item)


@requires_posix
@pytest.mark.parametrize(
    "command_line",
    [
        "convert a.pth -o b.pth",
        "cast fp16 a.pth --in-place",
        "convert a.pth -o b/ --shard-size 200",
        "cast fp16 directory --in-place",
        "snapshot s a.pth",
    ],
)
def test_save_syncs_file_before_rename_and_directory_after(run, monkeypatch, command_line):
    torch.save(build_net().state_dict(), "a.pth")
    cs.open("a.pth").save("directory/", shard_size=200)
    old_inodes = {path.stat().st_ino for path in pathlib.Path().rglob("*")}
    events = []
    descriptors = [os.open(path, os.O_RDONLY) for path in pathlib.Path().rglob("*")]  # so that no inode is reused

    def log_calls(name, describe):
        original_function = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: events.append(describe(*args)) or original_function(*args))

    log_calls("fsync", lambda descriptor: ("sync", os.fstat(descriptor).st_ino))
    for name in ("replace", "rename", "link"):
        log_calls(name, lambda source, target: ("name", os.stat(source).st_ino))
    run(command_line)
    new_paths = [
        path for path in pathlib.Path().rglob("[!.]*") if path.is_file() and path.stat().st_ino not in old_inodes
    ]
    assert new_paths
    for path in new_paths:
        # A file that was not renamed itself became visible with the last one that was.
        inodes = [path.stat().st_ino, path.parent.stat().st_ino, *(new_path.stat().st_ino for new_path in new_paths)]
        file_inode, directory_inode = inodes[:2]
        renamed_inode = next(inode for inode in inodes if ("name", inode) in events)
        rename_index = find_last_index(events, ("name", renamed_inode))
        sync_index = find_last_index(events, ("sync", file_inode))
        assert sync_index < rename_index
        start_index = rename_index if renamed_inode == file_inode else sync_index
        assert ("sync", directory_inode) in events[start_index:]
    for descriptor in descriptors:
        os.close(descriptor)


def edit_with_reflinks(run, root):
    tensors = {name: torch.randn(300_000 + index) for index, name in enumerate("abcd")}
    save_file(tensors, f"{root}/a.safetensors")
    run(f"apply -e 'rename a {'long' * 2000}' -e 'drop c' -e 'reinit --init d 1' {root}/a.safetensors -o {root}/b/")
    expected = {"long" * 2000: tensors["a"], "b": tensors["b"], "d": torch.ones_like(tensors["d"])}
    assert_same_tensors(load_file(f"{root}/b/model.safetensors"), expected)
    run(f"snapshot s {root}/b")
    run(f"reinit --init b 0 {root}/b --in-place")
    run(f"restore s {root}/b --in-place")
    assert_same_tensors(load_file(f"{root}/b/model.safetensors"), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reflinks need Linux")
def test_reflinked_ranges_have_correct_offsets(run, monkeypatch):
    def clone_by_copying(descriptor, request, argument):
        source, offset, size, target = struct.unpack("qQQQ", argument)
        assert offset % 4096 == size % 4096 == target % 4096 == 0
        cloned_sizes.append(os.pwrite(descriptor, os.pread(source, size, offset), target))

    cloned_sizes = []
    monkeypatch.setattr("fcntl.ioctl", clone_by_copying)
    edit_with_reflinks(run, ".")
    assert sum(cloned_sizes) > 9_000_000


@pytest.mark.skipif(not shutil.which("mkfs.xfs"), reason="needs xfsprogs")
def test_reflinks_save_space_on_xfs(run, mount):
    with open("image", "wb") as image:
        image.truncate(320 << 20)
    subprocess.run(["mkfs.xfs", "-q", "image"], check=True)
    os.mkdir("xfs")
    mount("-o", "loop", "image", "xfs")
    free_bytes = shutil.disk_usage("xfs").free
    edit_with_reflinks(run, "xfs")
    assert free_bytes - shutil.disk_usage("xfs").free < 9_000_000  # the three files total 12 MB
