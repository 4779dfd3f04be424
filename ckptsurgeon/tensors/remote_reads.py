"""Planning reads from remote files, where each request costs a round trip regardless of its size."""

from collections.abc import Iterable, Iterator

from ckptsurgeon.tensors.byte_sources import ByteSource, RemoteSpan
from ckptsurgeon.tensors.lazy import LazyTensor

PAGE_BYTES = 4 << 10  # headers are fetched in pages, so that a parser's many small reads cost one request
PAGE_CACHE_BYTES = 8 << 20  # the capacity of the page cache, which all files share
COALESCED_REQUEST_BYTES = 256 << 10  # smaller adjacent spans are coalesced into requests of up to this size


def walk_graph_with_remote_spans(
    tensors: Iterable[LazyTensor | ByteSource],
) -> Iterator[tuple[LazyTensor | ByteSource, RemoteSpan | None]]:
    """Yield `tensors` and their transitive inputs, each paired with its remote span or None.

    The inputs of a remote node are not visited, since resolving them may need a request.
    """
    pending = list(dict.fromkeys(tensors))
    visited = set(pending)
    for node in pending:  # breadth-first: the loop also visits the nodes that it appends
        span = node.get_remote_span()
        yield node, span
        if span:
            continue
        for input_node in node.inputs:
            if input_node not in visited:
                visited.add(input_node)
                pending.append(input_node)


def list_remote_spans(tensors: Iterable[LazyTensor | ByteSource]) -> list[RemoteSpan]:
    """Return the spans that reading `tensors` will fetch."""
    return [span for _, span in walk_graph_with_remote_spans(tensors) if span]


def coalesce_requests[Item](items: Iterable[tuple[RemoteSpan, Item]]) -> list[tuple[RemoteSpan, list[Item]]]:
    """Group the items whose spans are at most a page apart. Returns the combined span and the items of each group."""
    groups: list[tuple[RemoteSpan, list[Item]]] = []
    for span, item in sorted(items, key=lambda pair: (pair[0].file.path, pair[0].start)):
        if groups and _can_coalesce_spans(groups[-1][0], span):
            request, members = groups[-1]
            members.append(item)
            groups[-1] = request._replace(stop=max(request.stop, span.stop)), members
        else:
            groups.append((span, [item]))
    return groups


def _can_coalesce_spans(request: RemoteSpan, span: RemoteSpan) -> bool:
    is_adjacent = span.file is request.file and span.start <= request.stop + PAGE_BYTES
    return is_adjacent and span.stop - request.start <= COALESCED_REQUEST_BYTES


def coalesce_small_spans(spans: Iterable[RemoteSpan]) -> list[RemoteSpan]:
    """Return the fewest requests that cover the `spans` of at most `COALESCED_REQUEST_BYTES` bytes."""
    small_spans = ((span, None) for span in spans if span.size <= COALESCED_REQUEST_BYTES)
    return [request for request, _ in coalesce_requests(small_spans)]
