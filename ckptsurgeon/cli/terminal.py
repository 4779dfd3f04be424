"""Terminal output: results on stdout, and errors and progress on stderr."""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
lazy from rich import progress
lazy from rich.console import Console

from ckptsurgeon.errors import SurgeryError, escape_control_characters, redact_credentials

_BAR_DELAY_SECONDS = 0.3  # so that a short command need not import rich


def format_error(error: Exception) -> str:
    """Return the message for `error`. With CKPTSURGEON_TRACEBACK set, re-raise an unexpected error instead."""
    if isinstance(error, SurgeryError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory.\nSelect fewer or smaller tensors."
    if os.environ.get("CKPTSURGEON_TRACEBACK"):
        raise error
    hint = "This is a bug in ckptsurgeon. To report it, set CKPTSURGEON_TRACEBACK=1 and run it again."
    return f"Unexpected error: {escape_control_characters(redact_credentials(repr(error)))}.\n{hint}"


def echo_json(record: dict[str, Any]) -> None:
    """Print `record` as one line of strict JSON. NaN and infinities, which JSON lacks, become strings."""
    try:
        click.echo(json.dumps(record, allow_nan=False))
    except ValueError:
        click.echo(json.dumps(_stringify_non_finite(record)))


@contextmanager
def echo_failure_as_json(enabled: bool) -> Iterator[None]:
    """If `enabled`, print a `SurgeryError` from the block as a JSON record. The error is always re-raised."""
    try:
        yield
    except SurgeryError as error:
        if enabled:
            echo_json({"status": "failed", "error": str(error)})
        raise


def _stringify_non_finite(value: Any) -> Any:
    """Return `value` with NaN and infinities as strings, also within nested dicts and lists."""
    if isinstance(value, dict):
        return {key: _stringify_non_finite(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_stringify_non_finite(child) for child in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class ProgressBar:
    """Progress through a batch, in bytes of input. It appears only on a terminal, and only after a short delay."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._completed_bytes = 0.0
        self._label = ""
        self._show_time = time.monotonic() + _BAR_DELAY_SECONDS if sys.stderr.isatty() else math.inf
        self._lock = threading.Lock()
        self._bar: Any = None
        self._is_visible = False

    def start_file(self, label: str, completed_bytes: int) -> None:
        self._label = escape_control_characters(label)
        self._completed_bytes = completed_bytes

    def advance(self, nbytes: float) -> None:
        with self._lock:
            self._completed_bytes += nbytes
            if time.monotonic() >= self._show_time:
                self._bar = self._bar or self._create_bar()
                self._bar.update(self._bar.task_ids[0], completed=self._completed_bytes, description=self._label)
                if not self._is_visible:
                    self._bar.start()
                    self._is_visible = True

    def clear(self) -> None:
        if self._is_visible:
            self._bar.stop()
            self._is_visible = False

    def _create_bar(self) -> Any:
        columns = (
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        bar = progress.Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
        )
        bar.add_task("", total=self._total_bytes or None)
        return bar
