"""The command line. A command parses its arguments, calls the method of the same name, and prints the result.

NumPy and torch are not imported until a command runs.
"""

import atexit
import gc
import inspect
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
lazy import ctypes

import click

from ckptsurgeon.api.command_declaration import HelpSection
from ckptsurgeon.cli import read_commands, write_commands
from ckptsurgeon.cli.steps import find_edit_declarations
from ckptsurgeon.cli.terminal import format_error
from ckptsurgeon.errors import is_command_line, redact_credentials

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_MMAP_THRESHOLD_BYTES = 256 << 10
_GC_THRESHOLD = 20_000  # net allocations between collections
_INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as shells report it
_MAX_SUMMARY_LENGTH = 66
_HAND_WRITTEN_COMMANDS = {str(command.name): command for command in [*read_commands.COMMANDS, *write_commands.COMMANDS]}


class _LazyCommandTable(Mapping[str, click.Command]):
    """All commands by name. An edit command is built on its first lookup, so that start-up does not build them all."""

    def __getitem__(self, name: str) -> click.Command:
        if name in _HAND_WRITTEN_COMMANDS:
            return _HAND_WRITTEN_COMMANDS[name]
        return write_commands.build_edit_command(find_edit_declarations()[name])

    def __iter__(self) -> Iterator[str]:
        yield from _HAND_WRITTEN_COMMANDS
        yield from find_edit_declarations()

    def __len__(self) -> int:
        return len(_HAND_WRITTEN_COMMANDS) + len(find_edit_declarations())


def _collect_summaries(section: HelpSection) -> dict[str, str]:
    """Return the one-line summary of each command in `section`, by name, without building the edit commands."""
    summaries: dict[str, str] = {}
    for name, command in _HAND_WRITTEN_COMMANDS.items():
        if command.section is section:
            summaries[name] = command.get_short_help_str(_MAX_SUMMARY_LENGTH)
    for name, declaration in find_edit_declarations().items():
        if declaration.section is section:
            summaries[name] = (inspect.getdoc(declaration.method) or "").partition("\n")[0]
    return summaries


class _MainGroup(click.Group):
    """The top-level command. It lists the commands in sections, and turns errors into messages and exit codes."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in HelpSection:
            with formatter.section(section):
                formatter.write_dl([(f"{name:10}", summary) for name, summary in _collect_summaries(section).items()])

    def invoke(self, ctx: click.Context) -> Any:
        _prepare_process(ctx)
        try:
            return super().invoke(ctx)
        except click.ClickException as error:  # its message may quote an address with credentials
            vars(error)["message"] = redact_credentials(error.message)
            raise
        except click.exceptions.Exit, BrokenPipeError:
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted. Each output is either complete or unchanged.", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)
        except Exception as error:
            click.echo(f"Error: {format_error(error)}", err=True)
            ctx.exit(2 if ctx.invoked_subcommand == "diff" else 1)


def _prepare_process(ctx: click.Context) -> None:
    """Set up messages, warnings, garbage collection and signals for running as a command."""
    token = is_command_line.set(True)
    ctx.call_on_close(lambda: is_command_line.reset(token))
    ctx.with_resource(warnings.catch_warnings())
    warnings.simplefilter("default", UserWarning)
    warnings.showwarning = lambda message, *_, **__: click.echo(redact_credentials(f"Warning: {message}"), err=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if "numpy" not in sys.modules:  # a standalone process, before the slow imports
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # BLAS threads would only compete with the thread pool
        # Garbage collection during the imports and at exit would take a sixth of a short command's time.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(_skip_final_collection)
        if sys.platform == "linux" and any("://" in word.replace("hf://", "") for word in ctx.args):
            _lower_mmap_threshold()
    if threading.current_thread() is threading.main_thread():  # SIGTERM runs the same cleanup as Ctrl-C
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))


def _skip_final_collection() -> None:
    # transformers imports triton, whose bindings print a report of each object that is not collected at exit.
    if "triton" not in sys.modules:
        gc.freeze()


def _lower_mmap_threshold() -> None:
    """Make glibc return the large buffers that network threads free to the system, which saves about 40 MB."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)


@click.group(
    "ckptsurgeon",
    cls=_MainGroup,
    commands=_LazyCommandTable(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ckptsurgeon")
def main() -> None:
    """Inspect and edit PyTorch checkpoints, without running their code.

    The files are the last arguments, and an edit requires -o PATH or --in-place:

    \b
      ckptsurgeon inspect last.ckpt
      ckptsurgeon extract state_dict last.ckpt -o model.safetensors

    A selector matches the start of a dotted name, by whole segments, and selects everything below it. Quote it, so
    that the shell does not expand it:

    \b
      encoder.layer.1   '*.bias'   '{fc,head}'   'h.{8..11}'   h.-1   're:(q|v)_proj'
    """
