"""The driver for `http://` and `https://`. It validates each response, since fsspec does not check the range."""

import re
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

lazy import aiohttp

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.paths import redact_address
from ckptsurgeon.storage.remote.driver import Driver, ObjectInfo, get_user_options, is_same_version
from ckptsurgeon.storage.remote.request_errors import build_file_changed_error
from ckptsurgeon.storage.remote.retries import TRANSIENT_STATUSES, call_with_retries, parse_retry_after
from ckptsurgeon.tensors.remote_reads import COALESCED_REQUEST_BYTES

_TIMEOUT = 15  # seconds to wait for a connection, or for the next bytes
_URL_SAFE_CHARACTERS = "%/:?#[]@!$&'()*+,;="  # RFC 3986's reserved characters, and "%" for existing escapes


class HttpDriver(Driver):
    error_hint = "Check the address and the network. If the link is signed, it may have expired."
    is_writable = False

    @staticmethod
    def get_file_system_options(protocol: str) -> dict[str, Any]:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
        # A signature is valid only for the exact text of the URL, so aiohttp must not requote it.
        client_options = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
        client_options |= get_user_options("http", "client_kwargs") | get_user_options(protocol, "client_kwargs")
        user_headers = get_user_options("http", "headers") | get_user_options(protocol, "headers")
        return {
            "encoded": True,
            "retries": 0,  # each attempt of `call_with_retries` would repeat all of fsspec's retries
            "client_kwargs": client_options,
            "headers": user_headers | {"Accept-Encoding": "identity"},
        }

    def fetch_file_info(self) -> ObjectInfo | None:
        # A URL that is signed for GET does not allow HEAD.
        try:
            info, _ = self._request_range(0, 1, None)
        except FileNotFoundError:
            return None
        return info

    def iter_files(self, directory: str, max_count: int) -> Iterator[ObjectInfo]:
        raise SurgeryError(
            f"{redact_address(self.address)} is a directory on a web server, which cannot list its files.",
            "Pass the address of one weights file, or download the directory. For the hub, use hf://org/repo.",
        )

    def fetch_range(self, file_info: ObjectInfo, start: int, stop: int) -> bytes:
        _, content = self._request_range(start, stop, file_info)
        return content

    def _request_range(self, start: int, stop: int, expected_info: ObjectInfo | None) -> tuple[ObjectInfo, bytes]:
        """Return the file's description and its bytes `start:stop`.

        An invalid response is rejected before its body is read. `expected_info` describes the version of the file that
        was opened, and is None for the first request.
        """
        info: ObjectInfo = {}

        async def validate_response(response: aiohttp.ClientResponse) -> None:
            try:
                info.update(self._parse_response(response, start, expected_info))
            except Exception:
                response.close()
                raise

        url = quote(self.path, safe=_URL_SAFE_CHARACTERS)
        # A server that ignores ranges gets no further range request, since fsspec would reject its response.
        range_options = {} if expected_info and expected_info["ignores_ranges"] else {"start": start, "end": stop}
        request = partial(self.file_system.cat_file, url, **range_options, raise_for_status=validate_response)
        content = call_with_retries(request, _is_transient_error, _get_retry_after_delay)
        return info, content[start:stop] if info["ignores_ranges"] else content

    def _parse_response(
        self, response: aiohttp.ClientResponse, start: int, expected_info: ObjectInfo | None
    ) -> ObjectInfo:
        """Return the file's description from the headers. Raises for an error status or another version of the file."""
        if response.status == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError
        if response.status == HTTPStatus.RANGE_NOT_SATISFIABLE:  # the range starts after the end of the file
            if expected_info:
                raise build_file_changed_error(self.address)
            raise SurgeryError(f"{redact_address(self.address)} is empty.")
        response.raise_for_status()
        info: ObjectInfo = {
            "name": self.path,
            "type": "file",
            "size": self._parse_file_size(response, start),
            "etag": response.headers.get("ETag"),
            "ignores_ranges": response.status == HTTPStatus.OK,
        }
        if not info["etag"]:
            info["last_modified"] = response.headers.get("Last-Modified")
        if expected_info and not is_same_version(expected_info, info):
            raise build_file_changed_error(self.address)
        return info

    def _parse_file_size(self, response: aiohttp.ClientResponse, start: int) -> int:
        """Return the file size that `response` reports.

        Raises unless `response` is an uncompressed range that begins at `start`, or an entire small file.
        """
        if response.headers.get("Content-Encoding", "identity") == "identity":
            content_range = re.fullmatch(rf"bytes {start}-[0-9]+/([0-9]+)", response.headers.get("Content-Range", ""))
            if response.status == HTTPStatus.PARTIAL_CONTENT and content_range:
                return int(content_range[1])
            size = response.content_length if response.status == HTTPStatus.OK else None
            if size is not None and size <= COALESCED_REQUEST_BYTES:
                return size
        raise SurgeryError(
            f"The server of {redact_address(self.address)} does not return the requested byte range with the file's "
            f"size: expected an uncompressed range from offset {start:,}, got the status {response.status}, "
            f"Content-Range {response.headers.get('Content-Range')!r} "
            f"and Content-Encoding {response.headers.get('Content-Encoding')!r}.",
            "Download the file, and open the copy.",
        )


def _is_transient_error(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in TRANSIENT_STATUSES
    if isinstance(error, (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError)):
        return False
    return isinstance(error, (TimeoutError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError))


def _get_retry_after_delay(error: Exception) -> float:
    return parse_retry_after(error.headers or {}) if isinstance(error, aiohttp.ClientResponseError) else 0
