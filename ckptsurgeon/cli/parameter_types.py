"""Click parameter types that validate their text before any file is opened."""

from collections.abc import Callable
from typing import Any

import click

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.paths import as_path
lazy from ckptsurgeon.api.index_files import expand_index_file
lazy from ckptsurgeon.api.saving import parse_shard_size
lazy from ckptsurgeon.edits.shapes.arguments import parse_indices, parse_shape, parse_size
lazy from ckptsurgeon.init.schemes import RESET_PARAMETERS, parse_scheme
lazy from ckptsurgeon.names.patterns import validate_selector_syntax
lazy from ckptsurgeon.tensors.dtypes import parse_float_dtype


class ParsedText(click.ParamType):  # type: ignore[type-arg]  # generic only in newer versions of Click
    """A type whose value is `parse(text)`. `hint` is appended to the message of a `SurgeryError` from `parse`."""

    def __init__(self, name: str, parse: Callable[[str], Any], hint: str = "") -> None:
        self.name = name
        self._parse = parse
        self._hint = hint

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except SurgeryError as error:
            self.fail(f"{error}{self._hint}", param, ctx)
        except ValueError:
            self.fail(f"{value!r} is not a comma-separated list of numbers, such as 1,2,3.", param, ctx)


class _ExpandedPath(click.Path):
    """Expands a quoted `~`. It does not validate the path, because the code that opens the file reports errors."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return as_path(value)


def _validate_selector(text: str) -> str:
    validate_selector_syntax(text)
    return text


def _validate_fill_scheme(text: str) -> str:
    if text != "mean":
        parse_scheme(text)
    return text


def _validate_init_rule_scheme(text: str) -> str:
    return text if text == RESET_PARAMETERS else _validate_fill_scheme(text)


def _read_indices(text: str) -> str:
    indices = expand_index_file(text)
    parse_indices(indices)
    return indices


def _validate_dimension_size(text: str) -> str:
    parse_size(text)
    return text


# The lambdas defer the `lazy` imports until a value is parsed.
DIMENSION_SIZE = ParsedText("size", _validate_dimension_size)
DTYPE = ParsedText("dtype", lambda text: parse_float_dtype(text).name)
INDICES = ParsedText("indices", _read_indices)
INTEGERS = ParsedText("a,b,...", lambda text: [int(part) for part in text.split(",")])
NUMBERS = ParsedText("a,b,...", lambda text: [float(part) for part in text.split(",")])
PATH = _ExpandedPath()
RULE_SCHEME = ParsedText("scheme", _validate_init_rule_scheme, "\nThe order is --init SELECTOR SCHEME.")
SCHEME = ParsedText("scheme", _validate_fill_scheme)
SELECTOR = ParsedText("selector", _validate_selector)
SHAPE = ParsedText("shape", lambda text: parse_shape(text))
SHARD_SIZE = ParsedText("size", lambda text: parse_shard_size(text))
