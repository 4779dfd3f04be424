"""The commands that write: each edit with its files and output options, `apply`, `snapshot` and `snapshots`."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any, Literal

import click

import ckptsurgeon as cs
from ckptsurgeon.api.command_declaration import CommandDeclaration, HelpSection
from ckptsurgeon.cli import shared_parameters
from ckptsurgeon.cli.batch import FileResult, run_batch
from ckptsurgeon.cli.command import OPTION_ORDER_KEY, Command, convert_to_usage_error
from ckptsurgeon.cli.parameter_types import PATH, SELECTOR, SHARD_SIZE
from ckptsurgeon.cli.steps import Step, build_step_command
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.storage.paths import is_remote, redact_address
lazy from ckptsurgeon.api.runs.sources import find_run
lazy from ckptsurgeon.cli import output_paths, recipes
lazy from ckptsurgeon.cli.steps.overrides import is_run_average
lazy from ckptsurgeon.formats.table import select_output_format
lazy from ckptsurgeon.snapshots import file_snapshots
lazy from ckptsurgeon.views.store_listing import list_and_delete_snapshots

_NON_JSON_FLOAT_PATTERN = re.compile(r"-?(nan|inf|\.[0-9]+)")  # as Python and bc print them


@click.command()
@shared_parameters.files_argument
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="The output path. Its suffix selects the format, and a trailing / selects a Hugging Face directory. "
    "The path may contain FILE's {stem}, {name} and {dir}.",
)
@click.option("--format", type=click.Choice(["dcp"]), help="Write a torch.distributed.checkpoint directory.")
@click.option("--in-place", is_flag=True, help="Replace each FILE.")
@click.option("--overwrite", is_flag=True, help="Replace an output that exists.")
@click.option(
    "--skip-existing",
    is_flag=True,
    help="Skip files whose output is complete, to resume a batch. An incomplete output also requires --overwrite.",
)
@click.option("--shard-size", type=SHARD_SIZE, help="The maximum size of a shard in an output directory, such as 5GB.")
@click.option("--config", type=PATH, help="The config.json for an output directory, or a directory that contains it.")
@click.option(
    "--keep-config",
    is_flag=True,
    help="Write the directory without checking that its config matches the tensors. "
    "If the inputs of merge, average or copy disagree, accept the first input's config.",
)
@click.option(
    "--optimizer",
    type=click.Choice(["follow", "reset", "keep"]),
    default="follow",
    show_default=True,
    help="For a saved optimizer: follow applies the weights' edits to its state, reset clears its state, and keep "
    "writes it unchanged.",
)
@click.option("--weights-only", is_flag=True, help="Omit the optimizer, and a directory's other training files.")
@click.option(
    "--independent",
    type=SELECTOR,
    multiple=True,
    help="A selector for tensors to leave unchanged, although they resemble a copy of the edited weights or their "
    "optimizer state. Repeatable.",
)
@shared_parameters.dry_run_option
@shared_parameters.json_option
def _declare_output_parameters() -> None:
    """Declares the parameters that every edit command has. It is never invoked."""


@dataclass
class _EditBatch:
    """The files and output options of an edit command."""

    files: Sequence[str]
    output: str | None
    format: Literal["dcp"] | None
    in_place: bool
    overwrite: bool
    skip_existing: bool
    shard_size: int | None
    config: str | None
    keep_config: bool
    optimizer: Literal["follow", "reset", "keep"]
    weights_only: bool
    independent: tuple[str, ...]
    dry_run: bool
    as_json: bool

    def resolve_output_paths(self) -> Sequence[str]:
        """Validate the output options, and return the output path for each file."""
        if self.output is None:
            self._validate_in_place_option()
            return self.files
        if self.in_place:
            raise click.UsageError("Pass either -o PATH or --in-place, not both.")
        targets = output_paths.build_output_paths(self.output, self.files, "-o")
        has_fixed_suffix = "{" not in self.output.rpartition(".")[2]
        with convert_to_usage_error():
            # A file that is saved over its input retains its format, whatever its suffix.
            if has_fixed_suffix and not any(map(output_paths.is_same_location, self.files, targets, strict=True)):
                select_output_format(targets[0], self.format)
        return targets

    def _validate_in_place_option(self) -> None:
        if not self.in_place:
            raise click.UsageError("Specify the output: -o PATH, or --in-place.")
        if self.skip_existing:
            raise click.UsageError("--skip-existing cannot be combined with --in-place.")
        for file in self.files:
            if is_remote(file):
                raise click.UsageError(
                    f"{escape_control_characters(redact_address(file))} is remote, and cannot be changed in "
                    "place. Pass -o PATH."
                )
        output_paths.record_input_roots(self.files)
        output_paths.validate_no_collisions(self.files, self.files)

    def edit_files(self, build_step: Callable[[], Step]) -> None:
        """Edit and save each file. `build_step` may open files, so it is called after the outputs are validated."""
        targets = self.resolve_output_paths()
        step = build_step()

        def process_file(file_index: int, progress: Callable[[int, int], None]) -> FileResult:
            file = self.files[file_index]
            target = targets[file_index]
            output = {"output": redact_address(target)}
            if self.skip_existing and output_paths.has_complete_output(file, target, overwrite=self.overwrite):
                text = escape_control_characters(
                    f"{redact_address(file)}: skipped, since {redact_address(target)} exists"
                )
                return FileResult(lambda: text, lambda: output, "skipped")
            report = step(cs.open(file), file).save(
                target,
                format=self.format,
                shard_size=self.shard_size,
                overwrite=self.overwrite or self.in_place,
                config=self.config,
                keep_config=self.keep_config,
                optimizer=self.optimizer,
                weights_only=self.weights_only,
                independent=self.independent or None,
                dry_run=self.dry_run,
                progress=progress,
            )
            brief = len(self.files) > 1 and not self.dry_run
            return FileResult(lambda: report.text(brief=brief), lambda: output | report.to_dict())

        run_batch(self.files, process_file, as_json=self.as_json)


@cache
def build_edit_command(declaration: CommandDeclaration) -> Command:
    return _add_output_parameters(build_step_command(declaration))


def _add_output_parameters(step_command: Command) -> Command:
    """Build the top-level command that has the parameters of `step_command`, the files and the output options.

    If the step has a variadic argument, as `average` does, that argument receives all files after the first. If
    that argument is not a path, as in `add-tokens`, the command takes one file.
    """
    variadic = next((param for param in step_command.params if param.nargs == -1), None)
    variadic_name = variadic.name if variadic and variadic.type is PATH else None
    file_parameters = _declare_output_parameters.params
    if variadic and variadic.type is not PATH:
        file_argument = click.Argument(["files"], type=PATH, metavar="FILE", callback=lambda _, __, path: [path])
        file_parameters = [file_argument if param.name == "files" else param for param in file_parameters]

    def run_command(**arguments: Any) -> None:
        batch = _EditBatch(**{field.name: arguments.pop(field.name) for field in fields(_EditBatch)})
        if variadic_name is not None:
            if batch.output is None:
                raise click.UsageError(f"{step_command.name} combines its inputs into a new file. Pass -o PATH.")
            batch.files, arguments[variadic_name] = _split_inputs(batch.files, arguments)
        assert step_command.callback is not None
        batch.edit_files(partial(click.get_current_context().invoke, step_command.callback, **arguments))

    step_parameters = [param for param in step_command.params if param.name != variadic_name]
    return Command(
        step_command.name,
        section=step_command.section,
        argument_help=step_command.argument_help,
        callback=run_command,
        params=[*step_parameters, *file_parameters],
        help=step_command.help,
    )


def _split_inputs(files: Sequence[str], arguments: dict[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the file to edit, and the other inputs. The edited file of a run is its newest checkpoint."""
    if not is_run_average(arguments):
        return files[:1], files[1:]
    return [str(find_run(files).checkpoints[-1].path)], files


@click.command("apply", cls=Command, section=HelpSection.RECIPES)
@click.option(
    "-e", "--edit", "edits", multiple=True, metavar="STEP", help="An edit command without its files. Repeatable."
)
@click.option(
    "-f",
    "--recipe",
    "recipe_files",
    type=PATH,
    multiple=True,
    help="A text file with one step on each line, or - for stdin. Repeatable.",
)
def _build_recipe_step(edits: Sequence[str], recipe_files: Sequence[str]) -> Step:
    """Apply several edits in one pass.

    The steps from -e and -f run in command-line order.

    \b
      ckptsurgeon apply -e 'extract ema' -e 'cast bf16' runs/*.pt -o 'out/{stem}.safetensors'
    """
    numbered_edits = enumerate(edits, 1)
    remaining_recipe_files = iter(recipe_files)
    lines: list[recipes.RecipeLine] = []
    for option_name in click.get_current_context().meta[OPTION_ORDER_KEY]:
        if option_name == "edits":
            number, edit = next(numbered_edits)
            lines += recipes.join_continuations(recipes.RecipeLine(f"step {number}", text) for text in edit.split("\n"))
        elif option_name == "recipe_files":
            lines += recipes.read_recipe_file(next(remaining_recipe_files))
    return recipes.parse_recipe(lines)


def _parse_metadata_option(
    ctx: click.Context, param: click.Parameter, pairs: Sequence[tuple[str, str]]
) -> dict[str, Any]:
    metadata = {}
    for key, text in pairs:
        if key in metadata:
            raise click.BadParameter(f"The key {key!r} is given twice.")
        metadata[key] = _parse_metadata_value(text)
    return metadata


def _parse_metadata_value(text: str) -> Any:
    if _NON_JSON_FLOAT_PATTERN.fullmatch(text):
        return float(text)
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


@click.command("snapshot", cls=Command, section=HelpSection.SNAPSHOTS)
@click.argument("name")
@shared_parameters.files_argument
@shared_parameters.store_option
@shared_parameters.only_option
@shared_parameters.exclude_option
@click.option(
    "--metadata",
    nargs=2,
    multiple=True,
    metavar="KEY VALUE",
    callback=_parse_metadata_option,
    help="Record a value with the snapshot, such as a step or a loss. VALUE is JSON, or else a string. Repeatable.",
)
@click.option(
    "--compress",
    is_flag=True,
    help="Compress the tensors losslessly, as differences from an earlier snapshot where that is smaller.",
)
@shared_parameters.dry_run_option
@shared_parameters.json_option
def run_snapshot(name: str, files: Sequence[str], store: str | None, as_json: bool, **options: Any) -> None:
    """Record files in a snapshot store, to restore them later.

    Tensors that an earlier snapshot already contains use no extra space. An existing snapshot called NAME is replaced,
    unless NAME is init.

    \b
      ckptsurgeon snapshot before model.safetensors
      ckptsurgeon snapshot step-500 last.ckpt --metadata step 500 --metadata loss 0.42
    """
    stores = output_paths.build_output_paths(store, files, "--store") if store else [None] * len(files)

    def process_file(file_index: int, _: object) -> FileResult:
        report = cs.open(files[file_index]).snapshot(name, store=stores[file_index], **options)
        return FileResult(lambda: report.text(brief=not report.dry_run), report.to_dict)

    run_batch(files, process_file, as_json=as_json)


@click.command("snapshots", cls=Command, section=HelpSection.SNAPSHOTS)
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE_OR_STORE...")
@click.option(
    "--delete", metavar="PATTERN", help="Delete the snapshots that match. A wildcard never matches the snapshot init."
)
@click.option("--keep", type=click.IntRange(0), metavar="N", help="With --delete, keep the newest N matches.")
@click.option(
    "--by",
    metavar="KEY",
    help="With --keep, keep the matches with the lowest values of this metadata key, or the highest for -KEY.",
)
@shared_parameters.dry_run_option
@shared_parameters.json_option
def run_snapshots(
    files: Sequence[str], delete: str | None, keep: int | None, by: str | None, dry_run: bool, as_json: bool
) -> None:
    """List the snapshots of a file or a store, or delete some.

    \b
      ckptsurgeon snapshots model.safetensors
      ckptsurgeon snapshots run/store --delete 'step-*' --keep 3
      ckptsurgeon snapshots run/store --delete 'step-*' --keep 3 --by loss
    """
    if keep is not None and delete is None:
        raise click.UsageError(f"--keep requires --delete PATTERN. Got a count of {keep} without a pattern.")
    if by is not None and not keep:
        raise click.UsageError(f"--by requires --delete PATTERN and --keep N, with N of 1 or more. Got the key {by!r}.")

    def process_file(file_index: int, _: object) -> FileResult:
        separator = "\n" if file_index else ""
        store_listing = list_and_delete_snapshots(
            file_snapshots.find_store(files[file_index]), delete, keep or 0, by, dry_run
        )
        return FileResult(lambda: separator + str(store_listing), store_listing.to_dict)

    run_batch(files, process_file, as_json=as_json, show_summary=False)


COMMANDS = [_add_output_parameters(_build_recipe_step), run_snapshot, run_snapshots]
