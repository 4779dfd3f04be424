"""Lock files after an interrupt, and on a file system without `flock`."""

import errno
import os
import pathlib
import re
import shutil
import signal
import socket
import threading
import time

import pytest
import torch
from helpers import interrupt_at_each_step, raises_surgery_error, requires_posix

import ckptsurgeon as cs
from ckptsurgeon.storage.local_directories import LOCK_FILE
from ckptsurgeon.storage.locks import hold_lock

pytestmark = [requires_posix, pytest.mark.filterwarnings("ignore:flock not supported")]

WEIGHTS = {"w": torch.ones(4)}


@pytest.fixture
def without_flock(monkeypatch):
    def raise_enosys(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_enosys)


def write_foreign_marker(path, age):
    """Write the marker of a soft lock that a job on another host acquired `age` seconds ago."""
    with hold_lock(path):
        marker = pathlib.Path(path).read_text()
    pathlib.Path(path).write_text(marker.replace(socket.gethostname(), "other-host"))
    os.utime(path, (time.time() - age,) * 2)


def scale_in_place(path):
    cs.open(path).scale("w", 2).save(path, overwrite=True)


@pytest.mark.parametrize(
    ("lock_path", "job"),
    [
        (".a.pth.ckptsurgeon.lock", lambda: scale_in_place("a.pth")),
        (f"model/{LOCK_FILE}", lambda: scale_in_place("model/")),
        (f"store/data/{LOCK_FILE}", lambda: cs.open("a.pth").snapshot("second", store="store")),
    ],
    ids=["file", "directory", "store"],
)
def test_stale_soft_lock_error_names_lock_file(without_flock, lock_path, job):
    cs.open(WEIGHTS).save("a.pth")
    cs.open(WEIGHTS).save("model/")
    cs.open("a.pth").snapshot("first", store="store")
    write_foreign_marker(lock_path, age=3600)
    with raises_surgery_error("Timed out on the lock file .* 60 minutes") as caught:
        job()
    os.unlink(re.search(r"delete (.*)\. Otherwise", str(caught.value))[1])
    job()
    assert not os.path.exists(lock_path)


def test_stale_soft_lock_does_not_block_reader_indefinitely(without_flock):
    cs.open(WEIGHTS).save("model/")
    os.mkdir("model/.ckptsurgeon.tmp")
    pathlib.Path("model/.ckptsurgeon.tmp/journal.json").write_text('{"old": {}, "new": {}}')
    write_foreign_marker(f"model/{LOCK_FILE}", age=3600)
    with raises_surgery_error(f"Timed out on the lock file .*{LOCK_FILE}"):
        cs.open("model")


def test_writer_waits_for_recent_soft_lock(without_flock, monkeypatch):
    monkeypatch.setattr("ckptsurgeon.storage.locks._MARKER_CHECK_INTERVAL", 0.02)
    write_foreign_marker("lock", age=0)
    threading.Timer(0.2, os.unlink, ["lock"]).start()
    with hold_lock("lock"):
        assert socket.gethostname() in pathlib.Path("lock").read_text()


def test_flock_has_no_age_limit():
    with hold_lock("lock"):
        os.utime("lock", (0, 0))
        with pytest.raises(TimeoutError), hold_lock("lock", 0.01):
            pass
        assert os.path.exists("lock")


@pytest.mark.parametrize("output_path", ["a.pth", "b.pth", "model/", "new/"])
def test_save_deletes_hidden_files_after_interrupt_at_any_system_call(output_path):
    def create_inputs():
        shutil.rmtree("run", ignore_errors=True)
        cs.open(WEIGHTS).save("run/a.pth")
        cs.open(WEIGHTS).save("run/model/")

    def save_output():
        cs.open("run/a.pth").scale("w", 2).save(f"run/{output_path}", overwrite=True)

    for step_index in interrupt_at_each_step(create_inputs, save_output, signal.SIGINT):
        assert not list(pathlib.Path("run").rglob(".*")), step_index


def test_flock_file_is_stale_on_file_system_without_flock(request):
    cs.open(WEIGHTS).snapshot("first", store="store")
    os.utime(f"store/data/{LOCK_FILE}", (0, 0))
    request.getfixturevalue("without_flock")
    with raises_surgery_error(f"delete .*{LOCK_FILE}"):
        cs.open(WEIGHTS).snapshot("second", store="store")
    os.unlink(f"store/data/{LOCK_FILE}")
    cs.open(WEIGHTS).snapshot("second", store="store")
