"""The commands that only read."""

from collections.abc import Sequence
from typing import Any

import click

import ckptsurgeon as cs
from ckptsurgeon.api.command_declaration import HelpSection
from ckptsurgeon.cli import shared_parameters
from ckptsurgeon.cli.batch import FileResult, run_batch
from ckptsurgeon.cli.command import Command
from ckptsurgeon.cli.match_command import run_match
from ckptsurgeon.cli.parameter_types import PATH
from ckptsurgeon.cli.terminal import echo_failure_as_json, echo_json
from ckptsurgeon.storage.paths import redact_address
lazy from ckptsurgeon.snapshots.file_snapshots import list_manifest_paths


@click.command("inspect", cls=Command, section=HelpSection.INSPECT)
@shared_parameters.files_argument
@click.option(
    "--stats",
    is_flag=True,
    help="Also read the tensors, and show their mean, std, minimum, maximum, zeros, NaN, inf and histogram.",
)
@click.option(
    "--all", "everything", is_flag=True, help="Show each tensor and value on a separate line, without folding."
)
@shared_parameters.only_option
@shared_parameters.exclude_option
@shared_parameters.json_option
def run_inspect(files: Sequence[str], everything: bool, as_json: bool, **options: Any) -> None:
    """Show names, shapes, dtypes, ties and non-tensor values.

    In a module's row, the first shape is the weight's. Layers of the same structure share one row, such as
    h.{0..11}, whose parameters and bytes are the total for all of them.

    \b
      ckptsurgeon inspect --only state_dict last.ckpt
    """

    def process_file(file_index: int, _: object) -> FileResult:
        summary = cs.open(files[file_index]).inspect(**options)
        separator = "\n" if file_index else ""
        return FileResult(lambda: separator + summary.text(everything=everything), summary.to_dict)

    run_batch(files, process_file, as_json=as_json, show_summary=False)


@click.command("check", cls=Command, section=HelpSection.INSPECT)
@shared_parameters.files_argument
@shared_parameters.json_option
def run_check(files: Sequence[str], as_json: bool) -> None:
    """Find corrupt data, NaN, inf, missing shards and a wrong config.

    A directory's optimizer, other training files, JSON files and tokenizer are checked too. Each safetensors file is
    also opened with the safetensors library. If FILE is a snapshot store, each snapshot in it is checked.
    Exits with 1 if any FILE has a problem.

    \b
      ckptsurgeon check runs/*.ckpt
    """
    files = [path for file in files for path in list_manifest_paths(file) or [file]]

    def process_file(file_index: int, _: object) -> FileResult:
        findings = cs.open(files[file_index]).check()
        return FileResult(findings.__str__, findings.to_dict, "ok" if findings.ok else "failed")

    run_batch(files, process_file, as_json=as_json)


@click.command("diff", cls=Command, section=HelpSection.INSPECT)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "--plot",
    type=PATH,
    metavar="IMAGE",
    help="Also write a heat map of the change in each part of each layer: .png, .svg or .pdf.",
)
@shared_parameters.only_option
@shared_parameters.exclude_option
@click.option(
    "--match",
    is_flag=True,
    help="Match names across prefixes and aliases, as the copy command does. The output uses the names in B.",
)
@shared_parameters.json_option
def run_diff(a: str, b: str, plot: str | None, match: bool, as_json: bool, **selection: Any) -> None:
    """Show what differs between two checkpoints, and by how much.

    A is the old version and B is the new one. Exits with 0 if they are equal, 1 if they differ, and 2 on an error.

    \b
      ckptsurgeon diff base.safetensors tuned.safetensors --plot drift.png
    """
    with echo_failure_as_json(as_json):
        difference = cs.diff(a, b, match=match, **selection)
    if as_json:
        echo_json({"a": redact_address(a), "b": redact_address(b), **difference.to_dict()})
    else:
        click.echo(difference)
    if plot is not None:
        difference.plot(plot)
    click.get_current_context().exit(1 if difference else 0)


@click.command("history", cls=Command, section=HelpSection.INSPECT)
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="SOURCE...")
@click.option(
    "--plot", type=PATH, metavar="IMAGE", help="Also write heat maps of layers against steps: .png, .svg or .pdf."
)
@shared_parameters.only_option
@shared_parameters.exclude_option
@shared_parameters.json_option
def run_history(files: Sequence[str], plot: str | None, as_json: bool, **selection: Any) -> None:
    """Show how each layer moves over a run, and find NaNs and jumps.

    SOURCE is a snapshot store, a run's directory, or several checkpoints, which are sorted by their steps. A jump is a
    step that is far larger than the layer's steps before and after it. A NaN or a jump does not change the exit status.

    \b
      ckptsurgeon history run/ --plot history.png
    """
    with echo_failure_as_json(as_json):
        history = cs.history(files, **selection)
    if as_json:
        echo_json(history.to_dict())
    else:
        click.echo(history)
    if plot is not None:
        history.plot(plot)


COMMANDS = [run_inspect, run_check, run_diff, run_history, run_match]
