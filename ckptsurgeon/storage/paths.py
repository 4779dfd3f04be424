"""Parsing, normalising and comparing local paths and remote addresses.

The command line imports this module at start-up, so it must not import NumPy.
"""

import os
import posixpath
import re
lazy from urllib.request import url2pathname

from ckptsurgeon.errors import SurgeryError, split_chained_address, strip_credentials, translate_os_errors


def is_remote(address: str) -> bool:
    return "://" in address


def redact_address(address: str) -> str:
    """Return `address` without its password or signature, for use in messages."""
    return strip_credentials(address) if is_remote(address) else address


def get_address_path(address: str) -> str:
    """Return the part of a remote `address` that starts at its host or bucket. A local path is returned unchanged."""
    if not is_remote(address):
        return address
    for url in split_chained_address(redact_address(address)):
        path = url.partition("://")[2]
        if path:
            return path
    return ""


def get_parent_address(address: str) -> str:
    """Return the address of the directory that contains the file at `address`, with the same credentials."""
    if not is_remote(address):
        return os.path.dirname(address) or os.curdir
    name = posixpath.basename(get_address_path(address))
    return re.sub(rf"(?<=/){re.escape(name)}(?=$|\?|::)", "", address, count=1)


def as_path(path: str | os.PathLike[str]) -> str:
    """Convert the path or address `path` to a string. Expands `~`, and converts a `file://` URL to a local path."""
    text = os.fspath(path)
    if text.startswith("file://"):
        with translate_os_errors(f"use {redact_address(text)}, since a file:// URL needs an absolute path"):
            return url2pathname(text, require_scheme=True)
    single_slash_url = re.match(r"(?P<scheme>[a-z][a-z0-9]+:)[/\\](?!/)", text)
    if single_slash_url and not os.path.isdir(single_slash_url["scheme"]):
        raise SurgeryError(
            f"An address that starts with {single_slash_url['scheme']} needs two slashes, but got one.",
            "Pass the address as a string: pathlib.Path removes the second slash.",
        )
    return os.path.expanduser(text)


def validate_local_path(path: str, description: str) -> str:
    """Return `path`, or raise if it is remote. `description` names its purpose, such as "a snapshot store"."""
    if is_remote(path):
        raise SurgeryError(
            f"{redact_address(path)} is a remote address, but {description} must be local.", "Pass a local path."
        )
    return path


def resolve_parent_directory(path: str) -> str:
    """Resolve the symbolic links in `path` except its last component, since a save replaces a link, not its target."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def is_same_path(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
