"""Mounted volumes, other jobs' files, and other writers of the same output."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    raises_surgery_error,
    read_directory_files,
    requires_posix,
    run_concurrently,
    start_in_child_process,
)

import ckptsurgeon as cs
from ckptsurgeon.storage import local_directories

pytestmark = requires_posix
EDIT_COMMANDS = [
    "cast fp16 run --in-place",
    "cast fp16 run -o run/ --overwrite",
    "cast fp16 source -o run/ --overwrite",
]
SHARD_SIZES_BY_PATH = {"a.pth": None, "a.safetensors": None, "single/": None, "shards/": 400}


def create_tensors(value):
    return {name: torch.full((100,), float(value)) for name in "abc"}


def save_filled_tensors(value, path):
    cs.open(create_tensors(value)).save(path, overwrite=True, shard_size=SHARD_SIZES_BY_PATH[path])


@pytest.fixture
def model():
    model = build_tiny_model("llama")
    for directory in ("run", "source"):
        model.save_pretrained(directory, max_shard_size="100KB")
    return model


def assert_loads_as_half(directory, model):
    assert_same_tensors(type(model).from_pretrained(directory).state_dict(), model.half().state_dict())
    assert not [name for name in os.listdir(directory) if name[0] == "."]


@pytest.fixture(params=["mounted", "only listed as mounted"])
def volume(request, model, mount, monkeypatch):
    for directory in ("volume", "run/my data"):
        os.mkdir(directory)
    if request.param == "mounted":
        mount("--bind", "volume", "run/my data")
    else:
        escaped_path = os.path.realpath("run/my data").replace(" ", r"\040")
        pathlib.Path("mountinfo").write_text(f"1 1 0:1 / {escaped_path} rw - ext4 x rw\n")
        monkeypatch.setattr(local_directories, "_MOUNT_TABLE", "mountinfo")
    file = pathlib.Path("run/my data/train.bin")
    file.write_text("precious")
    return file


@pytest.mark.parametrize("command_line", EDIT_COMMANDS)
def test_save_does_not_modify_nested_volume(run, model, volume, command_line):
    before = volume.stat(), volume.parent.stat()
    run(command_line)
    assert (volume.stat(), volume.parent.stat()) == before
    assert volume.read_text() == "precious"
    assert_loads_as_half("run", model)


def test_nested_volume_is_neither_copied_nor_written(run, volume):
    assert "mounted volumes or links to large directories: my data" in run("cast fp16 run -o copy/").stdout
    assert not os.path.exists("copy/my data")
    os.mkdir("source/my data")
    pathlib.Path("source/my data/train.bin").write_text("other")
    before = read_directory_files("run")
    assert "run/my data is a mount point" in run(EDIT_COMMANDS[2], code=1).stderr
    assert read_directory_files("run") == before


@pytest.mark.parametrize("command_line", EDIT_COMMANDS)
def test_save_writes_into_mount_point(run, model, mount, command_line):
    mount("--bind", "run", "run")
    run(command_line)
    assert_loads_as_half("run", model)


def test_new_volume_is_treated_as_empty(run, model, mount):
    os.mkdir("out")
    mount("-t", "tmpfs", "tmpfs", "out")
    os.mkdir("out/lost+found")
    run("cast fp16 run -o out")
    assert_loads_as_half("out", model)


def test_save_updates_directory_in_overlay_lower_layer(run, model, mount):
    for directory in ("scratch", "merged", "lower"):
        os.mkdir(directory)
    os.rename("run", "lower/run")
    mount("-t", "tmpfs", "tmpfs", "scratch")
    for directory in ("scratch/upper", "scratch/work"):
        os.mkdir(directory)
    mount("-t", "overlay", "-o", "lowerdir=lower,upperdir=scratch/upper,workdir=scratch/work", "overlay", "merged")
    run("cast fp16 merged/run --in-place")
    assert_loads_as_half("merged/run", model)
    assert read_directory_files("lower/run") == read_directory_files("source")


def test_mounted_file_is_rejected_before_writing(run, model, mount):
    mount("--bind", "source/config.json", "run/config.json")
    assert "config.json is a mount point" in run(EDIT_COMMANDS[0], code=1).stderr
    assert read_directory_files("run") == read_directory_files("source")


@pytest.mark.parametrize("command_line", EDIT_COMMANDS)
def test_save_preserves_inodes_of_directory_and_other_files(run, model, command_line):
    os.makedirs("run/logs/empty")
    pathlib.Path("run/logs/a.txt").write_text("a")
    os.link("run/logs/a.txt", "run/hard")
    os.symlink("nowhere", "run/soft")
    os.mkfifo("run/pipe")
    paths = ["run", "run/logs", "run/logs/empty", "run/hard", "run/soft", "run/pipe"]

    def get_file_identities():
        return [(status.st_ino, status.st_nlink, status.st_mode, status.st_uid) for status in map(os.lstat, paths)]

    before = get_file_identities()
    run(command_line)
    assert get_file_identities() == before
    assert_loads_as_half("run", model)


def test_save_preserves_files_created_concurrently(model):
    script = "import sys\nfor line in sys.stdin: open(line.strip(), 'w').close(); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd="run", **pipes) as job:

        def create_log_file(*_):
            names.append(f"log-{len(names)}")
            print(names[-1], file=job.stdin, flush=True)
            assert job.stdout.readline()

        names = []
        cs.open("run").cast("fp16").save("run", overwrite=True, progress=create_log_file)
        create_log_file()
    assert len(names) > 2
    assert set(names) < set(os.listdir("run"))
    assert_loads_as_half("run", model)


@pytest.mark.parametrize("timing", ["after the open", "during the save"])
@pytest.mark.parametrize("path", SHARD_SIZES_BY_PATH)
def test_save_does_not_overwrite_concurrently_modified_input(path, timing):
    def save_from_trainer(*_):
        if not os.path.exists("new"):
            cs.open(create_tensors(2)).save(f"new/{path}", shard_size=SHARD_SIZES_BY_PATH[path])
            for name in read_directory_files("new"):
                os.replace(f"new/{name}", name)

    save_filled_tensors(1, path)
    checkpoint = cs.open(path).reinit(init=5)
    if timing == "after the open":
        save_from_trainer()
    with raises_surgery_error("has changed since it was opened or checked"):
        checkpoint.save(path, overwrite=True, progress=save_from_trainer)
    assert_same_tensors(cs.open(path), create_tensors(2))
    assert not [name for name in read_directory_files() if os.path.basename(name)[0] == "."]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("path", SHARD_SIZES_BY_PATH)
def test_save_does_not_overwrite_concurrently_created_output(path, overwrite):
    with raises_surgery_error("has changed since"):
        cs.open(create_tensors(1)).save(
            path, overwrite=overwrite, progress=lambda *_: os.path.exists(path) or save_filled_tensors(2, path)
        )
    assert_same_tensors(cs.open(path), create_tensors(2))


def test_save_does_not_overwrite_modified_merge_input_or_resharded_directory():
    save_filled_tensors(1, "a.pth")
    merged = cs.open(create_tensors(3)).merge("a.pth")
    save_filled_tensors(2, "a.pth")
    with raises_surgery_error("has changed since"):
        merged.save("a.pth", overwrite=True)
    save_filled_tensors(1, "single/")
    checkpoint = cs.open("single")
    cs.open(create_tensors(2)).save("single", overwrite=True, shard_size=400)
    with raises_surgery_error("has changed since"):
        checkpoint.save("single", overwrite=True)
    assert cs.open("a.pth")["a"][0] == cs.open("single")["a"][0] == 2


@pytest.mark.parametrize("path", SHARD_SIZES_BY_PATH)
def test_checkpoint_can_overwrite_previous_save(path):
    save_filled_tensors(1, path)
    checkpoint = cs.open(path)
    for value, shard_size in ((2, 400), (3, 10_000), (4, 800)):
        checkpoint.reinit("a", init=value).save(path, overwrite=True, shard_size=shard_size if "/" in path else None)
        assert_same_tensors(cs.open(path), {**create_tensors(1), "a": create_tensors(value)["a"]})


@pytest.mark.parametrize("path", SHARD_SIZES_BY_PATH)
def test_concurrent_in_place_edits_are_applied_or_rejected(path):
    def create_edit_job(name):
        return lambda: cs.open(path).reinit(name, init=2).save(path, overwrite=True)

    for _ in range(10):
        save_filled_tensors(1, path)
        exit_codes = run_concurrently(*map(create_edit_job, "abc"))
        assert 0 in exit_codes
        exit_codes_by_value = {2: 0, 1: 1}
        assert [exit_codes_by_value[cs.open(path)[name][0].item()] for name in "abc"] == exit_codes


def test_locked_directory_rejects_second_writer():
    def run_second_writer(*_):
        if not exit_codes:
            exit_codes.append(start_in_child_process(lambda: save_filled_tensors(3, "shards/"))())

    save_filled_tensors(1, "shards/")
    exit_codes = []
    cs.open(create_tensors(2)).save("shards", overwrite=True, progress=run_second_writer)
    assert exit_codes == [1]
    assert_same_tensors(cs.open("shards"), create_tensors(2))


def test_reader_returns_consistent_shards_during_concurrent_save(monkeypatch):
    class ConcurrentlyReplacedFile(local_directories.LocalFile):
        def __init__(self, path, label):
            if "00002" in path and not replaced_paths:
                replaced_paths.append(path)
                save_filled_tensors(2, "shards/")
            super().__init__(path, label)

    save_filled_tensors(1, "shards/")
    replaced_paths = []
    monkeypatch.setattr(local_directories, "LocalFile", ConcurrentlyReplacedFile)
    assert_same_tensors(cs.open("shards"), create_tensors(2))


def test_modified_input_is_detected_through_symlink():
    save_filled_tensors(1, "a.pth")
    os.symlink("a.pth", "last.pth")
    cs.open("last.pth").reinit(init=2).save("a.pth", overwrite=True)
    checkpoint = cs.open("last.pth")
    save_filled_tensors(3, "a.pth")
    for path in ("a.pth", "last.pth"):
        with raises_surgery_error("has changed since"):
            checkpoint.save(path, overwrite=True)
    cs.open("a.pth").save("last.pth", overwrite=True)


def test_open_directory_is_unaffected_by_chdir(monkeypatch):
    for directory in ("single", "elsewhere/single"):
        cs.open(create_tensors(1)).save(f"{directory}/")
        pathlib.Path(directory, "notes.txt").write_text(directory)
    checkpoint = cs.open("single")
    monkeypatch.chdir("elsewhere")
    checkpoint.save("copy/")
    assert pathlib.Path("copy/notes.txt").read_text() == "single"
