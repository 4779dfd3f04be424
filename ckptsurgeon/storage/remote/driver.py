"""The operations that storage needs from fsspec. `Driver` supports any file system, and subclasses specialise it."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from ckptsurgeon.errors import SurgeryError, build_missing_extra_error, split_chained_address
from ckptsurgeon.storage.atomic_file import create_temporary_name
from ckptsurgeon.storage.paths import redact_address
from ckptsurgeon.storage.remote.request_errors import build_file_changed_error

try:
    import fsspec
except ImportError as error:
    raise build_missing_extra_error("A remote address", "fsspec", "remote") from error

ObjectInfo = dict[str, Any]
"""fsspec's description of a file or directory: "name", "type", "size", and keys specific to the file system."""

# The keys of `ObjectInfo` that identify a file's version, across all file systems
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "xet_hash", "mtime", "modify", "last_modified", "created")


def get_protocols(address: str) -> list[str]:
    """Return the protocol of each URL in `address`, which may be an fsspec chain such as `zip://a::s3://b`."""
    return [url.partition("://")[0] for url in split_chained_address(address)]


def get_user_options(protocol: str, option: str) -> dict[str, Any]:
    """Return the dict `option` of the user's fsspec configuration, which an explicit argument would replace."""
    return dict(fsspec.config.conf.get(protocol, {}).get(option, {}))


def is_same_version(first: ObjectInfo, second: ObjectInfo) -> bool:
    return all(first[key] == second[key] for key in _VERSION_KEYS if key in first and key in second)


class Driver:
    """The file system of one address."""

    error_hint = "Check the address, the network and your credentials."
    is_writable = True

    def __init__(self, address: str, options_by_protocol: dict[str, dict[str, Any]]) -> None:
        self.address = address
        self._options_by_protocol = options_by_protocol
        self._file_systems_by_pid: dict[int, Any] = {}
        self.path: str = self._create_file_system()
        # Only an asynchronous file system that is not part of a chain is thread-safe.
        is_thread_safe = self.file_system.async_impl and len(split_chained_address(address)) == 1
        self._fetch_lock = nullcontext() if is_thread_safe else threading.Lock()

    @staticmethod
    def get_file_system_options(protocol: str) -> dict[str, Any]:
        """Return the keyword arguments for the file system's constructor."""
        return {"use_listings_cache": False}  # fsspec would cache a listing for the lifetime of the process

    @property
    def file_system(self) -> Any:
        if os.getpid() not in self._file_systems_by_pid:  # a connection is not usable after a fork
            self._create_file_system()
        return self._file_systems_by_pid[os.getpid()]

    def _create_file_system(self) -> str:
        """Create the file system for this process, and return the path of `address` within it."""
        # fsspec modifies the dicts that it receives.
        options: dict[str, Any] = {protocol: dict(values) for protocol, values in self._options_by_protocol.items()}
        if len(split_chained_address(self.address)) > 1:
            # The outer file system of a chain caches data, such as an archive's directory, so it must not be shared.
            options["skip_instance_cache"] = True
        file_system, path = fsspec.url_to_fs(self.address, **options)
        self._file_systems_by_pid[os.getpid()] = file_system
        return str(path)

    def fetch_file_info(self) -> ObjectInfo | None:
        """Return the description of the file or directory at `address`, or None if there is none."""
        with suppress(FileNotFoundError):
            return {**self.file_system.info(self.path), "name": self.path}
        return None

    def iter_files(self, directory: str, max_count: int) -> Iterator[ObjectInfo]:
        """Yield the files under `directory`, recursively. The caller consumes at most `max_count` files."""
        with suppress(FileNotFoundError):
            for _, _, files in self.file_system.walk(directory, detail=True, on_error="raise"):
                yield from files.values()

    def fetch_range(self, file_info: ObjectInfo, start: int, stop: int) -> bytes:
        """Return the bytes `start:stop` of a file. Raises if its current version differs from `file_info`."""
        with self._fetch_lock:
            content: bytes = self.file_system.cat_file(file_info["name"], start=start, end=stop)
            if not is_same_version(file_info, self.file_system.info(file_info["name"])):
                raise build_file_changed_error(self.address)
        return content

    def upload_file(self, chunks: Iterable[bytes | memoryview], approximate_size: int, *, replace: bool) -> None:
        """Write `chunks` to `address` atomically.

        If `replace` is false, a store with conditional writes raises `FileExistsError` for an existing file.
        """
        temporary_path = self._create_temporary_path()
        self.file_system.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        try:
            with self.file_system.open(temporary_path, "wb") as file:
                for chunk in chunks:
                    file.write(chunk)
            self.file_system.mv(temporary_path, self.path)
        except BaseException:
            with suppress(Exception):
                self.file_system.rm_file(temporary_path)
            raise

    def _create_temporary_path(self) -> str:
        directory, _, name = self.path.rpartition("/")
        return f"{directory}/{create_temporary_name(name)}"


def validate_protocol_installed(protocol: str, address: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise SurgeryError(
            f"{redact_address(address)} has the protocol {protocol!r}, which fsspec does not support.",
            "Use a protocol such as s3://, gs://, https:// or hf://.",
        ) from None
    except ImportError as error:
        module = getattr(error.__cause__, "name", None)
        raise SurgeryError(
            f"{protocol}:// needs a driver that is not installed, so {redact_address(address)} is inaccessible.",
            f"Install it with: pip install {module.partition('.')[0]}" if module else str(error),
        ) from None
