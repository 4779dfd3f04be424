"""Decorators for the arguments and options that several hand-written commands have."""

from collections.abc import Sequence
from typing import Any

import click

from ckptsurgeon.cli.parameter_types import PATH, SELECTOR


def convert_repeated_option(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> list[str] | None:
    """Return `values` as a list, or None if the option is absent, since an empty list would select nothing."""
    return list(values) or None


STORE_SETTINGS: dict[str, Any] = {
    "type": PATH,
    "metavar": "DIR",
    "help": "The snapshot store. The path may contain FILE's {stem}, {name} and {dir}.  [default: FILE.snapshots]",
}

files_argument = click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE...")
only_option = click.option(
    "--only",
    type=SELECTOR,
    multiple=True,
    callback=convert_repeated_option,
    help="A selector for the names to include. By default, all names. Repeatable.",
)
exclude_option = click.option(
    "--exclude",
    type=SELECTOR,
    multiple=True,
    callback=convert_repeated_option,
    help="A selector for names to exclude. Repeatable.",
)
store_option = click.option("--store", **STORE_SETTINGS)
json_option = click.option("--json", "as_json", is_flag=True, help="Print each result as one line of JSON.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Run every check and print the report, but write nothing."
)
