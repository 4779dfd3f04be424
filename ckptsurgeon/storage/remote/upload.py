"""Saving one file to a remote address. The file is streamed as it is computed, and needs no local disk space."""

from collections.abc import Iterator

from ckptsurgeon.errors import SurgeryError, split_chained_address
from ckptsurgeon.storage.atomic_file import build_write_conflict_error
from ckptsurgeon.storage.paths import redact_address
from ckptsurgeon.storage.remote.driver import Driver, ObjectInfo, is_same_version
from ckptsurgeon.storage.remote.registry import create_driver
from ckptsurgeon.storage.remote.request_errors import wrap_request_errors
from ckptsurgeon.storage.streaming import iter_output_bytes
from ckptsurgeon.storage.writer import Output, ProgressCallback


class Upload:
    """A remote destination, and the version of the file that it had when the save began."""

    def __init__(self, address: str) -> None:
        self._label = redact_address(address)
        self._driver = _create_writable_driver(address)
        self._initial_info = self._fetch_destination_info()
        if self._initial_info and self._initial_info["type"] == "directory":
            raise SurgeryError(f"{self._label} exists, and is a directory.", "Choose another address.")

    @property
    def destination_exists(self) -> bool:
        return self._initial_info is not None

    def send_output(self, output: Output, progress: ProgressCallback) -> None:
        def iter_chunks() -> Iterator[bytes | memoryview]:
            yield from iter_output_bytes(output, progress)
            self._validate_destination_unchanged()  # the last point at which the upload can be aborted

        with wrap_request_errors("write", self._driver.address, self._driver.error_hint):
            try:
                self._driver.upload_file(iter_chunks(), output.size, replace=self.destination_exists)
            except FileExistsError:
                raise build_write_conflict_error(self._label) from None

    def _validate_destination_unchanged(self) -> None:
        current_info = self._fetch_destination_info()
        if current_info is None:
            return
        if self._initial_info is None or not is_same_version(self._initial_info, current_info):
            raise build_write_conflict_error(self._label)

    def _fetch_destination_info(self) -> ObjectInfo | None:
        with wrap_request_errors("write", self._driver.address, self._driver.error_hint):
            return self._driver.fetch_file_info()


def _create_writable_driver(address: str) -> Driver:
    if len(split_chained_address(address)) <= 1:  # a chain of URLs is read-only
        driver = create_driver(address)
        if driver.is_writable:
            return driver
    raise SurgeryError(
        f"{redact_address(address)} is read-only: uploads do not support HTTP addresses or chained URLs.",
        "Write to a local path, or to an address such as s3://bucket/model.safetensors.",
    )
