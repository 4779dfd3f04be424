"""Parsing recipes. A recipe is text with one edit command on each line, without files or output options."""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

import ckptsurgeon as cs
from ckptsurgeon.cli.steps import Step, build_step_command, find_edit_declarations
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.storage.paths import validate_local_path
lazy from ckptsurgeon.names.suggestions.typos import find_similar_names

_MAX_RECIPE_CHARACTERS = 10_000_000
_TEXT_BEFORE_COMMENT = re.compile(r"""(?:[^'"#]+|'[^']*'|"[^"]*"|(?<=\S)#)*""")
_CURLY_QUOTE = re.compile("(?:^|\\s)[\u2018\u2019\u201c\u201d\u201e]")


class RecipeLine(NamedTuple):
    location: str  # for error messages, such as "recipe.txt, line 3"
    text: str


def read_recipe_file(path: str) -> Iterator[RecipeLine]:
    try:
        with (
            translate_os_errors(f"read {path}"),
            click.open_file(validate_local_path(path, "a recipe"), encoding="utf-8-sig") as file,
        ):
            content = file.read(_MAX_RECIPE_CHARACTERS + 1)
        if "\0" in content:
            raise UnicodeError
    except UnicodeError:
        raise click.UsageError(
            f"{escape_control_characters(path)} is not UTF-8 text. Save the recipe as UTF-8."
        ) from None
    except SurgeryError as error:
        raise click.UsageError(str(error)) from error
    if len(content) > _MAX_RECIPE_CHARACTERS:
        raise click.UsageError(
            f"{escape_control_characters(path)} exceeds the recipe limit of {_MAX_RECIPE_CHARACTERS:,} characters."
        )
    numbered_lines = enumerate(content.split("\n"), 1)
    return join_continuations(
        RecipeLine(f"{escape_control_characters(path)}, line {number}", text) for number, text in numbered_lines
    )


def join_continuations(lines: Iterable[RecipeLine]) -> Iterator[RecipeLine]:
    """Join each line that ends in a backslash with the next one. Spaces or a comment may follow the backslash."""
    start_location = ""
    continued_parts: list[str] = []
    for location, text in lines:
        code = _strip_comment(text).rstrip()
        start_location = start_location or location
        if code.endswith("\\"):
            continued_parts.append(code[:-1])
        elif code or not continued_parts:
            yield RecipeLine(start_location, "".join([*continued_parts, text]))
            start_location = ""
            continued_parts = []
        elif not text.strip():  # a comment line is allowed between the parts, but a blank line is not
            break
    if continued_parts:
        raise click.UsageError(
            f"{start_location}: The line ends in a backslash, but no line continues it.\n"
            "If the backslash is part of an argument, quote that argument."
        )


def _strip_comment(text: str) -> str:
    match = _TEXT_BEFORE_COMMENT.match(text)
    return match[0] if match and text.startswith("#", match.end()) else text


def parse_recipe(lines: Iterable[RecipeLine]) -> Step:
    """Parse `lines` into one step that runs them in order. An error names the line that caused it."""
    steps: list[tuple[str, Step]] = []
    for line in lines:
        step = _parse_line(line)
        if step is not None:
            steps.append((line.location, step))
    if not steps:
        raise click.UsageError("No steps were specified. Pass -e 'STEP', or a recipe with -f FILE.")

    def run_steps(checkpoint: cs.Checkpoint, path: str) -> cs.Checkpoint:
        for location, step in steps:
            try:
                checkpoint = step(checkpoint, path)
            except SurgeryError as error:
                raise SurgeryError(f"{location}: {error}") from error
        return checkpoint

    return run_steps


def _parse_line(line: RecipeLine) -> Step | None:
    """Return the step on `line`, or None if the line is blank or a comment."""
    try:
        words = _split_words(line.text)
        if not words:
            return None
        command = _find_step_command(words[0])
        with command.make_context(command.name, words[1:], help_option_names=[]) as context:
            step: Step = command.invoke(context)
        return step
    except (click.ClickException, SurgeryError, ValueError) as error:
        cause = error.format_message() if isinstance(error, click.ClickException) else str(error)
        if re.search(r"extra argument|option.*(-o\b|in-place)", cause):
            cause += "\nA step accepts no input files or output options. Pass them to the apply command."
        message_lines = f"{line.location}: {cause}".split("\n")
        raise click.UsageError("\n".join(map(escape_control_characters, message_lines))) from error


def _find_step_command(word: str) -> click.Command:
    declarations = find_edit_declarations()
    name = word.lower()
    if name in declarations:
        return build_step_command(declarations[name])
    if name == "ckptsurgeon":
        hint = "Omit the program name and the files from a step."
    else:
        hint = f"Did you mean {find_similar_names(name, declarations, 1)[0]}?"
    raise ValueError(f"{word!r} is not an edit command. {hint}")


def _split_words(text: str) -> list[str]:
    """Split `text` as a shell does, but retain backslashes, so that regexes and Windows paths need no escaping."""
    code = _strip_comment(text)
    if _CURLY_QUOTE.search(code):
        raise ValueError("The line has curly quotes. Use ASCII quotes: ' or \".")
    lexer = shlex.shlex(code, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    lexer.whitespace += "\u00a0\ufeff"  # a no-break space from a web page, and a BOM from concatenated files
    return list(lexer)
