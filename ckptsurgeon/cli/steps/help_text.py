"""Deriving a command's help from the docstring of its method.

The help has the docstring's opening paragraphs, its `Args:` section and the examples in its `Command line:` section.
A sentence that begins with "In Python" is omitted, together with the rest of its paragraph or `Args:` entry.
"""

import inspect
import re
import textwrap
from typing import NamedTuple

from ckptsurgeon.cli.steps.parameters import format_parameter_name

_SECTION_HEADING = re.compile(r"^(Args|Returns|Raises|Example|Command line):\n", re.MULTILINE)
_ARGS_ENTRY = re.compile(r"^\*?(\w+): ", re.MULTILINE)
_PYTHON_ONLY_TEXT = re.compile(r"(?:^|(?<=\.) )In Python\b.*")
_CODE_SPAN = re.compile(r"`([^`]+)`")
_NO_REWRAP = "\b"  # Click does not rewrap a paragraph that starts with this line


class CommandHelp(NamedTuple):
    description: str
    parameters: dict[str, str]


def parse_docstring(docstring: str, signature: inspect.Signature) -> CommandHelp:
    """Convert the docstring of a method with `signature` into help for a shell user."""
    introduction, sections = _split_text_at_labels(inspect.cleandoc(docstring), _SECTION_HEADING)
    paragraphs = [_convert_paragraph_for_shell(paragraph, signature) for paragraph in introduction.split("\n\n")]
    if "Command line" in sections:
        examples = textwrap.indent(textwrap.dedent(sections["Command line"]), "  ")
        paragraphs.append(f"{_NO_REWRAP}\n{examples}")
    _, entries = _split_text_at_labels(textwrap.dedent(sections.get("Args", "")), _ARGS_ENTRY)
    return CommandHelp(
        description="\n\n".join(filter(None, paragraphs)),
        parameters={name: _convert_paragraph_for_shell(entry, signature) for name, entry in entries.items()},
    )


def _split_text_at_labels(text: str, label_pattern: re.Pattern[str]) -> tuple[str, dict[str, str]]:
    """Return the text before the first match of `label_pattern`, and the text after each match by its label."""
    introduction, *parts = label_pattern.split(text)
    return introduction, dict(zip(parts[::2], parts[1::2], strict=True))


def _convert_paragraph_for_shell(paragraph: str, signature: inspect.Signature) -> str:
    """Remove Python-only text and backticks from `paragraph`, and format parameter names as on the command line."""

    def convert_code_span(match: re.Match[str]) -> str:
        code = match[1]
        if code in signature.parameters:
            return format_parameter_name(signature.parameters[code])
        return code.strip('"')

    text = _PYTHON_ONLY_TEXT.sub("", " ".join(paragraph.split()))
    return _CODE_SPAN.sub(convert_code_span, text)
