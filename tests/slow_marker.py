"""The `slow` marker, which `pytest -m "not slow"` leaves out.

A test function is slow if it needs the hub, or if its cases took more than `MAX_MEAN_DURATION` on average when they
were last measured. `pytest --record-slow-tests` measures the tests that it runs, and updates `slow_tests.txt`.
"""

import pathlib
import statistics
import time
from collections import defaultdict

import pytest

MAX_MEAN_DURATION = 0.1  # seconds
SLOW_TESTS_PATH = pathlib.Path(__file__).with_name("slow_tests.txt")


def get_function_id(node_id):
    return node_id.partition("[")[0]


def read_slow_function_ids():
    return set(SLOW_TESTS_PATH.read_text("utf-8").splitlines())


def mark_slow_tests(items):
    slow_function_ids = read_slow_function_ids()
    for item in items:
        if item.get_closest_marker("hub") or get_function_id(item.nodeid) in slow_function_ids:
            item.add_marker("slow")


class SlowTestRecorder:
    """A pytest plugin. Under pytest-xdist the workers measure, and the controller collects their reports."""

    def __init__(self):
        self._fixture_durations = {}
        self._durations_by_function = defaultdict(list)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        start_time = time.perf_counter()
        try:
            return (yield)
        finally:
            self._fixture_durations[fixturedef.argname] = time.perf_counter() - start_time

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        # A shared fixture counts for each of its tests, since any one of them would have to set it up.
        report.fixture_duration = sum(self._fixture_durations.get(name, 0) for name in item.fixturenames)
        return report

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            duration = report.fixture_duration + report.duration
            self._durations_by_function[get_function_id(report.nodeid)].append(duration)

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):
            return
        root_path = session.config.rootpath
        slow_function_ids = {name for name in read_slow_function_ids() if _is_defined(root_path, name)}
        for function_id, durations in self._durations_by_function.items():
            if statistics.mean(durations) > MAX_MEAN_DURATION:
                slow_function_ids.add(function_id)
            else:
                slow_function_ids.discard(function_id)
        SLOW_TESTS_PATH.write_text("".join(f"{name}\n" for name in sorted(slow_function_ids)), "utf-8")


def _is_defined(root_path, function_id):
    file_name, *_, function_name = function_id.split("::")
    path = root_path / file_name
    return path.exists() and f"def {function_name}(" in path.read_text("utf-8")
