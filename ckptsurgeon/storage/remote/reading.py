"""Reading a remote address: one file, or all files under a prefix as a directory."""

from dataclasses import replace
from functools import partial
from itertools import islice

from ckptsurgeon import limits
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.location import DirectoryFiles, Location, LocationReader, is_safe_relative_path
from ckptsurgeon.storage.paths import get_address_path, redact_address
from ckptsurgeon.storage.remote.driver import Driver, ObjectInfo
from ckptsurgeon.storage.remote.file import RemoteFile
from ckptsurgeon.storage.remote.registry import create_driver
from ckptsurgeon.storage.remote.request_errors import wrap_request_errors


def read_remote_address(address: str, read: LocationReader) -> Index:
    """Pass the file or directory at the fsspec URL `address` to `read`."""
    location = _resolve_location(create_driver(address))
    return replace(read(location), label=redact_address(address))


def list_remote_directory(address: str) -> DirectoryFiles:
    """List the directory at `address` without recursion. A subdirectory is listed as "name/"."""
    driver = create_driver(address)
    with wrap_request_errors("list", address, driver.error_hint):
        entries = driver.file_system.ls(driver.path, detail=True)
    files = {}
    for entry in entries:
        name = entry["name"].rstrip("/").rpartition("/")[2]
        if entry["type"] == "directory":
            name += "/"
        files[name] = partial(_open_file, driver, entry, redact_address(address) + name)
    return files


def _resolve_location(driver: Driver) -> Location:
    address = driver.address
    with wrap_request_errors("read", address, driver.error_hint):
        # A key and a prefix can have the same name. A trailing slash selects the prefix.
        is_prefix = get_address_path(address)[-1:] in ("/", "")
        info = {"type": "directory"} if is_prefix else driver.fetch_file_info()
        if info and info["type"] != "directory":
            return Location(address, _open_file(driver, info, redact_address(address)))
        files = _list_files_recursively(driver) if info else {}
    if not files:
        raise SurgeryError(f"{redact_address(address)} does not exist.", "Check the address.")
    return Location(address, files=files)


def _list_files_recursively(driver: Driver) -> DirectoryFiles:
    max_count = limits.MAX_REMOTE_FILES
    label = redact_address(driver.address).removesuffix("/")
    entries = list(islice(driver.iter_files(driver.path, max_count + 1), max_count + 1))
    if len(entries) > max_count:
        raise SurgeryError(
            f"{label} contains more than {max_count:,} files.",
            "Pass the address of one checkpoint's directory, or of a file.",
        )
    prefix = driver.path.rstrip("/") + "/" if driver.path else ""
    entries_by_name = {
        entry["name"].removeprefix(prefix): entry for entry in entries if entry["name"].startswith(prefix)
    }
    names = sorted(filter(is_safe_relative_path, entries_by_name))
    return {name: partial(_open_file, driver, entries_by_name[name], f"{label}/{name}") for name in names}


def _open_file(driver: Driver, file_info: ObjectInfo, label: str) -> RemoteFile:
    if file_info["size"] is None:
        raise SurgeryError(f"The server does not report the size of {label}.", "Download the file, and open the copy.")

    def fetch_range(start: int, stop: int) -> bytes:
        with wrap_request_errors("read", driver.address, driver.error_hint):
            return driver.fetch_range(file_info, start, stop)

    return RemoteFile(label, file_info["size"], fetch_range)
