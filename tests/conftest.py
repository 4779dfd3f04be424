import gc
import os
import pathlib
import shlex
import shutil
import signal
import subprocess

import pytest
import simulated_device
import slow_marker
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from ckptsurgeon.cli import main

# gcsfs reads this when it is first imported, which other libraries do too. See test_google_storage.py.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
# Some machines set this to decades, to mean no timeout. httpx2 rejects that, so the oracles' own downloads would fail.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))
SIM = pytest.param("sim", marks=pytest.mark.sim)


def pytest_addoption(parser):
    parser.addoption("--simulated-device", action="store_true", help="test on a simulated accelerator in place of CUDA")
    parser.addoption("--record-slow-tests", action="store_true", help="update tests/slow_tests.txt from this run")


def pytest_configure(config):
    config.addinivalue_line("markers", "sim: runs on the simulated accelerator, which needs --simulated-device")
    if config.getoption("--simulated-device"):
        simulated_device.register()
    if config.getoption("--record-slow-tests"):
        config.pluginmanager.register(slow_marker.SlowTestRecorder())
    if config.getoption("numprocesses"):
        os.environ["OMP_NUM_THREADS"] = "1"  # inherited by the workers, which already occupy every core
    # A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        accelerator = SIM if metafunc.config.getoption("--simulated-device") else CUDA
        metafunc.parametrize("device", ["cpu", accelerator], indirect=True)


def pytest_collection_modifyitems(config, items):
    if "all_architectures" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("all_architectures") or "sample" in item.name]
    slow_marker.mark_slow_tests(items)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from traversing the imported libraries, during their import and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKPTSURGEON_TRACEBACK", "1")
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    """The default device of the test."""
    if request.param == "cpu":
        yield "cpu"
    else:
        with torch.device(request.param):
            yield request.param


@pytest.fixture
def counters(request):
    """The simulated accelerator's counters, just reset."""
    if not request.config.getoption("--simulated-device"):
        pytest.skip("needs --simulated-device")
    gc.collect()  # or earlier tests' tensors would be freed while this one counts
    counters = simulated_device.Counters()
    counters.reset()
    return counters


@pytest.fixture
def run():
    def run(line, code=0, **kwargs):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **kwargs)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def corpus():
    directory = os.environ.get("CKPTSURGEON_CORPUS")
    if not directory:
        pytest.skip("CKPTSURGEON_CORPUS is not set to a directory of third-party checkpoints")
    return pathlib.Path(directory)


@pytest.fixture
def mount():
    """A function that mounts a file system until the test ends. It skips the test if mounting fails."""
    mounted = []

    def mount(*arguments):
        if not shutil.which("mount") or subprocess.run(["mount", *arguments], capture_output=True).returncode:
            pytest.skip(f"cannot mount {' '.join(arguments)}")
        mounted.append(os.path.abspath(arguments[-1]))

    yield mount
    for path in reversed(mounted):
        subprocess.run(["umount", "--lazy", path], check=True)
