"""The entry point for reading: selects the backend for an address (a local path, `hf://...` or an fsspec URL).

The command line imports this module at start-up, so the backends are imported lazily.
"""

from typing import TYPE_CHECKING

from ckptsurgeon.storage import location, paths
lazy from ckptsurgeon.storage.hub import read_hub_address
lazy from ckptsurgeon.storage.local_reading import read_local_path
lazy from ckptsurgeon.storage.remote.reading import read_remote_address

if TYPE_CHECKING:
    from ckptsurgeon.contents.index import Index


def read_address(address: str, read: location.LocationReader) -> Index:
    """Pass the file or directory at `address` to `read`, and retry if a directory changes while it is read."""
    if address.startswith("hf://"):
        return read_hub_address(address, read)
    if paths.is_remote(address):
        return read_remote_address(address, read)
    return read_local_path(address, read)
