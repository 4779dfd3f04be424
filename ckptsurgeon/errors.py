"""The package's errors and warnings, and the helpers that format their messages."""

import errno
import inspect
import json
import os
import re
import shlex
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_command_line: ContextVar[bool] = ContextVar("is_command_line", default=False)
"""True on the command line, where errors suggest options rather than Python arguments."""

_MAX_CAUSE_LENGTH = 200  # characters of a parser's error message, which may quote the file
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
# Matches user:password@, even with a / or a ? in the password. host:port/path@... and an @ in a path do not match.
_USER_INFO = re.compile(r"(?<=://)(?:(?<!hf://)[^/?#]*@|[^/:@\[]*:(?![0-9]+(?:/|$))[^@]*@(?:[^/?#]*@)?)")
_QUERY_OR_FRAGMENT = re.compile(r"(?s)\?.+|#\w+=.*")
_ADDRESS_IN_TEXT = re.compile(r"""\w{0,16}://\S*[^\s.,:;'"`)]""")


class SurgeryError(Exception):
    """The base of every error that ckptsurgeon raises deliberately.

    Its message states the cause and its location, and then the suggested fix.

    Example:
        >>> try:
        ...     cs.open({"head.weight": torch.ones(2)}).drop("haed")
        ... except cs.SurgeryError as error:
        ...     print(error)
        'haed' matches nothing in the given dict.
        Did you mean head or head.weight?
    """

    def __init__(self, *lines: str) -> None:
        message = "\n".join(redact_credentials(line) for line in lines if line)
        super().__init__("\n".join(map(escape_control_characters, message.split("\n"))))


class NameNotFoundError(SurgeryError, KeyError):
    """A `KeyError`, as a mapping must raise, whose message is not quoted."""

    __str__ = Exception.__str__


class SurgeryWarning(UserWarning):
    """A call succeeded, but its result is probably not what the caller intended.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", cs.SurgeryWarning)
        ...     _ = cs.open({"fc.weight": torch.ones(2)}).keep("{fc,head}")
        >>> print(caught[0].message)
        In '{fc,head}', nothing in the given dict matches head.
    """


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that a terminal displays them instead of interpreting them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def split_chained_address(address: str) -> list[str]:
    """Split a chained address such as `zip://model.pth::s3://bucket/run.zip`. An unchained `address` is one part."""
    return re.split(r"::(?=[\w+.-]+(?:://|::))", address)


def strip_credentials(address: str) -> str:
    """Remove the user, the password and the query from `address`. A signed URL's query contains its signature."""
    return "::".join(
        _QUERY_OR_FRAGMENT.sub("", _USER_INFO.sub("***@", link)) for link in split_chained_address(address)
    )


def redact_credentials(text: str) -> str:
    """Remove the credentials from each address in `text`."""
    return _ADDRESS_IN_TEXT.sub(lambda match: strip_credentials(match[0]), text)


def format_option(name: str, value: str | bool = True) -> str:
    """Format an argument for the current interface: `exclude="head"` in Python, `--exclude head` in the shell."""
    if is_command_line.get():
        flag = "--" + name.replace("_", "-")
        return flag if isinstance(value, bool) else f"{flag} {shlex.quote(value)}"
    return f"{name}={value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}"


def format_step(verb: str, *arguments: str | int) -> str:
    """Format an edit for the current interface: `.drop("epoch")` in Python, `drop epoch` in the shell."""
    if is_command_line.get():
        words = [argument if isinstance(argument, str) else json.dumps(argument) for argument in arguments]
        return f"`{shlex.join([verb, *words])}`"
    texts = [json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value) for value in arguments]
    # An upper-case value is a placeholder such as ID. Quotes would turn it into a string literal.
    if verb == "set" and str(arguments[-1]).isupper():
        texts[-1] = str(arguments[-1])
    return f".{verb.replace('-', '_')}({', '.join(texts)})"


def issue_warning(message: str) -> None:
    """Issue a `SurgeryWarning` that is attributed to the first stack frame outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame = frame.f_back
        level += 1
    warnings.warn(escape_control_characters(message), SurgeryWarning, stacklevel=level)


_HINTS_BY_ERRNO = {
    errno.ENOSPC: "Free disk space, or write to another disk.",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
    errno.EACCES: "Check the permissions of the path and of its parent directory.",
    errno.ENOENT: "Check the path.",
}


@contextmanager
def translate_os_errors(action: str) -> Iterator[None]:
    """Raise an `OSError` from the block as a `SurgeryError` with the message "Cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise SurgeryError(
            f"Cannot {action}: {error.strerror or error}.", _HINTS_BY_ERRNO.get(error.errno or 0, "")
        ) from error


def build_corruption_error(path: str, cause: str) -> SurgeryError:
    return SurgeryError(f"{path} is corrupt: {cause}.", "Download, copy or save it again.")


def build_modified_tensor_error(tensor_description: str) -> SurgeryError:
    return SurgeryError(
        f"{tensor_description} has changed since its model or dict was opened. `open` does not copy tensor values.",
        "Open it again to read the current values. To preserve earlier values, take a snapshot.",
    )


@contextmanager
def translate_parse_errors(path: str, part: str) -> Iterator[None]:
    """Report any error of the enclosed parser as corruption of `part` of the file `path`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise build_corruption_error(
            path, f"{part} is malformed ({str(error)[:_MAX_CAUSE_LENGTH] or type(error).__name__})"
        ) from error


def build_missing_extra_error(feature: str, package: str, extra: str) -> SurgeryError:
    return SurgeryError(f"{feature} requires the `{extra}` extra.", f"Install it with: pip install {package}")
