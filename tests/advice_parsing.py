"""Parsers for the advice in an error message, so that a test applies exactly the suggested fix.

Each parser returns the suggestions in the message's order, and fails if there are none. A placeholder such as FILE
takes its value from a keyword argument: `parse_options(message, FILE="config.json")`.
"""

import ast
import re
import shlex

import click
import pytest

import ckptsurgeon as cs
from ckptsurgeon.cli import main


def _collect_flag_arities():
    """Return the number of values that each flag of any command takes."""
    arities = {}
    for command in main.commands.values():
        for param in command.params:
            if isinstance(param, click.Option):
                arities.update(dict.fromkeys(param.opts, 0 if param.is_flag else param.nargs))
    return arities


_FLAG_ARITIES = _collect_flag_arities()
_WORD = re.compile(r""" ((?:'[^']*'|"[^"]*"|[^\s'"`])+)""")


def capture_error_message(call, *arguments, **keywords):
    """Return the message of the `SurgeryError` that `call` raises."""
    with pytest.raises(cs.SurgeryError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def parse_option_alternatives(message, **placeholders):
    """Parse each `name=value` into its own dict: `[{"optimizer": "reset"}, {"optimizer": "keep"}]`."""
    text = _substitute_placeholders(message, placeholders)
    suggestions = [
        {match[1]: value} for match, value in _iter_literals(text, r"""(?<![\w.])([a-z_]+)=(?=["'{\[\dTF-])""")
    ]
    assert suggestions, message
    return suggestions


def parse_options(message, **placeholders):
    """Parse all `name=value` into one dict of keyword arguments. A repeated name retains its first value."""
    merged = {}
    for option in reversed(parse_option_alternatives(message, **placeholders)):
        merged.update(option)
    return merged


def parse_steps(message, **placeholders):
    """Parse each `.step(arguments)` into a function that takes a checkpoint and returns the edited one."""
    calls = re.findall(
        r"""(?<!\S)\.[\w-]+\((?:"[^"]*"|'[^']*'|[^"')])*\)""", _substitute_placeholders(message, placeholders)
    )
    assert calls, message
    return [lambda checkpoint, call=call: eval(f"checkpoint{call}", {"checkpoint": checkpoint}) for call in calls]


def apply_suggested_steps(checkpoint, message, **placeholders):
    """Apply all steps in `message` to `checkpoint`, and return the result."""
    for step in parse_steps(message, **placeholders):
        checkpoint = step(checkpoint)
    return checkpoint


def parse_shell_options(message, **placeholders):
    """Parse each `--option value` outside backticks into command-line text: `["--exclude '*.bias'"]`."""
    text = re.sub("`[^`]*`", "", _substitute_placeholders(message, placeholders))
    suggestions = []
    end = 0
    for match in re.finditer(r"(?<![\w-])--?[a-z][a-z-]*", text):
        if match[0] in _FLAG_ARITIES and match.start() >= end:
            end = match.end()
            for _ in range(_FLAG_ARITIES[match[0]]):
                word = _WORD.match(text, end)
                if word:
                    end = word.end()
            option_text = text[match.start() : end]
            suggestions.append(re.sub(r"[.,;:]$", "", option_text))  # strip the sentence's punctuation
    assert suggestions, message
    return suggestions


def parse_shell_steps(message, **placeholders):
    """Parse each step in backticks into an option of `apply`: `["-e 'drop epoch'"]`."""
    suggestions = [
        f"-e {shlex.quote(step)}" for step in re.findall("`([^`]+)`", _substitute_placeholders(message, placeholders))
    ]
    assert suggestions, message
    return suggestions


def _substitute_placeholders(message, placeholders):
    for name, value in placeholders.items():
        message, replacement_count = re.subn(rf"\b{name}\b", lambda _, value=value: str(value), message)
        assert replacement_count, f"{name} is not in: {message}"
    return message


def _iter_literals(text, start):
    """Yield each match of the pattern `start`, with the Python literal after it."""
    end = 0
    for match in re.finditer(start, text):
        if match.start() < end:
            continue
        for last in re.compile(r"""["')\]}]|(True|False|\d)\b(?!\.\d)""").finditer(text, match.end()):
            try:
                value = ast.literal_eval(text[match.end() : last.end()])
            except SyntaxError, ValueError:
                continue
            end = last.end()
            yield match, value
            break
