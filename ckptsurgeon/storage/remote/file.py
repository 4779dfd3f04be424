"""A remote file as a `ByteSource`. Tensors are fetched by their exact ranges, and headers through a page cache."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.file_reader import build_truncation_error
from ckptsurgeon.tensors.byte_sources import Array, ByteSource, RemoteSpan
from ckptsurgeon.tensors.remote_reads import COALESCED_REQUEST_BYTES, PAGE_BYTES, PAGE_CACHE_BYTES

_MAX_REQUEST_BYTES = 2 << 20  # a driver holds two copies of a response while it receives it

RangeFetcher = Callable[[int, int], bytes]
"""Requests the bytes `start:stop` of the version of the file that was opened. It may return fewer bytes."""

# By file key and page index, oldest first. All files share it, so that memory does not grow with the number of shards.
_page_cache: OrderedDict[tuple[object, int], bytes] = OrderedDict()


class RemoteFile(ByteSource):
    def __init__(self, path: str, size: int, fetch_range: RangeFetcher) -> None:
        self.path = path
        self.size = size
        self._fetch_range = fetch_range
        self._cache_key = object()  # not `self`, which the page cache would keep alive

    def read(self, offset: int, size: int) -> bytes:
        if 0 < size <= COALESCED_REQUEST_BYTES and offset < self.size:
            self.prefetch(offset, offset + size)
        return super().read(offset, size)

    def read_into(self, out: Array, offset: int) -> None:
        if offset + out.size > self.size:
            raise build_truncation_error(self, offset + out.size)
        while out.size:
            page = _page_cache.get((self._cache_key, offset // PAGE_BYTES))
            if page:
                content = page[offset % PAGE_BYTES :][: out.size]
            else:
                content = self._request_range(offset, offset + min(out.size, _MAX_REQUEST_BYTES))
            out[: len(content)] = np.frombuffer(content, np.uint8)
            out = out[len(content) :]
            offset += len(content)

    def get_range_span(self, offset: int, size: int) -> RemoteSpan:
        return RemoteSpan(self, max(0, offset), min(offset + size, self.size))

    def prefetch(self, start: int, stop: int) -> None:
        page_offsets = range(start - start % PAGE_BYTES, min(stop, self.size), PAGE_BYTES)
        missing_offsets = [
            offset for offset in page_offsets if (self._cache_key, offset // PAGE_BYTES) not in _page_cache
        ]
        if not missing_offsets:
            return
        fetch_start = missing_offsets[0]
        fetch_stop = min(missing_offsets[-1] + PAGE_BYTES, self.size)
        content = b""
        while fetch_start + len(content) < fetch_stop:
            content += self._request_range(fetch_start + len(content), fetch_stop)
        for offset in range(0, len(content), PAGE_BYTES):
            _page_cache[self._cache_key, (fetch_start + offset) // PAGE_BYTES] = content[offset : offset + PAGE_BYTES]
        with suppress(KeyError):  # other threads evict pages too
            while len(_page_cache) > PAGE_CACHE_BYTES // PAGE_BYTES:
                _page_cache.popitem(last=False)

    def validate_readable(self) -> None:
        if self.size:
            self._request_range(0, 1)  # raises if the file has been replaced

    def _request_range(self, start: int, stop: int) -> bytes:
        content = self._fetch_range(start, stop)
        if not 0 < len(content) <= stop - start:
            raise SurgeryError(
                f"Cannot read {self.path}: a request for {stop - start:,} bytes returned {len(content):,}, "
                f"at offset {start:,}.",
                "Download the file, and open the copy.",
            )
        return content

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"the open checkpoint {self.path} cannot be pickled or deep-copied; pass its address instead")
