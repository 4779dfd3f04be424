"""Running one job on many files. A failure on one file does not stop the others."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import click

from ckptsurgeon.cli.terminal import ProgressBar, echo_json, format_error
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.storage.paths import redact_address

_STATUSES = ("ok", "skipped", "failed")


@dataclass
class FileResult:
    """The result for one file. `to_text` and `to_dict` are functions, so that only the printed form is built."""

    to_text: Callable[[], str]
    to_dict: Callable[[], dict[str, Any]] = field(default=dict)
    status: str = "ok"


BatchJob = Callable[[int, Callable[[int, int], None]], FileResult]
"""Takes the file's index in the batch, and a callback `progress(new_bytes, total_bytes)`."""


def run_batch(files: Sequence[str], job: BatchJob, *, as_json: bool, show_summary: bool = True) -> None:
    """Run `job` for each file, and print its result or error. Exit with status 1 at the end if any file failed."""
    file_sizes = [_estimate_size(file) for file in files]
    progress_bar = ProgressBar(sum(file_sizes))
    status_counts = Counter[str]()
    completed_bytes = 0
    for file_index, file_size in enumerate(file_sizes):
        label = redact_address(files[file_index])
        progress_bar.start_file(label, completed_bytes)
        completed_bytes += file_size
        try:
            result = job(file_index, partial(_advance_progress, progress_bar, file_size))
            output = result.to_dict() if as_json else result.to_text()
        except Exception as error:
            progress_bar.clear()
            status_counts["failed"] += 1
            _echo_failure(label, error, is_only_file=len(files) == 1, as_json=as_json)
            continue
        finally:
            progress_bar.clear()
        status_counts[result.status] += 1
        if isinstance(output, dict):
            echo_json({"file": label, "status": result.status, **output})
        else:
            click.echo(output)
    if len(files) > 1 and (show_summary or status_counts["failed"]):
        counts = [f"{status_counts[status]:,} {status}" for status in _STATUSES if status_counts[status]]
        click.echo(f"{len(files):,} files: {', '.join(counts)}", err=as_json)
    if status_counts["failed"]:
        click.get_current_context().exit(1)


def _advance_progress(progress_bar: ProgressBar, input_size: int, new_bytes: int, total_bytes: int) -> None:
    """Advance the bar, which counts input bytes, by the fraction `new_bytes / total_bytes` of `input_size`."""
    progress_bar.advance(input_size * new_bytes / (total_bytes or 1))


def _echo_failure(label: str, error: Exception, *, is_only_file: bool, as_json: bool) -> None:
    message = format_error(error)
    prefix = "" if is_only_file or label in message else f"{escape_control_characters(label)}: "
    click.echo(f"Error: {prefix}{message}", err=True)
    if as_json:
        echo_json({"file": label, "status": "failed", "error": message})


def _estimate_size(path: str) -> int:
    """Return the approximate size of a file or directory in bytes, or 0 if it is unknown."""
    try:
        if os.path.isdir(path):
            return sum(entry.stat().st_size for entry in os.scandir(path))
        return os.path.getsize(path)
    except OSError:
        return 0
