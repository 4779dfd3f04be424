"""`Location`, the interface through which formats read a file or a directory from any storage backend.

The command line imports this module at start-up, so it must not import NumPy.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from ckptsurgeon.storage.paths import get_address_path, redact_address

if TYPE_CHECKING:
    from ckptsurgeon.contents.index import Index
    from ckptsurgeon.tensors.byte_sources import ByteSource

_SIGNATURE_BYTES = 512

DirectoryFiles = Mapping[str, Callable[[], "ByteSource"]]
"""Maps the relative path of each file in a directory to a function that opens the file."""


@dataclass(frozen=True)
class Location:
    """The file or directory at an address."""

    raw_address: str = field(repr=False)  # the address as the caller passed it, which may contain credentials
    file_source: ByteSource | None = None  # None for a directory
    files: DirectoryFiles = field(default_factory=dict)  # empty for a file

    @property
    def address(self) -> str:
        """The address without credentials, for messages."""
        return redact_address(self.raw_address)

    @property
    def is_directory(self) -> bool:
        return self.file_source is None

    @property
    def file(self) -> ByteSource:
        assert self.file_source is not None, f"{self.address} is a directory"
        return self.file_source

    @property
    def file_name(self) -> str:
        """The last component of a file's address. Empty for a directory."""
        return "" if self.is_directory else os.path.basename(get_address_path(self.raw_address))

    @cached_property
    def first_bytes(self) -> bytes:
        """The first `_SIGNATURE_BYTES` bytes of a file, which identify its format. Empty for a directory."""
        return b"" if self.is_directory else self.file.read(0, _SIGNATURE_BYTES)


LocationReader = Callable[[Location], "Index"]


def select_subdirectory_files(files: DirectoryFiles, directory: str) -> DirectoryFiles:
    """Return the files in the subdirectory `directory`, by paths relative to it. An empty string selects all files."""
    prefix = f"{directory}/" if directory else ""
    return {name.removeprefix(prefix): opener for name, opener in files.items() if name.startswith(prefix)}


def is_safe_relative_path(name: str) -> bool:
    """Whether `name`, from an untrusted listing, is a relative path that cannot escape its directory when saved.

    Paths under `.git` and `.cache` are rejected too.
    """
    components = re.split(r"[/\\]", name)
    drive, _ = os.path.splitdrive(name)
    return not drive and {"", ".", "..", ".git", ".cache"}.isdisjoint(components)
