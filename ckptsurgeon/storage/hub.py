"""Reading from the Hugging Face hub, at `hf://[datasets/]org/repo[@revision][/file]`.

Headers are read with range requests. The entire file is downloaded to the hub's cache when its tensors are needed.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, build_missing_extra_error, escape_control_characters
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.location import (
    DirectoryFiles,
    Location,
    LocationReader,
    is_safe_relative_path,
    select_subdirectory_files,
)
from ckptsurgeon.storage.paths import redact_address
from ckptsurgeon.storage.remote.file import RemoteFile
from ckptsurgeon.storage.remote.request_errors import wrap_request_errors
from ckptsurgeon.storage.remote.retries import TRANSIENT_STATUSES, call_with_retries, parse_retry_after
from ckptsurgeon.tensors.byte_sources import Array, ByteSource
lazy from ckptsurgeon.storage.remote.reading import read_remote_address

try:
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub import HfUri, constants
    from huggingface_hub.errors import HfHubHTTPError, HfUriError, OfflineModeIsEnabled
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        parse_ratelimit_headers,
    )

    from ckptsurgeon.storage.hub_cache import CachedRepository, save_listing
except ImportError as error:
    raise build_missing_extra_error("Opening hf://", "huggingface_hub", "hub") from error

_SMALL_READ_BYTES = (
    1 << 18
)  # a file up to this size is downloaded entirely; also the size of a larger file's first request
_MAX_LISTED_FILES = 8  # file names in the hint for a path that does not exist
_MAX_TIMEOUT = 24 * 60 * 60  # seconds; httpx2 rejects more than 24 days, which some machines set to mean no timeout


def read_hub_address(address: str, read: LocationReader) -> Index:
    """Pass the file or directory at the `hf://` address to `read`."""
    uri = _parse_address(address)
    _cap_timeouts()
    if uri.is_bucket:  # a bucket is not a repository, so it has neither commits nor a cache
        return read_remote_address(address, read)
    repository = _send_request(address, partial(_list_repository, uri))
    if isinstance(repository, CachedRepository):
        index = read(_resolve_location(address, uri.path_in_repo, repository.checkpoint_files))
        index = repository.add_missing_files(index)
    else:
        index = read(_resolve_location(address, uri.path_in_repo, repository))
    return replace(index, label=address)


def _cap_timeouts() -> None:
    """Lower huggingface_hub's own settings, since `hf_hub_download` lets them override its timeout argument."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT)


def _parse_address(address: str) -> HfUri:
    if redact_address(address) != address:
        raise SurgeryError(
            f"{redact_address(address)} has a password or a query, which hub addresses do not support.",
            "Remove the credentials. For a private or gated model, run `hf auth login`, or set HF_TOKEN.",
        )
    try:
        return hub.parse_hf_uri(address)
    except HfUriError as error:
        raise SurgeryError(
            f"{address} is not a hub address. {error.msg}",
            "Use the form hf://org/repo, hf://org/repo@revision, hf://org/repo/file or hf://datasets/org/repo/file.",
        ) from None


def _resolve_location(address: str, path: str, files: DirectoryFiles) -> Location:
    if path in files:
        return Location(address, files[path]())
    directory_files = select_subdirectory_files(files, path)
    if not directory_files:
        file_names = ", ".join(map(escape_control_characters, list(files)[:_MAX_LISTED_FILES]))
        raise SurgeryError(f"{address} does not exist.", f"The repository contains {file_names}.")
    return Location(address, files=directory_files)


def _list_repository(uri: HfUri) -> DirectoryFiles | CachedRepository:
    """Return the repository's files, or its cached copy if the hub is unreachable or has a transient failure."""
    try:
        info = hub.repo_info(
            uri.id,
            repo_type=uri.type,
            revision=uri.revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
    except Exception as error:
        if _is_transient_error(error) or isinstance(error, OfflineModeIsEnabled):
            cached_repository = CachedRepository.from_uri(uri)
            if cached_repository is not None:
                return cached_repository
        raise
    commit = str(info.sha)
    sizes = {
        file.rfilename: file.size
        for file in getattr(info, "siblings", None) or ()
        if is_safe_relative_path(file.rfilename)
    }
    save_listing(uri, commit, list(sizes))
    return {name: partial(_HubFile, uri, commit, name, size) for name, size in sizes.items()}


def _send_request[Result](address: str, request: Callable[[], Result]) -> Result:
    with _wrap_hub_errors(address):
        return call_with_retries(request, _is_transient_error, _get_retry_after_delay)


def _get_retry_after_delay(error: Exception) -> float:
    if not isinstance(error, HfHubHTTPError):
        return 0
    rate_limit = parse_ratelimit_headers(error.response.headers)
    if rate_limit is not None and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds + 1  # the header is rounded down
    return parse_retry_after(error.response.headers)


def _is_transient_error(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status in TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, httpx2.TransportError)


def _wrap_hub_errors(address: str) -> AbstractContextManager[None]:
    return wrap_request_errors(
        "fetch", address, "Check the name and the network; for a private or gated model, run `hf auth login`."
    )


class _HubFile(ByteSource):
    """A file of one commit. A small read is a range request, and any other read downloads the file to the cache."""

    def __init__(self, uri: HfUri, commit: str, name: str, size: int | None) -> None:
        self.path = f"hf://{uri.id}/{name}"
        self._uri = uri
        self._commit = commit
        self._name = name
        self._url = hub.hf_hub_url(uri.id, name, repo_type=uri.type, revision=commit)
        self._lock = threading.Lock()
        cached_path = hub.try_to_load_from_cache(uri.id, name, revision=commit, repo_type=uri.type)
        self._local_file = LocalFile(cached_path) if isinstance(cached_path, str) else None
        if size is None and self._local_file is None:  # a mirror's listing may have no sizes
            request = partial(hub.get_hf_file_metadata, self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            size = _send_request(self.path, request).size
        self.size = self._download_file().size if size is None else size
        self._remote_file = RemoteFile(self.path, self.size, self._fetch_range)

    def _download_file(self) -> LocalFile:
        """Return the file in the cache, and download it first if necessary."""
        download = partial(hub.hf_hub_download, self._uri.id, self._name, repo_type=self._uri.type)
        with self._lock, _wrap_hub_errors(self.path):
            if self._local_file is None:
                # Request the revision by name, so that the cache records it for offline use.
                # If the revision now refers to another commit than in the listing, request the listed commit.
                path = download(revision=self._uri.revision)
                self._local_file = LocalFile(path if self._commit in path else download(revision=self._commit))
            return self._local_file

    def _fetch_range(self, start: int, stop: int) -> bytes:
        content = _send_request(self.path, partial(self._request_range, start, stop))
        return self._download_file().read(start, stop - start) if content is None else content

    def _request_range(self, start: int, stop: int) -> bytes | None:
        """Return the bytes `start:stop`, or None if the server, such as a mirror, does not support ranges."""
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            return response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else None

    def read(self, offset: int, size: int) -> bytes:
        if self._local_file or self.size <= _SMALL_READ_BYTES:
            return self._download_file().read(offset, size)
        if offset == 0:
            self._remote_file.prefetch(0, _SMALL_READ_BYTES)
        return self._remote_file.read(offset, size)

    def read_into(self, out: Array, offset: int) -> None:
        # Small reads occur, for example, when a pickle's CRC is verified.
        if self._local_file is None and out.size <= _SMALL_READ_BYTES < self.size:
            self._remote_file.read_into(out, offset)
        else:
            self._download_file().read_into(out, offset)

    def locate_in_local_file(self) -> tuple[LocalFile, int]:
        return self._download_file(), 0

    def validate_readable(self) -> None:
        self._download_file().validate_readable()
