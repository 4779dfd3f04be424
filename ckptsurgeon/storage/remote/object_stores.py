"""Drivers for S3 and Google Cloud Storage, which serve a specific version of an object and upload atomically.

Google's zonal buckets are the exception: there, the first byte of an upload replaces the object.

s3fs and gcsfs implement their own timeouts and retries. `retries` defines the attempt counts for s3fs.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

lazy from s3fs.utils import FileExpired

from ckptsurgeon.storage.remote.driver import Driver, ObjectInfo, get_user_options
from ckptsurgeon.storage.remote.request_errors import build_file_changed_error
from ckptsurgeon.storage.remote.retries import BOTOCORE_MAX_ATTEMPTS, S3FS_MAX_ATTEMPTS
from ckptsurgeon.tensors.threads import REQUESTS_IN_FLIGHT

_MIN_PART_BYTES = 5 << 20  # S3's minimum; the driver holds two or three copies of a part
_MAX_PART_COUNT = 9_000  # S3 allows 10,000


class ObjectStoreDriver(Driver):
    def upload_file(self, chunks: Iterable[bytes | memoryview], approximate_size: int, *, replace: bool) -> None:
        part_size = max(_MIN_PART_BYTES, approximate_size // _MAX_PART_COUNT)
        # A `with` statement would complete the upload after an error too.
        file = self.file_system.open(self.path, "wb" if replace else "xb", block_size=part_size)
        try:
            for chunk in chunks:
                file.write(chunk)
            file.close()
        except BaseException:
            file.closed = True  # otherwise its finalizer would complete the upload
            with suppress(Exception):
                file.discard()
            raise


class S3Driver(ObjectStoreDriver):
    error_hint = (
        "Check the address, the network and your AWS credentials. "
        """For a public bucket, set FSSPEC_S3='{"anon": true}'."""
    )

    @staticmethod
    def get_file_system_options(protocol: str) -> dict[str, Any]:
        config = {"max_pool_connections": REQUESTS_IN_FLIGHT, "retries": {"total_max_attempts": BOTOCORE_MAX_ATTEMPTS}}
        config |= get_user_options("s3", "config_kwargs")
        return Driver.get_file_system_options(protocol) | {"config_kwargs": config, "local_expiry_check": True}

    def _create_file_system(self) -> str:
        path = super()._create_file_system()
        self.file_system.retries = S3FS_MAX_ATTEMPTS
        return path

    def iter_files(self, directory: str, max_count: int) -> Iterator[ObjectInfo]:
        with suppress(FileNotFoundError):
            yield from self.file_system.find(directory, detail=True, max_items=max_count).values()

    def fetch_range(self, file_info: ObjectInfo, start: int, stop: int) -> bytes:
        # With `size` and `details`, opening sends no request, and s3fs compares the response's ETag with `details`.
        with self.file_system.open(file_info["name"], size=file_info["size"], cache_type="none") as file:
            file.details = file_info
            file.seek(start)
            try:
                return bytes(file.read(stop - start))
            except FileExpired, FileNotFoundError:
                raise build_file_changed_error(self.address) from None


class GoogleStorageDriver(ObjectStoreDriver):
    error_hint = (
        "Check the address, the network and your Google credentials. "
        """For a public bucket, set FSSPEC_GS='{"token": "anon"}'."""
    )

    def upload_file(self, chunks: Iterable[bytes | memoryview], approximate_size: int, *, replace: bool) -> None:
        # Only the file object that gcsfs returns reveals the bucket's type. It sends nothing before the first write.
        temporary_path = self._create_temporary_path()
        file = self.file_system.open(temporary_path, "wb", finalize_on_close=True)
        is_zonal_bucket = hasattr(file, "finalize_on_close")
        if not is_zonal_bucket:
            file.closed = True  # otherwise its finalizer would upload an empty object
            super().upload_file(chunks, approximate_size, replace=replace)
            return
        try:
            with file:
                for chunk in chunks:
                    file.write(chunk)
            self.file_system.mv_file(temporary_path, self.path)  # one atomic request
        except BaseException:
            with suppress(Exception):
                self.file_system.rm_file(temporary_path)
            raise

    def fetch_range(self, file_info: ObjectInfo, start: int, stop: int) -> bytes:
        generation = file_info["generation"]
        try:
            return bytes(self.file_system.cat_file(file_info["name"], start=start, end=stop, generation=generation))
        except FileNotFoundError:
            raise build_file_changed_error(self.address) from None
