"""The class of every command. It accepts negative numbers as arguments, and detects common mistakes in the shell."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import click

from ckptsurgeon.api.command_declaration import HelpSection
from ckptsurgeon.cli.parameter_types import PATH, SELECTOR
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.storage.paths import is_remote

OPTION_ORDER_KEY = "ckptsurgeon.option_order"
"""The key in `Context.meta` for the names of the command's options, in command-line order."""

_OPTION_START = re.compile(r"-[^0-9.]")
_CHECKPOINT_PATH = re.compile(r"[/\\]|\.(safetensors|pth?|ckpt|bin|tar|pkl|json)$", re.IGNORECASE)
_SELECTOR_OPTIONS = ("only", "exclude", "init", "rename")  # the first value of each is a selector
_QUOTE_SELECTOR_HINT = "If the shell expanded a selector, quote the selector: 'layers.{6..11}', '*.bias'."
_QUOTE_STEP_HINT = "Quote each step, and pass it with a separate -e: -e 'cast bf16'."


class _OptionOccurrence(NamedTuple):
    name: str | None  # None for an unknown option
    words: list[str]  # the flag and its values


class Command(click.Command):
    """A command that rejects misplaced files and unquoted selectors.

    Args:
        name: The command's name.
        section: The heading under which `ckptsurgeon --help` lists the command.
        argument_help: Descriptions of the positional arguments, by parameter name.
        **settings: Passed to `click.Command`.
    """

    def __init__(
        self, name: str | None, section: HelpSection, argument_help: Mapping[str, str] | None = None, **settings: Any
    ) -> None:
        super().__init__(name, **settings)
        self.section = section
        self.argument_help = argument_help or {}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [
            (argument.human_readable_name, self.argument_help[argument.name])
            for argument in self._get_leading_arguments()
            if argument.name in self.argument_help
        ]
        if rows:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)
        super().format_options(ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        options, positional_words = self._split_words(ctx, args)
        ctx.meta[OPTION_ORDER_KEY] = [option.name for option in options]
        words = [word for option in options for word in option.words]
        is_recipe_step = ctx.parent is None  # no shell expands the words of a recipe
        if not is_recipe_step and set(ctx.help_option_names).isdisjoint(words):
            self._validate_argument_order_and_quoting(ctx, options, positional_words)
        if positional_words:
            # After `--`, Click does not parse the layer `-1` or the number `-0.5` as an option.
            words += ["--", *positional_words]
        return super().parse_args(ctx, words)

    def _get_leading_arguments(self) -> list[click.Argument]:
        """Return the positional arguments that precede the files."""
        return [param for param in self.params if isinstance(param, click.Argument) and param.name != "files"]

    def _split_words(self, ctx: click.Context, args: list[str]) -> tuple[list[_OptionOccurrence], list[str]]:
        """Split `args` into the options with their values, and the positional words."""
        options_by_flag = {
            flag: param for param in self.params if isinstance(param, click.Option) for flag in param.opts
        }
        options: list[_OptionOccurrence] = []
        positional_words: list[str] = []
        remaining_words = iter(args)
        for word in remaining_words:
            if word == "--":
                positional_words += remaining_words
            elif _OPTION_START.match(word):
                options.append(_read_option(ctx, word, remaining_words, options_by_flag))
            else:
                positional_words.append(word)
        return options, positional_words

    def _validate_argument_order_and_quoting(
        self, ctx: click.Context, options: Sequence[_OptionOccurrence], positional_words: Sequence[str]
    ) -> None:
        """Reject files that precede the other arguments, and selectors or steps that the shell expanded or split."""
        arguments = self._get_leading_arguments()
        argument_words = list(zip(arguments, positional_words, strict=False))
        files = positional_words[len(arguments) :]
        non_path_words = [word for argument, word in argument_words if argument.type is not PATH]
        if non_path_words and files:
            _validate_files_are_last(ctx, non_path_words[0], files[-1])

        selectors = [word for argument, word in argument_words if argument.type is SELECTOR]
        for option in options:
            if option.name in _SELECTOR_OPTIONS:
                selectors += option.words[1:2]
        for selector in selectors:
            _validate_selector_is_not_file(ctx, selector, files)

        if self.name == "apply":
            _validate_file_names(ctx, files, _QUOTE_STEP_HINT)
        elif selectors:
            _validate_file_names(ctx, files, _QUOTE_SELECTOR_HINT)


@contextmanager
def convert_to_usage_error() -> Iterator[None]:
    """Raise a `SurgeryError` from the block as a `click.UsageError`, which has exit status 2."""
    try:
        yield
    except SurgeryError as error:
        raise click.UsageError(str(error)) from error


def _read_option(
    ctx: click.Context, word: str, remaining_words: Iterator[str], options_by_flag: Mapping[str, click.Option]
) -> _OptionOccurrence:
    """Read the option that starts with `word`, and consume its values from `remaining_words`."""
    flag = word.partition("=")[0] if word.startswith("--") else word[:2]
    option = options_by_flag.get(flag)
    if option is None:
        return _OptionOccurrence(None, [word])
    if option.is_flag:
        return _OptionOccurrence(option.name, [word])
    has_attached_value = flag != word  # as in --dim=1 or -oout.pth
    expected_count = option.nargs - 1 if has_attached_value else option.nargs
    values = list(islice(remaining_words, expected_count))
    if len(values) < expected_count:
        expected = "a value" if expected_count == 1 else f"{expected_count} values"
        raise click.UsageError(f"{flag} requires {expected}, but got {len(values)}.", ctx)
    return _OptionOccurrence(option.name, [word, *values])


def _validate_files_are_last(ctx: click.Context, first_argument: str, last_file: str) -> None:
    if _is_address_or_existing_path(first_argument) and not _could_be_file_path(last_file):
        raise click.UsageError(
            f"{escape_control_characters(first_argument)} is a file, but files must be the last arguments.", ctx
        )


def _validate_selector_is_not_file(ctx: click.Context, selector: str, files: Sequence[str]) -> None:
    if os.path.isfile(selector) or _is_expanded_wildcard(selector, files):
        raise click.UsageError(
            f"{escape_control_characters(selector)} is a file, but a selector was expected.\n{_QUOTE_SELECTOR_HINT}",
            ctx,
        )


def _validate_file_names(ctx: click.Context, files: Sequence[str], hint: str) -> None:
    """Reject a word among several `files` that is probably the rest of an unquoted selector or step."""
    if len(files) <= 1:
        return
    for file in files:
        if not _could_be_file_path(file):
            raise click.UsageError(f"{escape_control_characters(file)} is not a file.\n{hint}", ctx)


def _is_expanded_wildcard(selector: str, files: Sequence[str]) -> bool:
    """Whether `selector` is a directory that, with `files`, covers the shell's expansion of `*`."""
    if not os.path.isdir(selector) or len(files) <= 1:
        return False
    visible_names = {name for name in os.listdir() if not name.startswith(".")}
    return visible_names <= {selector, *files}


def _could_be_file_path(word: str) -> bool:
    return _is_address_or_existing_path(word) or _CHECKPOINT_PATH.search(word) is not None


def _is_address_or_existing_path(word: str) -> bool:
    """Whether `word` is a remote address or an existing path."""
    return is_remote(word) or os.path.lexists(word)
